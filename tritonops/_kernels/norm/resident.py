"""One launch, one read: whole reductions held in registers.

A row is cut into CHUNKS tiles, so that 768 is 3 x 256 and 5120 is 5 x 1024 with no idle lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from ..._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2, powers_of_two
from ..._core.schedule import Config, Schedule
from ..._core.symbolic import at_most, example, known
from ..common.axes import whole
from ..common.dependent import await_previous
from ..common.fence import issue_loads
from ..common.space import Space, extent, leading
from .formula import Formula, Terms, epilogue, fetch, prologue, read, scale_of
from .layout import Layout
from .quantization import Format, peaks, quantize, scale_rows
from .rotation import Turn, by_pieces, fetch_angles, rotate
from .statistics import publish, summarize
from .tiles import ANGLES, INPUTS, PARAMETERS, Operands, Tiling, await_loads, load, place, side_by_side, store

_MOST_CHUNKS = 10
_MOST_ELEMENTS = 40960  # of a program, in float32: five eighths of a multiprocessor's registers
_DATA_REGISTERS = 88  # of a thread: with addresses and temporaries, 16 warps still fit a multiprocessor
_ACROSS_ELEMENTS = 80  # of a thread, where reductions lie across memory


@triton.jit
def tritonops_norm_resident(
    tensors: Operands, tiling: Tiling, formula: Terms, turn: Turn, form: Format, AHEAD: tl.constexpr
) -> None:
    """The parameters of AHEAD tiles are loaded with the input, and the others that many tiles before their use."""
    first, length = place(tiling, tl.program_id(0)), whole(tiling.cols, tiling.INDEX).to(formula.DTYPE)
    tiles = side_by_side(tiling, first, 0, tiling.RAGGED) if turn is None else by_pieces(tiling, first, 0, turn)
    await_previous(tiling.DEPENDENT)

    inputs, parameters = read(tensors, tiling, tiles), ()
    for k in tl.static_range(AHEAD):
        parameters += (fetch(tensors, tiling, tiles[k]),)
    scales = load(tensors.static_scale, tiling.strides.static_scale, tiling, first)
    if AHEAD > 0:  # otherwise registers are short, and ptxas must be free to save them
        if turn is not None:
            angles = fetch_angles(tensors, tiling, turn, tiles)
        issue_loads()
    sums = [prologue(tensors, tiling, formula, each) for each in inputs]

    centre, total = summarize(sums, tiles, formula, 1.0 / length)
    spread = total * (1.0 / length) if formula.FOLD == "mean" else total
    publish(tensors, tiling, formula, tiles[0], centre, spread, length)

    if tensors.y is not None:
        scale, ys = scale_of(spread, formula), ()
        for k in tl.static_range(tiling.CHUNKS):
            if k + AHEAD < tiling.CHUNKS:
                parameters += (fetch(tensors, tiling, tiles[k + AHEAD]),)
            ys += (epilogue(tensors, formula, sums[k], centre, scale, parameters[k]),)
            await_loads(tiling)
            if turn is None and form is None:  # no tile waits for another, so each frees its registers at once
                store(tensors.y, tiling.strides.y, tiling, tiles[k], ys[k])
            store(tensors.sum, tiling.strides.sum, tiling, tiles[k], sums[k])

    if turn is not None:
        if AHEAD == 0:
            angles = fetch_angles(tensors, tiling, turn, tiles)
        for k in tl.static_range(tiling.CHUNKS):
            store(tensors.y, tiling.strides.y, tiling, tiles[k], rotate(ys, k, angles, turn))
    if form is not None:
        if tensors.scales is not None and form.BLOCK == 0:
            scales = scale_rows(tensors, tiling, form, first, peaks(ys, tiles, 0.0))
        for k in tl.static_range(tiling.CHUNKS):
            store(
                tensors.y, tiling.strides.y, tiling, tiles[k], quantize(tensors, tiling, form, tiles[k], ys[k], scales)
            )


@dataclass(frozen=True)
class _Row:
    """One reduction, as tiles have to cover it."""

    pieces: Sequence[int]  # the lengths of its parts, each with tiles of its own
    least_cols: int

    @classmethod
    def of(cls, space: Space, formula: Formula) -> _Row:
        length = extent(space.reduced)  # a rotation's tiles are cut where its halves meet; others just cover the row
        return cls(formula.pieces(max(1, int(length) if formula.rotation else at_most(length))), formula.least_cols)

    @property
    def length(self) -> int:
        return sum(self.pieces)

    def chunks(self, cols: int) -> int:
        return sum(cdiv(piece, cols) for piece in self.pieces)

    def wasted(self, cols: int) -> float:
        return 1 - self.length / (self.chunks(cols) * cols)

    def widths(self, least: int) -> list[int]:
        """Tile widths that cover it in few chunks with few idle lanes, the narrowest first."""
        most = max(ceil_pow2(max(self.pieces)), self.least_cols)
        widths = powers_of_two(clamp(least, self.least_cols, most), most)
        widths = [cols for cols in widths if self.chunks(cols) <= _MOST_CHUNKS]
        best = min(map(self.wasted, widths))
        return [cols for cols in widths if self.wasted(cols) <= best + 0.15]

    def width(self, vector: int) -> int:
        """The narrowest tile that keeps a thread's share small. Less than a cache line only to avoid idle lanes."""
        *narrower, widest = self.widths(4 * vector)
        return next((n for n in narrower if self.chunks(n) <= 5 and (n >= 8 * vector or self.length % (2 * n))), widest)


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
    return example(inner.size) % space.views["x"].vector != 0 and any(
        dim.strides.get(role) and not inner.strides[role] for dim in outer for role in ("weight", "bias")
    )


