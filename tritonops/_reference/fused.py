"""The prologue and epilogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fused import EPILOGUE, PROLOGUE, Activation, parse_activation

_ACTIVATIONS: dict[str | None, Callable[..., Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "gelu": lambda x: x * torch.special.ndtr(x),  # F.gelu gives NaN for inf on some CPUs
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": F.hardswish,
    "clamp": torch.clamp,
}


def activate(x: Tensor, activation: Activation) -> Tensor:
    name, parameters = parse_activation(activation)
    return _ACTIVATIONS[name](x, *parameters)


def take_steps(x: Tensor, steps: Mapping[str, Callable[..., Tensor]], operands: Mapping[str, Tensor]) -> Tensor:
    """Those of the steps whose operand is given."""
    for name, step in steps.items():
        x = step(x, operands[name]) if name in operands else x
    return x


def prologue(x: Tensor, operands: Mapping[str, Tensor], eps: float = 0.0) -> Tensor:
    """A mean joins `pre_bias`, and a variance `pre_mul`. `operands` may hold other arguments too."""
    operands = dict(operands)
    if "pre_mean" in operands:
        operands["pre_bias"] = operands.get("pre_bias", 0.0) - operands["pre_mean"]
    if "pre_var" in operands:
        operands["pre_mul"] = operands.get("pre_mul", 1.0) * torch.rsqrt(operands["pre_var"] + eps)
    return take_steps(x, PROLOGUE, operands)


def epilogue(
    y: Tensor, operands: Mapping[str, Tensor], offset: float | None, scale: float | None, activation: Activation
) -> Tensor:
    """`offset` is added to `post_mul`, and `scale` comes first."""
    operands = {**operands, "post_mul": operands["post_mul"] + offset} if offset else operands
    return activate(take_steps(y if scale is None else y * scale, EPILOGUE, operands), activation)


def affine(x: Tensor, factor: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if factor is None else x * factor.to(x.dtype)
    return x if shift is None else x + shift.to(x.dtype)
