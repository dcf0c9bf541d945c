"""Few, long reductions, split over the whole GPU: partial results, then their merge in a fixed order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from ..._core.geometry import VECTOR_BYTES, cdiv, ceil_pow2, clamp, powers_of_two
from ..._core.schedule import Schedule
from ..common.dependent import admit_next, await_previous
from ..common.fence import issue_loads
from ..common.space import Dim, Space, extent, fold, leading, wasted
from .formula import Formula, Terms
from .statistics import Parts, merge_parts, publish, read_parts, read_step, stream, summarize
from .tiles import Layout, Operands, Tiling, locate, offset_of, place

PARTIALS = ("partial_centre", "partial_spread")
STATISTICS = ("centre", "spread", "running_mean", "running_var")

_CHUNKS = 4
_MOST_PARTS = 8192  # one program merges them in registers
_MOST_STEPS = 256  # a lane adds up its steps one after another, so more would cost digits
_SHORT_RUN = 16 * VECTOR_BYTES


@triton.jit
def partial_moments(
    t: Operands, at: Operands, g: Tiling, f: Terms, PER_SPLIT: tl.constexpr, STAGES: tl.constexpr
) -> None:
    """Each split leaves PER_SPLIT partial results for each reduction. STAGES is 0 for splits of one step."""
    batch, row, split = place(g)
    await_previous(g.OVERLAP)
    admit_next(g.OVERLAP)
    begin = split * g.steps * (g.COLS * g.CHUNKS)
    end = tl.minimum(begin + g.steps * (g.COLS * g.CHUNKS), g.cols.times * g.cols.unit)
    if STAGES > 0:
        centre, total = stream(t, at, g, f, batch, row, begin, end, STAGES)
    else:
        tiles, valid = read_step(t, at, g, f, batch, row, begin, True)
        centre, total = summarize(tiles, valid, f, 1.0 / (end - begin).to(f.DTYPE))
    pointers, mask = locate(t.partial_spread, at.partial_spread, g, batch, row, 0, False)
    tl.store(pointers + split * PER_SPLIT, total, mask)
    if t.partial_centre is not None:
        pointers, mask = locate(t.partial_centre, at.partial_centre, g, batch, row, 0, False)
        tl.store(pointers + split * PER_SPLIT, centre, mask)


@triton.jit
def merge_moments(t: Operands, at: Operands, g: Tiling, f: Terms, parts: Parts) -> None:
    batch, row, _ = place(g)
    admit_next(g.OVERLAP)
    await_previous(g.OVERLAP)
    first = offset_of(at.partial_spread, g, (batch, row)) + tl.full((g.ROWS, 1), 0, g.INDEX)
    centres, totals = read_parts(t, f, parts, first, row < g.rows.times * g.rows.unit)
    issue_loads()
    centre, spread = merge_parts(centres, totals, f, parts)
    publish(t, at, g, f, batch, row, centre, spread, parts.elements)


@dataclass(frozen=True)
class Split:
    """How `partial_moments` cuts up a space."""

    rows: int
    cols: int
    warps: int
    waves: int  # programs to aim for, per multiprocessor
    stages: int  # of the pipeline that copies later steps to shared memory while one is summed; 1 for none


@dataclass(frozen=True)
class Partials:
    space: Space  # the one that was given, with the partial results as operands
    parts: Parts
    count: int  # for each reduction


def _channel_run(space: Space) -> int:
    """How many leading dims make up the "channels" of channels-last data; 0 if reductions lie along memory.

    A few channels per group would make for narrow loads. So they get partial results of their own, as if they were
    not reduced, and are merged with the splits.
    """
    x, dims = space.views["x"], space.only(["x"]).dims
    short = len(dims) > 2 and dims[0].size * x.dtype.itemsize < _SHORT_RUN and dims[1].continues(dims[0], "x")
    if len(dims) < 2 or (dims[0].reduced and not short):
        return 0
    return extent(dims[: 1 + dims[0].reduced])


def _axes(space: Space, split: Split) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """Batch, rows and columns. Reduced dims among the rows are merged later."""
    run, dims = _channel_run(space), list(space.dims)
    if not run:
        rows, batch = leading(space.kept, split.rows)
        return batch, rows, space.reduced
    count = next(i for i in range(len(dims) + 1) if extent(dims[:i]) == run)
    rows, rest = dims[:count], dims[count:]
    if wasted(run, split.rows) > 1 / 4 and rest[0].reduced and rest[0].continues(rows[-1], "x"):
        inner, outer = fold(run, rest[0], lambda n: wasted(n, split.rows) <= 1 / 4, 32)
        rows, rest = rows + inner, outer + rest[1:]
    return [dim for dim in rest if not dim.reduced], rows, [dim for dim in rest if dim.reduced]


def launch_partials(
    space: Space, formula: Formula, split: Split, schedule: Schedule, numbering: Sequence[int] | None = None
) -> Partials:
    """`numbering` gives the strides that number the reductions; by default they follow the input's order."""
    numbering = numbering or space.group_strides()
    groups, dtype, roles = extent(space.kept), formula.compute_dtype(space), PARTIALS[not formula.has_centre :]
    # As an operand, the numbering lets dims be joined only where the partial results allow it too.
    numbered = space.adding("group", space.views["x"], numbering).only(["x", "pre_add", "group"])
    batch, rows, cols = _axes(numbered, split)
    width, length, step = extent(dim for dim in rows if dim.reduced), extent(cols), split.cols * _CHUNKS
    wanted = cdiv(split.waves * schedule.target.multiprocessors, extent(batch) * cdiv(extent(rows), split.rows))
    budget = max(1 << 19, space.views["x"].nbytes // 80) // (groups * width * len(roles) * dtype.itemsize)
    splits = clamp(max(min(wanted, budget), cdiv(length, step * _MOST_STEPS)), 1, max(1, _MOST_PARTS // width))
    steps = max(1, length // (splits * step) if splits == wanted <= budget // 2 else cdiv(length, splits * step))
    steps = max(steps, cdiv(length, max(1, _MOST_PARTS // width) * step))
    splits = cdiv(length, steps * step)
    count = splits * width
    buffers = {role: schedule.allocate((groups, count), dtype) for role in roles}

    def placed(dims: list[Dim], among_rows: bool = False) -> Iterator[Dim]:
        inner = 1
        for dim in dims:
            stride = inner if among_rows and dim.reduced else dim.strides["group"] * count
            inner *= dim.size if dim.reduced else 1
            yield replace(dim, strides={**dim.strides, **dict.fromkeys(roles, stride)})

    views = {role: view for role, view in numbered.views.items() if role != "group"} | buffers
    axes = (list(placed(batch)), list(placed(rows, among_rows=True)), list(placed(cols)))
    tiles = Layout(views, *axes, split.rows, split.cols, _CHUNKS, steps)
    constants = map(tl.constexpr, (width, split.stages if steps > 1 else 0))
    tiles.launch(schedule, partial_moments, formula.argument(space), *constants, warps=split.warps)

    for role, buffer in buffers.items():
        space = space.adding(role, buffer, [stride * count for stride in numbering])
    span = steps * step
    numbers = (count, count - width, span, length - (splits - 1) * span, length * width)
    # Triton compiles anew for integers that are 1 or a multiple of 16, but never for floats.
    exact = dtype == torch.float64
    parts = Parts._make((*(n if exact else float(n) for n in numbers), tl.constexpr(max(ceil_pow2(count), 32))))
    return Partials(space, parts, count)


def launch_merge(partials: Partials, formula: Formula, schedule: Schedule) -> None:
    """Writes the statistics that are operands of `partials.space`."""
    space, block = partials.space.only(PARTIALS + STATISTICS), partials.parts.BLOCK.value
    # Short merges come in thousands, and a program for each would take longer to start than to run.
    block_rows, warps = (512 // block, 4) if block <= 64 else (1, clamp(block // 256, 1, 16))
    rows, batch = leading(space.kept, block_rows)
    tiles = Layout(space.views, batch, rows, [], block_rows, 1)
    tiles.launch(schedule, merge_moments, formula.argument(partials.space), partials.parts, warps=warps)


def _split(space: Space, warps: int, waves: int, vectors: int = 8, stages: int = 3) -> Split:
    lanes, run = space.views["x"].lanes, _channel_run(space)
    rows = 1
    if run:
        widths = powers_of_two(4 * lanes, max(4, vectors) * lanes)
        rows = next((rows for rows in reversed(widths) if wasted(run, rows) <= 1 / 4), widths[0])
    return Split(rows, max(1, 32 * warps * lanes // rows), warps, waves, stages)


def heuristic(space: Space) -> Split:
    return _split(space, 4, 4)


def candidates(space: Space) -> Iterator[Split]:
    for warps, waves in ((4, 2), (4, 4), (4, 8), (4, 32), (8, 1), (8, 2), (8, 4)):
        yield _split(space, warps, waves)
    for warps, waves, vectors in ((4, 4, 4), (4, 2, 4), (8, 2, 16), (8, 4, 32)):
        yield _split(space, warps, waves, vectors)
    for waves, stages in ((4, 1), (8, 1), (2, 5)):
        yield _split(space, 4, waves, stages=stages)
