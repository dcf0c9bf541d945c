"""Inductor's settings and hooks."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch


def compiler_named(compiler: Any, mode: str | None = None, options: dict[str, Any] | None = None) -> Any:
    """What `torch.compile` would call for this backend, mode and options."""
    if compiler != "inductor":
        return torch._TorchCompileWrapper(compiler, mode, options, None)
    return torch._TorchCompileInductorWrapper(mode, options, None)


def settings_of(compiler: Any) -> dict[str, Any]:
    """Inductor's configuration under that mode and those options. It is empty for any other compiler."""
    return compiler.get_compiler_config() if isinstance(compiler, torch._TorchCompileInductorWrapper) else {}


def is_asked_to_tune(compiler: Any) -> bool:
    """Whether it is Inductor, under one of the max-autotune modes."""
    return isinstance(compiler, torch._TorchCompileInductorWrapper) and bool(compiler.config.get("max_autotune"))


def changed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of another process's settings that differ in this one."""
    own = settings_of(compiler_named("inductor"))
    return {name: option for name, option in options.items() if own.get(name, option) != option}


def inductor_benchmarker() -> Any:
    """What Inductor's autotuner measures with. The benchmark makes it take turns, for which there is no setting."""
    from torch._inductor.runtime.benchmarking import benchmarker  # too slow to import up front

    return benchmarker


def freezing() -> AbstractContextManager[object]:
    """Makes the parameters of modules constants of the graphs compiled in it. As a compile option, it does not."""
    from torch._inductor import config  # too slow to import up front

    return config.patch(freezing=True)
