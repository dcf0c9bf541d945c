"""How tuning and recording see each real call before it is configured."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from .._core.scopes import scoped
from .planning import Request


@dataclass(eq=False)
class Observer:
    observe: Callable[[Request], None]
    missed: bool = False  # whether a call ran in another thread or task meanwhile


# Those of this thread or task. None while its calls are to be seen by nobody.
observers: ContextVar[tuple[Observer, ...] | None] = ContextVar("tritonops_observers", default=())
open_blocks: list[Observer] = []  # of all threads: while this is empty, a call need not ask `listeners`


def listeners() -> Sequence[Observer]:
    """Those who are to see a call that is made now. All others learn that they missed one."""
    own = observers.get()
    if own is None:
        return ()
    blocks = list(open_blocks)
    for observer in blocks:
        if observer not in own:
            observer.missed = True
    return [observer for observer in own if observer in blocks]


@contextlib.contextmanager
def observing(observe: Callable[[Request], None]) -> Iterator[Observer]:
    observer = Observer(observe)
    with scoped(observers, (*(observers.get() or ()), observer)):
        open_blocks.append(observer)
        try:
            yield observer
        finally:
            open_blocks.remove(observer)
