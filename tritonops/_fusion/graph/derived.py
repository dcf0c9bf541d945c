"""Builds calls on the side, and adds those that are chosen to the graph."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from ..._compat.graphs import FakeTensor, OpOverload, as_dynamo_traces, expression_of
from .memo import recalled
from .metadata import Derived, Operand, is_tensor, value

aten = torch.ops.aten
Length = int | Derived
NOTE = "tritonops_"  # begins the keys of what the rewrite notes in a node's `meta` while it runs


def derive(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Derived:
    """Raises what the call would raise."""

    def run() -> Any:
        values = map_aggregate(args, value)
        mode = next((item.fake_mode for item in values if isinstance(item, FakeTensor)), contextlib.nullcontext())
        with torch.no_grad(), mode, as_dynamo_traces():
            return target(*values, **map_aggregate(kwargs, value))

    return Derived(target, args, kwargs, recalled((target, signature(args), signature(tuple(kwargs.items()))), run))


def signature(item: object) -> tuple[object, ...]:
    """Equal for arguments that no fake kernel can tell apart."""
    known = value(item)
    if isinstance(known, Tensor):
        geometry = (*known.shape, *known.stride(), known.storage_offset())
        return known.dtype, known.device, *map(expression_of, geometry)
    if isinstance(known, (tuple, list)):
        return tuple(map(signature, known))
    is_symbol = isinstance(known, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return type(known), expression_of(known) if is_symbol else known


def is_view(call: Derived) -> bool:
    """Whether it costs no kernel."""
    if not is_tensor(call) or not isinstance(call.target, OpOverload):
        return True
    return call.target.is_view and value(call).dtype.to_real() == value(call.args[0]).dtype.to_real()


def cast(item: Operand, dtype: torch.dtype) -> Operand:
    return item if value(item).dtype == dtype else derive(aten.to.dtype, item, dtype)


def zero(like: Node) -> Derived:
    """A scalar tensor on the same device, which the whole graph shares."""
    options = {"dtype": torch.float32, "device": value(like).device}
    made = Derived(aten.zeros.default, ([],), options, derive(aten.new_zeros.default, like, [], **options).value)
    return recalled((zero, like.graph, value(like).device), lambda: made)


def per_channel(vector: Operand, rank: int) -> Derived:
    """A vector that broadcasts along dim 1 of a tensor of this rank."""
    return derive(aten.reshape.default, vector, [-1] + [1] * (rank - 2))


def permuted(item: Operand, order: list[int]) -> Operand:
    """A tensor of lower rank first gets the dims that broadcasting would give it."""
    if order == sorted(order):
        return item
    while value(item).dim() < len(order):
        item = derive(aten.unsqueeze.default, item, 0)
    return derive(aten.permute.default, item, order)


def unpermuted(item: Operand, order: list[int]) -> Operand:
    """The inverse of `permuted`."""
    return permuted(item, [order.index(d) for d in sorted(order)])


def size(item: Operand, dim: int) -> Length:
    """A size that can vary is asked of the tensor when the graph runs."""
    n = value(item).shape[dim]
    return n if isinstance(n, int) else derive(aten.sym_size.int, item, dim % value(item).dim())


def total(*lengths: Length) -> Length:
    known: Length = sum(n for n in lengths if isinstance(n, int))
    for n in lengths:
        known = known if isinstance(n, int) else derive(operator.add, n, known) if known else n
    return known


def parts(item: object) -> Iterator[Operand]:
    """The nodes and derived calls in an argument, however nested."""
    if isinstance(item, (Node, Derived)):
        yield item
    if isinstance(item, Derived):
        yield from parts(item.args)
    elif isinstance(item, (tuple, list)):
        for inner in item:
            yield from parts(inner)


def emit(item: Operand, like: Node, known: dict[Operand, Node]) -> Node:
    """Adds the derived calls in `item` at the graph's insertion point. They pass for `like` in stack traces.

    `known` has, and gets, the node for each derived call. It may also map nodes to those that have replaced them.
    """
    if item not in known and isinstance(item, Derived):

        def emitted(part: Any) -> Any:
            return emit(part, like, known) if isinstance(part, (Node, Derived)) else part

        args, kwargs = map_aggregate(item.args, emitted), map_aggregate(item.kwargs, emitted)
        for write in item.after:
            emit(write, like, known)
        known[item] = node = like.graph.call_function(item.target, tuple(args), dict(kwargs))
        own = ("tensor_meta", "unbacked_bindings", NOTE)
        node.meta = {key: entry for key, entry in like.meta.items() if not key.startswith(own)}
        node.meta["example_value" if "example_value" in like.meta else "val"] = item.value
    return known[item] if isinstance(item, Derived) else known.get(item, item)


def hand_over(old: Node, new: Node) -> None:
    """Makes the users of `old` that come after `new` use that instead."""
    for user in list(old.users):
        if user > new:
            user.replace_input_with(old, new)
