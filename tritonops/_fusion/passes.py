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
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from .._compat import tree_leaves
from . import costs, nodes
from .chains import Chain
from .costs import Work
from .layouts import Layouts, traced_innermost
from .nodes import name_of
from .values import Derived, aliases, is_small, numel, parts, unfit, value

_MOST_RECOMPUTED = 4  # Inductor's `realize_reads_threshold`
_OPAQUE = (*nodes.CONVOLUTIONS, *nodes.PRODUCTS, "", "einsum", "multi_head_attention_forward", "sort", "topk")
_REDUCTIONS = ("mean", "sum", "var", "std", "var_mean", "norm", "amax", "amin", "softmax", "log_softmax")

Stage = tuple[int, int]  # kernels of one stage do not wait for each other


class Kind(enum.Enum):
    VIEW = enum.auto()
    POINTWISE = enum.auto()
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
    cost: float = 0.0  # of one of our ops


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
        elif inputs and not nodes.in_place(node):
            if not isinstance(value(inputs[0]), Tensor) or (len(inputs) == 1 and aliases(results[0], inputs[0])):
                kind = Kind.VIEW
        depth = max((self.steps[operand].stage[0] for operand in inputs), default=0)
        stage = (depth + 1, 0) if kind is Kind.OPAQUE else (depth, position)
        sized = [] if kind is Kind.OPAQUE and any(map(unfit, results)) else results
        return Step(kind, inputs, sum(map(numel, sized)), sum(map(_bytes, sized)), stage, work)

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
        """Of a run of a region's steps. What is computed before the run, or used after it, counts as stored."""
        steps = {node: self.steps[node] for node in run}
        for chain in taken:
            if chain.last in steps:
                steps.update(self.steps_of(chain))
        used_outside = {node for node in run if any(u not in steps and u in self.steps for u in node.users)}
        return _Schedule(self.steps, steps, used_outside).cost()

    def steps_of(self, chain: Chain) -> dict[Node, Step]:
        """Those of `last` and `sum`, once the op has replaced them."""
        if chain not in self._of_chain:
            last, inputs = self.steps[chain.last], tuple(sorted(n for n in chain.operands if n in self.steps))
            steps = {chain.last: replace(last, kind=Kind.OPAQUE, inputs=inputs, cost=self._cost_of(chain))}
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
        return cost * (1 + costs.DOUBT) + costs.CALL

    def _is_copied(self, chain: Chain) -> bool:
        """Whether a user insists on another layout, in which Inductor's own kernel would have stored the result."""
        if chain.view is not None or not isinstance(value(chain.last), Tensor):
            return False
        is_contiguous = chain.op in ("layer_norm", "rms_norm")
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


@dataclass
class _Kernel:
    loads: dict[Node, int]  # bytes, by the step that stored them
    stores: dict[Node, int]
    work: Work


class _Schedule:
    """The kernels for some steps."""

    def __init__(self, graph: Mapping[Node, Step], steps: dict[Node, Step], used_outside: set[Node]) -> None:
        self._graph, self._steps = graph, steps
        self._loads: dict[Node, dict[Node, int]] = {}  # what a kernel must load to have a value
        self._stages: dict[Node, Stage] = {}  # of the stored values
        self._kernels: dict[Any, list[_Kernel]] = defaultdict(list)  # by stage and size
        self._kept: set[Node] = set()  # read by opaque calls
        self._opaque = 0.0
        uses = Counter(used_outside)
        for node, step in reversed(steps.items()):
            if uses[node] or step.kind is Kind.OPAQUE:
                uses.update(step.inputs)
                uses.update(step.inputs[: step.kind is Kind.NORM])
        for node, step in steps.items():
            if uses[node] or step.kind is Kind.OPAQUE:
                self._add(node, step)
                if node in used_outside:
                    self._kept.add(self._store(node))
                elif uses[node] > 1 and len(self._loaded(node)) > _MOST_RECOMPUTED:
                    self._store(node)

    def _loaded(self, node: Node) -> dict[Node, int]:
        if node not in self._loads:
            self._loads[node], self._stages[node] = {node: self._graph[node].bytes}, self._graph[node].stage
        return self._loads[node]

    def _add(self, node: Node, step: Step) -> None:
        if step.kind is Kind.OPAQUE:
            self._kept.update(map(self._store, step.inputs))
            self._opaque += step.cost
            self._loads[node], self._stages[node] = {node: step.bytes}, step.stage
            return
        if step.kind is Kind.WINDOW and len(self._loaded(step.inputs[0])) > 1:
            self._kept.add(self._store(step.inputs[0]))
        loads: dict[Node, int] = {}
        for operand in step.inputs:
            loads |= self._loaded(operand)
        if step.kind in (Kind.VIEW, Kind.POINTWISE):
            if any(self._graph[operand].elements > step.elements for operand in step.inputs):  # a slice, or a lookup
                loads = {source: min(size, step.bytes) for source, size in loads.items()}
            self._loads[node] = loads
            return
        is_norm = step.kind is Kind.NORM
        elements = step.elements if step.kind is Kind.WINDOW else self._graph[step.inputs[0]].elements
        stored = {node: 0 if is_norm else step.bytes}  # a norm's statistics are too few to count
        self._launch(node, _Kernel(loads, stored, step.work), elements)
        self._loads[node] = loads | stored if is_norm else stored

    def _store(self, node: Node) -> Node:
        """Returns the step whose memory holds the value."""
        loads = self._loaded(node)
        step = self._steps.get(node)
        if step is not None and step.kind is Kind.VIEW:
            holder = self._store(step.inputs[0])
            self._loads[node] = {holder: min(step.bytes, self._graph[holder].bytes)}
            return holder
        if step is not None and loads != {node: step.bytes}:
            self._launch(node, _Kernel(dict(loads), {node: step.bytes}, Work()), step.elements)
            self._loads[node] = {node: step.bytes}
        return node

    def _launch(self, node: Node, kernel: _Kernel, elements: int) -> None:
        stage = max((self._stages[source] for source in kernel.loads), default=(0, 0))
        self._stages[node] = self._graph[node].stage if kernel.work.apart else stage
        peers = self._kernels[node if kernel.work.apart else (stage, elements)]
        for peer in peers:
            if any(source in peer.loads or source in peer.stores for source in kernel.loads):
                peer.loads = peer.loads | {s: size for s, size in kernel.loads.items() if s not in peer.stores}
                peer.stores |= kernel.stores
                peer.work = Work(least=peer.work.least + kernel.work.least)
                return
        peers.append(replace(kernel, stores=dict(kernel.stores)))

    def cost(self) -> float:
        kernels = [kernel for peers in self._kernels.values() for kernel in peers]
        needed = self._kept.union(*(kernel.loads for kernel in kernels))
        total = self._opaque
        for kernel in kernels:
            moved = sum(kernel.loads.values()) + sum(size for node, size in kernel.stores.items() if node in needed)
            total += kernel.work.launches * costs.LAUNCH + max(moved, kernel.work.least)
        return total
