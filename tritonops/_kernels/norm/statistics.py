"""Reduces tiles to `(centre, total)`: held whole, streamed through, or merged from partial results.

Variance is always centred. The mean is refined once, so a constant input has exactly its value as mean.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.epilogue import activate, exp
from ..common.fence import issue_loads
from .formula import Terms, prologues, read
from .tiles import Address, Operands, Tiling, load, locate

INF = tl.constexpr(float("inf"))


class Parts(NamedTuple):
    """The partial results of one reduction: `count` of them, the first `full` over `span` elements each."""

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
def _measure(x: tl.tensor, f: Terms) -> tl.tensor:
    if f.MEASURE == "square":
        x *= x
    elif f.MEASURE == "abs":
        x = tl.abs(x)
    elif f.MEASURE == "negated_abs":
        x = -tl.abs(x)
    elif f.MEASURE == "nonzero":
        x = (x != 0).to(x.dtype)
    elif f.MEASURE == "power":
        x = tl.exp2(tl.log2(tl.abs(x)) * f.power)
    return x


@triton.jit
def _total(x: tl.tensor, f: Terms) -> tl.tensor:
    if f.FOLD == "max":  # tl.max drops NaN
        nan = tl.sum(tl.where(x == x, 0.0, x), -1, keep_dims=True)
        total = tl.where(nan == 0, tl.max(x, -1, keep_dims=True), nan)
    else:
        total = tl.sum(x, -1, keep_dims=True)
    return total


@triton.jit
def _fold(tiles: tl.tuple, valid: tl.tuple, MAX: tl.constexpr) -> tl.tensor:
    """Lane by lane, so that several tiles cost one exchange between threads."""
    total = tl.where(valid[0], tiles[0], -INF if MAX else 0.0)
    for k in tl.static_range(1, len(tiles)):
        if MAX:
            total = tl.maximum(total, tl.where(valid[k], tiles[k], -INF), propagate_nan=tl.PropagateNan.ALL)
        else:
            total += tl.where(valid[k], tiles[k], 0.0)
    return total


@triton.jit
def _deviations(tiles: tl.tuple, valid: tl.tuple, pivot: tl.tensor) -> tl.tuple:
    first = tl.where(valid[0], tiles[0] - pivot, 0.0)
    second = first * first
    for k in tl.static_range(1, len(tiles)):
        deviation = tl.where(valid[k], tiles[k] - pivot, 0.0)
        first += deviation
        second += deviation * deviation
    return first, second


@triton.jit
def _corrected(pivot: tl.tensor, first: tl.tensor, second: tl.tensor, share: tl.tensor) -> tl.tuple:
    """Mean and centred sum of squares, from lanes of deviations about a pivot near the mean."""
    first, second = tl.sum(first, -1, keep_dims=True), tl.sum(second, -1, keep_dims=True)
    total = second - first * (first * share)
    return pivot + first * share, tl.where(total < 0, 0.0, total)


@triton.jit
def summarize(tiles: tl.tuple, valid: tl.tuple, f: Terms, share: tl.tensor) -> tl.tuple:
    """Of tiles that hold whole rows. `share` is one over a row's length."""
    if f.MEASURE == "centred":
        pivot = _finite(tl.sum(_fold(tiles, valid, False), -1, keep_dims=True) * share)
        first, second = _deviations(tiles, valid, pivot)
        centre, total = _corrected(pivot, first, second, share)
    elif f.MEASURE == "exp":
        centre = tl.max(_fold(tiles, valid, True), -1, keep_dims=True)
        pivot = tl.where(centre == -INF, 0.0, centre)
        total = _total(_fold([exp(tile - pivot) for tile in tiles], valid, False), f)
    else:
        centre = tl.full((1, 1), 0, f.DTYPE)
        total = _total(_fold([_measure(tile, f) for tile in tiles], valid, f.FOLD == "max"), f)
    return centre, total


@triton.jit
def _merge(count: tl.tensor, centre: tl.tensor, total: tl.tensor, f: Terms, share: tl.tensor) -> tl.tuple:
    """Of lanes that each stand for `count` elements. One that stands for none holds a neutral, finite centre."""
    if f.MEASURE == "centred":
        pivot = _finite(tl.sum(centre * (count * share), -1, keep_dims=True))
        first = count * (centre - pivot)
        centre, total = _corrected(pivot, first, total + first * (centre - pivot), share)
    elif f.MEASURE == "exp":
        highest = tl.max(centre, -1, keep_dims=True)
        centre, total = highest, _total(total * exp(centre - tl.where(highest == -INF, 0.0, highest)), f)
    else:
        centre, total = tl.full((1, 1), 0, f.DTYPE), _total(total, f)
    return centre, total


