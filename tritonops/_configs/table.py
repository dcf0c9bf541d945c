"""One GPU model's measured winners, and their file format: the same for the cache, an export and a shipped table."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from .._core import release
from .._core.files import cause, is_text, json_lines, read_json, require, shown, write_atomically
from .._core.report import Times
from .._core.schedule import Config
from .keys import Key

FORMAT = "tritonops-tuning"
VERSIONS = (1, 2)  # 2 has verdicts. A table with none is written as 1, which older releases open too

_REACH = 1.0  # in doublings: how far beyond its own bucket an entry serves


class TableError(ValueError):
    """A table cannot be read or written. The message names the file and the cause."""


@dataclass(frozen=True)
class Entry:
    key: Key
    config: Config
    microseconds: float
    heuristic_microseconds: float | None  # None where the heuristic's choice could not be timed
    name: str  # of the workload, for people
    triton: str  # the version that it was measured with


class Stack(NamedTuple):
    """What decides the two rivals' code and its launches, beside the GPU."""

    torch: str
    triton: str
    tritonops: str
    cuda_graphs: bool

    @classmethod
    def current(cls, cuda_graphs: bool) -> Stack:
        return cls(str(torch.__version__), triton.__version__, f"{release.VERSION}+{release.identity()}", cuda_graphs)


class Verdict(NamedTuple):
    """The outcome of a race between a fusion and Inductor's own code."""

    stack: Stack
    site: str  # a digest of both rivals' steps, and of their operands' dtypes, sizes and layouts
    name: str  # for people
    times: Times


class Table:
    def __init__(self, device: str, entries: Iterable[Entry] = (), verdicts: Iterable[Verdict] = ()) -> None:
        """Of entries for the same bucket, or verdicts for the same site, the last one counts."""
        self.device = device
        self.entries = {entry.key.bucket: entry for entry in entries}
        self.verdicts = {(verdict.stack, verdict.site): verdict for verdict in verdicts}
        self._by_sizes: dict[tuple[int, ...], dict[str, list[Entry]]] = {}
        for entry in self.entries.values():
            self._by_sizes.setdefault(entry.key.fixed, {}).setdefault(entry.key.call, []).append(entry)

    def over(self, older: Table) -> Table:
        """With what `older` has for the buckets and sites that this one lacks."""
        return Table(self.device, (older.entries | self.entries).values(), (older.verdicts | self.verdicts).values())

    def by_call(self, fixed: tuple[int, ...]) -> dict[str, list[Entry]]:
        """The entries that have these fixed sizes."""
        return self._by_sizes.get(fixed, {})

    def near(self, key: Key) -> list[Entry]:
        """The entries that may serve a call, the nearest first."""
        own = self.entries.get(key.bucket)
        alike = self.by_call(key.fixed).get(key.call, ())
        found = [entry for entry in alike if entry is own or key.distance(entry.key) <= _REACH + 1e-9]
        return sorted(found, key=lambda entry: key.distance(entry.key))

    @classmethod
    def read(cls, path: Path) -> Table:
        try:
            return _parse(read_json(path))
        except (OSError, ValueError) as error:
            raise TableError(f"{path}: {cause(error)}") from None

    def add_to(self, path: Path) -> None:
        """A file that is there keeps its other entries. It must be a table for the same GPU model."""
        older = Table.read(path) if path.exists() else self
        if older.device != self.device:
            raise TableError(f"{path}: the table is for {older.device}, not {self.device}")
        self.over(older).write(path)

    def write(self, path: Path) -> None:
        head = json.dumps({"format": FORMAT, "version": VERSIONS[bool(self.verdicts)], "device": self.device})
        entries = [_entry_to_json(self.entries[bucket]) for bucket in sorted(self.entries)]
        verdicts = [_verdict_to_json(verdict) for verdict in sorted(self.verdicts.values())]
        lists = f', "entries": {json_lines(entries)}' + f', "verdicts": {json_lines(verdicts)}' * bool(verdicts)
        try:
            write_atomically(path, f"{head.removesuffix('}')}{lists}}}\n")
        except (OSError, ValueError) as error:
            raise TableError(f"{path}: {cause(error)}") from None


