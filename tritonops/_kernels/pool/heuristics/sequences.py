"""How many columns a program of `sequence_pool` takes, and whether programs share a sequence's tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2, powers_of_two
from ...._core.schedule import Config, Sizes
from ...._core.target import Target
from ...common.space import wasted
from ..sequences import LOADS, Sequences

_FULL = 7 / 8  # of the multiprocessors, which is enough to draw all of memory's bandwidth
_MANY_WAVES = 4  # of programs, after which it matters little that the last wave is not full
_BUSY_WARPS = 16  # that a multiprocessor's registers hold; in several programs, one loads while another sums up
_FEWEST_WARPS, _MOST_WARPS = 4, 16  # 4 fill a multiprocessor's schedulers; 16 still get 128 registers a thread
_MOST_CHUNKS = 4  # of a program's columns: each has accumulators of its own
_MOST_WASTE = 1 / 8  # of lanes, beyond the width that wastes least
_LINE_VECTORS, _LEAST_VECTORS = 8, 4  # that a program reads of each token: a cache line, and at the least two sectors
_SHORT_BYTES = 128 << 10  # of a sequence, which one program reads in less time than a second launch takes


@dataclass(frozen=True)
class SequencePooling(Sequences):
    @property
    def sizes(self) -> Sizes:
        return Sizes((self.width,), (self.y.shape[0], self.length))

    def heuristic(self, target: Target) -> Config:
        if target.batch_invariant:  # the order of a sum must follow from the width alone
            return self._narrow(_FEWEST_WARPS, waves=0)
        batch, multiprocessors = self.y.shape[0], target.multiprocessors
        is_short = self.length * self.width * self.x.dtype.itemsize <= _SHORT_BYTES
        if is_short or batch >= _MANY_WAVES * multiprocessors or _fills(batch, multiprocessors):
            vectors = self.length * cdiv(self.width, self.x.vector)  # more warps than these keep busy would idle
            warps = min(floor_pow2(cdiv(_BUSY_WARPS * multiprocessors, batch)), cdiv(vectors, 32 * LOADS))
            return self._whole_rows(clamp(ceil_pow2(warps), _FEWEST_WARPS, _MOST_WARPS))
        return self._few_long(multiprocessors)

    def candidates(self, target: Target) -> Iterator[Config]:
        if self.length > LOADS:
            yield self._few_long(target.multiprocessors)
        for warps in (4, 8, 16):
            yield self._whole_rows(warps)
            if self.length > LOADS:
                yield from (self._whole_rows(warps, waves) for waves in (16 // warps, 32 // warps))
                yield from (self._narrow(warps, waves) for waves in (0, 32 // warps))

    def _few_long(self, multiprocessors: int) -> Config:
        """Programs share out a sequence's columns before its tokens, since that leaves nothing to merge."""
        vector, options = self.x.vector, []
        widest = min(ceil_pow2(self.width), 32 * _MOST_WARPS * vector)
        for cols in powers_of_two(min(_LEAST_VECTORS * vector, widest), widest):
            unsplit = self.y.shape[0] * cdiv(self.width, cols)
            for waves in range(1, _MANY_WAVES + 1):
                splits = max(1, waves * multiprocessors // unsplit)
                is_even = waves == _MANY_WAVES or _fills(unsplit * splits, multiprocessors)
                if is_even and (wasted(self.width, cols) <= _MOST_WASTE or cols <= _LEAST_VECTORS * vector):
                    options.append((splits, -cols, waves))
        _, cols, waves = min(options)
        return Config.of("sequences", cols=-cols, chunks=1, warps=_MOST_WARPS, waves=waves)

    def _whole_rows(self, warps: int, waves: int = 0) -> Config:
        """With as many more warps as it takes to hold a row. A row too long even for those is shared out by columns."""
        vector = self.x.vector
        warps = clamp(ceil_pow2(cdiv(self.width, 32 * vector * _MOST_CHUNKS)), warps, _MOST_WARPS)
        widths = powers_of_two(1, min(ceil_pow2(self.width), 32 * warps * vector))
        widths = [cols for cols in widths if cdiv(self.width, cols) <= _MOST_CHUNKS] or widths[-1:]
        least = min(wasted(self.width, cols) for cols in widths)
        cols = max(cols for cols in widths if wasted(self.width, cols) <= least + _MOST_WASTE)
        chunks = min(cdiv(self.width, cols), _MOST_CHUNKS)
        return Config.of("sequences", cols=cols, chunks=chunks, warps=warps, waves=waves)

    def _narrow(self, warps: int, waves: int) -> Config:
        cols = min(_LINE_VECTORS * self.x.vector, ceil_pow2(self.width))
        return Config.of("sequences", cols=cols, chunks=1, warps=warps, waves=waves)


def _fills(programs: int, multiprocessors: int) -> bool:
    """Where each multiprocessor runs one program at a time."""
    return programs >= _FULL * multiprocessors * max(1, cdiv(programs, multiprocessors))
