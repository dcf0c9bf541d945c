"""One GPU model's measured winners, and their file format: the same for the cache, an export and a shipped table."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._core.files import cause, is_text, json_lines, read_json, shown, write_atomically
from .._core.schedule import Config
from .keys import Key

FORMAT, VERSION = "tritonops-tuning", 1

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


class Table:
    def __init__(self, device: str, entries: Iterable[Entry] = ()) -> None:
        """Of entries for the same bucket, the last one counts."""
        self.device = device
        self.entries = {entry.key.bucket: entry for entry in entries}
        self._by_call: dict[tuple[str, tuple[int, ...]], list[Entry]] = {}
        for entry in self.entries.values():
            self._by_call.setdefault((entry.key.call, entry.key.fixed), []).append(entry)

    def over(self, older: Table) -> Table:
        """With the entries of `older` for the buckets that this one lacks."""
        return Table(self.device, (older.entries | self.entries).values())

    def near(self, key: Key) -> list[Entry]:
        """The entries that may serve a call, the nearest first."""
        own = self.entries.get(key.bucket)
        alike = self._by_call.get((key.call, key.fixed), ())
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
        head = json.dumps({"format": FORMAT, "version": VERSION, "device": self.device}).removesuffix("}")
        entries = [_entry_to_json(self.entries[bucket]) for bucket in sorted(self.entries)]
        try:
            write_atomically(path, f'{head}, "entries": {json_lines(entries)}}}\n')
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


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 1 << 63


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and len(value) <= 64 and all(map(_is_integer, value))


def _is_knobs(value: Any) -> bool:
    return isinstance(value, dict) and all(is_text(knob) and _is_integer(n) for knob, n in value.items())


def _is_time(value: Any) -> bool:
    return (_is_integer(value) or isinstance(value, float)) and 0 < value < math.inf


_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "name": ("printable text", is_text),
    "call": ("printable text", lambda value: is_text(value, 4000)),
    "fixed": ("a list of integers", _is_sizes),
    "free": ("a list of integers", _is_sizes),
    "algorithm": ("printable text", is_text),
    "knobs": ("an object of integers", _is_knobs),
    "us": ("a positive number", _is_time),
    "heuristic_us": ("a positive number or null", lambda value: value is None or _is_time(value)),
    "triton": ("printable text", is_text),
}


def _parse(document: Any) -> Table:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'the file is not a tuning table: those begin with "format": "{FORMAT}"')
    version, device, entries = (document.get(field) for field in ("version", "device", "entries"))
    if version != VERSION:
        advice = ": upgrade tritonops" if isinstance(version, int) and version > VERSION else ""
        raise ValueError(f"the file has format version {shown(version)}, and only {VERSION} is known{advice}")
    if not is_text(device) or not any(letter.isalnum() for letter in str(device)):
        raise ValueError(f"device must be printable text that names a GPU model, got {shown(device)}")
    if not isinstance(entries, list):
        raise ValueError(f"entries must be a list, got {shown(entries)}")
    return Table(str(device), [_parse_entry(entry, number) for number, entry in enumerate(entries, 1)])


def _parse_entry(entry: Any, number: int) -> Entry:
    if not isinstance(entry, dict):
        raise ValueError(f"entry {number} must be an object, got {shown(entry)}")
    for field, (expected, is_valid) in _FIELDS.items():
        if not is_valid(entry.get(field)):
            raise ValueError(f"entry {number}: {field} must be {expected}, got {shown(entry.get(field))}")
    return Entry(
        Key(entry["call"], tuple(entry["fixed"]), tuple(entry["free"])),
        Config.of(entry["algorithm"], **entry["knobs"]),
        entry["us"],
        entry.get("heuristic_us"),
        entry["name"],
        entry["triton"],
    )
