"""Reduces tiles to `(centre, total)`: held whole, streamed through, or merged from partial results.

Variance is always centred. The mean is refined once, so a constant input has exactly its value as mean.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.axes import whole
from ..common.epilogue import activate, exp, value_of
from ..common.fence import issue_loads
from ..common.reproducible import reproducible_sum
from .formula import Terms, prologue, read
from .tiles import Operands, Strides, Tile, Tiling, await_loads, load, side_by_side, store

INF = tl.constexpr(float("inf"))


class Parts(NamedTuple):
    """The partial results of one reduction: `count` of them, the first `full` over `span` elements each."""

    groups: Any  # reductions
    pitch: Any  # from one reduction's results to the next one's
    count: Any
    full: Any
    span: Any
    tail: Any  # elements behind each of the others
    elements: Any
    BLOCK: Any


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """A pivot that can be subtracted: an infinite one would turn an infinite mean into NaN."""
    return tl.where(tl.abs(x) < INF, x, 0.0)


@triton.jit
def _measure(x: tl.tensor, formula: Terms) -> tl.tensor:
    if formula.MEASURE == "square":
        x *= x
    elif formula.MEASURE == "abs":
        x = tl.abs(x)
    elif formula.MEASURE == "negated_abs":
        x = -tl.abs(x)
    elif formula.MEASURE == "nonzero":
        x = (x != 0).to(x.dtype)
    elif formula.MEASURE == "power":
        x = tl.exp2(tl.log2(tl.abs(x)) * value_of(formula.power, x.dtype))
    return x


@triton.jit
def sum_lanes(x: tl.tensor, formula: Terms) -> tl.tensor:
    """Along the last axis, which is kept."""
    return reproducible_sum(x) if formula.BATCH_INVARIANT else tl.sum(x, -1, keep_dims=True)


@triton.jit
def _total(x: tl.tensor, formula: Terms) -> tl.tensor:
    if formula.FOLD == "max":  # tl.max drops NaN
        nan = tl.sum(tl.where(x == x, 0.0, x), -1, keep_dims=True)
        total = tl.where(nan == 0, tl.max(x, -1, keep_dims=True), nan)
    else:
        total = sum_lanes(x, formula)
    return total


@triton.jit
def _fold(values: tl.tuple, tiles: tl.tuple, MAX: tl.constexpr) -> tl.tensor:
    """Lane by lane, so that several tiles cost one exchange between threads."""
    total = tl.where(tiles[0].valid, values[0], -INF if MAX else 0.0)
    for k in tl.static_range(1, len(tiles)):
        if MAX:
            total = tl.maximum(total, tl.where(tiles[k].valid, values[k], -INF), propagate_nan=tl.PropagateNan.ALL)
        else:
            total += tl.where(tiles[k].valid, values[k], 0.0)
    return total


@triton.jit
def _deviations(values: tl.tuple, tiles: tl.tuple, pivot: tl.tensor) -> tl.tuple:
    first = tl.where(tiles[0].valid, values[0] - pivot, 0.0)
    second = first * first
    for k in tl.static_range(1, len(tiles)):
        deviation = tl.where(tiles[k].valid, values[k] - pivot, 0.0)
        first += deviation
        second += deviation * deviation
    return first, second


@triton.jit
def _corrected(pivot: tl.tensor, first: tl.tensor, second: tl.tensor, formula: Terms, share: tl.tensor) -> tl.tuple:
    """Mean and centred sum of squares, from lanes of deviations about a pivot near the mean."""
    first, second = sum_lanes(first, formula), sum_lanes(second, formula)
    total = second - first * (first * share)
    return pivot + first * share, tl.where(total < 0, 0.0, total)


@triton.jit
def summarize(values: tl.tuple, tiles: tl.tuple, formula: Terms, share: tl.tensor) -> tl.tuple:
    """Of tiles that hold whole rows. `share` is one over a row's length."""
    if formula.MEASURE == "centred":
        pivot = _finite(sum_lanes(_fold(values, tiles, False), formula) * share)
        first, second = _deviations(values, tiles, pivot)
        centre, total = _corrected(pivot, first, second, formula, share)
    elif formula.MEASURE == "exp":
        centre = tl.max(_fold(values, tiles, True), -1, keep_dims=True)
        pivot = tl.where(centre == -INF, 0.0, centre)
        total = _total(_fold([exp(value - pivot) for value in values], tiles, False), formula)
    else:
        centre = tl.full((1, 1), 0, formula.DTYPE)
        total = _total(_fold([_measure(value, formula) for value in values], tiles, formula.FOLD == "max"), formula)
    return centre, total


