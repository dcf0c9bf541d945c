"""What a pooling op computes from a window's taps, whichever way the windows are walked.

A *cell* is a partial result: `(values,)`, or `(values, indices)` with index -1 where no tap has been seen yet.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.fused import Activation, parse_activation
from ..._core.geometry import View, accumulator
from ..._core.windows import Counted
from ..common.affine import affine
from ..common.axes import Constant, constants
from ..common.epilogue import Activate, Real, activate, real, triton_dtype
from ..common.power import Power, raised
from .indices import across_lanes, in_any_order, in_order

# A cell's fields. It is no named tuple, since in Triton 3.6 one loses its names when it is added to another tuple.
VALUES, INDICES = tl.constexpr(0), tl.constexpr(1)


@dataclass(frozen=True)
class Reducer:
    """A maximum, or a sum that is multiplied by `factor` and divided by the number of taps that are `counted`."""

    maximum: bool
    counted: Counted = "none"
    factor: float = 1.0
    norm: float | None = None  # of Lp pooling: taps are raised to it, and the result to its inverse
    pre_eps: float | None = None  # where there is a pre_var
    pre_activation: Activation = None  # of each tap
    activation: Activation = None  # of the result

    @property
    def is_plain(self) -> bool:
        """A maximum or a mean."""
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


class Tensors(NamedTuple):
    x: View
    pre_bias: View | None
    pre_mean: View | None
    pre_var: View | None
    pre_mul: View | None
    pre_add: View | None
    y: View
    indices: View | None
    partial_values: View | None = None
    partial_indices: View | None = None

    @property
    def sources(self) -> list[str]:
        """The roles of those that were given."""
        return [role for role in SOURCES if getattr(self, role)]


SOURCES = Tensors._fields[:6]  # of which a tap is made


class Fold(NamedTuple):
    """A `Reducer` as kernels take it."""

    pre_activation: Activate
    activation: Activate
    power: Power  # with root, of Lp pooling
    root: Power
    stretches: tuple[Real | None, ...]  # for each axis, None or a further factor for its last window
    factor: Real
    pre_eps: Real | None
    each_source: tuple[Constant, ...]  # range(sources), for a comprehension
    places: tuple[Constant, ...]  # of each operand of the prologue among the sources, or 0 if the call has none
    low: int | None  # with high, the activation of integers
    high: int | None
    MAXIMUM: Constant
    INDEXED: Constant
    SIGN: Constant  # where not 0, taps are `SIGN * abs(x)`, and the result is multiplied by it again
    AS_LOADED: Constant  # whether taps need none of the above
    FILL: Constant  # stands for a tap in the padding
    DTYPE: Constant  # of cells
    RESULT_DTYPE: Constant  # of the arithmetic after the fold

    @classmethod
    def of(cls, reducer: Reducer, tensors: Tensors, stretches: list[float]) -> Fold:
        dtype, norm = tensors.x.dtype, reducer.norm
        integral, compute = not dtype.is_floating_point, accumulator(dtype, tensors.y.dtype)
        given = tensors.sources
        has_prologue = given != ["x"] or bool(reducer.pre_activation)
        wide = triton_dtype(torch.promote_types(dtype, torch.int32) if integral else compute)
        # A maximum is exact in any dtype, and GPUs take two of float16 in one instruction.
        packed = reducer.maximum and dtype == torch.float16 and not has_prologue
        exponent = 1.0 if norm is None or reducer.maximum else norm
        low, high = integer_bounds(reducer.activation if integral else None, dtype)
        return cls(
            pre_activation=Activate.of(reducer.pre_activation, compute),
            activation=Activate.of(None if integral else reducer.activation, compute),
            power=Power.of(exponent, compute),
            root=Power.of(1 / exponent, compute),
            stretches=tuple(real(None if stretch == 1 else stretch, compute) for stretch in stretches),
            factor=real(reducer.factor, compute),
            pre_eps=real(reducer.pre_eps, compute),
            each_source=tuple(map(tl.constexpr, range(len(given)))),
            places=tuple(tl.constexpr(given.index(role) if role in given else 0) for role in SOURCES[1:]),
            low=low,
            high=high,
            **constants(
                MAXIMUM=reducer.maximum,
                INDEXED=tensors.indices is not None,
                SIGN=int(math.copysign(1, norm)) if norm and reducer.maximum else 0,
                AS_LOADED=norm is None and not has_prologue,
                FILL=torch.iinfo(dtype).min if integral else -math.inf if reducer.maximum else 0.0,
                DTYPE=tl.float16 if packed else wide,
                RESULT_DTYPE=wide,
            ),
        )


@triton.jit
def sources_of(tensors: Tensors) -> tl.tuple:
    """Those that the call has."""
    sources = (tensors.x,)
    if tensors.pre_bias is not None:
        sources += (tensors.pre_bias,)
    if tensors.pre_mean is not None:
        sources += (tensors.pre_mean,)
    if tensors.pre_var is not None:
        sources += (tensors.pre_var,)
    if tensors.pre_mul is not None:
        sources += (tensors.pre_mul,)
    if tensors.pre_add is not None:
        sources += (tensors.pre_add,)
    return sources


@triton.jit
def _prologue(loaded: tl.tuple, fold: Fold) -> tl.tensor:
    operands = [loaded[place] if place > 0 else tl.zeros((), fold.DTYPE) for place in fold.places]
    return activate(affine(loaded[0], *operands, fold.pre_eps), fold.pre_activation)


@triton.jit
def load_taps(pointers: tl.tuple, masks: tl.tuple, fold: Fold) -> tl.tensor:
    """Taps as they enter the fold, from each source's pointers and mask. Padding comes after the prologue."""
    if fold.AS_LOADED:
        taps = tl.load(pointers[0], masks[0], fold.FILL).to(fold.DTYPE)
    else:
        taps = _prologue([tl.load(pointers[i], masks[i]).to(fold.DTYPE) for i in fold.each_source], fold)
        if fold.SIGN != 0:
            taps = tl.abs(taps) * fold.SIGN
        taps = tl.where(masks[0], raised(taps, fold.power), fold.FILL).to(fold.DTYPE)
    return taps


