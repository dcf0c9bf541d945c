"""Runs on one kind of device as one.

Every choice here is a maximum under a total order, and nothing that a later choice could need is dropped. So a merge
gives the same result in any order and any grouping.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from tritonops._integration.definition import Family

from .records import LABELS, RIVALS, Case, Measurement, Results, ResultsError, encoded
from .storage import RESULTS, load

# Between attempts of the same second, the worse outcome stands.
_OUTCOMES = ("pending", "skipped", "ok", "failed", "wrong")


def merge(parts: Sequence[Results]) -> Results:
    """For each case and implementation, the latest attempt stands."""
    latest = max(parts, key=lambda part: (encoded(part.run), encoded(part.device)))
    attempts: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for part in parts:
        if reason := why_unlike(part, latest):
            raise ResultsError(f"{reason} cannot be merged")
        for case in (*part.cases, *part.superseded):
            attempts[case.name, case.call].append(replace(case, run=part.run_of(case)))
    merged = sorted((_merged(group, latest.timed) for group in attempts.values()), key=_rank)
    standing = {case.name: case for case in merged}
    runs = {encoded(run): run for part in parts for run in (*part.earlier_runs, part.run) if run != latest.run}
    return replace(
        latest,
        cases=sorted(standing.values(), key=_place),
        superseded=[case for case in merged if case is not standing[case.name]],
        earlier_runs=[runs[key] for key in sorted(runs)],
    )


def why_unlike(one: Results, other: Results) -> str:
    """Empty if they can be merged."""
    if one.timed != other.timed:
        return "a timed and an untimed run"
    names = sorted({one.device.name, other.device.name})
    return f"runs on different devices ({' and '.join(names)})" if len(names) > 1 else ""


def timings_in(folder: Path, new: Results) -> list[Results]:
    """The timed results in a folder, which have to be merged into `new` ones that are to be saved there."""
    path = folder / RESULTS
    old = load(path) if path.exists() else None
    if old is None or not any(case.time(name) for case in old.cases for name in LABELS):
        return []
    if reason := why_unlike(old, new):
        raise ResultsError(
            f"{path} holds timings from {old.device.name}, and {reason} cannot be merged: give another --out"
        )
    return [old]


def is_settled(taken: Measurement, timed: bool) -> bool:
    """Not so if it was skipped, or if it lost its time because tritonops was wrong in that case."""
    return taken.status != "skipped" and not (timed and taken.status in ("ok", "rounded") and not taken.time)


def _merged(attempts: list[Case], timed: bool) -> Case:
    """Our own old times never outlive a newer attempt, least of all one that went wrong. The rivals' do."""
    latest = max(attempts, key=_rank)
    measurements = _own(latest)
    for name in RIVALS:
        if taken := [case.measurements[name] for case in attempts if name in case.measurements]:
            measurements[name] = max(taken, key=lambda one: (is_settled(one, timed), one.run, encoded(one)))
    return replace(latest, measurements=measurements)


def _own(case: Case) -> dict[str, Measurement]:
    return {name: taken for name, taken in case.measurements.items() if name not in RIVALS}


def _rank(case: Case) -> tuple[Any, ...]:
    return case.was_attempted, case.run, _OUTCOMES.index(case.status), encoded(replace(case, measurements=_own(case)))


def _place(case: Case) -> tuple[Any, ...]:
    return case.sweep, case.position, get_args(Family).index(case.family), case.name
