"""Lets fused results keep the layout that suits the kernels, up to the first user that could tell the difference.

A value is *loose* when its strides may differ from those it had in the original graph, which its node's fake value
goes on recording. Looseness passes through ops that accept any layout, and through views that are only read. Before
any other user, such as the graph's output or a write through a view, the original strides are restored.
"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from . import nodes
from .nodes import name_of
from .simplify import hand_over
from .values import aten, derive, dim_order, emit, value


def restore(graph: Graph, loose: set[Node]) -> None:
    for node in list(graph.nodes):
        touched = [operand for operand in node.all_input_nodes if operand in loose]
        if not touched or name_of(node) in nodes.SIZE_QUERIES:
            continue
        if (written := nodes.overwrites(node)) is not None:
            if written in loose:
                loose.add(node)
        elif _takes_any_layout(node):
            loose.add(node)
        elif all(map(_is_only_read, touched)):
            loose.add(node)
            if name_of(node) == "view":  # nothing can tell a copy from the view
                node.target = "reshape" if node.op == "call_method" else aten.reshape.default
        else:
            for operand in touched:
                with graph.inserting_before(node):
                    restored = _relaid(operand)
                # This user may keep a view and write through it, so the copy is the value from here on.
                hand_over(operand, restored)


def _takes_any_layout(node: Node) -> bool:
    return nodes.allocates(node) and not has_free_unbacked_symbols(value(node))


def _is_only_read(tensor: Node) -> bool:
    """Whether every user, also by way of views, reads values and nothing else."""
    return all(
        name_of(user) in nodes.SIZE_QUERIES or _takes_any_layout(user) or (_is_plain_view(user) and _is_only_read(user))
        for user in tensor.users
    )


def _is_plain_view(node: Node) -> bool:
    name = name_of(node)
    if name not in nodes.VIEWS or nodes.in_place(node) or has_free_unbacked_symbols(value(node)):
        return False
    return name != "view" or (not node.kwargs and value(node).dtype == value(node.args[0]).dtype)


def _relaid(node: Node) -> Node:
    """`node`, dense in its original order of dims. It is copied only if it lies otherwise."""
    assert isinstance(value(node), Tensor)
    order = dim_order(node)
    if order == sorted(order):
        return emit(derive(aten.contiguous.default, node), node, {})
    dense = derive(aten.contiguous.default, derive(aten.permute.default, node, order))
    return emit(derive(aten.permute.default, dense, [order.index(d) for d in sorted(order)]), node, {})
