"""What is left to do, given earlier results from the same kind of device."""

from __future__ import annotations

from collections.abc import Sequence

from tritonops._core.target import Target

from .._cases.jobs import Job
from .._results.merging import is_settled
from .._results.records import Case, Results


def remaining(jobs: Sequence[Job], earlier: Results, versions: dict[str, str], target: Target) -> list[Job]:
    """Each with only the rivals that it lacks. Jobs that lack one come first, and then those measured longest ago.

    A result of tritonops holds while all `versions` and the configuration are the same, and a rival's while torch is.
    """
    versions_of = {run.started: run.versions for run in (*earlier.earlier_runs, earlier.run)}
    known = {(case.name, case.call): case for case in earlier.cases if case.was_attempted}

    def has_rival(case: Case, name: str) -> bool:
        taken = case.measurements.get(name)
        if taken is None or not is_settled(taken, earlier.timed):
            return False
        return versions_of.get(taken.run, {}).get("torch") == versions["torch"]

    def holds(case: Case, job: Job) -> bool:
        if case.status != "ok" or case.plan is None or versions_of.get(earlier.run_of(case)) != versions:
            return False
        config, source = job.workload.request(target=target).choice()
        return (case.plan.config, case.plan.is_tuned) == (str(config), source != "heuristic")

    left: list[tuple[Job, str]] = []
    for job in jobs:
        case = known.get((job.case.name, job.case.call))
        if case is None:
            left.append((job, ""))
            continue
        lacking = tuple(name for name in job.rivals if not has_rival(case, name))
        if lacking or not holds(case, job):
            left.append((job._replace(rivals=lacking), earlier.run_of(case)))
    left.sort(key=lambda pair: (bool(pair[0].case.sweep), not pair[0].rivals, pair[1]))
    return [job for job, _ in left]
