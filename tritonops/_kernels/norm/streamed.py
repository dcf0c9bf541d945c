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
from .quantization import Format, peaks, quantize, scale_rows
from .resident import is_across, layout
from .rotation import Turn, by_pieces, fetch_angles, rotate
from .statistics import publish, stream
from .tiles import INPUTS, Operands, Tiling, load, place, side_by_side

_MOST_STEPS = 1024  # a lane adds up its steps one after another, so more would cost digits


@triton.jit
def tritonops_norm_streamed(
    tensors: Operands, tiling: Tiling, formula: Terms, turn: Turn, form: Format, STAGES: tl.constexpr
) -> None:
    STEP: tl.constexpr = tiling.COLS * tiling.CHUNKS
    first, length = place(tiling, tl.program_id(0)), whole(tiling.cols, tiling.INDEX)
    await_previous(tiling.DEPENDENT)

    centre, total = stream(tensors, tiling, formula, first, length, STAGES)
    spread = total / length.to(formula.DTYPE) if formula.FOLD == "mean" else total
    publish(tensors, tiling, formula, first, centre, spread, length.to(formula.DTYPE))

    if tensors.y is not None:
        scale = scale_of(spread, formula)
        steps = (length - 1) // STEP + 1 if turn is None else tl.cast(turn.STEPS, tiling.INDEX)
        scales = load(tensors.static_scale, tiling.strides.static_scale, tiling, first)
        if tensors.scales is not None and form.BLOCK == 0:  # the scale of a whole row takes a walk of its own
            magnitudes = tl.zeros((tiling.ROWS, tiling.COLS), tl.float32)
            for step in tl.range(steps, num_stages=STAGES):
                tiles = side_by_side(tiling, first, step * STEP, tiling.CHUNKS)
                _, ys = _normalized(tensors, tiling, formula, tiles, centre, scale, STAGES, LAST_USE=False)
                magnitudes = peaks(ys, tiles, magnitudes)
            scales = scale_rows(tensors, tiling, form, first, magnitudes)

        for step in tl.range(steps, num_stages=STAGES):
            start = (steps - 1 - step) * STEP  # what was read last is likeliest in L2
            if turn is None:
                tiles = side_by_side(tiling, first, start, tiling.CHUNKS)
            else:
                tiles = by_pieces(tiling, first, start, turn)
                angles = fetch_angles(tensors, tiling, turn, tiles)
            sums, ys = _normalized(tensors, tiling, formula, tiles, centre, scale, STAGES, LAST_USE=True)
            for k in tl.static_range(len(tiles)):
                y = ys[k] if turn is None else rotate(ys, k, angles, turn)
                if form is not None:
                    write(tensors, tiling, tiles[k], quantize(tensors, tiling, form, tiles[k], y, scales), sums[k])
                else:
                    write(tensors, tiling, tiles[k], y, sums[k])


@triton.jit
def _normalized(
    tensors: Operands, tiling: Tiling, formula: Terms, tiles: tl.tuple, centre: tl.tensor, scale: tl.tensor,
    STAGES: tl.constexpr, LAST_USE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The prologue and the epilogue of one step's tiles: all at once, since no load may pass a store."""
    inputs = read(tensors, tiling, tiles, LAST_USE)
    parameters = [fetch(tensors, tiling, tile) for tile in tiles]
    if STAGES == 1:
        issue_loads()
    sums, ys = [prologue(tensors, tiling, formula, each) for each in inputs], ()
    for k in tl.static_range(len(tiles)):
        ys += (epilogue(tensors, formula, sums[k], centre, scale, parameters[k]),)
    return sums, ys


def build(space: Space, formula: Formula, config: Config, schedule: Schedule) -> None:
    target, cols, chunks = schedule.target, config["cols"], config["chunks"]
    if "y" in space.views:
        walks = 2 if "scales" in space.views and formula.quantization and not formula.quantization.block else 1
        schedule.reread_bytes = walks * sum(space.views[role].nbytes for role in INPUTS if role in space.views)
    turn = formula.rotation and formula.rotation.argument(int(extent(space.reduced)), cols, cols * chunks)
    steps = formula.argument(space, target), turn, formula.quantization and formula.quantization.argument(target)
    tiles = layout(space, config, chunks)
    tiles.launch(schedule, tritonops_norm_streamed, *steps, tl.constexpr(config["stages"]), warps=config["warps"])


def _config(space: Space, formula: Formula, warps: int, chunks: int, stages: int = 1, rows: int = 1) -> Config:
    elements, length = 32 * warps * space.views["x"].vector, extent(space.reduced)
    rows = min(rows, ceil_pow2(extent(space.kept)), elements // formula.least_cols)
    cols = clamp(elements // rows, formula.least_cols, ceil_pow2(length))
    chunks = max(1, chunks // len(formula.pieces(length)))  # a step takes so many tiles of each piece
    return Config.of("streamed", rows=rows, cols=cols, chunks=chunks, warps=warps, stages=stages)


def _keeps_its_digits(space: Space, config: Config) -> bool:
    return 0 < extent(space.reduced) <= _MOST_STEPS * config["cols"] * config["chunks"]


def invariant(space: Space, formula: Formula) -> Config:
    """A row to a program, so that the order of its sums depends on nothing but the length."""
    return _config(space, formula, 16, 4)


def usual(space: Space, formula: Formula) -> Config:
    """For a reduction of any length."""
    if is_across(space):
        return _config(space, formula, 8, 4, rows=8 * space.views["x"].vector)
    return invariant(space, formula)


def heuristic(space: Space, formula: Formula) -> Config | None:
    """None where a reduction is too long for one program."""
    config = usual(space, formula)
    return config if _keeps_its_digits(space, config) else None


def candidates(space: Space, formula: Formula) -> Iterator[Config]:
    vector = space.views["x"].vector
    if is_across(space):
        configs = [_config(space, formula, warps, 4, rows=n * vector) for warps in (4, 8, 16) for n in (2, 4, 8)]
    else:
        knobs = ((8, 4), (16, 4), (32, 2), (32, 4), (16, 2, 3), (32, 2, 3))
        configs = [_config(space, formula, *each) for each in knobs]
    return (config for config in configs if _keeps_its_digits(space, config))
