"""Centre, scale, shift and epilogue, with statistics that are given or that an earlier launch left."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import triton
import triton.language as tl

from ..._core.geometry import ceil_pow2, clamp, powers_of_two
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.symbolic import example, known
from ..._core.target import Target
from ..common.axes import number
from ..common.dependent import await_previous
from ..common.fence import issue_loads
from ..common.space import Dim, Space, collapse, extent, fold, leading, wasted
from .formula import Formula, Terms, epilogue, fetch, prologue, read, scale_of, write
from .layout import Layout
from .merged import Merge, read_partials, statistics_of
from .tiles import Operands, Tiling, load, place, stacked


@triton.jit
def tritonops_norm_apply(
    tensors: Operands, tiling: Tiling, formula: Terms, merge: Merge, FOLLOWS: tl.constexpr
) -> None:
    """FOLLOWS says that a first pass has just read the same input. This one then starts on what that left in L2."""
    program = tl.num_programs(0) - 1 - tl.program_id(0) if FOLLOWS else tl.program_id(0)
    await_previous(tiling.DEPENDENT)
    apply_tiles(tensors, tiling, formula, merge, program, FOLLOWS)


@triton.jit
def apply_tiles(
    tensors: Operands, tiling: Tiling, formula: Terms, merge: Merge, program: tl.tensor, FOLLOWS: tl.constexpr
) -> None:
    first = place(tiling, program)
    tiles = stacked(tiling, first)

    inputs = read(tensors, tiling, tiles, LAST_USE=FOLLOWS)
    parameters = [fetch(tensors, tiling, tile) for tile in tiles]  # what is the same for every tile is loaded once
    centre, scale = 0.0, 1.0
    if merge is not None:
        partials = read_partials(tensors, tiling, formula, merge, first)
        issue_loads()
        centre, scale = statistics_of(tensors, tiling, formula, merge, first, partials)
    centres = [load(tensors.centre, tiling.strides.centre, tiling, tile) for tile in tiles]
    spreads = [load(tensors.spread, tiling.strides.spread, tiling, tile) for tile in tiles]
    if merge is None:
        issue_loads()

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
    return next((i for i, dim in enumerate(dims) if i and known(dim.strides["x"] == 1)), None)


def layout(space: Space, cut: Cut) -> Layout:
    dims = _walked(space)
    if cut.sheet and (shared := _shared_dim(dims)):
        inner: list[Dim] = []
        outer = [dims[shared]]
        if example(extent(dims[:shared])) < 8 * cut.cols and dims[shared].continues(dims[shared - 1], "y"):
            inner, outer = fold(extent(dims[:shared]), dims[shared], lambda n: example(n) % cut.cols == 0, cut.cols)
        cols, rows, batch = dims[:shared] + inner, outer, dims[shared + 1 :]
    else:
        if transposed := _transposed_dim(dims):
            dims.insert(1, dims.pop(transposed))
        cols, (rows, batch) = dims[:1], leading(dims[1:], cut.rows)
    height = cut.rows if rows else 1
    # A sheet is stacked from tiles of one vector a thread, all of which use the parameters loaded for the first.
    block_rows = clamp(32 * cut.warps * space.views["x"].vector // cut.cols, 1, height) if cut.sheet else height
    span = number(cut.cols, fixed=True)
    stack = height // block_rows
    return Layout(space.views, batch, rows, cols, block_rows, cut.cols, 1, span, stack, may_shift=not cut.sheet)


def launch(
    tiles: Layout, terms: Terms, cut: Cut, schedule: Schedule, merge: Merge | None = None, follows: bool = True
) -> None:
    tiles.launch(schedule, tritonops_norm_apply, terms, merge, tl.constexpr(follows), warps=cut.warps)


def _run_width(run: int, most: int, least: int, fixed: bool = True) -> int:
    """The widest tile that a contiguous run fills well. One that is not `fixed` has fewer to choose from."""
    widths = powers_of_two(min(least, ceil_pow2(run)), min(most, ceil_pow2(run)))
    if not fixed:
        widths = [cols for cols in widths if most // cols in (1, 4, 16) or cols == widths[0]]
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
    cols = _run_width(dims[0].size, most, min(most, 32 * vector if len(dims) > 1 else elements), dims[0].fixed)
    return Cut(0, clamp(elements // cols, 1, ceil_pow2(extent(dims[1:]))), cols, warps)


def _is_sheet(space: Space) -> bool:
    dims, vector = _walked(space), space.views["x"].vector
    if not (shared := _shared_dim(dims)) or _transposed_dim(dims):
        return False
    inner = dims[: shared if dims[0].fixed else 1]  # a group's statistics vary only from one group to the next
    varies = any(stride and not dims[shared].strides[role] for dim in inner for role, stride in dim.strides.items())
    return varies or (dims[0].size % vector != 0 and extent(dims[:shared]) % vector == 0 and dims[shared].size >= 4)


def heuristic(space: Space, multiprocessors: int) -> Cut:
    dims, vector, sheet = _walked(space), space.views["x"].vector, _is_sheet(space)
    small = extent(dims) < 2 * multiprocessors * 128 * 4 * vector
    return _cut(space, sheet, 128 * vector * (1 if small else 4), 4)


def merging(space: Space) -> Iterator[Cut]:
    """Tiles that meet few reductions, and have many elements to share the cost of merging them."""
    vector = space.views["x"].vector
    if _is_sheet(space):
        for warps, vectors, width in ((4, 4, 8), (4, 8, 8), (8, 8, 32)):
            yield _cut(space, True, 32 * warps * vector * vectors, warps, width * vector)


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
        cut, terms = Cut(**dict(config.knobs)), self.formula.argument(self.space, schedule.target)
        launch(layout(self.space, cut), terms, cut, schedule, follows=False)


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
