"""What tracing recorded of each value: its dtype, its sizes and its strides.

Ranks, dtypes and symbolic sizes hold for every run of a graph. The sizes and strides of the example do not, so the
functions that read those stand apart, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true, sym_eq

from ..._compat.graphs import FakeTensor, depends_on_sizes
from ..._compat.symbols import example_of
from ..._core.geometry import stride_order
from ..._integration.schema import FLOATS

SMALL = 4  # a broadcast operand has at most a quarter of the elements


@dataclass(frozen=True, eq=False)
class Derived:
    """A call that is not in the graph, so that a fusion can be weighed without changing anything."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: Any
    after: tuple[Derived, ...] = ()  # calls that write its memory


Operand = Node | Derived
Size = int | torch.SymInt


def value(item: object) -> Any:
    """The fake tensor or symbol that stands for a result. A constant stands for itself."""
    if isinstance(item, Node):
        meta = item.meta
        return meta["example_value"] if "example_value" in meta else meta.get("val")
    return item.value if isinstance(item, Derived) else item


def results(item: object) -> list[Tensor]:
    """The tensors that a call returns."""
    known = value(item)
    return [x for x in (known if isinstance(known, (tuple, list)) else [known]) if isinstance(x, Tensor)]


def is_tensor(item: object) -> bool:
    return isinstance(value(item), Tensor)


def is_float_tensor(item: object) -> bool:
    known = value(item)
    return isinstance(known, Tensor) and known.dtype in FLOATS


def unfit(item: object) -> str | None:
    """Why the rewrite cannot reason about this tensor, if so."""
    tensor = value(item)
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_nested:
        return "an operand is not a plain dense tensor"
    if tensor.fake_device.type not in ("cuda", "cpu"):
        return f"there are no kernels for {tensor.device.type} tensors"
    is_static = all(isinstance(n, int) for n in tensor.shape)
    return "a size depends on data" if not is_static and has_free_unbacked_symbols(tensor) else None


def is_number(item: object) -> bool:
    """Whether it may be written into the graph as a constant.

    Under `dynamic=True` a module's floats are graph inputs. Reading one guards the compiled code on its value, so those
    count. A number that is computed from a size or from data does not: an exported program has no such guards.
    """
    known = value(item)
    if isinstance(known, torch.SymFloat):
        return example_of(known) is not None and not depends_on_sizes(known)
    return isinstance(known, (int, float))


def equals(item: object, number: float) -> bool:
    """Only a yes adds a guard."""
    return is_number(item) and example_of(value(item)) == number and float(value(item)) == number


def constant(n: Size) -> int | None:
    """A size or stride that cannot vary."""
    example = example_of(n)
    return example if example is not None and statically_known_true(n == example) else None


def same_sizes(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """In every run of the graph."""
    if all(isinstance(n, int) for n in (*a, *b)):
        return tuple(a) == tuple(b)
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def same_shape(a: object, b: object) -> bool:
    return same_sizes(value(a).shape, value(b).shape)


# What follows reads the example that the graph was traced with, and adds no guard. So it may steer a choice between
# two rewrites that are both right, but never decide whether one is.


def example_sizes(item: object) -> list[int]:
    return [(n if type(n) is int else example_of(n)) or 1 for n in value(item).shape]


def example_strides(item: object) -> list[int]:
    return [(n if type(n) is int else example_of(n)) or 0 for n in value(item).stride()]


def example_numel(item: object) -> int:
    return math.prod(example_sizes(item))


def example_bytes(item: object) -> int:
    return example_numel(item) * value(item).dtype.itemsize


def is_small(operand: object, beside: object) -> bool:
    return is_float_tensor(operand) and example_numel(operand) * SMALL <= example_numel(beside)


def example_order(item: object) -> list[int]:
    return stride_order(example_sizes(item), example_strides(item))
