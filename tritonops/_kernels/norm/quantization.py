"""Quantization, as a step after the epilogue: `round(clamp(y / scales, -top, top))`, and the scales themselves.

Kernels see the result as bytes, since Triton refuses even a pointer to a float8 that the GPU cannot convert to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.quantized import LEAST_PEAK, TOPS
from ..._core.target import INTERPRETING, Target
from ..common.axes import constants
from .tiles import Operands, Tile, Tiling, locate_coarse, store

_FLOAT8 = {torch.float8_e4m3fn: (tl.float8e4nv, 3, 7), torch.float8_e5m2: (tl.float8e5, 2, 15)}
_COMPILED = tl.constexpr(not INTERPRETING)  # the interpreter's conversion to float8 rounds wrongly
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)


@dataclass(frozen=True)
class Quantization:
    dtype: torch.dtype
    block: int | None  # columns that share a scale; None for the whole row
    power_of_two: bool

    def argument(self, target: Target) -> Format:
        float8, fraction_bits, bias = _FLOAT8.get(self.dtype, (tl.int8, 0, 0))
        return Format(
            **constants(DTYPE=float8, TOP=TOPS[self.dtype], FRACTION_BITS=fraction_bits, BIAS=bias),
            **constants(NATIVE=target.converts_to_float8, BLOCK=self.block or 0, POWER_OF_TWO=self.power_of_two),
        )


class Format(NamedTuple):
    """A `Quantization` as kernels take it."""

    DTYPE: Any
    TOP: Any
    FRACTION_BITS: Any
    BIAS: Any  # of the exponent
    NATIVE: Any  # whether the GPU has an instruction that rounds to nearest even and saturates
    BLOCK: Any  # 0 for the whole row
    POWER_OF_TWO: Any


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def peaks(ys: tl.tuple, tiles: tl.tuple, so_far: tl.tensor) -> tl.tensor:
    """The largest magnitude in each lane of some tiles."""
    for k in tl.static_range(len(tiles)):
        magnitude = tl.where(tiles[k].valid, tl.abs(ys[k].to(tl.float32)), 0.0)
        so_far = tl.maximum(so_far, magnitude, propagate_nan=tl.PropagateNan.ALL)
    return so_far


@triton.jit
def _scales(magnitudes: tl.tensor, form: Format) -> tl.tensor:
    """One for the last axis. `tl.max` drops NaN, but as bits the magnitudes keep their order, with NaN on top."""
    peak = _float(tl.max(_bits(magnitudes), -1))
    scales = tl.maximum(peak, _LEAST_PEAK, propagate_nan=tl.PropagateNan.ALL) * (1.0 / form.TOP)
    if form.POWER_OF_TWO:  # any fraction carries into the exponent
        scales = tl.where(scales == scales, _float(_bits(scales) + 0x7FFFFF & 0x7F800000), scales)
    return scales


@triton.jit
def _as_stored(scales: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """A float8_e8m0fnu is the exponent of a float32."""
    return (_bits(scales) >> 23).to(tl.uint8) if pointer.dtype.element_ty == tl.uint8 else scales


@triton.jit
def scale_rows(tensors: Operands, tiling: Tiling, form: Format, tile: Tile, magnitudes: tl.tensor) -> tl.tensor:
    """Stores and returns each row's scale, given the `peaks` of all its tiles."""
    scales = _scales(magnitudes, form)[:, None]
    store(tensors.scales, tiling.strides.scales, tiling, tile, _as_stored(scales, tensors.scales))
    return scales


@triton.jit
def _float8_by_integers(x: tl.tensor, form: Format) -> tl.tensor:
    """The bits that the GPU's own conversion gives."""
    LEAST: tl.constexpr = 128 - form.BIAS  # float32's exponent for the least normal number, and so for denormal ones
    magnitude = tl.minimum(tl.abs(x), form.TOP)
    exponent = tl.maximum(_bits(magnitude) >> 23, LEAST)
    # Added to a number whose last bit is worth one step of the format, a magnitude is rounded to whole steps.
    large = exponent + (23 - form.FRACTION_BITS) << 23
    code = (exponent - LEAST << form.FRACTION_BITS) + _bits(magnitude + _float(large)) - large
    return tl.where(x == x, code | _bits(x) >> 24 & 0x80, 0x7F).to(tl.int8)


@triton.jit
def encode(x: tl.tensor, form: Format) -> tl.tensor:
    """To the nearest of the format's values, ties to even. int8 has no NaN, and takes 0 for it."""
    if form.DTYPE == tl.int8:  # the last bit of 1.5 * 2^23 is worth 1, and its last byte is 0
        clamped = tl.where(x == x, tl.minimum(tl.maximum(x, -form.TOP), form.TOP), 0.0)
        code = _bits(clamped + 12582912.0).to(tl.int8)
    elif _COMPILED & form.NATIVE:
        code = x.to(form.DTYPE).to(tl.int8, bitcast=True)
    else:
        code = _float8_by_integers(x, form)
    return code


@triton.jit
def quantize(tensors: Operands, tiling: Tiling, form: Format, tile: Tile, y: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """A tile's bytes, by the `scales` of its rows. Blocks have scales of their own instead, which are stored."""
    y = y.to(tl.float32)
    if form.BLOCK > 0:
        BLOCKS: tl.constexpr = (tiling.ROWS, tiling.COLS // form.BLOCK, form.BLOCK)
        scales = _scales(tl.reshape(tl.where(tile.valid, tl.abs(y), 0.0), BLOCKS), form)
        pointers, mask = locate_coarse(tensors.scales, tiling.strides.scales, tiling, tile, form.BLOCK)
        tl.store(pointers, _as_stored(scales, tensors.scales), mask)
        y = tl.reshape(tl.reshape(y, BLOCKS) * (1.0 / scales)[:, :, None], y.shape)
    else:
        y *= 1.0 / scales
    return encode(y, form)
