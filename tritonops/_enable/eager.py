"""Runs torch's own norm and pool functions on the kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from .._compat.dispatch import any_requires_grad, dispatch_modes, has_dual_level, in_functorch_transform, schema_of
from .._compat.overrides import Kernel, in_front_of
from .._core.bounded import remember
from .._core.report import Entry, Report
from .._core.scopes import is_batch_invariant, stays_torchs
from .._core.target import runs_kernels
from .._fusion.settings import Settings
from .._integration.definition import REFUSALS
from .._integration.operator import OPERATORS, ops_with
from .._patch import layouts, thresholds
from .._runtime.planning import plans

_PLANAR = ops_with(lambda facts: facts.planar_in_torch)
_KINDS = ("max", "avg", "adaptive_max", "adaptive_avg")
_POOLS = tuple(f"{kind}_pool{rank}d" for kind in _KINDS for rank in (1, 2, 3))

# By ATen's name, the op that runs in its place. Handing a call back costs the host too, so by default only those are
# met for which torch makes several launches and copies, or gives each output of a pool one thread. Signals reach the
# pools as images, and a global average, which torch does well, does not reach them at all.
_GAINING = {op: op for op in (*_PLANAR, "adaptive_max_pool2d", "adaptive_max_pool3d")}
_GAINING |= {f"_{op}": op for op in ("adaptive_avg_pool2d", "adaptive_avg_pool3d")}
_EVERY = {op: op for op in (*_PLANAR, "layer_norm", "rms_norm", "batch_norm", *_POOLS)}
_EVERY |= {f"max_pool{rank}d_with_indices": f"max_pool{rank}d" for rank in (1, 2, 3)}
# torch builds these from other ops of the above, so one that is skipped has to be met too, and shield those.
_COMPOSED = ("instance_norm", *(f"{kind}_pool1d" for kind in _KINDS))

_MOST_KNOWN = 1024  # kinds of call that are remembered for each op


class _Left(Exception):
    """Says why a call goes on to torch, which also raises the errors."""


@contextlib.contextmanager
def taking_over(settings: Settings, report: Report) -> Iterator[None]:
    backends = ["CUDA", *["CPU"] * runs_kernels(torch.device("cpu"))]
    names = (_EVERY if settings.replace == "all" else _GAINING) | {op: op for op in _COMPOSED if op in settings.skip}
    with contextlib.ExitStack() as stack:
        for name, op in names.items():
            if op not in settings.skip or op in _COMPOSED:
                overload = getattr(torch.ops.aten, name).default
                stack.enter_context(in_front_of(overload, _Takeover(op, overload, settings, report).kernel, backends))
        yield


class _Takeover:
    """Of one of ATen's ops."""

    def __init__(self, op: str, overload: Any, settings: Settings, report: Report) -> None:
        self._op, self._operator, self._report, self._is_skipped = op, OPERATORS[op], report, op in settings.skip
        facts, schema = self._operator.definition.facts, schema_of(overload)
        self._names = [argument.name for argument in schema.arguments[1:] if not argument.name.startswith("cudnn")]
        self._keywords: dict[str, Any] = {"return_indices": True} if len(schema.returns) > 1 else {}
        takes_any_size = settings.replace == "all" or facts.costly_in_torch or self._is_skipped
        self._least = 0 if takes_any_size else thresholds.ELEMENTS
        self._known: dict[Hashable, Callable[..., Any]] = {}  # by all that a call's checks and plan depend on
        self._noted: set[str] = set()

    def kernel(self, to_torch: Kernel) -> Kernel:
        """The hot path, for calls that are handed back too."""
        least, known, noted = self._least, self._known, self._noted
        small = f"torch is as fast under {least:,} elements"

        def kernel(keys: Any, x: Tensor, *args: Any) -> Any:
            is_plain = type(x) is Tensor or type(x) is Parameter
            if least and is_plain and x.numel() < least and not (is_batch_invariant() or plans.warming):
                if small not in noted:
                    self._note(x, small)
                return to_torch(keys, x, *args)
            is_dense = is_plain and x.layout is torch.strided and not x.is_nested
            is_ours = is_dense and (x.is_cuda or runs_kernels(x.device))
            if is_ours and not (stays_torchs.get() or dispatch_modes() or in_functorch_transform()):
                tensors, key = [x], [x.shape, x.stride(), x.dtype, x.get_device(), is_batch_invariant()]
                for item in args:
                    if isinstance(item, Tensor):
                        tensors.append(item)
                        key += type(item), item.shape, item.stride(), item.dtype, item.get_device()
                    else:
                        key.append(tuple(item) if type(item) is list else item)
                try:
                    if (is_grad_enabled() and any_requires_grad(*tensors)) or has_dual_level():
                        raise _Left("a gradient is being recorded")
                    run = None if plans.warming else known.get(tuple(key))
                    return run(*tensors) if run else self._first(tuple(key), tensors, args)
                except _Left as reason:
                    if str(reason) not in noted:
                        self._note(x, str(reason))
            token = stays_torchs.set(True)  # and so do the ops that this one is made of
            try:
                return to_torch(keys, x, *args)
            finally:
                stays_torchs.reset(token)

        return kernel

    def _first(self, key: Hashable, tensors: list[Tensor], args: tuple[Any, ...]) -> Any:
        """Checks and runs a call of a new kind, and remembers how."""
        x, keywords = tensors[0], dict(zip(self._names, args, strict=False), **self._keywords)
        self._check(x, tensors[1:], args)
        # Storing planes at once spares a copy.
        into = {"out": x.new_empty(x.shape)} if self._op in _PLANAR and x.is_cuda and not x.is_contiguous() else {}
        try:
            request = self._operator.definition.request((x,), keywords | into)
        except REFUSALS:
            raise _Left("the op refuses its arguments") from None
        if x.is_cuda and torch.cuda.is_current_stream_capturing() and not request.is_loaded():
            raise _Left("its kernel was not loaded before a CUDA graph capture began")
        call: Any = self._operator.bound((x,), keywords | into)
        layout, is_pair, is_planar = layouts.OF_TORCH[self._op], bool(self._keywords), bool(into)

        def run(x: Tensor, *others: Tensor) -> Any:
            if is_planar:
                return call(x, *others, x.new_empty(x.shape))
            result = call(x, *others)
            return tuple(layout(part, x) for part in result) if is_pair else layout(result, x)

        remember(self._known, key, run, _MOST_KNOWN)
        if self._op not in self._noted:
            self._note(x, self._op)
        return run(*tensors)

    def _check(self, x: Tensor, parameters: list[Tensor], args: tuple[Any, ...]) -> None:
        """The ops take more than torch does, and what it refuses has to stay refused."""
        if self._is_skipped:
            raise _Left("skip names it")
        if not x.is_floating_point() or not x.numel():
            raise _Left("its input is empty, or holds no floats")
        if any(type(item) is not Tensor and type(item) is not Parameter for item in parameters):
            raise _Left("a parameter is a tensor subclass")
        may_be_wider = "running_mean" in self._names and x.itemsize == 2
        if {item.dtype for item in parameters} not in (set(), {x.dtype}, *[{torch.float32}] * may_be_wider):
            raise _Left("its parameters have another dtype than its input")
        if self._op == "avg_pool3d" and any(map(int.__lt__, x.shape[-3:], args[0] * 3)):
            raise _Left("its window is larger than its input")
        if self._op == "batch_norm" and layouts.is_permuted(x):
            raise _Left(layouts.PERMUTED)

    def _note(self, x: Tensor, outcome: str) -> None:
        """Each outcome once, with the first call that had it."""
        self._noted.add(outcome)
        entries = self._report.swapped if outcome == self._op else self._report.left
        entries.append(Entry(f"first on {tuple(x.shape)}", f"eager {self._op}", outcome))
