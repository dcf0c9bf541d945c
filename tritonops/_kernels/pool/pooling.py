"""The problem behind every pooling op, and the choice between its walks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..._core.schedule import Config, Problem, Schedule, Sizes
from ..._core.target import Target
from ..._core.windows import Windows
from .fold import Reducer, Tensors
from .heuristics.bins import BinsHeuristic
from .heuristics.patches import PatchesHeuristic
from .window_axes import BUSY_THREADS

_FEW_TAPS = 16  # one thread takes so small a window faster than a team would
_MANY_TAPS = 64  # and beyond this, only if neighbouring windows have taps in common
_HIGH_OVERLAP = 4  # windows that a tap belongs to, from which loading it once outweighs all else
_SHORT_BIN = 8  # taps along one axis


@dataclass(frozen=True)
class Pooling:
    tensors: Tensors
    reducer: Reducer
    windows: Sequence[Windows]
    sizes: Sizes
    reduction: Problem | None = None  # the same call as a norm's reduction, where it is one

    @property
    def summed(self) -> list[int]:
        return [] if self.reducer.maximum and self.reducer.norm is None else [each.size for each in self.windows]

    def heuristic(self, target: Target) -> Config:
        patches, bins = self._walks(target)
        if self.reduction and bins.width < self.tensors.x.vector:  # it can reorder and fold dims to widen its loads
            return self.reduction.heuristic(target)
        small = patches.taps <= (_MANY_TAPS if patches.outputs >= BUSY_THREADS * target.multiprocessors else _FEW_TAPS)
        # A longer window that grows with the image would be a compile for each length.
        small &= all(axis.windows.kernel <= _SHORT_BIN for axis in patches.axes if axis.windows.is_elastic)
        if patches.applies and ((small and bins.width <= patches.load_width) or patches.overlap >= _HIGH_OVERLAP):
            return patches.heuristic()
        config = bins.heuristic()
        splits_channels = config["waves"] and not bins.axes[0].pooled
        return self.reduction.heuristic(target) if self.reduction and splits_channels else config

    def candidates(self, target: Target) -> Iterator[Config]:
        patches, bins = self._walks(target)
        if self.reduction:
            yield self.reduction.heuristic(target)
            yield from itertools.islice(self.reduction.candidates(target), 0, None, 2)
        if patches.applies and (patches.taps <= _MANY_TAPS or patches.overlap >= _HIGH_OVERLAP / 2):
            yield from [patches.heuristic()] if self.reduction else patches.candidates()
        if not patches.applies or (patches.taps > _FEW_TAPS and patches.overlap < 2 * _HIGH_OVERLAP):
            yield from bins.candidates()

    def build(self, config: Config, schedule: Schedule) -> None:
        if self.reduction and config.algorithm not in ("patches", "bins"):
            return self.reduction.build(config, schedule)
        patches, bins = self._walks(schedule.target)
        if config.algorithm not in ("patches", "bins"):  # chosen for a size at which a symbolic call is a reduction
            config = bins.heuristic()
        return (patches if config.algorithm == "patches" else bins).build(config, schedule)

    def _walks(self, target: Target) -> tuple[PatchesHeuristic, BinsHeuristic]:
        call = (self.tensors, self.reducer, self.windows, target)
        return PatchesHeuristic.of(*call), BinsHeuristic.of(*call).flattened()
