"""`tritonops-tune run`: which cases to search, and what is shown and kept of each."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import torch

from tritonops import _configs
from tritonops._configs import store
from tritonops._configs.keys import Key
from tritonops._core.files import cause
from tritonops._core.target import TARGETS, Target, target_of
from tritonops._tuning import search as _search
from tritonops._tuning.race import Verdict
from tritonops._tuning.search import Search, Tuner
from tritonops._tuning.workloads import Workload

from . import _report
from ._errors import Refusal
from ._report import counted

DEVICE = torch.device("cuda", 0)  # CUDA_VISIBLE_DEVICES chooses among several


def tune(
    workloads: Sequence[Workload], retune: bool, budget: float, jobs: int | None, log: Path | None, export: Path | None
) -> int:
    if not _search.can_measure(DEVICE):
        why = "TRITON_INTERPRET is set" if torch.cuda.is_available() else "torch finds none"
        raise Refusal(f"tuning needs a GPU, and {why}; --dry-run compiles the candidates without one")
    start, target = time.monotonic(), target_of(DEVICE)
    store.require_writable(target.name)
    cases = _untuned(workloads, target, retune)
    progress = _Progress(cases, log)

    def update_export() -> None:
        if export is not None:
            store.read(target.name).add_to(export)

    update_export()  # a file that cannot be written is refused before any work
    covered = f"; the cache or an earlier case covers {len(workloads) - len(cases)}" * (len(cases) < len(workloads))
    print(f"Tuning {counted(len(cases), 'case')} on {target.name}{covered}", flush=True)
    if not cases:
        return 0
    entries, failed = [], 0
    with Tuner(jobs) as tuner:
        for search in tuner.compiled(cases, target, start + budget):
            tuner.measure(search, DEVICE, floor=log is not None)
            if entry := search.entry():
                store.add(target.name, [entry])
                update_export()
                entries.append(entry)
            failed += entry is None or entry.heuristic_microseconds is None
            progress.report(search, _report.outcome(search))
    print(f"Tuned {counted(len(entries), 'case')} in {time.monotonic() - start:.0f} s: {store.path_of(target.name)}")
    if gains := [
        entry.heuristic_microseconds / entry.microseconds for entry in entries if entry.heuristic_microseconds
    ]:
        better = sum(gain > 1 for gain in gains)
        print(
            f"{better} beat the heuristic; the geometric mean of all gains is {statistics.geometric_mean(gains):.2f}x"
        )
    return progress.finish(failed, "The same command goes on from here.")


def rehearse(
    workloads: Sequence[Workload], target: Target | None, budget: float, jobs: int | None, log: Path | None
) -> int:
    target = target or (target_of(DEVICE) if _search.can_measure(DEVICE) else TARGETS["h100"])
    cases = [workload for workload in workloads if not workload.request().is_empty]
    progress, failed = _Progress(cases, log), 0
    print(f"Compiling the candidates of {counted(len(cases), 'case')} for {target.name}", flush=True)
    with Tuner(jobs, measuring=False) as tuner:
        for search in tuner.compiled(cases, target, time.monotonic() + budget):
            failed += bool(search.failure) or search.candidates[0].verdict is not Verdict.COMPILED
            progress.report(search, _report.listing(search))
    print("This was a dry run: nothing was timed, and nothing was stored.")
    return progress.finish(failed, "What was compiled stays in Triton's cache.")


def _untuned(workloads: Iterable[Workload], target: Target, retune: bool) -> list[Workload]:
    """The first case of each bucket that needs a search."""
    buckets: dict[Hashable, Workload] = {}
    for workload in workloads:
        request = workload.request(target=target)
        try:
            if not request.is_empty and (retune or not _configs.is_tuned(request)):
                buckets.setdefault(Key.of(request).bucket, workload)
        except Exception:  # it cannot be planned: its search will say why, without holding up the others
            buckets[workload.name] = workload
    return list(buckets.values())


class _Progress:
    def __init__(self, cases: Sequence[Workload], log: Path | None) -> None:
        self._done, self._total, self._log = 0, len(cases), log
        self._width = min(max((len(case.name) for case in cases), default=0), 40)
        self._append("")  # a log that cannot be written is refused before any work

    def report(self, search: Search, lines: Iterable[str]) -> None:
        self._done += 1
        self._append(json.dumps(_report.log_record(search)) + "\n")
        position = f"[{self._done:{len(str(self._total))}}/{self._total}]"
        print(f"{position} {search.workload.name:{self._width}} ", "\n".join(lines), flush=True)

    def finish(self, failed: int, advice: str) -> int:
        if self._done < self._total:
            print(f"The budget ran out with {counted(self._total - self._done, 'case')} left. {advice}")
        if failed:
            print(f"{counted(failed, 'case')} failed, or had a heuristic choice that did.")
        return int(failed > 0)

    def _append(self, text: str) -> None:
        if self._log is not None:
            try:
                with self._log.open("a", encoding="utf-8") as file:
                    file.write(text)
            except OSError as error:
                raise Refusal(f"{self._log}: {cause(error)}") from None
