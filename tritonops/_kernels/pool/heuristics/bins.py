"""The team of threads that shares one output of `bins`, and whether programs share it too."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...._core.fused import parse_activation
from ...._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2
from ...._core.schedule import Config
from ..bins import Bins
from ..window_axes import BUSY_THREADS

_MOST_THREADS = 512  # of a program, whose threads then still get 128 registers
_SATURATING = 4 / 7  # an estimate of the share of multiprocessors that can draw all that memory gives
_LAUNCH_BYTES = 80_000  # and of what one reads in the time of a second launch
_PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu", "clamp")
_CHEAP_SLOWNESS, _DEAR_SLOWNESS = 1.3, 2  # estimates, for a prologue with one of those activations and with another
_BYTES_IN_FLIGHT = 128  # of a thread: a large team leaves a multiprocessor few warps to hide latency with
_FEWEST_LOADS, _MOST_LOADS = 8, 40  # in flight, each of which takes a register


class BinsHeuristic(Bins):
    def heuristic(self) -> Config:
        """One launch, in programs as large as it takes, unless those would leave too much of the GPU idle."""
        multiprocessors = self.target.multiprocessors
        across = self._across(8 if self._teams >= 8 * multiprocessors else 4)
        team = min(self._wanted_team, _MOST_THREADS // across)
        config = self._config(team, self._unroll, max(4, team * across // 32), waves=0)
        programs = self._programs(config)
        busiest = cdiv(programs, multiprocessors) * self.nbytes // programs * self._slowness
        if busiest <= self.nbytes / (_SATURATING * multiprocessors) + _LAUNCH_BYTES:
            return config
        return self._config(self._wanted_team, self._unroll, 4, waves=8)

    def candidates(self) -> Iterator[Config]:
        usual = self._config(self._wanted_team, self._unroll, 4, waves=8)
        team, unroll, loads = usual["team"], usual["unroll"], math.prod(self._loads)
        for size in (team // 2, team, team * 2, team * 4):
            for each in (unroll // 2, unroll, unroll * 2):
                if size <= loads and (each == unroll or size * each < 2 * loads or self._plane_axis):
                    yield self._config(size, each, 8 if size > 2 * team else 4, waves=8)
        if self._teams * team < 2 * BUSY_THREADS * self.target.multiprocessors and loads >= 4 * team * unroll:
            yield from (usual.but(waves=waves) for waves in (2, 4, 16))
            for warps, across in ((8, 4), (8, 8), (16, 4), (16, 8), (32, 4), (32, 8)):
                yield self._config(32 * warps // self._across(across), unroll, warps, waves=0)

    @property
    def _slowness(self) -> float:
        """Of one multiprocessor's reading. Alone, it has too few warps to hide a prologue's arithmetic."""
        activation, _ = parse_activation(self.reducer.pre_activation)
        return 1 if activation is None else _CHEAP_SLOWNESS if activation in _PIECEWISE_LINEAR else _DEAR_SLOWNESS

    @property
    def _wanted_team(self) -> int:
        """The smallest that reads whole sectors and fills the GPU."""
        filling = ceil_pow2(cdiv(BUSY_THREADS * self.target.multiprocessors * 15 // 16, self._teams))
        busy = ceil_pow2(cdiv(2 * math.prod(self._rungs), self._unroll))  # a larger team has too little to do
        coalesced = clamp(ceil_pow2(self._rungs[0]) // (8 if self._reads_runs else 4), 1, 32)
        return max(min(filling, busy), coalesced)

    @property
    def _unroll(self) -> int:
        """Loads that a thread has in flight."""
        loads = clamp(_BYTES_IN_FLIGHT // (self.width * self.tensors.x.dtype.itemsize), _FEWEST_LOADS, _MOST_LOADS)
        return loads // (self.streams + bool(self.tensors.indices))

    def _across(self, most: int) -> int:
        """Teams whose loads lie side by side."""
        return 1 if self.axes[0].pooled else min(most, floor_pow2(self.axes[0].windows.size // self.width))

    def _config(self, team: int, unroll: int, warps: int, waves: int) -> Config:
        """With `waves` programs for each multiprocessor, if need be by splitting windows; with 0, none is split."""
        most = min(32 * warps // self._across(8 if waves else 4), floor_pow2(math.prod(self._rungs) // 2))
        team, planes = clamp(team, 1, most), 1
        members, unrolled = self._arrange(team, unroll)
        one_step = all(n <= count * each for n, count, each in zip(self._rungs, members, unrolled, strict=True))
        if self._plane_axis and one_step:  # and so never split between programs
            spare = self._teams * team // (BUSY_THREADS * self.target.multiprocessors)
            planes = floor_pow2(min(unroll // math.prod(unrolled), spare, self.axes[self._plane_axis].windows.size, 8))
        return Config.of("bins", team=team, unroll=unroll, planes=planes, warps=warps, waves=waves)
