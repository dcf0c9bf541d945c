"""`tritonops.warm_up`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from .._runtime.planning import Request, plans

_lock = threading.Lock()


@contextlib.contextmanager
def warm_up() -> Iterator[None]:
    """Each eager call in this block, on any thread, also loads kernels for every other batch, length and image size.

    No later call of that kind compiles: one whose own kernels are not loaded takes the best of those. The kind of a
    call is its op, options, dtypes and layouts, and the model's sizes, such as a width. Tune before you warm up, since
    new measurements undo it. A compiled graph needs none of this.
    """
    plans.warming.append(_warm)
    plans.forget_runners()  # or a call that was made before would not be seen
    try:
        yield
    finally:
        plans.warming.pop()


def _warm(request: Request) -> None:
    from .covers import Covers  # with sympy, which an eager program can otherwise do without

    with _lock:
        covers = plans.stand_ins if isinstance(plans.stand_ins, Covers) else Covers()
        covers.add(request)
        plans.stand_ins = covers
