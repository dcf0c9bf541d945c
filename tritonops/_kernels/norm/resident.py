"""One launch, one read: whole reductions held in registers.

A row is cut into CHUNKS tiles, so that 768 is 3 x 256 and 5120 is 5 x 1024 with no idle lanes.
"""

from __future__ import annotations

from collections.abc import Iterator

import triton
import triton.language as tl

from ..._core.geometry import cdiv, ceil_pow2, clamp, powers_of_two
from ..._core.schedule import Config, Schedule
from ..common.dependent import await_previous
from ..common.fence import issue_loads
from ..common.space import Space, extent, leading, wasted
from .formula import PARAMETERS, Formula, Terms, fetch, prologues, read, scale_of, write
from .statistics import publish, summarize
from .tiles import Layout, Operands, Tiling, place

_MOST_CHUNKS = 10
_MOST_ELEMENTS = 40960  # of a program, in float32: five eighths of a multiprocessor's registers
_DATA_REGISTERS = 88  # of a thread: with addresses and temporaries, 16 warps still fit a multiprocessor


@triton.jit
def resident(t: Operands, at: Operands, g: Tiling, f: Terms, AHEAD: tl.constexpr) -> None:
    """The parameters of AHEAD chunks are loaded with the input, and the others that many chunks before their use."""
    batch, row, _ = place(g)
    await_previous(g.OVERLAP)
    length = g.cols.times * g.cols.unit
    tiles, valid, fetched = (), (), ()
    for k in tl.static_range(g.CHUNKS):  # only the last chunk can be ragged
        tiles += (read(t, at, g, batch, row, k * g.COLS, g.RAGGED & (k == g.CHUNKS - 1)),)
        if g.RAGGED & (k == g.CHUNKS - 1):
            valid += (tl.arange(0, g.COLS)[None, :] + k * g.COLS < length,)
        else:
            valid += (tl.full((1, 1), 1, tl.int1),)
    for k in tl.static_range(AHEAD):
        fetched += (fetch(t, at, g, batch, row, k * g.COLS, g.RAGGED & (k == g.CHUNKS - 1)),)
    if AHEAD > 0:  # otherwise registers are short, and ptxas must be free to save them
        issue_loads()
    tiles = prologues(tiles, g, f)
    share = 1.0 / tl.cast(length, f.DTYPE)
    centre, spread = summarize(tiles, valid, f, share)
    if f.FOLD == "mean":
        spread *= share
    publish(t, at, g, f, batch, row, centre, spread, length)
    if t.y is not None:
        scale = scale_of(spread, f)
        for k in tl.static_range(g.CHUNKS):
            if k + AHEAD < g.CHUNKS:
                fetched += (fetch(t, at, g, batch, row, (k + AHEAD) * g.COLS, g.RAGGED & (k + AHEAD == g.CHUNKS - 1)),)
            write(
                t, at, g, f, batch, row, k * g.COLS, g.RAGGED & (k == g.CHUNKS - 1), tiles[k], centre, scale, fetched[k]
            )


def is_across(space: Space) -> bool:
    """Whether neighbours in memory belong to different reductions, so that vectors lie along a tile's rows."""
    return bool(space.reduced) and not space.dims[0].reduced


def layout(space: Space, config: Config, chunks: int) -> Layout:
    """Reductions along the rows, and their elements along the columns."""
    kept = space.kept
    if not is_across(space) and space.reduced and _gathers_parameters(space):
        # Rows that share their parameters share the cost of finding them.
        kept = sorted(kept, key=lambda dim: any(dim.strides.get(role) for role in ("weight", "bias")))
    rows, batch = leading(kept, config["rows"])
    block_rows = config["rows"] if rows else 1
    return Layout(space.views, batch, rows, space.reduced, block_rows, config["cols"], chunks)


def _gathers_parameters(space: Space) -> bool:
    """Whether a vector of the input can straddle two channels, as in planes of 7 x 7."""
    inner, *outer = space.reduced
    return inner.size % space.views["x"].lanes != 0 and any(
        dim.strides.get(role) and not inner.strides[role] for dim in outer for role in ("weight", "bias")
    )


def build(space: Space, formula: Formula, config: Config, schedule: Schedule) -> None:
    tiles = layout(space, config, max(1, cdiv(extent(space.reduced), config["cols"])))
    ahead = _chunks_ahead(space, formula, tiles, config["warps"]) if config["prefetch"] else 0
    tiles.launch(schedule, resident, formula.argument(space), tl.constexpr(ahead), warps=config["warps"])


