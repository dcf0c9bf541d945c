"""Chooses which matches to replace: all that there are, or those that the rule or a measurement says will gain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from ..._core.report import Evidence
from ..._core.target import target_of
from ..graph import calls
from ..graph.metadata import is_small, value
from ..match.match import Match
from . import products, rule
from .neighbours import Neighbours
from .outputs import as_returned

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
    options = [match for matches in choices.values() for match in matches if not _repeats(match)]
    return Plan().take(sorted(options, key=lambda match: sum(member in choices for member in match.members) == 1))


def _repeats(match: Match) -> bool:
    return any(not is_small(member, match.input) for member in match.staying)


def gains(choices: Choices, neighbours: Neighbours, judge: Judge) -> Plan:
    choices = {anchor: [as_returned(match, neighbours) for match in matches] for anchor, matches in choices.items()}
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
    longest = {anchor: match for anchor, matches in choices.items() for match in matches[::-1] if not _repeats(match)}
    found = judge(list((longest | ruled.taken).values()))
    timed = {match: evidence.times for match, evidence in found.items() if evidence.times}
    plan = Plan(reasons=dict.fromkeys(ruled.taken, NEIGHBOURS) | ruled.reasons)
    plan.evidence = ruled.evidence | {match.anchor: evidence for match, evidence in found.items()}
    plan.reasons |= {match.anchor: NEIGHBOURS if times.wins else NOT_FASTER for match, times in timed.items()}
    plan.take(sorted((match for match in timed if timed[match].wins), key=lambda match: -timed[match].saved))
    return plan.take(match for match in ruled.taken.values() if match not in timed)
