"""The activations that can be fused, and how callers spell them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

Activation = str | Sequence[str | float] | None

NAMES = ("relu", "relu6", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish", "clamp")
_PARAMETERS = {"leaky_relu": ("slope",), "clamp": ("low", "high")}


def parse_activation(activation: Activation, argument: str = "activation") -> tuple[str | None, tuple[float, ...]]:
    """The name and all its parameters."""
    if activation is None:
        return None, ()
    name, *given = (activation,) if isinstance(activation, str) or not activation else activation
    if not isinstance(name, str) or name not in NAMES:
        raise ValueError(f"{argument} must be one of {', '.join(NAMES)}, got {activation!r}")
    if name == "leaky_relu" and not given:
        given = [0.01]
    wanted = _PARAMETERS.get(name, ())
    if len(given) != len(wanted) or not all(isinstance(value, (int, float, numbers.Real)) for value in given):
        form = f"({name!r}, {', '.join(wanted)}), with numbers" if wanted else repr(name)
        raise ValueError(f"{argument} {name} is written {form}, got {activation!r}")
    parameters = tuple(float(value) for value in given)
    if name == "clamp" and not parameters[0] <= parameters[1]:
        raise ValueError(f"{argument} clamp needs low <= high, got {activation!r}")
    return name, parameters
