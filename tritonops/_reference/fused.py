"""The prologue and epilogue."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.activation import Activation, parse_activation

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


def affine(x: Tensor, factor: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if factor is None else x * factor.to(x.dtype)
    return x if shift is None else x + shift.to(x.dtype)
