"""The problem behind every pooling op, and the choice between its walks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from ..._core.schedule import Config, Problem, Schedule, Sizes
from ..._core.target import Target
from ..._core.windows import Windows
from .bins import Bins
from .fold import Reducer, Tensors
from .patches import Patches

_FEW_TAPS = 16  # one thread takes so small a window faster than a team would
_MANY_TAPS = 64  # and beyond this, only if neighbouring windows have taps in common


class Pooling:
    """`whole` is the same call as a plain reduction, where it is one."""

    def __init__(
        self, tensors: Tensors, reducer: Reducer, windows: Sequence[Windows], sizes: Sizes, whole: Problem | None = None
    ) -> None:
        self._patches, self._bins = (
            Patches.of(tensors, reducer, windows),
            Bins.of(tensors, reducer, windows).flattened(),
        )
        self._whole, self._sizes, self._outputs = whole, sizes, tensors.y.numel
        self._taps = math.prod(axis.windows.kernel for axis in self._patches.axes)
        self._overlap = math.prod(axis.windows.overlap for axis in self._patches.axes)

    def sizes(self) -> Sizes:
        return self._sizes

    def heuristic(self, target: Target) -> Config:
        if self._whole and not self._bins.reads_runs:
            return self._whole.heuristic(target)
        small = self._taps <= (_MANY_TAPS if self._outputs >= 512 * target.multiprocessors else _FEW_TAPS)
        walk = self._patches if self._patches.applies and (small or self._overlap >= 4) else self._bins
        return walk.heuristic(target.multiprocessors)

    def candidates(self, target: Target) -> Iterator[Config]:
        if self._whole:
            yield self._whole.heuristic(target)
            yield from itertools.islice(self._whole.candidates(target), 0, None, 2)
        if self._patches.applies and (self._taps <= _MANY_TAPS or self._overlap >= 2):
            yield from self._patches.candidates() if not self._whole else [self._patches.heuristic(1)]
        if not self._patches.applies or (self._taps > _FEW_TAPS and self._overlap < 8):
            yield from self._bins.candidates(target.multiprocessors)

    def build(self, config: Config, schedule: Schedule) -> None:
        if self._whole and config.algorithm not in ("patches", "bins"):
            return self._whole.build(config, schedule)
        return (self._patches if config.algorithm == "patches" else self._bins).build(config, schedule)
