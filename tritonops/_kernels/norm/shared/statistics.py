"""Reduces to `(mean, total)`: tiles in registers, columns in a loop, or partial results.

The variance is always summed about the mean, never as E[x²] - E[x]². The mean is corrected once by the mean of the
deviations from it, so that a constant input has exactly its value as mean.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.axes import Constant, Number, decode
from ...common.epilogue import Real, activate, exp, value_of
from ...common.ordering import issue_loads
from ...common.reductions import largest, reproducible_sum
from .formula import FormulaArgs, load_inputs, prologue
from .tiles import Operands, Strides, Tile, Tiling, await_loads, load, side_by_side, store

INF = tl.constexpr(float("inf"))


class Parts(NamedTuple):
    """The partial results of one reduction: `count` of them, the first `full` over `span` elements each."""

    groups: Number  # reductions
    pitch: Number  # from one reduction's results to the next one's
    count: Real
    full: Real
    span: Real
    tail: Real  # elements behind each of the others
    elements: Real
    BLOCK: Constant


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """A pivot that can be subtracted: an infinite one would turn an infinite mean into NaN."""
    return tl.where(tl.abs(x) < INF, x, 0.0)


@triton.jit
def _measure(x: tl.tensor, formula: FormulaArgs) -> tl.tensor:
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
def sum_lanes(x: tl.tensor, formula: FormulaArgs) -> tl.tensor:
    """Along the last axis, which is kept."""
    return reproducible_sum(x) if formula.BATCH_INVARIANT else tl.sum(x, -1, keep_dims=True)


@triton.jit
def _total(x: tl.tensor, formula: FormulaArgs) -> tl.tensor:
    return largest(x, -1) if formula.FOLD == "max" else sum_lanes(x, formula)


@triton.jit
def _fold(values: tl.tuple, tiles: tl.tuple, MAX: tl.constexpr) -> tl.tensor:
    """Combines tiles inside each thread, so that only one tile has to be reduced across threads."""
    total = tl.where(tiles[0].valid, values[0], -INF if MAX else 0.0)
    for k in tl.static_range(1, len(tiles)):
        if MAX:
            total = tl.maximum(total, tl.where(tiles[k].valid, values[k], -INF), propagate_nan=tl.PropagateNan.ALL)
        else:
            total += tl.where(tiles[k].valid, values[k], 0.0)
    return total


@triton.jit
def peaks(ys: tl.tuple, tiles: tl.tuple, so_far: tl.tensor) -> tl.tensor:
    """The largest magnitude in each lane of some tiles."""
    for k in tl.static_range(len(tiles)):
        magnitude = tl.where(tiles[k].valid, tl.abs(ys[k].to(tl.float32)), 0.0)
        so_far = tl.maximum(so_far, magnitude, propagate_nan=tl.PropagateNan.ALL)
    return so_far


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
def _corrected(
    pivot: tl.tensor, first: tl.tensor, second: tl.tensor, formula: FormulaArgs, reciprocal: tl.tensor
) -> tl.tuple:
    """Mean and centred sum of squares, from lanes of deviations about a pivot near the mean."""
    first, second = sum_lanes(first, formula), sum_lanes(second, formula)
    total = second - first * (first * reciprocal)
    return pivot + first * reciprocal, tl.where(total < 0, 0.0, total)


@triton.jit
def reduce_tiles(values: tl.tuple, tiles: tl.tuple, formula: FormulaArgs, reciprocal: tl.tensor) -> tl.tuple:
    """Of tiles that hold whole rows. `reciprocal` is 1 over a row's length."""
    if formula.MEASURE == "centred":
        pivot = _finite(sum_lanes(_fold(values, tiles, False), formula) * reciprocal)
        first, second = _deviations(values, tiles, pivot)
        mean, total = _corrected(pivot, first, second, formula, reciprocal)
    elif formula.MEASURE == "exp":
        mean = tl.max(_fold(values, tiles, True), -1, keep_dims=True)
        pivot = tl.where(mean == -INF, 0.0, mean)
        total = _total(_fold([exp(value - pivot) for value in values], tiles, False), formula)
    else:
        mean = tl.full((1, 1), 0, formula.DTYPE)
        total = _total(_fold([_measure(value, formula) for value in values], tiles, formula.FOLD == "max"), formula)
    return mean, total


@triton.jit
def _merge(
    count: tl.tensor, mean: tl.tensor, total: tl.tensor, formula: FormulaArgs, reciprocal: tl.tensor
) -> tl.tuple:
    """Merges lanes that each hold the statistics of `count` elements. A lane with none must hold a finite mean."""
    if formula.MEASURE == "centred":
        pivot = _finite(sum_lanes(mean * (count * reciprocal), formula))
        first = count * (mean - pivot)
        mean, total = _corrected(pivot, first, total + first * (mean - pivot), formula, reciprocal)
    elif formula.MEASURE == "exp":
        highest = tl.max(mean, -1, keep_dims=True)
        mean, total = highest, _total(total * exp(mean - tl.where(highest == -INF, 0.0, highest)), formula)
    else:
        mean, total = tl.full((1, 1), 0, formula.DTYPE), _total(total, formula)
    return mean, total


