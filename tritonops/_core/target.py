"""The GPU that a plan is made for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import torch
import triton

from .._compat.triton import chosen_driver

# Read once, as Triton does: `triton.jit` decides at import whether a kernel is compiled or interpreted.
INTERPRETING: bool = triton.knobs.runtime.interpret
# Only hardware can show that dependent launches are right, and they have run on none.
_DEPENDENT = os.environ.get("TRITONOPS_OVERLAP_LAUNCHES") == "1" and not INTERPRETING
_SINGLE_PASS = os.environ.get("TRITONOPS_SINGLE_PASS") == "1"  # likewise
SWITCHES = (INTERPRETING, _DEPENDENT, _SINGLE_PASS)
_OLDEST_CUDA = 75


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # Triton's name: "cuda" or "hip"
    arch: int | str
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    l2_bytes: int
    warp_size: int = 32
    dependent_launch: bool = False  # whether a kernel may be set up while the one before it finishes
    single_pass: bool = _SINGLE_PASS  # whether programs may wait for one another by default
    batch_invariant: bool = False  # whether a sample's bits must not depend on the size of its batch

    @property
    def converts_to_float8(self) -> bool:
        """From float32 in one step, to nearest even. For sm_89 Triton goes by way of float16, which rounds twice."""
        return self.backend == "cuda" and int(self.arch) >= 90


TARGETS = {
    "t4": Target("Tesla T4", "cuda", 75, 40, 65_536, 4 << 20),
    "a10": Target("NVIDIA A10", "cuda", 86, 72, 101_376, 6 << 20),
    "l4": Target("NVIDIA L4", "cuda", 89, 58, 101_376, 48 << 20),
    "a100": Target("NVIDIA A100-SXM4-80GB", "cuda", 80, 108, 166_912, 40 << 20),
    "h100": Target("NVIDIA H100 80GB HBM3", "cuda", 90, 132, 232_448, 50 << 20, dependent_launch=_DEPENDENT),
    "h200": Target("NVIDIA H200", "cuda", 90, 132, 232_448, 60 << 20, dependent_launch=_DEPENDENT),
    "b200": Target("NVIDIA B200", "cuda", 100, 148, 232_448, 126 << 20),
    "mi300x": Target("AMD Instinct MI300X", "hip", "gfx942", 304, 65_536, 4 << 20, warp_size=64),
}
DEFAULT = TARGETS["h100"]


@functools.cache
def target_of(device: torch.device) -> Target:
    """The device itself if it is a GPU. Others plan for the current GPU, or for an H100 where there is none."""
    if INTERPRETING or not torch.cuda.is_available() or (device.type == "cpu" and runs_kernels(device)):
        return DEFAULT
    gpu: Any = torch.cuda.get_device_properties(device if device.type == "cuda" else None)
    if torch.version.hip:
        sizes = gpu.multi_processor_count, gpu.shared_memory_per_block, gpu.L2_cache_size
        return Target(gpu.name, "hip", gpu.gcnArchName.partition(":")[0], *sizes, gpu.warp_size)
    capability = 10 * gpu.major + gpu.minor
    if capability < _OLDEST_CUDA:
        if device.type != "cuda":
            return DEFAULT
        raise NotImplementedError(
            f"tritonops needs compute capability 7.5 (Turing) or newer, but {gpu.name} has {gpu.major}.{gpu.minor}"
        )
    sizes = gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.L2_cache_size
    return Target(gpu.name, "cuda", capability, *sizes, dependent_launch=_DEPENDENT and capability >= 90)


def runs_kernels(device: torch.device) -> bool:
    if device.type != "cpu":
        return device.type == "cuda"
    driver = chosen_driver()
    return INTERPRETING or (driver is not None and driver.get_active_torch_device().type == "cpu")
