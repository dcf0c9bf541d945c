"""The N-dimensional pooling body: one thread's taps, reduced axis by axis in its registers, and its outputs' store.

Every tensor here has one row per thread, so that nothing passes through shared memory. A thread's part of the
image is a tuple of such tensors, and the loops over tuples all run in the compiler.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ..common.epilogue import Activate, accumulator
from .fold import Fold, Reducer, combine, conclude, empty, read
from .window_axes import Axis, Extent, Tensors, divide, divisor, encode, index_dtype
from .window_taps import Taps

SHORT_ROW = 32


@dataclass(frozen=True)
class Walk:
    """All that a pooling kernel is compiled for, beside its `Fold`."""

    axes: tuple[Taps, ...]
    threads: int
    index: Any
    overlap: bool  # with the launch before
    load_width: int  # of which the input's outer strides are multiples
    store_width: int  # likewise for the results' outer strides, and their innermost size


@triton.jit
def _unzip(tile: tl.tensor) -> tl.tuple:
    """The columns of a tile."""
    if tile.shape[1] == 1:
        columns = (tile,)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        even, odd, columns = _unzip(even), _unzip(odd), ()
        for i in tl.static_range(len(even)):
            columns += (even[i], odd[i])
    return columns


@triton.jit
def _zip(columns: tl.tuple) -> tl.tensor:
    if len(columns) == 1:
        tile = columns[0]
    else:
        pairs = ()
        for i in tl.static_range(len(columns) // 2):
            pair = tl.join(columns[i], columns[i + len(columns) // 2])
            pairs += (tl.reshape(pair, (pair.shape[0], 2 * pair.shape[1])),)
        tile = _zip(pairs)
    return tile


@triton.jit
def _inside(position: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """`0 <= position < limit`, in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if position.dtype == tl.int64 else tl.uint32
    return position.to(UNSIGNED) < limit.to(UNSIGNED)


