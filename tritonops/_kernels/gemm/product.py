"""The matrix product behind `matmul`, `linear` and `conv2d`: `x @ weight + bias`, with the steps in `fusions`.

Batch, rows, columns and depth each stand for a run of dims, which every operand decodes by its own strides.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.geometry import View, accumulator, cdiv
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.symbolic import common_factor, example, known, smaller
from ..._core.target import Target
from ..common.affine import affine
from ..common.axes import Constant, Number, Step, constants, decode, divide, index_type, number, offset, steps, vector
from ..common.epilogue import activate, triton_dtype
from ..common.ordering import admit_next, await_previous
from ..common.space import Dim, collapse, extent
from . import fusions as fused
from . import tiles
from .conv import Convolution, Window, corner, in_image
from .fusions import NORM, PROLOGUE, ByChannel, Channels, FusionArgs, Fusions, Operands
from .tiles import Shape, Tile

# Programs that run together cover a band this many tiles high, so that they share both operands in L2.
_BAND = tl.constexpr(8)
_FACTORS = ("x", "weight")


class Address(NamedTuple):
    batch: tuple[Step, ...]
    rows: tuple[Step, ...]
    cols: tuple[Step, ...]
    depth: tuple[Step, ...]


class Tiling(NamedTuple):
    tiles: Number
    batch: Number
    rows: Number
    cols: Number
    depth: Number
    steps: Number  # along the depth, for each program
    ROWS: Constant
    COLS: Constant
    DEPTH: Constant
    SPLITS: Constant
    PERSISTENT: Constant
    HALVED: Constant
    RAGGED: Constant  # whether a step can reach past the depth
    STRAIGHT: Constant  # whether every step lies within the depth's innermost dim, and so within one tap of a window
    TRANSPOSED: Constant  # tiles are [COLS, ROWS], for a result that is contiguous along its rows
    INDEX: Constant
    DEPENDENT: Constant


class Arithmetic(NamedTuple):
    FACTOR: Constant  # the dtype that both operands are multiplied in
    PRECISION: Constant
    SUM: Constant


class Place(NamedTuple):
    """Of a tile of the result. Its rows and columns broadcast to its shape."""

    batch: tl.tensor
    row: tl.tensor
    col: tl.tensor
    part: tl.tensor  # how many tiles lie above it


@triton.jit
def tritonops_gemm(
    tensors: Operands, addresses: Operands, tiling: Tiling, arithmetic: Arithmetic, fusions: FusionArgs,
    window: Window,
) -> None:  # fmt: skip
    await_previous(tiling.DEPENDENT)
    if tiling.SPLITS > 1:
        admit_next(tiling.DEPENDENT)
    if tiling.PERSISTENT:  # one pipeline runs through all of a program's tiles, and loads on during their epilogues
        for tile in tl.range(tl.program_id(0), decode(tiling.tiles, tl.int32), tl.num_programs(0), flatten=True):
            _compute_tile(tl.cast(tile, tl.int32), tensors, addresses, tiling, arithmetic, fusions, window)
    else:
        _compute_tile(tl.program_id(0), tensors, addresses, tiling, arithmetic, fusions, window)


@triton.jit
def tritonops_gemm_merge(tensors: Operands, addresses: Operands, tiling: Tiling, fusions: FusionArgs) -> None:
    """Adds up a split product in a fixed order, and applies the epilogue."""
    place = _place(_origin(tl.program_id(0), tiling), 0, 0, tiling.ROWS, tiling.COLS, tiling)
    await_previous(tiling.DEPENDENT)
    total = tl.load(tensors.partial + _partial_offset(0, place, tiling), _mask(place, tiling))
    for split in tl.static_range(1, tiling.SPLITS):
        total += tl.load(tensors.partial + _partial_offset(split, place, tiling), _mask(place, tiling))
    _finish(total, place, tensors, addresses, tiling, fusions)


@triton.jit
def _compute_tile(
    tile: tl.tensor, tensors: Operands, addresses: Operands, tiling: Tiling, arithmetic: Arithmetic,
    fusions: FusionArgs, window: Window,
) -> None:  # fmt: skip
    origin = _origin(tile, tiling)
    place = _place(origin, 0, 0, tiling.ROWS, tiling.COLS, tiling)
    split = tl.program_id(1).to(tiling.INDEX) if tiling.SPLITS > 1 else tl.full((), 0, tiling.INDEX)
    total = _sum_products(split, place, tensors, addresses, tiling, arithmetic, fusions, window)
    if tiling.SPLITS > 1:
        tl.store(tensors.partial + _partial_offset(split, place, tiling), total, _mask(place, tiling))
    elif tiling.HALVED:
        HALF: tl.constexpr = total.shape[1] // 2
        halves = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, HALF)), (0, 2, 1)))
        for i in tl.static_range(2):
            if tiling.TRANSPOSED:
                half = _place(origin, i * HALF, 0, HALF, tiling.COLS, tiling)
            else:
                half = _place(origin, 0, i * HALF, tiling.ROWS, HALF, tiling)
            _finish(halves[i], half, tensors, addresses, tiling, fusions)
    else:
        _finish(total, place, tensors, addresses, tiling, fusions)


@triton.jit
def _sum_products(
    split: tl.tensor, place: Place, tensors: Operands, addresses: Operands, tiling: Tiling, arithmetic: Arithmetic,
    fusions: FusionArgs, window: Window,
) -> tl.tensor:  # fmt: skip
    """`x @ weight`, over one split of the depth."""
    x = tensors.x + offset(place.batch, addresses.x.batch)
    weight = tensors.weight + offset(place.batch, addresses.weight.batch)
    x_line = _line(tiling.DEPTH, not tiling.TRANSPOSED, tiling.INDEX)
    w_line = _line(tiling.DEPTH, tiling.TRANSPOSED, tiling.INDEX)
    if window is None:
        x_rows = offset(place.row, addresses.x.rows)
    else:
        x_rows, top, left = corner(place.row, window)
    w_cols = offset(place.col, addresses.weight.cols)

    total = tl.zeros((tiling.COLS, tiling.ROWS) if tiling.TRANSPOSED else (tiling.ROWS, tiling.COLS), arithmetic.SUM)
    count, depth = decode(tiling.steps, tl.int32), decode(tiling.depth, tiling.INDEX)
    for step in range(count):
        start = (split * count + step) * tiling.DEPTH
        x_mask, w_mask = place.row < decode(tiling.rows, tiling.INDEX), place.col < decode(tiling.cols, tiling.INDEX)
        if tiling.RAGGED:
            x_mask, w_mask = x_mask & (x_line + start < depth), w_mask & (w_line + start < depth)
        if window is not None:
            x_mask = x_mask & in_image(top, left, start if tiling.STRAIGHT else x_line + start, window)
        x_tile = tl.load(x + (x_rows + _along_depth(start, x_line, addresses.x.depth, tiling)), x_mask, other=0.0)
        w_at = weight + (w_cols + _along_depth(start, w_line, addresses.weight.depth, tiling))
        w_tile = tl.load(w_at, w_mask, other=0.0)
        if fusions.PROLOGUE:
            at = Channels(place.batch, x_line + start, x_line + start < depth)
            x_tile = fused.prologue(x_tile, fused.load_prologue(tensors, addresses, at, fusions), fusions)
            if window is not None:  # padding stays zero
                x_tile = tl.where(x_mask, x_tile, 0.0)
            elif tiling.RAGGED:
                x_tile = tl.where(at.mask, x_tile, 0.0)
            x_tile = x_tile.to(arithmetic.FACTOR)
        if tiling.TRANSPOSED:
            total = _multiply(w_tile, x_tile, total, arithmetic)
        else:
            total = _multiply(x_tile, w_tile, total, arithmetic)
    return total


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor, total: tl.tensor, arithmetic: Arithmetic) -> tl.tensor:
    FACTOR: tl.constexpr = arithmetic.FACTOR
    if (FACTOR == tl.float64) & (left.dtype.primitive_bitwidth + right.dtype.primitive_bitwidth < 96):
        # Triton cannot compile a float64 `tl.dot` of values that were loaded in half precision.
        total += tl.sum(left.to(FACTOR)[:, :, None] * right.to(FACTOR)[None, :, :], 1)
    else:
        total = tl.dot(left.to(FACTOR), right.to(FACTOR), total, arithmetic.PRECISION, out_dtype=arithmetic.SUM)
    return total


@triton.jit
def _finish(
    total: tl.tensor, place: Place, tensors: Operands, addresses: Operands, tiling: Tiling, fusions: FusionArgs
) -> None:
    mask = _mask(place, tiling)
    y, at = total.to(fusions.DTYPE), Channels(place.batch, place.col, place.col < decode(tiling.cols, tiling.INDEX))
    if tensors.bias is not None:
        y += fused.load_by_channel(tensors.bias, addresses.bias, at, fusions)
    y = affine(y, *fused.load_norm(tensors, addresses, at, fusions), fusions.norm_eps)
    if tensors.post_add is not None:
        y += tl.load(_locate(tensors.post_add, addresses.post_add, place), mask).to(y.dtype)
    y = activate(y, fusions.activation)
    tl.store(_locate(tensors.y, addresses.y, place), y, mask)
    if tensors.statistics is not None:
        measured = fused.measure(y, place.row < decode(tiling.rows, tiling.INDEX), fusions)
        sums = tl.sum(measured, 1 if tiling.TRANSPOSED else 0, keep_dims=True)
        fused.store_sums(sums, place.part, at, tensors, addresses.statistics, fusions)


@triton.jit
def _origin(tile: tl.tensor, tiling: Tiling) -> Place:
    """Of a tile's first element."""
    row_blocks = tl.cdiv(decode(tiling.rows, tiling.INDEX), tiling.ROWS).to(tl.int32)
    col_blocks = tl.cdiv(decode(tiling.cols, tiling.INDEX), tiling.COLS).to(tl.int32)
    batch, tile = divide(tile, row_blocks * col_blocks)
    band, tile = divide(tile, col_blocks * _BAND)
    col_block, row_block = divide(tile, tl.minimum(row_blocks - band * _BAND, _BAND))
    part = (band * _BAND + row_block).to(tiling.INDEX)
    return Place(batch.to(tiling.INDEX), part * tiling.ROWS, col_block.to(tiling.INDEX) * tiling.COLS, part)


