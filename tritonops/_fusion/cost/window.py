"""Prices a stretch of a graph on its own. A model's layers repeat, so stretches that are alike are priced once."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from torch.fx import Node

from ..match.match import Match
from .schedule import Schedule
from .steps import Steps

Prices = dict[Hashable, dict[Hashable, float]]  # by the form of a window, and then by what is taken in it


class Window:
    """What is computed before it, or used after it, counts as stored.

    Tables are the exception, such as the angles that all layers share: a kernel computes those again however far away
    it is, until an op has had them stored.
    """

    def __init__(
        self, graph: Steps, run: Sequence[Node], endings: Mapping[Node, Sequence[Match]], prices: Prices
    ) -> None:
        """`endings` has the matches that may be taken, by their last node."""
        self._graph, self.start, everything = graph, run[0], graph.of_node
        self._tables = graph.tables_behind(run)
        self._steps = {
            node: everything[node] for node in sorted(self._tables.union(run), key=graph.position.__getitem__)
        }
        self._used_outside = {
            node
            for node in run
            if node not in self._tables and any(user not in self._steps and user in everything for user in node.users)
        }
        self.matches = [match for node in run for match in endings.get(node, ())]

        # Its form is all that a schedule can tell of it, with nodes and stages numbered from within.
        mentioned = [*self._steps, *(operand for step in self._steps.values() for operand in step.inputs)]
        for match in self.matches:
            mentioned += (*match.extras, *graph.of_match(match)[match.last].inputs)
        self._numbers = numbers = {node: number for number, node in enumerate(dict.fromkeys(mentioned))}
        ranks = {stage: rank for rank, stage in enumerate(sorted({(0, 0), *(everything[n].stage for n in numbers)}))}
        form = (
            tuple((everything[node].nature, ranks[everything[node].stage]) for node in numbers),
            tuple(tuple([numbers[operand] for operand in step.inputs]) for step in self._steps.values()),
            frozenset(numbers[node] for node in self._used_outside),
        )
        self._prices = prices.setdefault(form, {})
        self._forms: dict[Match, Hashable] = {}

    def price(self, taken: Iterable[Match], stored: Collection[Node] = ()) -> float:
        """`stored` has the steps that ops in front of the window have had stored."""
        inside = [match for match in taken if match.last in self._steps]
        tables = [table for table in self._tables if table in stored]
        key = frozenset(map(self._form_of, inside)), frozenset(self._numbers[table] for table in tables)
        if key not in self._prices:
            steps = dict(self._steps)
            for match in inside:
                steps.update(self._graph.of_match(match))
            self._prices[key] = Schedule(self._graph.of_node, steps, self._used_outside.union(tables)).cost()
        return self._prices[key]

    def _form_of(self, match: Match) -> Hashable:
        if match not in self._forms:
            step = self._graph.of_match(match)[match.last]
            replaced, read = (tuple(self._numbers[node] for node in nodes) for nodes in (match.replaced, step.inputs))
            self._forms[match] = step.cost, replaced, read
        return self._forms[match]
