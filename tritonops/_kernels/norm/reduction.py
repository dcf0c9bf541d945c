"""The problem behind every norm that measures its input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..._core.schedule import Config, Schedule, Sizes
from ..._core.symbolic import is_symbolic
from ..._core.target import Target
from ..common.space import Space, extent
from .shared.formula import Formula
from .shared.last_step import PLAIN
from .walks import resident, streamed
from .walks.heuristics import algorithm
from .walks.heuristics.streamed import all_rounders
from .walks.split import TwoPasses


@dataclass(frozen=True)
class Reduction:
    """Statistics over the reduced dims, applied if the space has a `y`, and stored if it has a `mean` or a `var`."""

    space: Space
    formula: Formula
    tuning_sizes: Sizes

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    @property
    def summed(self) -> list[int]:
        return [extent(self.space.reduced)]

    @property
    def all_rounders(self) -> list[Config]:
        is_plain = self.formula.last_step is PLAIN and is_symbolic(*self.summed)
        return [*all_rounders(self.space)] if is_plain and not self.formula.channels else []

    def heuristic(self, target: Target) -> Config:
        return algorithm.heuristic(self.space, self.formula, target)

    def candidates(self, target: Target) -> Iterator[Config]:
        return algorithm.candidates(self.space, self.formula, target)

    def build(self, config: Config, schedule: Schedule) -> None:
        if config.algorithm == "resident":
            return resident.build(self.space, self.formula, config, schedule)
        if config.algorithm == "streamed":
            return streamed.build(self.space, self.formula, config, schedule)
        return TwoPasses(self.space, self.formula).build(config, schedule)
