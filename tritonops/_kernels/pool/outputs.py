"""Stores a thread's outputs, and divides averages by the number of their taps."""

from __future__ import annotations

import triton
import triton.language as tl

from ..common.epilogue import value_of
from .addressing import bounds
from .fold import INDICES, VALUES, Fold, Tensors, conclude


@triton.jit
def _factor(output: tl.tensor, extents: tl.tuple, AXIS: tl.constexpr, fold: Fold, WALK: tl.constexpr) -> tl.tensor:
    """The part of an average's factor that varies along an axis: windows at its ends may have fewer taps."""
    TAPS: tl.constexpr = WALK.axes[AXIS]
    factor = tl.full((1, 1), 1, fold.RESULT_DTYPE)
    if TAPS.counted:
        start, stop = bounds(output, extents, AXIS, WALK)
        factor /= tl.maximum((stop - start + (TAPS.dilation - 1)) // TAPS.dilation, 1).to(fold.RESULT_DTYPE)
    elif fold.stretches[AXIS] is not None:
        is_inner = output < extents[AXIS].count - 1
        factor = tl.where(is_inner, factor, factor * value_of(fold.stretches[AXIS], factor.dtype))
    return factor


@triton.jit
def store_outputs(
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
    scale = _factor(output, extents, 0, fold, WALK) * value_of(fold.factor, fold.RESULT_DTYPE)
    rows = ((tensors.y + output * extent.y_stride, output * extent.indices_stride, valid, scale),)
    for axis in tl.static_range(1, len(extents)):
        extent, inner_rows, rows = extents[axis], rows, ()
        for step in tl.static_range(tl.constexpr(WALK.axes[axis].patch)):
            output = blocks[axis] * WALK.axes[axis].patch + step
            factor = _factor(output, extents, axis, fold, WALK)
            for i in tl.static_range(len(inner_rows)):
                pointer, offset, mask, scale = inner_rows[i]
                pointer, offset = pointer + output * extent.y_stride, offset + output * extent.indices_stride
                rows += ((pointer, offset, mask & (output < extent.count) if step > 0 else mask, scale * factor),)
    for i in tl.static_range(len(rows)):
        pointer, offset, mask, scale = rows[i]
        tl.store(pointer, conclude(cells[i][VALUES], scale, fold), mask)
        if fold.INDEXED:
            tl.store(tensors.indices + offset, cells[i][INDICES], mask)
