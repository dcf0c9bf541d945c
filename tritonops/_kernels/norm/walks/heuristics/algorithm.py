"""The choice between `resident`, `streamed` and a split."""

from __future__ import annotations

from collections.abc import Iterator

from ....._core.geometry import VECTOR_BYTES, cdiv
from ....._core.schedule import Config
from ....._core.target import Target
from ....common.space import Space, extent
from ...shared.formula import PLAIN, Formula
from .. import moments
from ..rows import is_strided
from ..split import TwoPasses
from . import resident, streamed
from .split import Split

_SECTOR_BYTES = 2 * VECTOR_BYTES  # the least that memory delivers
_FULL = 31 / 32  # of the multiprocessors: 128 programs fill an H100's 132 well enough
_TINY_BYTES = 1 << 20  # memory delivers so little in less time than a second launch takes
_ALWAYS_RESIDENT = 16384  # contiguous elements: so short a row is done before a second launch could start
_LEAST_SPLIT = 4096  # elements of a sample, under which most lanes of a split's step would idle
_LEAST_INVARIANT_SPLIT = 256  # elements of a channels-last group, under which narrow loads cost less than a launch
_LEAST_SEARCHED = 64  # elements of a reduction, under which the tuner tries no loop and no split
_LEAST_STREAMED = 8192  # contiguous elements, likewise


def heuristic(space: Space, formula: Formula, target: Target) -> Config:
    split = Split(TwoPasses(space, formula), target)
    if formula.channels:  # no program owns all of a sample's reductions
        return split.heuristic()
    if formula.last_step is not PLAIN:  # which needs whole rows in one program
        if target.batch_invariant:
            return resident.invariant(space, formula) or streamed.invariant(space, formula)
        return resident.heuristic(space, formula, target.multiprocessors) or streamed.usual(space, formula)
    groups, length, itemsize = extent(space.kept), extent(space.reduced), space.views["x"].dtype.itemsize
    if target.batch_invariant:  # then only one sample has a say
        is_narrow = moments.channel_run(space.sample, itemsize) and length > _LEAST_INVARIANT_SPLIT
        return (None if is_narrow else resident.invariant(space, formula)) or split.heuristic()

    full, is_tiny = int(target.multiprocessors * _FULL), groups * length * itemsize < _TINY_BYTES
    held = resident.heuristic(space, formula, target.multiprocessors)
    if held and ((is_tiny and length <= _ALWAYS_RESIDENT) or _reads_sectors(space, held)):
        is_quick = held["rows"] * length <= _ALWAYS_RESIDENT and (is_tiny or _has_contiguous_rows(space))
        if cdiv(groups, held["rows"]) >= full or is_quick or not length:
            return held
    looped = streamed.heuristic(space, formula)
    if looped and cdiv(groups, looped["rows"]) >= 2 * full and _run_bytes(space) >= _SECTOR_BYTES:
        return split.slabs() or looped
    return split.heuristic() if length > 1 or held is None else held


def candidates(space: Space, formula: Formula, target: Target) -> Iterator[Config]:
    split = Split(TwoPasses(space, formula), target)
    if formula.channels:
        yield from split.candidates()
        return
    groups, length = extent(space.kept), extent(space.reduced)
    held, may_split = list(resident.candidates(space, formula)), formula.last_step is PLAIN
    yield from held
    if (held or not may_split) and (best := heuristic(space, formula, target)).algorithm == "resident":
        yield best.but(prefetch=0)
    if length > (_LEAST_SEARCHED if is_strided(space) else _LEAST_STREAMED):
        yield from streamed.candidates(space, formula)
    fills_gpu = held and cdiv(groups, max(config["rows"] for config in held)) >= 4 * target.multiprocessors
    is_settled = fills_gpu and length <= _ALWAYS_RESIDENT and _run_bytes(space) >= _SECTOR_BYTES
    if may_split and length > _LEAST_SEARCHED and not is_settled:
        yield from split.candidates()


def _run_bytes(space: Space) -> int:
    """Of the contiguous pieces in which a program that owns whole reductions would read them."""
    dims = space.only(["x"]).dims
    is_dense = len(dims) < 3 and not is_strided(space)  # then neighbouring rows fill each other's sectors
    return _SECTOR_BYTES if is_dense else dims[0].size * space.views["x"].dtype.itemsize


def _reads_sectors(space: Space, held: Config) -> bool:
    """Whether a resident program's pieces of memory are wide enough to beat a split, which reads whole lines."""
    run, x = _run_bytes(space), space.only(["x"])
    if run >= _SECTOR_BYTES or extent(x.dims[: 2 + x.dims[0].reduced]) < _LEAST_SPLIT:
        return True
    if is_strided(x):
        return False
    # Neighbouring groups of channels fill each other's sectors. A load should still touch few lines.
    return run * held["rows"] >= _SECTOR_BYTES and (run >= VECTOR_BYTES or extent(x.reduced[1:]) <= 8 * run)


def _has_contiguous_rows(space: Space) -> bool:
    return len(space.only(["x"]).reduced) == 1 and not is_strided(space)
