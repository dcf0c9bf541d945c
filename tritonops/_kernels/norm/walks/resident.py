"""One launch, one read: each program holds whole reductions in registers.

A row is cut into CHUNKS tiles, so that 768 is 3 x 256 and 5120 is 5 x 1024 with no idle lanes. tiles.py has the
addressing, and formula.py the arithmetic around the statistics.
"""

from __future__ import annotations

from dataclasses import replace

import triton
import triton.language as tl

from ...._core.schedule import Config, Schedule
from ...common.axes import decode
from ...common.ordering import await_previous, issue_loads
from ...common.space import Space, extent
from ..last_steps.finish import LastStepArgs, finish, load_last_operands, place_tiles, prefetch
from ..shared.formula import PLAIN, Formula, FormulaArgs, load_inputs, prologue, rstd_of
from ..shared.statistics import reduce_tiles, store_statistics
from ..shared.tiles import Operands, Tiling, first_tile
from .heuristics.prefetch import prefetched_chunks
from .rows import Row, row_layout

_LEAST_SHIFTED_CHUNKS = 5  # shifting masks a row's two outer tiles element by element, which must stay a small part


@triton.jit
def tritonops_norm_resident(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, last_step: LastStepArgs, PREFETCHED: tl.constexpr
) -> None:
    tiles = place_tiles(tiling, first_tile(tiling, tl.program_id(0)), 0, tiling.RAGGED, last_step)
    length = decode(tiling.cols, tiling.INDEX).to(formula.DTYPE)
    await_previous(tiling.DEPENDENT)

    # Load the rows, and as many of their parameters as the registers hold, so that a thread waits for memory once.
    inputs = load_inputs(tensors, tiling, tiles)
    parameters = prefetch(tensors, tiling, tiles, PREFETCHED)
    last_operands = load_last_operands(tensors, tiling, tiles, last_step)
    if PREFETCHED > 0:  # otherwise registers are short, and ptxas must be free to delay loads
        issue_loads()

    # Reduce.
    sums = [prologue(tensors, tiling, formula, each) for each in inputs]
    mean, total = reduce_tiles(sums, tiles, formula, 1.0 / length)
    var = total * (1.0 / length) if formula.FOLD == "mean" else total
    store_statistics(tensors, tiling, formula, tiles[0], mean, var, length)

    # Normalize and store, unless the call wants only the statistics.
    if tensors.y is not None:
        rstd = rstd_of(var, formula)
        finish(tensors, tiling, formula, last_step, tiles, sums, mean, rstd, parameters, last_operands)


def build(space: Space, formula: Formula, config: Config, schedule: Schedule) -> None:
    target, cols, warps = schedule.target, config["cols"], config["warps"]
    layout = row_layout(space, config, Row.of(space, formula, cols).chunks(cols))
    # A shift would move pairs and blocks out of their tiles, and make the order of a sum depend on its row's address.
    may_shift = layout.chunks >= _LEAST_SHIFTED_CHUNKS and formula.last_step is PLAIN and not target.batch_invariant
    layout = replace(layout, may_shift=may_shift)
    prefetched = prefetched_chunks(space, formula, layout, warps) if config["prefetch"] else 0
    steps = formula.argument(space, target), LastStepArgs.of(formula.last_step, target, extent(space.reduced), cols)
    layout.launch(schedule, tritonops_norm_resident, *steps, tl.constexpr(prefetched), warps=warps)
