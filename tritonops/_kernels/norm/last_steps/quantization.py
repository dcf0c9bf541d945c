"""Quantization, as a last step: the scales of a tile's blocks or rows, and its codes, `encode(y / scales)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._core.geometry import View
from ...._core.quantized import E4M3, FLOAT4, LEAST_E8M0_SCALE, TOPS, Format
from ...._core.target import Target
from ...common.axes import Constant, constants
from ..shared.formula import LastStep
from ..shared.statistics import peaks
from ..shared.tiles import Operands, Tile, Tiling, locate_coarse, store
from .encoding import Encoding, bits_of, encode, float_of
from .swizzle import Swizzle, clear_padding, store_swizzled

_MOST_NVFP4_SCALE, _MOST_E8M0_SCALE = tl.constexpr(TOPS[E4M3]), tl.constexpr(1 / LEAST_E8M0_SCALE)
_LIFT = tl.constexpr(2.0**24)  # makes any denormal float32 a normal one


class QuantizationArgs(NamedTuple):
    encoding: Encoding
    swizzle: Swizzle | tuple[()]  # or empty: Triton 3.6 cannot ask `is None` of a tuple that holds a None
    least_scale: float
    BLOCK: Constant  # 0 for the whole row
    POWER_OF_TWO: Constant
    NVFP4: Constant
    SATURATES: Constant
    DENORMAL: Constant  # whether a scale can be
    HOLDS_ROW: Constant  # whether the scale is a row's, and all its tiles are at hand


@dataclass(frozen=True)
class Quantization(LastStep):
    format: Format
    rows: int
    swizzled_scales: View | None

    @property
    def least_cols(self) -> int:
        return self.format.block or (2 if self.format.dtype == FLOAT4 else 1)

    @property
    def is_by_row(self) -> bool:
        """Whether it computes one scale for each row."""
        return self.format.block is None and self.format.scales_dtype is not None

    def argument(self, target: Target, length: int, is_streamed: bool) -> QuantizationArgs:
        format, flat = self.format, self.swizzled_scales
        return QuantizationArgs(
            Encoding.of(format.dtype, target),
            Swizzle.of(self.rows, format.blocks(length), flat) if flat else (),
            format.least_scale,
            **constants(BLOCK=format.block or 0, POWER_OF_TWO=format.power_of_two, NVFP4=format.is_nvfp4),
            **constants(SATURATES=format.saturates, DENORMAL=format.least_scale < torch.finfo(torch.float32).tiny),
            HOLDS_ROW=tl.constexpr(self.is_by_row and not is_streamed),
        )


@triton.jit
def load_scale(tensors: Operands) -> tl.tensor:
    """The one that the call gives for the whole tensor."""
    scale = 1.0
    if tensors.static_scale is not None:
        scale = tl.load(tensors.static_scale)
    return scale


@triton.jit
def store_quantized(
    tensors: Operands, tiling: Tiling, tiles: tl.tuple, ys: tl.tuple, scale: tl.tensor, quantization: QuantizationArgs
) -> None:
    """`scale` is the tensor's, or from `streamed` that of each row."""
    if quantization.HOLDS_ROW:
        scale = scale_rows(tensors, tiling, tiles[0], peaks(ys, tiles, 0.0), quantization)
    for k in tl.static_range(len(ys)):
        y = ys[k].to(tl.float32)
        if quantization.BLOCK > 0:
            y = _scale_blocks(tensors, tiling, tiles[k], y, 1.0 / scale, quantization)
        else:
            y = _divided(y, 1.0, scale, quantization)
        _store_codes(tensors, tiling, tiles[k], encode(y, quantization.encoding))
    if len(quantization.swizzle) > 0:
        if tiles[0].start == 0:  # once, even where `streamed` takes many steps
            clear_padding(tensors, tiling, tiles[0], quantization.swizzle)


@triton.jit
def scale_rows(
    tensors: Operands, tiling: Tiling, tile: Tile, magnitudes: tl.tensor, quantization: QuantizationArgs
) -> tl.tensor:
    """Stores and returns each row's scale, given the `peaks` of all its tiles."""
    scales = _scales(magnitudes, 1.0, quantization)[:, None]
    store(tensors.scales, tiling.strides.scales, tiling, tile, _as_stored(scales, tensors.scales, quantization))
    return scales


