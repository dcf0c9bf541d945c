"""Settings that hold for one block, on one thread."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

stays_torchs = ContextVar("tritonops_stays_torchs", default=False)
_invariant = ContextVar("tritonops_batch_invariant", default=os.environ.get("TRITONOPS_BATCH_INVARIANT") == "1")
is_batch_invariant = _invariant.get


@contextlib.contextmanager
def scoped(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """In this block, on this thread, a sample's bits do not depend on how many others are in its batch.

    It holds for every norm and pool that does not reduce over the batch. `TRITONOPS_BATCH_INVARIANT=1` turns it on
    for the whole process.
    """
    with scoped(_invariant, True):
        yield


def torchs_own() -> AbstractContextManager[None]:
    """Keeps a block on torch's own kernels, where `enable` would put it on ours."""
    return scoped(stays_torchs, True)
