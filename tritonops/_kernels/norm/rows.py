"""The problem behind the norms whose last step needs a whole row in one program: a rotation, or a quantization."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.space import Space, extent
from . import resident, streamed
from .formula import Formula


@dataclass(frozen=True)
class WholeRows:
    """As a `Reduction` of one dim, but never split."""

    space: Space
    formula: Formula
    tuning_sizes: Sizes

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        space, formula = self.space, self.formula
        if target.batch_invariant:
            return resident.invariant(space, formula) or streamed.invariant(space, formula)
        return resident.heuristic(space, formula, target.multiprocessors) or streamed.usual(space, formula)

    def candidates(self, target: Target) -> Iterator[Config]:
        space, length = self.space, extent(self.space.reduced)
        yield from resident.candidates(space, self.formula)
        if (best := self.heuristic(target)).algorithm == "resident":
            yield best.but(prefetch=0)
        if length > 8192 or (length > 64 and resident.is_across(space)):
            yield from streamed.candidates(space, self.formula)

    def build(self, config: Config, schedule: Schedule) -> None:
        build = resident.build if config.algorithm == "resident" else streamed.build
        build(self.space, self.formula, config, schedule)
