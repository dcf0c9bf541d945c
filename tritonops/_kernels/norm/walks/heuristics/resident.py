"""The tile and the warps of `resident`. A vector is the 16 bytes that a thread loads at once."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ....._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2, powers_of_two
from ....._core.schedule import Config
from ....common.space import Space, extent
from ...shared.formula import Formula
from ..rows import Row, is_strided

# What fits.
_MOST_ELEMENTS = 40960  # of a program, in float32: five eighths of a multiprocessor's registers
_UNTUNED_SHARE = 0.8  # of that, since only the tuner can see whether a kernel spills
_MOST_CHUNKS = 10  # each is unrolled, and lengthens the code and the compile
_USUAL_CHUNKS = 5  # a thread then has 80 bytes in flight, which hides memory's latency
_FEWEST_WARPS, _MOST_WARPS = 4, 16  # 4 fill a multiprocessor's schedulers; 16 still get 128 registers a thread

# The width of a tile.
_EXTRA_WASTE = 0.15  # of lanes, beyond the width that wastes least, which a narrower tile may leave idle
_LINE_VECTORS = 8  # a cache line
_LEAST_VECTORS = 4  # two sectors
_WARP_ROW_LOADS = 160  # 32 threads of 5 loads: up to so long a row is summed in one warp, with no shared memory
_SHIFTED_VECTORS = 2048  # from so long a row of odd length, its eight tiles are wide enough to be aligned
_NARROW_COLS = 16  # of a short row that is loaded element by element

# Small calls, which wait for latency and not for bandwidth.
_SMALL_VECTORS = 256  # for each multiprocessor: one vector for each thread of two programs
_SPREAD_LENGTHS = range(1025, 16385)  # rows that are spread over a whole program, in two or three chunks
_FREE_WIDTHS = (16, 64, 256, 1024)  # for a length that changes from call to call, which should seldom need a new kernel

# Reductions that lie across memory, such as those over the channels of NCHW.
_STRIDED_LEAST_COLS = 8
_STRIDED_ELEMENTS = 8192  # of a program: 64 a thread with 4 warps
_STRIDED_MOST_ROWS = 1024
_STRIDED_PER_THREAD = 80  # elements, which leaves a thread 48 registers for all else

# The tuner's candidates.
_SEARCHED_WIDTHS = 3
_MOST_VECTORS = 8  # of one chunk, in one thread
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 48  # elements, where a tile has several rows


def heuristic(space: Space, formula: Formula, multiprocessors: int) -> Config | None:
    """None where a reduction does not fit."""
    row, groups, vector = Row.of(space, formula), extent(space.kept), space.views["x"].vector
    if is_strided(space):
        *narrower, widest = _widths(row, _STRIDED_LEAST_COLS)
        config = _fitted(space, formula, next((n for n in narrower if row.chunks(n) <= _USUAL_CHUNKS), widest))
        reads_sectors = config is not None and config["rows"] >= min(2 * vector, ceil_pow2(groups))
        return config if reads_sectors else None
    is_small = groups < 2 * multiprocessors or groups * row.length <= _SMALL_VECTORS * vector * multiprocessors
    return _fitted(space, formula, _contiguous_cols(space, row, is_small), is_small)


def invariant(space: Space, formula: Formula) -> Config | None:
    """A lane adds up its chunks in float32, so their width must follow from nothing but the row's length."""
    return _fitted(space, formula, _usual_cols(Row.of(space, formula), space.views["x"].vector))


def candidates(space: Space, formula: Formula) -> Iterator[Config]:
    row, groups, vector = Row.of(space, formula), extent(space.kept), space.views["x"].vector
    strided = is_strided(space)
    for cols in _widths(row, _STRIDED_LEAST_COLS if strided else _LEAST_VECTORS * vector)[-_SEARCHED_WIDTHS:]:
        padded = row.chunks(cols) * cols
        for warps in (2, 4, 8, 16, 32):
            for rows in powers_of_two(min(2 * vector, ceil_pow2(groups)) if strided else 1, ceil_pow2(groups)):
                per_thread, vectors = rows * padded / (32 * warps), rows * cols / (32 * warps * vector)
                if (
                    rows * padded <= _capacity(space, formula)
                    and 1 <= vectors <= _MOST_VECTORS
                    and per_thread <= (_STRIDED_PER_THREAD if strided or rows == 1 else _MOST_PER_THREAD)
                    and (warps in (4, 8) or (rows == 1 and not strided) or (strided and warps == _MOST_WARPS))
                    and (per_thread >= _LEAST_PER_THREAD or cols == padded)
                ):
                    yield _config(rows, cols, warps)


