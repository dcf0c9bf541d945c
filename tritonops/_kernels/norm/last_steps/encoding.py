"""Rounds float32 to the four- and eight-bit formats: to nearest, ties to even, and saturating.

Kernels see the codes as bytes, since Triton refuses even a pointer to a float8 that the GPU cannot convert to. Where
the GPU has no instruction for a format, an addition does the rounding: when a small number is added to a large one, the
sum is rounded to the large one's last bit. That gives the same bits on every GPU.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._core.quantized import FLOAT4, TOPS
from ...._core.target import INTERPRETING, Target
from ...common.axes import Constant, constants

_FLOAT8 = {torch.float8_e4m3fn: (tl.float8e4nv, 3, 7), torch.float8_e5m2: (tl.float8e5, 2, 15)}
_COMPILED = tl.constexpr(not INTERPRETING)  # the interpreter's conversion to float8 rounds wrongly
_ROUNDER = tl.constexpr(1.5 * 2**23)  # its last bit is worth 1, and its last byte is 0


class Encoding(NamedTuple):
    DTYPE: Constant
    TOP: Constant
    FRACTION_BITS: Constant
    BIAS: Constant  # of the exponent
    NATIVE: Constant  # whether an instruction does it
    PACKED: Constant  # whether it is float4, of which a byte holds two

    @classmethod
    def of(cls, dtype: torch.dtype, target: Target) -> Encoding:
        float8, fraction_bits, bias = _FLOAT8.get(dtype, (tl.int8, 0, 0))
        numbers = constants(DTYPE=float8, TOP=TOPS[dtype], FRACTION_BITS=fraction_bits, BIAS=bias)
        return cls(**numbers, **constants(NATIVE=target.converts_to_float8, PACKED=dtype == FLOAT4))


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def encode(x: tl.tensor, encoding: Encoding) -> tl.tensor:
    """A tile's bytes, which for float4 are half as many. int8 has no NaN, and takes 0 for it."""
    if encoding.PACKED:
        low, high = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        code = (_float4(low) | _float4(high) << 4).to(tl.int8)
    elif encoding.DTYPE == tl.int8:
        clamped = tl.where(x == x, tl.minimum(tl.maximum(x, -encoding.TOP), encoding.TOP), 0.0)
        code = bits_of(clamped + _ROUNDER).to(tl.int8)
    elif encoding.NATIVE and _COMPILED:
        code = x.to(encoding.DTYPE).to(tl.int8, bitcast=True)
    else:
        code = _float8(x, encoding)
    return code


@triton.jit
def _float8(x: tl.tensor, encoding: Encoding) -> tl.tensor:
    LEAST: tl.constexpr = 128 - encoding.BIAS  # float32's exponent for the least normal number, and for denormal ones
    magnitude = tl.minimum(tl.abs(x), encoding.TOP)
    exponent = tl.maximum(bits_of(magnitude) >> 23, LEAST)
    large = exponent + (23 - encoding.FRACTION_BITS) << 23  # a number whose last bit is worth one step of the format
    code = (exponent - LEAST << encoding.FRACTION_BITS) + bits_of(magnitude + float_of(large)) - large
    return tl.where(x == x, code | bits_of(x) >> 24 & 0x80, 0x7F).to(tl.int8)


@triton.jit
def _float4(x: tl.tensor) -> tl.tensor:
    """The code in the last four bits, with zeros in the four above them.

    The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 have the codes 0 to 7, which lie on three straight lines. The lowest of
    the three is always the right one. Multiplying by 2 or 0.5 is exact, so each is rounded once.
    """
    magnitude = tl.abs(x)
    code = tl.minimum(magnitude * 2.0 + _ROUNDER, magnitude + (_ROUNDER + 2.0))
    code = tl.minimum(code, tl.minimum(magnitude * 0.5 + (_ROUNDER + 4.0), _ROUNDER + 7.0))
    return bits_of(code) & 7 | bits_of(x) >> 28 & 8
