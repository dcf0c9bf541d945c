"""One launch, two reads: each program walks its own reductions twice, the second time out of L2."""

from __future__ import annotations

from collections.abc import Iterator

import triton
import triton.language as tl

from ..._core.geometry import ceil_pow2, clamp
from ..._core.schedule import Config, Schedule
from ..common.dependent import await_previous
from ..common.fence import issue_loads
from ..common.space import Space, extent
from .formula import Formula, Terms, fetch, prologue, read, scale_of, write
from .resident import is_across, layout
from .statistics import publish, stream
from .tiles import Operands, Tiling, place

_MOST_STEPS = 1024  # a lane adds up its steps one after another, so more would cost digits


@triton.jit
def streamed(t: Operands, at: Operands, g: Tiling, f: Terms, STAGES: tl.constexpr) -> None:
    batch, row, _ = place(g)
    await_previous(g.OVERLAP)
    length = tl.cast(g.cols.times * g.cols.unit, g.INDEX)
    centre, spread = stream(t, at, g, f, batch, row, tl.full((), 0, g.INDEX), length, STAGES)
    if f.FOLD == "mean":
        spread /= length.to(f.DTYPE)
    publish(t, at, g, f, batch, row, centre, spread, length)
    if t.y is not None:
        scale = scale_of(spread, f)
        steps = (length - 1) // (g.COLS * g.CHUNKS) + 1
        for step in tl.range(steps, num_stages=STAGES):
            start = (steps - 1 - step) * (g.COLS * g.CHUNKS)  # backwards: what was read last is likeliest in L2
            tiles, fetched = (), ()
            for k in tl.static_range(g.CHUNKS):  # every load first, since none may pass a store
                tiles += (read(t, at, g, batch, row, start + k * g.COLS, True, LAST_USE=True),)
                fetched += (fetch(t, at, g, batch, row, start + k * g.COLS, True),)
            if STAGES == 1:
                issue_loads()
            for k in tl.static_range(g.CHUNKS):
                s = prologue(tiles[k], g, f)
                write(t, at, g, f, batch, row, start + k * g.COLS, True, s, centre, scale, fetched[k])


def build(space: Space, formula: Formula, config: Config, schedule: Schedule) -> None:
    tiles = layout(space, config, config["chunks"])
    tiles.launch(schedule, streamed, formula.argument(space), tl.constexpr(config["stages"]), warps=config["warps"])


def _config(space: Space, warps: int, chunks: int, stages: int = 1, vectors: int = 8) -> Config | None:
    lanes, length = space.views["x"].lanes, extent(space.reduced)
    rows = min(vectors * lanes, ceil_pow2(extent(space.kept))) if is_across(space) else 1
    cols = clamp(32 * warps * lanes // rows, 1, ceil_pow2(length))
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
