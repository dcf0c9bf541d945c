"""The main job: runs the cases, shows progress, and keeps results.json up to date."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tritonops._core.target import target_of

from .._cases.jobs import Job, most_telling_first
from .._reporting.terminal import say
from .._results.merging import merge, timings_in, why_unlike
from .._results.records import OURS, Case, Results
from .._results.storage import RESULTS, save
from . import timed, untimed
from .meter import Meter
from .provenance import this_run
from .resuming import remaining

LOG = "errors.log"

_MAX_PROCESSES = 16
_BYTES_PER_PROCESS = 3 << 30  # on the host, and on the GPU: its own torch, and the case in hand
_CASES_PER_PROCESS = 2  # fewer do not repay starting one
_MAX_SAVES = 200  # in a run: each writes all cases, so a long run saves after every few


@dataclass(frozen=True)
class Settings:
    folder: Path
    meter: Meter | None  # untimed without one
    processes: int | None = None
    budget: float = math.inf  # seconds
    warm: bool = False  # whether kernels may come from Triton's usual cache


def run(jobs: Sequence[Job], settings: Settings, console: Console, earlier: Sequence[Results] = ()) -> None:
    """Goes on from those `earlier` results that are of this device. Whatever ends it, the folder holds all so far."""
    deadline, meter, this = time.monotonic() + settings.budget, settings.meter, this_run()
    device = meter.describe() if meter else untimed.DEVICE
    results = Results(meter is not None, device, this.started, this.versions, this.commit, [job.case for job in jobs])
    places, jobs = {job.case.name: i for i, job in enumerate(jobs)}, most_telling_first(jobs)
    kept = timings_in(settings.folder, results)
    for reason in {why_unlike(part, results) for part in earlier} - {""}:
        say(console, f"Some earlier results are left out: {reason} cannot be merged.")
    if earlier := [part for part in earlier if not why_unlike(part, results)]:
        jobs = remaining(jobs, merge(earlier), this.versions, target_of(meter.device) if meter else untimed.TARGET)
        say(console, f"Going on from earlier results: {len(jobs)} of {len(places)} cases are left to run.")
    elif kept:
        say(console, f"{settings.folder / RESULTS} holds timings. Those that this run does not replace are kept.")

    def save_all() -> None:
        save(merge([*kept, *earlier, results]) if kept or earlier else results, settings.folder / RESULTS)

    (settings.folder / LOG).unlink(missing_ok=True)
    save_all()
    processes = min(settings.processes or _processes(len(jobs), device.memory_bytes), len(jobs))
    try:
        with contextlib.closing(_finished(jobs, settings, processes, deadline, console)) as cases:
            for count, case in enumerate(cases, 1):
                stamped = {name: replace(taken, run=this.started) for name, taken in case.measurements.items()}
                results.cases[places[case.name]] = replace(case, measurements=stamped, run=this.started)
                if count % math.ceil(len(jobs) / _MAX_SAVES) == 0:
                    save_all()
    finally:
        save_all()


def _finished(
    jobs: Sequence[Job], settings: Settings, processes: int, deadline: float, console: Console
) -> Generator[Case, None, None]:
    """The cases as they are finished, with a display of progress."""
    if not jobs:
        return
    meter, log = settings.meter, settings.folder.absolute() / LOG
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Redrawn only between cases: a thread of its own would run while something is being timed.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        if meter:
            compiling = progress.add_task("compiling", total=len(jobs))

            def on_prepared(case: Case) -> None:
                progress.update(compiling, advance=1, refresh=True)
                _log(console, f"{progress.tasks[compiling].elapsed:4.0f} s  compiled {case.name}")

            cases = timed.run(jobs, meter, processes, deadline, log, settings.warm, on_prepared)
        else:
            cases = untimed.run(jobs, processes, deadline, log)
        task = progress.add_task("timing" if meter else "checking and compiling", total=len(jobs))
        with contextlib.closing(cases):
            for case in cases:
                yield case
                progress.update(task, advance=1, refresh=True)
                outcome = f"{ours.median:.2f} µs" if (ours := case.time(OURS)) else case.status
                _log(console, f"{progress.tasks[task].elapsed:4.0f} s  {case.name}: {outcome} {case.reason}".rstrip())


def _log(console: Console, line: str) -> None:
    """Progress for a log or a pipe, where there is no bar."""
    if not console.is_terminal:
        say(console, line)


def _processes(cases: int, device_bytes: int | None) -> int:
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = min(host_bytes, device_bytes or host_bytes) // _BYTES_PER_PROCESS
    return max(1, min(len(os.sched_getaffinity(0)), _MAX_PROCESSES, room, cases // _CASES_PER_PROCESS))
