"""What each node of a graph is to Inductor, and what one of our ops would be in its place."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch.fx import Node

from ..graph import calls
from ..graph.calls import name_of
from ..graph.derived import is_view, parts
from ..graph.memory import Memory
from ..graph.metadata import (
    SMALL,
    Derived,
    Operand,
    example_bytes,
    example_numel,
    is_small,
    is_tensor,
    results,
    unfit,
    value,
)
from ..match.match import Match
from . import kernels
from .kernels import Work
from .layouts import Layouts, traced_innermost

_OPAQUE = (*calls.CONVOLUTIONS, *calls.PRODUCTS, "", "einsum", "multi_head_attention_forward", "sort", "topk")
_REDUCTIONS = ("mean", "sum", "var", "std", "var_mean", "norm", "amax", "amin", "softmax", "log_softmax")
_REREADING = ("gelu", "silu", "hardswish")
_LOOKUPS = ("embedding", "index_select", "gather")

Stage = tuple[int, int]  # kernels of one stage do not wait for each other


class Kind(enum.IntEnum):
    VIEW = enum.auto()
    POINTWISE = enum.auto()
    LOOKUP = enum.auto()  # indices may repeat, so that it reads from the cache: no gain can rest on sparing it
    NORM = enum.auto()  # a reduction, and then a pointwise step
    REDUCTION = enum.auto()
    WINDOW = enum.auto()  # reads a stored input many times
    OPAQUE = enum.auto()


class Step(NamedTuple):
    inputs: tuple[Node, ...]
    stage: Stage  # at which its result is ready, if a kernel has to end before that is used
    kind: Kind
    elements: int
    bytes: int
    work: Work
    effort: float  # of its arithmetic, for each element of each kernel that it is inlined into
    rereads: bool  # it uses its input twice, once that is in float32
    joins: bool  # its inputs may be different parts of one tensor
    is_stored: bool  # whatever uses it
    cost: float = 0.0  # of one of our ops

    @property
    def nature(self) -> tuple[object, ...]:
        """All but its place in the graph."""
        return self[2:]

    def is_broadcast_over(self, elements: int) -> bool:
        return self.elements * SMALL <= elements


class Steps:
    def __init__(self, memory: Memory, bare: Mapping[Node, Match], layouts: Layouts) -> None:
        self._memory, self._layouts, self.position = memory, layouts, memory.position
        self.of_node: dict[Node, Step] = {}
        self._of_match: dict[Match, dict[Node, Step]] = {}
        for node in memory.position:
            if results(node) or node.op == "output":
                self.of_node[node] = self._step(node, bare.get(node))
        self._tables = self._find_tables()

    def _step(self, node: Node, bare: Match | None) -> Step:
        inputs = tuple(operand for operand in node.all_input_nodes if operand in self.of_node)
        name, kind, work, tensors = name_of(node), Kind.POINTWISE, Work(), results(node)
        if any(map(unfit, tensors)):
            kind, tensors = Kind.OPAQUE, []
        elif name in _OPAQUE:
            kind = Kind.OPAQUE
        elif bare is not None and name not in _REDUCTIONS and name != "rsqrt":
            if (reducing := kernels.of_inductor(bare, self._layouts)) is not None:
                pooled = Kind.WINDOW if kernels.reduced_dims(bare) is None else Kind.REDUCTION
                kind, work = pooled if "pool" in name else Kind.NORM, reducing
        elif name in _REDUCTIONS and inputs and is_tensor(inputs[0]):
            kind = Kind.NORM if "softmax" in name else Kind.REDUCTION
            dims = calls.dims(node, 2 if name == "norm" else 1) or list(range(value(inputs[0]).dim()))
            plain = kernels.of_plain_reduction(kernels.Reduction.of(inputs[0], dims, self._layouts))
            work = (bare and kernels.of_inductor(bare, self._layouts)) or plain
        elif name in _LOOKUPS:
            kind = Kind.LOOKUP
        elif len(inputs) == 1 and self._memory.effects[node].is_view:
            kind = Kind.VIEW
        depth = max((self.of_node[operand].stage[0] for operand in inputs), default=0)
        stage = (depth + 1, 0) if kind is Kind.OPAQUE else (depth, self.position[node])
        effort = kernels.EFFORT.get(name, 0) if name != "div" or len(inputs) > 1 else 0
        elements, nbytes = sum(map(example_numel, tensors)), sum(map(example_bytes, tensors))
        joins = name in ("cat", "stack")
        is_stored = joins and any(name_of(user) == "pad" for user in node.users)  # each piece writes its own part
        return Step(inputs, stage, kind, elements, nbytes, work, effort, name in _REREADING, joins, is_stored)

    def regions(self) -> list[list[Node]]:
        """The steps that Inductor could fuse with one another, in order. A choice in one leaves the others alone."""
        leaders = {node: node for node in self.of_node}

        def leader(node: Node) -> Node:
            while leaders[node] is not node:
                leaders[node] = node = leaders[leaders[node]]
            return node

        fusable = [node for node, step in self.of_node.items() if step.kind is not Kind.OPAQUE]
        for node in fusable:
            for operand in self.of_node[node].inputs:
                leaders[leader(operand)] = leader(node)
        regions = defaultdict(list)
        for node in fusable:
            regions[leader(node)].append(node)
        return list(regions.values())

    def _find_tables(self) -> set[Node]:
        """The pointwise steps whose values are only ever broadcast over larger tensors."""
        tables = set[Node]()
        for node, step in reversed(self.of_node.items()):
            users = [self.of_node[user] for user in node.users if user in self.of_node and user not in tables]
            is_broadcast = all(user.kind is Kind.POINTWISE and step.is_broadcast_over(user.elements) for user in users)
            if step.kind in (Kind.POINTWISE, Kind.VIEW) and node.users and is_broadcast:
                tables.add(node)
        return tables

    def tables_behind(self, run: Iterable[Node]) -> set[Node]:
        """Those from which these steps are computed, such as the angles that all layers share."""
        found, waiting = set[Node](), list(run)
        while waiting:
            for operand in self.of_node[waiting.pop()].inputs:
                if operand in self._tables and operand not in found:
                    found.add(operand)
                    waiting.append(operand)
        return found

    def stored_for(self, match: Match) -> set[Node]:
        """The steps whose memory the op reads."""

        def holder(node: Node) -> Node:
            while node in self._tables and self.of_node[node].kind is Kind.VIEW:
                node = self.of_node[node].inputs[0]
            return node

        return set(map(holder, match.operands))

    def of_match(self, match: Match) -> dict[Node, Step]:
        """Those of the nodes that it replaces, once it has."""
        if match not in self._of_match:
            last = self.of_node[match.last]
            inputs = tuple(sorted(match.operands & self.of_node.keys(), key=self.position.__getitem__))
            cost = sum(map(self._cost_of, match.launches))
            steps = {match.last: last._replace(kind=Kind.OPAQUE, inputs=inputs, cost=cost)}
            for extra in match.extras:
                steps[extra] = self.of_node[extra]._replace(kind=Kind.OPAQUE, inputs=(), stage=last.stage)
            if match.inner is not None and match.inner in match.extras:  # its users read it where it was written
                part = steps[match.inner]
                steps[match.inner] = part._replace(kind=Kind.POINTWISE, inputs=(match.last,), effort=0, rereads=False)
            self._of_match[match] = steps
        return self._of_match[match]

    def _cost_of(self, match: Match) -> float:
        x, layouts, work = match.input, self._layouts, kernels.of_ours(match, self._layouts)
        tensors = {name: item for name, item in match.arguments.items() if is_tensor(item)}
        out = tensors.pop("out", None)
        moved: float = sum(self.of_node[node].bytes for node in match.extras if node is not match.inner)
        is_across = out is not None and traced_innermost(out) != layouts.innermost(x)
        moved += self.of_node[match.inner or match.last].bytes * (kernels.STRAY_STORE if is_across else 1)
        for name, item in tensors.items():
            is_stray = not is_small(item, x) and _from_end(item, layouts) != _from_end(x, layouts)
            is_reread = work.apart and (name == "input" or (name.startswith("pre_") and not match.extras))
            moved += example_bytes(item) * (kernels.STRAY if is_stray else 1) * (1 + is_reread)
        cost = work.launches * kernels.LAUNCH + max(moved, work.least)
        if any(isinstance(part, Derived) and not is_view(part) for part in parts(list(tensors.values()))):
            cost += kernels.LAUNCH  # for the operands that have to be computed first
        last = self.of_node[match.last]
        if match.inner is not None:  # the rest of the tensor is read, and all of it is written
            around = 2 * last.bytes - self.of_node[match.inner].bytes
            cost += kernels.LAUNCH + max(around, kernels.EFFORT["pad"] * last.elements)
        if self._is_copied(match) or _is_quantized_next(match):
            cost += kernels.LAUNCH + 2 * last.bytes
        return kernels.with_margin(cost, match)

    def _is_copied(self, match: Match) -> bool:
        """Whether a user insists on another layout, in which Inductor's own kernel would have stored the result."""
        if match.view is not None or not is_tensor(match.last):
            return False
        is_contiguous = match.op in kernels.ROW_NORMS
        given = value(match.last).dim() - 1 if is_contiguous else self._layouts.innermost(match.input)
        given = given if match.inner is None else traced_innermost(match.arguments["out"])
        wanted = {
            traced_innermost(match.last) if user.op == "output" else self._layouts.innermost(user)
            for user in match.last.users
            if user.op == "output" or name_of(user) in calls.CONVOLUTIONS
        }
        return traced_innermost(match.last) is not None and any((dim == 1) != (given == 1) for dim in wanted)


def _is_quantized_next(match: Match) -> bool:
    """A weight of a tensor subclass, such as torchao's, hides steps on the input that Inductor fuses with a norm."""
    products = (user for user in match.last.users if name_of(user) in calls.PRODUCTS)
    return any(unfit(tensor) for product in products for tensor in product.all_input_nodes if is_tensor(tensor))


def _from_end(tensor: Operand, layouts: Layouts) -> int | None:
    dim = layouts.innermost(tensor)
    return None if dim is None else dim - value(tensor).dim()
