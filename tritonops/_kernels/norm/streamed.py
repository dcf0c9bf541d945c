"""One launch, two reads: each program walks its own reductions twice, the second time out of L2."""

from __future__ import annotations

from collections.abc import Iterator

import triton
import triton.language as tl

from ..._core.geometry import ceil_pow2, clamp
from ..._core.schedule import Config, Schedule
from ..common.axes import whole
from ..common.dependent import await_previous
from ..common.fence import issue_loads
from ..common.space import Space, extent
from .formula import Formula, Terms, epilogue, fetch, prologue, read, scale_of, write
from .resident import is_across, layout
from .statistics import publish, stream
from .tiles import INPUTS, Operands, Tiling, place, side_by_side

_MOST_STEPS = 1024  # a lane adds up its steps one after another, so more would cost digits


@triton.jit
def tritonops_norm_streamed(tensors: Operands, tiling: Tiling, formula: Terms, STAGES: tl.constexpr) -> None:
    first, length = place(tiling, tl.program_id(0)), whole(tiling.cols, tiling.INDEX)
    await_previous(tiling.DEPENDENT)

    centre, total = stream(tensors, tiling, formula, first, length, STAGES)
    spread = total / length.to(formula.DTYPE) if formula.FOLD == "mean" else total
    publish(tensors, tiling, formula, first, centre, spread, length.to(formula.DTYPE))

    if tensors.y is not None:
        scale, steps = scale_of(spread, formula), (length - 1) // (tiling.COLS * tiling.CHUNKS) + 1
        for step in tl.range(steps, num_stages=STAGES):
            start = (steps - 1 - step) * (tiling.COLS * tiling.CHUNKS)  # what was read last is likeliest in L2
            tiles = side_by_side(tiling, first, start, tiling.CHUNKS)
            inputs = [read(tensors, tiling, tile, LAST_USE=True) for tile in tiles]  # no load may pass a store
            parameters = [fetch(tensors, tiling, tile) for tile in tiles]
            if STAGES == 1:
                issue_loads()
            for k in tl.static_range(tiling.CHUNKS):
                s = prologue(tensors, tiling, formula, inputs[k])
                write(tensors, tiling, tiles[k], epilogue(tensors, formula, s, centre, scale, parameters[k]), s)


def build(space: Space, formula: Formula, config: Config, schedule: Schedule) -> None:
    if "y" in space.views:
        schedule.reread_bytes = sum(space.views[role].nbytes for role in INPUTS if role in space.views)
    tiles, terms = layout(space, config, config["chunks"]), formula.argument(space, schedule.target)
    tiles.launch(schedule, tritonops_norm_streamed, terms, tl.constexpr(config["stages"]), warps=config["warps"])


def _config(space: Space, warps: int, chunks: int, stages: int = 1, vectors: int = 8) -> Config | None:
    vector, length = space.views["x"].vector, extent(space.reduced)
    rows = min(vectors * vector, ceil_pow2(extent(space.kept))) if is_across(space) else 1
    cols = clamp(32 * warps * vector // rows, 1, ceil_pow2(length))
    if not 0 < length <= _MOST_STEPS * cols * chunks:
        return None
    return Config.of("streamed", rows=rows, cols=cols, chunks=chunks, warps=warps, stages=stages)


def heuristic(space: Space) -> Config | None:
    """None where a reduction is too long for one program."""
    return _config(space, 8 if is_across(space) else 16, 4)


def candidates(space: Space) -> Iterator[Config]:
    if is_across(space):
        configs = [_config(space, warps, 4, 1, vectors) for warps in (4, 8, 16) for vectors in (2, 4, 8)]
    else:
        configs = [_config(space, *knobs) for knobs in ((8, 4), (16, 4), (32, 2), (32, 4), (16, 2, 3), (32, 2, 3))]
    return filter(None, configs)
