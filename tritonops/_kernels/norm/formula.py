"""What a norm computes around its statistics: the one prologue and the one epilogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.activation import Activation
from ..common.epilogue import Activate, accumulator, activate, exp, real, triton_dtype
from ..common.space import Space
from .tiles import Operands, Tiling, load, locate

PARAMETERS = ("weight", "bias", "post_mul", "post_add")


@dataclass(frozen=True)
class Formula:
    """`activation(((s - centre) * scale(spread) * weight + bias) * post_mul + post_add)`, with `s = x + pre_add`.

    `spread` folds a measure of every element:

    | measure   | centre  | measure of an element |
    |-----------|---------|-----------------------|
    | centred   | mean    | (s - centre)²         |
    | exp       | maximum | exp(s - centre), which also stands in for `s - centre` above |
    | value, square, abs, negated_abs, nonzero, power | none | s, s², abs(s), -abs(s), s != 0, abs(s) ** power |
    """

    measure: str = "centred"
    fold: str = "mean"  # "mean", "sum" or "max"
    scale: str = "rsqrt"  # rsqrt(v + eps); "sqrt_plus": 1 / (sqrt(v) + eps); "norm": 1 / max(root of v, eps); "none"
    eps: float = 0.0
    power: float | None = None
    weight_offset: float | None = None
    factor: float | None = None  # a number for post_mul
    shift: float | None = None  # a number for post_add
    momentum: float | None = None  # of the running statistics
    activation: Activation = None
    sum_dtype: torch.dtype = torch.float32  # what `s` is rounded to

    @property
    def has_centre(self) -> bool:
        return self.measure in ("centred", "exp")

    def compute_dtype(self, space: Space) -> torch.dtype:
        wide = (space.views[role].dtype for role in ("x", "y") if role in space.views)
        return accumulator(self.sum_dtype, *wide)

    def argument(self, space: Space) -> Terms:
        compute = self.compute_dtype(space)
        # Softmax's dtype= casts its input with no sum in sight.
        rounds = "pre_add" in space.views or (self.measure == "exp" and self.sum_dtype != space.views["x"].dtype)
        rounding = tl.constexpr(triton_dtype(self.sum_dtype)) if rounds else None
        constants = (triton_dtype(compute), self.measure, self.fold, self.scale)
        numbers = (self.eps, self.power, self.weight_offset, self.factor, self.shift, self.momentum)
        activation = Activate.of(self.activation, compute)
        return Terms._make((activation, rounding, *map(tl.constexpr, constants), *(real(n, compute) for n in numbers)))


class Terms(NamedTuple):
    """A `Formula` as kernels take it."""

    activation: Any
    SUM_DTYPE: Any
    DTYPE: Any
    MEASURE: Any
    FOLD: Any
    SCALE: Any
    eps: Any
    power: Any
    weight_offset: Any
    factor: Any
    shift: Any
    momentum: Any


@triton.jit
def read(
    t: Operands, at: Operands, g: Tiling, batch: tl.tensor, row: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr,
    LAST_USE: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """What `prologue` needs from memory. Loads are apart from arithmetic so that all can be in flight at once."""
    addends = (load(t.x, at.x, g, batch, row, start, RAGGED, LAST_USE),)
    if t.pre_add is not None:
        addends += (load(t.pre_add, at.pre_add, g, batch, row, start, RAGGED),)
    return addends


@triton.jit
def fetch(
    t: Operands, at: Operands, g: Tiling, batch: tl.tensor, row: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr
) -> tl.tuple:
    """What `write` needs from memory."""
    weight, bias, post_mul, post_add = 1.0, 0.0, 1.0, 0.0
    if t.weight is not None:
        weight = load(t.weight, at.weight, g, batch, row, start, RAGGED)
    if t.bias is not None:
        bias = load(t.bias, at.bias, g, batch, row, start, RAGGED)
    if t.post_mul is not None:
        post_mul = load(t.post_mul, at.post_mul, g, batch, row, start, RAGGED)
    if t.post_add is not None:
        post_add = load(t.post_add, at.post_add, g, batch, row, start, RAGGED)
    return weight, bias, post_mul, post_add


@triton.jit
def prologue(addends: tl.tuple, g: Tiling, f: Terms) -> tl.tensor:
    """A tile of `x + pre_add`, rounded as torch's add would."""
    s = addends[0].to(f.DTYPE)
    if len(addends) > 1:
        s += addends[1].to(f.DTYPE)
    if f.SUM_DTYPE is not None:
        s = s.to(f.SUM_DTYPE).to(f.DTYPE)
    return tl.broadcast_to(s, (g.ROWS, g.COLS))


@triton.jit
def prologues(reads: tl.tuple, g: Tiling, f: Terms) -> tl.tuple:
    return [prologue(addends, g, f) for addends in reads]


@triton.jit
def scale_of(spread: tl.tensor, f: Terms) -> tl.tensor:
    if f.SCALE == "none":
        scale = tl.full((1, 1), 1, f.DTYPE)
    elif f.SCALE == "rsqrt":
        scale = tl.rsqrt(spread + f.eps)
    elif f.SCALE == "sqrt_plus":
        scale = 1.0 / (tl.sqrt(spread) + f.eps)
    else:
        if f.MEASURE == "square":
            spread = tl.sqrt(spread)
        elif f.MEASURE == "negated_abs":
            spread = tl.abs(spread)
        elif f.MEASURE == "power":
            spread = tl.exp2(tl.log2(spread) / f.power)
        scale = 1.0 / tl.where(spread < f.eps, tl.full((), f.eps, f.DTYPE), spread)
    return scale


@triton.jit
def write(
    t: Operands, at: Operands, g: Tiling, f: Terms, batch: tl.tensor, row: tl.tensor, start: tl.tensor,
    RAGGED: tl.constexpr, s: tl.tensor, centre: tl.tensor, scale: tl.tensor, fetched: tl.tuple,
) -> None:  # fmt: skip
    """The epilogue. The centre is taken off first: folded into the bias, it would cancel."""
    weight, bias, post_mul, post_add = [tl.cast(operand, f.DTYPE) for operand in fetched]
    y = s - centre
    if f.MEASURE == "exp":
        y = exp(y)
    if f.weight_offset is not None:
        weight += f.weight_offset
    y *= scale * weight
    if t.bias is not None:
        y += bias
    y *= post_mul
    if f.factor is not None:
        y *= f.factor
    if t.post_add is not None:
        y += post_add
    if f.shift is not None:
        y += f.shift
    pointers, mask = locate(t.y, at.y, g, batch, row, start, RAGGED)
    tl.store(pointers, activate(y, f.activation), mask)
    if t.sum is not None:
        pointers, mask = locate(t.sum, at.sum, g, batch, row, start, RAGGED)
        tl.store(pointers, s, mask)
