"""Dynamo's guards and sizes.

Makes what `torch.compile` keeps, in memory and on disk, depend on state that is no argument of the graph.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .dispatch import current_trace

_pending: list[Callable[[], None]] = []


def guard_on(function: Callable[[], object]) -> None:
    """The graph that Dynamo is making, if any, runs only while this module-level function gives what it gives now."""
    guard_on_attribute(function.__module__, function.__name__, is_called=True)


def guard_on_attribute(module: str, *names: str, is_called: bool = False) -> None:
    """Likewise for `module.name.name`."""
    if current_trace() is None or torch.compiler.is_exporting():
        return
    from torch._dynamo import guards, source  # loaded by now

    package, *path = module.split(".")
    named: Any = functools.reduce(source.AttrSource, (*path, *names), source.ImportSource(package))  # type: ignore[arg-type]
    named = source.CallFunctionNoArgsSource(named) if is_called else named
    guards.install_guard(named.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def after_each_compile(function: Callable[[], None]) -> None:
    """Calls it once, when Dynamo has finished the frame that it is working on."""
    _pending.append(function)
    if _run_pending not in torch._dynamo.callback_handler.end_callbacks:
        torch._dynamo.callback_handler.register_end_callback(_run_pending)


def _run_pending(_: object) -> None:
    while _pending:
        _pending.pop(0)()


def cache_key_restorer() -> Callable[[], None]:
    """Gives what undoes all later calls of `key_caches_by`."""
    config, name = torch._inductor.config, "unsafe_marked_cacheable_functions"
    return functools.partial(setattr, config, name, getattr(config, name))


def mark_varying(tensor: torch.Tensor, dims: list[int]) -> None:
    """Unlike `mark_dynamic`, it is no error if the graph then fixes the size."""
    torch._dynamo.maybe_mark_dynamic(tensor, dims)


class Sizes:
    """The symbols of the graph that a size belongs to."""

    def __init__(self, size: torch.SymInt) -> None:
        self._environment: Any = size.node.shape_env
        self._examples = size.node.shape_env.backed_var_to_val  # type: ignore[union-attr]

    def example(self, symbol: Any) -> int:
        return int(self._examples[symbol])

    def admits(self, values: Mapping[Any, int]) -> bool:
        """Whether the graph's guards hold with these values, and those of the first call for its other symbols."""
        environment = self._environment
        if not all(n > 1 and n in environment.var_to_range[symbol] for symbol, n in values.items()):
            return False
        conditions = (environment.replace(guard.expr) for guard in environment.guards)
        return all(condition.xreplace(values).xreplace(self._examples) == True for condition in conditions)  # noqa: E712


def key_caches_by(identity: str) -> None:
    """This setting names a version for each function that graphs call, and is part of all of Inductor's cache keys."""
    if config := sys.modules.get("torch._inductor.config"):
        versions = config.unsafe_marked_cacheable_functions
        if versions.get("tritonops") != identity:
            config.unsafe_marked_cacheable_functions = versions | {"tritonops": identity}  # type: ignore[attr-defined]


def is_inductor_loaded() -> bool:
    """It is by the time that it traces a graph, and is too slow to load for anyone else."""
    return "torch._inductor.lowering" in sys.modules
