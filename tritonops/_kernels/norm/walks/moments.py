"""Few, long reductions, split over the whole GPU: partial results, then their merge in a fixed order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from ...._core.geometry import VECTOR_BYTES, cdiv, ceil_pow2, clamp
from ...._core.schedule import FREE_SCRATCH, Schedule, affordable_scratch
from ...._core.symbolic import assume, example, is_symbolic, known, larger
from ...._core.target import Target
from ...common.axes import decode, number
from ...common.epilogue import real, value_of
from ...common.ordering import admit_next, await_previous, issue_loads
from ...common.space import Dim, Space, extent, fold, leading, wasted
from ..shared.formula import Formula, FormulaArgs
from ..shared.layout import Layout
from ..shared.statistics import (
    Parts,
    load_parts,
    load_sums,
    merge_parts,
    reduce_columns,
    reduce_tiles,
    store_statistics,
)
from ..shared.tiles import INPUTS, PARTIALS, STATISTICS, Operands, Tiling, first_tile, offset_of, side_by_side, store

CHUNKS = 4  # of one step: 64 bytes in flight for each thread
_MOST_PARTS = 8192  # one program merges them in registers
_MOST_IN_A_SLAB = 256  # splits of one reduction, which every program of the second pass merges
_MOST_STEPS = 256  # a lane adds up its steps one after another, so more would cost digits
_INVARIANT_STEPS = 4  # of a split, where the batch has no say: partial results then stay under 2% of the input
_SHORT_RUN = 16 * VECTOR_BYTES  # of a group's channels, under which neighbouring groups share a tile
MOST_WASTE = 1 / 4  # of the rows of a tile of channels


@triton.jit
def tritonops_partial_moments(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, PER_SPLIT: tl.constexpr, STAGES: tl.constexpr
) -> None:
    await_previous(tiling.DEPENDENT)
    admit_next(tiling.DEPENDENT)
    take_partials(tensors, tiling, formula, tl.program_id(0), PER_SPLIT, STAGES)


@triton.jit
def take_partials(
    tensors: Operands,
    tiling: Tiling,
    formula: FormulaArgs,
    program: tl.tensor,
    PER_SPLIT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each split leaves PER_SPLIT partial results for each reduction. STAGES is 0 for splits of one step."""
    first, span = first_tile(tiling, program), decode(tiling.span, tiling.INDEX)
    length = tl.minimum(span, decode(tiling.cols, tiling.INDEX) - first.start)

    if STAGES > 0:
        mean, total = reduce_columns(tensors, tiling, formula, first, length, STAGES)
    else:
        tiles = side_by_side(tiling, first, 0, tiling.CHUNKS)
        values = load_sums(tensors, tiling, formula, tiles, True)
        mean, total = reduce_tiles(values, tiles, formula, 1.0 / length.to(formula.DTYPE))

    part = first.start // span * PER_SPLIT
    store(tensors.partial_var + part, tiling.strides.partial_var, tiling, first, total)
    if tensors.partial_mean is not None:
        store(tensors.partial_mean + part, tiling.strides.partial_mean, tiling, first, mean)


@triton.jit
def tritonops_merge_moments(tensors: Operands, tiling: Tiling, formula: FormulaArgs, parts: Parts) -> None:
    tile = first_tile(tiling, tl.program_id(0))
    admit_next(tiling.DEPENDENT)
    await_previous(tiling.DEPENDENT)
    group = offset_of(tiling.strides.partial_var, tiling, (tile.batch, tile.row)) + tl.zeros_like(tile.row)
    means, totals = load_parts(tensors, formula, parts, group, tile.row < decode(tiling.rows, tiling.INDEX))
    issue_loads()
    mean, var = merge_parts(means, totals, formula, parts)
    store_statistics(tensors, tiling, formula, tile, mean, var, value_of(parts.elements, formula.DTYPE))


@dataclass(frozen=True)
class Split:
    """The tile and the grid of `partial_moments`."""

    rows: int
    cols: int
    warps: int
    waves: int  # programs to aim for, per multiprocessor
    stages: int  # of the pipeline that copies later steps to shared memory while one is summed; 1 for none


def channel_run(dims: Sequence[Dim], itemsize: int) -> int:
    """How many leading elements make up the "channels" of channels-last data; 0 if reductions lie along memory.

    A few channels per group would make for narrow loads. So they get partial results of their own, as if they were
    not reduced, and are merged with the splits.
    """
    short = any(dim.reduced for dim in dims[2:]) and known(dims[0].size * itemsize < _SHORT_RUN)
    if len(dims) < 2 or (dims[0].reduced and not (short and dims[1].continues(dims[0], "x"))):
        return 0
    return example(extent(dims[: 1 + dims[0].reduced]))


def channels(space: Space, target: Target) -> int:
    dims = space.sample if target.batch_invariant else space.only(["x"]).dims
    return channel_run(dims, space.views["x"].dtype.itemsize)


