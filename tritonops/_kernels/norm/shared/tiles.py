"""Addressing for the norms' kernels: any strides, any broadcast, read where they lie. layout.py is the host's half.

A program holds `[ROWS, COLS]` tiles at one `batch` index. Each of these three axes stands for a run of dims, and each
operand decodes an axis by its own strides. An operand that is dense along an axis therefore pays no division there,
and one that is broadcast along it is loaded once.
"""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._core.fused import EPILOGUE, PRE_STATISTICS, PROLOGUE
from ...common.axes import Constant, Number, decode, within

# The roles of a kernel's tensors. formula.py says what `mean` and `var` are for each op.
INPUTS = ("x", *PROLOGUE, *PRE_STATISTICS)
PARAMETERS = ("weight", "bias", *EPILOGUE)
RESULTS = ("y", "sum", "early_sum")  # the last is the sum, where a first pass stores it for the second to read
PARTIALS = ("partial_mean", "partial_var")
STATISTICS = ("mean", "var", "running_mean", "running_var")
ANGLES = ("cos", "sin")
SCALES = ("scales", "static_scale")


def _by_role(name: str, *roles: str) -> Any:
    return collections.namedtuple(name, roles, defaults=[None] * len(roles))


# A value for each role: a tensor, its strides, or a tile of it. None is compiled away.
Operands: Any = _by_role(
    "Operands", *INPUTS, *PARAMETERS, *RESULTS, *STATISTICS, *PARTIALS, *ANGLES, *SCALES, "counters"
)
Inputs: Any = _by_role("Inputs", *INPUTS)
Parameters: Any = _by_role("Parameters", *PARAMETERS)


class Term(NamedTuple):
    """One dim's part of an offset: `index // below % size * stride`.

    `below` and `size` are places in `Tiling.sizes`, so that operands which divide alike share the division.
    """

    stride: Number
    axis: Constant  # 0 for the batch, 1 for rows, 2 for columns
    below: Constant
    size: Constant  # 0 for the outermost dim, which needs no remainder


class Strides(NamedTuple):
    terms: tuple[Term, ...]
    has_rows: Constant
    has_cols: Constant
    tall: Constant  # whether it is loaded for every row, even if it is the same for all
    repeat: Constant  # columns that share one load
    run: Constant  # where `Tiling.sizes` has how many columns share a value; 0 if `repeat` divides that
    shifted: Constant  # whether `Tiling.LEAD` aligns its vectors


class Tiling(NamedTuple):
    strides: Operands
    rows: Number
    cols: Number
    sizes: tuple[Number, ...]
    span: Number | None  # columns that one program takes; None for all there are
    # range(CHUNKS) and range(STACK), for comprehensions: in Triton 3.6, a tile that is added to a tuple loses its names
    each_chunk: tuple[Constant, ...]
    each_of_stack: tuple[Constant, ...]
    ROWS: Constant
    COLS: Constant
    CHUNKS: Constant  # tiles that lie side by side in one step along the columns
    STACK: Constant  # tiles that one program takes along the rows
    RAGGED: Constant  # how many of the last tiles can reach past the columns
    LEAD: Constant  # 0, or a vector less one: a row's tiles then start up to so far before it, at an aligned address
    INDEX: Constant
    BATCHED: Constant
    ROWS_FIRST: Constant  # which axis neighbouring programs lie along
    DEPENDENT: Constant
    REPLICATED: Constant  # whether a tile is so small that several warps may each hold a copy of an element


class Tile(NamedTuple):
    """Where a tile lies."""

    batch: tl.tensor
    row: tl.tensor  # [ROWS, 1]
    start: tl.tensor  # its first column
    end: tl.tensor  # where the columns that it may take end
    valid: tl.tensor  # [1, COLS]: which of its columns exist; a scalar where all do


