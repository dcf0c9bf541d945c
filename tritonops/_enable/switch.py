"""Turns `enable` on and off, and puts the backend in front of Inductor meanwhile."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from .._compat.dynamo import after_each_compile, cache_key_restorer, guard_on
from .._compat.overrides import in_front_of_inductor
from .._core.report import Report
from .._fusion import dynamo
from .._fusion.settings import Replace, Settings, checked_replace, checked_skip
from .eager import taking_over

if TYPE_CHECKING:
    from torch.fx import GraphModule

_lock = threading.Lock()
_hooks = contextlib.ExitStack()
_current: Enabled | None = None


class Enabled:
    """What `enable` returns. `report` has the calls that were taken and left while it held."""

    def __init__(self, settings: Settings, outer: Enabled | None) -> None:
        self.report, self._settings, self._outer = Report(), settings, outer
        self._name = f"{settings.replace} {sorted(settings.skip)}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Back to what held before, unless a later `enable` or `disable` has replaced this one."""
        with _lock:
            if _current is self:
                _switch_to(self._outer)

    def __repr__(self) -> str:
        return repr(self.report)


def enable(replace: Replace = "gains", skip: Iterable[str] = ()) -> Enabled:
    """Puts the whole process on the kernels, until `disable()` or the end of a `with` block.

    torch's own norm and pool functions then run ours on GPU tensors, and `torch.compile` with Inductor does as the
    backend does. `replace` and `skip` are the backend's. "all" takes every function at every size.
    """
    settings = Settings(checked_replace(replace), skip=checked_skip(skip))
    with _lock:
        _switch_to(enabled := Enabled(settings, _current))
    return enabled


def disable() -> None:
    """Ends `enable`. Functions that were compiled meanwhile are compiled again."""
    with _lock:
        _switch_to(None)


def _switch_to(enabled: Enabled | None) -> None:
    global _current
    _hooks.close()
    _current = enabled
    if enabled is not None:
        _hooks.enter_context(taking_over(enabled._settings, enabled.report))
        _hooks.enter_context(in_front_of_inductor(_compile))


def setting() -> str:
    """Dynamo calls this before each run of a graph that was compiled under `enable`."""
    return _current._name if _current else ""


def _compile(graph: GraphModule, inputs: Sequence[Any], inductor: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    enabled = _current
    if enabled is None or dynamo.is_rewritten(graph):
        return call(graph, inputs)
    guard_on(setting)
    restore_cache_key = cache_key_restorer()  # or plain Inductor would miss its cache from here on
    replace = enabled._settings.replace
    backend = dynamo.Backend(replace=None if replace == "gains" else replace, skip=enabled._settings.skip)
    try:
        compiled = backend.compile(graph, inputs, call, inductor, warns=False)
    finally:
        after_each_compile(restore_cache_key)
    reported: Enabled | None = None

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        """The graph also serves later blocks with the same settings, and belongs in their reports."""
        nonlocal reported
        if reported is not _current and (reported := _current) is not None:
            reported.report.extend(backend.report)
        return compiled(*args)

    return run
