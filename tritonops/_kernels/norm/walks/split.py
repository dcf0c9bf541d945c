"""Reductions that are split over the GPU: a first pass for the statistics, and a second that applies them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...._core.fused import EPILOGUE, PROLOGUE
from ...._core.geometry import cdiv
from ...._core.schedule import Config, Schedule
from ...._core.symbolic import is_symbolic, known
from ...common.space import Space, extent
from ..shared.formula import Formula
from ..shared.layout import Layout
from ..shared.tiles import INPUTS, PARTIALS, STATISTICS
from . import apply, merged, moments, response, slabs


@dataclass(frozen=True)
class Passes:
    partials: moments.Partials
    applying: Layout
    merge: merged.Merge | None


@dataclass(frozen=True)
class TwoPasses:
    """The algorithms "split" and "slabs". A space with no `y` has no second pass."""

    space: Space
    formula: Formula

    def build(self, config: Config, schedule: Schedule) -> None:
        space, formula = self.space, self.formula
        if "y" not in space.views:
            partials = moments.Partials.of(space, formula, _split_of(config), schedule)
            partials.launch(schedule)
            return moments.launch_merge(partials, partials.space, schedule)
        if config.algorithm == "slabs" and is_symbolic(self.second_pass_bytes):
            config = replace(config, algorithm="split")  # a graph has a fixed number of launches
        passes, apply_tile = self.passes(config, schedule), apply_tile_of(config)
        partials, terms = passes.partials, formula.argument(space, schedule.target)
        if config.algorithm == "slabs" and passes.merge:
            per_slab, tickets = self.per_slab(config, passes), bool(config["tickets"])
            return slabs.launch(partials, passes.applying, passes.merge, per_slab, tickets, schedule)
        schedule.reread_bytes = self.reread_bytes
        partials.launch(schedule)
        if passes.merge:
            return apply.launch(passes.applying, terms, apply_tile.warps, schedule, passes.merge)
        space = self._with_statistics(partials.space, schedule)
        (response.launch_merge if formula.channels else moments.launch_merge)(partials, space, schedule)
        space = space.only(space.views.keys() - {*PARTIALS, "running_mean", "running_var"})
        return apply.launch(_second_pass(space, apply_tile), terms, apply_tile.warps, schedule)

    @property
    def read_bytes(self) -> int:
        return sum(self.space.views[role].nbytes for role in INPUTS if role in self.space.views)

    @property
    def _stores_sum_early(self) -> bool:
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
    def reread_bytes(self) -> int:
        return self.space.views["sum"].nbytes if self._stores_sum_early else self.read_bytes

    @property
    def second_pass_bytes(self) -> int:
        return sum(view.nbytes for view in self.space.views.values())

    def slabs(self, config: Config) -> int:
        return cdiv(int(self.second_pass_bytes), config["kilobytes"] << 10) if config.algorithm == "slabs" else 1

    def per_slab(self, config: Config, passes: Passes) -> int:
        """How many of `slabs.units` make a slab. 0 if not even one fits."""
        count = slabs.units(passes.partials, passes.applying)
        together = cdiv((self.formula.channels or 1) * count, extent(self.space.kept))  # GRN needs whole samples
        fitting = int((config["kilobytes"] << 10) / (int(self.second_pass_bytes) * together / count) + 0.25) * together
        return fitting if fitting < count else 0

    def passes(self, config: Config, schedule: Schedule, share: int | None = None) -> Passes:
        space, share = self.space, share or (merged.LEAST_SHARE if config.algorithm == "slabs" else merged.SHARE)
        if config.algorithm == "split" and self._stores_sum_early:
            space = space.adding("early_sum", space.views["sum"], [dim.strides["sum"] for dim in space.dims])
        partials = moments.Partials.of(space, self.formula, _split_of(config), schedule, self.slabs(config))
        applying = _second_pass(partials.space, apply_tile_of(config))
        may_merge = config["fuse"] and partials.space.views.keys().isdisjoint(STATISTICS)
        merge = merged.plan(applying, self.formula, partials.parts, share) if may_merge else None
        if merge and merge.GROUPS.value:
            applying = _second_pass(self._with_statistics(partials.space, schedule), apply_tile_of(config))
        return Passes(partials, applying, merge)

    def _with_statistics(self, space: Space, schedule: Schedule) -> Space:
        """In scratch memory, where the call has no place for them."""
        for role in ("mean", "var")[not self.formula.has_mean :]:
            if role not in space.views:
                buffer = schedule.allocate((extent(space.kept),), self.formula.compute_dtype(space))
                space = space.adding(role, buffer, [dim.strides["partial_var"] for dim in space.dims])
        return space


def _second_pass(space: Space, apply_tile: apply.ApplyTile) -> Layout:
    if "early_sum" in space.views:
        space = space.only(space.views.keys() - {*PROLOGUE, "sum"})
        space = replace(space, views={**space.views, "x": space.views["early_sum"]})
    return apply.layout(space, apply_tile)


def with_apply_tile(config: Config, apply_tile: apply.ApplyTile) -> Config:
    return config.but(**{f"apply_{knob}": value for knob, value in vars(apply_tile).items()})


def _split_of(config: Config) -> moments.Split:
    return moments.Split(config["rows"], config["cols"], config["warps"], config["waves"], config["stages"])


def apply_tile_of(config: Config) -> apply.ApplyTile:
    return apply.ApplyTile(config["apply_sheet"], config["apply_rows"], config["apply_cols"], config["apply_warps"])