def _chunks_ahead(space: Space, formula: Formula, tiles: Layout, warps: int) -> int:
    """How many chunks' parameters fit in the registers that the input leaves."""
    elements = cdiv(tiles.block_rows * tiles.block_cols, 32 * warps)  # of one chunk, in one thread
    read, fetched = (
        sum(_registers(space, role, elements) for role in roles if role in space.views)
        for roles in (("x", "pre_add"), PARAMETERS)
    )
    held = max(read, elements * formula.compute_dtype(space).itemsize // 4)
    spare = min(_DATA_REGISTERS, 1536 // warps) - tiles.chunks * held
    return clamp(spare // max(fetched, 1), 0, tiles.chunks)


def _registers(space: Space, role: str, elements: int) -> int:
    """That a thread needs for an operand of so many of the input's elements."""
    view, x = space.views[role], space.views["x"]
    if not any(dim.strides[role] for dim in space.reduced) and not is_across(space):
        return 1
    inner = space.dims[0]
    run = inner.size if is_across(space) else extent(space.reduced)
    in_vectors = run % x.lanes == 0 and not x.misalignment
    if in_vectors and inner.strides[role] == 0:
        return 2 * cdiv(elements, x.lanes)  # a vector can straddle two values
    packed = in_vectors and inner.strides[role] == 1 and not view.misalignment
    return elements * (view.dtype.itemsize if packed else max(4, view.dtype.itemsize)) // 4


def _capacity(space: Space, formula: Formula) -> int:
    return _MOST_ELEMENTS * 4 // formula.compute_dtype(space).itemsize


def _widths(length: int, least: int) -> list[int]:
    """Tile widths that cover a row in few chunks with few idle lanes, the narrowest first."""
    widths = powers_of_two(min(least, ceil_pow2(length)), ceil_pow2(length))
    widths = [cols for cols in widths if cdiv(length, cols) <= _MOST_CHUNKS]
    best = min(wasted(length, cols) for cols in widths)
    return [cols for cols in widths if wasted(length, cols) <= best + 0.15]


def _config(rows: int, cols: int, warps: int) -> Config:
    return Config.of("resident", rows=rows, cols=cols, warps=warps, prefetch=1)


def heuristic(space: Space, formula: Formula, multiprocessors: int) -> Config | None:
    """None where a reduction does not fit."""
    length, groups, lanes = max(1, extent(space.reduced)), extent(space.kept), space.views["x"].lanes
    capacity = _capacity(space, formula) * 4 // 5
    if is_across(space):
        cols = next(cols for cols in _widths(length, 8) if cdiv(length, cols) <= 5)
        padded = cdiv(length, cols) * cols
        rows = min(clamp(ceil_pow2(8192 // padded), 4 * lanes, 1024), ceil_pow2(groups))
        if rows * padded > capacity:
            rows //= 2
        warps = clamp(ceil_pow2(rows * padded // 2048), 4, 16)
        return _config(rows, cols, warps) if rows * padded <= capacity else None
    few = groups < 2 * multiprocessors  # latency decides, so spread each row over more threads
    *narrower, cols = _widths(length, 4 * lanes)
    # The narrowest tile that keeps a thread's share small. Less than a cache line only to avoid idle lanes.
    cols = next((n for n in narrower if cdiv(length, n) <= 5 and (n >= 8 * lanes or length % (2 * n))), cols)
    if few and 1024 < length <= 16384:
        cols = ceil_pow2(length) // 2
    padded = cdiv(length, cols) * cols
    if padded > capacity:
        return None
    warps = clamp(cols // (32 * lanes), 1 if few else 4, 16)
    rows = max(1, 32 * warps * lanes // cols) * (2 if padded == cols and not few else 1)
    return _config(rows, cols, warps)


def candidates(space: Space, formula: Formula) -> Iterator[Config]:
    length, groups, lanes = max(1, extent(space.reduced)), extent(space.kept), space.views["x"].lanes
    across = is_across(space)
    for cols in _widths(length, 8 if across else 4 * lanes)[-3:]:
        padded = cdiv(length, cols) * cols
        for warps in (2, 4, 8, 16, 32):
            for rows in powers_of_two(min(2 * lanes, ceil_pow2(groups)) if across else 1, ceil_pow2(groups)):
                per_thread, vectors = rows * padded / (32 * warps), rows * cols / (32 * warps * lanes)
                if (
                    rows * padded <= _capacity(space, formula)
                    and 1 <= vectors <= 8
                    and per_thread <= (80 if across or rows == 1 else 48)
                    and (warps in (4, 8) or (rows == 1 and not across) or (across and warps == 16))
                    and (per_thread >= 16 or cols == padded)
                ):
                    yield _config(rows, cols, warps)
