"""The end of `resident` and of `streamed`: from tiles and their statistics to stored results."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...._core.target import Target
from ...common.axes import Constant
from ..shared.formula import FormulaArgs, LastStep, epilogue, load_parameters
from ..shared.tiles import Operands, Tile, Tiling, await_loads, side_by_side, store
from .quantization import Quantization, QuantizationArgs, load_scale, store_quantized
from .rotation import Rotation, RotationArgs, load_angles, store_rotated, tiles_by_pieces


class LastStepArgs(NamedTuple):
    """A `LastStep` as kernels take it. With neither, the result is only stored."""

    rotation: RotationArgs | None
    quantization: QuantizationArgs | None
    SCALES_ROWS: Constant  # whether a row's peak must be known before any of it is stored

    @classmethod
    def of(cls, step: LastStep, target: Target, length: int, cols: int, step_cols: int | None = None) -> LastStepArgs:
        """For tiles of `cols` columns that cover a row, or that walk each of its pieces `step_cols` at a time."""
        return cls(
            step.argument(length, cols, step_cols) if isinstance(step, Rotation) else None,
            step.argument(target, length, bool(step_cols)) if isinstance(step, Quantization) else None,
            tl.constexpr(isinstance(step, Quantization) and step.is_by_row),
        )


class LastOperands(NamedTuple):
    """What the last step needs from memory."""

    cosines: tl.tuple  # of the rotated tiles
    sines: tl.tuple
    scale: tl.tensor  # that a quantized result is divided by, where it does not follow from the tiles at hand


@triton.jit
def place_tiles(
    tiling: Tiling, first: Tile, start: tl.tensor, RAGGED: tl.constexpr, last_step: LastStepArgs
) -> tl.tuple:
    """Those of one step along a row, from column `start`."""
    if last_step.rotation is not None:
        tiles = tiles_by_pieces(tiling, first, start, last_step.rotation)
    else:
        tiles = side_by_side(tiling, first, start, RAGGED)
    return tiles


@triton.jit
def load_last_operands(tensors: Operands, tiling: Tiling, tiles: tl.tuple, last_step: LastStepArgs) -> LastOperands:
    cosines, sines = (), ()
    if last_step.rotation is not None:
        cosines, sines = load_angles(tensors, tiling, tiles, last_step.rotation)
    return LastOperands(cosines, sines, load_scale(tensors))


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
    mean: tl.tensor, rstd: tl.tensor, parameters: tl.tuple, last_operands: LastOperands,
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
        if last_step.rotation is None and last_step.quantization is None:
            store(tensors.y, tiling.strides.y, tiling, tiles[k], ys[k])
    # These two need several tiles at once.
    if last_step.rotation is not None:
        store_rotated(tensors, tiling, tiles, ys, last_operands.cosines, last_operands.sines, last_step.rotation)
    if last_step.quantization is not None:
        store_quantized(tensors, tiling, tiles, ys, last_operands.scale, last_step.quantization)
