"""The end of `resident` and of `streamed`: from tiles and their statistics to stored results."""

from __future__ import annotations

import triton
import triton.language as tl

from .formula import FormulaArgs, epilogue, load_parameters
from .last_step import LastStepArgs
from .tiles import Operands, Tiling, await_loads, store


@triton.jit
def prefetch(tensors: Operands, tiling: Tiling, tiles: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """The parameters of the first COUNT tiles."""
    parameters = ()
    for k in tl.static_range(COUNT):
        parameters += (load_parameters(tensors, tiling, tiles[k]),)
    return parameters


@triton.jit
def finish(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, last_step: LastStepArgs, tiles: tl.tuple, sums: tl.tuple,
    mean: tl.tensor, rstd: tl.tensor, parameters: tl.tuple, loaded: tl.tuple,
) -> None:  # fmt: skip
    """Applies the epilogue and the last step to each tile, and stores the result and the prologue's sum.

    `parameters` are those that were prefetched. The rest are loaded as earlier tiles free their registers.
    """
    ys = ()
    for k in tl.static_range(len(tiles)):
        if len(parameters) < len(tiles):
            parameters += (load_parameters(tensors, tiling, tiles[len(parameters)]),)
        ys += (epilogue(tensors, formula, sums[k], mean, rstd, parameters[k]),)
        await_loads(tiling)
        store(tensors.sum, tiling.strides.sum, tiling, tiles[k], sums[k])
        if last_step.BY_TILE | (k + 1 == len(tiles)):
            last_step.store(tensors, tiling, tiles, ys, k if last_step.BY_TILE else 0, loaded, last_step.options)
