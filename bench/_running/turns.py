"""Lets processes that share a GPU take turns at measuring on it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from tritonops._compat.inductor import inductor_benchmarker


class Turns:
    def __init__(self, lock: Path) -> None:
        self._lock = FileLock(lock)  # a file's lock, unlike a semaphore, dies with its holder
        self.waited = 0.0  # seconds, in all

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        start = time.perf_counter()
        with self._lock.acquire(poll_interval=0.002):
            self.waited += time.perf_counter() - start
            yield

    def include_inductor(self) -> None:
        """Its autotuner would otherwise choose kernels by times that the other processes spoil."""
        benchmarker = inductor_benchmarker()
        for method in ("benchmark", "benchmark_gpu"):
            setattr(benchmarker, method, self.alone()(getattr(benchmarker, method)))