@triton.jit
def combine(earlier: tl.tuple, later: tl.tuple, fold: Fold) -> tl.tuple:
    """Of two tuples of cells, pair by pair. All of the earlier one's taps come first in their window."""
    cells = ()
    for i in tl.static_range(len(earlier)):
        if fold.INDEXED:
            cells += (in_order(earlier[i], later[i]),)
        elif fold.MAXIMUM:
            cells += ((tl.maximum(earlier[i][VALUES], later[i][VALUES], propagate_nan=tl.PropagateNan.ALL),),)
        else:
            cells += ((earlier[i][VALUES] + later[i][VALUES],),)
    return cells


@triton.jit
def merge(cell: tl.tuple, other: tl.tuple, fold: Fold) -> tl.tuple:
    """Of two cells whose taps come in no particular order."""
    if fold.INDEXED:
        merged = in_any_order(cell, other)
    else:
        merged = combine((cell,), (other,), fold)[0]
    return merged


@triton.jit
def merge_lanes(cell: tl.tuple, fold: Fold) -> tl.tuple:
    """Along axis 1, in no particular order."""
    values = cell[VALUES]
    if fold.MAXIMUM:
        nan = values != values  # which tl.max would drop
        best = tl.max(tl.where(nan, fold.FILL, values), 1, keep_dims=True).to(fold.DTYPE)
        if fold.INDEXED:
            any_nan, index = across_lanes(cell, best, nan)
        else:
            any_nan = tl.max(nan.to(tl.int32), 1, keep_dims=True) > 0
        if values.dtype.is_floating():
            best = tl.where(any_nan, float("nan"), best)
        merged = (best, index) if fold.INDEXED else (best,)
    else:
        merged = (tl.sum(values, 1, keep_dims=True),)
    return merged


@triton.jit
def empty(WIDTH: tl.constexpr, WALK: tl.constexpr, fold: Fold) -> tl.tuple:
    """A cell that has seen no tap."""
    values = tl.full((WALK.threads, WIDTH), fold.FILL, fold.DTYPE)
    return (values, tl.full((WALK.threads, WIDTH), -1, WALK.index)) if fold.INDEXED else (values,)


@triton.jit
def conclude(values: tl.tensor, scale: tl.tensor, fold: Fold) -> tl.tensor:
    if not fold.MAXIMUM:
        values = raised(values * scale, fold.root)
    if fold.SIGN != 0:
        values = tl.abs(values)
    if fold.low is not None:
        values = tl.minimum(tl.maximum(values, fold.low), fold.high)
    elif fold.activation.name != "identity":
        values = activate(values.to(fold.RESULT_DTYPE), fold.activation)
    return values
