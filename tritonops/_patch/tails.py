"""timm's norms end in `self.act(self.drop(y))`. Its own tools exchange both later, so each call looks at them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from .._compat.modules import has_forward_hooks, submodule
from .._core.fused import Activation
from .proof.code import has_own_forward, premises_of
from .proof.premises import Premises, Unverified

_ACTIVATIONS: dict[type[nn.Module], Callable[[Any], Activation]] = {
    nn.ReLU: lambda m: "relu",
    nn.ReLU6: lambda m: ("clamp", m.min_val, m.max_val) if m.min_val <= m.max_val else None,
    nn.Hardtanh: lambda m: ("clamp", m.min_val, m.max_val) if m.min_val <= m.max_val else None,
    nn.LeakyReLU: lambda m: ("leaky_relu", m.negative_slope),
    nn.GELU: lambda m: "gelu" if m.approximate == "none" else "gelu_tanh",
    nn.SiLU: lambda m: "silu",
    nn.Sigmoid: lambda m: "sigmoid",
    nn.Tanh: lambda m: "tanh",
    nn.Hardswish: lambda m: "hardswish",
}
_premises: dict[type[nn.Module], Premises] = {}  # of those classes, and Identity, that were found to be torch's own


def read_classes() -> None:
    for cls in {*_ACTIVATIONS, nn.Identity} - _premises.keys():
        with contextlib.suppress(Unverified):
            _premises[cls] = premises_of(cls)


def obstacle(module: Any) -> str | None:
    """Why the kernels cannot stand in for a module with this `drop` and `act`."""
    for part in (submodule(module, "drop"), submodule(module, "act")):
        if part is None:
            return "its activation or dropout is no longer a module"
        if has_forward_hooks(part) or has_own_forward(part):
            return "its activation or dropout has hooks"
    return None


def fusable(module: Any) -> Activation:
    drop, act = submodule(module, "drop"), submodule(module, "act")
    if type(drop) is not nn.Identity or type(act) not in _ACTIVATIONS or not _is_torchs(drop) or not _is_torchs(act):
        return None
    return _ACTIVATIONS[type(act)](act)


def state(module: Any) -> tuple[str | None, Activation]:
    """All that a recipe's way depends on."""
    return obstacle(module), fusable(module)


def _is_torchs(part: nn.Module) -> bool:
    return type(part) in _premises and _premises[type(part)].broken(part) is None
