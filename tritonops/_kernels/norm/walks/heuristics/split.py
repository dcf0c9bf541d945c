"""The two passes of a split, and whether to run them in slabs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ....._core.geometry import powers_of_two
from ....._core.schedule import Config, Schedule
from ....._core.target import Target
from ....common.space import Space, wasted
from ...shared.tiles import INPUTS
from .. import merged, moments
from ..split import TwoPasses, apply_tile_of, with_apply_tile
from . import apply

# The first pass.
_WARPS, _WAVES = 4, 4  # 16 warps on each multiprocessor, in programs small enough to even out
_STAGES = 3  # two steps in flight hide memory's latency with so few warps
_EXCHANGE_BYTES = 16 << 10  # of shared memory, left for the warps to exchange their sums
_LEAST_VECTORS, _LINE_VECTORS = 4, 8  # of channels in a tile: two sectors, and a cache line

# Slabs.
_REUSED = 0.6  # of L2: how much may pass through it before a line is gone, since lines are held in both its halves
_LAUNCH_BYTES = 6 << 20  # that memory could have moved in the gap between two launches
_SMALL = 5 * _LAUNCH_BYTES  # an input up to which a launch saved is worth a first pass with fewer programs
_COSTLY = ("gelu", "gelu_tanh")  # in a prologue, where both passes wait for instructions and not for memory
_SLABS_IN_FLIGHT = 4  # where all run in one launch
_SEARCHED_SLABS = ((0.6, False), (0.4, False), (0.15, True), (0.08, True))  # shares of L2, and whether in one launch


@dataclass(frozen=True)
class Split:
    passes: TwoPasses
    target: Target

    def heuristic(self) -> Config:
        usual = self._usual()
        if "y" not in self._space.views or self.target.batch_invariant:
            return usual
        return self.slabs() or (self._merging(usual) if self.passes.read_bytes <= _SMALL else None) or usual

    def slabs(self) -> Config | None:
        """None where slabs save less than their launches cost."""
        passes, target, reused = self.passes, self.target, int(_REUSED * self.target.l2_bytes)
        missed = 1 - reused / (passes.read_bytes + passes.second_pass_bytes)  # by a plain split's second read, in L2
        saved = passes.reread_bytes * missed
        if "y" not in self._space.views or saved < _LAUNCH_BYTES:
            return None
        if passes.formula.pre_activation in _COSTLY:
            return None
        if target.single_pass:
            return self._slabbed(reused // _SLABS_IN_FLIGHT, tickets=True)
        if moments.channels(self._space, target) or self._space.dims[0].strides.get("weight"):
            reused = reused * 2 // 3  # each program also reads partial results or weights, which pass through L2 too
        config = self._slabbed(reused, tickets=False)
        return config if config and saved > (passes.slabs(config) - 1) * _LAUNCH_BYTES else None

    def candidates(self) -> Iterator[Config]:
        """The two passes hardly affect each other, so each varies alone."""
        usual = self._usual()
        yield usual
        for warps, waves in ((4, 2), (4, 4), (4, 8), (4, 32), (8, 1), (8, 2), (8, 4)):
            yield usual.but(**self._first_pass(warps, waves))
        for warps, waves, vectors in ((4, 4, 4), (4, 2, 4), (8, 2, 16), (8, 4, 32)):
            yield usual.but(**self._first_pass(warps, waves, vectors))
        for waves, stages in ((4, 1), (8, 1), (2, 5)):
            yield usual.but(**self._first_pass(_WARPS, waves) | {"stages": stages})
        if "y" in self._space.views:
            yield usual.but(fuse=0)
            yield from (with_apply_tile(usual, tile) for tile in apply.candidates(self._applied))
            slabbed = [self._slabbed(int(share * self.target.l2_bytes), one) for share, one in _SEARCHED_SLABS]
            yield from filter(None, (self._merging(usual), *slabbed))

    @property
    def _space(self) -> Space:
        return self.passes.space

    @property
    def _applied(self) -> Space:
        """The space as `apply` will see it, to choose its tile by."""
        return self._space.adding("var", self._space.views["x"], self._space.group_strides())

    def _usual(self) -> Config:
        config = Config.of("split", **self._first_pass(_WARPS, _WAVES))
        if "y" not in self._space.views:
            return config
        # A merge inside the second pass adds GRN's channels in an order that follows the tile, and so the batch.
        fuse = not (self.target.batch_invariant and self.passes.formula.channels)
        return with_apply_tile(config.but(fuse=int(fuse)), apply.heuristic(self._applied, self.target.multiprocessors))

    def _first_pass(self, warps: int, waves: int, most_vectors: int = _LINE_VECTORS) -> dict[str, int]:
        views, rows = self._space.views, 1
        vector = views["x"].vector
        if channels := moments.channels(self._space, self.target):
            heights = powers_of_two(_LEAST_VECTORS * vector, most_vectors * vector)
            rows = next((n for n in reversed(heights) if wasted(channels, n) <= moments.MOST_WASTE), heights[0])
        cols = max(1, 32 * warps * vector // rows)
        # Each stage but one keeps a step's tiles of every input in shared memory.
        stage_bytes = moments.CHUNKS * rows * cols * sum(views[role].dtype.itemsize for role in INPUTS if role in views)
        stages = min(_STAGES, 1 + (self.target.shared_memory - _EXCHANGE_BYTES) // stage_bytes)
        return vars(moments.Split(rows, cols, warps, waves, stages))

    def _merging(self, usual: Config, share: int = merged.SHARE) -> Config | None:
        """The configuration nearest to `usual` that merges in its second pass. Fewer waves leave less to merge."""
        for waves in (usual["waves"], 2, 1):
            for tile in (apply_tile_of(usual), *apply.merging(self._applied)):
                config = with_apply_tile(usual.but(waves=waves), tile)
                passes = self.passes.passes(config, Schedule(self.target), share)
                if passes.merge and config.algorithm == "split":
                    return config
                # Both passes of a slab run in one kernel, and so with the same warps.
                if passes.merge and config["warps"] == config["apply_warps"] and self.passes.per_slab(config, passes):
                    return config
        return None

    def _slabbed(self, nbytes: int, tickets: bool) -> Config | None:
        """With slabs of which the second pass moves about `nbytes`."""
        if self.passes.second_pass_bytes <= max(nbytes, _REUSED * self.target.l2_bytes):
            return None
        knobs = dict(self._usual().knobs) | {"kilobytes": max(1, nbytes >> 10), "tickets": int(tickets)}
        slabbed = Config.of("slabs", **knobs)
        return self._merging(slabbed) or self._merging(slabbed, merged.LEAST_SHARE)
