"""Offsets along an axis that stands for several dims, for the kernels that walk memory in their own way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from ..._core.geometry import View
from ..._core.symbolic import assume, common_factor, is_symbolic, known
from .space import Dim, collapse

Constant: TypeAlias = tl.constexpr  # in a kernel's arguments: compiled in

_INT32_REACH = 2**31 - 2**22  # leaves room for the lanes past the end of the last tile


class Number(NamedTuple):
    """An integer of which the compiler knows all, or only that `unit` divides it.

    Triton compiles a kernel anew for each integer argument that becomes 1 or a multiple of 16, and inside a tuple that
    cannot be turned off. An odd code is neither, so a new batch or image size finds its kernel ready.
    """

    code: Constant | int
    unit: Constant

    @property
    def value(self) -> int:
        return getattr(self.code, "value", self.code) // 2 * self.unit.value


def number(n: int, fixed: bool = False, unit: int = 1) -> Number:
    """As much of `unit` as divides `n` is told to the compiler, which needs that to load whole vectors."""
    if not is_symbolic(n) and (fixed or n == 0):
        return Number(tl.constexpr(2 * n + 1), tl.constexpr(1))
    unit = common_factor(unit, n)
    return Number(2 * (n // unit) + 1, tl.constexpr(unit))


def constants(**values: Any) -> dict[str, Any]:
    return {name: tl.constexpr(value) for name, value in values.items()}


class Step(NamedTuple):
    """One dim of an axis, as one operand sees it."""

    size: Number
    stride: Number


def dim_of(views: Mapping[str, View], dim: int, fixed: bool = False) -> Dim:
    """Of views that have one shape."""
    size, strides = next(iter(views.values())).shape[dim], {role: view.strides[dim] for role, view in views.items()}
    return Dim(size, strides, fixed and not is_symbolic(size), reduced=False)


def stride_of(n: int, unit: int) -> Number:
    return number(n, known(n == 1), unit)


def vector(view: View, role: str, *axes: Sequence[Dim]) -> int:
    """The elements that one access can take of an operand that is walked along `axes`."""
    joined = [collapse(dims, [role]) for dims in axes]
    run = next((dims[0] for dims in joined if dims and known(dims[0].strides[role] == 1)), None)
    if run is None or view.misalignment:
        return 1
    return common_factor(view.vector, *(d.size if d is run else d.strides[role] for dims in joined for d in dims))


def steps(dims: Sequence[Dim], role: str, unit: int = 1) -> tuple[Step, ...]:
    """`dims` run from the innermost outwards. Those that the operand steps through evenly cost no division."""
    *inner, outer = collapse(dims, [role]) or [Dim(1, {role: 0}, fixed=True, reduced=False)]
    sizes = [number(dim.size or 1, dim.fixed, 1 if i else unit) for i, dim in enumerate(inner)]
    strides = (stride_of(dim.strides[role], unit) for dim in (*inner, outer))
    return tuple(map(Step, (*sizes, number(1, fixed=True)), strides))


def index_type(views: Iterable[View], *reaches: int) -> tl.constexpr:
    """Wide enough for every offset into `views`, and for `reaches`."""
    reaches = (*(n for view in views for n in (view.span, view.numel)), *reaches)
    return tl.constexpr(tl.int32 if assume(*(reach < _INT32_REACH for reach in reaches)) else tl.int64)


@triton.jit
def decode(n: Number, INDEX: tl.constexpr) -> tl.tensor:
    return tl.cast(n.code >> 1, INDEX) * n.unit


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Quotient and remainder of what is not negative. Unsigned division takes half the instructions."""
    UNSIGNED: tl.constexpr = tl.uint32 if index.dtype == tl.int32 else tl.uint64
    dividend, divisor = index.to(UNSIGNED), tl.cast(size, UNSIGNED)
    quotient = (dividend // divisor).to(index.dtype)
    # The compiler keeps track of a scalar's alignment through a difference, and of a tile's through a remainder.
    return quotient, (dividend % divisor).to(index.dtype) if len(index.shape) > 0 else index - quotient * size


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= index < size` in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint32 if index.dtype == tl.int32 else tl.uint64
    return index.to(UNSIGNED) < tl.cast(size, UNSIGNED)


@triton.jit
def offset(index: tl.tensor, along: tl.tuple) -> tl.tensor:
    total = tl.full((), 0, index.dtype)
    for i in tl.static_range(len(along) - 1):
        index, digit = divide(index, decode(along[i].size, index.dtype))
        total = digit * decode(along[i].stride, index.dtype) + total
    return index * decode(along[len(along) - 1].stride, index.dtype) + total
