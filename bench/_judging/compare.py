"""What changed for tritonops between two runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._results.records import OURS, Case, Results, ResultsError

_FAULTS = ("wrong", "failed")


class Change(NamedTuple):
    case: str
    subject: str
    old: str
    new: str
    worse: bool
    amount: str = ""


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    compared: int
    left_out: list[str]  # the names of cases that only one run has a result for, or whose calls differ

    @property
    def regressions(self) -> int:
        return len({change.case for change in self.changes if change.worse})


def compare(old: Results, new: Results, threshold: float, across_devices: bool = False) -> Comparison:
    """A time has changed when it moved by more than `threshold`, a fraction, and by more than both spreads together."""
    if old.timed != new.timed:
        raise ResultsError("only one of the two runs was timed")
    if old.device.name != new.device.name and not across_devices:
        raise ResultsError(
            f"the runs are of different devices, {old.device.name} and {new.device.name}: "
            "pass --across-devices to compare them all the same"
        )
    before, after = ({case.name: case for case in run.cases if case.status in ("ok", *_FAULTS)} for run in (old, new))
    common = [name for name, case in after.items() if name in before and before[name].call == case.call]
    if not common:
        raise ResultsError("the runs have no finished case in common")
    changes = [change for name in common for change in _changes(before[name], after[name], threshold)]
    return Comparison(changes, len(common), sorted((before.keys() | after.keys()) - set(common)))


def _changes(old: Case, new: Case, threshold: float) -> Iterator[Change]:
    was, now = old.time(OURS), new.time(OURS)
    if (old.status in _FAULTS) != (new.status in _FAULTS):
        yield Change(new.name, "outcome", old.status, new.status, new.status in _FAULTS)
    elif was and now:
        if abs(now.median - was.median) > max(threshold * was.median, was.spread + now.spread):
            before, after = (f"{time.median:.2f} ± {time.spread:.2f}" for time in (was, now))
            yield Change(new.name, "µs", before, after, now.median > was.median, f"{now.median / was.median - 1:+.1%}")
    elif new.status == "ok":
        for (subject, first), second in zip(_static(old).items(), _static(new).values(), strict=False):
            if first != second:
                yield Change(new.name, subject, f"{first:,}", f"{second:,}", second > first)


def _static(case: Case) -> dict[str, int]:
    """What an untimed run knows, and less of is better."""
    if case.plan is None:
        return {}
    spilled = sum(kernel.spill_bytes for kernel in case.plan.kernels)
    return {"launches": len(case.plan.kernels), "bytes moved": case.plan.bytes_moved, "bytes spilled": spilled}
