"""Where the layout of a tensor can show, and what it would be for inputs that lie otherwise than the example."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch.fx import Graph, Node

from ..._core.geometry import channels_last_order, dense_strides, stride_order, suggests_channels_last
from . import calls
from .calls import name_of
from .effects import effects_of
from .memory import Memory
from .metadata import is_float_tensor, is_tensor, results, value
from .probe import Spec, describe, observe, real_strides

ALWAYS_CONTIGUOUS = ("layer_norm", "instance_norm", "linear", "mm", "bmm")
# Beside elementwise ops and our own, these compute the same values from operands in any layout.
_ANY_LAYOUT = frozenset({
    *calls.NORMS, *calls.POOLS, *calls.CONVOLUTIONS, *calls.PRODUCTS, *calls.CASTS, *calls.SIZE_QUERIES,
    *calls.STRIDED_VIEWS, *calls.PLAIN_ACTIVATIONS, "reshape", "flatten", "contiguous", "clone", "copy", "setitem",
    "leaky_relu", "gelu", "hardtanh", "hardsigmoid", "mish", "elu", "prelu", "softplus", "where", "mean", "sum", "var",
    "amax", "norm", "softmax", "cat", "stack", "pad", "roll", "repeat", "pixel_shuffle", "interpolate",
    "upsample_nearest2d", "upsample_nearest3d", "upsample_bilinear2d", "empty_like", "new_empty",
    "_assert_tensor_metadata",
})  # fmt: skip
_STRIDE_READERS = ("stride", "storage_offset", "is_contiguous")  # parts of names, as of `as_strided` and `sym_stride`
_OTHERWISE_ON_THE_CPU = ("group_norm", "batch_norm", "max_pool1d")
_LIKE_ELEMENTWISE = ("empty_like", "flip")
_TINY = 1 << 16  # elements, up to which the CPU's own kernel is quick to ask, as it is behind a global pool
_MOST_VARIED = 3  # inputs whose layout is also varied alone, in pairs, and along with those of the same shape

Trial = dict[Node, Hashable]  # each node's result, for one layout of the graph's inputs


def is_plain_view(node: Node) -> bool:
    """A `view` of a shape, which `reshape` can stand in for."""
    return name_of(node) == "view" and not node.kwargs and not isinstance(value(node.args[-1]), torch.dtype)


def takes_any_layout(node: Node, memory: Memory) -> bool:
    """Whether it is known to work, and to mean the same, on operands in any layout. A `view` may become `reshape`."""
    effects = memory.effects[node]
    if effects.is_opaque or depends_on_layout(node, memory):
        return False
    if is_plain_view(node):
        return not memory.shows_aliasing(node)
    return effects.is_elementwise or name_of(node) in _ANY_LAYOUT or calls.own_op(node) is not None


def depends_on_layout(node: Node, memory: Memory) -> bool:
    """Whether it can give the graph other results, with no error, if an operand lies otherwise.

    After `flat = y.flatten()`, `flat.add_(1)` writes to a contiguous `y`, and to a copy of any other.
    """
    name, effects = name_of(node), memory.effects[node]
    if any(part in name for part in _STRIDE_READERS):
        return True
    is_always_a_view = name in (*calls.STRIDED_VIEWS, "view") or effects.returns is not None
    return bool(effects.shares) and not is_always_a_view and not effects.is_opaque and memory.shows_aliasing(node)


def independent_of_inputs(graph: Graph) -> set[Node]:
    """The tensors whose layout is the same however the graph's inputs lie."""
    found = set[Node]()
    for node in graph.nodes:
        if node.op not in ("placeholder", "get_attr") and name_of(node):
            if name_of(node) in ALWAYS_CONTIGUOUS or all(x in found or not results(x) for x in node.all_input_nodes):
                found.add(node)
    return found


def trials(graph: Graph, inputs: Sequence[Node]) -> list[Trial]:
    """First for the example, then for other layouts of `inputs`, the commonest first. The graph must run with them."""
    example = {node: describe(value(node)) for node in inputs if is_float_tensor(node)}
    usual = {node: spec for node, spec in example.items() if isinstance(spec, Spec) and len(spec.shape) > 1}
    contiguous = {node: dense(spec) for node, spec in usual.items()}
    varied = list(usual)[:_MOST_VARIED]
    alike = [[x for x in usual if usual[x].shape == usual[node].shape] for node in varied]
    groups = [list(usual), *alike, *map(list, itertools.combinations(varied, 2)), *([node] for node in varied)]
    others = [
        contiguous | {node: dense(usual[node], order(len(usual[node].shape))) for node in group}
        for order in (_channels_last, _transposed)
        for group in groups
    ]
    found: list[Trial] = []
    for layouts in dict.fromkeys(tuple(each.items()) for each in (usual, contiguous, *others)):
        trial: Trial = dict(layouts)
        succeeded = [replay(node, trial) for node in graph.nodes]
        if all(succeeded) or not found:
            found.append(trial)
    return found


