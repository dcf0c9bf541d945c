"""The format of results.json: what it holds, and how it is written and read."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from tritonops._core.files import cause, read_json, shown, write_atomically
from tritonops._integration.definition import Family

FORMAT_VERSION = 1
RESULTS = "results.json"
_LARGEST = 1e30
_hints: Callable[[Any], dict[str, Any]] = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))

# The names under which a case's measurements are stored.
OURS, UNTUNED, COPY = "tritonops", "untuned", "copy"
EAGER, COMPILE, MAX_AUTOTUNE, LIGER, FLAGGEMS = RIVALS = ("eager", "compile", "max-autotune", "liger", "flaggems")
LABELS = {
    OURS: "tritonops",
    UNTUNED: "tritonops, untuned",
    COPY: "device copy",
    EAGER: "eager PyTorch",
    COMPILE: "torch.compile",
    MAX_AUTOTUNE: "torch.compile, max-autotune",
    LIGER: "Liger",
    FLAGGEMS: "FlagGems",
}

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
    versions: dict[str, str]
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


def save(results: Results, path: Path) -> None:
    """A case to a line. A reader, or a kill, at any moment finds a whole file."""
    document: dict[str, Any] = {"version": FORMAT_VERSION} | vars(results)
    cases = ",\n".join(map(encoded, document.pop("cases")))
    fields = "".join(f"{encoded(name)}: {encoded(value)},\n" for name, value in document.items())
    write(path, f'{{\n{fields}"cases": [\n{cases}\n]\n}}\n')


def write(path: Path, text: str) -> None:
    try:
        write_atomically(path, text)
    except (OSError, ValueError) as error:
        raise ResultsError(f"{path}: {cause(error)}") from None


def load(path: Path) -> Results:
    """From a results file, or from the folder that holds results.json."""
    path = path / RESULTS if path.is_dir() else path
    try:
        document = read_json(path)
        if not isinstance(document, dict) or not {"version", "timed", "cases"} <= document.keys():
            raise ValueError('these are not results of tritonops-bench, which have a "version", "timed" and "cases"')
        if document["version"] != FORMAT_VERSION:
            raise ValueError(
                f"the format's version is {shown(document['version'])}, and only {FORMAT_VERSION} is known"
            )
        results = _parse(Results, document, "results")
        if len({case.name for case in results.cases}) < len(results.cases):
            raise ValueError("two cases have the same name")
    except (OSError, ValueError) as error:
        raise ResultsError(f"{path}: {cause(error)}") from None
    return results


def _parse(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind`. Unknown fields are ignored, so adding one needs no new version."""
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _parse(parameters[0], value, where)
    if origin is list and isinstance(value, list):
        return [_parse(parameters[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        items = {printable(key): item for key, item in value.items()}
        return {key: _parse(parameters[1], item, f"{where}.{key}") for key, item in items.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        given = {name: _parse(hint, value[name], f"{where}.{name}") for name, hint in hints.items() if name in value}
        for member in dataclasses.fields(kind):
            if member.name not in given and member.default is member.default_factory is dataclasses.MISSING:
                raise ResultsError(f"{where}.{member.name} is missing")
        try:
            return kind(**given)  # type: ignore[operator]
        except ResultsError as error:
            raise ResultsError(f"{where}: {error}") from None
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < _LARGEST:
        return value
    if (origin is Literal and value in parameters) or (kind is bool and type(value) is bool):
        return value
    if kind == Moment and type(value) is str:
        with contextlib.suppress(ValueError, OverflowError):
            if not value or (moment := datetime.fromisoformat(value)).tzinfo:
                return value and moment.astimezone(UTC).isoformat()
    if kind is str and type(value) is str:
        return printable(value)
    raise ResultsError(f"{where} cannot be {shown(value)}")


def printable(text: str) -> str:
    """Without what could steer a terminal or break a table's row."""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)
