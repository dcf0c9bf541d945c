"""A run on a GPU, in two phases.

Compiling the rivals takes far longer than timing them, so first a pool of processes makes every first call, in
parallel. Each process keeps what it compiled. Then the cases are timed one at a time, each by the process that
prepared it, while all the others are idle.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritonops._tuning.worker import WorkerError
from tritonops._tuning.workloads import Workload

from ._cases import OUT_OF_BUDGET, OUT_OF_MEMORY, Job
from ._meter import Meter
from ._pool import Remote, each
from ._results import COPY, MAX_AUTOTUNE, OURS, UNTUNED, Case, Measurement, Plan
from ._rivals import COMPILE_MODES
from ._station import Station

_TIMEOUT = 300  # seconds for one implementation of one case
# Shares of a budget: no case is prepared after the first, and no compiler is waited for after the second.
_LAST_START, _LAST_WAIT = 0.55, 0.75


@dataclass
class _Prepared:
    job: Job
    station: Remote
    plan: Plan | None = None
    first_calls: dict[str, Measurement] = field(default_factory=dict)


def run(
    jobs: Sequence[Job],
    rivals: Sequence[str],
    meter: Meter,
    processes: int,
    deadline: float,
    log: Path,
    on_prepared: Callable[[Case], None],
) -> Generator[Case, None, None]:
    """Yields each case as it is finished."""
    start = time.monotonic()
    last_start, last_wait = (start + share * (deadline - start) for share in (_LAST_START, _LAST_WAIT))

    def prepare(station: Remote, job: Job) -> _Prepared:
        prepared = _Prepared(job, station)
        if time.monotonic() < last_start:
            _make_first_calls(prepared, rivals, last_wait)
        return prepared

    with tempfile.TemporaryDirectory(prefix="tritonops-bench-") as folder, contextlib.ExitStack() as stack:
        # Empty caches, so that a first call is one, and Inductor reuses no choice that was measured on a busy GPU.
        environment = meter.environment | {
            "TRITON_CACHE_DIR": f"{folder}/triton",
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        make = functools.partial(Station, meter, Path(folder, "device.lock"))
        stations = [stack.enter_context(Remote(make, environment, log)) for _ in range(processes)]
        # What keeps a station from starting would fail every case, slowly. It ends the run instead.
        list(each(stations, stations, lambda _, station: station.call("require_sound", timeout=_TIMEOUT)))
        ready = {}
        for prepared in each(stations, jobs, prepare):
            ready[prepared.job.case.name] = prepared
            on_prepared(prepared.job.case)
        for job in jobs:
            prepared = ready[job.case.name]
            if time.monotonic() > deadline:
                yield replace(job.case, status="skipped", reason=OUT_OF_BUDGET)
                continue
            if not prepared.first_calls:
                _make_first_calls(prepared, rivals, compile_until=0)
            elif any(first.note == OUT_OF_MEMORY for first in prepared.first_calls.values()):
                _make_first_calls(prepared, rivals, deadline)  # now with the device to itself
            yield _measure(prepared)


def _make_first_calls(prepared: _Prepared, rivals: Sequence[str], compile_until: float) -> None:
    (workload, case), station, calls = prepared.job, prepared.station, prepared.first_calls
    calls[OURS] = _attempt(station, "first_call", workload, OURS)
    if calls[OURS].status == "ok":
        try:
            plan = prepared.plan = station.call("plan", workload, timeout=_TIMEOUT)
        except WorkerError as error:
            calls[OURS] = Measurement("failed", str(error))
            rivals = ()
        else:
            rivals = [UNTUNED, *rivals] if plan.config != plan.untuned_config else rivals
        for name in rivals:
            if name == MAX_AUTOTUNE and (case.sweep or case.family in ("matrix products", "dense convolution")):
                calls[name] = Measurement("not applicable", "left out where no target refers to it")
            elif name in COMPILE_MODES:
                calls[name] = _compile(station, workload, name, compile_until)
            else:
                calls[name] = _attempt(station, "first_call", workload, name)
    _attempt(station, "release")


def _compile(station: Remote, workload: Workload, name: str, until: float) -> Measurement:
    if (left := until - time.monotonic()) > 0:
        outcome = _attempt(station, "first_call", workload, name, timeout=min(left, _TIMEOUT))
        if outcome.status != "failed" or time.monotonic() < until:
            return outcome
    return Measurement("skipped", OUT_OF_BUDGET)


def _measure(prepared: _Prepared) -> Case:
    (workload, case), station = prepared.job, prepared.station
    measurements: dict[str, Measurement] = {}
    for name, first in (prepared.first_calls | {COPY: Measurement("ok")}).items():
        taken = first
        if first.status == "ok" and prepared.plan:
            taken = _attempt(station, "measure", workload, name, prepared.plan.floor_bytes)
        measurements[name] = replace(taken, first_call_s=first.first_call_s)
        if measurements[OURS].status != "ok":
            break
    _attempt(station, "release")
    if prepared.plan and prepared.plan.config == prepared.plan.untuned_config:
        measurements[UNTUNED] = replace(measurements[OURS], note="the same configuration, so the same measurement")
    return replace(case, plan=prepared.plan).concluded(measurements)


def _attempt(station: Remote, method: str, *args: object, timeout: float = _TIMEOUT) -> Measurement:
    try:
        return station.call(method, *args, timeout=timeout)
    except WorkerError as error:
        return Measurement("failed", str(error))
