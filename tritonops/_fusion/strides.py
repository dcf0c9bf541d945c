"""Lets fused results keep the layout that suits the kernels, up to the first user that could tell the difference.

A value is *loose* when its strides may differ from those it had in the original graph, which its node's fake value
goes on recording. Looseness passes through ops that accept any layout. Before any other user, such as a `.view()` or
the graph's output, the original strides are restored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._core.geometry import channels_last_order
from . import nodes
from .nodes import name_of, value
from .simplify import hand_over

aten = torch.ops.aten
_ROW_NORMS = ("layer_norm", "rms_norm")
_PERMUTING = ("permute", "movedim", "transpose", "flatten")
_SIZE_QUERIES = ("size", "sym_size", "dim", "numel", "sym_numel")


def _hint(n: Any) -> int:
    return n if isinstance(n, int) else n.node.hint


def dim_order(tensor: Tensor) -> list[int]:
    """From outermost to innermost. Reads the example's sizes, so that no guard is added."""
    return sorted(range(tensor.dim()), key=lambda d: (-_hint(tensor.stride(d)), _hint(tensor.shape[d]) == 1))


def lies_in(tensor: Tensor, order: Sequence[int]) -> bool:
    telling = [d for d in range(tensor.dim()) if _hint(tensor.shape[d]) != 1]
    return [d for d in dim_order(tensor) if d in telling] == [d for d in order if d in telling]


def add_call(graph: Graph, target: Any, args: Sequence[Any], like: Node, result: Any, **kwargs: Any) -> Node:
    """A new node at the graph's insertion point, which passes for `like` in stack traces."""
    node = graph.call_function(target, tuple(args), kwargs)
    node.meta = {key: item for key, item in like.meta.items() if key not in ("tensor_meta", "unbacked_bindings")}
    node.meta["example_value" if "example_value" in like.meta else "val"] = result
    return node


def _relaid(graph: Graph, node: Node, order: Sequence[int]) -> Node:
    """`node`, dense in this order of dims. It is copied only if it lies otherwise."""
    tensor = value(node)
    if list(order) == sorted(order):
        return add_call(graph, aten.contiguous.default, [node], node, tensor)
    if len(order) == 4 and tuple(order) == channels_last_order(4):
        return add_call(graph, aten.contiguous.default, [node], node, tensor, memory_format=torch.channels_last)
    with tensor.fake_mode:
        permuted = tensor.permute(order)
    node = add_call(graph, aten.permute.default, [node, list(order)], node, permuted)
    node = add_call(graph, aten.contiguous.default, [node], node, permuted)
    return add_call(graph, aten.permute.default, [node, [order.index(d) for d in sorted(order)]], node, tensor)


def follow_convolutions(graph: Graph, loose: set[Node]) -> None:
    """Has the ops read a convolution's result channels-last.

    Inductor runs convolutions that way, but hands a custom op the strides that it was traced with. An NCHW model would
    pay for a transpose on either side of each op.
    """
    for node in list(graph.nodes):
        if nodes.own_op(node) is None or not nodes.is_pure(node):
            continue
        for operand in node.all_input_nodes:
            source = operand
            while nodes.own_op(node) in _ROW_NORMS and name_of(source) in _PERMUTING:
                source = source.all_input_nodes[0]
            if name_of(source) != "conv2d" or nodes.unfit(operand) or value(source).dim() != 4:
                continue
            if (nodes.own_op(node) in _ROW_NORMS) == (source is operand):
                continue
            order = channels_last_order(4) if source is operand else range(value(operand).dim())
            if not lies_in(value(operand), order):
                with graph.inserting_before(node):
                    relaid = _relaid(graph, operand, order)
                node.replace_input_with(operand, relaid)
                loose.add(relaid)


def restore(graph: Graph, loose: set[Node]) -> None:
    for node in list(graph.nodes):
        touched = [operand for operand in node.all_input_nodes if operand in loose]
        if not touched or name_of(node) in _SIZE_QUERIES:
            continue
        if (written := nodes.overwrites(node)) is not None:
            if written in loose:
                loose.add(node)
        elif nodes.allocates(node) and not has_free_unbacked_symbols(value(node)):
            loose.add(node)
        else:
            for operand in touched:
                with graph.inserting_before(node):
                    restored = _relaid(graph, operand, dim_order(value(operand)))
                # This user may keep a view and write through it, so the copy is the value from here on.
                hand_over(operand, restored)
