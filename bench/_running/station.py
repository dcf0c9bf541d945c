"""One process of a timed run: it makes first calls, keeps what they compiled, and later checks and times that."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from tritonops._integration.operator import OPERATORS
from tritonops._runtime.planning import Arguments
from tritonops._tuning.workloads import Workload

from .._cases import implementations
from .._cases.eager import Formula, NotApplicable
from .._cases.jobs import OUT_OF_MEMORY
from .._judging.accuracy import Judge, poisoned
from .._results.records import COPY, EAGER, FLAGGEMS, RIVALS, UNTUNED, Measurement, Plan
from .meter import Meter
from .static import plan_of
from .turns import Turns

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
        self._meter, self._turns = meter, Turns(lock)
        self._functions: dict[tuple[str, str], Formula] = {}
        self._arguments: Arguments | None = None
        self._judge: Judge | None = None
        self._has_cudnn = self._has_inductor = False
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # float32 means float32 for every implementation
        with poisoned():  # loading Triton is no part of any one case's first call
            OPERATORS["add"].function(torch.randn(8, device=meter.device), 1.0)

    @_or_why_not
    def first_call(self, workload: Workload, name: str) -> Measurement:
        function, arguments = self._function(workload, name), self._inputs(workload)
        arguments = implementations.arguments_for(name, workload, arguments)
        # cuDNN and FlagGems choose kernels by measuring, anywhere within a first call.
        turn = self._turns.alone() if name in (EAGER, FLAGGEMS) else contextlib.nullcontext()
        with implementations.active(name, workload), implementations.requiring_own_kernels(name), turn:
            self._meter.synchronize()
            start = time.perf_counter() - self._turns.waited
            function(**arguments)
            self._meter.synchronize()
            return Measurement("ok", first_call_s=time.perf_counter() - self._turns.waited - start)

    def plan(self, workload: Workload) -> Plan:
        return plan_of(workload.request(), self._meter.describe().l2_bytes)

    @_or_why_not
    def measure(self, workload: Workload, name: str, nbytes: int) -> Measurement:
        """The caller sees to it that no other station is working."""
        meter = self._meter
        if name == COPY:
            return Measurement("ok", time=meter.copy_time(nbytes))
        function = self._function(workload, name)
        arguments = implementations.arguments_for(name, workload, self._inputs(workload))
        judge = self._judge_of(workload, arguments)
        with implementations.active(name, workload):
            measured = judge.check(functools.partial(function, **arguments), rival=name in RIVALS)
            if measured.status != "wrong":
                measured.extra_bytes = meter.extra_memory(function, arguments)
                measured.time = meter.device_time(function, arguments, nbytes)
                if name != UNTUNED:  # which is not called as a user would call it
                    measured.wall_us = meter.wall_time(function, arguments, measured.time.median)
                judge.expected.restore()
        return measured

    def release(self) -> None:
        self._arguments = self._judge = None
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

    def _judge_of(self, workload: Workload, arguments: Arguments) -> Judge:
        """One for all the implementations that share the case's tensors."""
        shared, request = self._inputs(workload), OPERATORS[workload.op].definition.request
        if arguments is not shared:
            return Judge(request((), {name: arguments[name] for name in shared}))
        self._judge = self._judge or Judge(request((), shared))
        return self._judge

    def _function(self, workload: Workload, name: str) -> Formula:
        """A process that took over from a dead one builds these again, from the run's caches."""
        if name in RIVALS:
            self._load_libraries(name)
        if (workload.name, name) not in self._functions:
            self._functions[workload.name, name] = implementations.build(name, workload)
        return self._functions[workload.name, name]

    def _load_libraries(self, rival: str) -> None:
        """Pays a rival's once-per-process costs, which are no part of a first call, nor of a run without it."""
        image = torch.randn(2, 8, 8, 8, device=self._meter.device)
        if not self._has_cudnn:
            self._has_cudnn = True
            F.batch_norm(F.conv2d(image, image), None, None, training=True)
        if rival in implementations.COMPILE_MODES and not self._has_inductor:
            self._has_inductor = True
            self._turns.include_inductor()
            implementations.compiled(torch.neg, "default")(input=image)
