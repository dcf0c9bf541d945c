"""One launch, two reads: each program walks its own reductions twice, the second time out of L2."""

from __future__ import annotations

import triton
import triton.language as tl

from ...._core.schedule import Config, Schedule
from ...._core.symbolic import assume
from ...common.axes import decode
from ...common.ordering import await_previous, issue_loads
from ...common.space import Space, extent
from ..last_steps.finish import LastOperands, LastStepArgs, finish, load_last_operands, place_tiles, prefetch
from ..last_steps.quantization import scale_rows
from ..shared.formula import Formula, FormulaArgs, epilogue, load_inputs, prologue, rstd_of
from ..shared.statistics import peaks, reduce_columns, store_statistics
from ..shared.tiles import INPUTS, Operands, Tile, Tiling, first_tile, side_by_side
from .heuristics.streamed import MOST_STEPS
from .rows import row_layout


@triton.jit
def tritonops_norm_streamed(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, last_step: LastStepArgs, STAGES: tl.constexpr
) -> None:
    """STAGES are those of Triton's pipeline, which copies later steps to shared memory; 1 for none."""
    STEP: tl.constexpr = tiling.COLS * tiling.CHUNKS
    first, length = first_tile(tiling, tl.program_id(0)), decode(tiling.cols, tiling.INDEX)
    await_previous(tiling.DEPENDENT)

    mean, total = reduce_columns(tensors, tiling, formula, first, length, STAGES)
    var = total / length.to(formula.DTYPE) if formula.FOLD == "mean" else total
    store_statistics(tensors, tiling, formula, first, mean, var, length.to(formula.DTYPE))

    if tensors.y is not None:
        rstd = rstd_of(var, formula)
        steps = (length - 1) // STEP + 1
        if last_step.rotation is not None:
            steps = tl.cast(last_step.rotation.STEPS, tiling.INDEX)
        if last_step.SCALES_ROWS:
            lanes = _peaks_of_result(tensors, tiling, formula, first, mean, rstd, steps, STAGES)
            row_scales = scale_rows(tensors, tiling, first, lanes, last_step.quantization)
        for step in tl.range(steps, num_stages=STAGES):
            start = (steps - 1 - step) * STEP  # backwards, since what was read last is likeliest to be in L2
            tiles = place_tiles(tiling, first, start, tiling.CHUNKS, last_step)
            if last_step.SCALES_ROWS:
                last_operands = LastOperands((), (), row_scales)
            else:
                last_operands = load_last_operands(tensors, tiling, tiles, last_step)
            sums, parameters = _load_step(tensors, tiling, formula, tiles, STAGES, LAST_USE=True)
            finish(tensors, tiling, formula, last_step, tiles, sums, mean, rstd, parameters, last_operands)


@triton.jit
def _load_step(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, tiles: tl.tuple, STAGES: tl.constexpr,
    LAST_USE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The prologue and the parameters of a step's tiles. All loads come first, since none may move above a store."""
    inputs = load_inputs(tensors, tiling, tiles, LAST_USE)
    parameters = prefetch(tensors, tiling, tiles, len(tiles))
    if STAGES == 1:
        issue_loads()
    return [prologue(tensors, tiling, formula, each) for each in inputs], parameters


@triton.jit
def _peaks_of_result(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, first: Tile, mean: tl.tensor, rstd: tl.tensor,
    steps: tl.tensor, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The largest magnitude that each lane will have. This reads the rows once more."""
    lanes = tl.zeros((tiling.ROWS, tiling.COLS), tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        tiles = side_by_side(tiling, first, step * (tiling.COLS * tiling.CHUNKS), tiling.CHUNKS)
        sums, parameters = _load_step(tensors, tiling, formula, tiles, STAGES, LAST_USE=False)
        ys = ()
        for k in tl.static_range(len(tiles)):
            ys += (epilogue(tensors, formula, sums[k], mean, rstd, parameters[k]),)
        lanes = peaks(ys, tiles, lanes)
    return lanes


def build(space: Space, formula: Formula, config: Config, schedule: Schedule) -> None:
    target, cols, chunks = schedule.target, config["cols"], config["chunks"]
    assume(extent(space.reduced) <= MOST_STEPS * cols * chunks)  # a graph then has a split for longer ones
    last_step = LastStepArgs.of(formula.last_step, target, extent(space.reduced), cols, cols * chunks)
    if "y" in space.views:
        rereads = 2 if last_step.SCALES_ROWS else 1
        schedule.reread_bytes = rereads * sum(space.views[role].nbytes for role in INPUTS if role in space.views)
    arguments = formula.argument(space, target), last_step, tl.constexpr(config["stages"])
    row_layout(space, config, chunks).launch(schedule, tritonops_norm_streamed, *arguments, warps=config["warps"])
