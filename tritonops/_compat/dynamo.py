"""Makes what `torch.compile` keeps, in memory and on disk, depend on state that is no argument of the graph."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import torch

from .dispatch import current_trace


def guard_on(function: Callable[[], str]) -> None:
    """The graph that Dynamo is making, if any, runs only while this module-level function gives what it gives now."""
    if current_trace() is None or torch.compiler.is_exporting():
        return
    from torch._dynamo import guards, source  # loaded by now

    package, *path = function.__module__.split(".")
    named = functools.reduce(source.AttrSource, (*path, function.__name__), source.ImportSource(package))  # type: ignore[arg-type]
    guards.install_guard(source.CallFunctionNoArgsSource(named).make_guard(guards.GuardBuilder.EQUALS_MATCH))


def key_caches_by(identity: str) -> None:
    """This setting names a version for each function that graphs call, and is part of all of Inductor's cache keys."""
    if config := sys.modules.get("torch._inductor.config"):
        versions = config.unsafe_marked_cacheable_functions
        if versions.get("tritonops") != identity:
            config.unsafe_marked_cacheable_functions = versions | {"tritonops": identity}  # type: ignore[attr-defined]


def is_inductor_loaded() -> bool:
    """It is by the time that it traces a graph, and is too slow to load for anyone else."""
    return "torch._inductor.lowering" in sys.modules