def _contiguous_cols(space: Space, row: Row, is_small: bool) -> int:
    length, vector, loaded = row.length, space.views["x"].vector, _load_width(space)
    if is_small and length in _SPREAD_LENGTHS:
        if len(row.pieces) > 1:
            return _widths(row, _LEAST_VECTORS * vector)[-1]
        half = ceil_pow2(length) // 2
        return half // 2 if row.wasted(half) > 1 / 4 else half
    if all(dim.fixed for dim in space.reduced):
        # Narrow loads spread a tile over more threads, so a short row gets a narrower tile to stay within one warp.
        return _usual_cols(row, vector if is_small or length > _WARP_ROW_LOADS * loaded else min(vector, 2 * loaded))
    if is_small and length <= _FREE_WIDTHS[-1]:
        return next(cols for cols in _FREE_WIDTHS if length <= cols)
    if loaded < vector and length > _SHIFTED_VECTORS * vector:
        return ceil_pow2(length) // 8
    if length <= _LINE_VECTORS * vector:
        return min(ceil_pow2(length), _LINE_VECTORS * vector if loaded == vector else _NARROW_COLS)
    return ceil_pow2(length) // 4


def _widths(row: Row, least: int) -> list[int]:
    """Tile widths that cover a row in few chunks with few idle lanes, the narrowest first."""
    most = max(ceil_pow2(max(row.pieces)), row.least_cols)
    widths = [n for n in powers_of_two(clamp(least, row.least_cols, most), most) if row.chunks(n) <= _MOST_CHUNKS]
    best = min(map(row.wasted, widths))
    return [cols for cols in widths if row.wasted(cols) <= best + _EXTRA_WASTE]


def _usual_cols(row: Row, vector: int) -> int:
    """The narrowest tile that needs few chunks. It is narrower than a cache line only where that avoids idle lanes."""
    *narrower, widest = _widths(row, _LEAST_VECTORS * vector)
    few_chunks = (cols for cols in narrower if row.chunks(cols) <= _USUAL_CHUNKS)
    return next((cols for cols in few_chunks if cols >= _LINE_VECTORS * vector or row.length % (2 * cols)), widest)


def _fitted(space: Space, formula: Formula, cols: int, is_small: bool = False) -> Config | None:
    """With the rows and warps that suit tiles of this width. None where a reduction does not fit."""
    padded, vector = Row.of(space, formula).chunks(cols) * cols, space.views["x"].vector
    capacity = int(_capacity(space, formula) * _UNTUNED_SHARE)
    if padded > capacity:
        return None
    if not is_strided(space):
        warps = clamp(cols // (32 * vector), 1 if is_small else _FEWEST_WARPS, _MOST_WARPS)
        rows = max(1, 32 * warps * vector // cols)  # one vector of each chunk for each thread
        return _config(2 * rows if padded == cols and not is_small else rows, cols, warps)
    least_rows = _LEAST_VECTORS * vector
    rows = clamp(ceil_pow2(_STRIDED_ELEMENTS // padded), least_rows, _STRIDED_MOST_ROWS)
    rows = min(rows, ceil_pow2(extent(space.kept)), floor_pow2(capacity // padded))
    # Two programs should fit a multiprocessor, so that one computes while the other waits. Narrow loads need more room.
    if rows >= least_rows and rows * padded > _MOST_ELEMENTS // (2 if _load_width(space) == vector else 4):
        rows //= 2
    warps = ceil_pow2(cdiv(rows * padded, 32 * _STRIDED_PER_THREAD))
    return _config(rows, cols, clamp(warps, _FEWEST_WARPS, _MOST_WARPS))


def _load_width(space: Space) -> int:
    """The elements that one access takes of the input's contiguous runs."""
    return math.gcd(space.views["x"].vector, *(dim.size for dim in space.only(["x"]).dims[:1]))


def _capacity(space: Space, formula: Formula) -> int:
    return _MOST_ELEMENTS * 4 // formula.compute_dtype(space).itemsize


def _config(rows: int, cols: int, warps: int) -> Config:
    return Config.of("resident", rows=rows, cols=cols, warps=warps, prefetch=1)