@triton.jit
def _scale_blocks(
    tensors: Operands, tiling: Tiling, tile: Tile, y: tl.tensor, inverse: tl.tensor, quantization: QuantizationArgs
) -> tl.tensor:
    """Stores the scales of a tile's blocks, and divides it by them. `inverse` is 1 over the tensor's scale."""
    BLOCK: tl.constexpr = quantization.BLOCK
    SHAPE: tl.constexpr = (tiling.ROWS, tiling.COLS // BLOCK, BLOCK)
    scales = _scales(tl.reshape(tl.where(tile.valid, tl.abs(y), 0.0), SHAPE), inverse, quantization)
    stored = _as_stored(scales, tensors.scales, quantization)
    if len(quantization.swizzle) == 0:
        pointers, mask = locate_coarse(tensors.scales, tiling.strides.scales, tiling, tile, BLOCK)
        tl.store(pointers, stored, mask)
    else:
        block = tl.arange(0, tiling.COLS // BLOCK)[None, :] + tile.start // BLOCK
        store_swizzled(tensors, tiling, tile, block, stored, quantization.swizzle.BLOCKS, quantization.swizzle)
    return tl.reshape(_divided(tl.reshape(y, SHAPE), inverse, scales[:, :, None], quantization), y.shape)


@triton.jit
def _scales(magnitudes: tl.tensor, inverse: tl.tensor, quantization: QuantizationArgs) -> tl.tensor:
    """One for the last axis. `tl.max` drops NaN, but as integers the magnitudes keep their order, with NaN on top."""
    peak = float_of(tl.max(bits_of(magnitudes), -1))
    least = tl.cast(quantization.least_scale, tl.float32)
    if quantization.NVFP4:
        scales = peak * (inverse * (1.0 / quantization.encoding.TOP))
        scales = tl.clamp(scales, least, _MOST_NVFP4_SCALE, propagate_nan=tl.PropagateNan.ALL)
        bits = bits_of(scales)  # to three bits of fraction, ties to even
        scales = tl.where(scales == scales, float_of(bits + 0x7FFFF + (bits >> 20 & 1) & 0x7FF00000), scales)
    else:
        scales = tl.maximum(peak * (1.0 / quantization.encoding.TOP), least, propagate_nan=tl.PropagateNan.ALL)
        if quantization.SATURATES:
            scales = tl.minimum(scales, _MOST_E8M0_SCALE, propagate_nan=tl.PropagateNan.ALL)
        if quantization.POWER_OF_TWO & quantization.DENORMAL:
            scales = tl.where(scales < 1.0, _rounded_up(scales * _LIFT) * (1.0 / _LIFT), _rounded_up(scales))
        elif quantization.POWER_OF_TWO:
            scales = _rounded_up(scales)
    return scales


@triton.jit
def _rounded_up(scales: tl.tensor) -> tl.tensor:
    """To a power of two: any fraction carries into the exponent."""
    return tl.where(scales == scales, float_of(bits_of(scales) + 0x7FFFFF & 0x7F800000), scales)


@triton.jit
def _divided(y: tl.tensor, inverse: tl.tensor, scales: tl.tensor, quantization: QuantizationArgs) -> tl.tensor:
    """`y * inverse / scales`, with one division for each scale."""
    if quantization.SATURATES:
        scales = tl.where(scales == quantization.least_scale, 1.0, scales)
    elif quantization.DENORMAL:  # whose inverse would be infinite
        lift = tl.where(scales < 1.0, _LIFT, 1.0)
        y, scales = y * lift, scales * lift
    return y * (inverse / scales)


@triton.jit
def _as_stored(scales: tl.tensor, pointer: tl.tensor, quantization: QuantizationArgs) -> tl.tensor:
    """Both kinds of float8 scales are a float32's leading bits, since they have been rounded already."""
    if quantization.NVFP4:  # float8_e4m3fn, whose exponent has a bias of 7 in place of 127
        scales = tl.where(scales == scales, (bits_of(scales) >> 20) - (120 << 3), 0x7F).to(tl.uint8)
    elif pointer.dtype.element_ty == tl.uint8:  # float8_e8m0fnu
        scales = (bits_of(scales) >> 23).to(tl.uint8)
    return scales


@triton.jit
def _store_codes(tensors: Operands, tiling: Tiling, tile: Tile, codes: tl.tensor) -> None:
    if codes.shape[1] == tiling.COLS:
        store(tensors.y, tiling.strides.y, tiling, tile, codes)
    else:
        pointers, mask = locate_coarse(tensors.y, tiling.strides.y, tiling, tile, 2)
        tl.store(pointers, codes, mask)
