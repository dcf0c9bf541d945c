"""A Triton driver with no GPU behind it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from .._core.target import Target


class StandInDriver:
    """For `triton.runtime.driver.set_active`: Triton then specializes and compiles just as it would on `target`.

    Launching runs nothing, and appends the launcher's arguments to `launches`. Triton keeps compiled kernels by
    device, so each target in one process needs a `device` of its own.
    """

    def __init__(self, target: Target, device: Hashable = 0, takes_cpu_tensors: bool = False) -> None:
        self.target, self.device, self.utils = target, device, self
        self._torch_device = torch.device("cpu" if takes_cpu_tensors else "meta")
        self.launches: list[tuple[Any, ...]] = []
        launches = self.launches

        class Launcher:
            def __init__(self, source: Any, metadata: Any) -> None: ...

            def __call__(self, *args: Any) -> None:
                launches.append(args)

        self.launcher_cls: type = Launcher

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self.target.backend, self.target.arch, self.target.warp_size)

    def get_active_torch_device(self) -> torch.device:
        return self._torch_device

    def get_current_device(self) -> Hashable:
        return self.device

    def get_current_stream(self, device: Hashable = None) -> int:
        return 0

    def get_device_properties(self, device: Hashable) -> dict[str, int]:
        return {"max_shared_mem": self.target.shared_memory, "multiprocessor_count": self.target.multiprocessors}

    def load_binary(self, name: str, binary: bytes, shared: int, device: Hashable) -> tuple[Any, ...]:
        """A module, a function, registers, spills and the most threads. The binary stands for the function."""
        return name, binary, 0, 0, 1024

    def unload_module(self, module: Any) -> None:
        pass
