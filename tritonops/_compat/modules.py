"""What `torch.nn` modules keep to themselves."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

ABSENT = "<no such attribute>"


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those for all modules. Hooks can be registered in public, but not listed."""
    everywhere = torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks
    return bool(everywhere or module._forward_hooks or module._forward_pre_hooks)


def attribute(module: Any, name: str) -> Any:
    """`getattr`, which reaches a parameter only after a failed lookup and so takes several times as long."""
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else getattr(module, name, ABSENT)


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Parameters and buffers. The public lists leave out those that are None, and second names."""
    return {**module._parameters, **module._buffers}


def submodules(module: torch.nn.Module) -> Collection[str]:
    """Their names, likewise."""
    return module._modules


def submodule(module: torch.nn.Module, name: str) -> Any:
    """Or None. Like `attribute`, it spares `getattr`'s failed look-up."""
    return module._modules.get(name)


def is_parametrized(module: torch.nn.Module) -> bool:
    """The public test goes through a failed look-up, which costs as much as a launch."""
    return "parametrizations" in module._modules


def check_rank(norm: Any, input: torch.Tensor) -> None:
    """As torch's batch and instance norm modules do, with their own message."""
    norm._check_input_dim(input)


def unbatched_rank(instance_norm: Any) -> int:
    """Nothing public tells the 1d, 2d and 3d modules' subclasses apart."""
    return instance_norm._get_no_batch_dim()
