"""Centre, scale, shift and epilogue, with statistics that are given or that an earlier launch left."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import triton
import triton.language as tl

from ..._core.geometry import ceil_pow2, clamp, powers_of_two
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.dependent import await_previous
from ..common.fence import issue_loads
from ..common.space import Dim, Space, collapse, extent, fold, leading, wasted
from .formula import Formula, Terms, fetch, prologue, read, scale_of, write
from .statistics import Parts, merge_parts, read_parts
from .tiles import Layout, Operands, Tiling, load, offset_of, place


@triton.jit
def apply(t: Operands, at: Operands, g: Tiling, f: Terms, parts: Parts) -> None:
    batch, row, block = place(g)
    start = block * g.COLS
    tiles, fetched, centres, spreads = (), (), (), ()
    # After a first pass, which has waited for whatever wrote the input, these loads can be under way at once.
    await_previous(g.OVERLAP & (not g.BACKWARDS))
    for k in tl.static_range(g.STACK):
        tiles += (read(t, at, g, batch, row + k * g.ROWS, start, g.RAGGED, g.BACKWARDS),)
    await_previous(g.OVERLAP & g.BACKWARDS)
    for k in tl.static_range(g.STACK):  # with no store in between, what is the same for every k is loaded once
        if t.centre is not None:
            centres += (load(t.centre, at.centre, g, batch, row + k * g.ROWS, start, g.RAGGED),)
        if t.spread is not None:
            spreads += (load(t.spread, at.spread, g, batch, row + k * g.ROWS, start, g.RAGGED),)
        fetched += (fetch(t, at, g, batch, row + k * g.ROWS, start, g.RAGGED),)
    if parts is not None:
        partials = read_parts(t, f, parts, offset_of(at.partial_spread, g, (batch,)), tl.full((), 1, tl.int1))
    issue_loads()
    centre, scale = 0.0, 1.0
    if parts is not None:
        centre, spread = merge_parts(partials[0], partials[1], f, parts)
        centre, scale = tl.sum(centre), tl.sum(scale_of(spread, f))  # as scalars, which have no layout to convert
    for k in tl.static_range(g.STACK):
        if t.centre is not None:
            centre = centres[k].to(f.DTYPE)
        if t.spread is not None:
            scale = scale_of(spreads[k].to(f.DTYPE), f)
        s = prologue(tiles[k], g, f)
        write(t, at, g, f, batch, row + k * g.ROWS, start, g.RAGGED, s, centre, scale, fetched[k])


@dataclass(frozen=True)
class Tile:
    """How `apply` cuts up a space.

    With `sheet` off, columns are the innermost dim alone: parameters of NCHW planes are then one scalar a row.
    With it on, columns are all the dims inside the first one that no parameter varies along, and that one gives the
    rows: channels by pixels in channels-last, whole samples by batch for small planes. Each thread then loads its
    columns' parameters once for all its rows.
    """

    sheet: int
    rows: int
    cols: int
    warps: int


def _walked(space: Space) -> list[Dim]:
    return collapse(space.ordered_by("y").dims, space.views)


def _shared_dim(dims: list[Dim]) -> int | None:
    """The first dim, past the innermost, along which no broadcast operand varies."""
    parameters = {role for dim in dims for role, stride in dim.strides.items() if stride == 0}
    shared = (i for i, dim in enumerate(dims) if i and not any(dim.strides[role] for role in parameters))
    return next(shared, None) if parameters else None


def _transposed_dim(dims: list[Dim]) -> int | None:
    """The dim along which the input is contiguous, if it is not the result's."""
    return next((i for i, dim in enumerate(dims) if i and dim.strides["x"] == 1), None)


