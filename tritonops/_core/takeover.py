"""Keeps a block on torch's own kernels, where `enable` would put it on ours."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

stays_torchs = ContextVar("tritonops_stays_torchs", default=False)


@contextlib.contextmanager
def torchs_own() -> Iterator[None]:
    token = stays_torchs.set(True)
    try:
        yield
    finally:
        stays_torchs.reset(token)
