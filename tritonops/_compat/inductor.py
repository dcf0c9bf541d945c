"""Inductor's settings and hooks."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch


def compiler_named(compiler: Any, mode: str | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """What `torch.compile` would call for this backend, mode and options, and its settings if it is Inductor."""
    if compiler != "inductor":
        return torch._TorchCompileWrapper(compiler, mode, options, None), {}
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    return inductor, inductor.get_compiler_config()


def is_asked_to_tune(compiler: Any) -> bool:
    """Whether it is Inductor, under one of the max-autotune modes."""
    return isinstance(compiler, torch._TorchCompileInductorWrapper) and bool(compiler.config.get("max_autotune"))


def changed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of another process's settings that differ in this one."""
    own = compiler_named("inductor", None, None)[1]
    return {name: option for name, option in options.items() if own.get(name, option) != option}


def inductor_benchmarker() -> Any:
    """What Inductor's autotuner measures with. The benchmark makes it take turns, for which there is no setting."""
    from torch._inductor.runtime.benchmarking import benchmarker  # too slow to import up front

    return benchmarker


def freezing() -> AbstractContextManager[object]:
    """Makes the parameters of modules constants of the graphs compiled in it. As a compile option, it does not."""
    from torch._inductor import config  # too slow to import up front

    return config.patch(freezing=True)
