"""An object on which a module's `forward` can run, so that the module itself is neither read nor changed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import ABSENT
from .premises import PLAIN, Unverified


def is_plain(value: Any) -> bool:
    items = value if issubclass(type(value), (tuple, list)) else [value]
    return all(issubclass(type(item), (*PLAIN, torch.dtype)) for item in items)


class _Part:
    """Stands in for timm's `drop` or `act`, which may be exchanged later. So a forward may do nothing but call it."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        object.__setattr__(self, "function", function)

    def __call__(self, x: Tensor) -> Tensor:
        return object.__getattribute__(self, "function")(x)

    def __getattribute__(self, name: str) -> Any:
        raise Unverified("its forward looks into its activation or dropout")


# The activation commutes with neither the dropout nor a norm, so that any other order of the three shows.
TAIL = {"drop": _Part(lambda x: x * 0.75), "act": _Part(lambda x: x + x * x * 0.125)}
TAIL_CALLS = 4  # that the two make


def apply_tail(y: Tensor) -> Tensor:
    return TAIL["act"](TAIL["drop"](y))


class StandIn:
    """Runs `cls.forward` on given attributes, and notes which ones it reads. `other` answers for any further name."""

    def __init__(self, cls: type[nn.Module], methods: Collection[str], other: Callable[[str], Any]) -> None:
        self.read: set[str] = set()

        def look_up(instance: Any, name: str) -> Any:
            if name == "__class__":
                return cls
            self.read.add(name)
            if name in methods:
                return object.__getattribute__(instance, name)
            state = object.__getattribute__(instance, "__dict__")
            value = state[name] if name in state else other(name)
            if value is ABSENT:
                raise AttributeError(name)
            return value

        # A subclass, so that `super().forward` works.
        self._class: Any = type(cls.__name__, (cls,), {"__getattribute__": look_up, "__getattr__": look_up})
        self._forward = cls.forward

    def run(self, state: Mapping[str, Any], *inputs: Tensor) -> Any:
        instance = object.__new__(self._class)
        settings = {name: value for name, value in state.items() if is_plain(value)}
        now = object.__getattribute__(instance, "__dict__")
        now.update(state, **{name: copy.copy(value) for name, value in settings.items()})
        result = self._forward(instance, *inputs)
        if now.keys() != state.keys() or any(now[name] != value for name, value in settings.items()):
            raise Unverified("its forward changes its own state")
        return result
