"""The part of a search that runs on the GPU: checks each configuration of one call, then times the right ones."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.schedule import Config
from .._core.target import Target
from .._runtime import launch
from .._runtime.planning import Request
from .accuracy import Expected, spoil
from .timing import Stopwatch, Timing, duplicate, measure_copy
from .worker import describe
from .workloads import Workload

# Samples for each runner in a round, and how much slower than the best it may then be and stay in. Short rounds in
# turn, rather than one long run each, spread any drift of the GPU's clocks over all.
_ROUNDS = ((3, 1.25), (4, 1.10), (4, 1.05), (4, 1.05), (4, math.inf))
_STREAM_SAMPLES = 5


class Verdict(enum.StrEnum):
    COMPILED = "compiled"  # and not yet run
    UNCOMPILABLE = "does not compile"
    TOO_LARGE = "does not fit"
    SPILLS = "spills"
    FAILED = "does not run"
    CRASHED = "crashes"  # and takes the GPU's context with it
    WRONG = "wrong"
    MORE_LAUNCHES = "slower without a CUDA graph"
    SLOW = "slow"  # timed, and dropped before the last round
    TIMED = "timed"


@dataclass
class Candidate:
    config: Config
    verdict: Verdict = Verdict.COMPILED
    reason: str = ""
    registers: int | None = None  # the most of its launches, as is `spilled`
    spilled: int | None = None
    error: float | None = None
    timing: Timing | None = None

    def drop(self, verdict: Verdict, reason: str) -> None:
        self.verdict, self.reason, self.timing = verdict, reason, None


class _Runner(NamedTuple):
    calls: Sequence[Callable[[], None]]  # one for each set of tensors
    launches: int


class _ContextLost(Exception):
    pass


def race(
    workload: Workload, device: torch.device, candidates: list[Candidate], target: Target,
    stopwatch_type: type[Stopwatch], floor: bool, seconds: float = math.inf,
) -> tuple[list[Candidate], Timing | None]:  # fmt: skip
    """The candidates with their verdicts, and with `floor` the time of a plain copy. The first is the heuristic's.

    It ends early at a candidate that crashes, after which this process cannot use the GPU again. After
    `seconds`, it times the candidates that it has got to.
    """
    deadline = time.monotonic() + seconds
    with launch.on(device), contextlib.suppress(_ContextLost):
        request = workload.request(device, target)
        stopwatch = stopwatch_type(device, request.bytes_moved())
        track = _Track(request, stopwatch)
        samplers: dict[int, Callable[[int], list[float]]] = {}
        for i, candidate in enumerate(candidates):
            if candidate.verdict is Verdict.COMPILED and (not samplers or time.monotonic() < deadline):
                with _blaming(candidate, device):
                    if sampler := track.admit(candidate):
                        samplers[i] = sampler
        _run_rounds(candidates, samplers, device)
        return candidates, measure_copy(device, request.bytes_moved(), 7, stopwatch) if floor else None
    return candidates, None


def release(device: torch.device) -> None:
    """Hands memory back between races. Raises an error if the GPU's context is lost."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


class _Track:
    """The tensors that all candidates run on. Results and scratch are among them, so that they can be poisoned."""

    def __init__(self, request: Request, stopwatch: Stopwatch) -> None:
        self._request, self._stopwatch, self._expected = request, stopwatch, Expected(request)
        self._expected.require_checkable()
        first = request.tensors | {view.slot: view.empty(request.device) for view in request.fresh}
        self._slots = list(first)
        self._results = [first[view.slot] for view in request.results]
        self._sets = [list(first.values())]
        self._sets += [list(map(duplicate, first.values())) for _ in range(stopwatch.copies - 1)]
        self._usual: _Runner | None = None  # of the first candidate that is right
        self._usual_in_stream: Timing | None = None

    def admit(self, candidate: Candidate) -> Callable[[int], list[float]] | None:
        """What takes samples of the candidate's time, if it is right and would not slow eager calls down."""
        schedule = self._request.schedule(candidate.config)
        scratch = {view.slot: view.empty(self._request.device) for view, _ in schedule.scratch}
        without_arena = replace(schedule, scratch=[], scratch_bytes=0)
        program = launch.load(without_arena, [*self._slots, *scratch], [], self._request.device)

        def run(tensors: Sequence[Tensor]) -> None:
            operands = [*tensors, *scratch.values()]
            program(operands, [operand.data_ptr() for operand in operands])

        # Otherwise a candidate that writes nothing would pass on what the one before it left.
        for tensor in (*self._results, *scratch.values()):
            spoil(tensor)
        self._expected.restore()
        run(self._sets[0])
        accuracy = self._expected.check(self._results)
        candidate.error = accuracy.error
        if not accuracy.ok:
            candidate.drop(Verdict.WRONG, f"error {accuracy.error:.2g}, tolerance {accuracy.tolerance:.2g}")
            return None
        runner = _Runner([functools.partial(run, tensors) for tensors in self._sets], len(schedule.launches))
        self._usual = self._usual or runner
        if runner.launches > self._usual.launches:  # a graph hides part of what each launch costs
            usual = self._usual_in_stream or self._stopwatch.in_stream(self._usual.calls, _STREAM_SAMPLES)
            self._usual_in_stream, own = usual, self._stopwatch.in_stream(runner.calls, _STREAM_SAMPLES)
            if own.median > usual.median:
                candidate.drop(Verdict.MORE_LAUNCHES, f"{own.median:.1f} µs against {usual.median:.1f}")
                return None
        return self._stopwatch.prepare(runner.calls)


def _run_rounds(
    candidates: list[Candidate], samplers: dict[int, Callable[[int], list[float]]], device: torch.device
) -> None:
    samples: dict[int, list[float]] = {i: [] for i in samplers}
    for count, slack in _ROUNDS:
        timings = {}
        for i in samples:
            with _blaming(candidates[i], device):
                samples[i] += samplers[i](count)
                candidates[i].timing = timings[i] = Timing.of(samples[i])
                candidates[i].verdict = Verdict.SLOW
        best = min((timing.median for timing in timings.values()), default=0.0)
        samples = {i: samples[i] for i, timing in timings.items() if i == 0 or timing.median <= slack * best}
    for i in samples:
        candidates[i].verdict = Verdict.TIMED


@contextlib.contextmanager
def _blaming(candidate: Candidate, device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        candidate.drop(Verdict.FAILED, describe(error))
        try:
            release(device)
        except RuntimeError:
            candidate.verdict = Verdict.CRASHED
            raise _ContextLost from None
