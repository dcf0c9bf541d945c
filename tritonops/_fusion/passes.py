"""Estimates the launches and the memory traffic of a graph under Inductor, with or without some of our ops.

It follows what Inductor does. Pointwise steps are not run where they stand: they are inlined into each kernel that
needs their value. A value is stored when an opaque call reads it, or when several steps use it and it has too many
operands to compute again. Kernels over the same elements that are ready together become one.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from .._compat.graphs import tree_leaves
from . import costs, nodes
from .chains import Chain
from .costs import Work
from .layouts import Layouts, traced_innermost
from .nodes import name_of
from .values import SMALL, Derived, aliases, is_small, numel, parts, unfit, value

_MOST_RECOMPUTED = 4  # Inductor's `realize_reads_threshold`
_OPAQUE = (*nodes.CONVOLUTIONS, *nodes.PRODUCTS, "", "einsum", "multi_head_attention_forward", "sort", "topk")
_REDUCTIONS = ("mean", "sum", "var", "std", "var_mean", "norm", "amax", "amin", "softmax", "log_softmax")
_REREADING = ("gelu", "silu", "hardswish")
_LOOKUPS = ("embedding", "index_select", "gather")

Stage = tuple[int, int]  # kernels of one stage do not wait for each other


class Kind(enum.Enum):
    VIEW = enum.auto()
    POINTWISE = enum.auto()
    LOOKUP = enum.auto()  # indices may repeat, so that it reads from the cache: no gain can rest on sparing it
    NORM = enum.auto()  # a reduction, and then a pointwise step
    REDUCTION = enum.auto()
    WINDOW = enum.auto()  # reads a stored input many times
    OPAQUE = enum.auto()


@dataclass(frozen=True)
class Step:
    kind: Kind
    inputs: tuple[Node, ...]
    elements: int
    bytes: int
    stage: Stage  # at which its result is ready, if a kernel has to end before that is used
    work: Work = field(default_factory=Work)
    effort: float = 0.0  # of its arithmetic, for each element of each kernel that it is inlined into
    rereads: bool = False  # it uses its input twice, once that is in float32
    joins: bool = False  # its inputs may be different parts of one tensor
    cost: float = 0.0  # of one of our ops

    def is_broadcast_over(self, elements: int) -> bool:
        return self.elements * SMALL <= elements


class Passes:
    def __init__(self, graph: Graph, cores: Iterable[Chain], layouts: Layouts) -> None:
        self._layouts = layouts
        self.steps: dict[Node, Step] = {}
        self._of_chain: dict[Chain, dict[Node, Step]] = {}
        found = {core.root: core for core in cores}
        for position, node in enumerate(graph.nodes):
            results = [result for result in tree_leaves(value(node)) if isinstance(result, Tensor)]
            if results or node.op == "output":
                self.steps[node] = self._step(node, results, found.get(node), position)
        self._tables = self._find_tables()

    def _step(self, node: Node, results: list[Tensor], core: Chain | None, position: int) -> Step:
        inputs = tuple(operand for operand in node.all_input_nodes if operand in self.steps)
        name, kind, work = name_of(node), Kind.POINTWISE, Work()
        if name in _OPAQUE or any(map(unfit, results)):
            kind = Kind.OPAQUE
        elif core is not None and name not in _REDUCTIONS and name != "rsqrt":
            if (reducing := costs.of_inductor(core, self._layouts)) is not None:
                pooled = Kind.WINDOW if costs.reduced_dims(core) is None else Kind.REDUCTION
                kind, work = pooled if "pool" in name else Kind.NORM, reducing
        elif name in _REDUCTIONS and inputs:
            kind = Kind.NORM if "softmax" in name else Kind.REDUCTION
            dims = nodes.dims(node, 2 if name == "norm" else 1) or list(range(value(inputs[0]).dim()))
            plain = costs.of_plain_reduction(costs.Reduction.of(inputs[0], dims, self._layouts))
            work = (core and costs.of_inductor(core, self._layouts)) or plain
        elif name in _LOOKUPS:
            kind = Kind.LOOKUP
        elif inputs and not nodes.in_place(node):
            is_part = not isinstance(value(inputs[0]), Tensor)
            if is_part or nodes.permutation(node) or (len(inputs) == 1 and aliases(results[0], inputs[0])):
                kind = Kind.VIEW
        depth = max((self.steps[operand].stage[0] for operand in inputs), default=0)
        stage = (depth + 1, 0) if kind is Kind.OPAQUE else (depth, position)
        sized = [] if kind is Kind.OPAQUE and any(map(unfit, results)) else results
        effort = costs.EFFORT.get(name, 0) if name != "div" or len(inputs) > 1 else 0
        elements, nbytes = sum(map(numel, sized)), sum(map(_bytes, sized))
        return Step(kind, inputs, elements, nbytes, stage, work, effort, name in _REREADING, name in ("cat", "stack"))

    def regions(self) -> list[list[Node]]:
        """The steps that Inductor could fuse with one another, in order. A choice in one leaves the others alone."""
        leaders = {node: node for node in self.steps}

        def leader(node: Node) -> Node:
            while leaders[node] is not node:
                leaders[node] = node = leaders[leaders[node]]
            return node

        fusable = [node for node, step in self.steps.items() if step.kind is not Kind.OPAQUE]
        for node in fusable:
            for operand in self.steps[node].inputs:
                leaders[leader(operand)] = leader(node)
        regions = defaultdict(list)
        for node in fusable:
            regions[leader(node)].append(node)
        return list(regions.values())

    def cost(self, run: Sequence[Node], taken: Iterable[Chain]) -> float:
        """Of a run of a region's steps. What is computed before the run, or used after it, counts as stored.

        Tables are the exception, such as the angles that all layers share: a kernel computes those again however far
        away it is, until an op has had them stored.
        """
        tables = self._tables_of(run)
        steps = {node: self.steps[node] for node in sorted(tables.union(run))}
        used_outside = {node for node in run if any(u not in steps and u in self.steps for u in node.users)} - tables
        for chain in taken:
            if chain.last in steps:
                steps.update(self.steps_of(chain))
            elif chain.last < run[0]:
                used_outside |= tables.intersection(map(self._holder, chain.operands))
        return _Schedule(self.steps, steps, used_outside).cost()

    def _tables_of(self, run: Iterable[Node]) -> set[Node]:
        found, waiting = set[Node](), list(run)
        while waiting:
            new = self._tables.intersection(self.steps[waiting.pop()].inputs) - found
            found |= new
            waiting += new
        return found

    def _holder(self, node: Node) -> Node:
        while node in self._tables and self.steps[node].kind is Kind.VIEW:
            node = self.steps[node].inputs[0]
        return node

    def _find_tables(self) -> set[Node]:
        """The pointwise steps whose values are only ever broadcast over larger tensors."""
        tables = set[Node]()
        for node, step in reversed(self.steps.items()):
            users = [self.steps[user] for user in node.users if user in self.steps and user not in tables]
            is_broadcast = all(user.kind is Kind.POINTWISE and step.is_broadcast_over(user.elements) for user in users)
            if step.kind in (Kind.POINTWISE, Kind.VIEW) and node.users and is_broadcast:
                tables.add(node)
        return tables

    def steps_of(self, chain: Chain) -> dict[Node, Step]:
        """Those of `last` and `sum`, once the op has replaced them."""
        if chain not in self._of_chain:
            last, inputs = self.steps[chain.last], tuple(sorted(n for n in chain.operands if n in self.steps))
            cost = sum(map(self._cost_of, chain.calls))
            steps = {chain.last: replace(last, kind=Kind.OPAQUE, inputs=inputs, cost=cost)}
            if chain.sum is not None:
                steps[chain.sum] = replace(self.steps[chain.sum], kind=Kind.OPAQUE, inputs=(), stage=last.stage)
            self._of_chain[chain] = steps
        return self._of_chain[chain]

    def _cost_of(self, chain: Chain) -> float:
        x, layouts, work = chain.input, self._layouts, costs.of_ours(chain, self._layouts)
        tensors = {name: item for name, item in chain.arguments.items() if isinstance(value(item), Tensor)}
        moved = written = self.steps[chain.last].bytes
        moved += self.steps[chain.sum].bytes if chain.sum is not None else 0
        for name, item in tensors.items():
            is_stray = not is_small(item, x) and _from_end(item, layouts) != _from_end(x, layouts)
            is_reread = work.apart and (name == "input" or (name.startswith("pre_") and chain.sum is None))
            moved += _bytes(item) * (costs.STRAY if is_stray else 1) * (1 + is_reread)
        cost = work.launches * costs.LAUNCH + max(moved, work.least)
        computed = [part for part in parts(list(tensors.values())) if isinstance(part, Derived)]
        if any(not aliases(part, part.args[0]) for part in computed):
            cost += costs.LAUNCH
        if self._is_copied(chain):
            cost += costs.LAUNCH + 2 * written
        return costs.with_margin(cost, chain)

    def _is_copied(self, chain: Chain) -> bool:
        """Whether a user insists on another layout, in which Inductor's own kernel would have stored the result."""
        if chain.view is not None or not isinstance(value(chain.last), Tensor):
            return False
        is_contiguous = chain.op in costs.ROW_NORMS
        given = value(chain.last).dim() - 1 if is_contiguous else self._layouts.innermost(chain.input)
        wanted = {
            traced_innermost(chain.last) if user.op == "output" else self._layouts.innermost(user)
            for user in chain.last.users
            if user.op == "output" or name_of(user) in nodes.CONVOLUTIONS
        }
        return traced_innermost(chain.last) is not None and any((dim == 1) != (given == 1) for dim in wanted)