@triton.jit
def read_step(
    t: Operands, at: Operands, g: Tiling, f: Terms, batch: tl.tensor, row: tl.tensor, start: tl.tensor,
    RAGGED: tl.constexpr, PIPELINED: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """CHUNKS tiles side by side, and which of their columns exist."""
    tiles, valid = (), ()
    for k in tl.static_range(g.CHUNKS):
        tiles += (read(t, at, g, batch, row, start + k * g.COLS, RAGGED),)
        if RAGGED:
            valid += (tl.arange(0, g.COLS)[None, :] + (start + k * g.COLS) < g.cols.times * g.cols.unit,)
        else:
            valid += (tl.full((1, 1), 1, tl.int1),)
    if not PIPELINED:
        issue_loads()
    return prologues(tiles, g, f), valid


@triton.jit
def _absorb(
    tiles: tl.tuple, valid: tl.tuple, f: Terms, centre: tl.tensor, total: tl.tensor, is_first: tl.tensor,
    count: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Adds tiles to the statistics of each lane, which then stands for `count` elements."""
    if f.MEASURE == "centred":  # Welford's update for several elements at once, about the lane's mean so far
        centre = tl.where(valid[0] & is_first, tiles[0], centre)
        first, second = _deviations(tiles, valid, _finite(centre))
        step = first * (1.0 / count)
        centre += step
        total += second - first * step
    elif f.MEASURE == "exp":
        highest = tl.maximum(centre, _fold(tiles, valid, True))
        pivot = tl.where(highest == -INF, 0.0, highest)
        total = total * exp(centre - pivot) + _fold([exp(tile - pivot) for tile in tiles], valid, False)
        centre = highest
    elif f.FOLD == "max":
        measured = _fold([_measure(tile, f) for tile in tiles], valid, True)
        total = tl.maximum(total, measured, propagate_nan=tl.PropagateNan.ALL)
    else:
        total += _fold([_measure(tile, f) for tile in tiles], valid, False)
    return centre, total


@triton.jit
def stream(
    t: Operands, at: Operands, g: Tiling, f: Terms, batch: tl.tensor, row: tl.tensor, begin: tl.tensor, end: tl.tensor,
    STAGES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Of columns `begin` to `end`, in whole steps unless `end` is the last column.

    Each lane keeps its own statistics, so the loop exchanges nothing between threads, and it masks no column.
    """
    centre = tl.full((g.ROWS, g.COLS), -INF if f.MEASURE == "exp" else 0, f.DTYPE)
    total = tl.full((g.ROWS, g.COLS), -INF if f.FOLD == "max" else 0, f.DTYPE)
    steps = (end - begin) // (g.COLS * g.CHUNKS)
    for step in tl.range(steps, num_stages=STAGES):
        tiles, valid = read_step(t, at, g, f, batch, row, begin + step * (g.COLS * g.CHUNKS), False, STAGES > 1)
        centre, total = _absorb(tiles, valid, f, centre, total, step == 0, tl.cast((step + 1) * g.CHUNKS, f.DTYPE))
    each = ((end - begin) // g.COLS).to(f.DTYPE)
    count = tl.where(tl.arange(0, g.COLS)[None, :] < (end - begin) % g.COLS, each + 1.0, each)
    rest = begin + steps * (g.COLS * g.CHUNKS)
    if rest < end:
        tiles, valid = read_step(t, at, g, f, batch, row, rest, True)
        centre, total = _absorb(tiles, valid, f, centre, total, steps == 0, tl.maximum(count, 1.0))
    return _merge(count, centre, total, f, 1.0 / (end - begin).to(f.DTYPE))


@triton.jit
def read_parts(t: Operands, f: Terms, parts: Parts, first: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """The centres and totals of the partial results that begin at `first`."""
    part = tl.arange(0, parts.BLOCK)
    mask = exists & (part < parts.count)
    total = tl.load(t.partial_spread + first + part, mask, -INF if f.FOLD == "max" else 0)
    centre = total
    if t.partial_centre is not None:
        centre = tl.load(t.partial_centre + first + part, mask, -INF if f.MEASURE == "exp" else 0)
    return centre, total


@triton.jit
def merge_parts(centre: tl.tensor, total: tl.tensor, f: Terms, parts: Parts) -> tl.tuple:
    """Centre and spread from what `read_parts` gave, always in the same order."""
    part = tl.arange(0, parts.BLOCK)
    count = tl.where(part < parts.count, tl.where(part < parts.full, parts.span, parts.tail), 0).to(f.DTYPE)
    share = 1.0 / tl.cast(parts.elements, f.DTYPE)
    centre, total = _merge(count, centre, total, f, share)
    return centre, total * share if f.FOLD == "mean" else total


@triton.jit
def publish(
    t: Operands, at: Operands, g: Tiling, f: Terms, batch: tl.tensor, row: tl.tensor, centre: tl.tensor,
    spread: tl.tensor, elements: tl.tensor,
) -> None:  # fmt: skip
    """Stores the statistics wherever the call wants them."""
    if t.centre is not None:
        pointers, mask = locate(t.centre, at.centre, g, batch, row, 0, False)
        tl.store(pointers, centre, mask)
    if t.spread is not None:
        pointers, mask = locate(t.spread, at.spread, g, batch, row, 0, False)
        tl.store(pointers, activate(spread, f.activation) if f.MEASURE == "value" else spread, mask)
    if t.running_mean is not None:
        n = tl.cast(elements, f.DTYPE)
        _blend(t.running_mean, at.running_mean, g, f, batch, row, centre)
        _blend(t.running_var, at.running_var, g, f, batch, row, spread * (n / (n - 1.0)))


@triton.jit
def _blend(
    pointer: tl.tensor, at: Address, g: Tiling, f: Terms, batch: tl.tensor, row: tl.tensor, value: tl.tensor
) -> None:
    old = load(pointer, at, g, batch, row, 0, False).to(f.DTYPE)
    pointers, mask = locate(pointer, at, g, batch, row, 0, False)
    tl.store(pointers, old * (1.0 - f.momentum) + value * f.momentum, mask)
