"""Reductions along an axis, where Triton's own will not do."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def reproducible_sum(x: tl.tensor, AXIS: tl.constexpr = -1) -> tl.tensor:
    """Along an axis, which is kept. Its bits do not depend on the order of its terms, as batch invariance needs.

    `tl.sum` adds in an order that follows how the tile lies over the threads, and that changes with the batch. Integer
    addition is associative, so the terms are added in fixed point, each to at least 44 bits below the largest one's
    first. Reshaping the tile to force one order would also work, but every thread would then get a copy of whole rows.
    """
    BITS: tl.constexpr = tl.int64 if x.dtype == tl.float64 else tl.int32
    FRACTION: tl.constexpr = x.dtype.fp_mantissa_width
    BIAS: tl.constexpr = x.dtype.exponent_bias
    ONE: tl.constexpr = 2**60 // x.shape[AXIS]  # in fixed point: terms under 4 cannot overflow 64 bits

    # As integers, magnitudes keep their order, with infinity and NaN on top.
    exponent = tl.max(tl.abs(x).to(BITS, bitcast=True), AXIS, keep_dims=True) >> FRACTION
    normal = tl.minimum(tl.maximum(exponent, 1), 2 * BIAS - 1)  # a power of two whose inverse is a normal number too
    scaled = x * ((2 * BIAS - normal) << FRACTION).to(x.dtype, bitcast=True)
    fixed = tl.sum((scaled * float(ONE)).to(tl.int64), AXIS, keep_dims=True)
    total = fixed.to(x.dtype) * (1.0 / ONE) * (normal << FRACTION).to(x.dtype, bitcast=True)
    # With an infinity or a NaN among the terms, every order gives the same float sum.
    return tl.where(exponent <= 2 * BIAS, total, tl.sum(scaled, AXIS, keep_dims=True))


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Along an axis, which is kept. Unlike `tl.max`, it lets NaN through."""
    nan = tl.sum(tl.where(x == x, 0.0, x), AXIS, keep_dims=True)
    return tl.where(nan == 0, tl.max(x, AXIS, keep_dims=True), nan)
