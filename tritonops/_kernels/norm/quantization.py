"""Quantization, as a last step: `round(clamp(y / scales, -top, top))`, and the scales themselves.

Kernels see the result as bytes, since Triton refuses even a pointer to a float8 that the GPU cannot convert to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.quantized import LEAST_PEAK, TOPS
from ..._core.target import INTERPRETING, Target
from ..common.axes import Constant, constants
from .last_step import LastStep, LastStepArgs, row_tiles
from .statistics import peaks
from .tiles import Operands, Tile, Tiling, load, locate_coarse, store

_FLOAT8 = {torch.float8_e4m3fn: (tl.float8e4nv, 3, 7), torch.float8_e5m2: (tl.float8e5, 2, 15)}
_COMPILED = tl.constexpr(not INTERPRETING)  # the interpreter's conversion to float8 rounds wrongly
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)


@dataclass(frozen=True)
class Quantization(LastStep):
    dtype: torch.dtype
    block: int | None  # columns that share a scale; None for the whole row
    power_of_two: bool
    is_static: bool  # whether the call gives the one scale

    @property
    def least_cols(self) -> int:
        return self.block or 1

    def argument(self, target: Target, length: int, cols: int, step_cols: int | None = None) -> LastStepArgs:
        float8, fraction_bits, bias = _FLOAT8.get(self.dtype, (tl.int8, 0, 0))
        by_row = not (self.block or self.is_static)
        options = QuantizationArgs(
            **constants(DTYPE=float8, TOP=TOPS[self.dtype], FRACTION_BITS=fraction_bits, BIAS=bias),
            **constants(NATIVE=target.converts_to_float8, BLOCK=self.block or 0, POWER_OF_TWO=self.power_of_two),
            HOLDS_ROW=tl.constexpr(by_row and not step_cols),
        )
        reduce_peaks, walk = scale_rows if by_row and step_cols else None, constants(STEPS=0, BY_TILE=False)
        return LastStepArgs(options, row_tiles, load_scale, store_quantized, reduce_peaks, **walk)


class QuantizationArgs(NamedTuple):
    """A `Quantization` as kernels take it."""

    DTYPE: Constant
    TOP: Constant
    FRACTION_BITS: Constant
    BIAS: Constant  # of the exponent
    NATIVE: Constant  # whether the GPU has an instruction that rounds to nearest even and saturates
    BLOCK: Constant  # 0 for the whole row
    POWER_OF_TWO: Constant
    HOLDS_ROW: Constant  # whether the scale is a row's, and all its tiles are at hand


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _scales(magnitudes: tl.tensor, quantization: QuantizationArgs) -> tl.tensor:
    """One for the last axis. `tl.max` drops NaN, but as bits the magnitudes keep their order, with NaN on top."""
    peak = _float(tl.max(_bits(magnitudes), -1))
    scales = tl.maximum(peak, _LEAST_PEAK, propagate_nan=tl.PropagateNan.ALL) * (1.0 / quantization.TOP)
    if quantization.POWER_OF_TWO:  # any fraction carries into the exponent
        scales = tl.where(scales == scales, _float(_bits(scales) + 0x7FFFFF & 0x7F800000), scales)
    return scales


@triton.jit
def _as_stored(scales: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """A float8_e8m0fnu is the exponent of a float32."""
    return (_bits(scales) >> 23).to(tl.uint8) if pointer.dtype.element_ty == tl.uint8 else scales


@triton.jit
def scale_rows(
    tensors: Operands, tiling: Tiling, tile: Tile, magnitudes: tl.tensor, quantization: QuantizationArgs
) -> tl.tensor:
    """Stores and returns each row's scale, given the `peaks` of all its tiles."""
    scales = _scales(magnitudes, quantization)[:, None]
    store(tensors.scales, tiling.strides.scales, tiling, tile, _as_stored(scales, tensors.scales))
    return scales


@triton.jit
def _float8_by_integers(x: tl.tensor, quantization: QuantizationArgs) -> tl.tensor:
    """The bits that the GPU's own conversion gives."""
    LEAST: tl.constexpr = (
        128 - quantization.BIAS
    )  # float32's exponent for the least normal number, and so for denormal ones
    magnitude = tl.minimum(tl.abs(x), quantization.TOP)
    exponent = tl.maximum(_bits(magnitude) >> 23, LEAST)
    # Added to a number whose last bit is worth one step of the format, a magnitude is rounded to whole steps.
    large = exponent + (23 - quantization.FRACTION_BITS) << 23
    code = (exponent - LEAST << quantization.FRACTION_BITS) + _bits(magnitude + _float(large)) - large
    return tl.where(x == x, code | _bits(x) >> 24 & 0x80, 0x7F).to(tl.int8)


@triton.jit
def encode(x: tl.tensor, quantization: QuantizationArgs) -> tl.tensor:
    """To the nearest of the format's values, ties to even. int8 has no NaN, and takes 0 for it."""
    if quantization.DTYPE == tl.int8:  # the last bit of 1.5 * 2^23 is worth 1, and its last byte is 0
        clamped = tl.where(x == x, tl.minimum(tl.maximum(x, -quantization.TOP), quantization.TOP), 0.0)
        code = _bits(clamped + 12582912.0).to(tl.int8)
    elif _COMPILED & quantization.NATIVE:
        code = x.to(quantization.DTYPE).to(tl.int8, bitcast=True)
    else:
        code = _float8_by_integers(x, quantization)
    return code


@triton.jit
def quantize(
    tensors: Operands, tiling: Tiling, quantization: QuantizationArgs, tile: Tile, y: tl.tensor, scales: tl.tensor
) -> tl.tensor:
    """A tile's bytes, by the `scales` of its rows. Blocks have scales of their own instead, which are stored."""
    y = y.to(tl.float32)
    if quantization.BLOCK > 0:
        BLOCKS: tl.constexpr = (tiling.ROWS, tiling.COLS // quantization.BLOCK, quantization.BLOCK)
        scales = _scales(tl.reshape(tl.where(tile.valid, tl.abs(y), 0.0), BLOCKS), quantization)
        pointers, mask = locate_coarse(tensors.scales, tiling.strides.scales, tiling, tile, quantization.BLOCK)
        tl.store(pointers, _as_stored(scales, tensors.scales), mask)
        y = tl.reshape(tl.reshape(y, BLOCKS) * (1.0 / scales)[:, :, None], y.shape)
    else:
        y *= 1.0 / scales
    return encode(y, quantization)


@triton.jit
def load_scale(tensors: Operands, tiling: Tiling, tiles: tl.tuple, quantization: QuantizationArgs) -> tl.tensor:
    return load(tensors.static_scale, tiling.strides.static_scale, tiling, tiles[0])


@triton.jit
def store_quantized(
    tensors: Operands, tiling: Tiling, tiles: tl.tuple, ys: tl.tuple, FIRST: tl.constexpr, scales: tl.tensor,
    quantization: QuantizationArgs,
) -> None:  # fmt: skip
    if quantization.HOLDS_ROW:
        scales = scale_rows(tensors, tiling, tiles[0], peaks(ys, tiles, 0.0), quantization)
    for k in tl.static_range(FIRST, len(ys)):
        store(
            tensors.y,
            tiling.strides.y,
            tiling,
            tiles[k],
            quantize(tensors, tiling, quantization, tiles[k], ys[k], scales),
        )
