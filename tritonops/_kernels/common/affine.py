"""The scale and shift that stand for an inference batch norm, written once for every kernel."""

from __future__ import annotations

import triton
import triton.language as tl

from .epilogue import value_of


@triton.jit
def affine(
    x: tl.tensor, bias: tl.tensor, mean: tl.tensor, var: tl.tensor, factor: tl.tensor, term: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    """`(x + bias - mean) * rsqrt(var + eps) * factor + term`. An operand that is a scalar is missing, and has no step.

    The statistics join the bias and the factor first, which is work for each channel and not for each element. The mean
    never joins `term`: that would lose digits where it is large.
    """
    if len(mean.shape) > 0:
        x -= mean - bias if len(bias.shape) > 0 else mean
    elif len(bias.shape) > 0:
        x += bias
    if len(var.shape) > 0:
        rstd = tl.rsqrt(var + value_of(eps, x.dtype))
        x *= factor * rstd if len(factor.shape) > 0 else rstd
    elif len(factor.shape) > 0:
        x *= factor
    if len(term.shape) > 0:
        x += term
    return x
