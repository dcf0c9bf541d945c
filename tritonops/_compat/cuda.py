"""The quickest ways to allocate and to find the current device. The public ones take two or three times as long."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from triton.runtime import driver

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def allocator() -> Allocator:
    """`empty_strided` on the current GPU. Inductor's code allocates the same way."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def device_getter(device: torch.device) -> Callable[[], int]:
    """`torch.cuda.current_device`, less its check that CUDA has started."""
    return torch._C._cuda_getDevice if device.type == "cuda" else driver.active.get_current_device
