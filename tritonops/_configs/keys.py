"""What makes two calls alike enough to share a tuned configuration."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import torch

from .._core.fused import OPERANDS, PRE_STATISTICS, parse_activation
from .._core.geometry import View
from .._core.schedule import Config, Problem
from .._core.target import Target

_MAY_BROADCAST = (*OPERANDS, *PRE_STATISTICS, "other", "mean", "var")
_SHOWN_BY_RESULTS = ("out", "out_dtype", "dtype", "sum_out")


class Request(Protocol):
    """What a lookup needs to know of a call."""

    op: str
    arguments: dict[str, Any]
    options: dict[str, Any]  # the default of each argument that is no real number
    given: dict[str, View]
    results: list[View]
    target: Target

    @property
    def problem(self) -> Problem: ...

    def candidates(self) -> list[Config]: ...


class Key(NamedTuple):
    call: str  # the op, its tensors' dtypes and layouts, and its options but for real numbers such as eps
    fixed: tuple[int, ...]
    free: tuple[int, ...]

    @classmethod
    def of(cls, request: Request) -> Key:
        fixed, free = request.problem.sizes
        return cls(_call(request), tuple(map(int, fixed)), tuple(map(int, free)))

    @property
    def bucket(self) -> Key:
        """With each free size at its nearest power of two. A table holds one entry for each bucket."""
        return self._replace(free=tuple(1 << round(_log(n)) for n in self.free))

    def distance(self, other: Key) -> float:
        """How many doublings and halvings lead from one's free sizes to the other's."""
        if len(self.free) != len(other.free):
            return math.inf
        return sum(abs(_log(a) - _log(b)) for a, b in zip(self.free, other.free, strict=True))


def _log(size: int) -> float:
    return math.log2(max(size, 1))


def _call(request: Request) -> str:
    result, parts = request.results[0], []
    for name, value in request.arguments.items():
        if name in _SHOWN_BY_RESULTS:
            continue
        if name in request.given:
            view = request.given[name]
            parts.append(f"{name}={_layout(view)}{' broadcast' * (name in _MAY_BROADCAST and _repeats(view, result))}")
        elif name in request.options:
            # Defaults are left out, so that keys outlive the addition of an argument.
            pooled = name == "stride" and "kernel_size" in request.arguments
            default = request.arguments["kernel_size"] if pooled else request.options[name]
            option = _option(name, value)
            if option not in (None, _option(name, default)):
                parts.append(f"{name}={option}")
    tf32 = getattr(request.problem, "tf32", False) and request.given["input"].dtype == torch.float32
    precision = " in tf32" if tf32 else ""
    return f"{request.op}({', '.join(parts)}) -> {', '.join(map(_layout, request.results))}{precision}"


def _option(name: str, value: Any) -> Any:
    """One spelling for 3, (3,) and [3, 3], since modules, functions and traced graphs each have their own."""
    if name.endswith("activation"):
        return parse_activation(value)[0]
    if isinstance(value, (tuple, list)):
        items = [_option(name, item) for item in value]
        alike = all(item == items[0] and not isinstance(item, list) for item in items)
        return None if not items else items[0] if alike else items
    return value if value is None or isinstance(value, str) else int(value)


def _layout(view: View) -> str:
    """In words that hold for every batch size, 1 included."""
    dims = [d for d, (n, stride) in enumerate(zip(view.shape, view.strides, strict=True)) if n > 1 and stride]
    order = sorted(dims, key=lambda d: -view.strides[d])
    words = [str(view.dtype).removeprefix("torch.")]
    if order != dims:
        words.append("order " + ".".join(map(str, order[1:] if order[0] == 0 else order)))
    if view.span * view.dtype.itemsize > view.nbytes:
        words.append("sliced")
    if view.misalignment:
        words.append("misaligned")
    return " ".join(words)


def _repeats(view: View, result: View) -> bool:
    pairs = zip(reversed(view.shape), reversed(result.shape), strict=False)
    return all(n in (1, size) for n, size in pairs) and view.nbytes < result.numel * view.dtype.itemsize
