"""The N-dimensional pooling body: one thread's taps, reduced axis by axis in its registers, and its outputs' store.

Every tile here has one row for each thread, so that nothing passes through shared memory. A thread's part of the
image is a tuple of such tiles, and the loops over tuples all run in the compiler.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.axes import within
from ..common.columns import join_columns, split_columns
from ..common.epilogue import value_of
from .fold import Fold, Tensors, combine, conclude, empty, read, sources_of
from .window_axes import over_blocks


class Place(NamedTuple):
    """Where a thread's taps lie. Each member has an entry for each axis."""

    origins: Any  # from which the positions of its loads count
    limits: Any  # a tap counts if it lies from 0 up to this
    extents: Any


class Cursor(NamedTuple):
    """One position in the sources."""

    pointers: Any
    masks: Any
    flat: Any  # the index that a maximum found here would get


@triton.jit
def pool(tensors: Tensors, place: Place, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """A cell for each of the thread's rows of outputs."""
    cells = _sweep(_origin(tensors, place, WALK), place, len(place.extents) - 1, fold, WALK)
    if not fold.INDEXED:  # the innermost axis last: until now whole vectors were combined, and fewer rows are left
        LOADS: tl.constexpr = len(WALK.axes[0].loads)
        vectors, cells = cells, ()
        for i in tl.static_range(len(vectors) // LOADS):
            cells += (_pool_row(vectors[i * LOADS : (i + 1) * LOADS], place, fold, WALK),)
    return cells


@triton.jit
def _origin(tensors: Tensors, place: Place, WALK: tl.constexpr) -> Cursor:
    origins, extents, sources = place.origins, place.extents, sources_of(tensors)
    first = origins[0] // WALK.load_width * WALK.load_width  # it is a multiple already: this tells the compiler
    pointers, masks, flat = (), (), first * extents[0].flat_stride
    for i in tl.static_range(len(sources)):
        offset = first * extents[0].source_strides[i]
        for axis in tl.static_range(1, len(extents)):
            offset += origins[axis] * extents[axis].source_strides[i]
        pointers, masks = pointers + (sources[i] + offset,), masks + (tl.full(first.shape, 1, tl.int1),)  # noqa: RUF005
    for axis in tl.static_range(1, len(extents)):
        flat += origins[axis] * extents[axis].flat_stride
    return Cursor(pointers, masks, flat)


@triton.jit
def _move(
    cursor: Cursor, place: Place, AXIS: tl.constexpr, position: tl.tensor, lanes: tl.tensor, GUARDED: tl.constexpr,
    WALK: tl.constexpr,
) -> Cursor:  # fmt: skip
    """To `position + lanes` along an axis. A vector's lanes lie inside the limit or outside it together.

    A source that is the same all along the axis keeps its pointer and its mask. Its loads for the different taps are
    then one and the same to the compiler, which is why a channel's parameters cost a single load.
    """
    extent, inside = place.extents[AXIS], within(place.origins[AXIS] + position, place.limits[AXIS])
    pointers, masks = (), ()
    for i in tl.static_range(len(cursor.pointers)):
        pointer, mask = cursor.pointers[i], cursor.masks[i]
        if WALK.axes[AXIS].varies[i]:
            pointer += extent.source_strides[i] * (lanes + position)
            if GUARDED:
                mask &= inside
        pointers, masks = pointers + (pointer,), masks + (mask,)  # noqa: RUF005
    return Cursor(pointers, masks, cursor.flat + extent.flat_stride * (lanes + position))


@triton.jit
def _sweep(cursor: Cursor, place: Place, AXIS: tl.constexpr, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """Cells for the thread's outputs along `AXIS` and the axes inside it."""
    TAPS: tl.constexpr = WALK.axes[AXIS]
    cells = ()
    if AXIS == 0:
        for i in tl.static_range(len(TAPS.loads)):
            lanes = tl.arange(0, TAPS.loads[i].width)[None, :]
            vector = _move(cursor, place, 0, TAPS.loads[i].position, lanes, TAPS.loads[i].guarded, WALK)
            values = read(vector.pointers, vector.masks, fold)
            cells += ((values, tl.where(vector.masks[0], vector.flat, -1)) if fold.INDEXED else (values,),)
        if fold.INDEXED:  # ties go to the first tap in row-major order, so rows are reduced first
            cells = (_pool_row(cells, place, fold, WALK),)
    elif TAPS.rolled:
        extent = place.extents[AXIS]
        outputs = ()  # type: tl.tuple
        for _ in tl.static_range(tl.constexpr(TAPS.patch)):
            outputs += (_blank(AXIS - 1, fold, WALK),)
        for reached in tl.range(0, extent.span + extent.stride * (TAPS.patch - 1), TAPS.pitch, loop_unroll_factor=2):
            moved = _move(cursor, place, AXIS, reached - extent.before, 0, True, WALK)
            row, updated = _sweep(moved, place, AXIS - 1, fold, WALK), ()
            for i in tl.static_range(len(outputs)):
                tap, output = reached - extent.stride * i, outputs[i]
                if within(tap, extent.span) & (tap % TAPS.dilation == 0):
                    output = combine(output, row, fold)
                updated += (output,)
            outputs = updated
        for i in tl.static_range(len(outputs)):
            cells += outputs[i]
    else:
        rows = ()
        for i in tl.static_range(len(TAPS.loads)):
            moved = _move(cursor, place, AXIS, TAPS.loads[i].position, 0, TAPS.loads[i].guarded, WALK)
            rows += (_sweep(moved, place, AXIS - 1, fold, WALK),)
        cells = _slide(rows, fold, TAPS)
    return cells


@triton.jit
def _blank(AXIS: tl.constexpr, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """Empty cells, shaped like those of `_sweep`."""
    cells = ()
    if AXIS > 0:
        for _ in tl.static_range(tl.constexpr(WALK.axes[AXIS].patch)):
            cells += _blank(AXIS - 1, fold, WALK)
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
        rows += (combine(rows[TAPS.steps[i][0]], rows[TAPS.steps[i][1]], fold),)
    cells = ()
    for i in tl.static_range(len(TAPS.outputs)):
        cells += rows[TAPS.outputs[i]]
    return cells


@triton.jit
def _pool_row(vectors: tl.tuple, place: Place, fold: Fold, WALK: tl.constexpr) -> tl.tuple:
    """From the loads along the innermost axis, one cell that holds all the outputs."""
    TAPS: tl.constexpr = WALK.axes[0]
    if len(TAPS.outputs) == 0:
        cell = vectors[0]
    else:
        origin, taps = place.origins[0], ()
        for i in tl.static_range(len(vectors)):
            columns = [split_columns(tile) for tile in vectors[i]]
            for lane in tl.static_range(len(columns[0])):
                taps += (([column[lane] for column in columns],),)
        for i in tl.static_range(len(TAPS.loans)):
            warps = tl.reshape(taps[TAPS.loans[i].cell][0][0], (origin.shape[0] // 32, 32))
            lenders = tl.broadcast_to((tl.arange(0, 32)[None, :] + TAPS.loans[i].lender) & 31, warps.shape)
            lent = tl.reshape(tl.gather(warps, lenders, 1), origin.shape)
            taps += (((tl.where(within(origin + TAPS.loans[i].position, place.limits[0]), lent, fold.FILL),),),)
        outputs, cell = _slide(taps, fold, TAPS), ()
        for i in tl.static_range(len(outputs[0])):
            cell += (join_columns([output[i] for output in outputs]),)
    return cell


@triton.jit
def bounds(output: tl.tensor, extents: tl.tuple, AXIS: tl.constexpr, WALK: tl.constexpr) -> tl.tuple:
    """An output's first tap that is not before the input, and where its window or the input stops."""
    TAPS: tl.constexpr = WALK.axes[AXIS]
    extent = extents[AXIS]
    if TAPS.adaptive:
        start = over_blocks(output * extent.size, extent)
        stop = over_blocks((output + 1) * extent.size + (extent.blocks - 1), extent)
    else:
        start = output * extent.stride - extent.before
        stop = tl.minimum(start + extent.span, extent.size)
        start += (tl.maximum(-start, 0) + (TAPS.dilation - 1)) // TAPS.dilation * TAPS.dilation
    return start, stop


@triton.jit
def _share(output: tl.tensor, extents: tl.tuple, AXIS: tl.constexpr, fold: Fold, WALK: tl.constexpr) -> tl.tensor:
    """The part of an average's factor that varies along an axis."""
    TAPS: tl.constexpr = WALK.axes[AXIS]
    share = tl.full((1, 1), 1, fold.RESULT_DTYPE)
    if TAPS.counted:
        start, stop = bounds(output, extents, AXIS, WALK)
        share /= tl.maximum((stop - start + (TAPS.dilation - 1)) // TAPS.dilation, 1).to(fold.RESULT_DTYPE)
    elif fold.stretches[AXIS] is not None:
        share = tl.where(output < extents[AXIS].count - 1, share, share * value_of(fold.stretches[AXIS], share.dtype))
    return share


@triton.jit
def store(
    tensors: Tensors, cells: tl.tuple, blocks: tl.tuple, valid: tl.tensor, extents: tl.tuple, fold: Fold,
    WALK: tl.constexpr,
) -> None:  # fmt: skip
    """`blocks` are the coordinates of the thread's patch of outputs, and `cells` its rows."""
    PATCH: tl.constexpr = WALK.axes[0].patch
    extent, output = extents[0], blocks[0] * PATCH + tl.arange(0, PATCH)[None, :]
    if PATCH > WALK.store_width:
        valid &= output < extent.count // WALK.store_width * WALK.store_width
    else:
        valid &= blocks[0] * PATCH < extent.count
    scale = _share(output, extents, 0, fold, WALK) * value_of(fold.factor, fold.RESULT_DTYPE)
    rows = ((tensors.y + output * extent.y_stride, output * extent.indices_stride, valid, scale),)
    for axis in tl.static_range(1, len(extents)):
        extent, inner_rows, rows = extents[axis], rows, ()
        for step in tl.static_range(tl.constexpr(WALK.axes[axis].patch)):
            output = blocks[axis] * WALK.axes[axis].patch + step
            share = _share(output, extents, axis, fold, WALK)
            for i in tl.static_range(len(inner_rows)):
                pointer, offset, mask, scale = inner_rows[i]
                pointer, offset = pointer + output * extent.y_stride, offset + output * extent.indices_stride
                rows += ((pointer, offset, mask & (output < extent.count) if step > 0 else mask, scale * share),)
    for i in tl.static_range(len(rows)):
        pointer, offset, mask, scale = rows[i]
        tl.store(pointer, conclude(cells[i][0], scale, fold), mask)
        if fold.INDEXED:
            tl.store(tensors.indices + offset, cells[i][1], mask)
