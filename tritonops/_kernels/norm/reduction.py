"""The problem behind every norm that measures its input, and the choice between its algorithms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..._core.geometry import VECTOR_BYTES, cdiv
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.space import Space, extent
from . import moments, resident, streamed
from .formula import Formula
from .split import TwoPasses

_ALWAYS_RESIDENT = 16384  # contiguous elements: so short a row is done before a second launch could start
_LEAST_SPLIT = 4096  # elements of a sample, under which most lanes of a split's step would idle


@dataclass(frozen=True)
class Reduction:
    """Statistics over the reduced dims, applied if the space has a `y`, and stored if it has a `centre` or `spread`."""

    space: Space
    formula: Formula
    tuning_sizes: Sizes

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        if self.formula.channels:  # no program owns all of a sample's reductions
            return self._split.heuristic(target)
        if target.batch_invariant:
            return self._invariant(target)
        space, enough = self.space, target.multiprocessors * 31 // 32
        groups, length = extent(space.kept), extent(space.reduced)
        held = resident.heuristic(space, self.formula, target.multiprocessors)
        tiny = groups * length * space.views["x"].dtype.itemsize < 1 << 20
        if held and ((tiny and length <= _ALWAYS_RESIDENT) or self._reads_well(held)):
            programs = cdiv(groups, held["rows"])
            if (
                programs >= enough
                or (held["rows"] * length <= _ALWAYS_RESIDENT and (tiny or self._is_rows()))
                or not length
            ):
                return held
        looped = streamed.heuristic(space, self.formula)
        if looped and cdiv(groups, looped["rows"]) >= 2 * enough and self._run_bytes() >= 2 * VECTOR_BYTES:
            return self._split.slab_heuristic(target) or looped
        return self._split.heuristic(target) if length > 1 or held is None else held

    def candidates(self, target: Target) -> Iterator[Config]:
        if self.formula.channels:
            yield from self._split.candidates(target)
            return
        space = self.space
        groups, length = extent(space.kept), extent(space.reduced)
        held = list(resident.candidates(space, self.formula))
        yield from held
        if held and (best := self.heuristic(target)).algorithm == "resident":
            yield best.but(prefetch=0)
        plenty = held and cdiv(groups, max(config["rows"] for config in held)) >= 4 * target.multiprocessors
        if length > 8192 or (length > 64 and resident.is_across(space)):
            yield from streamed.candidates(space, self.formula)
        if length > 64 and not (plenty and self._run_bytes() >= 2 * VECTOR_BYTES and length <= _ALWAYS_RESIDENT):
            yield from self._split.candidates(target)

    def build(self, config: Config, schedule: Schedule) -> None:
        if config.algorithm == "resident":
            return resident.build(self.space, self.formula, config, schedule)
        if config.algorithm == "streamed":
            return streamed.build(self.space, self.formula, config, schedule)
        return self._split.build(config, schedule)

    @property
    def _split(self) -> TwoPasses:
        return TwoPasses(self.space, self.formula)

    def _invariant(self, target: Target) -> Config:
        """From one sample alone."""
        space = self.space
        is_narrow = moments.channel_run(space.sample, space.views["x"].dtype.itemsize) and extent(space.reduced) > 256
        return (None if is_narrow else resident.invariant(space, self.formula)) or self._split.heuristic(target)

    def _run_bytes(self) -> int:
        """Of the contiguous pieces in which a program that owns whole reductions would read them."""
        dims = self.space.only(["x"]).dims
        alone = len(dims) < 3 and not resident.is_across(self.space)  # then neighbouring rows fill the gaps
        return 2 * VECTOR_BYTES if alone else dims[0].size * self.space.views["x"].dtype.itemsize

    def _reads_well(self, held: Config) -> bool:
        """Whether a resident program's pieces of memory are wide enough to beat a split, which reads whole lines."""
        run, x = self._run_bytes(), self.space.only(["x"])
        if run >= 2 * VECTOR_BYTES or extent(x.dims[: 2 + x.dims[0].reduced]) < _LEAST_SPLIT:
            return True
        if resident.is_across(x):
            return False
        # Neighbouring groups of channels fill each other's sectors. A load should still touch few lines.
        return run * held["rows"] >= 2 * VECTOR_BYTES and (run >= VECTOR_BYTES or extent(x.reduced[1:]) <= 8 * run)

    def _is_rows(self) -> bool:
        return len(self.space.only(["x"]).reduced) == 1 and not resident.is_across(self.space)
