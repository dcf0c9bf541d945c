"""The state of torch's dispatcher and tracers, which decides the route that a call takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch._subclasses import functional_tensor
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace

T = TypeVar("T")

# Every eager call asks these. Their public forms, where there are any, are Python wrappers at several times the cost.
any_autocast_enabled = torch._C._is_any_autocast_enabled
any_requires_grad = torch._C._any_requires_grad
dispatch_modes = torch._C._len_torch_dispatch_stack
in_functorch_transform = torch._C._are_functorch_transforms_active
log_usage = torch._C._log_api_usage_once  # torchvision calls it inside its blocks, and Dynamo records that
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing

is_fx_tracing = _symbolic_trace.is_fx_symbolic_tracing  # torch.compiler.is_compiling() does not cover it

# `register_torch_dispatch` is public, but takes the class of the mode that the rule is for.
FunctionalTensorMode = functional_tensor.FunctionalTensorMode


def has_dual_level() -> bool:
    """Whether forward-mode AD is on. The public way is to unpack every tensor."""
    return forward_ad._current_level >= 0


def current_trace() -> Any:
    """An object that lives as long as Dynamo or export works on one graph, or None. Nothing public tells them apart."""
    return torch._guards.TracingContext.try_get()


def autocast_covers(op: str) -> bool:
    """Which of ATen's ops CUDA autocast treats specially depends on torch's version."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op, "AutocastCUDA"))


def without_autocast() -> AbstractContextManager[Any]:
    """For an autocast kernel to call its own op. `torch.autocast(enabled=False)` would be recorded by tracers."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA))


@functools.cache
def is_next_the_device(raw_keys: int) -> bool:
    """Whether nothing lies between autograd and an op's real kernel: no mode, subclass, tracer or lazy negation."""
    below = torch._C.DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_autograd_keyset
    return below.highestPriorityTypeId() in (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def runs_at_trace_time(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.assume_constant_result`, which imports all of Dynamo to set this one attribute."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def schema_of(overload: Any) -> torch.FunctionSchema:
    """An overload has no public way to name its arguments."""
    return overload._schema
