"""A run on a GPU, in rounds of two phases.

Compiling the rivals takes far longer than timing them, so first a pool of processes makes first calls, in parallel.
Each process keeps what it compiled. Then those cases are timed one at a time, each by the process that prepared it,
while all the others are idle. A run that is killed loses only the round in hand.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import triton

from tritonops._tuning.worker import WorkerError
from tritonops._tuning.workloads import Workload

from .._cases.implementations import COMPILE_MODES, has_a_norm
from .._cases.jobs import OUT_OF_BUDGET, OUT_OF_MEMORY, Job
from .._results.records import COPY, MAX_AUTOTUNE, OURS, UNTUNED, Case, Measurement, Plan
from .meter import Meter
from .pool import Remote, each
from .station import Station

_TIMEOUT = 300  # seconds for one implementation of one case
_ROUND = 60  # seconds in which a round takes on cases
# Seconds before the deadline, fewer in a short budget: no compile starts after the first, or outlasts the second.
_LAST_COMPILE, _LAST_WAIT = 45, 10


@dataclass
class _Prepared:
    job: Job
    station: Remote
    plan: Plan | None = None
    first_calls: dict[str, Measurement] = field(default_factory=dict)


class _Limits(NamedTuple):
    """As values of `time.monotonic()`."""

    last_compile: float
    last_wait: float


def run(
    jobs: Sequence[Job],
    meter: Meter,
    processes: int,
    deadline: float,
    log: Path,
    warm: bool,
    on_prepared: Callable[[Case], None],
) -> Generator[Case, None, None]:
    """Yields each case as it is finished. With `warm`, kernels are taken from Triton's usual cache, and left there."""
    half = (deadline - time.monotonic()) / 2
    limits = _Limits(deadline - min(_LAST_COMPILE, half), deadline - min(_LAST_WAIT, half / 4))

    def prepare(until: float, station: Remote, job: Job) -> _Prepared:
        prepared = _Prepared(job, station)
        if time.monotonic() < until:
            _make_first_calls(prepared, limits)
        return prepared

    with tempfile.TemporaryDirectory(prefix="tritonops-bench-") as folder, contextlib.ExitStack() as stack:
        # Empty caches, so that a first call is one, and Inductor reuses no choice that was measured on a busy GPU.
        environment = meter.environment | {
            "TRITON_CACHE_DIR": triton.knobs.cache.dir if warm else f"{folder}/triton",
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        make = functools.partial(Station, meter, Path(folder, "device.lock"))
        stations = [stack.enter_context(Remote(make, environment, log)) for _ in range(processes)]
        while jobs and time.monotonic() < deadline:
            # What keeps a station from starting would fail every case, slowly. It ends the run instead.
            list(each(stations, stations, lambda _, station: station.ask("require_sound", timeout=_TIMEOUT)))
            until, ready = min(time.monotonic() + _ROUND, deadline), {}
            for prepared in each(stations, jobs, functools.partial(prepare, until)):
                if prepared.first_calls:
                    ready[prepared.job.case.name] = prepared
                    on_prepared(prepared.job.case)
            for prepared in (ready[job.case.name] for job in jobs if job.case.name in ready):
                if any(first.note == OUT_OF_MEMORY for first in prepared.first_calls.values()):
                    _make_first_calls(prepared, limits)  # now with the device to itself
                yield _measure(prepared, warm)
            jobs = [job for job in jobs if job.case.name not in ready]
    for job in jobs:
        yield replace(job.case, status="skipped", reason=OUT_OF_BUDGET)


def _make_first_calls(prepared: _Prepared, limits: _Limits) -> None:
    (workload, case, rivals), station, calls = prepared.job, prepared.station, prepared.first_calls
    calls[OURS] = _attempt(station, "first_call", workload, OURS)
    if calls[OURS].status == "ok":
        try:
            plan = prepared.plan = station.ask("plan", workload, timeout=_TIMEOUT)
        except WorkerError as error:
            calls[OURS] = Measurement("failed", str(error))
            rivals = ()
        else:
            rivals = (UNTUNED, *rivals) if plan.config != plan.untuned_config else rivals
        is_plain_product = case.family in ("matrix products", "dense convolution") and not has_a_norm(workload)
        for name in rivals:
            if name == MAX_AUTOTUNE and (case.sweep or is_plain_product):
                calls[name] = Measurement("not applicable", "left out where no target refers to it")
            elif name in COMPILE_MODES:
                calls[name] = _compile(station, workload, name, limits)
            else:
                calls[name] = _attempt(station, "first_call", workload, name)
    _attempt(station, "release")


def _compile(station: Remote, workload: Workload, name: str, limits: _Limits) -> Measurement:
    if (now := time.monotonic()) < limits.last_compile:
        outcome = _attempt(station, "first_call", workload, name, timeout=min(limits.last_wait - now, _TIMEOUT))
        if outcome.status != "failed" or time.monotonic() < limits.last_wait:
            return outcome
    return Measurement("skipped", OUT_OF_BUDGET)


def _measure(prepared: _Prepared, warm: bool) -> Case:
    (workload, case, _), station = prepared.job, prepared.station
    measurements: dict[str, Measurement] = {}
    for name, first in (prepared.first_calls | {COPY: Measurement("ok")}).items():
        taken = first
        if first.status == "ok" and prepared.plan:
            taken = _attempt(station, "measure", workload, name, prepared.plan.floor_bytes)
        measurements[name] = replace(taken, first_call_s=None if warm else first.first_call_s)
        if measurements[OURS].status != "ok":
            break
    _attempt(station, "release")
    if prepared.plan and prepared.plan.config == prepared.plan.untuned_config:
        measurements[UNTUNED] = replace(measurements[OURS], note="the same configuration, so the same measurement")
    return replace(case, plan=prepared.plan).concluded(measurements)


def _attempt(station: Remote, method: str, *args: object, timeout: float = _TIMEOUT) -> Measurement:
    try:
        return station.ask(method, *args, timeout=timeout)
    except WorkerError as error:
        return Measurement("failed", str(error))
