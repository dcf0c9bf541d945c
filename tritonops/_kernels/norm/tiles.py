"""Addressing for the resident, moments and apply skeletons: any strides, any broadcast, read where they lie.

A program holds `[ROWS, COLS]` tiles at one `batch` index. Each of these three axes stands for a run of dims, and each
operand decodes an axis by its own strides. An operand that is dense along an axis therefore pays no division there,
and one that is broadcast along it is loaded once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._core.geometry import View, cdiv
from ..._core.schedule import Schedule
from ..common.space import Dim, collapse, extent

_INT32_REACH = 2**31 - 2**22  # leaves room for the lanes past the end of the last tile


class Operands(NamedTuple):
    """A kernel's tensors, and likewise their addresses. None is compiled away."""

    x: Any = None
    pre_add: Any = None
    weight: Any = None
    bias: Any = None
    post_mul: Any = None
    post_add: Any = None
    y: Any = None
    sum: Any = None
    centre: Any = None  # with spread, the statistics: a mean and a variance, or their like
    spread: Any = None
    partial_centre: Any = None
    partial_spread: Any = None
    running_mean: Any = None
    running_var: Any = None


class Multiple(NamedTuple):
    """The integer `times * unit`, with `unit` known to the compiler.

    Triton learns only "divisible by 16" of a run-time integer, which would leave a stride of 200 with 16-bit loads.
    """

    times: Any
    unit: Any


