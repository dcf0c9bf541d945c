"""What a pooling op computes from a window's taps, whichever way the windows are walked.

A *cell* is a partial result: `(values,)`, or `(values, indices)` with index -1 where no tap has been seen yet.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from ..._core.activation import Activation, parse_activation
from ..common.epilogue import Activate, accumulator, activate, triton_dtype

_MOST_MULTIPLIED = 16  # whole exponents beyond this go through logarithms


@dataclass(frozen=True)
class Reducer:
    """A maximum, or a sum that is multiplied by `factor` and divided by the number of taps that are `counted`."""

    maximum: bool
    counted: str = "none"  # "input": taps inside it; "padded": taps inside it or its padding
    factor: float = 1.0
    norm: float | None = None  # of Lp pooling: taps are raised to it, and the result to its inverse
    activation: Activation = None

    @property
    def is_plain(self) -> bool:
        """A maximum or a mean of the taps as they are."""
        return self.norm is None and (self.maximum or self.counted != "none")


def integer_bounds(activation: Activation, dtype: torch.dtype) -> tuple[int, int] | tuple[None, None]:
    """An activation of integers, as the clamp that it has to be."""
    name, parameters = parse_activation(activation)
    if name is None:
        return None, None
    bounds = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0), "clamp": parameters}.get(name, ())
    if not bounds or not all(math.isinf(bound) or bound.is_integer() for bound in bounds):
        raise NotImplementedError(f"activation of {dtype} must be relu, relu6 or a clamp to ints, got {activation!r}")
    low, high = (int(min(max(bound, torch.iinfo(dtype).min), torch.iinfo(dtype).max)) for bound in bounds)
    return low, high


@dataclass(frozen=True)
class Exponent:
    number: float
    whole: bool
    odd: bool
    multiplications: int | None

    @classmethod
    def of(cls, value: float) -> Exponent:
        whole = float(value).is_integer()
        few = whole and 0 < abs(value) <= _MOST_MULTIPLIED
        return cls(float(value), whole, whole and value % 2 == 1, int(abs(value)) - 1 if few else None)


@dataclass(frozen=True)
class Fold:
    """A `Reducer` as kernels are compiled for it."""

    maximum: bool
    indexed: bool
    dtype: Any  # of cells
    result_dtype: Any  # of the arithmetic after the fold
    fill: float  # stands for a tap in the padding
    sign: int = 0  # where not 0, taps are `sign * abs(x)`, and the result is multiplied by it again
    power: Exponent | None = None
    root: Exponent | None = None
    low: int | None = None  # with high, the activation of integers
    high: int | None = None

    @classmethod
    def of(cls, reducer: Reducer, x: torch.dtype, y: torch.dtype, indexed: bool) -> Fold:
        if not x.is_floating_point:
            wide = tl.int64 if x == torch.int64 else tl.int32
            low, high = integer_bounds(reducer.activation, x)
            return cls(True, indexed, wide, wide, torch.iinfo(x).min, low=low, high=high)
        wide, norm = triton_dtype(accumulator(x, y)), reducer.norm
        if reducer.maximum:
            # A maximum is exact in any dtype, and GPUs take two of float16 in one instruction.
            sign = 0 if norm is None else int(math.copysign(1, norm))
            return cls(True, indexed, tl.float16 if x == torch.float16 else wide, wide, -math.inf, sign)
        if norm is None:
            return cls(False, False, wide, wide, 0.0)
        return cls(False, False, wide, wide, 0.0, power=Exponent.of(norm), root=Exponent.of(1 / norm))


@triton.jit
def _raise(x: tl.tensor, F: tl.constexpr, ROOT: tl.constexpr) -> tl.tensor:
    """As `pow`: a negative base needs a whole exponent."""
    BY: tl.constexpr = F.root if ROOT else F.power
    if BY.multiplications is not None:
        y = x
        for _ in tl.static_range(tl.constexpr(BY.multiplications)):
            y *= x
        if BY.number < 0:
            y = 1.0 / y
    elif BY.number == 0.5:
        y = tl.sqrt(x)
    else:
        y = tl.exp2(tl.log2(tl.abs(x) if BY.whole else x) * BY.number)
        if BY.odd:
            y = tl.where(x < 0, -y, y)
    return y


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Taps as they enter the fold."""
    x = tl.load(pointers, mask, F.fill).to(F.dtype)
    if F.sign != 0:
        x = tl.where(mask, tl.abs(x) * F.sign, F.fill).to(F.dtype)
    if F.power is not None:
        x = tl.where(mask, _raise(x, F, False), 0.0)
    return x


@triton.jit
def combine(first: tl.tuple, second: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Of two tuples of cells, pair by pair. `first` has the earlier taps: it wins a tie, and loses to a later NaN."""
    cells = ()
    for i in tl.static_range(len(first)):
        a, b = first[i], second[i]
        if F.indexed:
            later = (b[0] > a[0]) | (b[0] != b[0]) | (a[1] < 0)
            cells += ((tl.where(later, b[0], a[0]), tl.where(later, b[1], a[1])),)
        elif F.maximum:
            cells += ((tl.maximum(a[0], b[0], propagate_nan=tl.PropagateNan.ALL),),)
        else:
            cells += ((a[0] + b[0],),)
    return cells


@triton.jit
def merge(a: tl.tuple, b: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Of two cells whose taps come in no particular order."""
    if F.indexed:
        a_nan, b_nan = a[0] != a[0], b[0] != b[0]
        tie = (b[0] == a[0]) & ((a[1] < 0) | ((b[1] >= 0) & (b[1] < a[1])))
        other = (b[0] > a[0]) | tie | (b_nan & (~a_nan | (b[1] > a[1])))
        cell = tl.where(other, b[0], a[0]), tl.where(other, b[1], a[1])
    else:
        cell = combine((a,), (b,), F)[0]
    return cell


@triton.jit
def merge_lanes(cell: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Along axis 1, in no particular order."""
    x = cell[0]
    if F.maximum:
        nan = x != x  # which tl.max would drop
        best = tl.max(tl.where(nan, F.fill, x), 1, keep_dims=True).to(F.dtype)
        if F.indexed:
            last_nan = tl.max(tl.where(nan, cell[1], -1), 1, keep_dims=True)
            ties = tl.where(x == best, cell[1], -1).to(tl.uint64 if cell[1].dtype == tl.int64 else tl.uint32)
            any_nan = last_nan >= 0
            index = tl.where(any_nan, last_nan, tl.min(ties, 1, keep_dims=True).to(cell[1].dtype))
        else:
            any_nan = tl.max(nan.to(tl.int32), 1, keep_dims=True) > 0
        if x.dtype.is_floating():
            best = tl.where(any_nan, float("nan"), best)
        merged = (best, index) if F.indexed else (best,)
    else:
        merged = (tl.sum(x, 1, keep_dims=True),)
    return merged


@triton.jit
def empty(ROWS: tl.constexpr, COLS: tl.constexpr, F: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """A cell that has seen no tap."""
    values = tl.full((ROWS, COLS), F.fill, F.dtype)
    return (values, tl.full((ROWS, COLS), -1, INDEX)) if F.indexed else (values,)


@triton.jit
def conclude(x: tl.tensor, scale: tl.tensor, activation: Activate, F: tl.constexpr) -> tl.tensor:
    if not F.maximum:
        x *= scale
    if F.root is not None:
        x = _raise(x, F, True)
    if F.sign != 0:
        x = tl.abs(x)
    if F.low is not None:
        x = tl.minimum(tl.maximum(x, F.low), F.high)
    elif activation.name != "identity":
        x = activate(x.to(F.result_dtype), activation)
    return x
