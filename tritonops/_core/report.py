"""What `patch` or the compile backend did to a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_NAMES_SHOWN = 2


class Entry(NamedTuple):
    name: str  # the module's path in the model, or the node's name in the graph
    kind: str  # the module's class, or the chain of calls
    outcome: str  # what runs in its place, or why it was left


@dataclass(repr=False)
class Report:
    swapped: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)
    # By a swapped module's name: the fewest elements of an input for which an eager call on a GPU runs the kernels.
    thresholds: dict[str, int] = field(default_factory=dict)

    def extend(self, other: Report) -> None:
        self.swapped += other.swapped
        self.left += other.left
        self.thresholds |= other.thresholds

    def __repr__(self) -> str:
        swapped = [entry._replace(outcome=entry.outcome + self._condition(entry.name)) for entry in self.swapped]
        lines = [f"{len(swapped)} swapped", *_grouped(swapped, " -> ")]
        return "\n".join([*lines, f"{len(self.left)} left to PyTorch", *_grouped(self.left, ": ")])

    def _condition(self, name: str) -> str:
        threshold = self.thresholds.get(name)
        return f", in eager GPU calls from a threshold of {threshold:,} elements" if threshold else ""


def _grouped(entries: list[Entry], joint: str) -> Iterator[str]:
    names = defaultdict(list)
    for entry in entries:
        names[entry.kind + joint + entry.outcome].append(entry.name or "the model itself")
    for what, where in names.items():
        shown = ", ".join(where[:_NAMES_SHOWN] + ["..."] * (len(where) > _NAMES_SHOWN))
        line = f"{len(where):5} x {what}  ({shown})"
        yield "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