def build(space: Space, formula: Formula, config: Config, schedule: Schedule) -> None:
    row, target = _Row.of(space, formula), schedule.target
    tiles = layout(space, config, row.chunks(config["cols"]))
    # A shift would move pairs and blocks out of their tiles, and make the order of a sum depend on its row's place.
    is_pinned = formula.rotation or formula.quantization or target.batch_invariant
    tiles = replace(tiles, may_shift=tiles.chunks > 4 and not is_pinned)
    ahead = _chunks_ahead(space, formula, tiles, config["warps"]) if config["prefetch"] else 0
    turn = formula.rotation and formula.rotation.argument(row.length, config["cols"])
    steps = formula.argument(space, target), turn, formula.quantization and formula.quantization.argument(target)
    tiles.launch(schedule, tritonops_norm_resident, *steps, tl.constexpr(ahead), warps=config["warps"])


def _chunks_ahead(space: Space, formula: Formula, tiles: Layout, warps: int) -> int:
    """How many chunks' parameters fit in the registers that the input leaves."""
    elements = cdiv(tiles.block_rows * tiles.block_cols, 32 * warps)  # of one chunk, in one thread
    read, fetched, angles = (
        sum(_registers(space, role, elements) for role in roles if role in space.views)
        for roles in (INPUTS, PARAMETERS, ANGLES)
    )
    held = max(read, elements * formula.compute_dtype(space).itemsize // 4)
    spare = min(_DATA_REGISTERS, 1536 // warps) - tiles.chunks * held
    if formula.rotation:
        spare -= angles * cdiv(example(space.views["cos"].shape[-1]), tiles.block_cols)
    return clamp(spare // max(fetched, 1), 0, tiles.chunks)


def _registers(space: Space, role: str, elements: int) -> int:
    """That a thread needs for an operand of so many of the input's elements."""
    view, x = space.views[role], space.views["x"]
    if not any(dim.strides[role] for dim in space.reduced) and not is_across(space):
        return 1
    inner = space.dims[0]
    run = inner.size if is_across(space) else extent(space.reduced)
    in_vectors = example(run) % x.vector == 0 and not x.misalignment
    if in_vectors and inner.strides[role] == 0:
        return 2 * cdiv(elements, x.vector)  # a vector can straddle two values
    packed = in_vectors and known(inner.strides[role] == 1) and not view.misalignment
    return elements * (view.dtype.itemsize if packed else max(4, view.dtype.itemsize)) // 4


def _capacity(space: Space, formula: Formula) -> int:
    return _MOST_ELEMENTS * 4 // formula.compute_dtype(space).itemsize


def _config(rows: int, cols: int, warps: int) -> Config:
    return Config.of("resident", rows=rows, cols=cols, warps=warps, prefetch=1)


def _fitted(space: Space, formula: Formula, cols: int, few: bool = False) -> Config | None:
    """With the rows and warps that suit tiles of this width. None where a reduction does not fit."""
    padded, vector = _Row.of(space, formula).chunks(cols) * cols, space.views["x"].vector
    capacity = _capacity(space, formula) * 4 // 5
    if padded > capacity:
        return None
    if is_across(space):
        rows = min(clamp(ceil_pow2(8192 // padded), 4 * vector, 1024), ceil_pow2(extent(space.kept)))
        rows = min(rows, floor_pow2(capacity // padded))
        # Two programs on a multiprocessor take turns at waiting. With narrow loads, every warp holds part of every row.
        if rows >= 4 * vector and rows * padded > _MOST_ELEMENTS // (2 if _load_width(space) == vector else 4):
            rows //= 2
        return _config(rows, cols, clamp(ceil_pow2(cdiv(rows * padded, 32 * _ACROSS_ELEMENTS)), 4, 16))
    warps = clamp(cols // (32 * vector), 1 if few else 4, 16)
    return _config(max(1, 32 * warps * vector // cols) * (2 if padded == cols and not few else 1), cols, warps)


def _load_width(space: Space) -> int:
    """The elements that one access takes of the input's contiguous runs."""
    return math.gcd(space.views["x"].vector, *(dim.size for dim in space.only(["x"]).dims[:1]))


def heuristic(space: Space, formula: Formula, multiprocessors: int) -> Config | None:
    """None where a reduction does not fit."""
    row, groups, vector = _Row.of(space, formula), extent(space.kept), space.views["x"].vector
    length, width = row.length, _load_width(space)
    if is_across(space):
        *narrower, widest = row.widths(8)
        config = _fitted(space, formula, next((cols for cols in narrower if row.chunks(cols) <= 5), widest))
        return config if config and config["rows"] >= min(2 * vector, ceil_pow2(groups)) else None
    # Latency decides, so spread each row over more threads.
    few = groups < 2 * multiprocessors or groups * length <= 256 * vector * multiprocessors
    if few and 1024 < length <= 16384:
        cols = ceil_pow2(length) // 2 if len(row.pieces) == 1 else row.widths(4 * vector)[-1]
        cols //= 2 if len(row.pieces) == 1 and row.wasted(cols) > 1 / 4 else 1
    elif all(dim.fixed for dim in space.reduced):
        # Narrow loads spread a tile over many threads. Within one warp, a row is summed without shared memory.
        cols = row.width(vector if few or length > 160 * width else min(vector, 2 * width))
    elif few and length <= 1024:  # a length that changes from call to call should seldom need a new kernel
        cols = next(n for n in (16, 64, 256, 1024) if length <= n)
    elif width < vector and length > 2048 * vector:  # shifted, which masks each element of the two outer tiles
        cols = ceil_pow2(length) // 8
    elif length <= 8 * vector:
        cols = min(ceil_pow2(length), 8 * vector if width == vector else 16)
    else:
        cols = ceil_pow2(length) // 4
    return _fitted(space, formula, cols, few)


def invariant(space: Space, formula: Formula) -> Config | None:
    """A lane adds up its chunks in float32, so their width must follow from nothing but the row's length."""
    return _fitted(space, formula, _Row.of(space, formula).width(space.views["x"].vector))


def candidates(space: Space, formula: Formula) -> Iterator[Config]:
    row, groups, vector = _Row.of(space, formula), extent(space.kept), space.views["x"].vector
    across = is_across(space)
    for cols in row.widths(8 if across else 4 * vector)[-3:]:
        padded = row.chunks(cols) * cols
        for warps in (2, 4, 8, 16, 32):
            for rows in powers_of_two(min(2 * vector, ceil_pow2(groups)) if across else 1, ceil_pow2(groups)):
                per_thread, vectors = rows * padded / (32 * warps), rows * cols / (32 * warps * vector)
                if (
                    rows * padded <= _capacity(space, formula)
                    and 1 <= vectors <= 8
                    and per_thread <= (80 if across or rows == 1 else 48)
                    and (warps in (4, 8) or (rows == 1 and not across) or (across and warps == 16))
                    and (per_thread >= 16 or cols == padded)
                ):
                    yield _config(rows, cols, warps)
