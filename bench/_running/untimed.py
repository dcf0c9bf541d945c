"""A run with no GPU: the real kernels under the interpreter on shrunken cases, and the full-size plans compiled.

Triton decides at import whether it interprets or compiles, so the two halves need a process each.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from triton.runtime import driver

from tritonops._core.schedule import Config
from tritonops._core.target import TARGETS
from tritonops._runtime.planning import Request
from tritonops._testing import interpreter
from tritonops._testing.driver import StandInDriver
from tritonops._tuning.worker import WorkerError, describe
from tritonops._tuning.workloads import Workload

from .._cases.eager import NotApplicable, formula
from .._cases.jobs import OUT_OF_BUDGET, Job, spelled
from .._cases.shrink import elements, in_miniature, shrink
from .._judging.accuracy import Judge
from .._results.records import EAGER, OURS, Case, Device, Measurement, Plan
from .pool import Remote, each
from .static import plan_of

TARGET = TARGETS["h100"]
DEVICE = Device(TARGET.name, TARGET.multiprocessors, l2_bytes=TARGET.l2_bytes)

_TIMEOUT = 300  # seconds for either half of one case
_MAX_ELEMENTS = 1 << 24  # of a case that would not shrink


def run(jobs: Sequence[Job], processes: int, deadline: float, log: Path) -> Generator[Case, None, None]:
    """Yields each case as it is finished."""
    quiet = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    def work(pair: tuple[Remote, Remote], job: Job) -> Case:
        (compiler, checker), workload, case = pair, job.workload, job.case
        if time.monotonic() > deadline:
            return replace(case, status="skipped", reason=OUT_OF_BUDGET)
        try:
            plan, config = compiler.ask("plan", workload, timeout=_TIMEOUT)
            case = replace(case, plan=plan)
            checked, measurements = checker.ask("check", workload, config, timeout=_TIMEOUT)
        except WorkerError as error:
            return replace(case, status="failed", reason=str(error))
        return replace(case, checked=checked).concluded(measurements)

    with contextlib.ExitStack() as stack:
        pairs = [
            (
                stack.enter_context(Remote(Compiler, quiet | {"TRITON_INTERPRET": "0"}, log)),
                stack.enter_context(Remote(Checker, quiet | {"TRITON_INTERPRET": "1"}, log)),
            )
            for _ in range(processes)
        ]
        yield from each(pairs, jobs, work)


class Compiler:
    def __init__(self) -> None:
        driver.set_active(StandInDriver(TARGET))

    def plan(self, workload: Workload) -> tuple[Plan, Config]:
        request = workload.request(target=TARGET)
        return plan_of(request, DEVICE.l2_bytes), request.choice().config

    def require_sound(self) -> None:
        """An exception leaves nothing behind here."""


class Checker:
    def __init__(self) -> None:
        interpreter.mend()

    @torch.no_grad()
    def check(self, workload: Workload, full_size: Config) -> tuple[str, dict[str, Measurement]]:
        """What was run, and the errors of tritonops and of eager PyTorch."""
        small = shrink(workload, full_size.algorithm)
        if elements(small) > _MAX_ELEMENTS:
            note = f"too large for the interpreter: it does not shrink to {_MAX_ELEMENTS:,} elements"
            return "", {OURS: Measurement("skipped", note)}
        request = in_miniature(small, "cpu")
        config, judge = _nearest(request, full_size), Judge(request)
        ours = judge.check(lambda: request.run(config), rival=False)
        try:
            eager = judge.check(lambda: formula(small.op, small.args)(**_given(small, request)), rival=True)
        except (NotApplicable, RuntimeError) as error:  # some ops have no half-precision kernel for the CPU
            eager = Measurement("not applicable", describe(error))
        return f"{spelled(small)} with {config}", {OURS: ours, EAGER: eager}

    def require_sound(self) -> None:
        """An exception leaves nothing behind here."""


def _given(workload: Workload, request: Request) -> dict[str, object]:
    first = next(iter(request.arguments))
    return {name: request.arguments[name] for name in (first, *workload.args)}


def _nearest(request: Request, wanted: Config) -> Config:
    """The small call's configuration that is most like the full-size one, so that the same kernels are checked."""
    return max(
        request.candidates(),
        key=lambda config: (config.algorithm == wanted.algorithm, len(set(config.knobs) & set(wanted.knobs))),
    )
