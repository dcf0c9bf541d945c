"""Instance norm's running statistics, which follow the batch's average of every instance's own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from ..._core.geometry import View
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.dependent import await_previous
from ..common.space import Dim, extent, leading
from .formula import Terms
from .reduction import Reduction
from .statistics import publish
from .tiles import Layout, Operands, Tiling, load, place

_CHANNELS, _SAMPLES = 32, 16


@triton.jit
def update_running(t: Operands, at: Operands, g: Tiling, f: Terms, elements: tl.tensor) -> None:
    """The instances' means and variances come as one partial result for each sample."""
    batch, row, _ = place(g)
    await_previous(g.OVERLAP)
    samples = g.cols.times * g.cols.unit
    mean, var = tl.full((g.ROWS, g.COLS), 0, f.DTYPE), tl.full((g.ROWS, g.COLS), 0, f.DTYPE)
    for start in range(0, samples, g.COLS):
        valid = start + tl.arange(0, g.COLS)[None, :] < samples
        mean += tl.where(valid, load(t.partial_centre, at.partial_centre, g, batch, row, start, True).to(f.DTYPE), 0.0)
        var += tl.where(valid, load(t.partial_spread, at.partial_spread, g, batch, row, start, True).to(f.DTYPE), 0.0)
    mean, var = tl.sum(mean, 1, keep_dims=True) / samples, tl.sum(var, 1, keep_dims=True) / samples
    publish(t, at, g, f, batch, row, mean, var, elements)


@dataclass(frozen=True)
class TrackedInstances:
    """`norm` has the slots "mean" and "var" as its centre and spread, to be replaced by scratch memory."""

    norm: Reduction
    running_mean: View
    running_var: View

    def sizes(self) -> Sizes:
        return self.norm.sizes()

    def heuristic(self, target: Target) -> Config:
        return self.norm.heuristic(target)

    def candidates(self, target: Target) -> Iterator[Config]:
        return self.norm.candidates(target)

    def build(self, config: Config, schedule: Schedule) -> None:
        space, formula = self.norm.space, self.norm.formula
        samples, channels = space.views["centre"].shape[:2]
        mean, var = (schedule.allocate((samples, channels), formula.compute_dtype(space)) for _ in range(2))
        stored = replace(space, views={**space.views, "centre": mean, "spread": var})
        replace(self.norm, space=stored).build(config, schedule)

        views = {"partial_centre": mean, "partial_spread": var}
        views |= {"running_mean": self.running_mean, "running_var": self.running_var}
        by_channel = Dim(channels, {role: view.strides[-1] for role, view in views.items()}, True, False)
        by_sample = Dim(samples, {role: channels * role.startswith("partial") for role in views}, False, True)
        rows, batch = leading([by_channel], _CHANNELS if channels > 1 else 1)
        tiles = Layout(views, batch, rows, [by_sample], _CHANNELS if rows else 1, _SAMPLES)
        tiles.launch(schedule, update_running, formula.argument(space), extent(space.reduced), warps=4)