@triton.jit
def load_sums(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, tiles: tl.tuple, FENCED: tl.constexpr
) -> tl.tuple:
    """The prologue of several tiles."""
    inputs = load_inputs(tensors, tiling, tiles)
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
    values: tl.tuple, tiles: tl.tuple, formula: FormulaArgs, mean: tl.tensor, total: tl.tensor, is_first: tl.tensor,
    count: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Adds tiles to the statistics of each lane, which then stands for `count` elements."""
    if formula.MEASURE == "centred":  # Welford's update for several elements at once, about the lane's mean so far
        mean = tl.where(tiles[0].valid & is_first, values[0], mean)
        first, second = _deviations(values, tiles, _finite(mean))
        step = first * (1.0 / count)
        mean += step
        total += second - first * step
    elif formula.MEASURE == "exp":
        highest = tl.maximum(mean, _fold(values, tiles, True))
        pivot = tl.where(highest == -INF, 0.0, highest)
        total = total * exp(mean - pivot) + _fold([exp(value - pivot) for value in values], tiles, False)
        mean = highest
    elif formula.FOLD == "max":
        measured = _fold([_measure(value, formula) for value in values], tiles, True)
        total = tl.maximum(total, measured, propagate_nan=tl.PropagateNan.ALL)
    else:
        total += _fold([_measure(value, formula) for value in values], tiles, False)
    return mean, total


@triton.jit
def reduce_columns(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, first: Tile, length: tl.tensor, STAGES: tl.constexpr
) -> tl.tuple:
    """Of `length` columns from the tile `first` on: whole steps, unless they end with the last column.

    Each lane keeps its own statistics, so the loop exchanges nothing between threads, and it masks no column.
    """
    STEP: tl.constexpr = tiling.COLS * tiling.CHUNKS
    mean = tl.full((tiling.ROWS, tiling.COLS), -INF if formula.MEASURE == "exp" else 0, formula.DTYPE)
    total = tl.full((tiling.ROWS, tiling.COLS), -INF if formula.FOLD == "max" else 0, formula.DTYPE)
    steps = length // STEP
    for step in tl.range(steps, num_stages=STAGES):
        tiles = side_by_side(tiling, first, step * STEP, 0)
        values, seen = load_sums(tensors, tiling, formula, tiles, STAGES == 1), (step + 1) * tiling.CHUNKS
        mean, total = _absorb(values, tiles, formula, mean, total, step == 0, tl.cast(seen, formula.DTYPE))
    each = (length // tiling.COLS).to(formula.DTYPE)
    count = tl.where(tl.arange(0, tiling.COLS)[None, :] < length % tiling.COLS, each + 1.0, each)
    if steps * STEP < length:
        tiles = side_by_side(tiling, first, steps * STEP, tiling.CHUNKS)
        values = load_sums(tensors, tiling, formula, tiles, True)
        mean, total = _absorb(values, tiles, formula, mean, total, steps == 0, tl.maximum(count, 1.0))
    return _merge(count, mean, total, formula, 1.0 / length.to(formula.DTYPE))


@triton.jit
def load_parts(tensors: Operands, formula: FormulaArgs, parts: Parts, group: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The means and totals of a reduction's partial results, or of a column of reductions'."""
    part, pitch = tl.arange(0, parts.BLOCK), decode(parts.pitch, group.dtype)
    offsets, mask = group * pitch + part, exists & (part < pitch)  # masking by `count` would split vector loads
    total = tl.load(tensors.partial_var + offsets, mask, 0)
    mean = total if tensors.partial_mean is None else tl.load(tensors.partial_mean + offsets, mask, 0)
    return mean, total


@triton.jit
def merge_parts(mean: tl.tensor, total: tl.tensor, formula: FormulaArgs, parts: Parts) -> tl.tuple:
    """Mean and var from what `load_parts` gave, always in the same order."""
    count, full, span, tail = [value_of(n, formula.DTYPE) for n in (parts.count, parts.full, parts.span, parts.tail)]
    part, reciprocal = tl.arange(0, parts.BLOCK), 1.0 / value_of(parts.elements, formula.DTYPE)
    mean = tl.where(part < count, mean, -INF if formula.MEASURE == "exp" else 0.0)
    total = tl.where(part < count, total, -INF if formula.FOLD == "max" else 0.0)
    mean, total = _merge(tl.where(part < count, tl.where(part < full, span, tail), 0), mean, total, formula, reciprocal)
    return mean, total * reciprocal if formula.FOLD == "mean" else total


@triton.jit
def store_statistics(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, tile: Tile, mean: tl.tensor, var: tl.tensor,
    elements: tl.tensor,
) -> None:  # fmt: skip
    """Stores the statistics wherever the call wants them."""
    store(tensors.mean, tiling.strides.mean, tiling, tile, mean)
    pooled = activate(var, formula.activation) if formula.MEASURE == "value" else var
    store(tensors.var, tiling.strides.var, tiling, tile, pooled)
    if tensors.running_mean is not None:
        unbiased = var * (elements / (elements - 1.0))
        _blend(tensors.running_mean, tiling.strides.running_mean, tiling, formula, tile, mean)
        _blend(tensors.running_var, tiling.strides.running_var, tiling, formula, tile, unbiased)


@triton.jit
def _blend(
    pointer: tl.tensor, strides: Strides, tiling: Tiling, formula: FormulaArgs, tile: Tile, value: tl.tensor
) -> None:
    old, momentum = load(pointer, strides, tiling, tile).to(formula.DTYPE), value_of(formula.momentum, formula.DTYPE)
    tl.debug_barrier()  # every warp loads a copy of the old value, and one of them overwrites it
    store(pointer, strides, tiling, tile, old * (1.0 - momentum) + value * momentum)
