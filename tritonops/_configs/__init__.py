"""Where a call's configuration comes from: the user's cache, then a shipped table, then the heuristic."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from .._core.schedule import Config
from . import store
from .keys import Key, Request

_SWITCHES = ("prefetch", "fuse")  # knobs of which either setting suits every call
_APPLY_PREFIXES = {"apply": "", "split": "apply_"}


class Choice(NamedTuple):
    config: Config
    source: str  # for people: print(plan) shows it


def choose(request: Request) -> Choice:
    device = request.target.name
    tables = {"tuning cache": store.cached(device), "shipped table": store.shipped(device)}
    if any(table.entries for table in tables.values()) and not request.target.batch_invariant:
        key = Key.of(request)
        near = [(source, entry) for source, table in tables.items() for entry in table.near(key)]
        allowed = request.candidates() if near else []
        for source, entry in near:
            if is_fit(entry.config, allowed):
                return Choice(entry.config, f"{source} (measured on {entry.name})")
    return Choice(request.problem.heuristic(request.target), "heuristic")


def is_tuned(request: Request) -> bool:
    """Whether the user's cache has a usable entry for this call's own bucket."""
    entry = store.cached(request.target.name).entries.get(Key.of(request).bucket)
    return entry is not None and is_fit(entry.config, request.candidates())


def is_fit(config: Config, candidates: Iterable[Config]) -> bool:
    """Whether a stored configuration suits a call. It may be older than the kernel, for other sizes, or hand-edited.

    One that the search no longer offers does, if it differs from one that is offered in nothing that could fail.
    """
    return _outline(config) in map(_outline, candidates)


def _outline(config: Config) -> Config:
    knobs = {knob: 0 if knob in _SWITCHES and value == 1 else value for knob, value in config.knobs}
    prefix = _APPLY_PREFIXES.get(config.algorithm)
    if prefix is not None and knobs.get(f"{prefix}sheet") == 0:  # any shape of such a tile is right
        rows, cols = (knobs.get(prefix + side, 0) for side in ("rows", "cols"))
        if rows > 0 and cols > 0:
            knobs |= {f"{prefix}rows": 1, f"{prefix}cols": rows * cols}
    return Config.of(config.algorithm, **knobs)