def layout(space: Space, tile: Tile) -> Layout:
    dims = _walked(space)
    if tile.sheet and (shared := _shared_dim(dims)):
        inner: list[Dim] = []
        outer = [dims[shared]]
        if extent(dims[:shared]) < 8 * tile.cols and dims[shared].continues(dims[shared - 1], "y"):
            inner, outer = fold(extent(dims[:shared]), dims[shared], lambda n: n % tile.cols == 0, tile.cols)
        cols, rows, batch = dims[:shared] + inner, outer, dims[shared + 1 :]
    else:
        if transposed := _transposed_dim(dims):
            dims.insert(1, dims.pop(transposed))
        cols, (rows, batch) = dims[:1], leading(dims[1:], tile.rows)
    height = tile.rows if rows else 1
    # A sheet is stacked from tiles of one vector a thread, all of which use the parameters loaded for the first.
    block_rows = clamp(32 * tile.warps * space.views["x"].lanes // tile.cols, 1, height) if tile.sheet else height
    return Layout(space.views, batch, rows, cols, block_rows, tile.cols, steps=1, stack=height // block_rows)


def launch(
    space: Space, formula: Formula, tile: Tile, schedule: Schedule, parts: Parts | None = None, follows: bool = True
) -> None:
    """`follows` says that the launches just before this one read the same input, for its statistics."""
    layout(space, tile).launch(schedule, apply, formula.argument(space), parts, warps=tile.warps, backwards=follows)


def _run_width(run: int, most: int, least: int) -> int:
    """The widest tile that a contiguous run fills well."""
    widths = powers_of_two(min(least, ceil_pow2(run)), min(most, ceil_pow2(run)))
    return next((cols for cols in reversed(widths) if wasted(run, cols) <= 1 / 8), widths[0])


def _tile(space: Space, sheet: bool, elements: int, warps: int, width: int | None = None) -> Tile:
    dims, lanes = _walked(space), space.views["x"].lanes
    if not dims:
        return Tile(0, 1, 1, 1)
    if sheet and (shared := _shared_dim(dims)):
        run, depth = extent(dims[:shared]), dims[shared].size
        if run >= 128 * lanes and not dims[0].fixed:  # whole samples: each thread takes its columns in every row
            rows = min(max(1, elements // (32 * warps * lanes)), ceil_pow2(depth))
            return Tile(1, rows, elements // rows, warps)
        cols = _run_width(run * math.gcd(depth, 16 * lanes), width or 16 * lanes, 4 * lanes)
        return Tile(1, clamp(elements // cols, 1, ceil_pow2(depth * run // cols)), cols, warps)
    most = 8 * lanes if _transposed_dim(dims) else elements
    cols = _run_width(dims[0].size, most, min(most, 32 * lanes if len(dims) > 1 else elements))
    return Tile(0, clamp(elements // cols, 1, ceil_pow2(extent(dims[1:]))), cols, warps)


def heuristic(space: Space, multiprocessors: int) -> Tile:
    dims, lanes = _walked(space), space.views["x"].lanes
    sheet = False
    if (shared := _shared_dim(dims)) and not _transposed_dim(dims):
        varies = any(stride and not dims[shared].strides[role] for role, stride in dims[0].strides.items())
        straddles = dims[0].size % lanes != 0 and extent(dims[:shared]) % lanes == 0 and dims[shared].size >= 4
        sheet = varies or straddles
    small = extent(dims) < 2 * multiprocessors * 128 * 4 * lanes
    return _tile(space, sheet, 128 * lanes * (1 if small else 4), 4)


def candidates(space: Space) -> Iterator[Tile]:
    lanes = space.views["x"].lanes
    for sheet in (False, True)[: 1 + bool(_shared_dim(_walked(space)))]:
        for vectors, warps in ((1, 4), (2, 4), (4, 4), (8, 4), (2, 8), (4, 8)):
            for width in (8 * lanes, 32 * lanes) if sheet else (None,):
                tile = _tile(space, sheet, 32 * warps * lanes * vectors, warps, width)
                if 2 * tile.rows * tile.cols >= 32 * warps * lanes and (sheet or tile.cols >= 4 * lanes):
                    yield tile


@dataclass(frozen=True)
class Elementwise:
    """The problem of applying alone: inference batch norm, `standardize` and the elementwise ops."""

    space: Space
    formula: Formula
    tuning_sizes: Sizes

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        return Config.of("apply", **vars(heuristic(self.space, target.multiprocessors)))

    def candidates(self, target: Target) -> Iterator[Config]:
        return (Config.of("apply", **vars(tile)) for tile in candidates(self.space))

    def build(self, config: Config, schedule: Schedule) -> None:
        launch(self.space, self.formula, Tile(**dict(config.knobs)), schedule, follows=False)


@dataclass(frozen=True)
class WithAside:
    """Two independent elementwise problems, the second too small to tune."""

    main: Elementwise
    aside: Elementwise

    def sizes(self) -> Sizes:
        return self.main.sizes()

    def heuristic(self, target: Target) -> Config:
        return self.main.heuristic(target)

    def candidates(self, target: Target) -> Iterator[Config]:
        return self.main.candidates(target)

    def build(self, config: Config, schedule: Schedule) -> None:
        if extent(self.main.space.dims):
            self.main.build(config, schedule)
        self.aside.build(self.aside.heuristic(schedule.target), schedule)
