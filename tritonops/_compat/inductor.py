"""Inductor's settings and hooks."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .dispatch import schema_of


def compiler_named(compiler: Any, mode: str | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """What `torch.compile` would call for this backend, mode and options, and its settings if it is Inductor."""
    if compiler != "inductor":
        return torch._TorchCompileWrapper(compiler, mode, options, None), {}
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    config = inductor.get_compiler_config()
    for hook in ("post_grad_custom_post_pass", "post_grad_custom_pre_pass"):
        if config.get(hook) is None:  # the user's own passes come first
            inductor.config[hook] = _any_layout_pass()
            break
    return inductor, config


@functools.cache
def _any_layout_pass() -> Any:
    """An Inductor pass after which our functional ops get their operands as they lie.

    Inductor copies an operand into the strides that it was traced with, unless the call has no record of them.
    """
    from torch._inductor.custom_graph_pass import CustomGraphPass  # too slow to import up front

    def forget_strides(self: Any, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if getattr(node.target, "namespace", None) == "tritonops" and not schema_of(node.target).is_mutable:
                node.meta.pop("eager_input_vals", None)

    return type("AnyLayout", (CustomGraphPass,), {"__call__": forget_strides, "uuid": lambda self: "tritonops-1"})()


def inductor_benchmarker() -> Any:
    """What Inductor's autotuner measures with. The benchmark makes it take turns, for which there is no setting."""
    from torch._inductor.runtime.benchmarking import benchmarker  # too slow to import up front

    return benchmarker
