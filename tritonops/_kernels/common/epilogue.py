"""The activations, written once for every kernel. All of them let NaN through."""

from __future__ import annotations

import struct
from typing import NamedTuple, TypeAlias, overload

import torch
import triton
import triton.language as tl

from ..._core.fused import Activation, parse_activation
from ..._core.symbolic import Computed
from .axes import Constant

Real: TypeAlias = float | tuple[float, ...] | Computed  # a number among a kernel's arguments

LOG2_E = tl.constexpr(1.4426950408889634)


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def name_of_dtype(dtype: tl.dtype) -> str:
    """In `triton.language`, which for numbers is torch's too."""
    return next(name for name, known in vars(tl).items() if known is dtype)


def normal_eps(eps: float, compute: torch.dtype) -> Real:
    """The reciprocal of a denormal eps is infinite, which would turn zeros into NaN."""
    return real(max(eps, torch.finfo(compute).tiny) if eps > 0 else eps, compute)


@overload
def real(value: float, compute: torch.dtype) -> Real: ...
@overload
def real(value: None, compute: torch.dtype) -> None: ...
def real(value: float | None, compute: torch.dtype) -> Real | None:
    """A number as a kernel argument, for `value_of`.

    Triton passes a float as float32, and compiles anew for some integers. So a float64's bits travel as three floats.
    """
    if isinstance(value, torch.SymInt):
        return Computed(_as_float64 if compute == torch.float64 else _as_float32, value)
    if value is None or compute != torch.float64:
        return None if value is None else float(value)
    bits = int.from_bytes(struct.pack(">d", float(value)))
    return tuple(float(bits >> shift & (1 << 22) - 1) for shift in (44, 22, 0))


@triton.jit
def _as_float32(n: tl.tensor) -> tl.tensor:
    return n.to(tl.float32)


@triton.jit
def _as_float64(n: tl.tensor) -> tl.tuple:
    bits = n.to(tl.float64).to(tl.int64, bitcast=True)
    return (bits >> 44).to(tl.float32), (bits >> 22 & 0x3FFFFF).to(tl.float32), (bits & 0x3FFFFF).to(tl.float32)


@triton.jit
def value_of(number: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == tl.float64:
        high, middle, low = [tl.cast(part, tl.int64) for part in number]
        value = (high << 44 | middle << 22 | low).to(tl.float64, bitcast=True)
    else:
        value = tl.cast(number, DTYPE)
    return value


class Activate(NamedTuple):
    a: Real | None
    b: Real | None
    name: Constant

    @classmethod
    def of(cls, activation: Activation, compute: torch.dtype) -> Activate:
        name, parameters = parse_activation(activation)
        a, b, *_ = (*parameters, None, None)
        return cls(real(a, compute), real(b, compute), tl.constexpr(name or "identity"))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on float32 denormals."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    # The square of a reciprocal root is two instructions; a division is eight or more.
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    y = 2.0 * _sigmoid(2.0 * x) - 1.0
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))  # near 0 the difference cancels
    return tl.where(square < (1e-4 if x.dtype == tl.float64 else 0.04), series, y)


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A minimax fit of the tail's logarithm: GELU is within 5e-8 before rounding, for a third of `tl.erf`'s
        # instructions. It falls for ever beyond the fitted range, so the tail underflows to 0 with no clamp.
        a = tl.abs(x)
        p = -1.105955220737087e-06 * a + 1.8876417016144842e-05
        p = p * a - 9.117493755184114e-05
        p = p * a - 3.5663071321323514e-04
        p = p * a + 7.331397850066423e-03
        p = p * a - 5.266322195529938e-02
        p = p * a - 0.45916128158569336
        p = p * a - 1.1511094570159912
        tail = tl.exp2(p * a - 1.0)
        cdf = tl.where(x > 0, 1.0 - tail, tail)
    return cdf


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    x = tl.where(x < low, low, x)
    return tl.where(x > high, high, x)


@triton.jit
def activate(x: tl.tensor, how: Activate) -> tl.tensor:
    if how.name == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif how.name == "relu6":
        x = tl.clamp(x, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL)
    elif how.name == "clamp":
        x = _clamp(x, value_of(how.a, x.dtype), value_of(how.b, x.dtype))
    elif how.name == "leaky_relu":
        x = tl.where(x > 0, x, x * value_of(how.a, x.dtype))
    elif how.name == "gelu":
        x *= _normal_cdf(x)
    elif how.name == "gelu_tanh":
        x *= _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif how.name == "silu":
        x *= _sigmoid(x)
    elif how.name == "sigmoid":
        x = _sigmoid(x)
    elif how.name == "tanh":
        x = _tanh(x)
    elif how.name == "hardswish":
        x *= tl.clamp(x + 3.0, 0.0, 6.0) * (1 / 6)
    else:
        tl.static_assert(how.name == "identity")
    return x