@triton.jit
def first_tile(tiling: Tiling, program: tl.tensor) -> Tile:
    """A program's first tile."""
    row_blocks = ((decode(tiling.rows, tiling.INDEX) - 1) // (tiling.ROWS * tiling.STACK) + 1).to(tl.int32)
    col_blocks, span = 1, 0
    if tiling.span is not None:
        span = decode(tiling.span, tiling.INDEX)
        col_blocks = ((decode(tiling.cols, tiling.INDEX) + (tiling.LEAD - 1)) // span + 1).to(tl.int32)
    if tiling.ROWS_FIRST:
        row_block, rest = program % row_blocks, program // row_blocks
        col_block, batch = rest % col_blocks if tiling.BATCHED else rest, rest // col_blocks
    else:
        col_block, rest = program % col_blocks, program // col_blocks
        row_block, batch = rest % row_blocks if tiling.BATCHED else rest, rest // row_blocks
    row = row_block.to(tiling.INDEX) * (tiling.ROWS * tiling.STACK) + tl.arange(0, tiling.ROWS)[:, None]
    start, end = col_block.to(tiling.INDEX) * span, decode(tiling.cols, tiling.INDEX)
    if tiling.LEAD > 0:  # a tile is one row
        start -= offset_of(tiling.strides.x, tiling, (batch, row_block, 0)) & tiling.LEAD
    return Tile(batch.to(tiling.INDEX), row, start, end, tl.full((), 1, tl.int1))


@triton.jit
def between(tiling: Tiling, tile: Tile, start: tl.tensor, end: tl.tensor, RAGGED: tl.constexpr) -> Tile:
    """The tile of the same rows that starts at column `start`. If RAGGED it can reach past `end`, and is cut there."""
    col, valid = tl.arange(0, tiling.COLS)[None, :] + start, tl.full((), 1, tl.int1)
    if RAGGED:
        valid = within(col, end) if tiling.LEAD > 0 else col < end
    return Tile(tile.batch, tile.row, start, tl.cast(end, tiling.INDEX), valid)


@triton.jit
def moved(tiling: Tiling, tile: Tile, rows: tl.tensor, cols: tl.tensor, RAGGED: tl.constexpr) -> Tile:
    """The tile so many rows and columns further on."""
    below = Tile(tile.batch, tile.row + rows, tile.start, tile.end, tile.valid)
    return between(tiling, below, tile.start + cols, tile.end, RAGGED)


@triton.jit
def side_by_side(tiling: Tiling, tile: Tile, cols: tl.tensor, RAGGED: tl.constexpr) -> tl.tuple:
    """CHUNKS tiles, from `cols` columns further on. The last RAGGED of them can reach past the columns."""
    return [
        moved(tiling, tile, 0, cols + k * tiling.COLS, (k + RAGGED >= tiling.CHUNKS) | (k * tiling.COLS < tiling.LEAD))
        for k in tiling.each_chunk
    ]


@triton.jit
def stacked(tiling: Tiling, tile: Tile) -> tl.tuple:
    """STACK tiles, each below the last."""
    return [moved(tiling, tile, k * tiling.ROWS, 0, tiling.RAGGED) for k in tiling.each_of_stack]


@triton.jit
def offset_of(strides: Strides, tiling: Tiling, indices: tl.tuple) -> tl.tensor:
    """`indices` are those along the batch, the rows and the columns."""
    offset = tl.full((), 0, tiling.INDEX)
    for i in tl.static_range(len(strides.terms)):
        index = indices[strides.terms[i].axis] // decode(tiling.sizes[strides.terms[i].below], tiling.INDEX)
        if strides.terms[i].size != 0:
            index %= decode(tiling.sizes[strides.terms[i].size], tiling.INDEX)
        offset += index * decode(strides.terms[i].stride, tiling.INDEX)
    return offset


@triton.jit
def columns(tiling: Tiling, tile: Tile, EVERY: tl.constexpr = 1) -> tl.tensor:
    return tl.arange(0, tiling.COLS // EVERY)[None, :].to(tiling.INDEX) * EVERY + tile.start


@triton.jit
def locate(pointer: tl.tensor, strides: Strides, tiling: Tiling, tile: Tile, col: tl.tensor) -> tl.tuple:
    """Pointers and mask for the columns `col` of a tile, one wide along the axes that the operand ignores."""
    offset = tl.full((tiling.ROWS if strides.tall else 1, col.shape[1] if strides.has_cols else 1), 0, tiling.INDEX)
    offset += offset_of(strides, tiling, (tile.batch, tile.row, col))
    mask = tl.full((1, 1), 1, tl.int1)
    if strides.has_rows & (tiling.ROWS * tiling.STACK > 1):
        mask &= tile.row < decode(tiling.rows, tiling.INDEX)
    if strides.has_cols & (len(tile.valid.shape) > 0):
        mask &= col < tile.end
    return pointer + offset, mask


@triton.jit
def locate_coarse(pointer: tl.tensor, strides: Strides, tiling: Tiling, tile: Tile, EVERY: tl.constexpr) -> tl.tuple:
    """For an operand that has one element for EVERY columns. The tile starts at a multiple of that."""
    coarse = Tile(tile.batch, tile.row, tile.start // EVERY, (tile.end + (EVERY - 1)) // EVERY, tile.valid)
    return locate(pointer, strides, tiling, coarse, tl.arange(0, tiling.COLS // EVERY)[None, :] + coarse.start)


@triton.jit
def _locate_shifted(pointer: tl.tensor, strides: Strides, tiling: Tiling, tile: Tile) -> tl.tuple:
    """Pointers, and the column at which each one's vector starts. Rounding the offset shows that it is aligned."""
    lane, offset = tl.arange(0, tiling.COLS)[None, :], offset_of(strides, tiling, (tile.batch, tile.row, tile.start))
    VECTOR: tl.constexpr = tiling.LEAD + 1
    return pointer + (offset // VECTOR * VECTOR + lane), lane // VECTOR * VECTOR + tile.start


@triton.jit
def load(pointer: tl.tensor, strides: Strides, tiling: Tiling, tile: Tile, LAST_USE: tl.constexpr = False) -> tl.tensor:
    """A tile, or what broadcasts to one, in the operand's dtype. Lanes out of bounds hold anything."""
    value = 0.0  # a scalar stands for a missing operand: Triton 3.6 cannot return None
    if pointer is not None:
        col = columns(tiling, tile, strides.repeat)
        if strides.shifted:  # the vectors at a row's ends take in some of its neighbours
            pointers, col = _locate_shifted(pointer, strides, tiling, tile)
            mask = col < tile.end if len(tile.valid.shape) > 0 else tile.valid
        else:
            pointers, mask = locate(pointer, strides, tiling, tile, col)
        value = tl.load(pointers, mask, eviction_policy="evict_first" if LAST_USE else "")
        if strides.run != 0:
            # A vector can straddle two values, as it does two planes of 7 x 7: load its first and last, and choose.
            pointers, mask = locate(pointer, strides, tiling, tile, col + (strides.repeat - 1))
            last, run = tl.load(pointers, mask), decode(tiling.sizes[strides.run], tiling.INDEX)
            is_first = tl.arange(0, strides.repeat)[None, None, :] < (run - col % run)[:, :, None]
            value = tl.reshape(tl.where(is_first, value[:, :, None], last[:, :, None]), (value.shape[0], tiling.COLS))
        elif (strides.repeat > 1) & (strides.repeat < tiling.COLS):
            value = tl.broadcast_to(value[:, :, None], (value.shape[0], value.shape[1], strides.repeat))
            value = tl.reshape(value, (value.shape[0], tiling.COLS))
    return value


@triton.jit
def store(pointer: tl.tensor, strides: Strides, tiling: Tiling, tile: Tile, value: tl.tensor) -> None:
    if pointer is not None:
        if strides.shifted:
            pointers, col = _locate_shifted(pointer, strides, tiling, tile)
            mask = tile.valid
            if len(tile.valid.shape) > 0:
                mask = (col >= 0) & (col + tiling.LEAD < tile.end)
                if (tile.start < 0) | (tile.start + tiling.COLS > tile.end):  # a row's ends go element by element
                    tl.store(pointers, value, tile.valid & ~mask)
        else:
            pointers, mask = locate(pointer, strides, tiling, tile, columns(tiling, tile))
        tl.store(pointers, value, mask)


@triton.jit
def await_loads(tiling: Tiling) -> None:
    """Call it between the loads of a tile and its stores, which may go to the same memory.

    Where several warps load one element, only one of them stores it. That one must not get there before the others
    have loaded, or they would compute with its result.
    """
    if tiling.REPLICATED:
        tl.debug_barrier()
