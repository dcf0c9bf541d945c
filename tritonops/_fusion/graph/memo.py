"""What one rewrite remembers. A call on fake tensors takes milliseconds, and a model's layers repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

_memo: ContextVar[dict[Hashable, Any]] = ContextVar("memo")


@contextlib.contextmanager
def memoized() -> Iterator[None]:
    """Around one rewrite. Its entries hold nodes and fake tensors, which must not outlive it."""
    token = _memo.set({})
    try:
        yield
    finally:
        _memo.reset(token)


def memo() -> dict[Hashable, Any]:
    return _memo.get()
