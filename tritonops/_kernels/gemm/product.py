"""The matrix product behind `matmul`, `linear` and `conv2d`: `y = activation(a @ b + bias + post_add)`.

Batch, rows, columns and depth each stand for a run of dims, which every operand decodes by its own strides.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.activation import Activation
from ..._core.geometry import View
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.axes import Number, constants, divide, index_type, number, offset, steps, vector, whole
from ..common.dependent import admit_next, await_previous
from ..common.epilogue import Activate, accumulator, activate, triton_dtype
from ..common.space import Dim, collapse, extent
from . import tiles as gemm_tiles
from .conv import Convolution, Window, corner, in_image
from .tiles import Shape, Tile

# Programs that run together cover a band this many tiles high, so that they share both operands in L2.
_BAND = tl.constexpr(8)


class Operands(NamedTuple):
    """The kernels' tensors, and likewise their addresses."""

    a: Any = None
    b: Any = None
    bias: Any = None
    post_add: Any = None
    y: Any = None
    partial: Any = None  # [splits, batch, rows, cols], dense


class Address(NamedTuple):
    batch: Any
    rows: Any
    cols: Any
    depth: Any


class Tiling(NamedTuple):
    tiles: Any
    batch: Any
    rows: Any
    cols: Any
    depth: Any
    steps: Any  # along the depth, for each program
    ROWS: Any
    COLS: Any
    DEPTH: Any
    SPLITS: Any
    PERSISTENT: Any
    RAGGED: Any  # whether a step can reach past the depth
    STRAIGHT: Any  # whether every step lies within the depth's innermost dim, and so within one tap of a window
    TRANSPOSED: Any  # tiles are [COLS, ROWS], for a result that is contiguous along its rows
    INDEX: Any
    DEPENDENT: Any


class Arithmetic(NamedTuple):
    activation: Any
    FACTOR: Any  # the dtype that both operands are multiplied in
    PRECISION: Any
    SUM: Any
    EPILOGUE: Any


@triton.jit
def _line(SIZE: tl.constexpr, FLAT: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, SIZE).to(INDEX), 0 if FLAT else 1)


@triton.jit
def _place(program: tl.tensor, g: Tiling) -> tl.tuple:
    """A tile's batch index, first row and first column."""
    row_blocks = tl.cdiv(whole(g.rows, g.INDEX), g.ROWS).to(tl.int32)
    col_blocks = tl.cdiv(whole(g.cols, g.INDEX), g.COLS).to(tl.int32)
    batch, tile = divide(program, row_blocks * col_blocks)
    band, tile = divide(tile, col_blocks * _BAND)
    col_block, row_block = divide(tile, tl.minimum(row_blocks - band * _BAND, _BAND))
    return batch.to(g.INDEX), (band * _BAND + row_block).to(g.INDEX) * g.ROWS, col_block.to(g.INDEX) * g.COLS