def _bytes(tensor: Any) -> int:
    return numel(tensor) * value(tensor).dtype.itemsize


def _from_end(tensor: Any, layouts: Layouts) -> int | None:
    dim = layouts.innermost(tensor)
    return None if dim is None else dim - value(tensor).dim()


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
        return self.work.launches * costs.LAUNCH + max(moved, arithmetic)


class _Schedule:
    """The kernels for some steps."""

    def __init__(self, graph: Mapping[Node, Step], steps: dict[Node, Step], used_outside: set[Node]) -> None:
        self._graph, self._steps = graph, steps
        self._expressions: dict[Node, _Expression] = {}
        self._stages: dict[Node, Stage] = {}  # of the stored values
        self._kernels: dict[Any, list[_Kernel]] = defaultdict(list)  # by stage and size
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
                elif uses[node] > 1 and self._is_long(node):
                    self._store(node)

    def cost(self) -> float:
        kernels = [kernel for peers in self._kernels.values() for kernel in peers]
        needed = self._kept.union(*(kernel.loads for kernel in kernels))
        return self._opaque + sum(kernel.cost(needed) for kernel in kernels)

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
        self._expressions[node] = _Expression(loads, efforts | {node: step.effort} if step.effort else efforts)

    def _wait_for_shuffled(self, join: Step) -> None:
        """Parts of one stored tensor are read at other places than they were written, and so by a later kernel."""
        sources = Counter(source for operand in join.inputs for source in self._expression(operand).loads)
        for source, count in sources.items():
            if (
                count > 1
                and self._graph[source].kind is Kind.POINTWISE
                and self._graph[source].elements >= join.elements
            ):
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
            # A broadcast operand in common is not enough to join a reduction.
            telling = large if reduces or peer.reduces else loads
            if any(source in peer.stores for source in loads) or any(source in peer.loads for source in telling):
                peer.reduces |= reduces
                peer.loads |= {source: size for source, size in loads.items() if source not in peer.stores}
                peer.efforts |= efforts
                peer.stores |= stores
                peer.work = Work(least=peer.work.least + work.least)
                return
        peers.append(_Kernel(elements, dict(loads), dict(efforts), stores, work, reduces))
