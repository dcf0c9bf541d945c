"""Applies every pattern to a graph, and keeps the matches that are legal."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from torch.fx import Graph, Node

from ..graph import calls
from ..graph.memory import Memory
from ..graph.metadata import unfit
from . import legality, patterns
from .match import Declined, Match
from .rules import FINDERS, GROWERS, JOINERS, OWN_CALL, Grower, Refused, Stage

for _module in pkgutil.iter_modules(patterns.__path__):  # importing a pattern registers it
    importlib.import_module(f"{patterns.__name__}.{_module.name}")


@dataclass
class Found:
    """By anchor, in the graph's order."""

    bare: dict[Node, Match] = field(default_factory=dict)  # with nothing fused
    matches: dict[Node, list[Match]] = field(default_factory=dict)  # the legal ones, the longest first
    left: dict[Node, tuple[str, str]] = field(default_factory=dict)  # the op, and why it has no match


def anchors(graph: Graph, wanted: Callable[[Node], bool]) -> Found:
    found = Found()
    for node in graph.nodes:
        op, name = calls.own_op(node), calls.name_of(node)
        finders = FINDERS.get(OWN_CALL if op else name, ())
        if not finders or not node.users or not wanted(node):
            continue
        try:
            bare = next(filter(None, (find(node) for find in finders)), None)
        except Declined as reason:
            found.left[node] = op or name, str(reason)
            continue
        if bare is not None and (reason_text := unfit(bare.input)):
            found.left[node] = bare.op, reason_text
        elif bare is not None:
            found.bare[node] = bare
    return found


@dataclass(frozen=True)
class Search:
    memory: Memory
    pinned: Set[Node]
    varying_joins: Set[Node]  # which no op may write into
    skip: Collection[str]  # ops that no match may call

    def grow(self, found: Found, objection: Callable[[Match], str | None]) -> None:
        """Fills in the matches. An anchor that has an objection is also kept out of those of other anchors."""
        barred = {anchor: reason for anchor, bare in found.bare.items() if (reason := objection(bare))}
        for anchor, bare in found.bare.items():
            try:
                if anchor in barred:
                    raise Declined(barred[anchor])
                found.matches[anchor] = self._legal(_grown(bare, Stage, found), barred)
            except Declined as declined:
                found.left[anchor] = bare.op, str(declined)
        everything = [match for matches in found.matches.values() for match in matches]
        for joined in [match for join in JOINERS for match in join(everything)]:
            with suppress(Declined):
                found.matches[joined.anchor][:0] = self._legal(_grown(joined, [Stage.STORE], found), barred)

    def _legal(self, candidates: Iterable[Match], barred: Collection[Node]) -> list[Match]:
        """The longest first.

        Of two with the same operands the longer is never worse, so only it is kept. So is the bare op, in case the
        steps around it go to other matches.
        """
        kept: dict[Hashable, Match] = {}
        refusal = Declined("skip names it")
        ranked = sorted(candidates, key=lambda match: -len(match.members))
        shortest = ranked[-1]
        for match in ranked:
            operands = match.operands - {match.arguments.get(name) for name in ("weight", "bias")}
            is_bare = match.last is shortest.last and match.input is shortest.input
            key = (match.op, operands, match.extras, is_bare, match.last if match.inner else None)
            if key in kept or match.op in self.skip or any(member in barred for member in match.members):
                continue
            try:
                legality.check(match, self.memory, self.pinned | self.varying_joins if match.inner else self.pinned)
            except Declined as declined:
                refusal = declined
            else:
                kept[key] = match
        if not kept:
            raise refusal
        return list(kept.values())


def _grown(start: Match, stages: Iterable[Stage], found: Found) -> list[Match]:
    def longer(grow: Grower, match: Match) -> Iterator[Match]:
        try:
            yield from grow(match)
        except Refused as refused:
            found.left[refused.node] = refused.kind, str(refused)

    matches = [start]
    for stage in stages:
        rules = GROWERS[stage]
        matches = [each for match in matches for each in chain([match], *(longer(grow, match) for grow in rules))]
    return matches