@triton.jit
def _output(pointer: tl.tensor, at: Address, batch: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    return pointer + offset(batch, at.batch) + (offset(row, at.rows) + offset(col, at.cols))


@triton.jit
def _partial(t: Operands, g: Tiling, split: tl.tensor, batch: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    return t.partial + (
        ((batch + split * whole(g.batch, g.INDEX)) * whole(g.rows, g.INDEX) + row) * whole(g.cols, g.INDEX) + col
    )


@triton.jit
def _finish(
    t: Operands, at: Operands, g: Tiling, f: Arithmetic, batch: tl.tensor, row: tl.tensor, col: tl.tensor,
    total: tl.tensor,
) -> None:  # fmt: skip
    in_cols = col < whole(g.cols, g.INDEX)
    mask = (row < whole(g.rows, g.INDEX)) & in_cols
    y = total.to(f.EPILOGUE)
    if t.bias is not None:
        y += tl.load(t.bias + offset(batch, at.bias.batch) + offset(col, at.bias.cols), in_cols).to(f.EPILOGUE)
    if t.post_add is not None:
        y += tl.load(_output(t.post_add, at.post_add, batch, row, col), mask).to(f.EPILOGUE)
    tl.store(_output(t.y, at.y, batch, row, col), activate(y, f.activation).to(t.y.dtype.element_ty), mask)


@triton.jit
def _along_depth(start: tl.tensor, line: tl.tensor, along: tl.tuple, g: Tiling) -> tl.tensor:
    return offset(line, along) + offset(start, along) if g.STRAIGHT else offset(line + start, along)


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor, total: tl.tensor, f: Arithmetic) -> tl.tensor:
    if (f.FACTOR == tl.float64) & (left.dtype.primitive_bitwidth + right.dtype.primitive_bitwidth < 96):
        # Triton cannot compile a float64 `tl.dot` of values that were loaded in half precision.
        total += tl.sum(left.to(f.FACTOR)[:, :, None] * right.to(f.FACTOR)[None, :, :], 1)
    else:
        total = tl.dot(left.to(f.FACTOR), right.to(f.FACTOR), total, input_precision=f.PRECISION, out_dtype=f.SUM)
    return total


@triton.jit
def _product(program: tl.tensor, t: Operands, at: Operands, g: Tiling, f: Arithmetic, window: Window) -> None:
    batch, first_row, first_col = _place(program, g)
    row, col = _line(g.ROWS, g.TRANSPOSED, g.INDEX) + first_row, _line(g.COLS, not g.TRANSPOSED, g.INDEX) + first_col
    split = tl.program_id(1).to(g.INDEX) if g.SPLITS > 1 else tl.full((), 0, g.INDEX)
    a, b = t.a + offset(batch, at.a.batch), t.b + offset(batch, at.b.batch)
    a_line, b_line = _line(g.DEPTH, not g.TRANSPOSED, g.INDEX), _line(g.DEPTH, g.TRANSPOSED, g.INDEX)
    if window is None:
        a_rows = offset(row, at.a.rows)
    else:
        a_rows, top, left = corner(row, window)
    b_cols = offset(col, at.b.cols)

    total = tl.zeros((g.COLS, g.ROWS) if g.TRANSPOSED else (g.ROWS, g.COLS), f.SUM)
    count = whole(g.steps, tl.int32)
    for step in range(count):
        start = (split * count + step) * g.DEPTH
        a_mask, b_mask = row < whole(g.rows, g.INDEX), col < whole(g.cols, g.INDEX)
        if g.RAGGED:
            a_mask = a_mask & (a_line + start < whole(g.depth, g.INDEX))
            b_mask = b_mask & (b_line + start < whole(g.depth, g.INDEX))
        if window is not None:
            a_mask = a_mask & in_image(top, left, start if g.STRAIGHT else a_line + start, window)
        a_tile = tl.load(a + (a_rows + _along_depth(start, a_line, at.a.depth, g)), a_mask, other=0.0)
        b_tile = tl.load(b + (b_cols + _along_depth(start, b_line, at.b.depth, g)), b_mask, other=0.0)
        total = _multiply(b_tile, a_tile, total, f) if g.TRANSPOSED else _multiply(a_tile, b_tile, total, f)

    if g.SPLITS > 1:
        mask = (row < whole(g.rows, g.INDEX)) & (col < whole(g.cols, g.INDEX))
        tl.store(_partial(t, g, split, batch, row, col), total, mask)
    elif g.ROWS * g.COLS > 128 * 128:  # the epilogue of the whole tile would not fit in the registers
        HALF: tl.constexpr = total.shape[1] // 2
        halves = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, HALF)), (0, 2, 1)))
        for i in tl.static_range(2):
            line = _line(HALF, True, g.INDEX) + (i * HALF + (first_row if g.TRANSPOSED else first_col))
            _finish(t, at, g, f, batch, line if g.TRANSPOSED else row, col if g.TRANSPOSED else line, halves[i])
    else:
        _finish(t, at, g, f, batch, row, col, total)


