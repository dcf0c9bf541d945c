"""What one rewrite remembers. A call on fake tensors takes milliseconds, and a model's layers repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from ..._core.scopes import scoped

memo: ContextVar[dict[Hashable, Any]] = ContextVar("memo")


@contextlib.contextmanager
def memoized() -> Iterator[None]:
    """Around one rewrite. What it remembers holds nodes and fake tensors, which must not outlive it."""
    with scoped(memo, {}):
        yield


def recalled(key: Hashable, compute: Callable[[], Any]) -> Any:
    known = memo.get()
    return known[key] if key in known else known.setdefault(key, compute())
