"""What is known of a graph's values while it is traced, and values that the rewrite derives from them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true, sym_eq
from torch.fx.node import map_aggregate

from .._compat.graphs import FakeTensor, as_dynamo_traces, example_of
from .._ops.checks import FLOATS

aten = torch.ops.aten
SMALL = 4  # a broadcast operand has at most a quarter of the elements


@dataclass(frozen=True, eq=False)
class Derived:
    """A call that is not in the graph, so that a fusion can be weighed without changing anything."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: Any
    after: tuple[Derived, ...] = ()  # calls that write its memory


def value(item: Any) -> Any:
    """The fake tensor or symbol that stands for a result. A constant stands for itself."""
    if isinstance(item, Node):
        return item.meta.get("example_value", item.meta.get("val"))
    return item.value if isinstance(item, Derived) else item


def derive(target: Any, *args: Any, **kwargs: Any) -> Derived:
    """Raises what the call would raise."""
    values = map_aggregate(args, value)
    mode = next((item.fake_mode for item in values if isinstance(item, FakeTensor)), contextlib.nullcontext())
    with torch.no_grad(), mode, as_dynamo_traces():
        result = target(*values, **map_aggregate(kwargs, value))
    return Derived(target, args, kwargs, result)


def cast(item: Any, dtype: torch.dtype) -> Any:
    return item if value(item).dtype == dtype else derive(aten.to.dtype, item, dtype)


def accumulating(item: Any) -> torch.dtype:
    """The dtype in which the kernels work on this tensor."""
    return torch.promote_types(value(item).dtype, torch.float32)


def per_channel(vector: Any, rank: int) -> Derived:
    """A vector that broadcasts along dim 1 of a tensor of this rank."""
    return derive(aten.reshape.default, vector, [-1] + [1] * (rank - 2))


def permuted(item: Any, order: list[int]) -> Any:
    """A tensor of lower rank first gets the dims that broadcasting would give it."""
    if order == sorted(order):
        return item
    while value(item).dim() < len(order):
        item = derive(aten.unsqueeze.default, item, 0)
    return derive(aten.permute.default, item, order)


def size(item: Any, dim: int) -> Any:
    n = value(item).shape[dim]
    return n if isinstance(n, int) else derive(aten.sym_size.int, item, dim % value(item).dim())


def parts(item: Any) -> Iterator[Node | Derived]:
    """The nodes and derived values in an argument, however nested."""
    if isinstance(item, (Node, Derived)):
        yield item
    if isinstance(item, Derived):
        yield from parts(item.args)
    elif isinstance(item, (tuple, list)):
        for inner in item:
            yield from parts(inner)


def add_call(graph: Graph, target: Any, args: Any, kwargs: Any, like: Node, result: Any) -> Node:
    """A new node at the graph's insertion point, which passes for `like` in stack traces."""
    node = graph.call_function(target, tuple(args), dict(kwargs))
    node.meta = {key: item for key, item in like.meta.items() if key not in ("tensor_meta", "unbacked_bindings")}
    node.meta["example_value" if "example_value" in like.meta else "val"] = result
    return node


def emit(item: Any, like: Node, known: dict[Any, Node]) -> Any:
    """Adds the derived values in `item` at the insertion point. `known` has, and gets, the node for each."""

    def one(part: Any) -> Any:
        if isinstance(part, Derived) and part not in known:
            args, kwargs, _ = emit((part.args, part.kwargs, part.after), like, known)
            known[part] = add_call(like.graph, part.target, args, kwargs, like, part.value)
        return known.get(part, part) if isinstance(part, (Node, Derived)) else part

    return map_aggregate(item, one)


def is_float_tensor(item: Any) -> bool:
    return isinstance(value(item), Tensor) and value(item).dtype in FLOATS


def is_number(item: Any) -> bool:
    return isinstance(value(item), (int, float, torch.SymFloat))


def constant(n: Any) -> int | None:
    """A size or stride that cannot vary."""
    example = example_of(n)
    return example if example is not None and statically_known_true(n == example) else None


def equals(item: Any, number: float) -> bool:
    """Under `dynamic=True` a module's floats are graph inputs. A yes guards the compiled code on the value."""
    return is_number(item) and example_of(value(item)) == number and float(value(item)) == number


def unfit(item: Any) -> str | None:
    """Why the rewrite cannot reason about this tensor, if so."""
    tensor = value(item)
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_nested:
        return "an operand is not a plain dense tensor"
    if tensor.device.type not in ("cuda", "cpu"):
        return f"there are no kernels for {tensor.device.type} tensors"
    return "a size depends on data" if has_free_unbacked_symbols(tensor) else None


def same_sizes(a: Any, b: Any) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def same_shape(a: Any, b: Any) -> bool:
    return same_sizes(value(a).shape, value(b).shape)


def aliases(a: Any, b: Any) -> bool:
    both = type(value(a)) is type(value(b)) is FakeTensor and value(a).layout == value(b).layout == torch.strided
    return both and value(a).untyped_storage() is value(b).untyped_storage()


# What follows reads the example that the graph was traced with, and adds no guard. So it may steer a choice between
# two rewrites, but never decide whether one is right.


def sizes(item: Any) -> list[int]:
    return [example_of(n) or 1 for n in value(item).shape]


def numel(item: Any) -> int:
    return math.prod(sizes(item))


def is_small(operand: Any, beside: Any) -> bool:
    return is_float_tensor(operand) and numel(operand) * SMALL <= numel(beside)


def dim_order(item: Any) -> list[int]:
    """From outermost to innermost."""
    strides, shape = [example_of(n) or 0 for n in value(item).stride()], sizes(item)
    return sorted(range(len(shape)), key=lambda d: (-strides[d], shape[d] == 1))


def same_layout(a: Any, b: Any) -> bool:
    telling = [d for d, n in enumerate(sizes(a)) if n != 1]
    return [d for d in dim_order(a) if d in telling] == [d for d in dim_order(b) if d in telling]
