"""Runs torch's own norm and pool functions on the kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from .._compat.dispatch import any_requires_grad, dispatch_modes, has_dual_level, in_functorch_transform, schema_of
from .._compat.overrides import Kernel, in_front_of
from .._core.report import Entry, Report
from .._core.takeover import stays_torchs
from .._core.target import runs_kernels
from .._fusion.settings import Settings
from .._integration.operator import OPERATORS
from .._patch import layouts, thresholds
from .._runtime.invariance import is_batch_invariant
from .._runtime.planning import plans

aten = torch.ops.aten

_RANKS = (1, 2, 3)
_PLANAR = ("group_norm", "instance_norm")  # on a GPU, torch's results are contiguous for any input
_ADAPTIVE = tuple(f"adaptive_{pool}_pool{rank}d" for pool in ("max", "avg") for rank in _RANKS)
# Handing a call back costs the host too, so by default only these are met: torch copies a channels-last input and
# makes several launches, or gives each output of a pool one thread.
_GAINING = (*_PLANAR, *_ADAPTIVE)
_OTHERS = (
    "layer_norm",
    "rms_norm",
    "batch_norm",
    *(f"{pool}_pool{rank}d" for pool in ("max", "avg") for rank in _RANKS),
)
_TAKEN = ""


@contextlib.contextmanager
def taking_over(settings: Settings, report: Report) -> Iterator[None]:
    backends = ["CUDA", *["CPU"] * runs_kernels(torch.device("cpu"))]
    with contextlib.ExitStack() as stack:
        for op in (*_GAINING, *(_OTHERS if settings.replace == "all" else ())):
            for name in () if op in settings.skip else (op, f"{op}_with_indices"):
                if hasattr(aten, name):
                    takeover = _Takeover(op, overload := getattr(aten, name).default, settings, report)
                    stack.enter_context(in_front_of(overload, takeover.kernel, backends))
        yield


class _Takeover:
    """Of one of ATen's ops. Whatever it does not take goes on to torch, which also raises the errors."""

    def __init__(self, op: str, overload: Any, settings: Settings, report: Report) -> None:
        self._op, self._operator, self._report = op, OPERATORS[op], report
        facts, schema = self._operator.definition.facts, schema_of(overload)
        self._names = [argument.name for argument in schema.arguments[1:] if not argument.name.startswith("cudnn")]
        self._keywords = {"return_indices": True} if len(schema.returns) > 1 else {}
        self._least = 0 if settings.replace == "all" or facts.costly_in_torch else thresholds.ELEMENTS
        self._small = f"torch is as fast under {self._least:,} elements"
        self._layout, self._seen = layouts.OF_TORCH[op], set[str]()

    def kernel(self, to_torch: Kernel) -> Kernel:
        def kernel(keys: Any, x: Tensor, *args: Any) -> Any:
            if stays_torchs.get():
                return to_torch(keys, x, *args)
            if _is_real(x):
                if (outcome := self._objection(x, args)) is None:
                    result, outcome = self._run(x, args)
                if outcome not in self._seen:
                    self._note(x, outcome)
                if outcome is _TAKEN:
                    return result
            token = stays_torchs.set(True)  # and so do the ops that this one is made of
            try:
                return to_torch(keys, x, *args)
            finally:
                stays_torchs.reset(token)

        return kernel

    def _objection(self, x: Tensor, args: tuple[Any, ...]) -> str | None:
        if x.numel() < self._least and not (is_batch_invariant() or plans.warming):
            return self._small
        if (is_grad_enabled() and any_requires_grad(x, *args)) or has_dual_level():
            return "a gradient is being recorded"
        if not x.is_floating_point() or not x.numel():
            return "its input is empty, or holds no floats"
        dtypes = set()
        for item in args:
            if isinstance(item, Tensor):
                if type(item) is not Parameter and type(item) is not Tensor:
                    return "a parameter is a tensor subclass"
                dtypes.add(item.dtype)
        # The ops take any mix, where torch takes few.
        if dtypes and dtypes != {x.dtype} and not (self._is_tracked and x.itemsize == 2 and dtypes == {torch.float32}):
            return "its parameters have another dtype than its input"
        return layouts.PERMUTED if self._op == "batch_norm" and layouts.is_permuted(x) else None

    @property
    def _is_tracked(self) -> bool:
        return "running_mean" in self._names

    def _run(self, x: Tensor, args: tuple[Any, ...]) -> tuple[Any, str]:
        keywords = dict(zip(self._names, args, strict=False), **self._keywords)
        if self._op == "avg_pool3d" and any(map(int.__lt__, x.shape[-3:], args[0] * 3)):
            return None, "its window is larger than its input"  # which torch refuses here alone
        if self._op in _PLANAR and x.is_cuda and not x.is_contiguous():  # stored so at once, which spares a copy
            keywords["out"] = x.new_empty(x.shape)
        try:
            is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
            if is_capturing and not self._operator.definition.request((x,), keywords).is_loaded():
                return None, "its kernel was not loaded before a CUDA graph capture began"
            result = self._operator.function(x, **keywords)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            if not str(error).startswith(f"{self._op}: "):  # it is no refusal, and something may have been written
                raise
            return None, "the op refuses its arguments"
        if self._keywords:
            return tuple(self._layout(part, x) for part in result), _TAKEN
        return self._layout(result, x), _TAKEN

    def _note(self, x: Tensor, outcome: str) -> None:
        """Each outcome once, with the first call that had it."""
        self._seen.add(outcome)
        entries = self._report.swapped if outcome is _TAKEN else self._report.left
        entries.append(Entry(f"first on {tuple(x.shape)}", f"eager {self._op}", outcome or self._op))


def _is_real(x: Tensor) -> bool:
    """Whether it is a plain tensor of a GPU's, which nothing traces or transforms."""
    is_plain = (type(x) is Tensor or type(x) is Parameter) and not dispatch_modes() and not in_functorch_transform()
    return is_plain and (x.is_cuda or runs_kernels(x.device))
