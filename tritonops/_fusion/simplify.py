"""Clears away what stands between the steps of a pattern without changing any value."""

from __future__ import annotations

from torch import Tensor
from torch.fx import Graph, Node

from .._compat.dispatch import in_functorch_transform
from . import nodes
from .nodes import argument, name_of
from .values import equals, is_float_tensor, same_shape, value

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout")
_NEUTRAL = {"div": 1, "mul": 1, "add": 0}


def simplify(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and _is_leftover(node):
            graph.erase_node(node)
    for node in list(graph.nodes):
        if (source := _same_as(node)) is not None:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif (written := nodes.overwrites(node)) is not None and written.op != "placeholder":
            # After `y.relu_()`, the graph goes on naming `y`. Both are one tensor, so name its latest state.
            hand_over(written, node)
        elif name_of(node) in nodes.SIZE_QUERIES and is_float_tensor(asked := argument(node, 0)):
            node.update_arg(0, _earliest_like(asked))  # or the question would keep a step of a chain alive


def hand_over(old: Node, new: Node) -> None:
    """Makes the users of `old` that come after `new` use that instead."""
    for user in list(old.users):
        if user > new:
            user.replace_input_with(old, new)


def _earliest_like(tensor: Node) -> Node:
    """The first tensor of this shape among those that it is computed from, step by step."""
    while alike := [x for x in tensor.all_input_nodes if is_float_tensor(x) and same_shape(x, tensor)]:
        tensor = min(alike)
    return tensor


def _is_leftover(node: Node) -> bool:
    """An exported dtype check on an inner value, or a question that Dynamo has answered, such as `x.is_cuda`.

    So is the empty call by which a patched module learns its dtype.
    """
    if node.target in (getattr, in_functorch_transform):
        return True
    if name_of(node) == "_assert_tensor_metadata":
        return node.all_input_nodes[0].op != "placeholder"
    result = value(node)
    is_empty = isinstance(result, Tensor) and any(isinstance(n, int) and n == 0 for n in result.shape)
    return is_empty and bool(name_of(node)) and (nodes.is_pure(node) or nodes.overwrites(node) is not None)


def _same_as(node: Node) -> Node | None:
    """The operand that this node merely passes on."""
    source, name = argument(node, 0), name_of(node)
    if not (isinstance(source, Node) and is_float_tensor(source)):
        return None
    if name in _DROPOUTS and argument(node, 2, "training", "train", default=True) is False:
        return source
    if name != "_to_copy" and nodes.converted(node) and not nodes.cast_source(node):
        return source
    # diffusers divides each block's sum by a scale that is nearly always 1, and adds 0.0 for a missing bias.
    if name in _NEUTRAL and nodes.operands(node, name) and nodes.is_private(source, node):
        return source if equals(node.args[1], _NEUTRAL[name]) else None
    return None
