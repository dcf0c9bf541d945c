"""Chooses which matches to replace: all that there are, or those that the rule or a measurement says will gain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Node

from ..._core.report import Evidence
from ..._core.target import target_of
from ..graph import calls
from ..graph.derived import aten, derive, size
from ..graph.metadata import Operand, is_float_tensor, same_shape, value
from ..match.match import Match
from . import products, rule
from .layouts import traced_innermost
from .neighbours import Neighbours

Choices = Mapping[Node, Sequence[Match]]  # for each anchor its matches, the longest first
Judge = Callable[[Sequence[Match]], Mapping[Match, Evidence]]

NEIGHBOURS = "Inductor fuses it with its neighbours, which saves a pass or a launch"
AS_FAST = "Inductor's kernel is about as fast"
LIBRARY = "the library's kernel may be as fast"
NOT_FASTER = "it is no faster than Inductor's code"


@dataclass
class Plan:
    """By anchor."""

    taken: dict[Node, Match] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)  # why the others are left
    evidence: dict[Node, Evidence] = field(default_factory=dict)
    _claimed: set[Node] = field(default_factory=set)
    _removed: set[Node] = field(default_factory=set)

    def admits(self, match: Match) -> bool:
        """Whether it removes no node that a taken match computes or looks through, and the reverse."""
        is_apart = self._claimed.isdisjoint(match.removed) and self._removed.isdisjoint(match.members)
        return is_apart and match.anchor not in self.taken

    def take(self, matches: Iterable[Match]) -> Plan:
        """Each that it still admits."""
        for match in filter(self.admits, matches):
            self.taken[match.anchor] = match
            self._claimed |= match.members
            self._removed |= match.removed
        return self


def everything(choices: Choices) -> Plan:
    """The longest match of each anchor that repeats no pass. Those that take in another anchor have first choice."""
    options = [match for matches in choices.values() for match in matches if not match.repeats_a_pass]
    return Plan().take(sorted(options, key=lambda match: sum(member in choices for member in match.members) == 1))


def gains(choices: Choices, neighbours: Neighbours, judge: Judge) -> Plan:
    choices = {anchor: [_as_output(match, neighbours) for match in matches] for anchor, matches in choices.items()}
    return _overruled(_by_rule(choices, neighbours), choices, judge)


def _by_rule(choices: Choices, neighbours: Neighbours) -> Plan:
    """In the graph's order, since what one op has stored the next can read at no cost."""
    layers = {anchor: matches for anchor, matches in choices.items() if matches[0].op in calls.LAYERS}
    plan = Plan(reasons=dict.fromkeys(layers, LIBRARY))
    if layers:
        plan.take(products.by_rule(layers, neighbours, target_of(value(next(iter(layers))).device)).values())
    stored = {node for match in plan.taken.values() for node in _in_memory(match, neighbours)}
    for anchor in (anchor for anchor in choices if anchor not in layers):
        balances = {match: rule.balance(match, neighbours, stored) for match in choices[anchor] if plan.admits(match)}
        best = max(balances, key=lambda match: balances[match].gain, default=None)
        if best is not None and balances[best].gain > 0:
            plan.take([best])
            stored.update(_in_memory(best, neighbours))
        else:
            plan.reasons[anchor] = NEIGHBOURS if any(each.saved > 0 for each in balances.values()) else AS_FAST
    plan.evidence = dict.fromkeys(choices, Evidence())
    return plan


def _in_memory(match: Match, neighbours: Neighbours) -> Iterable[Node]:
    return *match.replaced, *map(neighbours.holder, match.operands)


def _overruled(ruled: Plan, choices: Choices, judge: Judge) -> Plan:
    """Wherever there are times. Of two winners that exclude each other, the greater gain counts."""
    shortest_first = (match for matches in choices.values() for match in matches[::-1])
    longest = {match.anchor: match for match in shortest_first if not match.repeats_a_pass}
    found = judge(list((longest | ruled.taken).values()))
    timed = {match: evidence.times for match, evidence in found.items() if evidence.times}
    plan = Plan(reasons=dict.fromkeys(ruled.taken, NEIGHBOURS) | ruled.reasons)
    plan.evidence = ruled.evidence | {match.anchor: evidence for match, evidence in found.items()}
    plan.reasons |= {match.anchor: NEIGHBOURS if times.wins else NOT_FASTER for match, times in timed.items()}
    plan.take(sorted((match for match in timed if timed[match].wins), key=lambda match: -timed[match].saved))
    return plan.take(match for match in ruled.taken.values() if match not in timed)


@dataclass(frozen=True, eq=False)
class Planar(Match):
    def results(self, follows_autocast: bool = False) -> list[Operand]:
        call = self.call(out_dtype=None)
        written = replace(derive(aten.alias.default, self.arguments["out"]), after=(call,))
        return [written, *[call] * len(self.extras)]


def _as_output(match: Match, neighbours: Neighbours) -> Match:
    """Has an op write a graph's output in the layout that the caller gets, where a copy would otherwise follow it.

    torch's group and instance norm return a planar image for a channels-last one. A kernel that reads pixels can store
    planes at almost no cost.
    """
    x, y = match.input, match.last
    if type(match) is not Match or match.view or match.arguments.get("out", 0) is not None or not is_float_tensor(y):
        return match
    is_planar = traced_innermost(y) == value(y).dim() - 1 and all(user.op == "output" for user in y.users)
    if not is_planar or not same_shape(x, y) or not neighbours.is_copied(match):
        return match
    out = derive(aten.new_empty.default, x, [size(x, d) for d in range(value(x).dim())], dtype=value(y).dtype)
    return match.having(out=out).as_a(Planar)
