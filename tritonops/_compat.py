"""Every private name of torch or Triton that the library uses, and why. tests/test_compat.py tries each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from triton.runtime import driver

# Every eager call asks these. Their public forms, where there are any, are Python wrappers at several times the cost.
any_autocast_enabled = torch._C._is_any_autocast_enabled
any_requires_grad = torch._C._any_requires_grad
dispatch_modes = torch._C._len_torch_dispatch_stack
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing

is_fx_tracing = _symbolic_trace.is_fx_symbolic_tracing  # torch.compiler.is_compiling() does not cover it


def has_dual_level() -> bool:
    """Whether forward-mode AD is on. The public way is to unpack every tensor."""
    return forward_ad._current_level >= 0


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


def schema_of(overload: Any) -> torch.FunctionSchema:
    """An overload has no public way to name its arguments."""
    return overload._schema


def register_sharding(overload: Any, strategies: Callable[..., Any]) -> None:
    """DTensor caches its decisions, and its public decorator leaves arguments such as `dims` out of their key."""
    from torch.distributed.tensor import DTensor, _op_schema, experimental  # too slow to import up front

    experimental.register_sharding(overload)(strategies)
    propagator = DTensor._op_dispatcher.sharding_propagator
    keyed_by_all = _op_schema.RuntimeSchemaInfo(static_argnum=1)
    propagator.register_op_strategy(overload, propagator.op_strategy_funcs[overload], keyed_by_all)


def chosen_driver() -> Any:
    """Triton's active driver, or None. `driver.active` would start a GPU's, or raise where there is no GPU."""
    return driver._active


@functools.cache
def mend_interpreted_loops() -> None:
    """Triton 3.6 takes a loop's bound as `int` of an array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
