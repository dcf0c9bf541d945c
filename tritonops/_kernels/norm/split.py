"""Reductions that are split over the GPU: a first pass for the statistics, and a second that applies them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._core.fused import EPILOGUE, PROLOGUE
from ..._core.geometry import cdiv
from ..._core.schedule import Config, Schedule
from ..._core.symbolic import known
from ..._core.target import Target
from ..common.space import Space, extent
from . import apply, merged, moments, response, slabs
from .formula import Formula
from .layout import Layout
from .tiles import INPUTS, PARTIALS, STATISTICS

_REUSED = 0.6  # of L2: how much may pass through it before a line is gone, since lines are held in both its halves
_LAUNCH_BYTES = 6 << 20  # that memory could have moved in the gap between two launches
_SMALL = 5 * _LAUNCH_BYTES  # an input up to which a launch saved is worth a first pass with fewer programs


@dataclass(frozen=True)
class _Passes:
    partials: moments.Partials
    applying: Layout
    merge: merged.Merge | None


@dataclass(frozen=True)
class TwoPasses:
    """The algorithms "split" and "slabs". A space with no `y` has no second pass."""

    space: Space
    formula: Formula

    def heuristic(self, target: Target) -> Config:
        usual = self._usual(target)
        if "y" not in self.space.views or target.batch_invariant:
            return usual
        if slabbed := self.slab_heuristic(target):
            return slabbed
        return (self._merging(usual, target) if self._read_bytes <= _SMALL else None) or usual

    def slab_heuristic(self, target: Target) -> Config | None:
        """None where slabs save less than their launches cost."""
        reused = int(_REUSED * target.l2_bytes)
        saved = self._reread_bytes * (1 - reused / (self._read_bytes + self._passing_bytes))  # a split finds the rest
        if "y" not in self.space.views or saved < _LAUNCH_BYTES:
            return None
        if target.single_pass:  # several slabs are under way at once
            reused //= 4
        elif moments.channels(self.space, target) or self.space.dims[0].strides.get("weight"):
            # Each program reads a list of partial results or of weights, which pass through L2 too.
            reused = reused * 2 // 3
        config = self._slabbed(target, reused, target.single_pass)
        if config is None or target.single_pass:
            return config
        return config if saved > (self._slabs(config) - 1) * _LAUNCH_BYTES else None

    def candidates(self, target: Target) -> Iterator[Config]:
        """The two passes hardly affect each other, so each varies alone."""
        usual = self._usual(target)
        yield usual
        for split in moments.candidates(self.space, target):
            yield usual.but(**vars(split))
        if "y" not in self.space.views:
            return
        yield usual.but(fuse=0)
        yield from (_with_cut(usual, cut) for cut in apply.candidates(self._applied))
        shares = ((0.6, False), (0.4, False), (0.15, True), (0.08, True))
        others = [self._slabbed(target, int(share * target.l2_bytes), tickets) for share, tickets in shares]
        yield from filter(None, (self._merging(usual, target), *others))

    def build(self, config: Config, schedule: Schedule) -> None:
        space, formula = self.space, self.formula
        if "y" not in space.views:
            partials = moments.Partials.of(space, formula, _split_of(config), schedule)
            partials.launch(schedule)
            return moments.launch_merge(partials, partials.space, schedule)
        passes, cut = self._passes(config, schedule), _cut_of(config)
        partials, terms = passes.partials, formula.argument(space, schedule.target)
        if config.algorithm == "slabs" and passes.merge:
            per_slab = self._per_slab(config, passes)
            return slabs.launch(
                partials, passes.applying, terms, passes.merge, per_slab, bool(config["tickets"]), schedule
            )
        schedule.reread_bytes = self._reread_bytes
        partials.launch(schedule)
        if passes.merge:
            return apply.launch(passes.applying, terms, cut, schedule, passes.merge)
        space = self._with_statistics(partials.space, schedule)
        (response.launch_merge if formula.channels else moments.launch_merge)(partials, space, schedule)
        unused = (*PARTIALS, "running_mean", "running_var")
        return apply.launch(_second_pass(space.only(space.views.keys() - unused), cut), terms, cut, schedule)

    @property
    def _read_bytes(self) -> int:
        return sum(self.space.views[role].nbytes for role in INPUTS if role in self.space.views)

    @property
    def _hands_on_sum(self) -> bool:
        """Whether a split's first pass stores the sum, so that the second reads one tensor in place of several."""
        views = self.space.views

        def lies_like_input(role: str) -> bool:
            return role in views and all(known(dim.strides[role] == dim.strides["x"]) for dim in self.space.dims)

        return (
            lies_like_input("sum")
            and views["sum"].dtype == views["x"].dtype
            and any(map(lies_like_input, PROLOGUE))
            and not any(map(lies_like_input, EPILOGUE))  # `sum_out` may be one of these, which are read later
        )

    @property
    def _reread_bytes(self) -> int:
        return self.space.views["sum"].nbytes if self._hands_on_sum else self._read_bytes

    @property
    def _passing_bytes(self) -> int:
        """That the second pass moves."""
        return sum(view.nbytes for view in self.space.views.values())

    @property
    def _applied(self) -> Space:
        """The space as `apply` will see it, to choose its tile by."""
        return self.space.adding("spread", self.space.views["x"], self.space.group_strides())

    def _usual(self, target: Target) -> Config:
        config = Config.of("split", **vars(moments.heuristic(self.space, target)))
        if "y" not in self.space.views:
            return config
        # A merge inside the second pass adds GRN's channels in an order that follows the tile, and so the batch.
        fuse = not (target.batch_invariant and self.formula.channels)
        return _with_cut(config.but(fuse=int(fuse)), apply.heuristic(self._applied, target.multiprocessors))

    def _merging(self, usual: Config, target: Target) -> Config | None:
        """The configuration nearest to `usual` that merges in its second pass."""
        for waves in (usual["waves"], 2, 1):
            for cut in (_cut_of(usual), *apply.merging(self._applied)):
                config = _with_cut(usual.but(waves=waves), cut)
                passes = self._passes(config, Schedule(target))
                if passes.merge and (config.algorithm == "split" or self._can_slab(config, passes)):
                    return config
        return None

    def _slabbed(self, target: Target, nbytes: int, tickets: bool) -> Config | None:
        """With slabs of which the second pass moves about `nbytes`."""
        if self._passing_bytes <= max(nbytes, _REUSED * target.l2_bytes):
            return None
        knobs = dict(self._usual(target).knobs) | {"kilobytes": max(1, nbytes >> 10), "tickets": int(tickets)}
        return self._merging(Config.of("slabs", **knobs), target)

    def _can_slab(self, config: Config, passes: _Passes) -> bool:
        return config["warps"] == config["apply_warps"] and self._per_slab(config, passes) > 0

    def _slabs(self, config: Config) -> int:
        return cdiv(int(self._passing_bytes), config["kilobytes"] << 10) if config.algorithm == "slabs" else 1

    def _per_slab(self, config: Config, passes: _Passes) -> int:
        """How many of `slabs.units` make a slab. 0 if not even one fits."""
        count = slabs.units(passes.partials, passes.applying)
        together = cdiv((self.formula.channels or 1) * count, extent(self.space.kept))  # GRN needs whole samples
        fitting = int((config["kilobytes"] << 10) / (int(self._passing_bytes) * together / count) + 0.25) * together
        return fitting if fitting < count else 0

    def _passes(self, config: Config, schedule: Schedule) -> _Passes:
        space = self.space
        if config.algorithm == "split" and self._hands_on_sum:
            space = space.adding("early_sum", space.views["sum"], [dim.strides["sum"] for dim in space.dims])
        partials = moments.Partials.of(space, self.formula, _split_of(config), schedule, self._slabs(config))
        applying = _second_pass(partials.space, _cut_of(config))
        may_merge = config["fuse"] and partials.space.views.keys().isdisjoint(STATISTICS)
        merge = merged.plan(applying, self.formula, partials.parts) if may_merge else None
        if merge and merge.GROUPS.value:
            applying = _second_pass(self._with_statistics(partials.space, schedule), _cut_of(config))
        return _Passes(partials, applying, merge)

    def _with_statistics(self, space: Space, schedule: Schedule) -> Space:
        """In scratch memory, where the call has no place for them."""
        for role in ("centre", "spread")[not self.formula.has_centre :]:
            if role not in space.views:
                buffer = schedule.allocate((extent(space.kept),), self.formula.compute_dtype(space))
                space = space.adding(role, buffer, [dim.strides["partial_spread"] for dim in space.dims])
        return space


def _second_pass(space: Space, cut: apply.Cut) -> Layout:
    if "early_sum" in space.views:
        space = space.only(space.views.keys() - {*PROLOGUE, "sum"})
        space = replace(space, views={**space.views, "x": space.views["early_sum"]})
    return apply.layout(space, cut)


def _with_cut(config: Config, cut: apply.Cut) -> Config:
    return config.but(**{f"apply_{knob}": value for knob, value in vars(cut).items()})


def _split_of(config: Config) -> moments.Split:
    return moments.Split(config["rows"], config["cols"], config["warps"], config["waves"], config["stages"])


def _cut_of(config: Config) -> apply.Cut:
    return apply.Cut(config["apply_sheet"], config["apply_rows"], config["apply_cols"], config["apply_warps"])
