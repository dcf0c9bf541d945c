"""Where a thread's taps lie: pointers, masks, and the flat index that max pooling reports.

A tap is one input element of a window. A source is a tensor that a tap is computed from: the input, or an operand of
the prologue. Axes are numbered from the innermost outwards, and batch and channels are axes too (window_axes.py).
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.axes import within
from .fold import Tensors, sources_of
from .window_axes import over_blocks


class Place(NamedTuple):
    """Of a thread's windows. Each member has an entry for each axis."""

    origins: tl.tuple  # the coordinate from which the positions of its loads count
    limits: tl.tuple  # a tap counts if its coordinate lies from 0 up to this
    extents: tl.tuple


class Cursor(NamedTuple):
    """One position in the sources."""

    pointers: tl.tuple  # one for each source, as are the masks
    masks: tl.tuple
    flat: tl.tensor  # the index within its plane that a maximum found here would get


@triton.jit
def cursor_at_origin(tensors: Tensors, place: Place, WALK: tl.constexpr) -> Cursor:
    origins, extents, sources = place.origins, place.extents, sources_of(tensors)
    first = origins[0] // WALK.load_width * WALK.load_width  # unchanged, but now known to be aligned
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
def moved(
    cursor: Cursor, place: Place, AXIS: tl.constexpr, position: tl.tensor, lanes: tl.tensor, GUARDED: tl.constexpr,
    WALK: tl.constexpr,
) -> Cursor:  # fmt: skip
    """The cursor at `position + lanes` along an axis. Unless GUARDED, that is known to lie in the input.

    A source that is the same all along the axis keeps its pointer and its mask. The compiler then sees identical loads
    for all taps and merges them, so a channel's parameter is loaded once for a window.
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