@triton.jit
def _merge(count: tl.tensor, centre: tl.tensor, total: tl.tensor, formula: Terms, share: tl.tensor) -> tl.tuple:
    """Of lanes that each stand for `count` elements. One that stands for none holds a neutral, finite centre."""
    if formula.MEASURE == "centred":
        pivot = _finite(sum_lanes(centre * (count * share), formula))
        first = count * (centre - pivot)
        centre, total = _corrected(pivot, first, total + first * (centre - pivot), formula, share)
    elif formula.MEASURE == "exp":
        highest = tl.max(centre, -1, keep_dims=True)
        centre, total = highest, _total(total * exp(centre - tl.where(highest == -INF, 0.0, highest)), formula)
    else:
        centre, total = tl.full((1, 1), 0, formula.DTYPE), _total(total, formula)
    return centre, total


@triton.jit
def read_all(tensors: Operands, tiling: Tiling, formula: Terms, tiles: tl.tuple, FENCED: tl.constexpr) -> tl.tuple:
    """The prologue of several tiles."""
    inputs = read(tensors, tiling, tiles)
    if FENCED:
        issue_loads()
    sums = [prologue(tensors, tiling, formula, each) for each in inputs]
    if tensors.early_sum is not None:
        await_loads(tiling)
        for k in tl.static_range(len(tiles)):
            store(tensors.early_sum, tiling.strides.early_sum, tiling, tiles[k], sums[k])
    return sums


