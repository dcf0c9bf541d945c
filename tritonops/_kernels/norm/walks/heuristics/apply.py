"""The tile and the warps of `apply`. A vector is the 16 bytes that a thread loads at once."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ....._core.geometry import ceil_pow2, clamp, powers_of_two
from ....common.space import Space, extent, wasted
from ..apply import ApplyTile, shared_dim, transposed_dim, walked_dims

_WARPS = 4  # one for each of a multiprocessor's schedulers
_VECTORS = 4  # of a thread: 64 bytes in flight hide memory's latency
_MOST_WASTE = 1 / 8  # of a tile's lanes
_FREE_NARROWINGS = (1, 4, 16)  # of the widest tile, for a size that changes: each is another kernel to compile

# Widths, in vectors.
_LINE = 8  # a cache line, which a transposed tile reads in one direction and writes in the other
_LEAST = 4  # two sectors
_SHEET = 16  # 128 channels in half precision
_WARP = 32  # what one warp loads at once
_SAMPLE = 128  # from which a sample's planes fill a program's threads by themselves
_LEAST_ROWS = 4  # of a sheet, for sharing the parameters between rows to pay


def heuristic(space: Space, multiprocessors: int) -> ApplyTile:
    one_vector_each = 32 * _WARPS * space.views["x"].vector
    fills_gpu = extent(walked_dims(space)) >= 2 * multiprocessors * _VECTORS * one_vector_each
    return _tile(space, _is_sheet(space), one_vector_each * (_VECTORS if fills_gpu else 1), _WARPS)


def merging(space: Space) -> Iterator[ApplyTile]:
    """Tiles that meet few reductions, and have many elements to share the cost of merging them."""
    vector = space.views["x"].vector
    if _is_sheet(space):
        for warps, vectors, width in ((4, 4, _LINE), (4, 8, _LINE), (8, 8, _WARP)):
            yield _tile(space, True, 32 * warps * vector * vectors, warps, width * vector)


def candidates(space: Space) -> Iterator[ApplyTile]:
    vector = space.views["x"].vector
    for sheet in (False, True)[: 1 + bool(shared_dim(walked_dims(space)))]:
        for vectors, warps in ((1, 4), (2, 4), (4, 4), (8, 4), (2, 8), (4, 8)):
            for width in (_LINE * vector, _WARP * vector) if sheet else (None,):
                tile = _tile(space, sheet, 32 * warps * vector * vectors, warps, width)
                busies_half_the_threads = 2 * tile.rows * tile.cols >= 32 * warps * vector
                if busies_half_the_threads and (sheet or tile.cols >= _LEAST * vector):
                    yield tile


def _tile(space: Space, sheet: bool, elements: int, warps: int, width: int | None = None) -> ApplyTile:
    dims, vector = walked_dims(space), space.views["x"].vector
    if not dims:
        return ApplyTile(0, 1, 1, 1)
    if sheet and (shared := shared_dim(dims)):
        run, depth = extent(dims[:shared]), dims[shared].size
        if run >= _SAMPLE * vector and not dims[0].fixed:  # each thread takes the same columns of several samples
            rows = min(max(1, elements // (32 * warps * vector)), ceil_pow2(depth))
            return ApplyTile(1, rows, elements // rows, warps)
        cols = _run_width(run * math.gcd(depth, _SHEET * vector), width or _SHEET * vector, _LEAST * vector)
        return ApplyTile(1, clamp(elements // cols, 1, ceil_pow2(depth * run // cols)), cols, warps)
    most = _LINE * vector if transposed_dim(dims) else elements
    cols = _run_width(dims[0].size, most, min(most, _WARP * vector if len(dims) > 1 else elements), dims[0].fixed)
    return ApplyTile(0, clamp(elements // cols, 1, ceil_pow2(extent(dims[1:]))), cols, warps)


def _run_width(run: int, most: int, least: int, fixed: bool = True) -> int:
    """The widest tile that a contiguous run fills well."""
    widths = powers_of_two(min(least, ceil_pow2(run)), min(most, ceil_pow2(run)))
    if not fixed:
        widths = [cols for cols in widths if most // cols in _FREE_NARROWINGS or cols == widths[0]]
    return next((cols for cols in reversed(widths) if wasted(run, cols) <= _MOST_WASTE), widths[0])


def _is_sheet(space: Space) -> bool:
    """Where parameters vary along memory, as in channels-last, or where planes are not whole vectors."""
    dims, vector = walked_dims(space), space.views["x"].vector
    if not (shared := shared_dim(dims)) or transposed_dim(dims):
        return False
    inner = dims[: shared if dims[0].fixed else 1]  # a group's statistics vary only from one group to the next
    varies = any(stride and not dims[shared].strides[role] for dim in inner for role, stride in dim.strides.items())
    has_odd_planes = dims[0].size % vector != 0 and extent(dims[:shared]) % vector == 0
    return varies or (has_odd_planes and dims[shared].size >= _LEAST_ROWS)