@triton.jit
def _slide(rows: tl.tuple, TAPS: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """From a tuple of cells for each position along an axis, the cells of its outputs, one output after another."""
    for i in tl.static_range(len(TAPS.steps)):
        rows += (combine(rows[TAPS.steps[i][0]], rows[TAPS.steps[i][1]], F),)
    cells = ()
    for p in tl.static_range(len(TAPS.outputs)):
        cells += rows[TAPS.outputs[p]]
    return cells


@triton.jit
def _along(vectors: tl.tuple, origin: tl.tensor, limit: tl.tensor, TAPS: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """From the loads along the innermost axis, one cell that holds all the outputs."""
    if len(TAPS.outputs) == 0:
        cell = vectors[0]
    else:
        rows = ()
        for i in tl.static_range(len(vectors)):
            columns = [_unzip(tile) for tile in vectors[i]]
            for j in tl.static_range(len(columns[0])):
                rows += (([column[j] for column in columns],),)
        for i in tl.static_range(len(TAPS.loans)):
            warps = tl.reshape(rows[TAPS.loans[i].cell][0][0], (origin.shape[0] // 32, 32))
            lanes = tl.broadcast_to((tl.arange(0, 32)[None, :] + TAPS.loans[i].lane) & 31, warps.shape)
            lent = tl.reshape(tl.gather(warps, lanes, 1), origin.shape)
            rows += (((tl.where(_inside(origin + TAPS.loans[i].position, limit), lent, F.fill),),),)
        outputs = _slide(rows, TAPS, F)
        cell = ()
        for j in tl.static_range(len(outputs[0])):
            cell += (_zip([output[j] for output in outputs]),)
    return cell


@triton.jit
def _sweep(
    x: tl.tensor, index: tl.tensor, valid: tl.tensor, origins: tl.tuple, limits: tl.tuple, extents: tl.tuple,
    A: tl.constexpr, W: tl.constexpr, F: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Cells for the thread's outputs along axes `A` and below. `x` and `index` are those of the thread's origin."""
    TAPS: tl.constexpr = W.axes[A]
    e, origin, limit = extents[A], origins[A], limits[A]
    if A == 0:
        cells = ()
        for i in tl.static_range(len(TAPS.loads)):
            mask = valid & _inside(origin + TAPS.loads[i].position, limit) if TAPS.loads[i].guarded else valid
            positions = tl.arange(0, TAPS.loads[i].width)[None, :] + TAPS.loads[i].position
            values = read(x + positions * e.x, mask, F)
            cells += ((values, tl.where(mask, index + positions * e.weight, -1)) if F.indexed else (values,),)
        if F.indexed:  # ties go to the first tap in row-major order, so rows are reduced first
            cells = (_along(cells, origin, limit, TAPS, F),)
    elif TAPS.rolled:
        blank = _blank(A - 1, W, F)
        rows = ()
        for _ in tl.static_range(tl.constexpr(TAPS.patch)):
            rows += (blank,)
        for at in tl.range(0, e.span + e.stride * (TAPS.patch - 1), TAPS.pitch, loop_unroll_factor=2):
            position = at - e.before
            row = _sweep(
                x + position * e.x * W.load_width, index + position * e.weight,
                valid & _inside(origin + position, limit), origins, limits, extents, A - 1, W, F,
            )  # fmt: skip
            updated = ()
            for p in tl.static_range(len(rows)):
                tap, cells = at - e.stride * p, rows[p]
                if _inside(tap, e.span) & (tap % TAPS.dilation == 0):
                    cells = combine(cells, row, F)
                updated += (cells,)
            rows = updated
        cells = ()
        for p in tl.static_range(len(rows)):
            cells += rows[p]
    else:
        rows = ()
        for i in tl.static_range(len(TAPS.loads)):
            mask = valid & _inside(origin + TAPS.loads[i].position, limit) if TAPS.loads[i].guarded else valid
            pointer = x + e.x * TAPS.loads[i].position * W.load_width
            flat = index + e.weight * TAPS.loads[i].position
            rows += (_sweep(pointer, flat, mask, origins, limits, extents, A - 1, W, F),)
        cells = _slide(rows, TAPS, F)
    return cells


@triton.jit
def _blank(A: tl.constexpr, W: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """Empty cells, shaped like those of `_sweep`."""
    cells = ()
    if A > 0:
        for _ in tl.static_range(tl.constexpr(W.axes[A].patch)):
            cells += _blank(A - 1, W, F)
    elif F.indexed:
        cells += (empty(W.threads, W.axes[0].patch, F, W.index),)
    else:
        for i in tl.static_range(len(W.axes[0].loads)):
            cells += (empty(W.threads, W.axes[0].loads[i].width, F, W.index),)
    return cells


@triton.jit
def pool(
    x: tl.tensor, origins: tl.tuple, limits: tl.tuple, extents: tl.tuple, W: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """A cell for each of the thread's output rows. Along each axis, taps count from 0 up to that axis's limit."""
    offset, index = origins[0] * extents[0].x, origins[0] * extents[0].weight
    if W.load_width > 1:
        offset = offset // W.load_width * W.load_width  # it is a multiple already: this tells the compiler
    for a in tl.static_range(1, len(extents)):
        offset += origins[a] * extents[a].x * W.load_width
        index += origins[a] * extents[a].weight
    cells = _sweep(
        x + offset, index, tl.full(offset.shape, 1, tl.int1), origins, limits, extents, len(extents) - 1, W, F
    )
    if not F.indexed:  # the innermost axis last: until now whole vectors were combined, and fewer rows are left
        TAPS: tl.constexpr = W.axes[0]
        LOADS: tl.constexpr = len(TAPS.loads)
        vectors, cells = cells, ()
        for i in tl.static_range(len(vectors) // LOADS):
            row = vectors[i * LOADS : (i + 1) * LOADS]
            cells += (_along(row, origins[0], limits[0], TAPS, F),)
    return cells


@triton.jit
def bounds(output: tl.tensor, e: Extent, ADAPTIVE: tl.constexpr) -> tl.tuple:
    """Where an output's window starts, and where it stops."""
    if ADAPTIVE:
        start, stop = divide(output * e.size, e), divide((output + 1) * e.size + (e.blocks - 1), e)
    else:
        start = output * e.stride - e.before
        stop = start + e.span
    return start, stop


@triton.jit
def _share(output: tl.tensor, e: Extent, A: tl.constexpr, W: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """One over the number of counted taps along axis `A`."""
    TAPS: tl.constexpr = W.axes[A]
    start, stop = bounds(output, e, TAPS.adaptive)
    reached = (tl.minimum(stop, e.high) - start + (TAPS.dilation - 1)) // TAPS.dilation
    skipped = (tl.maximum(e.low - start, 0) + (TAPS.dilation - 1)) // TAPS.dilation
    return 1.0 / tl.maximum(reached - skipped, 1).to(F.result_dtype)


@triton.jit
def store(
    t: Tensors, cells: tl.tuple, blocks: tl.tuple, valid: tl.tensor, extents: tl.tuple, factor: tl.tuple,
    activation: Activate, W: tl.constexpr, F: tl.constexpr,
) -> None:  # fmt: skip
    e = extents[0]
    output = blocks[0] * W.axes[0].patch + tl.arange(0, W.axes[0].patch)[None, :]
    if W.axes[0].patch > W.store_width:
        valid &= output < e.count // W.store_width * W.store_width
    else:
        valid &= blocks[0] * W.axes[0].patch < e.count
    scale = tl.full((1, 1), factor[0], tl.float32).to(F.result_dtype)
    for i in tl.static_range(1, len(factor)):
        scale += tl.full((1, 1), factor[i], tl.float32).to(F.result_dtype)
    if W.axes[0].counted:
        scale *= _share(output, e, 0, W, F)
    places = ((t.y + output * e.y, output * e.indices, valid, scale),)
    for a in tl.static_range(1, len(extents)):
        e, inner, places = extents[a], places, ()
        for p in tl.static_range(tl.constexpr(W.axes[a].patch)):
            output = blocks[a] * W.axes[a].patch + p
            share = _share(output, e, a, W, F) if W.axes[a].counted else 1.0
            for i in tl.static_range(len(inner)):
                y, where, mask, scale = inner[i]
                y += output * e.y * W.store_width
                where += output * e.indices * W.store_width
                places += ((y, where, mask & (output < e.count) if p > 0 else mask, scale * share),)
    for i in tl.static_range(len(places)):
        y, where, mask, scale = places[i]
        tl.store(y, conclude(cells[i][0], scale, activation, F), mask)
        if F.indexed:
            tl.store(t.indices + where, cells[i][1], mask)


def arguments(
    t: Tensors, reducer: Reducer, axes: Sequence[Axis], taps: Sequence[Taps], blocks: Sequence[int], load_width: int,
    threads: int, overlap: bool, steps: Sequence[int] | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """`extents, factor, activation, W, F`. A walk in `steps` is told its windows' geometry only at run time."""
    inner, *outer = axes
    store_width = math.gcd(taps[0].patch, inner.windows.count, *(n for axis in outer for n in (axis.y, axis.indices)))
    # A model's channels are compiled in, and so is the length of a short row, of which there are few. Where the next
    # axis is dense, its taps then lie at constant offsets.
    row = inner.windows
    known = row.size <= SHORT_ROW if inner.pooled else inner.fixed
    factor, extents, described = reducer.factor, [], []
    for a, (axis, each, count) in enumerate(zip(axes, taps, blocks, strict=True)):
        w = axis.windows
        low, high = (-w.before, w.size + w.after) if reducer.counted == "padded" else (0, w.size)
        counted = reducer.counted != "none" and (w.adaptive or low > -w.before or high < w.end)
        factor /= 1 if counted or reducer.counted == "none" else w.kernel
        described.append(replace(each, dilation=w.dilation, adaptive=w.adaptive, counted=counted))
        x, y, indices = axis.x, axis.y, axis.indices
        if a:
            x, y, indices = x // load_width, y // store_width, indices // store_width
        fixed = known and a == 0
        x_dense, y_dense = ((0, 1 if a == 0 else n * (known and a == 1)) for n in (row.size, row.count))
        magic, shift = divisor(count)
        geometry = steps is None or not axis.pooled
        extents.append(
            Extent(
                size=encode(w.size, fixed),
                count=encode(w.count, fixed),
                blocks=encode(count, fixed),
                magic=encode(magic, fixed),
                shift=encode(shift, fixed),
                x=encode(x, axis.x in x_dense),
                y=encode(y, axis.y in y_dense),
                indices=encode(indices, axis.indices in y_dense),
                weight=encode(axis.weight, axis.weight <= 1),
                span=encode(w.span, geometry),
                stride=encode(w.stride, geometry),
                before=encode(w.before, geometry),
                low=encode(low, geometry),
                high=encode(high if counted else 0, fixed or not counted),
                steps=encode(steps[a] if steps else 1, not steps or steps[a] == 1),
            )
        )
    walk = Walk(tuple(described), threads, index_dtype(t, axes), overlap, load_width, store_width)
    fold = Fold.of(reducer, t.x.dtype, t.y.dtype, t.indices is not None)
    compute = accumulator(t.x.dtype, t.y.dtype)
    activation = Activate.of(reducer.activation if t.x.dtype.is_floating_point else None, compute)
    return tuple(extents), _terms(factor, 3 if compute == torch.float64 else 1), activation, walk, fold


def _terms(value: float, count: int) -> tuple[float, ...]:
    """float32 numbers that add up to `value`. Triton passes no others, and a constant would be compiled per size."""
    first = float(np.float32(value))
    return (first, *_terms(value - first, count - 1)) if count > 1 else (first,)
