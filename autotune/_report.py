"""A search's outcome, in words for the terminal and as JSON for the log."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import triton

from tritonops._tuning.race import Candidate, Verdict
from tritonops._tuning.search import Search

LOG_VERSION = 1

# These say that a kernel has a bug, where the other verdicts only say that a configuration is a poor one.
FAULTS = (Verdict.UNCOMPILABLE, Verdict.FAILED, Verdict.CRASHED, Verdict.WRONG)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def comparison(heuristic: float | None, winner: float) -> str:
    if heuristic is None:
        return f"heuristic unusable, winner {winner:.2f} us"
    return f"heuristic {heuristic:8.2f} us, winner {winner:8.2f} us, {heuristic / winner:.2f}x"


def outcome(search: Search) -> Iterator[str]:
    """A line for the case, then one for each kind of fault among its candidates."""
    if entry := search.entry():
        yield f"{comparison(entry.heuristic_microseconds, entry.microseconds)}  {entry.config}"
    else:
        yield f"FAILED: {search.failure}"
    for verdict in FAULTS:
        if faulty := [candidate for candidate in search.candidates if candidate.verdict is verdict]:
            share = f"{len(faulty)} of {len(search.candidates)}"
            yield f"    {verdict}: {share}, such as {faulty[0].config}: {faulty[0].reason}"


def listing(search: Search) -> Iterator[str]:
    """A line for the case, then one for each candidate."""
    verdicts = Counter(_status(candidate) for candidate in search.candidates)
    tally = ", ".join(f"{status}: {count}" for status, count in verdicts.items())
    yield f"FAILED: {search.failure}" if search.failure else f"{counted(len(search.candidates), 'candidate')} ({tally})"
    for i, candidate in enumerate(search.candidates):
        registers = "" if candidate.registers is None else f"{candidate.registers:3} registers"
        notes = "  (heuristic)" * (i == 0) + (f": {candidate.reason}" if candidate.reason else "")
        yield f"    {_status(candidate):16}  {registers:13}  {candidate.config}{notes}"


def log_record(search: Search) -> dict[str, Any]:
    winner = search.winner
    return {
        "version": LOG_VERSION,
        "name": search.workload.name,
        "device": search.request.target.name,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "bytes": search.request.bytes_moved(),
        "copy_us": search.floor and search.floor.median,
        "winner": winner and str(winner.config),
        "failure": search.failure or None,
        "workload": search.workload.to_json(),
        "candidates": [_candidate_record(candidate) for candidate in search.candidates],
    }


def _candidate_record(candidate: Candidate) -> dict[str, Any]:
    median, spread, samples = candidate.timing or (None, None, 0)
    return {
        "algorithm": candidate.config.algorithm,
        "knobs": dict(candidate.config.knobs),
        "verdict": candidate.verdict,
        "reason": candidate.reason or None,
        "registers": candidate.registers,
        "spilled": candidate.spilled,
        "error": None if candidate.error == math.inf else candidate.error,  # JSON has no infinity
        "us": median,
        "spread_us": spread,
        "samples": samples,
    }


def _status(candidate: Candidate) -> str:
    return "kept" if candidate.verdict is Verdict.COMPILED else candidate.verdict