def _transposed(rank: int) -> Sequence[int]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _channels_last(rank: int) -> Sequence[int]:
    return channels_last_order(rank) if rank > 2 else _transposed(rank)


def replay(node: Node, trial: Trial) -> bool:
    """Adds a node's result to a trial that has its operands. Where the call fails, that is the example's."""
    succeeded = True
    if node not in trial:
        trial[node] = recorded = describe(value(node))
        is_computed = node.op.startswith("call_") and results(node) and any(map(results, node.all_input_nodes))
        if is_computed and not effects_of(node).is_opaque:
            seen = observe(node, trial)
            if succeeded := seen.succeeded:
                trial[node] = seen.result
            if isinstance(recorded, Spec) and isinstance(result := trial[node], Spec):
                # The probe does not know whether autocast is on at this node, so only its strides count.
                trial[node] = _as_in_eager(node, result._replace(dtype=recorded.dtype), trial)
    return succeeded


def _as_in_eager(node: Node, result: Spec, trial: Trial) -> Spec:
    """Mends what a fake kernel gets wrong: the layout of a few norms and pools, and the strides of dims of size 1."""
    name, effects, source = name_of(node), effects_of(node), trial.get(node.all_input_nodes[0])
    if name in ALWAYS_CONTIGUOUS:
        return dense(result)
    if name in _OTHERWISE_ON_THE_CPU and result.device.type == "cpu" and isinstance(source, Spec):
        return by_format(source if name == "group_norm" else _without_ones(source), result)
    if 1 not in result.shape or effects.writes:
        return result
    operands = {x: trial[x] for x in node.all_input_nodes}
    tensors = {x: spec for x, spec in operands.items() if isinstance(spec, Spec)}
    if name in calls.NORMS and all(x.device.type == "cpu" and math.prod(x.shape) <= _TINY for x in tensors.values()):
        return result._replace(strides=real_strides(node, operands) or result.strides)
    if effects.is_view or name in calls.RESHAPES:  # meta tensors run the real code of a view
        on_meta = {x: spec._replace(device=torch.device("meta")) for x, spec in tensors.items()}
        strides = real_strides(node, operands | on_meta)
        return result._replace(strides=strides or result.strides)
    if effects.is_elementwise or name in _LIKE_ELEMENTWISE:  # its layout follows from its operands', not their sizes
        strides = real_strides(node, {x: _miniature(spec) for x, spec in operands.items()})
        return dense(result, order_of(result._replace(strides=strides))) if strides else result
    return result


def by_format(source: Spec, result: Spec) -> Spec:
    """Channels-last if `source` is an image or a volume that torch takes for such, and otherwise contiguous."""
    rank = len(source.shape)
    is_channels_last = rank in (4, 5) and suggests_channels_last(source.shape, source.strides)
    return dense(result, channels_last_order(rank) if is_channels_last else None)


def _without_ones(spec: Spec) -> Spec:
    """Contiguous or channels-last, by the dims that have several elements in memory, as `is_contiguous` goes."""
    lying = [d for d in order_of(spec) if spec.shape[d] != 1 and spec.strides[d] != 0]
    order = channels_last_order(len(spec.shape))
    return dense(spec, order if lying == [d for d in order if d in lying] != sorted(lying) else None)


def _miniature(spec: Hashable) -> Hashable:
    """On the CPU, with at most two elements along each dim, but with the same order of dims and the same gaps."""
    if not isinstance(spec, Spec):
        return spec
    shape, strides, step, extent = [min(n, 2) for n in spec.shape], [0] * len(spec.shape), 1, 1
    for d in (d for d in reversed(order_of(spec)) if spec.strides[d]):
        strides[d] = step * (2 if spec.strides[d] > extent else 1)
        step, extent = strides[d] * shape[d], max(extent, spec.strides[d] * spec.shape[d])
    return Spec(tuple(shape), tuple(strides), spec.dtype, torch.device("cpu"))


def order_of(spec: Spec) -> list[int]:
    return stride_order(spec.shape, spec.strides)


def dense(spec: Spec, order: Sequence[int] | None = None) -> Spec:
    return spec._replace(strides=dense_strides(spec.shape, order))


def earlier_tensors(node: Node) -> Iterator[Node]:
    """The nearest first."""
    while (node := node.prev).op != "root":
        if is_tensor(node):
            yield node
