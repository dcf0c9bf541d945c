"""An op's signature, and the rules that hold for every op: types, devices, `out`, `out_dtype` and autocast."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core.target import Target
from .._ops.checks import FLOATS
from .._runtime.planning import Arguments, Call, Request
from .schema import SPELLINGS

Autocast = Callable[[Arguments], None]


def autocast_to_float32(arguments: Arguments) -> None:
    """For ops that CUDA autocast runs in float32. The kernels widen as they load, so only the result changes."""
    operands = (arguments["input"], arguments.get("pre_add"))
    double = any(operand is not None and operand.dtype == torch.float64 for operand in operands)
    if not double and arguments.get("out") is None and arguments.get("out_dtype") is None:
        arguments["out_dtype"] = torch.float32


def autocast_to_half(arguments: Arguments) -> None:
    """For ops that CUDA autocast runs on tensor cores."""
    for name in ("input", "other", "weight"):
        value = arguments.get(name)
        if value is not None and value.is_floating_point() and value.dtype != torch.float64:
            arguments[name] = value.to(torch.get_autocast_dtype("cuda"))


class Definition:
    def __init__(self, body: Callable[..., Call], autocast: Autocast | None) -> None:
        self.name, self.body, self.autocast = body.__name__, body, autocast
        parameters = inspect.signature(body).parameters.values()
        self.names = [p.name for p in parameters]
        self.positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.spellings = {p.name: SPELLINGS[p.annotation] for p in parameters}

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        """Every argument by name, in the signature's order. Unlike `inspect`, Dynamo can trace this."""
        if len(args) > len(self.positional):
            raise TypeError(f"{self.name}() takes at most {len(self.positional)} positional arguments, got {len(args)}")
        given = {self.positional[i]: value for i, value in enumerate(args)}
        for name, value in kwargs.items():
            if name in given or name not in self.spellings:
                fault = "multiple values for" if name in given else "an unexpected keyword"
                raise TypeError(f"{self.name}() got {fault} argument {name!r}")
            given[name] = value
        for name in self.names:
            if name not in given and name not in self.defaults:
                raise TypeError(f"{self.name}() is missing the argument {name!r}")
        return {name: given[name] if name in given else self.defaults[name] for name in self.names}

    def apply_autocast(self, arguments: Arguments) -> None:
        first = arguments[self.names[0]]
        if self.autocast and isinstance(first, Tensor) and first.is_cuda and torch.is_autocast_enabled("cuda"):
            self.autocast(arguments)

    def validate(self, arguments: Arguments) -> Call:
        try:
            self._check_types_and_devices(arguments)
            call = self.body(**{name: arguments[name] for name in self.names})
            return _redirect(call, arguments.get("out"), arguments.get("out_dtype"))
        except (TypeError, ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
            if type(error).__module__ == "builtins":
                error.args = (f"{self.name}: {error}",)
            raise

    def request(self, args: Sequence[Any], kwargs: Arguments, target: Target | None = None) -> Request:
        """Validates a call of the public function without running it."""
        arguments = self.bind(args, kwargs)
        self.apply_autocast(arguments)
        return Request(self.name, arguments, self.validate(arguments), target)

    def _check_types_and_devices(self, arguments: Arguments) -> None:
        first = self.names[0]
        for name, spelling in self.spellings.items():
            value = arguments[name]
            if not isinstance(value, spelling.types):
                shown = "a tensor" if isinstance(value, Tensor) else repr(value)
                raise TypeError(f"{name} must be {spelling.expected}, got {shown}")
            if not isinstance(value, Tensor):
                continue
            if value.layout != torch.strided or value.is_nested:
                raise NotImplementedError(f"{name} must be a dense tensor, got a sparse or nested one")
            if value.device != arguments[first].device:
                raise RuntimeError(f"{name} is on {value.device}, but {first} is on {arguments[first].device}")


def _redirect(call: Call, out: Tensor | None, out_dtype: torch.dtype | None) -> Call:
    first, *others = call.results
    if out is not None:
        if tuple(out.shape) != tuple(first.shape):
            raise RuntimeError(f"out must have shape {tuple(first.shape)}, got {tuple(out.shape)}")
        if out_dtype not in (None, out.dtype):
            raise RuntimeError(f"out has dtype {out.dtype}, but out_dtype is {out_dtype}")
    dtype = out.dtype if out is not None else out_dtype or first.dtype
    if dtype != first.dtype and not (dtype in FLOATS and first.dtype in FLOATS):
        name = "out_dtype" if out is None else "out"
        raise RuntimeError(f"{name} is {dtype}, which cannot hold a {first.dtype} result")
    return replace(call, results=[first._replace(dtype=dtype), *others])
