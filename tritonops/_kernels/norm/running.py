"""Instance norm's running statistics, which follow the batch's average of every instance's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from ..._core.geometry import View
from ..._core.schedule import Config, Schedule
from ..common.axes import decode
from ..common.epilogue import real, value_of
from ..common.ordering import await_previous
from ..common.space import Dim, extent, leading
from .problems import Reduction
from .shared.formula import FormulaArgs
from .shared.layout import Layout
from .shared.statistics import store_statistics
from .shared.tiles import Operands, Tiling, first_tile, load, moved

_CHANNELS, _SAMPLES = 32, 16


@triton.jit
def tritonops_update_running(tensors: Operands, tiling: Tiling, formula: FormulaArgs, elements: tl.tensor) -> None:
    """The instances' means and variances come as one partial result for each sample."""
    first, samples = first_tile(tiling, tl.program_id(0)), decode(tiling.cols, tiling.INDEX)
    await_previous(tiling.DEPENDENT)
    mean = tl.full((tiling.ROWS, tiling.COLS), 0, formula.DTYPE)
    var = tl.zeros_like(mean)
    for start in range(0, samples, tiling.COLS):
        tile = moved(tiling, first, 0, start, True)
        mean += tl.where(tile.valid, load(tensors.partial_mean, tiling.strides.partial_mean, tiling, tile), 0.0)
        var += tl.where(tile.valid, load(tensors.partial_var, tiling.strides.partial_var, tiling, tile), 0.0)
    mean, var = tl.sum(mean, 1, keep_dims=True) / samples, tl.sum(var, 1, keep_dims=True) / samples
    store_statistics(tensors, tiling, formula, first, mean, var, value_of(elements, formula.DTYPE))


@dataclass(frozen=True)
class TrackedInstances(Reduction):
    """Its space has stand-ins as its `mean` and `var`, which `build` replaces by scratch memory."""

    running: Mapping[str, View]  # the mean and the variance, by role

    def build(self, config: Config, schedule: Schedule) -> None:
        space, formula = self.space, self.formula
        samples, channels = space.views["mean"].shape[:2]
        mean, var = (schedule.allocate((samples, channels), formula.compute_dtype(space)) for _ in range(2))
        stored = replace(space, views={**space.views, "mean": mean, "var": var})
        Reduction(stored, formula, self.sizes).build(config, schedule)

        views = {"partial_mean": mean, "partial_var": var, **self.running}
        by_channel = Dim(channels, {role: view.strides[-1] for role, view in views.items()}, True, False)
        by_sample = Dim(samples, {role: channels * role.startswith("partial") for role in views}, False, True)
        rows, batch = leading([by_channel], _CHANNELS if channels > 1 else 1)
        tiles = Layout(views, batch, rows, [by_sample], _CHANNELS if rows else 1, _SAMPLES)
        terms, elements = formula.argument(space, schedule.target), real(extent(space.reduced), mean.dtype)
        tiles.launch(schedule, tritonops_update_running, terms, elements, warps=4)