def _entry_to_json(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "call": entry.key.call,  # the call in words; with the next two, the key
        "fixed": entry.key.fixed,  # the model's sizes
        "free": entry.key.free,  # the other sizes, as measured
        "algorithm": entry.config.algorithm,  # with its knobs, the winner
        "knobs": dict(entry.config.knobs),
        "us": entry.microseconds,
        "heuristic_us": entry.heuristic_microseconds,
        "triton": entry.triton,
    }


def _verdict_to_json(verdict: Verdict) -> dict[str, Any]:
    times = {"taken": verdict.times.wins, "us": verdict.times.ours, "inductor_us": verdict.times.inductor}
    return {"name": verdict.name, "site": verdict.site} | times | verdict.stack._asdict()


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 1 << 63


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and len(value) <= 64 and all(map(_is_integer, value))


def _is_knobs(value: Any) -> bool:
    return isinstance(value, dict) and all(is_text(knob) and _is_integer(n) for knob, n in value.items())


def _is_time(value: Any) -> bool:
    return (_is_integer(value) or isinstance(value, float)) and 0 < value < math.inf


Fields = dict[str, tuple[str, Callable[[Any], bool]]]  # for each, what it must be, and the test of that
_TEXT, _TIME = ("printable text", is_text), ("a positive number", _is_time)
_FLAG = ("true or false", lambda value: isinstance(value, bool))
_ENTRY: Fields = {
    "name": _TEXT,
    "call": ("printable text", lambda value: is_text(value, 4000)),
    "fixed": ("a list of integers", _is_sizes),
    "free": ("a list of integers", _is_sizes),
    "algorithm": _TEXT,
    "knobs": ("an object of integers", _is_knobs),
    "us": _TIME,
    "heuristic_us": ("a positive number or null", lambda value: value is None or _is_time(value)),
    "triton": _TEXT,
}
_VERDICT: Fields = {
    "name": _TEXT, "site": _TEXT, "taken": _FLAG, "us": _TIME, "inductor_us": _TIME,
    "torch": _TEXT, "triton": _TEXT, "tritonops": _TEXT, "cuda_graphs": _FLAG,
}  # fmt: skip


def _parse(document: Any) -> Table:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'the file is not a tuning table: those begin with "format": "{FORMAT}"')
    version, device = document.get("version"), document.get("device")
    if version not in VERSIONS:
        advice = ": upgrade tritonops" if isinstance(version, int) and version > VERSIONS[-1] else ""
        raise ValueError(f"the file has format version {shown(version)}, and only 1 and 2 are known{advice}")
    names_a_gpu = is_text(device) and any(letter.isalnum() for letter in str(device))
    require(names_a_gpu, "device", "printable text that names a GPU model", device)
    entries = _checked(document.get("entries"), "entries", "entry", _ENTRY)
    verdicts = _checked(document.get("verdicts", []), "verdicts", "verdict", _VERDICT)
    return Table(str(device), map(_entry_from_json, entries), map(_verdict_from_json, verdicts))


def _checked(items: Any, plural: str, singular: str, fields: Fields) -> list[dict[str, Any]]:
    require(isinstance(items, list), plural, "a list", items)
    for number, item in enumerate(items, 1):
        require(isinstance(item, dict), f"{singular} {number}", "an object", item)
        for field, (expected, is_valid) in fields.items():
            require(is_valid(item.get(field)), f"{singular} {number}: {field}", expected, item.get(field))
    return items


def _entry_from_json(entry: dict[str, Any]) -> Entry:
    key = Key(entry["call"], tuple(entry["fixed"]), tuple(entry["free"]))
    config = Config.of(entry["algorithm"], **entry["knobs"])
    return Entry(key, config, entry["us"], entry.get("heuristic_us"), entry["name"], entry["triton"])


def _verdict_from_json(verdict: dict[str, Any]) -> Verdict:
    times = Times(verdict["us"], verdict["inductor_us"], verdict["taken"])
    return Verdict(Stack(*map(verdict.__getitem__, Stack._fields)), verdict["site"], verdict["name"], times)
