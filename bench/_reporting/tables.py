"""What a report says, as tables of plain text. The terminal, the Markdown summary and the page all show these."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple, get_args

from tritonops._integration.definition import Family

from .._judging import targets
from .._judging.compare import Comparison
from .._judging.targets import Figure, over_compile, over_eager, ranked, share_of_floor, speed_up
from .._results.records import (
    COPY,
    DEPENDENT_LAUNCH,
    EAGER,
    FLAGGEMS,
    FLASHINFER,
    LABELS,
    LIGER,
    OURS,
    RIVALS,
    UNTUNED,
    VLLM,
    Case,
    Results,
)

EXTREMES = 8  # rows of losses, and of wins


class Cell(NamedTuple):
    text: str
    value: float | None = None  # to sort by
    tone: str = ""  # "good" or "bad"


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def is_numeric(self, column: int) -> bool:
        return any(row[column].value is not None for row in self.rows)


Column = tuple[str, Callable[[Case], Cell]]


def number(value: float | None, form: str, tone: str = "") -> Cell:
    return Cell("") if value is None else Cell(format(value, form), value, tone)


def ratio(value: float | None) -> Cell:
    return Cell("") if value is None else Cell(f"{value:.2f}x", value, "bad" if round(value, 2) < 1 else "")


def microseconds(value: float | None) -> Cell:
    return number(value, ",.0f" if value and value >= 1000 else ".1f" if value and value >= 10 else ".2f")


def headline(results: Results) -> str:
    counts: Counter[str] = Counter(case.status for case in results.cases)
    words = {"ok": "right", "wrong": "WRONG", "failed": "FAILED", "skipped": "skipped", "pending": "not reached"}
    tally = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    if results.timed:
        return f"Timed on {results.device.name}, {_tuning(results)}. Cases: {tally}."
    return (
        "Nothing was timed. This run checks the kernels under Triton's interpreter on shrunken cases, and compiles the "
        f"full-size plans for {results.device.name}. Cases: {tally}."
    )


def _tuning(results: Results) -> str:
    plans = [case.plan for case in results.cases if case.plan and not case.sweep]
    tuned = sum(plan.is_tuned for plan in plans)
    return "untuned" if not tuned else "tuned" if tuned == len(plans) else f"tuned in {tuned} of {len(plans)} workloads"


def provenance(results: Results) -> list[str]:
    def line(started: str, versions: dict[str, str], commit: str | None) -> str:
        return ", ".join([started, f"commit {commit or 'unknown'}", *map(" ".join, versions.items())])

    earlier = [f"Merged with the run of {line(run.started, run.versions, run.commit)}" for run in results.earlier_runs]
    return [f"Run of {line(results.started, results.versions, results.commit)}", *earlier]


def caveats(results: Results) -> list[str]:
    """What a reader must know to take the figures at their worth."""
    cases = targets.workloads(results)
    if not results.timed or not cases:
        return []
    notes = []
    versions = {run.started: run.versions for run in (*results.earlier_runs, results.run)}
    if older := sum(versions.get(results.run_of(case)) != results.versions for case in cases):
        notes.append(f"tritonops was timed with other sources or versions in {older} of {len(cases)} workloads.")
    for name in RIVALS:
        taken = [(case.measurements[name], case) for case in cases if name in case.measurements]
        missing = Counter(one.status for one, _ in taken if not one.time) + Counter(
            {"not run": len(cases) - len(taken)}
        )
        if not taken:
            notes.append(f"{LABELS[name]} was not run.")
        elif missing:
            reasons = ", ".join(f"{count} {status}" for status, count in missing.items())
            notes.append(f"{LABELS[name]} has a time in {len(cases) - missing.total()} workloads ({reasons}).")
        if apart := sum(bool(one.time) and one.run != case.measurements[OURS].run for one, case in taken):
            notes.append(
                f"{LABELS[name]} was timed in another run than tritonops in {apart} of {len(cases)} workloads."
            )
    return notes


def verdicts(results: Results) -> list[Table]:
    tables = [_verdicts("Targets for norms and pooling", targets.judge(results, targets.CORE))]
    for title, group in (("Targets by op", targets.BY_OP), ("Targets for the layers around them", targets.LAYERS)):
        verdicts = targets.judge(results, group)
        if any(verdict.figures for verdict in verdicts):
            tables.append(_verdicts(title, verdicts))
    return tables


def faults(results: Results) -> Table:
    order = ("wrong", "failed", "skipped")
    rows = [
        [Cell(case.name), Cell(status, tone="" if status == "skipped" else "bad"), Cell(case.reason)]
        for status in order
        for case in results.cases
        if case.status == status
    ]
    return Table("Cases without a right result", ["Case", "Outcome", "Cause"], rows)


def extremes(results: Results) -> list[Table]:
    """The two ends of one ranking, by speed-up over whichever rival was fastest."""

    def fastest(case: Case) -> Cell:
        return Cell(min((time.median, name) for name in RIVALS if (time := case.time(name)))[1])

    order = [case for case, _ in ranked(targets.workloads(results), _over_best)]
    columns = [_NAME, _TIME, ("Fastest rival", fastest), ("Speed-up", lambda case: ratio(_over_best(case))), _SHARE]
    wins = [case for case in order[::-1][:EXTREMES] if (_over_best(case) or 0) > 1]
    return [
        _table("Worst against the fastest rival", columns, order[:EXTREMES]),
        _table("Best against the fastest rival", columns, wins),
    ]


def families(results: Results) -> Table:
    def mean(cases: list[Case], figure: Figure) -> float | None:
        values = [value for _, value in ranked(cases, figure)]
        return geometric_mean(values) if values else None

    rows = [
        [
            Cell(family),
            number(len(cases), "d"),
            ratio(mean(cases, over_eager)),
            ratio(mean(cases, over_compile)),
            number(mean(cases, targets.large_share_of_floor), ".0%"),
        ]
        for family, cases in by_family(results).items()
    ]
    headers = ["Family", "Cases", "vs eager", "vs compile", "Of floor, 64 MB and more"]
    return Table("Geometric means by family", headers, rows)


def by_family(results: Results) -> dict[str, list[Case]]:
    cases = targets.workloads(results)
    grouped = {family: [case for case in cases if case.family == family] for family in get_args(Family)}
    return {family: members for family, members in grouped.items() if members}


def cases(results: Results, brief: bool = False) -> Table:
    """`brief` fits a terminal."""
    shown = [case for case in results.cases if case.status == "ok"]
    if not results.timed:
        columns = [_NAME, _LAUNCHES, _MOVED, _LOADS, _REGISTERS, _SPILLS, *([] if brief else [_SCRATCH]), _ERROR]
        return _table("Static figures and errors", [*columns, *([] if brief else [_EAGER_ERROR])], shown)
    versus: list[Column] = [
        ("vs eager", lambda case: ratio(over_eager(case))),
        ("vs compile", lambda case: ratio(over_compile(case))),
        *map(_versus, (LIGER, FLAGGEMS, VLLM)),
        _versus(FLASHINFER, "" if DEPENDENT_LAUNCH in results.versions else ", which alone uses dependent launch"),
    ]
    speed = [_TIME, _BANDWIDTH, _SHARE] if brief else [_FLOOR, _TIME, _SPREAD, _BANDWIDTH, _SHARE]
    rest = [] if brief else [("vs untuned", lambda case: ratio(targets.over_untuned(case))), _ERROR, _EAGER_ERROR]
    return _table("Cases", [_NAME, *speed, _FLOPS, *versus, *rest], shown)


def measurements(case: Case) -> Table:
    rows = [
        [
            Cell(LABELS[name]),
            microseconds(one.time.median if one.time else None),
            microseconds(one.time.spread if one.time else None),
            number(targets.bandwidth(case, name), ".2f"),
            number(targets.teraflops(case, name) if name != COPY else None, ".1f"),
            microseconds(one.wall_us),
            number(one.first_call_s, ".3f"),
            number(one.extra_bytes, ","),
            number(one.error, ".1e"),
            Cell(": ".join(filter(None, [one.status, one.note])), tone="bad" * (one.status in ("wrong", "failed"))),
        ]
        for name in (OURS, UNTUNED, *RIVALS, COPY)
        if (one := case.measurements.get(name))
    ]
    headers = ["", "µs", "± µs", "TB/s", "TFLOP/s", "Wall µs", "First call s", "Extra bytes", "Error", "Outcome"]
    return _without_empty_columns(Table("", headers, rows))


def changes(comparison: Comparison) -> Table:
    rows = [
        [
            *map(Cell, (change.case, change.subject, change.old, change.new, change.amount)),
            Cell("worse", tone="bad") if change.worse else Cell("better", tone="good"),
        ]
        for change in sorted(comparison.changes, key=lambda change: not change.worse)
    ]
    return Table("Changes", ["Case", "What", "Old", "New", "Change", ""], rows)


def _over_best(case: Case) -> float | None:
    return speed_up(case, *RIVALS)


def _verdicts(title: str, verdicts: list[targets.Verdict]) -> Table:
    rows = [
        [
            Cell(verdict.target.subject),
            Cell(verdict.target.goal),
            Cell(verdict.target.show(verdict.value), verdict.value) if verdict.figures else Cell(""),
            Cell(verdict.word, tone={"met": "good", "missed": "bad"}.get(verdict.word, "")),
            Cell(verdict.detail),
        ]
        for verdict in verdicts
    ]
    return Table(title, ["Target", "Goal", "Result", "Verdict", "Over"], rows)


def _versus(rival: str, note: str = "") -> Column:
    return f"vs {LABELS[rival]}{note}", lambda case: ratio(speed_up(case, rival))


def _table(title: str, columns: Sequence[Column], members: Sequence[Case]) -> Table:
    rows = [[cell(case) for _, cell in columns] for case in members]
    return _without_empty_columns(Table(title, [header for header, _ in columns], rows))


def _without_empty_columns(table: Table) -> Table:
    used = [i for i in range(len(table.headers)) if any(row[i].text for row in table.rows)]
    return Table(table.title, [table.headers[i] for i in used], [[row[i] for i in used] for row in table.rows])


def _of_plan(field: str, form: str, unit: float = 1) -> Callable[[Case], Cell]:
    return lambda case: number(getattr(case.plan, field) / unit if case.plan else None, form)


def _most(field: str, bad_above: float = float("inf")) -> Callable[[Case], Cell]:
    def cell(case: Case) -> Cell:
        most = max((getattr(kernel, field) for kernel in (case.plan.kernels if case.plan else ())), default=None)
        return number(most, ",", "bad" if most and most > bad_above else "")

    return cell


def _load_widths(case: Case) -> Cell:
    widths = [kernel.load_bits for kernel in (case.plan.kernels if case.plan else ()) if kernel.load_bits]
    return Cell("/".join(map(str, widths if len(widths) <= 3 else dict.fromkeys(widths))), min(widths, default=None))


def _error(name: str) -> Callable[[Case], Cell]:
    return lambda case: number(getattr(case.measurements.get(name), "error", None), ".1e")


_NAME: Column = ("Case", lambda case: Cell(case.name))
_TIME: Column = ("µs", lambda case: microseconds(getattr(case.time(OURS), "median", None)))
_SPREAD: Column = ("± µs", lambda case: microseconds(getattr(case.time(OURS), "spread", None)))
_BANDWIDTH: Column = ("TB/s", lambda case: number(targets.bandwidth(case), ".2f"))
_FLOPS: Column = ("TFLOP/s", lambda case: number(targets.teraflops(case), ".1f"))
_SHARE: Column = ("Of floor", lambda case: number(share_of_floor(case), ".0%"))
_FLOOR: Column = ("MB", _of_plan("floor_bytes", ",.2f", 1e6))
_MOVED: Column = ("MB moved", _of_plan("bytes_moved", ",.2f", 1e6))
_SCRATCH: Column = ("Scratch bytes", _of_plan("scratch_bytes", ",.0f"))
_LAUNCHES: Column = ("Launches", lambda case: number(len(case.plan.kernels) if case.plan else None, "d"))
_LOADS: Column = ("Load bits", _load_widths)
_REGISTERS: Column = ("Registers", _most("registers"))
_SPILLS: Column = ("Spills", _most("spill_bytes", bad_above=0))
_ERROR: Column = ("Error", _error(OURS))
_EAGER_ERROR: Column = ("Eager's error", _error(EAGER))
