"""What the caller asks of the rewrite."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch

from .._core.scopes import is_batch_invariant
from .._core.target import runs_kernels
from .._integration.operator import OPERATORS

Replace = Literal["gains", "measured", "all"]
UPSAMPLING = "interpolate"  # how `skip` names the one step that calls no op of ours


@dataclass(frozen=True)
class Settings:
    replace: Replace
    layers: bool = False
    skip: frozenset[str] = frozenset()
    inductor: Mapping[str, object] = field(default_factory=dict)  # its configuration, if it compiles the result
    assumes_gpu: bool = False  # judge a graph of CPU tensors as if they were on a GPU

    @property
    def only_gains(self) -> bool:
        return self.replace != "all" and not is_batch_invariant()  # Inductor's kernels make no such promise

    def is_gpu(self, device: torch.device) -> bool:
        """Elsewhere the ops run in plain PyTorch, and gain nothing."""
        return self.assumes_gpu or runs_kernels(device)


def checked_replace(replace: Replace) -> Replace:
    if replace not in get_args(Replace):
        raise ValueError(f'replace must be "gains", "measured" or "all", got {replace!r}')
    return replace


def checked_skip(skip: Iterable[str]) -> frozenset[str]:
    names = frozenset([skip] if isinstance(skip, str) else skip)
    for name in names:
        if name not in (*OPERATORS, UPSAMPLING):
            raise ValueError(f"skip must hold names of ops, such as 'batch_norm' or 'max_pool2d', got {name!r}")
    return names
