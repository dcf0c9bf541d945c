"""Parts convolutions from their biases while the rewrite runs.

cuDNN adds no bias, so on a GPU that is a pass of its own. Written as one, it can join the op that follows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.fx import Graph, Node

from ..._compat.graphs import is_erased
from . import calls
from .derived import NOTE, aten, cast, derive, emit, per_channel
from .metadata import Operand, is_float_tensor, unfit, value
from .strides import Strides

_MARK = NOTE + "bias"


def is_bias(node: object) -> bool:
    """Whether this is an add that `biases_apart` wrote."""
    return isinstance(node, Node) and _MARK in node.meta


def parted_bias(add: Node) -> Node:
    """The vector that such an add stands for, as the convolution had it."""
    return add.meta[_MARK]


@contextmanager
def biases_apart(graph: Graph, strides: Strides, is_gpu: Callable[[torch.device], bool]) -> Iterator[None]:
    """Each bias that no op has taken goes back into its convolution."""
    parted = []
    for convolution in list(graph.nodes):
        bias = _bias_of(convolution) if calls.name_of(convolution) in calls.CONVOLUTIONS else None
        # On the CPU, a convolution adds its bias before it rounds to half precision.
        if bias is not None and (is_gpu(value(convolution).device) or value(convolution).dtype.itemsize > 2):
            users, made = list(convolution.users), dict[Operand, Node]()
            vector = cast(per_channel(bias, value(convolution).dim()), value(convolution).dtype)  # as autocast does
            with graph.inserting_before(convolution.next):
                add = emit(derive(aten.add.Tensor, convolution, vector), convolution, made)
            add.meta[_MARK] = bias
            strides.stands_for(convolution, add)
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
    bias = calls.argument(convolution, 2)
    if not isinstance(bias, Node) or bias.op not in ("placeholder", "get_attr") or not is_float_tensor(bias):
        return None
    if unfit(convolution) or unfit(bias):
        return None
    return bias if value(convolution).dim() == value(convolution.args[1]).dim() else None
