"""`x ** exponent`, for Lp pooling and local response normalization."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .axes import Constant
from .epilogue import Real, real, value_of

_SHORTCUTS = (-1, -0.75, -0.5, 0, 0.5, 1, 2, 3, 4)  # all other exponents share one kernel


class Power(NamedTuple):
    exponent: Real | None
    of_minus_one: Real | None  # 1 or -1 for a whole exponent, and otherwise NaN
    SHORTCUT: Constant

    @classmethod
    def of(cls, exponent: float, compute: torch.dtype) -> Power:
        if exponent in _SHORTCUTS:
            return cls(None, None, tl.constexpr(float(exponent)))
        sign = 1 - 2 * (exponent % 2) if exponent % 1 == 0 else math.nan
        return cls(real(exponent, compute), float(sign), tl.constexpr("none"))


@triton.jit
def raised(x: tl.tensor, power: Power) -> tl.tensor:
    if power.SHORTCUT == "none":
        y = tl.exp2(tl.log2(tl.abs(x)) * value_of(power.exponent, x.dtype))
        y = tl.where(x < 0, y * power.of_minus_one, y)
    elif power.SHORTCUT == -1:
        y = 1.0 / x
    elif power.SHORTCUT == -0.75:
        y = tl.rsqrt(x)
        y *= tl.sqrt(y)
    elif power.SHORTCUT == -0.5:
        y = tl.rsqrt(x)
    elif power.SHORTCUT == 0.5:
        y = tl.sqrt(x)
    elif power.SHORTCUT == 0:
        y = tl.full(x.shape, 1, x.dtype)
    else:
        y = x
        for i in tl.static_range(1, 4):
            if i < power.SHORTCUT:
                y *= x
    return y