@triton.jit
def _absorb(
    values: tl.tuple, tiles: tl.tuple, formula: Terms, centre: tl.tensor, total: tl.tensor, is_first: tl.tensor,
    count: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Adds tiles to the statistics of each lane, which then stands for `count` elements."""
    if formula.MEASURE == "centred":  # Welford's update for several elements at once, about the lane's mean so far
        centre = tl.where(tiles[0].valid & is_first, values[0], centre)
        first, second = _deviations(values, tiles, _finite(centre))
        step = first * (1.0 / count)
        centre += step
        total += second - first * step
    elif formula.MEASURE == "exp":
        highest = tl.maximum(centre, _fold(values, tiles, True))
        pivot = tl.where(highest == -INF, 0.0, highest)
        total = total * exp(centre - pivot) + _fold([exp(value - pivot) for value in values], tiles, False)
        centre = highest
    elif formula.FOLD == "max":
        measured = _fold([_measure(value, formula) for value in values], tiles, True)
        total = tl.maximum(total, measured, propagate_nan=tl.PropagateNan.ALL)
    else:
        total += _fold([_measure(value, formula) for value in values], tiles, False)
    return centre, total


@triton.jit
def stream(
    tensors: Operands, tiling: Tiling, formula: Terms, first: Tile, length: tl.tensor, STAGES: tl.constexpr
) -> tl.tuple:
    """Of `length` columns from the tile `first` on: whole steps, unless they end with the last column.

    Each lane keeps its own statistics, so the loop exchanges nothing between threads, and it masks no column.
    """
    STEP: tl.constexpr = tiling.COLS * tiling.CHUNKS
    centre = tl.full((tiling.ROWS, tiling.COLS), -INF if formula.MEASURE == "exp" else 0, formula.DTYPE)
    total = tl.full((tiling.ROWS, tiling.COLS), -INF if formula.FOLD == "max" else 0, formula.DTYPE)
    steps = length // STEP
    for step in tl.range(steps, num_stages=STAGES):
        tiles = side_by_side(tiling, first, step * STEP, 0)
        values, seen = read_all(tensors, tiling, formula, tiles, STAGES == 1), (step + 1) * tiling.CHUNKS
        centre, total = _absorb(values, tiles, formula, centre, total, step == 0, tl.cast(seen, formula.DTYPE))
    each = (length // tiling.COLS).to(formula.DTYPE)
    count = tl.where(tl.arange(0, tiling.COLS)[None, :] < length % tiling.COLS, each + 1.0, each)
    if steps * STEP < length:
        tiles = side_by_side(tiling, first, steps * STEP, tiling.CHUNKS)
        values = read_all(tensors, tiling, formula, tiles, True)
        centre, total = _absorb(values, tiles, formula, centre, total, steps == 0, tl.maximum(count, 1.0))
    return _merge(count, centre, total, formula, 1.0 / length.to(formula.DTYPE))


@triton.jit
def read_parts(tensors: Operands, formula: Terms, parts: Parts, group: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The centres and totals of a reduction's partial results, or of a column of reductions'."""
    part, pitch = tl.arange(0, parts.BLOCK), whole(parts.pitch, group.dtype)
    offsets, mask = group * pitch + part, exists & (part < pitch)  # no narrower a mask, or loads would be narrow too
    total = tl.load(tensors.partial_spread + offsets, mask, 0)
    centre = total if tensors.partial_centre is None else tl.load(tensors.partial_centre + offsets, mask, 0)
    return centre, total


@triton.jit
def merge_parts(centre: tl.tensor, total: tl.tensor, formula: Terms, parts: Parts) -> tl.tuple:
    """Centre and spread from what `read_parts` gave, always in the same order."""
    count, full, span, tail = [value_of(n, formula.DTYPE) for n in (parts.count, parts.full, parts.span, parts.tail)]
    part, share = tl.arange(0, parts.BLOCK), 1.0 / value_of(parts.elements, formula.DTYPE)
    centre = tl.where(part < count, centre, -INF if formula.MEASURE == "exp" else 0.0)
    total = tl.where(part < count, total, -INF if formula.FOLD == "max" else 0.0)
    centre, total = _merge(tl.where(part < count, tl.where(part < full, span, tail), 0), centre, total, formula, share)
    return centre, total * share if formula.FOLD == "mean" else total


@triton.jit
def publish(
    tensors: Operands, tiling: Tiling, formula: Terms, tile: Tile, centre: tl.tensor, spread: tl.tensor,
    elements: tl.tensor,
) -> None:  # fmt: skip
    """Stores the statistics wherever the call wants them."""
    store(tensors.centre, tiling.strides.centre, tiling, tile, centre)
    pooled = activate(spread, formula.activation) if formula.MEASURE == "value" else spread
    store(tensors.spread, tiling.strides.spread, tiling, tile, pooled)
    if tensors.running_mean is not None:
        unbiased = spread * (elements / (elements - 1.0))
        _blend(tensors.running_mean, tiling.strides.running_mean, tiling, formula, tile, centre)
        _blend(tensors.running_var, tiling.strides.running_var, tiling, formula, tile, unbiased)


@triton.jit
def _blend(pointer: tl.tensor, strides: Strides, tiling: Tiling, formula: Terms, tile: Tile, value: tl.tensor) -> None:
    old, momentum = load(pointer, strides, tiling, tile).to(formula.DTYPE), value_of(formula.momentum, formula.DTYPE)
    tl.debug_barrier()  # every warp loads a copy of the old value, and one of them overwrites it
    store(pointer, strides, tiling, tile, old * (1.0 - momentum) + value * momentum)
