"""Reduces the windows of one thread in its registers, one axis at a time.

Every tile here has one row for each thread, so nothing passes through shared memory. A cell is a partial result (see
fold.py), and a thread's part of the image is a tuple of cells. All loops over tuples are unrolled by the compiler.
What to load and which cells to combine is worked out on the host, in window_taps.py.

For a 3 x 3 window of planar input, a thread loads three rows of vectors and combines them into one row, whole vectors
at a time. Then it combines neighbouring columns of that row. With indices the order is the other way round, since ties
go to the first tap in row-major order.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..common.axes import within
from ..common.columns import join_columns, split_columns
from .addressing import Cursor, Place, cursor_at_origin, moved
from .fold import VALUES, Fold, Tensors, combine, empty, load_taps


@triton.jit
def reduce_windows(tensors: Tensors, place: Place, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """A cell for each of the thread's rows of outputs."""
    cells = _reduce_axis(cursor_at_origin(tensors, place, WALK), place, len(place.extents) - 1, fold, WALK)
    if not fold.INDEXED:  # the innermost axis is still to do, on the few rows that are left
        LOADS: tl.constexpr = len(WALK.axes[0].loads)
        vectors, cells = cells, ()
        for i in tl.static_range(len(vectors) // LOADS):
            cells += (_reduce_row(vectors[i * LOADS : (i + 1) * LOADS], place, fold, WALK),)
    return cells


@triton.jit
def _reduce_axis(cursor: Cursor, place: Place, AXIS: tl.constexpr, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """Cells for the thread's outputs along `AXIS` and the axes inside it."""
    TAPS: tl.constexpr = WALK.axes[AXIS]
    if AXIS == 0:
        cells = _load_row(cursor, place, fold, WALK)
    elif TAPS.rolled:
        cells = _reduce_in_loop(cursor, place, AXIS, fold, WALK)
    else:
        rows = ()
        for i in tl.static_range(len(TAPS.loads)):
            row = moved(cursor, place, AXIS, TAPS.loads[i].position, 0, TAPS.loads[i].guarded, WALK)
            rows += (_reduce_axis(row, place, AXIS - 1, fold, WALK),)
        cells = _slide(rows, fold, TAPS)
    return cells


@triton.jit
def _load_row(cursor: Cursor, place: Place, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """A cell for each vector along the innermost axis. With indices, that axis is reduced at once, to one cell."""
    TAPS: tl.constexpr = WALK.axes[0]
    cells = ()
    for i in tl.static_range(len(TAPS.loads)):
        lanes = tl.arange(0, TAPS.loads[i].width)[None, :]
        vector = moved(cursor, place, 0, TAPS.loads[i].position, lanes, TAPS.loads[i].guarded, WALK)
        values = load_taps(vector.pointers, vector.masks, fold)
        cells += ((values, tl.where(vector.masks[0], vector.flat, -1)) if fold.INDEXED else (values,),)
    if fold.INDEXED:
        cells = (_reduce_row(cells, place, fold, WALK),)
    return cells


@triton.jit
def _reduce_in_loop(cursor: Cursor, place: Place, AXIS: tl.constexpr, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """For windows too long to unroll: each row is loaded once, and added to every output whose window has it."""
    TAPS: tl.constexpr = WALK.axes[AXIS]
    extent = place.extents[AXIS]
    outputs = ()  # type: tl.tuple
    for _ in tl.static_range(tl.constexpr(TAPS.patch)):
        outputs += (_empty_cells(AXIS - 1, fold, WALK),)
    for reached in tl.range(0, extent.span + extent.stride * (TAPS.patch - 1), TAPS.pitch, loop_unroll_factor=2):
        at_row = moved(cursor, place, AXIS, reached - extent.before, 0, True, WALK)
        row, updated = _reduce_axis(at_row, place, AXIS - 1, fold, WALK), ()
        for i in tl.static_range(len(outputs)):
            tap, output = reached - extent.stride * i, outputs[i]
            if within(tap, extent.span) & (tap % TAPS.dilation == 0):
                output = combine(output, row, fold)
            updated += (output,)
        outputs = updated
    cells = ()
    for i in tl.static_range(len(outputs)):
        cells += outputs[i]
    return cells


@triton.jit
def _empty_cells(AXIS: tl.constexpr, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """Shaped like those of `_reduce_axis`."""
    cells = ()
    if AXIS > 0:
        for _ in tl.static_range(tl.constexpr(WALK.axes[AXIS].patch)):
            cells += _empty_cells(AXIS - 1, fold, WALK)
    elif fold.INDEXED:
        cells += (empty(WALK.axes[0].patch, WALK, fold),)
    else:
        for i in tl.static_range(len(WALK.axes[0].loads)):
            cells += (empty(WALK.axes[0].loads[i].width, WALK, fold),)
    return cells


@triton.jit
def _slide(rows: tl.tuple, fold: Fold, TAPS: tl.constexpr) -> tl.tuple:
    """From a tuple of cells for each position along an axis, the cells of its outputs, one output after another."""
    for i in tl.static_range(len(TAPS.steps)):
        rows += (combine(rows[TAPS.steps[i].earlier], rows[TAPS.steps[i].later], fold),)
    cells = ()
    for i in tl.static_range(len(TAPS.outputs)):
        cells += rows[TAPS.outputs[i]]
    return cells


@triton.jit
def _reduce_row(vectors: tl.tuple, place: Place, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """From the vectors along the innermost axis, one cell that holds all the thread's outputs along it."""
    TAPS: tl.constexpr = WALK.axes[0]
    if len(TAPS.outputs) == 0:  # channels-last: this axis is not pooled
        cell = vectors[0]
    else:
        taps = ()  # a cell for each position
        for i in tl.static_range(len(vectors)):
            fields = [split_columns(field) for field in vectors[i]]
            for lane in tl.static_range(len(fields[VALUES])):
                taps += ([columns[lane] for columns in fields],)
        for i in tl.static_range(len(TAPS.shuffles)):  # of values alone: with indices, threads share nothing
            values = taps[TAPS.shuffles[i].cell][VALUES]
            taps += ((_shuffled(values, place, fold, TAPS.shuffles[i].position, TAPS.shuffles[i].source_lane),),)
        outputs, cell = _slide([(tap,) for tap in taps], fold, TAPS), ()
        for field in tl.static_range(len(outputs[0])):
            cell += (join_columns([output[field] for output in outputs]),)
    return cell


@triton.jit
def _shuffled(tap: tl.tensor, place: Place, fold: Fold, POSITION: tl.constexpr, SOURCE_LANE: tl.constexpr) -> tl.tensor:
    """A tap that another thread of the warp has loaded. A warp shuffle is cheaper than a second, narrow load."""
    origin = place.origins[0]
    warps = tl.reshape(tap, (origin.shape[0] // 32, 32))
    source_lanes = tl.broadcast_to((tl.arange(0, 32)[None, :] + SOURCE_LANE) & 31, warps.shape)
    value = tl.reshape(tl.gather(warps, source_lanes, 1), origin.shape)
    return tl.where(within(origin + POSITION, place.limits[0]), value, fold.FILL)
