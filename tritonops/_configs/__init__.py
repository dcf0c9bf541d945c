"""Where a call's configuration comes from: the user's cache, then a shipped table, then the heuristic."""

from __future__ import annotations

from typing import NamedTuple

from .._core.schedule import Config
from . import store
from .fitness import is_fit
from .keys import Key, Request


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
