"""Compiles launches for any target, in parallel, with no GPU."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

import triton.language as tl
from triton.runtime import KernelInterface, driver

from .._core.schedule import Launch
from .._core.target import INTERPRETING, Target
from .._kernels.common.epilogue import name_of_dtype
from .._runtime.launch import compile_launch
from .._testing.driver import StandInDriver
from .._testing.machine_code import Code
from .worker import Closing, Pool, Worker

_MAX_JOBS = 16  # by default: each worker holds its own torch, and a container may see cores that it cannot use
_TIMEOUT = 180  # seconds for one kernel


class Compiler(Closing):
    """A pool of compiling processes. What they compile lands in Triton's disk cache, where this process finds it."""

    def __init__(self, jobs: int | None = None, launchers: bool = False) -> None:
        """`launchers` also builds the host code that starts each kernel, for which the GPU's driver must be there."""
        jobs = jobs or min(len(os.sched_getaffinity(0)), _MAX_JOBS)
        # Niced, so that a process that is timing kernels meanwhile never waits for a core.
        self._workers = [Worker({"TRITON_INTERPRET": "0"} if INTERPRETING else {}, niceness=5) for _ in range(jobs)]
        self._pool = Pool(self._workers)
        self._launchers = launchers
        self._futures: dict[Hashable, Future[Code]] = {}
        self._signatures: set[Hashable] = set()

    def submit(self, launch: Launch, target: Target) -> Future[Code]:
        """Launches that come to the same kernel share a future. Its failure is a `WorkerError`."""
        key = target, launch.specialization()
        if key not in self._futures:
            signature = launch.specialization(constants=False)
            launcher = self._launchers and signature not in self._signatures
            self._signatures.add(signature)
            self._futures[key] = self._pool.submit(_compile, launch, target, launcher)
        return self._futures[key]

    def close(self) -> None:
        """Abandons whatever is not finished."""
        self._pool.cancel()
        for worker in self._workers:
            worker.close()


def _compile(worker: Worker, launch: Launch, target: Target, launcher: bool) -> Code:
    pickled = io.BytesIO()
    _LaunchPickler(pickled).dump(launch)
    return worker.call(_compile_here, pickled.getvalue(), target, launcher, timeout=_TIMEOUT)


def _compile_here(pickled: bytes, target: Target, launcher: bool) -> Code:
    driver.set_active(StandInDriver(target, device=target))
    kernel = compile_launch(pickle.loads(pickled))
    if launcher:
        # Triton 3.6 runs a C compiler for each new signature, and caches the outcome. This is only a head start:
        # whoever launches the kernel builds it again if need be, and gets the error if there is one.
        vendor, name = ("nvidia", "CudaLauncher") if target.backend == "cuda" else ("amd", "HIPLauncher")
        with contextlib.suppress(Exception):
            _named(f"triton.backends.{vendor}.driver", name)(kernel.src, kernel.metadata)
    return Code.of(kernel)


class _LaunchPickler(pickle.Pickler):
    """Sends kernels by name, so that the worker finds a compiled one where this process has an interpreted one."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, KernelInterface):
            return _named, (value.fn.__module__, value.fn.__name__)
        if isinstance(value, tl.constexpr):
            return tl.constexpr, (value.value,)
        if isinstance(value, tl.dtype):
            return _named, (tl.__name__, name_of_dtype(value))
        return NotImplemented


def _named(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
