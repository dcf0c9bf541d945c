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
from ..common.axes import number
from ..common.dependent import await_previous
from ..common.fence import issue_loads
from ..common.space import Dim, Space, collapse, extent, fold, leading, wasted
from .formula import Formula, Terms, epilogue, fetch, prologue, read, scale_of, write
from .layout import Layout
from .statistics import Parts, merge_parts, read_parts
from .tiles import Operands, Tiling, load, offset_of, place, stacked


@triton.jit
def tritonops_norm_apply(
    tensors: Operands, tiling: Tiling, formula: Terms, parts: Parts, FOLLOWS: tl.constexpr
) -> None:
    """FOLLOWS says that a first pass has just read the same input. This one then starts on what that left in L2."""
    first = place(tiling, tl.num_programs(0) - 1 - tl.program_id(0) if FOLLOWS else tl.program_id(0))
    tiles = stacked(tiling, first)

    await_previous(tiling.DEPENDENT & (not FOLLOWS))  # a first pass has waited for whatever wrote the input
    inputs = [read(tensors, tiling, tile, LAST_USE=FOLLOWS) for tile in tiles]
    await_previous(tiling.DEPENDENT & FOLLOWS)
    # With no store in between, what is the same for every tile is loaded once.
    centres = [load(tensors.centre, tiling.strides.centre, tiling, tile) for tile in tiles]
    spreads = [load(tensors.spread, tiling.strides.spread, tiling, tile) for tile in tiles]
    parameters = [fetch(tensors, tiling, tile) for tile in tiles]
    if parts is not None:
        where = offset_of(tiling.strides.partial_spread, tiling, (first.batch,))
        partial_centres, partial_totals = read_parts(tensors, formula, parts, where, first.valid)
    issue_loads()

    centre, scale = 0.0, 1.0
    if parts is not None:
        centre, spread = merge_parts(partial_centres, partial_totals, formula, parts)
        centre, scale = tl.sum(centre), tl.sum(scale_of(spread, formula))  # as scalars, with no layout to convert
    for k in tl.static_range(tiling.STACK):
        if tensors.centre is not None:
            centre = centres[k].to(formula.DTYPE)
        if tensors.spread is not None:
            scale = scale_of(spreads[k].to(formula.DTYPE), formula)
        s = prologue(tensors, tiling, formula, inputs[k])
        write(tensors, tiling, tiles[k], epilogue(tensors, formula, s, centre, scale, parameters[k]), s)


@dataclass(frozen=True)
class Cut:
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


def layout(space: Space, cut: Cut) -> Layout:
    dims = _walked(space)
    if cut.sheet and (shared := _shared_dim(dims)):
        inner: list[Dim] = []
        outer = [dims[shared]]
        if extent(dims[:shared]) < 8 * cut.cols and dims[shared].continues(dims[shared - 1], "y"):
            inner, outer = fold(extent(dims[:shared]), dims[shared], lambda n: n % cut.cols == 0, cut.cols)
        cols, rows, batch = dims[:shared] + inner, outer, dims[shared + 1 :]
    else:
        if transposed := _transposed_dim(dims):
            dims.insert(1, dims.pop(transposed))
        cols, (rows, batch) = dims[:1], leading(dims[1:], cut.rows)
    height = cut.rows if rows else 1
    # A sheet is stacked from tiles of one vector a thread, all of which use the parameters loaded for the first.
    block_rows = clamp(32 * cut.warps * space.views["x"].vector // cut.cols, 1, height) if cut.sheet else height
    span = number(cut.cols, fixed=True)
    return Layout(space.views, batch, rows, cols, block_rows, cut.cols, span=span, stack=height // block_rows)


def launch(
    space: Space, formula: Formula, cut: Cut, schedule: Schedule, parts: Parts | None = None, follows: bool = True
) -> None:
    terms = formula.argument(space, schedule.target)
    layout(space, cut).launch(schedule, tritonops_norm_apply, terms, parts, tl.constexpr(follows), warps=cut.warps)


def _run_width(run: int, most: int, least: int) -> int:
    """The widest tile that a contiguous run fills well."""
    widths = powers_of_two(min(least, ceil_pow2(run)), min(most, ceil_pow2(run)))
    return next((cols for cols in reversed(widths) if wasted(run, cols) <= 1 / 8), widths[0])


def _cut(space: Space, sheet: bool, elements: int, warps: int, width: int | None = None) -> Cut:
    dims, vector = _walked(space), space.views["x"].vector
    if not dims:
        return Cut(0, 1, 1, 1)
    if sheet and (shared := _shared_dim(dims)):
        run, depth = extent(dims[:shared]), dims[shared].size
        if run >= 128 * vector and not dims[0].fixed:  # whole samples: each thread takes its columns in every row
            rows = min(max(1, elements // (32 * warps * vector)), ceil_pow2(depth))
            return Cut(1, rows, elements // rows, warps)
        cols = _run_width(run * math.gcd(depth, 16 * vector), width or 16 * vector, 4 * vector)
        return Cut(1, clamp(elements // cols, 1, ceil_pow2(depth * run // cols)), cols, warps)
    most = 8 * vector if _transposed_dim(dims) else elements
    cols = _run_width(dims[0].size, most, min(most, 32 * vector if len(dims) > 1 else elements))
    return Cut(0, clamp(elements // cols, 1, ceil_pow2(extent(dims[1:]))), cols, warps)


def heuristic(space: Space, multiprocessors: int) -> Cut:
    dims, vector = _walked(space), space.views["x"].vector
    sheet = False
    if (shared := _shared_dim(dims)) and not _transposed_dim(dims):
        varies = any(stride and not dims[shared].strides[role] for role, stride in dims[0].strides.items())
        straddles = dims[0].size % vector != 0 and extent(dims[:shared]) % vector == 0 and dims[shared].size >= 4
        sheet = varies or straddles
    small = extent(dims) < 2 * multiprocessors * 128 * 4 * vector
    return _cut(space, sheet, 128 * vector * (1 if small else 4), 4)


def candidates(space: Space) -> Iterator[Cut]:
    vector = space.views["x"].vector
    for sheet in (False, True)[: 1 + bool(_shared_dim(_walked(space)))]:
        for vectors, warps in ((1, 4), (2, 4), (4, 4), (8, 4), (2, 8), (4, 8)):
            for width in (8 * vector, 32 * vector) if sheet else (None,):
                cut = _cut(space, sheet, 32 * warps * vector * vectors, warps, width)
                if 2 * cut.rows * cut.cols >= 32 * warps * vector and (sheet or cut.cols >= 4 * vector):
                    yield cut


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
        return (Config.of("apply", **vars(cut)) for cut in candidates(self.space))

    def build(self, config: Config, schedule: Schedule) -> None:
        launch(self.space, self.formula, Cut(**dict(config.knobs)), schedule, follows=False)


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
