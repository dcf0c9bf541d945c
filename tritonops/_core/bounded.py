"""A cache that cannot grow without limit."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")

writing = threading.Lock()  # whoever else changes such a cache holds this too


def remember(cache: dict[Hashable, T], key: Hashable, value: T, limit: int) -> None:
    """The oldest entry goes first. Readers use the dict itself, and take no lock."""
    with writing:
        cache[key] = value
        while len(cache) > limit:
            del cache[next(iter(cache))]
