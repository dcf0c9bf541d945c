"""The scale and shift that stand for an inference batch norm, written once for every kernel."""

from __future__ import annotations

import triton
import triton.language as tl

from .epilogue import value_of


@triton.jit
def affine(
    x: tl.tensor, bias: tl.tensor, mean: tl.tensor, var: tl.tensor, eps: tl.tensor, factor: tl.tensor, term: tl.tensor
) -> tl.tensor:
    """`(x + bias - mean) * rsqrt(var + eps) * factor + term`, less the step of each operand that is None.

    The statistics join the bias and the factor first, which is work for each channel and not for each element. The mean
    never joins `term`: that would lose digits where it is large.
    """
    if mean is not None:
        x -= mean if bias is None else mean - bias
    elif bias is not None:
        x += bias
    if var is not None:
        rstd = tl.rsqrt(var + value_of(eps, x.dtype))
        x *= rstd if factor is None else factor * rstd
    elif factor is not None:
        x *= factor
    if term is not None:
        x += term
    return x