def multiple(n: int, fixed: bool = False, vectorized: bool = True) -> Multiple:
    if fixed or n == 0:
        return Multiple(tl.constexpr(n), tl.constexpr(1))
    unit = math.gcd(n, 8) if vectorized and n % 16 and n < 2**31 else 1  # the product must fit the type of `times`
    return Multiple(n // unit, tl.constexpr(unit))


class Term(NamedTuple):
    """One dim's part of an offset: `index // below % size * stride`.

    `below` and `size` are places in `Tiling.sizes`, so that operands which divide alike share the division.
    """

    stride: Any
    axis: Any  # 0 for the batch, 1 for rows, 2 for columns
    below: Any
    size: Any  # 0 for the outermost dim, which needs no remainder


class Address(NamedTuple):
    terms: Any
    has_rows: Any
    has_cols: Any
    tall: Any  # whether it is loaded for every row, even if it is the same for all
    repeat: Any  # columns that share one load
    run: Any  # 0, or the place in `Tiling.sizes` of how many columns share a value, if `repeat` does not divide that


class Tiling(NamedTuple):
    rows: Any
    cols: Any
    sizes: Any
    steps: Any  # of CHUNKS tiles, that one program takes along the columns; None for all there are
    ROWS: Any
    COLS: Any
    CHUNKS: Any
    STACK: Any  # tiles that one program takes along the rows
    RAGGED: Any  # whether the last of the CHUNKS tiles can reach past the columns
    INDEX: Any
    BATCHED: Any
    ROWS_FIRST: Any  # which axis neighbouring programs lie along
    BACKWARDS: Any
    OVERLAP: Any


@dataclass(frozen=True)
class Layout:
    """Which dims each axis stands for, and the size of a tile."""

    views: Mapping[str, View]
    batch: Sequence[Dim]
    rows: Sequence[Dim]
    cols: Sequence[Dim]
    block_rows: int
    block_cols: int
    chunks: int = 1
    steps: int | None = None
    stack: int = 1

    @property
    def col_blocks(self) -> int:
        return 1 if self.steps is None else max(1, cdiv(extent(self.cols), self.block_cols * self.chunks * self.steps))

    @property
    def programs(self) -> int:
        return extent(self.batch) * cdiv(extent(self.rows), self.block_rows * self.stack) * self.col_blocks

    @property
    def addresses(self) -> Operands:
        return self._addressing[0]

    @functools.cached_property
    def _addressing(self) -> tuple[Operands, tuple[Multiple, ...]]:
        sizes = {(0, 1): multiple(1, fixed=True)}  # by axis and value
        return Operands(**{role: self._address(role, sizes) for role in self.views}), tuple(sizes.values())

    def launch(self, schedule: Schedule, kernel: Any, *args: Any, warps: int, backwards: bool = False) -> None:
        """`kernel(tensors, addresses, tiling, *args)`, which must call `await_previous`."""
        tiling = self._tiling(backwards, schedule.target.overlaps_launches)
        tensors = Operands(**self.views)
        schedule.launch(kernel, self.programs, tensors, self.addresses, tiling, *args, warps=warps, overlapped=True)

    def _tiling(self, backwards: bool, overlap: bool) -> Tiling:
        rows, cols = extent(self.rows), extent(self.cols)
        fixed_cols = all(dim.fixed for dim in self.cols)
        reach = max(extent(self.batch) * rows * cols, *(view.span for view in self.views.values()))
        across = self._is_contiguous(self.rows)
        constants = {
            "ROWS": self.block_rows,
            "COLS": self.block_cols,
            "CHUNKS": self.chunks,
            "STACK": self.stack,
            "RAGGED": not (fixed_cols and cols and cols % self.block_cols == 0),
            "INDEX": tl.int32 if reach < _INT32_REACH else tl.int64,
            "BATCHED": bool(self.batch),
            "ROWS_FIRST": across and not self._is_contiguous(self.cols),
            "BACKWARDS": backwards,
            "OVERLAP": overlap,
        }
        return Tiling(
            multiple(rows, all(dim.fixed for dim in self.rows), across),
            multiple(cols, fixed_cols),
            self._addressing[1],
            self.steps,
            **{name: tl.constexpr(value) for name, value in constants.items()},
        )

    def _is_contiguous(self, dims: Sequence[Dim]) -> bool:
        return bool(dims) and any(dims[0].strides.get(role) == 1 for role in ("x", "y"))

    def _address(self, role: str, sizes: dict[tuple[int, int], Multiple]) -> Address:
        axes = (self.batch, self.rows, self.cols)

        def place_of(axis: int, dims: Sequence[Dim]) -> int:
            key = (axis, extent(dims)) if extent(dims) > 1 else (0, 1)
            sizes.setdefault(key, multiple(key[1], all(dim.fixed for dim in dims), self._is_contiguous(axes[axis])))
            return list(sizes).index(key)

        joined = [collapse(dims, [role]) for dims in axes]
        terms = [
            (axis, place_of(axis, dims[:i]), place_of(axis, [dim]) if i + 1 < len(dims) else 0, dim.strides[role])
            for axis, dims in enumerate(joined)
            for i, dim in enumerate(dims)
            if dim.strides[role]
        ]
        has_rows, has_cols = (role in ("y", "sum") or any(term[0] == axis for term in terms) for axis in (1, 2))
        inner = joined[2][0] if has_cols and joined[2] else None
        repeat, run = 1, 0
        if inner and inner.strides[role] == 0:  # a channel's parameter over its plane, or a group's over its channels
            lanes = min(self.views["x"].lanes, self.block_cols)
            repeat = next((n for n in (self.block_cols, lanes) if inner.size % n == 0), math.gcd(inner.size, lanes))
            if repeat < lanes < inner.size:
                repeat, run = lanes, place_of(2, [inner])
        # A load with an element for every thread gets a layout of its own unless it looks like the input's, and Triton
        # then moves whole tiles between the two through shared memory. A smaller one is simply repeated by each thread.
        tall = has_rows or bool(inner and inner.strides[role] == 1 and not self._is_contiguous(self.rows))
        terms = terms or [(0, 0, 0, 0)]
        vectorized = not role.startswith("partial")  # hints cost compiles, and these are read once
        return Address(
            tuple(Term._make((multiple(n, False, vectorized), *map(tl.constexpr, places))) for *places, n in terms),
            *map(tl.constexpr, (has_rows, has_cols, tall, repeat, run)),
        )


@triton.jit
def place(g: Tiling) -> tl.tuple:
    """This program's batch index, its rows as a column vector, and which block of the columns is its own."""
    program = tl.program_id(0)
    if g.BACKWARDS:  # start where the previous pass ended, on what it left in L2
        program = tl.num_programs(0) - 1 - program
    rows = g.rows.times * g.rows.unit
    cols = g.cols.times * g.cols.unit
    row_blocks = tl.cast((rows - 1) // (g.ROWS * g.STACK) + 1, tl.int32)
    col_blocks = 1
    if g.steps is not None:
        col_blocks = tl.cast((cols - 1) // (g.steps * (g.COLS * g.CHUNKS)) + 1, tl.int32)
    if g.ROWS_FIRST:
        row_block, rest = program % row_blocks, program // row_blocks
        col_block, batch = rest % col_blocks if g.BATCHED else rest, rest // col_blocks
    else:
        col_block, rest = program % col_blocks, program // col_blocks
        row_block, batch = rest % row_blocks if g.BATCHED else rest, rest // row_blocks
    row = row_block.to(g.INDEX) * (g.ROWS * g.STACK) + tl.arange(0, g.ROWS)[:, None]
    return batch.to(g.INDEX), row, col_block.to(g.INDEX)


@triton.jit
def offset_of(at: Address, g: Tiling, indices: tl.tuple) -> tl.tensor:
    offset = tl.full((), 0, g.INDEX)
    for i in tl.static_range(len(at.terms)):
        index = indices[at.terms[i].axis] // (g.sizes[at.terms[i].below].times * g.sizes[at.terms[i].below].unit)
        if at.terms[i].size != 0:
            index %= g.sizes[at.terms[i].size].times * g.sizes[at.terms[i].size].unit
        offset += index * (at.terms[i].stride.times * at.terms[i].stride.unit)
    return offset


@triton.jit
def locate(
    pointer: tl.tensor, at: Address, g: Tiling, batch: tl.tensor, row: tl.tensor, start: tl.tensor, RAGGED: tl.constexpr
) -> tl.tuple:
    """Pointers and mask for the tile whose columns begin at `start`, one wide along axes that the operand ignores."""
    col = tl.arange(0, g.COLS // at.repeat)[None, :].to(g.INDEX) * at.repeat + start
    offset = tl.full((g.ROWS if at.tall else 1, g.COLS // at.repeat if at.has_cols else 1), 0, g.INDEX)
    offset += offset_of(at, g, (batch, row, col))
    mask = tl.full((1, 1), 1, tl.int1)
    if at.has_rows & (g.ROWS * g.STACK > 1):
        mask &= row < g.rows.times * g.rows.unit
    if at.has_cols & RAGGED:
        mask &= col < g.cols.times * g.cols.unit
    return pointer + offset, mask


@triton.jit
def load(
    pointer: tl.tensor, at: Address, g: Tiling, batch: tl.tensor, row: tl.tensor, start: tl.tensor,
    RAGGED: tl.constexpr, LAST_USE: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """A tile, or what broadcasts to one, in the operand's dtype. Lanes out of bounds hold anything."""
    pointers, mask = locate(pointer, at, g, batch, row, start, RAGGED)
    value = tl.load(pointers, mask, eviction_policy="evict_first" if LAST_USE else "")
    if at.run != 0:
        # A vector can straddle two values, as it does two planes of 7 x 7: load its first and its last, and choose.
        pointers, mask = locate(pointer, at, g, batch, row, start + (at.repeat - 1), RAGGED)
        last = tl.load(pointers, mask)
        run = g.sizes[at.run].times * g.sizes[at.run].unit
        left = run - (tl.arange(0, g.COLS // at.repeat)[None, :].to(g.INDEX) * at.repeat + start) % run
        first = tl.arange(0, at.repeat)[None, None, :] < left[:, :, None]
        value = tl.reshape(tl.where(first, value[:, :, None], last[:, :, None]), (value.shape[0], g.COLS))
    elif (at.repeat > 1) & (at.repeat < g.COLS):
        value = tl.broadcast_to(value[:, :, None], (value.shape[0], value.shape[1], at.repeat))
        value = tl.reshape(value, (value.shape[0], g.COLS))
    return value
