"""Foresees Inductor's kernels for some steps of a graph, and so their launches and their memory traffic.

It follows what Inductor does. Pointwise steps are not run where they stand: they are inlined into each kernel that
needs their value. A value is stored when an opaque call reads it, or when several steps use it and it has too many
operands to compute again. Kernels over the same elements that are ready together become one.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from . import kernels
from .kernels import Work
from .steps import Kind, Stage, Step

_MOST_RECOMPUTED = 4  # Inductor's `realize_reads_threshold`


class _Expression(NamedTuple):
    """What a kernel must do to have a value."""

    loads: dict[Node, int]  # bytes, by the step that stored them
    efforts: dict[Node, float]


@dataclass
class _Kernel:
    elements: int
    loads: dict[Node, int]
    efforts: dict[Node, float]
    stores: dict[Node, int]
    work: Work
    reduces: bool

    def cost(self, needed: set[Node]) -> float:
        moved = sum(self.loads.values()) + sum(size for node, size in self.stores.items() if node in needed)
        arithmetic = self.work.least + self.elements * sum(self.efforts.values())
        arithmetic += self.work.each_step * len(self.efforts)
        return self.work.launches * kernels.LAUNCH + max(moved, arithmetic)


class Schedule:
    """The kernels for some steps."""

    def __init__(self, graph: Mapping[Node, Step], steps: dict[Node, Step], used_outside: set[Node]) -> None:
        self._graph, self._steps = graph, steps
        self._expressions: dict[Node, _Expression] = {}
        self._stages: dict[Node, Stage] = {}  # of the stored values
        self._kernels: dict[Hashable, list[_Kernel]] = defaultdict(list)  # by stage and size
        self._kept: set[Node] = set()  # read from memory, whatever fuses
        self._opaque = 0.0
        uses = Counter(used_outside)
        for node, step in reversed(steps.items()):
            if uses[node] or step.kind is Kind.OPAQUE:
                uses.update(step.inputs)
                uses.update(step.inputs[: step.kind is Kind.NORM])
        for node, step in steps.items():
            if step.rereads and uses[node] > 1 and self._is_long(operand := step.inputs[0]):
                self._launch(operand, self._expression(operand), step.elements, Work(), stored=4 * step.elements)
            if uses[node] or step.kind is Kind.OPAQUE:
                self._add(node, step)
                if node in used_outside:
                    self._kept.add(self._store(node))
                elif step.is_stored or (uses[node] > 1 and self._is_long(node)):
                    self._store(node)

    def cost(self) -> float:
        launched = [kernel for peers in self._kernels.values() for kernel in peers]
        needed = self._kept.union(*(kernel.loads for kernel in launched))
        return self._opaque + sum(kernel.cost(needed) for kernel in launched)

    def _expression(self, node: Node) -> _Expression:
        if node not in self._expressions:
            self._arrive(node, self._graph[node])
        return self._expressions[node]

    def _is_long(self, node: Node) -> bool:
        return len(self._expression(node).loads) > _MOST_RECOMPUTED

    def _arrive(self, node: Node, step: Step) -> None:
        self._expressions[node], self._stages[node] = _Expression({node: step.bytes}, {}), step.stage

    def _add(self, node: Node, step: Step) -> None:
        if step.kind is Kind.OPAQUE:
            self._kept.update(map(self._store, step.inputs))
            self._opaque += step.cost
            return self._arrive(node, step)
        if step.kind is Kind.WINDOW and len(self._expression(step.inputs[0]).loads) > 1:
            self._kept.add(self._store(step.inputs[0]))
        loads, efforts = inputs = _Expression({}, {})
        for operand in map(self._expression, step.inputs):
            for source, size in operand.loads.items():
                earlier = loads.get(source, 0)
                loads[source] = max(earlier, size, min(earlier + size, self._graph[source].bytes) * step.joins)
            efforts |= operand.efforts
        if step.joins:
            self._wait_for_shuffled(step)
        if step.kind in (Kind.REDUCTION, Kind.WINDOW):
            elements = step.elements if step.kind is Kind.WINDOW else self._graph[step.inputs[0]].elements
            return self._launch(node, inputs, elements, step.work)
        if step.kind is Kind.NORM:
            self._launch(node, inputs, step.elements, step.work, stored=0)  # its statistics are too few to count
            loads = loads | {node: 0}
        elif step.kind is Kind.LOOKUP:
            loads = dict.fromkeys(loads, 0)
        elif any(self._graph[operand].elements > step.elements for operand in step.inputs):  # a slice
            loads = {source: min(size, step.bytes) for source, size in loads.items()}
        self._expressions[node] = _Expression(
            loads, efforts | {node: step.effort} if step.kind is Kind.POINTWISE else efforts
        )

    def _wait_for_shuffled(self, join: Step) -> None:
        """Parts of one stored tensor are read at other places than they were written, and so by a later kernel.

        The same goes for parts of rows that one kernel would have to loop over.
        """
        sources = Counter(source for operand in join.inputs for source in self._expression(operand).loads)
        for source, count in sources.items():
            step = self._graph[source]
            if count > 1 and (step.work.loops or (step.kind is Kind.POINTWISE and step.elements >= join.elements)):
                self._stages[source] = max(self._stages[source], join.stage)

    def _store(self, node: Node) -> Node:
        """Returns the step whose memory holds the value."""
        expression, step = self._expression(node), self._steps.get(node)
        if step is not None and step.kind is Kind.VIEW:
            holder = self._store(step.inputs[0])
            self._expressions[node] = _Expression({holder: min(step.bytes, self._graph[holder].bytes)}, {})
            return holder
        if step is not None and expression.loads != {node: step.bytes}:
            self._launch(node, expression, step.elements, Work())
            self._refresh_views(node)
        return node

    def _refresh_views(self, node: Node) -> None:
        """Views that were taken earlier now read what has been stored."""
        for view in node.users:
            if view in self._expressions and view in self._steps and self._steps[view].kind is Kind.VIEW:
                self._store(view)
                self._refresh_views(view)

    def _launch(
        self, node: Node, expression: _Expression, elements: int, work: Work, stored: int | None = None
    ) -> None:
        loads, efforts = expression
        stores = {node: self._graph[node].bytes if stored is None else stored}
        stage = max((self._stages[source] for source in loads), default=(0, 0))
        self._expressions[node] = _Expression(dict(stores), {})
        self._stages[node] = self._graph[node].stage if work.apart else stage
        peers = self._kernels[node if work.apart else (stage, elements)]
        reduces = self._graph[node].kind in (Kind.NORM, Kind.REDUCTION) and stores[node] < elements
        large = [source for source in loads if not self._graph[source].is_broadcast_over(elements)]
        for peer in peers:
            if len({work.length, peer.work.length} - {0}) > 1:  # a kernel has one length of reduction
                continue
            # A broadcast operand in common is not enough to join a reduction.
            telling = large if reduces or peer.reduces else loads
            if any(source in peer.stores for source in loads) or any(source in peer.loads for source in telling):
                peer.reduces |= reduces
                peer.loads |= {source: size for source, size in loads.items() if source not in peer.stores}
                peer.efforts |= efforts
                peer.stores |= stores
                least, each_step = peer.work.least + work.least, peer.work.each_step or work.each_step
                peer.work = Work(least=least, length=peer.work.length or work.length, each_step=each_step)
                return
        peers.append(_Kernel(elements, dict(loads), dict(efforts), stores, work, reduces))