@triton.jit
def _place(
    origin: Place, DOWN: tl.constexpr, RIGHT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, tiling: Tiling
) -> Place:
    row = _line(ROWS, tiling.TRANSPOSED, tiling.INDEX) + (origin.row + DOWN)
    col = _line(COLS, not tiling.TRANSPOSED, tiling.INDEX) + (origin.col + RIGHT)
    return Place(origin.batch, row, col, origin.part)


@triton.jit
def _line(SIZE: tl.constexpr, FLAT: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, SIZE).to(INDEX), 0 if FLAT else 1)


@triton.jit
def _mask(place: Place, tiling: Tiling) -> tl.tensor:
    return (place.row < decode(tiling.rows, tiling.INDEX)) & (place.col < decode(tiling.cols, tiling.INDEX))


@triton.jit
def _locate(pointer: tl.tensor, address: Address, place: Place) -> tl.tensor:
    within_matrix = offset(place.row, address.rows) + offset(place.col, address.cols)
    return pointer + offset(place.batch, address.batch) + within_matrix


@triton.jit
def _along_depth(start: tl.tensor, line: tl.tensor, along: tl.tuple, tiling: Tiling) -> tl.tensor:
    return offset(line, along) + offset(start, along) if tiling.STRAIGHT else offset(line + start, along)


