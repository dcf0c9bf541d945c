"""What `patch`, the compile backend or `enable` did to a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_NAMES_SHOWN = 2


class Times(NamedTuple):
    """Of one match and the steps around it, in microseconds."""

    ours: float
    inductor: float
    wins: bool  # by more than the noise, and with no loss at another size

    @property
    def saved(self) -> float:
        return self.inductor - self.ours


class Evidence(NamedTuple):
    """What a match was taken or left by: times, or else the rule."""

    times: Times | None = None
    failure: str = ""  # why a measurement that was asked for gave none

    def __str__(self) -> str:
        if self.times:
            return f"measured: {self.times.ours:,.1f} us, against Inductor's {self.times.inductor:,.1f}"
        return f"by the rule; not measured, since {self.failure}" if self.failure else "by the rule"


class Entry(NamedTuple):
    name: str  # the module's path in the model, or the node's name in the graph
    kind: str  # the module's class, or the chain of calls
    outcome: str  # what runs in its place, or why it was left


class GraphEntry(Entry):
    """An entry for a call in a graph."""

    site: int = 0  # the same in each graph that is compiled from this call
    evidence: Evidence | None = None  # None where there was nothing to decide


@dataclass(repr=False)
class Report:
    swapped: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)
    # By a swapped module's name: the fewest elements of an input for which an eager call on a GPU runs the kernels.
    thresholds: dict[str, int] = field(default_factory=dict)
    races: int = 0  # that were run, and not looked up
    sites: set[int] = field(default_factory=set)  # of all the calls in the graphs that it covers

    def extend(self, other: Report) -> None:
        """What it says of a call replaces what was said when an earlier graph was compiled from the same one."""
        for own, new in ((self.swapped, other.swapped), (self.left, other.left)):
            own[:] = [entry for entry in own if getattr(entry, "site", None) not in other.sites] + new
        self.thresholds |= other.thresholds
        self.races += other.races
        self.sites |= other.sites

    def __repr__(self) -> str:
        lines = [f"{len(self.swapped)} swapped", *self._grouped(self.swapped, " -> ")]
        lines += [f"{len(self.left)} left to PyTorch", *self._grouped(self.left, ": ")]
        taken, left = _times(self.swapped), _times(self.left)
        if taken or left:
            inductor = sum(times.inductor for times in taken + left)
            ours = inductor - sum(times.saved for times in taken)
            lines.append(
                f"{len(taken + left)} measured, in {self.races} new races: together {ours:,.1f} us as chosen, "
                f"against Inductor's {inductor:,.1f}"
            )
        return "\n".join(lines)

    def _grouped(self, entries: list[Entry], joint: str) -> Iterator[str]:
        names = defaultdict(list)
        for entry in entries:
            names[entry.kind + joint + entry.outcome + self._remark(entry)].append(entry.name or "the model itself")
        for what, where in names.items():
            shown = ", ".join(where[:_NAMES_SHOWN] + ["..."] * (len(where) > _NAMES_SHOWN))
            line = f"{len(where):5} x {what}  ({shown})"
            yield "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)

    def _remark(self, entry: Entry) -> str:
        if isinstance(entry, GraphEntry):
            return "" if entry.evidence is None else f" [{entry.evidence}]"
        threshold = self.thresholds.get(entry.name)
        return f", in eager GPU calls from a threshold of {threshold:,} elements" if threshold else ""


def _times(entries: list[Entry]) -> list[Times]:
    found = (entry.evidence for entry in entries if isinstance(entry, GraphEntry))
    return [evidence.times for evidence in found if evidence and evidence.times]
