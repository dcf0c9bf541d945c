"""Where the layout of a tensor can show, and what it would be for inputs that lie otherwise than the example."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import torch
from torch.fx import Graph, Node

from ..._core.geometry import channels_last_order, dense_strides, suggests_channels_last
from . import calls
from .calls import name_of
from .memory import Memory
from .metadata import example_sizes, example_strides, is_float_tensor, is_tensor, results, value
from .probe import Spec, describe, observe

_ALWAYS_CONTIGUOUS = ("layer_norm", "instance_norm", "linear", "mm", "bmm")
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
_TRACED_OTHERWISE = ("group_norm", "batch_norm", "max_pool1d")
_MOST_VARIED = 3  # inputs whose layout is also varied alone, and along with those of the same shape

Trial = dict[Node, Hashable]  # each node's result, for one layout of the graph's inputs


def is_always_contiguous(node: Node) -> bool:
    return name_of(node) in _ALWAYS_CONTIGUOUS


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
            if is_always_contiguous(node) or all(x in found or not results(x) for x in node.all_input_nodes):
                found.add(node)
    return found


def trials(graph: Graph, memory: Memory, inputs: Sequence[Node]) -> list[Trial]:
    """First for the example, and then for those other layouts of `inputs` with which the graph runs."""
    example = {node: describe(value(node)) for node in inputs if is_float_tensor(node)}
    usual = {node: spec for node, spec in example.items() if isinstance(spec, Spec) and len(spec.shape) > 1}
    contiguous, permuted = ({node: _dense(spec, last) for node, spec in usual.items()} for last in (False, True))
    varied = list(usual)[:_MOST_VARIED]
    groups = [[node] for node in varied] + [
        [x for x in usual if usual[x].shape == usual[node].shape] for node in varied
    ]
    partly = [contiguous | {node: permuted[node] for node in group} for group in groups]
    found: list[Trial] = []
    for layouts in dict.fromkeys(tuple(each.items()) for each in (usual, contiguous, permuted, *partly)):
        trial: Trial = dict(layouts)
        succeeded = [replay(node, trial, memory.effects[node].is_opaque) for node in graph.nodes]
        if all(succeeded) or not found:
            found.append(trial)
    return found


def replay(node: Node, trial: Trial, is_opaque: bool = False) -> bool:
    """Adds a node's result to a trial that has its operands. Where the call fails, that is the example's."""
    succeeded = True
    if node not in trial:
        trial[node] = recorded = describe(value(node))
        if node.op.startswith("call_") and results(node) and not is_opaque and any(map(results, node.all_input_nodes)):
            seen = observe(node, trial)
            if succeeded := seen.succeeded:
                trial[node] = seen.result
            if isinstance(recorded, Spec) and isinstance(result := trial[node], Spec):
                # The probe does not know whether autocast is on at this node, so only its strides count.
                trial[node] = _as_in_eager(node, result._replace(dtype=recorded.dtype), trial)
    return succeeded


def is_traced_otherwise(node: Node) -> bool:
    """Whether it is one of the ops whose fake kernel may give another layout than the real one."""
    if name_of(node) == "layer_norm" and is_tensor(node):  # it may keep its input's strides in dims of size 1
        return tuple(example_strides(node)) != dense_strides(example_sizes(node))
    return name_of(node) in _TRACED_OTHERWISE and is_tensor(node) and value(node).device.type == "cpu"


def _as_in_eager(node: Node, result: Spec, trial: Trial) -> Spec:
    """On the CPU, each of those ops is channels-last on a channels-last image or volume, and otherwise contiguous."""
    if is_always_contiguous(node):
        return _dense(result, is_channels_last=False)
    first = calls.argument(node, 0)
    if not isinstance(first, Node) or not isinstance(source := trial.get(first), Spec):
        return result
    if name_of(node) in ("view", "reshape") and 1 in result.shape and value(first).dtype == value(node).dtype:
        # Fake tensors give dims of size 1 other strides than real ones do. Meta tensors do not.
        real = torch.empty_strided(source.shape, source.strides, device="meta").reshape(result.shape)
        return result._replace(strides=real.stride())
    if not is_traced_otherwise(node):
        return result
    rank = len(source.shape)
    if name_of(node) == "group_norm":
        return _dense(result, rank in (4, 5) and suggests_channels_last(source.shape, source.strides))
    lying = [d for d in order_of(source) if source.shape[d] != 1 and source.strides[d] != 0]
    is_channels_last = rank in (4, 5) and lying == [d for d in channels_last_order(rank) if d in lying] != sorted(lying)
    return _dense(result, is_channels_last)


def order_of(spec: Spec) -> list[int]:
    """The dims, from outermost to innermost."""
    return sorted(range(len(spec.shape)), key=lambda d: (-spec.strides[d], spec.shape[d] == 1))


def telling_strides(spec: Hashable) -> tuple[int, ...] | None:
    """Those of the dims that have more than one element."""
    if not isinstance(spec, Spec):
        return None
    return tuple(stride for n, stride in zip(spec.shape, spec.strides, strict=True) if n != 1)


def _dense(spec: Spec, is_channels_last: bool) -> Spec:
    """A matrix that is not contiguous is transposed."""
    order = channels_last_order(len(spec.shape)) if len(spec.shape) > 2 else (1, 0)
    return spec._replace(strides=dense_strides(spec.shape, order if is_channels_last else None))


def earlier_tensors(node: Node) -> Iterator[Node]:
    """The nearest first."""
    while (node := node.prev).op != "root":
        if is_tensor(node):
            yield node