def _axes(space: Space, split: Split, target: Target) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """Batch, rows and columns. Reduced dims among the rows are merged later."""
    run, dims = channels(space, target), list(space.dims)
    if not run or target.batch_invariant:  # the batch may lie anywhere in memory, and must not move a reduced dim
        short = space.sample[0].size if run and space.sample[0].reduced else 1
        count = next(i for i in range(len(dims) + 1) if example(extent(space.reduced[:i])) >= short)
        rows, batch = leading(space.kept, max(1, split.rows // short))
        rows = space.reduced[:count] + rows
        return batch, rows, space.reduced[count:]
    count = next(i for i in range(len(dims) + 1) if example(extent(dims[:i])) == run)
    rows, rest = dims[:count], dims[count:]
    if wasted(run, split.rows) > MOST_WASTE and rest[0].reduced and rest[0].continues(rows[-1], "x"):
        inner, outer = fold(run, rest[0], lambda n: wasted(n, split.rows) <= MOST_WASTE, 32)
        rows, rest = rows + inner, outer + rest[1:]
    return [dim for dim in rest if not dim.reduced], rows, [dim for dim in rest if dim.reduced]


@dataclass(frozen=True)
class Partials:
    """A first pass, and where it leaves its results."""

    space: Space  # the one that was given, with the partial results as operands whose strides number the reductions
    formula: Formula
    layout: Layout
    parts: Parts
    constants: tuple[Any, ...]
    warps: int

    @classmethod
    def of(cls, space: Space, formula: Formula, split: Split, schedule: Schedule, slabs: int = 1) -> Partials:
        """Each of so many `slabs` is to fill the GPU. The strides of an operand "group" number the reductions."""
        if "group" not in space.views:
            space = space.adding("group", space.views["x"], space.group_strides())
        groups, dtype, roles = extent(space.kept), formula.compute_dtype(space), PARTIALS[not formula.has_mean :]
        # As an operand, the numbering lets dims be joined only where the partial results allow it too.
        numbered, target = space.only([*INPUTS, "early_sum", "group"]), schedule.target
        batch, rows, cols = _axes(numbered, split, target)
        width, length, step = int(extent(dim for dim in rows if dim.reduced)), extent(cols), split.cols * CHUNKS
        programs = example(extent(batch) * cdiv(extent(rows), split.rows))
        wanted = cdiv(split.waves * target.multiprocessors * slabs, programs)
        room = affordable_scratch(example(space.views["x"].nbytes))
        room //= example(groups) * width * len(roles) * dtype.itemsize
        wanted = min(wanted, _MOST_IN_A_SLAB) if slabs > 1 else wanted
        if is_symbolic(length):  # the number of splits is bounded, and they grow with the length
            most_splits = max(1, min(wanted, room, _MOST_PARTS // width))
            span = step * cdiv(length, most_splits * step)
        else:
            steps = _INVARIANT_STEPS if target.batch_invariant else _steps(length, step, wanted, room)
            span = step * max(steps, cdiv(length, max(1, _MOST_PARTS // width) * step))
            most_splits = cdiv(length, span)
        splits = larger(1, cdiv(length, span)) if is_symbolic(length) else cdiv(length, span)
        count, most = splits * width, most_splits * width
        # Many short lists are read as one tile, in vectors. A long or lone one has a kernel for each power of two.
        is_tile = channels(space, target) and ceil_pow2(most) <= max(most, room * width)
        if is_tile and is_symbolic(length):  # lists that are mostly empty must not outgrow the input
            nbytes = groups * ceil_pow2(most) * len(roles) * dtype.itemsize
            is_tile = assume(nbytes <= 2 * FREE_SCRATCH + space.views["x"].nbytes // 16)
        block = ceil_pow2(most) if is_tile or formula.channels else max(ceil_pow2(most), 32)
        pitch = number(block, fixed=True) if is_tile else number(count)
        buffers = {role: schedule.allocate((groups, pitch.value), dtype) for role in roles}

        def placed(dims: list[Dim], among_rows: bool = False) -> Iterator[Dim]:
            inner = 1
            for dim in dims:
                stride = inner if among_rows and dim.reduced else dim.strides["group"] * pitch.value
                inner *= dim.size if dim.reduced else 1
                yield replace(dim, strides={**dim.strides, **dict.fromkeys(roles, stride)})

        views = {role: view for role, view in numbered.views.items() if role != "group"} | buffers
        axes = (list(placed(batch)), list(placed(rows, among_rows=True)), list(placed(cols)))
        layout = Layout(views, *axes, split.rows, split.cols, CHUNKS, number(span, unit=step))
        for role, buffer in buffers.items():
            space = space.adding(role, buffer, [dim.strides["group"] for dim in space.dims])
        numbers = (count, count - width, span, length - (splits - 1) * span, length * width)
        parts = Parts._make((number(groups), pitch, *(real(n, dtype) for n in numbers), tl.constexpr(block)))
        constants = (tl.constexpr(width), tl.constexpr(0 if known(span <= step) else split.stages))
        return cls(space.only(space.views.keys() - {"group"}), formula, layout, parts, constants, split.warps)

    def launch(self, schedule: Schedule) -> None:
        terms = self.formula.argument(self.space, schedule.target)
        self.layout.launch(schedule, tritonops_partial_moments, terms, *self.constants, warps=self.warps)


def _steps(length: int, step: int, wanted: int, room: int) -> int:
    """Of each split, for about `wanted` splits, and no more than there is `room` for."""
    splits = max(1, min(wanted, room), cdiv(length, step * _MOST_STEPS))
    is_roomy = splits == wanted <= room // 2 and wanted != _MOST_IN_A_SLAB
    return max(1, length // (splits * step) if is_roomy else cdiv(length, splits * step))


def launch_merge(partials: Partials, space: Space, schedule: Schedule) -> None:
    """Writes the statistics that are operands of `space`."""
    terms = partials.formula.argument(space, schedule.target)
    space, block = space.only(PARTIALS + STATISTICS), partials.parts.BLOCK.value
    # Short merges come in thousands, and a program for each would take longer to start than to run.
    block_rows, warps = (512 // block, 4) if block <= 64 else (1, clamp(block // 256, 1, 16))
    rows, batch = leading(space.kept, block_rows)
    tiles = Layout(space.views, batch, rows, [], block_rows if rows else 1, 1)
    tiles.launch(schedule, tritonops_merge_moments, terms, partials.parts, warps=warps)
