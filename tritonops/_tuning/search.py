"""Finds the fastest right configuration for a workload.

Candidates compile in a pool of processes, and run in one more. The process that asks never runs one, so neither its
tensors nor its GPU context can come to harm.
"""

from __future__ import annotations

import concurrent.futures
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import torch
import triton

from .._configs.keys import Key
from .._configs.table import Entry
from .._core.target import INTERPRETING, Target
from .._runtime.launch import on
from .._runtime.planning import Request
from .._testing.machine_code import Code
from .compiler import Compiler
from .race import Candidate, Verdict, race, release
from .timing import Stopwatch, Timing
from .worker import Closing, Worker, WorkerError, describe
from .workloads import Workload

T = TypeVar("T")

_LEAST_GAIN = 0.01  # of the heuristic's time: steady samples can still be off by this much from run to run
_LOOKAHEAD = 24  # cases that compile while an earlier one is timed
_CRASHES = 3  # in one case, before it is given up: each costs a new process
_TIMEOUT = 120  # seconds for one case on the GPU


def can_measure(device: torch.device) -> bool:
    return device.type == "cuda" and not INTERPRETING and torch.cuda.is_available()


def is_capturing(device: torch.device) -> bool:
    with on(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@dataclass
class Search:
    """One workload's candidates, and what is known of each so far."""

    workload: Workload
    request: Request  # on meta tensors
    candidates: list[Candidate] = field(default_factory=list)  # the heuristic's is the first
    compiles: list[list[Future[Code]]] = field(default_factory=list)  # for each candidate's launches
    floor: Timing | None = None
    failure: str = ""

    @property
    def compiling(self) -> list[Future[Code]]:
        return [future for futures in self.compiles for future in futures if not future.done()]

    @property
    def winner(self) -> Candidate | None:
        """The heuristic's choice, unless another beats it by more than the noise."""
        finalists = [(c.timing, c) for c in self.candidates if c.timing and c.verdict is Verdict.TIMED]
        if self.failure or not finalists:
            return None
        (best, fastest), (usual, first) = min(finalists, key=lambda pair: pair[0]), finalists[0]
        noise = max(_LEAST_GAIN * usual.median, (usual.spread + best.spread) / 2)
        return first if first is self.candidates[0] and usual.median - best.median <= noise else fastest

    def entry(self) -> Entry | None:
        winner = self.winner
        if winner is None or winner.timing is None:
            return None
        usual = self.candidates[0].timing
        times = round(winner.timing.median, 3), usual and round(usual.median, 3)
        return Entry(Key.of(self.request), winner.config, *times, self.workload.name, triton.__version__)

    def screen(self, deadline: float = math.inf) -> None:
        """Waits for the compiler, and drops what its output rules out, and what it has not begun by the deadline."""
        limit = self.request.target.shared_memory
        if deadline < math.inf:
            concurrent.futures.wait(self.compiling, timeout=max(deadline - time.monotonic(), 0))
            for future in set(self.compiling).difference(*self.compiles[:1]):
                future.cancel()
        for candidate, futures in zip(self.candidates, self.compiles, strict=True):
            try:
                codes = [future.result() for future in futures]
            except Exception as error:
                candidate.drop(Verdict.UNCOMPILABLE, describe(error))
                continue
            if not codes:
                continue
            candidate.registers = max(code.registers for code in codes)
            candidate.spilled = max(code.spilled for code in codes)
            if (shared := max(code.shared_memory for code in codes)) > limit:
                candidate.drop(Verdict.TOO_LARGE, f"{shared:,} bytes of shared memory, of {limit:,}")
            elif candidate.spilled > (self.candidates[0].spilled or 0):  # so the heuristic's always competes
                candidate.drop(Verdict.SPILLS, f"{candidate.spilled:,} bytes a thread")
        if not self.failure and not any(candidate.verdict is Verdict.COMPILED for candidate in self.candidates):
            self.give_up()

    def give_up(self) -> None:
        first = self.candidates[0]
        self.failure = f"no candidate is usable; the heuristic's: {first.verdict} ({first.reason})"


class Tuner(Closing):
    """Holds the processes that searches share."""

    def __init__(self, jobs: int | None = None, measuring: bool = True) -> None:
        self._compiler = Compiler(jobs, launchers=measuring)
        self._worker = Worker()
        if measuring:
            self._worker.start()  # while the first kernels compile

    def start(self, workload: Workload, target: Target) -> Search:
        """Returns while the candidates compile."""
        search = Search(workload, workload.request(target=target))
        try:
            configs = search.request.candidates()
        except Exception as error:
            search.failure, configs = describe(error), []
        for config in configs:
            candidate, launches = Candidate(config), []
            try:
                launches = search.request.schedule(config).launches
            except Exception as error:
                candidate.drop(Verdict.UNCOMPILABLE, describe(error))
            search.candidates.append(candidate)
            search.compiles.append([self._compiler.submit(launch, target) for launch in launches])
        return search

    def compiled(self, workloads: Iterable[Workload], target: Target, deadline: float = math.inf) -> Iterator[Search]:
        """Screened searches as they become ready, until `time.monotonic()` passes `deadline`."""
        upcoming = iter(workloads)
        started: list[Search] = []
        while time.monotonic() < deadline:
            started += [self.start(workload, target) for workload in islice(upcoming, _LOOKAHEAD - len(started))]
            if not started:
                return
            # Out of turn if need be: one slow compile must not leave the GPU idle.
            ready = next((i for i, search in enumerate(started) if not search.compiling), None)
            if ready is None:
                concurrent.futures.wait(started[0].compiling, timeout=0.1)
                continue
            started[ready].screen()
            yield started.pop(ready)

    def measure(self, search: Search, device: torch.device, floor: bool = False, deadline: float = math.inf) -> None:
        """Races a screened search's candidates. What goes wrong ends up in their verdicts, or in its `failure`.

        With a `deadline` it leaves out the candidates that it has not got to halfway.
        """
        for _ in range(_CRASHES):
            if search.failure:
                return
            try:
                limit = deadline if deadline < math.inf else time.monotonic() + _TIMEOUT
                given = (search.candidates, search.request.target, Stopwatch, floor, (deadline - time.monotonic()) / 2)
                raced, search.floor = self.run(race, search.workload, device, *given, deadline=limit)
            except WorkerError as error:
                search.failure = str(error)
                return
            crashed = [i for i, candidate in enumerate(raced) if candidate.verdict is Verdict.CRASHED]
            new = [i for i in crashed if search.candidates[i].verdict is not Verdict.CRASHED]
            if not new:
                search.candidates = raced
                if search.winner is None:
                    search.give_up()
                return
            search.candidates[new[0]] = raced[new[0]]
            if new == [0]:  # the fault is then hardly one configuration's
                search.failure = f"the heuristic's choice crashes ({raced[0].reason})"
        search.failure = search.failure or f"{_CRASHES} candidates crash"

    def run(self, function: Callable[..., T], subject: object, device: torch.device, *args: Any, deadline: float) -> T:
        """`function(subject, device, *args)` in the measuring process, which is ended if it passes the deadline."""
        worker = self._worker
        try:
            worker.call(_set_precisions, [switch.fp32_precision for switch in _tf32_switches()], timeout=_TIMEOUT)
            return worker.call(function, subject, device, *args, timeout=max(deadline - time.monotonic(), 1))
        finally:
            worker.end_unless(release, device, timeout=_TIMEOUT)

    def close(self) -> None:
        self._compiler.close()
        self._worker.close()


def _tf32_switches() -> list[Any]:
    return [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]


def _set_precisions(precisions: list[str]) -> None:
    """They decide which kernels a float32 product runs."""
    for switch, precision in zip(_tf32_switches(), precisions, strict=True):
        switch.fp32_precision = precision
