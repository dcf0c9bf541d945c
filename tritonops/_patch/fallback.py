"""When a module has to use PyTorch whatever it computes, and how it says so. Shared with `tritonops.nn`."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_exporting

from .._compat.dispatch import current_trace, has_dual_level, runs_at_trace_time

RECORDING = "autograd is recording; run it under torch.no_grad() or torch.inference_mode() to use the kernels"
_EXPORTING = (
    "it is exported with gradients on, so the program will not hold its op; "
    "call torch.export.export under torch.no_grad() to use the kernels"
)
_warned_by_trace: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def needs_derivatives(module: nn.Module, *operands: Any) -> bool:
    if has_dual_level():
        return True
    if not torch.is_grad_enabled():
        return False
    # FSDP and weight norm keep the weight that is really used outside `parameters()`.
    held = (getattr(module, "weight", None), getattr(module, "bias", None), *module.parameters(), *module.buffers())
    return any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in (*operands, *held))


def is_exporting_onnx() -> bool:
    """PyTorch's own forward then gives ONNX's own operator for each module, and there is nothing to warn of."""
    return is_exporting() and torch.onnx.is_in_onnx_export()


def warn_once(warned: set[str], module: nn.Module, reason: str) -> None:
    if is_compiling():
        _warn_once_per_trace(type(module).__name__, reason)
    else:
        _warn(warned, type(module).__name__, reason)


@runs_at_trace_time
def _warn_once_per_trace(kind: str, reason: str) -> None:
    """A traced warning would break the graph, and a traced look at `warned` would compile it twice."""
    trace = current_trace()
    warned = set() if trace is None else _warned_by_trace.setdefault(trace, set())
    _warn(warned, kind, _EXPORTING if reason == RECORDING and is_exporting() else reason)


def _warn(warned: set[str], kind: str, reason: str) -> None:
    if reason not in warned:
        warned.add(reason)
        warnings.warn(f"tritonops: {kind} uses PyTorch because {reason}", stacklevel=3)
