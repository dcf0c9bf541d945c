"""An op's signature and facts, and the rules that hold for every op: types, devices, destinations and autocast."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fused import parameters_of, parse_activation
from .._core.geometry import View
from .._core.target import Target
from .._runtime.planning import Arguments, Call, Request, Views, result_slot
from .schema import FLOATS, SPELLINGS

Family = Literal[
    "row norms", "channel norms", "other norms", "pooling", "elementwise", "matrix products", "dense convolution",
    "depthwise convolution",
]  # fmt: skip


REFUSALS = (TypeError, ValueError, IndexError, RuntimeError, ZeroDivisionError)  # by which an op refuses its arguments


class Sharding(NamedTuple):
    """An op can run shard by shard along any dim but those that `spans` gives for its arguments and its rank."""

    spans: Callable[[Arguments, int], Collection[int]]
    by_channel: bool = False  # its parameters lie along dim 1, and do not broadcast from the last
    needs_channels: bool = False  # it refuses a shard that is empty along the dim before those


@dataclass(frozen=True)
class Facts:
    """What is known of an op beside its signature."""

    family: Family | Callable[[Arguments], Family]  # in reports
    sharding: Sharding | None = None
    module: type[torch.nn.Module] | None = None  # torch's that makes this call
    autocast: Callable[[Arguments], None] | None = None  # rewrites the arguments under CUDA autocast
    results: int = 1  # that it always returns
    traced: Callable[..., Any] | None = None  # takes the arguments and `op`, for effects that no functional op can have
    settings: Callable[[], Hashable] | None = None  # reads the global state that the lowering depends on
    by_rows: bool = False  # it normalizes the last dims, and its result is contiguous
    pooled_dims: int = 0  # how many of the last dims its windows lie along
    is_layer: bool = False  # a product with a weight, which torch leaves to cuBLAS or cuDNN
    statistic: Literal["variance", "response"] | None = None  # of a norm that centres, or that compares its channels
    planar_in_torch: bool = False  # on a GPU, torch's result is contiguous even for channels-last input
    costly_in_torch: bool = False  # torch makes several launches for it, which cost the host more than ours at any size


class Output(NamedTuple):
    """One of the results that an op can have."""

    into: str | None = None  # the argument that may receive it
    flag: str | None = None  # the argument that asks for it; with none it is always returned
    given: str | None = None  # the argument that may stand for it: that is returned as it is, and nothing is computed

    def is_returned(self, arguments: Arguments) -> bool:
        return self.flag is None or bool(arguments[self.flag])

    def destination(self, arguments: Arguments) -> str | None:
        return self.into if self.into is not None and arguments[self.into] is not None else None

    def stand_in(self, arguments: Arguments) -> str | None:
        return self.given if self.given is not None and arguments[self.given] is not None else None


# An op has one of these if it has the argument, after those that it always returns.
_FURTHER = {
    "return_indices": Output(flag="return_indices"),
    "scales_out": Output("scales_out", given="scale"),
    "return_sum": Output("sum_out", "return_sum"),
    "return_statistics": Output(flag="return_statistics"),
}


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
    def __init__(self, body: Callable[..., Call], facts: Facts) -> None:
        self.name, self.body, self.facts = body.__name__, body, facts
        parameters = list(_parameters(body))
        self.signature = inspect.Signature(parameters, return_annotation=Any)
        self.names = [p.name for p in parameters]
        self.positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.spellings = {p.name: SPELLINGS[p.annotation] for p in parameters}
        self.outputs = [Output("out" if "out" in self.names else None), *[Output()] * (facts.results - 1)]
        self.outputs += [output for name, output in _FURTHER.items() if name in self.names]
        options = (name for name, spelling in self.spellings.items() if float not in spelling.types)
        self._options = {name: self.defaults.get(name) for name in options}

    @property
    def replaces(self) -> Callable[..., Any] | None:
        """torch's function of the same name, which takes the same arguments."""
        return getattr(F, self.name, None) or getattr(torch, self.name, None)

    def family(self, arguments: Arguments) -> Family:
        """Of `arguments`, only the shapes and the options are read."""
        family = self.facts.family
        return family(self.defaults | arguments) if callable(family) else family

    def destinations(self, arguments: Arguments) -> list[str]:
        return [name for output in self.outputs if (name := output.destination(arguments))]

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
        if self.facts.autocast and isinstance(first, Tensor) and first.is_cuda and torch.is_autocast_enabled("cuda"):
            self.facts.autocast(arguments)

    def validate(self, arguments: Arguments) -> Call:
        try:
            self._check_types_and_devices(arguments)
            return self._directed(self.body(**{name: arguments[name] for name in self.names}), arguments)
        except REFUSALS as error:
            if type(error).__module__ == "builtins":
                error.args = (f"{self.name}: {error}",)
            raise

    def request(self, args: Sequence[Any], kwargs: Arguments, target: Target | None = None) -> Request:
        """Validates a call of the public function without running it."""
        arguments = self.bind(args, kwargs)
        self.apply_autocast(arguments)
        return self.bound_request(arguments, target)

    def bound_request(self, arguments: Arguments, target: Target | None = None, views: Views | None = None) -> Request:
        return Request(self.name, arguments, self._options, self.validate(arguments), target, views)

    def imagined(self, arguments: Arguments, target: Target) -> Request:
        """A call that has a `View` in each tensor's place."""
        views = {name: replace(view, slot=name) for name, view in arguments.items() if isinstance(view, View)}
        tensors = {name: view.empty(torch.device("meta")) for name, view in views.items()}
        return self.bound_request(arguments | tensors, target, views)

    def _check_types_and_devices(self, arguments: Arguments) -> None:
        first = self.names[0]
        for name, spelling in self.spellings.items():
            value = arguments[name]
            if not isinstance(value, spelling.types):
                shown = "a tensor" if isinstance(value, Tensor) else repr(value)
                raise TypeError(f"{name} must be {spelling.expected}, got {shown}")
            if spelling is SPELLINGS["Activation"]:
                parse_activation(arguments[name], name)
            if not isinstance(value, Tensor):
                continue
            if value.layout != torch.strided or value.is_nested:
                raise NotImplementedError(f"{name} must be a dense tensor, got a sparse or nested one")
            if value.device != arguments[first].device:
                raise RuntimeError(f"{name} is on {value.device}, but {first} is on {arguments[first].device}")

    def _directed(self, call: Call, arguments: Arguments) -> Call:
        """With the first result's final dtype, where each result goes, and which of them are returned."""
        first, *others = call.results
        arguments = arguments | dict.fromkeys(call.operands)
        out, out_dtype = arguments.get("out"), arguments.get("out_dtype")
        if out is not None and out_dtype not in (None, out.dtype):
            raise RuntimeError(f"out has dtype {out.dtype}, but out_dtype is {out_dtype}")
        dtype = out.dtype if out is not None else out_dtype or first.dtype
        if dtype != first.dtype and not (dtype in FLOATS and first.dtype in FLOATS):
            name = "out_dtype" if out is None else "out"
            raise RuntimeError(f"{name} is {dtype}, which cannot hold a {first.dtype} result")
        results = [first._replace(dtype=dtype), *others]
        outputs = [each for each in self.outputs if each.is_returned(arguments) or each.destination(arguments)]
        computed = [each for each in outputs if not each.stand_in(arguments)]
        slots = [each.destination(arguments) or result_slot(i) for i, each in enumerate(computed)]
        for slot, result in zip(slots, results, strict=True):
            given = arguments.get(slot)
            if given is not None and tuple(given.shape) != tuple(result.shape):
                raise RuntimeError(f"{slot} must have shape {tuple(result.shape)}, got {tuple(given.shape)}")
            if given is not None and given.dtype != result.dtype:
                raise RuntimeError(f"{slot} must have dtype {result.dtype}, got {given.dtype}")
        places = iter(slots)
        found = [each.stand_in(arguments) or next(places) for each in outputs]
        returned = [slot for slot, each in zip(found, outputs, strict=True) if each.is_returned(arguments)]
        return replace(call, results=results, slots=slots, returned=returned)


def _parameters(body: Callable[..., Call]) -> Iterator[inspect.Parameter]:
    """With `**keywords: Unpack[Keywords]` written out."""
    for parameter in inspect.signature(body).parameters.values():
        if parameter.kind != parameter.VAR_KEYWORD:
            yield parameter
            continue
        names = getattr(body, "func", body).__globals__  # a pool's is a partial function, with its rank
        yield from parameters_of(names[parameter.annotation.removeprefix("Unpack[").removesuffix("]")])
