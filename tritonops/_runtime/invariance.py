"""`tritonops.batch_invariant`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

_invariant = ContextVar("tritonops_batch_invariant", default=os.environ.get("TRITONOPS_BATCH_INVARIANT") == "1")
is_batch_invariant = _invariant.get


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """In this block, on this thread, a sample's bits do not depend on how many others are in its batch.

    It holds for every norm and pool that does not reduce over the batch. `TRITONOPS_BATCH_INVARIANT=1` turns it on
    for the whole process.
    """
    token = _invariant.set(True)
    try:
        yield
    finally:
        _invariant.reset(token)