@triton.jit
def _partial_offset(split: tl.tensor, place: Place, tiling: Tiling) -> tl.tensor:
    matrix = place.batch + split * decode(tiling.batch, tiling.INDEX)
    return (matrix * decode(tiling.rows, tiling.INDEX) + place.row) * decode(tiling.cols, tiling.INDEX) + place.col


@dataclass(frozen=True)
class Product:
    views: Mapping[str, View]  # by role. Only x, post_add and y may vary along the rows.
    batch: Sequence[Dim]
    rows: Sequence[Dim]
    cols: Sequence[Dim]
    depth: Sequence[Dim]
    fusions: Fusions
    allow_tf32: bool
    sizes: Sizes
    convolution: Convolution | None = None  # where windows reach into padding

    @classmethod
    def of_convolution(cls, convolution: Convolution, fusions: Fusions, tf32: bool, sizes: Sizes) -> Product:
        padded = convolution if convolution.is_padded else None
        return cls(convolution.views, *convolution.axes(), fusions, tf32, sizes, padded)

    @property
    def flops(self) -> int:
        return 2 * extent((*self.batch, *self.rows, *self.cols, *self.depth))

    @property
    def tf32(self) -> bool:
        return self.allow_tf32 and self._factor == torch.float32

    def heuristic(self, target: Target) -> Config:
        return Config.of("gemm", **vars(tiles.heuristic(self.shape(target), target)))

    def candidates(self, target: Target) -> Iterator[Config]:
        return (Config.of("gemm", **vars(tile)) for tile in tiles.candidates(self.shape(target), target))

    def build(self, config: Config, schedule: Schedule) -> None:
        tile, shape, views = Tile(**dict(config.knobs)), self.shape(schedule.target), dict(self.views)
        addresses = Operands(**{role: self._address(role) for role in views})
        if tile.splits > 1:
            size = (tile.splits, shape.batch, shape.rows, shape.cols)
            views["partial"] = schedule.allocate(size, accumulator(self._factor))
        sums = fused.allocate_sums(views, cdiv(shape.rows, tile.rows), self._epilogue, schedule)
        tensors = Operands(**views, sums=sums)
        fusions = self.fusions.argument(self.views, self._epilogue)
        precision = "tf32" if self._uses_tf32(schedule.target) else "ieee"
        factor, total = triton_dtype(self._factor), triton_dtype(accumulator(self._factor))
        arithmetic = Arithmetic(**constants(FACTOR=factor, PRECISION=precision, SUM=total))
        dependent = schedule.target.dependent_launch
        grid = (tile.programs(shape) // tile.splits, tile.splits)
        if tile.persistent:
            grid = (smaller(grid[0], tile.persistent * schedule.target.multiprocessors), 1)
        window = self.convolution and self.convolution.window(self._vector("x"))
        arguments = (tensors, addresses, self._tiling(tile, shape, dependent), arithmetic, fusions)
        schedule.launch(tritonops_gemm, grid, *arguments, window, warps=tile.warps, stages=tile.stages, dependent=True)
        if tile.splits > 1:
            tile = Tile(4, 64, tile.depth, 2, 1, tile.splits)
            arguments = (tensors, addresses, self._tiling(tile, shape, dependent), fusions)
            programs = tile.programs(shape) // tile.splits
            schedule.launch(tritonops_gemm_merge, programs, *arguments, warps=tile.warps, dependent=True)
        fused.merge_sums(tensors, fusions, schedule)

    @property
    def _factor(self) -> torch.dtype:
        factor = torch.promote_types(self.views["x"].dtype, self.views["weight"].dtype)
        return torch.float64 if self.views["y"].dtype == torch.float64 else factor

    @property
    def _epilogue(self) -> torch.dtype:
        return accumulator(*(view.dtype for view in self.views.values()))

    def _uses_tf32(self, target: Target) -> bool:
        return self.tf32 and (target.backend == "cuda" or target.arch == "gfx942")

    def shape(self, target: Target) -> Shape:
        batch, rows, cols, depth = map(extent, (self.batch, self.rows, self.cols, self.depth))
        tensor_cores = self._factor.itemsize == 2 or self._uses_tf32(target)
        factors = {role: self.views[role] for role in _FACTORS}
        vectorized = all(self._vector(role) == x.vector and x.dtype == self._factor for role, x in factors.items())
        has_norm = not self.views.keys().isdisjoint(NORM)
        steps = self.fusions.has_prologue(self.views), has_norm, "statistics" in self.views
        return Shape(batch, rows, cols, depth, self._factor.itemsize, tensor_cores, vectorized, *steps)

    def _vector(self, role: str) -> int:
        view, depth = self.views[role], self.depth if role in (*_FACTORS, *PROLOGUE) else ()
        width = vector(view, role, depth, self.cols, self.rows, self.batch)
        if role == "x" and self.convolution:  # only along the channels can no vector cross into the padding
            is_channels_last = known(view.strides[1] == 1)
            return common_factor(width, depth[0].size, view.strides[0], *view.strides[2:]) if is_channels_last else 1
        return width

    def _extent(self, dims: Sequence[Dim]) -> Number:
        """Masks split no vector only if the compiler knows that the axis is made of whole ones."""
        long = [dim for dim in dims if not known(dim.size <= 1)]
        roles = {role for dim in long for role in self.views if known(dim.strides.get(role) == 1)}
        return number(extent(dims), all(dim.fixed for dim in dims), max(map(self._vector, roles), default=1))

    @functools.cached_property
    def _is_transposed(self) -> bool:
        rows, cols = (collapse(dims, ["y"]) for dims in (self.rows, self.cols))
        return bool(rows and cols) and example(rows[0].strides["y"]) < example(cols[0].strides["y"])

    def _address(self, role: str) -> Address | ByChannel:
        if role in fused.BY_CHANNEL:
            channels = self.depth if role in PROLOGUE else self.cols
            return ByChannel(*(steps(dims, role, self._vector(role)) for dims in (self.batch, channels)))
        depth = self.depth if role in _FACTORS else ()
        rows = () if role == "x" and self.convolution else self.rows
        return Address(*(steps(dims, role, self._vector(role)) for dims in (self.batch, rows, self.cols, depth)))

    def _tiling(self, tile: Tile, shape: Shape, dependent: bool) -> Tiling:
        fixed_depth = all(dim.fixed for dim in self.depth)
        depth = collapse(self.depth, [*_FACTORS, "down", "right"] if self.convolution else _FACTORS)
        straight = len(depth) < 2 or known(depth[0].size % tile.depth == 0)
        if self.convolution and depth and (depth[0].strides["down"] or depth[0].strides["right"]):
            straight = False
        reach = self.convolution.reach if self.convolution else 0
        return Tiling(
            tiles=number(tile.programs(shape) if tile.persistent else 0),
            batch=number(shape.batch if tile.splits > 1 else 0),
            rows=self._extent(self.rows),
            cols=self._extent(self.cols),
            depth=self._extent(self.depth),
            steps=number(tile.steps(shape), fixed_depth or known(tile.steps(shape) == 1)),
            INDEX=index_type(self.views.values(), reach),
            **constants(
                ROWS=tile.rows,
                COLS=tile.cols,
                DEPTH=tile.depth,
                SPLITS=tile.splits,
                PERSISTENT=tile.persistent > 0,
                HALVED=tile.is_halved,
                RAGGED=not known(shape.depth % (tile.depth * tile.splits) == 0),
                STRAIGHT=straight,
                TRANSPOSED=self._is_transposed,
                DEPENDENT=dependent,
            ),
        )
