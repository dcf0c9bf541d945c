"""Normalizes and applies the epilogue, with statistics that are given or that an earlier launch left."""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from ...._core.geometry import clamp
from ...._core.schedule import Schedule
from ...._core.symbolic import example, known
from ...common.axes import number
from ...common.ordering import await_previous, issue_loads
from ...common.space import Dim, Space, collapse, extent, fold, leading
from ..shared.formula import FormulaArgs, epilogue, load_inputs, load_parameters, prologue, rstd_of
from ..shared.layout import Layout
from ..shared.tiles import Operands, Tiling, await_loads, first_tile, load, stacked, store
from .merged import Merge, load_partials, statistics_of

_SHORT_SHEET = 8  # tiles across, under which a ragged last one wastes enough to take in several pixels at once


@triton.jit
def tritonops_norm_apply(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, merge: Merge, FOLLOWS: tl.constexpr
) -> None:
    """FOLLOWS says that a first pass has just read the same input. This one then starts on what that left in L2."""
    program = tl.num_programs(0) - 1 - tl.program_id(0) if FOLLOWS else tl.program_id(0)
    await_previous(tiling.DEPENDENT)
    apply_tiles(tensors, tiling, formula, merge, program, FOLLOWS)


@triton.jit
def apply_tiles(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, merge: Merge, program: tl.tensor, FOLLOWS: tl.constexpr
) -> None:
    first = first_tile(tiling, program)
    tiles = stacked(tiling, first)

    inputs = load_inputs(tensors, tiling, tiles, LAST_USE=FOLLOWS)
    # What is the same for every tile is loaded once.
    parameters = [load_parameters(tensors, tiling, tile) for tile in tiles]
    mean, rstd = 0.0, 1.0
    if merge is not None:
        partials = load_partials(tensors, tiling, formula, merge, first)
        issue_loads()
        mean, rstd = statistics_of(tensors, tiling, formula, merge, first, partials)
    means = [load(tensors.mean, tiling.strides.mean, tiling, tile) for tile in tiles]
    variances = [load(tensors.var, tiling.strides.var, tiling, tile) for tile in tiles]
    if merge is None:
        issue_loads()

    for k in tl.static_range(tiling.STACK):
        if tensors.mean is not None:
            mean = means[k].to(formula.DTYPE)
        if tensors.var is not None:
            rstd = rstd_of(variances[k].to(formula.DTYPE), formula)
        s = prologue(tensors, tiling, formula, inputs[k])
        y = epilogue(tensors, formula, s, mean, rstd, parameters[k])
        await_loads(tiling)
        store(tensors.y, tiling.strides.y, tiling, tiles[k], y)
        store(tensors.sum, tiling.strides.sum, tiling, tiles[k], s)


@dataclass(frozen=True)
class ApplyTile:
    """The tile of one program of `apply`.

    With `sheet` off, columns are the innermost dim alone: parameters of NCHW planes are then one scalar a row.
    With it on, columns are all the dims inside the first one that no parameter varies along, and that one gives the
    rows: channels by pixels in channels-last, whole samples by batch for small planes. Each thread then loads its
    columns' parameters once for all its rows.
    """

    sheet: int
    rows: int
    cols: int
    warps: int


def walked_dims(space: Space) -> list[Dim]:
    """In the order of the result's memory."""
    return collapse(space.ordered_by("y").dims, space.views)


def shared_dim(dims: list[Dim]) -> int | None:
    """The first dim, past the innermost, along which no broadcast operand varies."""
    parameters = {role for dim in dims for role, stride in dim.strides.items() if stride == 0}
    shared = (i for i, dim in enumerate(dims) if i and not any(dim.strides[role] for role in parameters))
    return next(shared, None) if parameters else None


def transposed_dim(dims: list[Dim]) -> int | None:
    """The dim along which the input is contiguous, if it is not the result's."""
    return next((i for i, dim in enumerate(dims) if i and known(dim.strides["x"] == 1)), None)


def layout(space: Space, tile: ApplyTile) -> Layout:
    dims = walked_dims(space)
    if tile.sheet and (shared := shared_dim(dims)):
        cols, rows, batch = dims[:shared], [dims[shared]], dims[shared + 1 :]
        if example(extent(cols)) < _SHORT_SHEET * tile.cols and rows[0].continues(cols[-1], "y"):
            inner, rows = fold(extent(cols), rows[0], lambda n: example(n) % tile.cols == 0, tile.cols)
            cols += inner
    else:
        if transposed := transposed_dim(dims):
            dims.insert(1, dims.pop(transposed))
        cols, (rows, batch) = dims[:1], leading(dims[1:], tile.rows)
    height = tile.rows if rows else 1
    # A sheet is stacked from tiles of one vector a thread, all of which use the parameters loaded for the first.
    block_rows = clamp(32 * tile.warps * space.views["x"].vector // tile.cols, 1, height) if tile.sheet else height
    span, stack = number(tile.cols, fixed=True), height // block_rows
    return Layout(space.views, batch, rows, cols, block_rows, tile.cols, 1, span, stack, may_shift=not tile.sheet)


def launch(
    tiles: Layout, terms: FormulaArgs, warps: int, schedule: Schedule, merge: Merge | None = None, follows: bool = True
) -> None:
    tiles.launch(schedule, tritonops_norm_apply, terms, merge, tl.constexpr(follows), warps=warps)
