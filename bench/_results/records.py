"""What results.json holds."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from tritonops._integration.definition import Family

# The names under which a case's measurements are stored.
OURS, UNTUNED, COPY = "tritonops", "untuned", "copy"
RIVALS = ("eager", "compile", "max-autotune", "freezing", "liger", "flaggems", "vllm", "flashinfer")
EAGER, COMPILE, MAX_AUTOTUNE, FREEZING, LIGER, FLAGGEMS, VLLM, FLASHINFER = RIVALS
LABELS = {
    OURS: "tritonops",
    UNTUNED: "tritonops, untuned",
    COPY: "device copy",
    EAGER: "eager PyTorch",
    COMPILE: "torch.compile",
    MAX_AUTOTUNE: "torch.compile, max-autotune",
    FREEZING: "torch.compile, freezing",
    LIGER: "Liger",
    FLAGGEMS: "FlagGems",
    VLLM: "vLLM",
    FLASHINFER: "FlashInfer",
}

DEPENDENT_LAUNCH = "dependent launch"  # stands among a run's versions if tritonops had it switched on

Moment = Annotated[str, "ISO 8601 in UTC, so that the order of texts is that of times"]


class ResultsError(ValueError):
    """A file is not one of results, or two of them do not belong together."""


@dataclass
class Time:
    """Device time of one call, in microseconds."""

    median: float
    spread: float  # the interquartile range of the samples

    def __post_init__(self) -> None:
        if self.median <= 0 or self.spread < 0:
            raise ResultsError(f"a time must be positive, got {self.median} with a spread of {self.spread}")


@dataclass
class Measurement:
    """One implementation on one case."""

    # "rounded": a rival that is outside the tolerance only by the rounding between its steps
    status: Literal["ok", "rounded", "wrong", "failed", "not applicable", "skipped"]
    note: str = ""
    error: float | None = None  # against float64; None where it is not finite
    tolerance: float | None = None
    time: Time | None = None
    wall_us: float | None = None
    first_call_s: float | None = None
    extra_bytes: int | None = None  # at the peak, beyond the results
    run: Moment = ""  # `started` of the run that took it

    def __post_init__(self) -> None:
        if self.time and self.status not in ("ok", "rounded"):
            raise ResultsError(f"a result that is {self.status} cannot have a time")


@dataclass
class Kernel:
    """One launch, and what its machine code shows."""

    name: str
    programs: int
    warps: int
    registers: int
    spill_bytes: int
    load_bits: int | None  # the width that carries the most bits, in the code as written


@dataclass
class Plan:
    """The full-size call as tritonops runs it."""

    config: str
    source: str
    untuned_config: str
    kernels: list[Kernel]
    input_bytes: int
    operand_bytes: int  # each operand read once, and each result written once
    floor_bytes: int  # with a second read of the input, where L2 cannot hold one reduction
    bytes_moved: int  # with any second read that this configuration makes
    scratch_bytes: int
    flops: int | None = None

    @property
    def is_tuned(self) -> bool:
        return self.source != "heuristic"


@dataclass
class Case:
    name: str
    op: str
    family: Family
    call: str  # the arguments, for people; equal calls are the same workload
    model: str = ""
    sweep: str = ""  # the series that this case is a point of, if any
    position: int = 0  # within that series: a width or a side
    status: Literal["ok", "wrong", "failed", "skipped", "pending"] = "pending"
    reason: str = ""
    checked: str = ""  # the shrunken call that an untimed run checked
    plan: Plan | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)
    run: Moment = ""  # `started` of the run that it is from

    @property
    def was_attempted(self) -> bool:
        return self.status not in ("skipped", "pending")

    def time(self, name: str) -> Time | None:
        found = self.measurements.get(name)
        return found.time if found else None

    def concluded(self, measurements: dict[str, Measurement]) -> Case:
        """A case is right if tritonops is, tuned and untuned. What a rival does is the rival's affair."""
        for name in (OURS, UNTUNED):
            own = measurements.get(name)
            if own and (own.status in ("wrong", "failed") or (name, own.status) == (OURS, "skipped")):
                reason = own.note if name == OURS else f"untuned: {own.note}"
                untimed = {name: replace(taken, time=None, wall_us=None) for name, taken in measurements.items()}
                return replace(self, status=own.status, reason=reason, measurements=untimed)  # type: ignore[arg-type]
        return replace(self, status="ok", measurements=measurements)


@dataclass
class Device:
    """Where the kernels ran or, in an untimed run, what they were compiled for."""

    name: str
    multiprocessors: int
    l2_bytes: int
    memory_bytes: int | None = None


@dataclass
class Run:
    started: Moment
    versions: dict[str, str]
    commit: str | None


@dataclass
class Results:
    timed: bool
    device: Device
    started: Moment
    versions: dict[str, str]  # with "sources", a hash of the library's code
    commit: str | None
    cases: list[Case]
    earlier_runs: list[Run] = field(default_factory=list)  # that were merged into this one
    superseded: list[Case] = field(default_factory=list)  # other calls that these names stood for in those runs

    @property
    def run(self) -> Run:
        return Run(self.started, self.versions, self.commit)

    def run_of(self, case: Case) -> str:
        """Also for files in which only the measurements say."""
        return case.run or getattr(case.measurements.get(OURS), "run", "") or self.started

    @property
    def faults(self) -> list[Case]:
        return [case for case in self.cases if case.status in ("wrong", "failed")]


def encoded(value: Any) -> str:
    return json.dumps(value, default=vars)


def printable(text: str) -> str:
    """Without what could steer a terminal or break a table's row."""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)
