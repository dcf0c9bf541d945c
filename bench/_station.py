"""One process of a timed run: it makes first calls, keeps what they compiled, and later checks and times that."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock

from tritonops._integration.operator import OPERATORS
from tritonops._runtime.planning import Arguments
from tritonops._tuning.accuracy import Expected
from tritonops._tuning.workloads import Workload

from . import _rivals
from ._cases import OUT_OF_MEMORY
from ._eager import Formula, NotApplicable
from ._inspection import judge, plan_of, poisoned
from ._meter import Meter
from ._results import COPY, EAGER, FLAGGEMS, OURS, RIVALS, UNTUNED, Measurement, Plan

_LEFT_OVER = 256 << 20  # bytes that are worth a collection, which takes a good part of a second


def _or_why_not(method: Callable[..., Measurement]) -> Callable[..., Measurement]:
    """Turns the two exceptions that are nobody's fault into outcomes."""

    @functools.wraps(method)
    def attempt(*args: Any) -> Measurement:
        try:
            return method(*args)
        except NotApplicable as error:
            return Measurement("not applicable", str(error))
        except torch.OutOfMemoryError:
            return Measurement("skipped", OUT_OF_MEMORY)

    return attempt


class Station:
    """Works on one case at a time, and holds that case's tensors until `release`."""

    def __init__(self, meter: Meter, lock: Path) -> None:
        self._meter, self._lock = meter, FileLock(lock)  # a file's lock, unlike a semaphore, dies with its holder
        self._waited = 0.0
        self._functions: dict[tuple[str, str], Formula] = {}
        self._arguments: Arguments | None = None
        self._expected: Expected | None = None
        self._inductor_started = False
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # float32 means float32 for every implementation
        # Loading the libraries is no part of any one case's first call.
        image = torch.randn(2, 8, 8, 8, device=meter.device)
        F.batch_norm(F.conv2d(image, image), None, None, training=True)
        with poisoned():
            OPERATORS["add"].function(image, image)

    @_or_why_not
    def first_call(self, workload: Workload, name: str) -> Measurement:
        function, arguments = self._function(workload, name), self._inputs(workload)
        # cuDNN and FlagGems choose kernels by measuring, anywhere within a first call.
        measures = name in (EAGER, FLAGGEMS)
        with _rivals.active(name, workload), self._alone() if measures else contextlib.nullcontext():
            self._meter.synchronize()
            self._waited, start = 0.0, time.perf_counter()
            function(**arguments)
            self._meter.synchronize()
            return Measurement("ok", first_call_s=time.perf_counter() - start - self._waited)

    def plan(self, workload: Workload) -> Plan:
        return plan_of(workload.request(), self._meter.describe().l2_bytes)

    @_or_why_not
    def measure(self, workload: Workload, name: str, nbytes: int) -> Measurement:
        """The caller sees to it that no other station is working."""
        meter = self._meter
        if name == COPY:
            return Measurement("ok", time=meter.copy_time(nbytes))
        function, arguments = self._function(workload, name), self._inputs(workload)
        if self._expected is None:
            self._expected = Expected(OPERATORS[workload.op].definition.request((), arguments))
        with _rivals.active(name, workload):
            with poisoned() if name in (OURS, UNTUNED) else contextlib.nullcontext():
                results = function(**arguments)
            measured = judge(self._expected, results, rival=name in RIVALS)
            del results
            if measured.status != "wrong":
                measured.extra_bytes = meter.extra_memory(function, arguments)
                measured.time = meter.device_time(function, arguments, nbytes)
                if name != UNTUNED:  # which is not called as a user would call it
                    measured.wall_us = meter.wall_time(function, arguments, measured.time.median)
                self._expected.restore()
        return measured

    def release(self) -> None:
        self._arguments = self._expected = None
        if torch.cuda.memory_allocated() > _LEFT_OVER:  # a compiler's garbage can hold on to its example inputs
            gc.collect()
        torch.cuda.empty_cache()

    def require_sound(self) -> None:
        """Raises after an illegal access, and after a graph capture that was left half done."""
        torch.randn(1, device=self._meter.device)
        self._meter.synchronize()

    def _inputs(self, workload: Workload) -> Arguments:
        if self._arguments is None:
            self._arguments = workload.arguments(self._meter.device)
        return self._arguments

    def _function(self, workload: Workload, name: str) -> Formula:
        """A process that took over from a dead one builds these again, from the run's caches."""
        if name in _rivals.COMPILE_MODES and not self._inductor_started:
            self._start_inductor()
        if (workload.name, name) not in self._functions:
            self._functions[workload.name, name] = _rivals.build(name, workload)
        return self._functions[workload.name, name]

    def _start_inductor(self) -> None:
        """Makes its autotuner take turns with the other stations', and pays its once-per-process costs."""
        from torch._inductor.runtime.benchmarking import benchmarker

        self._inductor_started = True
        for method in ("benchmark", "benchmark_gpu"):
            setattr(benchmarker, method, self._alone()(getattr(benchmarker, method)))
        _rivals.compiled(torch.neg, "default")(input=torch.ones(8, device=self._meter.device))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        start = time.perf_counter()
        with self._lock.acquire(poll_interval=0.002):
            self._waited += time.perf_counter() - start
            yield
