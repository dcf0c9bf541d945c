"""The state, beside a graph's inputs, that chooses its kernels. A compiled graph is guarded and cached by it."""

from __future__ import annotations

import functools

from .._compat.dynamo import guard_on, is_inductor_loaded, key_caches_by
from .._configs import store
from .._core import release, target
from .._integration.registration import trace_hooks
from .._runtime.invariance import is_batch_invariant
from .._runtime.observers import listeners, open_blocks
from .._runtime.planning import plans

_tables = (-1, "")  # the plan cache's generation at which the tuned tables were last read, and their digest


def current() -> str:
    """Dynamo calls this before each run of a graph, so it reads no file unless this process has tuned something."""
    mode = "batch invariant" if is_batch_invariant() else ""
    if open_blocks and listeners():  # such a graph calls the ops, which follow the tables by themselves
        return "observed " + mode
    return mode or (_tables[1] if _tables[0] == plans.generation else _read_tables())


def register() -> None:
    trace_hooks.append(on_trace)


def on_trace() -> None:
    """To be called by whatever makes a graph that depends on this state."""
    _read_tables()
    guard_on(current)
    key_caches_by(f"{release.identity()} {target.SWITCHES} {current()}")
    if is_inductor_loaded():
        _register_lowerings()


def _read_tables() -> str:
    global _tables
    generation, digest = plans.generation, store.digest()
    _tables = generation, digest
    return digest


@functools.cache
def _register_lowerings() -> None:
    from . import lowering  # which imports Inductor

    lowering.register()
