"""The problem behind every norm that measures its input, and the choice between its three algorithms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._core.geometry import VECTOR_BYTES, cdiv
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.space import Space, extent
from . import apply, moments, resident, streamed
from .formula import Formula
from .tiles import INPUTS, PARTIALS, STATISTICS

_FUSED_PARTS = 256  # per program of `apply`: beyond that a launch of its own merges them for less
_ALWAYS_RESIDENT = 16384  # contiguous elements: so short a row is done before a second launch could start


@dataclass(frozen=True)
class Reduction:
    """Statistics over the reduced dims, applied if the space has a `y`, and stored if it has a `centre` or `spread`."""

    space: Space
    formula: Formula
    tuning_sizes: Sizes

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        if target.batch_invariant:
            return self._invariant(target)
        space, enough = self.space, target.multiprocessors * 31 // 32
        groups, length = extent(space.kept), extent(space.reduced)
        held = resident.heuristic(space, self.formula, target.multiprocessors)
        tiny = groups * length * space.views["x"].dtype.itemsize < 1 << 20
        if held and ((tiny and length <= _ALWAYS_RESIDENT) or self._run_bytes() >= 2 * VECTOR_BYTES):
            programs = cdiv(groups, held["rows"])
            if (
                programs >= enough
                or (held["rows"] * length <= _ALWAYS_RESIDENT and (tiny or self._is_rows()))
                or not length
            ):
                return held
        looped = streamed.heuristic(space)
        if looped and cdiv(groups, looped["rows"]) >= 2 * enough and self._run_bytes() >= 2 * VECTOR_BYTES:
            return looped
        return self.split_heuristic(target) if length > 1 or held is None else held

    def split_heuristic(self, target: Target) -> Config:
        cut = apply.heuristic(self._applied(), target.multiprocessors) if "y" in self.space.views else None
        return _split_config(moments.heuristic(self.space, target), cut)

    def candidates(self, target: Target) -> Iterator[Config]:
        space = self.space
        groups, length = extent(space.kept), extent(space.reduced)
        held = list(resident.candidates(space, self.formula))
        yield from held
        if held and (best := self.heuristic(target)).algorithm == "resident":
            yield best.but(prefetch=0)
        plenty = held and cdiv(groups, max(config["rows"] for config in held)) >= 4 * target.multiprocessors
        if length > 8192 or (length > 64 and resident.is_across(space)):
            yield from streamed.candidates(space)
        if length > 64 and not (plenty and self._run_bytes() >= 2 * VECTOR_BYTES and length <= _ALWAYS_RESIDENT):
            yield from self.split_candidates(target)

    def split_candidates(self, target: Target) -> Iterator[Config]:
        """The two passes hardly affect each other, so each varies alone."""
        usual = self.split_heuristic(target)
        yield usual
        for split in moments.candidates(self.space, target):
            yield usual.but(**vars(split))
        if "y" in self.space.views:
            yield usual.but(fuse=0)
            for cut in apply.candidates(self._applied()):
                yield _split_config(moments.heuristic(self.space, target), cut)

    def build(self, config: Config, schedule: Schedule) -> None:
        space, formula = self.space, self.formula
        if config.algorithm == "resident":
            return resident.build(space, formula, config, schedule)
        if "y" in space.views:
            schedule.reread_bytes = sum(space.views[role].nbytes for role in INPUTS if role in space.views)
        if config.algorithm == "streamed":
            return streamed.build(space, formula, config, schedule)
        partials = moments.launch_partials(space, formula, split_of(config), schedule)
        if "y" not in space.views:
            return moments.launch_merge(partials, formula, schedule)
        cut = cut_of(config)
        if config["fuse"] and _can_merge_while_applying(partials, cut):
            return apply.launch(partials.space, formula, cut, schedule, partials.parts)
        space = partials.space
        for role in ("centre", "spread")[not formula.has_centre :]:
            if role not in space.views:
                buffer = schedule.allocate((extent(space.kept),), formula.compute_dtype(space))
                space = space.adding(role, buffer, space.group_strides())
        moments.launch_merge(replace(partials, space=space), formula, schedule)
        unused = (*PARTIALS, "running_mean", "running_var")
        return apply.launch(space.only(space.views.keys() - unused), formula, cut, schedule)

    def _invariant(self, target: Target) -> Config:
        """From one sample alone."""
        space = self.space
        is_narrow = moments.channel_run(space.sample, space.views["x"].dtype.itemsize) and extent(space.reduced) > 256
        return (None if is_narrow else resident.invariant(space, self.formula)) or self.split_heuristic(target)

    def _applied(self) -> Space:
        """The space as `apply` will see it, to choose its tile by."""
        return self.space.adding("spread", self.space.views["x"], self.space.group_strides())

    def _run_bytes(self) -> int:
        """Of the contiguous pieces in which a program that owns whole reductions would read them."""
        dims = self.space.only(["x"]).dims
        alone = len(dims) < 3 and not resident.is_across(self.space)  # then neighbouring rows fill the gaps
        return 2 * VECTOR_BYTES if alone else dims[0].size * self.space.views["x"].dtype.itemsize

    def _is_rows(self) -> bool:
        return len(self.space.only(["x"]).reduced) == 1 and not resident.is_across(self.space)


def _split_config(split: moments.Split, cut: apply.Cut | None) -> Config:
    second = {} if cut is None else {"fuse": 1} | {f"apply_{knob}": value for knob, value in vars(cut).items()}
    return Config.of("split", **vars(split), **second)


def split_of(config: Config) -> moments.Split:
    return moments.Split(config["rows"], config["cols"], config["warps"], config["waves"], config["stages"])


def cut_of(config: Config) -> apply.Cut:
    return apply.Cut(config["apply_sheet"], config["apply_rows"], config["apply_cols"], config["apply_warps"])


def _can_merge_while_applying(partials: moments.Partials, cut: apply.Cut) -> bool:
    strides = apply.layout(partials.space, cut).strides.partial_spread
    one_group = not (strides.has_rows or strides.has_cols)
    return one_group and partials.count <= _FUSED_PARTS and not partials.space.views.keys() & STATISTICS
