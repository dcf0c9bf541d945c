"""Chooses which matches to replace: all that there are, or those that make the graph faster than Inductor alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from ..graph.metadata import is_small
from ..match.match import Match
from . import kernels
from .steps import Steps
from .window import Prices, Window

Choices = Mapping[Node, Sequence[Match]]  # for each anchor its matches, the longest first
Plan = dict[Node, Match]  # for each anchor that is taken, the match

_REACH = 60  # steps on either side that one choice is taken to affect, which keeps deep models linear in time


def everything(choices: Choices) -> Plan:
    """The longest match of each anchor that repeats no pass. Those that take in another anchor have first choice."""
    plan: Plan = {}
    claimed, removed = set[Node](), set[Node]()
    options = [match for matches in choices.values() for match in matches if not _repeats(match)]
    for match in sorted(options, key=lambda match: sum(member in choices for member in match.members) == 1):
        if match.anchor not in plan and claimed.isdisjoint(match.removed) and removed.isdisjoint(match.members):
            plan[match.anchor] = match
            claimed |= match.members
            removed |= match.removed
    return plan


def _repeats(match: Match) -> bool:
    return any(not is_small(member, match.input) for member in match.staying)


def gains(choices: Choices, steps: Steps) -> tuple[Plan, dict[Node, str]]:
    """The plan, and why each other anchor is left."""
    plan: Plan = {}
    reasons: dict[Node, str] = {}
    prices: Prices = {}
    for nodes in steps.regions():
        if local := {node: choices[node] for node in nodes if node in choices}:
            region = _Region(nodes, local, steps, prices)
            plan |= (best := region.best())
            reasons |= region.reasons(best)
    return plan, reasons


class _Site(NamedTuple):
    """An anchor in its surroundings, as a plan stands."""

    anchor: Node
    window: Window
    taken: list[Match]  # those that the window has, and those that one of the anchor's would exclude
    stored: set[Node]

    def keeping(self, match: Match | None) -> list[Match]:
        """What is taken if this is chosen for the anchor."""
        others = [m for m in self.taken if m.anchor is not self.anchor and not (match and match.excludes(m))]
        return others if match is None else [*others, match]

    def price(self, match: Match | None) -> float:
        return self.window.price(self.keeping(match), self.stored)


class _Region:
    def __init__(self, nodes: list[Node], choices: Choices, steps: Steps, prices: Prices) -> None:
        self._choices, self._steps = choices, steps
        endings: dict[Node, list[Match]] = defaultdict(list)
        claims: dict[Node, dict[Node, None]] = defaultdict(dict)  # for each member, anchors in their order
        for anchor, matches in choices.items():
            for match in matches:
                endings[match.last].append(match)
                for member in match.members:
                    claims[member][anchor] = None
        rivals = {anchor: dict[Node, None]() for anchor in choices}
        for anchor, matches in choices.items():
            for member in frozenset[Node]().union(*(match.removed for match in matches)):
                for other in claims[member]:
                    rivals[anchor][other] = rivals[other][anchor] = None
        self._whole = Window(steps, nodes, endings, prices)
        self._surroundings: dict[Node, tuple[Window, list[Node]]] = {}
        for at, node in enumerate(nodes):
            if node in choices:
                run = nodes[max(at - _REACH, 0) : at + _REACH]
                window = self._whole if len(run) == len(nodes) else Window(steps, run, endings, prices)
                near = dict.fromkeys(match.anchor for match in window.matches) | rivals[node]
                self._surroundings[node] = window, list(near)

    def best(self) -> Plan:
        """Norms along a residual stream gain only together, so the search starts from both ends."""
        plans = [{}, self._improved({}), self._improved(everything(self._choices))]
        return min(plans, key=lambda plan: self._whole.price(plan.values()))

    def reasons(self, plan: Plan) -> dict[Node, str]:
        return {site.anchor: self._reason(site) for site in self._sites(plan) if site.anchor not in plan}

    def _sites(self, plan: Plan) -> Iterator[_Site]:
        """In order. The plan may change from one to the next."""
        anchors, position = list(self._choices), self._steps.position
        stored, passed = set[Node](), 0
        for anchor, (window, near) in self._surroundings.items():
            while position[anchors[passed]] < position[window.start]:
                if (earlier := plan.get(anchors[passed])) is not None:
                    stored |= self._steps.stored_for(earlier)
                passed += 1
            yield _Site(anchor, window, [plan[other] for other in near if other in plan], stored)

    def _improved(self, plan: Plan) -> Plan:
        """Makes the best choice for one anchor after another."""
        for site in self._sites(plan):
            best = min((None, *self._choices[site.anchor]), key=site.price)
            for match in site.taken:
                del plan[match.anchor]
            plan |= {match.anchor: match for match in site.keeping(best)}
        return plan

    def _reason(self, site: _Site) -> str:
        best = min(self._choices[site.anchor], key=site.price)
        margin = kernels.host_cost(best) + kernels.DOUBT * self._steps.of_match(best)[best.last].cost
        if site.price(best) - site.price(None) > margin + kernels.LAUNCH / 2:
            return "Inductor fuses it with its neighbours, which saves a pass or a launch"
        return "Inductor's kernel is about as fast"