@triton.jit
def gemm(t: Operands, at: Operands, g: Tiling, f: Arithmetic, window: Window) -> None:
    await_previous(g.DEPENDENT)
    if g.SPLITS > 1:
        admit_next(g.DEPENDENT)
    if g.PERSISTENT:  # one pipeline runs through all of a program's tiles, and loads on during their epilogues
        for program in tl.range(tl.program_id(0), whole(g.tiles, tl.int32), tl.num_programs(0), flatten=True):
            _product(tl.cast(program, tl.int32), t, at, g, f, window)
    else:
        _product(tl.program_id(0), t, at, g, f, window)


@triton.jit
def gemm_merge(t: Operands, at: Operands, g: Tiling, f: Arithmetic) -> None:
    """Adds up a split product in a fixed order, and applies the epilogue."""
    batch, first_row, first_col = _place(tl.program_id(0), g)
    row, col = _line(g.ROWS, g.TRANSPOSED, g.INDEX) + first_row, _line(g.COLS, not g.TRANSPOSED, g.INDEX) + first_col
    mask = (row < whole(g.rows, g.INDEX)) & (col < whole(g.cols, g.INDEX))
    await_previous(g.DEPENDENT)
    total = tl.load(_partial(t, g, 0, batch, row, col), mask)
    for split in tl.static_range(1, g.SPLITS):
        total += tl.load(_partial(t, g, split, batch, row, col), mask)
    _finish(t, at, g, f, batch, row, col, total)


