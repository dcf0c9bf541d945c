"""A sum whose bits do not depend on the order of its terms, for batch invariance.

`tl.sum` adds in an order that follows how the tile lies over the threads, and that changes with the batch. Integer
addition is associative, so the terms are added in fixed point. Reshaping the tile to force one order would also work,
but Triton then gives every thread a copy of whole rows.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def reproducible_sum(x: tl.tensor, AXIS: tl.constexpr = -1) -> tl.tensor:
    """Along an axis, which is kept. Each term keeps at least 44 bits below the largest one's first."""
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
