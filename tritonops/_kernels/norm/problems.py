"""The two kinds of norm: one measures its input, and the other is given its statistics or has none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..._core.schedule import Config, Schedule, Sizes
from ..._core.symbolic import is_symbolic
from ..._core.target import Target
from ..common.space import Space, extent
from .shared.formula import PLAIN, Formula
from .walks import apply, resident, streamed
from .walks.heuristics import algorithm
from .walks.heuristics import apply as apply_tiles
from .walks.heuristics.streamed import all_rounders
from .walks.split import TwoPasses


@dataclass(frozen=True)
class Reduction:
    """Statistics over the reduced dims, applied if the space has a `y`, and stored if it has a `mean` or a `var`."""

    space: Space
    formula: Formula
    sizes: Sizes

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


@dataclass(frozen=True)
class Elementwise:
    """Inference batch norm, `standardize` and the elementwise ops."""

    space: Space
    formula: Formula
    sizes: Sizes
    aside: Self | None = None  # an independent problem that runs afterwards, and is too small to tune

    def heuristic(self, target: Target) -> Config:
        return Config.of("apply", **vars(apply_tiles.heuristic(self.space, target.multiprocessors)))

    def candidates(self, target: Target) -> Iterator[Config]:
        return (Config.of("apply", **vars(tile)) for tile in apply_tiles.candidates(self.space))

    def build(self, config: Config, schedule: Schedule) -> None:
        if self.aside is None or extent(self.space.dims):
            tile, terms = apply.ApplyTile(**dict(config.knobs)), self.formula.argument(self.space, schedule.target)
            apply.launch(apply.layout(self.space, tile), terms, tile.warps, schedule, follows=False)
        if self.aside is not None:
            self.aside.build(self.aside.heuristic(schedule.target), schedule)
