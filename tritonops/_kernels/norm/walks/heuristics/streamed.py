"""The tile and the warps of `streamed`. Each thread takes one vector of each chunk."""

from __future__ import annotations

from collections.abc import Iterator

from ....._core.geometry import ceil_pow2, clamp
from ....._core.schedule import Config
from ....common.space import Space, extent
from ...shared.formula import Formula
from ..rows import is_strided

MOST_STEPS = 1024  # a lane adds up its steps one after another, so more would cost digits
_CHUNKS = 4  # 64 bytes in flight for each thread
_WARPS = 16  # few programs run at once, so that their rows are still in L2 for the second read
_STRIDED_WARPS, _STRIDED_VECTORS = 8, 8  # the rows of such a tile make up a cache line


def invariant(space: Space, formula: Formula) -> Config:
    """A row to a program, so that the order of its sums depends on nothing but the length."""
    return _config(space, formula, _WARPS, _CHUNKS)


def usual(space: Space, formula: Formula) -> Config:
    """For a reduction of any length."""
    if is_strided(space):
        return _config(space, formula, _STRIDED_WARPS, _CHUNKS, rows=_STRIDED_VECTORS * space.views["x"].vector)
    return invariant(space, formula)


def heuristic(space: Space, formula: Formula) -> Config | None:
    """None where a reduction is too long for one program."""
    config = usual(space, formula)
    return config if _keeps_its_digits(space, config) else None


def all_rounders(space: Space) -> Iterator[Config]:
    """Small tiles, each of which is close to the best choice over a wide range of lengths."""
    for rows, chunks, warps in () if is_strided(space) else ((1, 2, 4), (1, 2, 8), (4, 1, 4)):
        cols = 32 * warps * space.views["x"].vector // rows
        yield Config.of("streamed", rows=rows, cols=cols, chunks=chunks, warps=warps, stages=1)


def candidates(space: Space, formula: Formula) -> Iterator[Config]:
    vector = space.views["x"].vector
    if is_strided(space):
        configs = [_config(space, formula, warps, _CHUNKS, rows=n * vector) for warps in (4, 8, 16) for n in (2, 4, 8)]
    else:
        warps_chunks_stages = ((8, 4, 1), (16, 4, 1), (32, 2, 1), (32, 4, 1), (16, 2, 3), (32, 2, 3))
        configs = [_config(space, formula, *knobs) for knobs in warps_chunks_stages]
    return (config for config in configs if _keeps_its_digits(space, config))


def _config(space: Space, formula: Formula, warps: int, chunks: int, stages: int = 1, rows: int = 1) -> Config:
    elements, length, step = 32 * warps * space.views["x"].vector, extent(space.reduced), formula.last_step
    rows = min(rows, ceil_pow2(extent(space.kept)), elements // step.least_cols)
    cols = clamp(elements // rows, step.least_cols, ceil_pow2(length))
    chunks = max(1, chunks // len(step.pieces(length)))  # a step takes so many tiles of each piece
    return Config.of("streamed", rows=rows, cols=cols, chunks=chunks, warps=warps, stages=stages)


def _keeps_its_digits(space: Space, config: Config) -> bool:
    return 0 < extent(space.reduced) <= MOST_STEPS * config["cols"] * config["chunks"]
