"""Parts convolutions from their biases while the rewrite runs.

cuDNN adds no bias, so on a GPU that is a pass of its own. Written as one, it can join the op that follows.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import Graph, Node

from .._compat.graphs import is_erased
from . import nodes
from .values import aten, cast, derive, emit, is_float_tensor, per_channel, unfit, value

_MARK = "tritonops_bias"


def is_bias(node: Any) -> bool:
    """Whether this is an add that `apart` wrote."""
    return isinstance(node, Node) and _MARK in node.meta


@contextmanager
def apart(graph: Graph) -> Iterator[None]:
    """Each bias that no op has taken goes back into its convolution."""
    parted = []
    for convolution in list(graph.nodes):
        if nodes.name_of(convolution) in nodes.CONVOLUTIONS and (bias := _bias_of(convolution)) is not None:
            users, made = list(convolution.users), dict[Any, Node]()
            vector = cast(per_channel(bias, value(convolution).dim()), value(convolution).dtype)  # as autocast does
            with graph.inserting_before(convolution.next):
                add = emit(derive(aten.add.Tensor, convolution, vector), convolution, made)
            add.meta[_MARK] = True
            for user in users:
                user.replace_input_with(convolution, add)
            convolution.update_arg(2, None)
            parted.append((convolution, bias, add, list(made.values())))
    yield
    for convolution, bias, add, added in parted:
        if list(convolution.users) == [add]:
            convolution.update_arg(2, bias)
            add.replace_all_uses_with(convolution)
        del add.meta[_MARK]
        for node in reversed(added):
            if not node.users and not is_erased(node):
                graph.erase_node(node)


def _bias_of(convolution: Node) -> Node | None:
    """Of a batch of plain tensors, and only one that the rewrite cannot replace."""
    bias = convolution.args[2] if len(convolution.args) > 2 else None
    if not isinstance(bias, Node) or bias.op not in ("placeholder", "get_attr") or not is_float_tensor(bias):
        return None
    is_batch = value(convolution).dim() == value(convolution.args[1]).dim()
    return bias if is_batch and not unfit(convolution) and not unfit(bias) else None
