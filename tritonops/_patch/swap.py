"""Swaps a module's class for a subclass whose `forward` follows a recipe.

The module stays the same object, so its parameters, hooks, keys and every reference to it stay as they were.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._ops.checks import FLOATS
from .._ops.forwards import RECORDING, needs_derivatives, warn_once
from .recipes import Stock, Variant

_ATTRIBUTE = "_tritonops"
_SIMPLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # those that the probe tries


@dataclass
class Patch:
    recipe: Stock | Variant
    warned: set[str]  # shared by a model's modules, so that each reason is given once
    dtypes: dict[Any, torch.dtype] = field(default_factory=dict)


def install(module: nn.Module, patch: Patch) -> None:
    vars(module)[_ATTRIBUTE] = patch
    module.__class__ = _subclass(type(module))


def remove(module: nn.Module) -> None:
    if _ATTRIBUTE in vars(module):
        del vars(module)[_ATTRIBUTE]
        # A class that was put on top since, as `parametrize` does, stays. Without a recipe, ours passes calls on.
        module.__class__ = vars(type(module)).get("_unpatched", type(module))


def _make_subclass(original: Any) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch = getattr(self, _ATTRIBUTE, None)
        if patch is None:
            return original.forward(self, *args, **kwargs)
        x = args[0] if args else None
        reason = _obstacle(self, x) or patch.recipe.obstacle(self, x, len(args) + len(kwargs) > 1)
        if reason is not None:
            warn_once(patch.warned, self, reason)
            return original.forward(self, *args, **kwargs)
        if isinstance(patch.recipe, Stock):
            return patch.recipe.run(self, *args, **kwargs)
        return patch.recipe.run(self, x, _result_dtype(self, args[0], original, patch))

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _new, (original,), self.__getstate__()

    # Libraries look layers up by their class's name, for instance to keep them in float32.
    members = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    members |= {"forward": forward, "__reduce_ex__": reduce, "_unpatched": original}
    return type(original)(original.__name__, (original,), members)


_subclass: Callable[[Any], type[nn.Module]] = functools.cache(_make_subclass)


def _new(original: type[nn.Module]) -> nn.Module:
    """Named in pickles of patched models."""
    return object.__new__(_subclass(original))


def _obstacle(module: nn.Module, x: Any) -> str | None:
    """Why the kernels cannot stand in for this one call."""
    if not isinstance(x, Tensor):
        return "its input is not a tensor passed by position"
    if needs_derivatives(module, x):
        return RECORDING
    if x.dtype not in FLOATS or x.is_nested or x.layout != torch.strided or x.numel() == 0:
        return "its input is empty, or not a dense floating-point tensor"
    if x.is_cpu and torch.is_autocast_enabled("cpu"):
        return "the kernels follow only CUDA's autocast"
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        return "there are no kernels for its device"
    if not is_compiling() and (type(x) is not Tensor or torch.jit.is_tracing()):
        return "it is being traced, or its input is a tensor subclass"
    return "it runs inside a torch.func transform" if torch._C._are_functorch_transforms_active() else None


def _result_dtype(module: nn.Module, x: Tensor, original: type[nn.Module], patch: Patch) -> torch.dtype:
    """Variants disagree on how mixed dtypes promote, so the original forward is asked, with an empty batch."""
    dtypes = [t.dtype for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]
    autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    if not autocast and x.dtype in _SIMPLE_DTYPES and all(d in (x.dtype, torch.int64) for d in dtypes):
        return x.dtype

    def ask() -> torch.dtype:
        return original.forward(module, torch.empty((0, *x.shape[1:]), dtype=x.dtype, device=x.device)).dtype

    if is_compiling():  # the empty call is dead code, which the compiler drops
        return ask()
    key = (x.dtype, x.is_cuda, autocast and torch.get_autocast_dtype("cuda"), *dtypes)
    if key not in patch.dtypes:
        patch.dtypes[key] = ask()
    return patch.dtypes[key]