@dataclass(frozen=True)
class Product:
    views: Mapping[str, View]  # by role. The bias may not vary along the rows.
    batch: Sequence[Dim]
    rows: Sequence[Dim]
    cols: Sequence[Dim]
    depth: Sequence[Dim]
    activation: Activation
    allow_tf32: bool
    tuning_sizes: Sizes
    convolution: Convolution | None = None  # where windows reach into padding

    @classmethod
    def of_convolution(cls, convolution: Convolution, activation: Activation, tf32: bool, sizes: Sizes) -> Product:
        views = {{"x": "a", "weight": "b"}.get(role, role): view for role, view in convolution.views.items()}
        return cls(views, *convolution.axes(), activation, tf32, sizes, convolution if convolution.is_padded else None)

    @property
    def flops(self) -> int:
        return 2 * extent((*self.batch, *self.rows, *self.cols, *self.depth))

    @property
    def tf32(self) -> bool:
        return self.allow_tf32 and self._factor == torch.float32

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        return Config.of("gemm", **vars(gemm_tiles.heuristic(self._shape(target), target)))

    def candidates(self, target: Target) -> Iterator[Config]:
        return (Config.of("gemm", **vars(tile)) for tile in gemm_tiles.candidates(self._shape(target), target))

    def build(self, config: Config, schedule: Schedule) -> None:
        tile, shape, views = Tile(**dict(config.knobs)), self._shape(schedule.target), dict(self.views)
        addresses = Operands(**{role: self._address(role) for role in views})
        if tile.splits > 1:
            size = (tile.splits, shape.batch, shape.rows, shape.cols)
            views["partial"] = schedule.allocate(size, accumulator(self._factor))
        arithmetic = Arithmetic(
            Activate.of(self.activation, self._epilogue),
            tl.constexpr(triton_dtype(self._factor)),
            tl.constexpr("tf32" if self._uses_tf32(schedule.target) else "ieee"),
            tl.constexpr(triton_dtype(accumulator(self._factor))),
            tl.constexpr(triton_dtype(self._epilogue)),
        )
        overlap = schedule.target.dependent_launch
        grid = (tile.programs(shape) // tile.splits, tile.splits)
        if tile.persistent:
            grid = (min(grid[0], tile.persistent * schedule.target.multiprocessors), 1)
        window = self.convolution and self.convolution.window(self._vector("a"))
        arguments = (Operands(**views), addresses, self._tiling(tile, shape, overlap), arithmetic)
        schedule.launch(gemm, grid, *arguments, window, warps=tile.warps, stages=tile.stages, dependent=True)
        if tile.splits > 1:
            tile = Tile(4, 64, tile.depth, 2, 1, tile.splits)
            arguments = (Operands(**views), addresses, self._tiling(tile, shape, overlap), arithmetic)
            programs = tile.programs(shape) // tile.splits
            schedule.launch(gemm_merge, programs, *arguments, warps=tile.warps, dependent=True)

    @property
    def _factor(self) -> torch.dtype:
        factor = torch.promote_types(self.views["a"].dtype, self.views["b"].dtype)
        return torch.float64 if self.views["y"].dtype == torch.float64 else factor

    @property
    def _epilogue(self) -> torch.dtype:
        return accumulator(*(view.dtype for view in self.views.values()))

    def _uses_tf32(self, target: Target) -> bool:
        return self.tf32 and (target.backend == "cuda" or target.arch == "gfx942")

    def _shape(self, target: Target) -> Shape:
        batch, rows, cols, depth = map(extent, (self.batch, self.rows, self.cols, self.depth))
        tensor_cores = self._factor.itemsize == 2 or self._uses_tf32(target)
        vectorized = all(self._vector(r) == self.views[r].vector and self.views[r].dtype == self._factor for r in "ab")
        return Shape(batch, rows, cols, depth, self._factor.itemsize, tensor_cores, vectorized)

    def _vector(self, role: str) -> int:
        view, depth = self.views[role], self.depth if role in ("a", "b") else ()
        lanes = vector(view, role, depth, self.cols, self.rows, self.batch)
        if role == "a" and self.convolution:  # only along the channels can no vector cross into the padding
            return math.gcd(lanes, depth[0].size, view.strides[0], *view.strides[2:]) if view.strides[1] == 1 else 1
        return lanes

    def _extent(self, dims: Sequence[Dim]) -> Number:
        """Masks split no vector only if the compiler knows that the axis is made of whole ones."""
        roles = {role for dim in dims for role in self.views if dim.strides.get(role) == 1 and dim.size > 1}
        return number(extent(dims), all(dim.fixed for dim in dims), max(map(self._vector, roles), default=1))

    @functools.cached_property
    def _is_transposed(self) -> bool:
        rows, cols = (collapse(dims, ["y"]) for dims in (self.rows, self.cols))
        return bool(rows and cols) and rows[0].strides["y"] < cols[0].strides["y"]

    def _address(self, role: str) -> Address:
        depth = self.depth if role in ("a", "b") else ()
        rows = () if role == "a" and self.convolution else self.rows
        return Address(*(steps(dims, role, self._vector(role)) for dims in (self.batch, rows, self.cols, depth)))

    def _tiling(self, tile: Tile, shape: Shape, overlap: bool) -> Tiling:
        fixed_depth = all(dim.fixed for dim in self.depth)
        depth = collapse(self.depth, ["a", "b", "down", "right"] if self.convolution else ["a", "b"])
        straight = len(depth) < 2 or depth[0].size % tile.depth == 0
        if self.convolution and depth and (depth[0].strides["down"] or depth[0].strides["right"]):
            straight = False
        reach = self.convolution.reach if self.convolution else 0
        return Tiling(
            tiles=number(tile.programs(shape) if tile.persistent else 0),
            batch=number(shape.batch if tile.splits > 1 else 0),
            rows=self._extent(self.rows),
            cols=self._extent(self.cols),
            depth=self._extent(self.depth),
            steps=number(tile.steps(shape), fixed_depth or tile.steps(shape) == 1),
            INDEX=index_type(self.views.values(), reach),
            **constants(
                ROWS=tile.rows,
                COLS=tile.cols,
                DEPTH=tile.depth,
                SPLITS=tile.splits,
                PERSISTENT=tile.persistent > 0,
                RAGGED=shape.depth % (tile.depth * tile.splits) != 0,
                STRAIGHT=straight,
                TRANSPOSED=self._is_transposed,
                DEPENDENT=overlap,
            ),
        )
