"""The problem of normalizing by given statistics, or by none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.space import Space, extent
from .shared.formula import Formula
from .walks.apply import ApplyTile, launch, layout
from .walks.heuristics.apply import candidates, heuristic


@dataclass(frozen=True)
class Elementwise:
    """Inference batch norm, `standardize` and the elementwise ops."""

    space: Space
    formula: Formula
    tuning_sizes: Sizes

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        return Config.of("apply", **vars(heuristic(self.space, target.multiprocessors)))

    def candidates(self, target: Target) -> Iterator[Config]:
        return (Config.of("apply", **vars(tile)) for tile in candidates(self.space))

    def build(self, config: Config, schedule: Schedule) -> None:
        tile, terms = ApplyTile(**dict(config.knobs)), self.formula.argument(self.space, schedule.target)
        launch(layout(self.space, tile), terms, tile, schedule, follows=False)


@dataclass(frozen=True)
class WithAside:
    """Two independent elementwise problems, the second too small to tune."""

    main: Elementwise
    aside: Elementwise

    def sizes(self) -> Sizes:
        return self.main.sizes()

    def heuristic(self, target: Target) -> Config:
        return self.main.heuristic(target)

    def candidates(self, target: Target) -> Iterator[Config]:
        return self.main.candidates(target)

    def build(self, config: Config, schedule: Schedule) -> None:
        if extent(self.main.space.dims):
            self.main.build(config, schedule)
        self.aside.build(self.aside.heuristic(schedule.target), schedule)
