"""Finds out which norm an unknown `forward` computes. Neither its class's name nor its base class can be trusted.

The forward runs on a stand-in for the module, with random parameters. It may call only arithmetic that has no
threshold, branch or side effect. Such a function is one smooth expression, so agreeing with a formula on random
input means being that formula. The stand-in notes each attribute that the forward reads: those are the premises.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat.modules import ABSENT, attribute, own_tensors, submodules
from .._integration.operator import OPERATORS
from . import code, layouts, tails
from .premises import PLAIN, Premises, Unverified
from .recipes import LAYOUTS, STATISTICS, Formula, Gating, Variant

_ARITHMETIC = frozenset({
    "add", "addcmul", "div", "mul", "pow", "reciprocal", "rsqrt", "sqrt", "square", "sub", "rsub", "truediv", "rdiv",
    "mean", "sum", "var", "var_mean", "norm", "linalg_vector_norm",
    "batch_norm", "group_norm", "layer_norm", "rms_norm",
    "contiguous", "expand", "expand_as", "flatten", "getitem", "movedim", "permute", "reshape", "squeeze", "transpose",
    "unsqueeze", "view", "float", "to", "type", "type_as", "get", "dim", "size", "is_contiguous", "assert",
})  # fmt: skip
_GATES = ("silu", "sigmoid")  # the activations that a forward with a gate may call too
_WEIGHTS, _BIASES = ("weight", "gamma", "scale"), ("bias", "beta")
_EPSILONS = ("eps", "variance_epsilon", "epsilon")
_USUAL_EPSILONS = (1e-5, 1e-6)
_RANKS = (2, 3, 4, 5)
_CHANNELS = range(2, 65537)  # the probe's inputs are some hundred times as large
_FLOOR = 1e-12  # that F.normalize puts under the norm by default
_BOOKKEEPING = frozenset(vars(nn.Module()))
_TOLERANCE = 2e-5  # of the largest value: float32 rounding, with room for a long sum


def fingerprint(module: nn.Module) -> str:
    """All that `identify` can see of a module, apart from its class."""
    shapes = {name: tensor.shape for name, tensor in _tensors(module).items()}
    return repr((_settings(module), sorted(vars(module)), shapes, list(submodules(module))))


def identify(module: nn.Module, cls: type[nn.Module], keep_channels_last: bool) -> Variant:
    premises = code.premises_of(cls, _settings(module))
    _, *rest = inspect.signature(cls.forward).parameters.values()
    needed = [p for p in rest[1:] if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    second = [p for p in rest[1:2] if p.kind == p.POSITIONAL_OR_KEYWORD and not submodules(module)]  # may be a gate
    if not rest or any(p not in second for p in needed):
        raise Unverified("its forward takes more than an input and a gate")
    if submodules(module) and set(submodules(module)) != {"drop", "act"}:
        raise Unverified("it has submodules")
    if getattr(module, "_fast_norm", False):
        raise Unverified("timm's fast norm gives it other dtypes under autocast")
    with _isolated():
        for gate in [p.name for p in second] + [None] * (not needed):
            probe = _Probe(module, cls, dict(premises.methods), gate)
            if found := probe.matches():
                break
        else:
            raise Unverified(probe.refusal or "its forward matches no known formula")
        formula = max(found, key=lambda formula: len(found[formula]))
        # Such a forward tells the two apart by size, and which it picks when both fit is anyone's guess.
        if any(other.axis != formula.axis and set(ranks) & set(found[formula]) - {2} for other, ranks in found.items()):
            raise Unverified("it guesses the channel dim from the input's shape")
        ranks = found[formula]
        layout = probe.layout(formula, ranks[-2:])
        if not probe.keeps_dtypes(formula, ranks[-1]):
            raise Unverified("it changes its input's dtype")
        read_in_eval = set(probe.read)
        in_training = probe.agrees(formula, ranks[-1], training=True)
    read = (probe.read if in_training else read_in_eval) | ({"num_groups"} if formula.op == "group_norm" else set())
    premises = _with_attributes(premises, module, read - {formula.eps})
    tails.read_classes()
    if (formula.op, formula.axis) == ("layer_norm", 1) and layout != "channels_last":
        formula = Formula("channel_layer_norm", 1, formula.weight, formula.bias, formula.eps)
    channels, tensors = probe.channels if probe.is_sized else None, tuple(probe.tensors)
    tail = bool(submodules(module))
    return Variant(formula, layout, ranks, tail, in_training, keep_channels_last, premises, channels, tensors)


def _with_attributes(premises: Premises, module: nn.Module, read: set[Any]) -> Premises:
    """`training`, `drop` and `act` are free to change: the recipe follows them."""
    names = sorted(read - {"training", *submodules(module), *dict(premises.methods)})
    values = {name: attribute(module, name) for name in names}
    settings = tuple((name, copy.copy(value)) for name, value in values.items() if not isinstance(value, Tensor))
    shapes = tuple((name, tuple(value.shape)) for name, value in values.items() if isinstance(value, Tensor))
    return replace(premises, settings=settings, shapes=shapes)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """From whatever context `patch` was called in."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in own_tensors(module).items() if tensor is not None}


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, (tuple, list)) else [value]
    return all(isinstance(item, (*PLAIN, torch.dtype)) for item in items)


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING and _is_plain(value)}


def _reference(op: str) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: OPERATORS[op].definition.request(args, kwargs).run_reference()


def _smooth_normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = _FLOOR, out: Any = None) -> Tensor:
    """The floor is a threshold. As an eps under the root it gives the same float32 result for norms over 3e-9."""
    if p != 2 or eps != _FLOOR or out is not None:
        raise Unverified("its forward calls normalize with a p or an eps of its own")
    return input / (input.square().sum(dim, keepdim=True) + eps**2).sqrt().expand_as(input)


class _OnlyArithmetic(TorchFunctionMode):
    def __init__(self, gated: bool) -> None:
        super().__init__()
        self._allowed = _ARITHMETIC.union(_GATES * gated)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.normalize:
            return _smooth_normalize(*args, **(kwargs or {}))
        if func.__name__.strip("_") not in self._allowed:
            raise Unverified(f"its forward calls {func.__name__}")
        return func(*args, **(kwargs or {}))


class _Drop(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * 0.75


class _Act(nn.Module):
    """Commutes with neither `_Drop` nor a norm."""

    def forward(self, x: Tensor) -> Tensor:
        return x + x * x * 0.125


class _Probe:
    def __init__(self, module: nn.Module, cls: type[nn.Module], methods: Collection[str], gate: str | None) -> None:
        """With a `gate`, the forward is called with a second input, which it takes under that name."""
        self.gate = gate
        self.module, self.cls, self.settings, self.tensors = module, cls, _settings(module), _tensors(module)
        self.read: set[str] = set()
        look_up = self._looking_up(methods)
        self.stand_in: Any = type(cls.__name__, (cls,), {"__getattribute__": look_up, "__getattr__": look_up})
        self.refusal: str | None = None
        self.weight = next((name for name in _WEIGHTS if name in self.tensors), None)
        self.bias = next((name for name in _BIASES if name in self.tensors), None)
        self.tensors.pop("num_batches_tracked", None)
        if unknown := set(self.tensors) - {self.weight, self.bias, *STATISTICS}:
            raise Unverified(f"no known formula has a tensor named {min(unknown)}")
        sizes = {tensor.numel() for tensor in self.tensors.values()}
        stated = self.settings.get("normalized_shape", self.settings.get("num_channels"))
        self.is_sized = bool(sizes or stated)
        sizes = sizes or set(stated if isinstance(stated, (tuple, list)) else [stated or 24])
        if len(sizes) != 1 or min(sizes) not in _CHANNELS:
            raise Unverified("its parameters are not one value for each of 2 to 65536 channels")
        self.channels = sizes.pop()
        self.random = torch.Generator().manual_seed(0)

    def matches(self) -> dict[Formula, tuple[int, ...]]:
        """Each formula that the forward agrees with, and for which ranks. An eps is best read from the module."""
        named = {name: value for name in _EPSILONS if isinstance(value := self.settings.get(name), float)}
        for epsilons in (named, named.values() or (*_USUAL_EPSILONS, _FLOOR**2 / self.channels)):
            formulas = [formula for eps in epsilons for formula in self._formulas(eps)]
            if found := {formula: ranks for formula in formulas if (ranks := self._ranks(formula))}:
                return found
        return {}

    def _formulas(self, eps: str | float) -> list[Formula]:
        if self.gate is not None:
            return [
                Formula("gated_rms_norm", -1, self.weight, None, eps, gating=each) for each in self._gatings(self.gate)
            ]
        kinds = [("layer_norm", 0.0), ("rms_norm", 0.0), ("global_response_norm", 0.0)]
        kinds += [("rms_norm", 1.0)] * (self.weight is not None)
        choices = [(op, axis, offset) for op, offset in kinds for axis in (-1, 1)]
        if "num_groups" in self.settings:
            choices = [("group_norm", 1, 0.0)]
        if any(name in self.tensors for name in STATISTICS):
            choices = [("batch_norm", 1, 0.0)]
        return [Formula(op, axis, self.weight, self.bias, eps, offset) for op, axis, offset in choices]

    def _gatings(self, gate: str) -> list[Gating]:
        """Any setting may be the size of a group, or the number of groups."""
        divisors = [n for n in self.settings.values() if type(n) is int and n > 0 and self.channels % n == 0]
        sizes = sorted({size for n in divisors for size in (n, self.channels // n)} - {self.channels})
        forms = itertools.product(_GATES, (False, True), (None, *sizes))
        return [Gating(gate, *form) for form in forms if self.is_sized]

    def _ranks(self, formula: Formula) -> tuple[int, ...]:
        return tuple(rank for rank in _RANKS if self.agrees(formula, rank))

    def agrees(self, formula: Formula, rank: int, training: bool = False) -> bool:
        # An attribute is given another value, to show that the forward follows it.
        eps = 2 * self.settings[formula.eps] + 1e-7 if isinstance(formula.eps, str) else formula.eps
        # Where eps counts as much as the statistic it is added to, a wrong or misplaced one shows.
        faint = eps if formula.op == "global_response_norm" else eps**0.5
        for scale in (1.0, faint or 1.0):
            state, x = self._state(scale, training=training), self._input(formula, rank, scale)
            if isinstance(formula.eps, str):
                state[formula.eps] = eps
            gates = [] if self.gate is None else [2 * self._randn(x.shape)]
            theirs = self._run(state, x, *gates)
            if theirs is None or theirs.shape != x.shape or theirs.dtype != x.dtype:
                return False
            try:
                ours = formula.run(SimpleNamespace(**state, _parameters={}, _buffers={}), _reference, x, *gates)
            except (RuntimeError, ValueError, TypeError, AttributeError):
                return False
            ours = state["act"](state["drop"](ours)) if submodules(self.module) else ours
            if not (theirs - ours).abs().max() <= _TOLERANCE * ours.abs().max():
                return False
        return True

    def layout(self, formula: Formula, ranks: tuple[int, ...]) -> str:
        """The rule by which the forward lays out its result. That must also be right for every layout of the input."""
        if formula.gating:
            return self._gated_layout(formula, ranks)
        rules = dict(LAYOUTS)
        if formula.op == "group_norm":
            rules = {"memory_format": layouts.memory_format}
        for rank in ranks:
            state, x = self._state(), self._input(formula, rank)
            inputs = [x, layouts.channels_last(x, x), x.transpose(0, 1).contiguous().transpose(0, 1)]
            results = [self._run(state, x) for x in inputs if formula.op != "batch_norm" or not layouts.is_permuted(x)]
            for x, y in zip(inputs, results, strict=False):
                if y is None or results[0] is None or not torch.allclose(y, results[0], rtol=1e-3, atol=1e-3):
                    raise Unverified(self.refusal or "its result depends on the input's strides")
                rules = {name: rule for name, rule in rules.items() if rule(y, x).stride() == y.stride()}
        if not rules:
            raise Unverified("the strides of its result follow no known rule")
        return next(iter(rules))

    def _gated_layout(self, formula: Formula, ranks: tuple[int, ...]) -> str:
        """Two inputs have too many layouts to try, so the recipe takes only slices of contiguous ones."""
        for rank in ranks:
            state, x, gate = self._state(), self._input(formula, rank), self._input(formula, rank)
            dense, sliced = self._run(state, x, gate), self._run(state, *torch.cat([x, gate], -1).chunk(2, -1))
            if dense is None or sliced is None or not torch.allclose(sliced, dense, rtol=1e-3, atol=1e-3):
                raise Unverified(self.refusal or "its result depends on the input's strides")
            if not dense.is_contiguous() or not sliced.is_contiguous():
                raise Unverified("the strides of its result follow no known rule")
        return "contiguous"

    def keeps_dtypes(self, formula: Formula, rank: int) -> bool:
        """On empty batches, by which a patched module later asks for the dtype of a mixed-precision call."""
        for dtype in (torch.float16, torch.bfloat16):
            x = self._input(formula, rank)[:0].to(dtype)
            y = self._run(self._state(dtype=dtype), *[x] * (1 if self.gate is None else 2))
            if y is None or y.dtype != dtype:
                return False
        return True

    def _input(self, formula: Formula, rank: int, scale: float = 1.0) -> Tensor:
        """No two sizes are equal, so that a formula over the wrong dim fails."""
        shape = [n for n in (2, 3, 4, 5, 7) if n != self.channels][: rank - 1]
        shape.insert(formula.axis % rank, self.channels)
        return (self._randn(shape) + 0.5) * scale

    def _randn(self, shape: Any) -> Tensor:
        return torch.randn(shape, generator=self.random, dtype=torch.float32)

    def _state(self, scale: float = 1.0, training: bool = False, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
        """A stand-in's attributes."""
        state = dict.fromkeys(own_tensors(self.module)) | copy.deepcopy(self.settings)
        for name, tensor in self.tensors.items():
            values = self._randn(tensor.shape)
            if name == "running_var":
                values = (values.square() + 0.5) * scale**2
            state[name] = (values * scale if name in (self.bias, "running_mean") else values).to(dtype)
        return state | {"training": training} | ({"drop": _Drop(), "act": _Act()} if submodules(self.module) else {})

    def _looking_up(self, methods: Collection[str]) -> Callable[[Any, str], Any]:
        """A stand-in's `__getattribute__`, which lets through only what a premise can follow."""

        def look_up(stand_in: Any, name: str) -> Any:
            state = object.__getattribute__(stand_in, "__dict__")
            if name == "__class__":
                return self.cls
            self.read.add(name)
            if name in state or name in methods:
                return object.__getattribute__(stand_in, name)
            value = getattr(self.module, name, ABSENT)
            if not _is_plain(value):
                raise Unverified(f"its attribute {name} is a {type(value).__name__}, whose effect cannot be checked")
            if value is ABSENT:
                raise AttributeError(name)
            return copy.copy(value)

        return look_up

    def _run(self, state: dict[str, Any], *inputs: Tensor) -> Tensor | None:
        """None if the forward refuses this input, or does more than return a tensor."""
        stand_in = object.__new__(self.stand_in)
        now = object.__getattribute__(stand_in, "__dict__")
        now.update(state)
        settings = {name: copy.copy(value) for name, value in state.items() if _is_plain(value)}
        tensors = [(tensor, tensor.clone()) for tensor in (*inputs, *state.values()) if isinstance(tensor, Tensor)]
        try:
            with _OnlyArithmetic(gated=self.gate is not None):
                y = self.cls.forward(stand_in, *inputs)
            same = now.keys() == state.keys() and all(now[name] == value for name, value in settings.items())
            if not same or not all(torch.equal(*pair) for pair in tensors):
                raise Unverified("its forward changes its input or its own state")
        except Unverified as refusal:
            self.refusal = str(refusal)
            return None
        except Exception:  # other people's code, on a shape that it may never have been meant for
            return None
        return y if isinstance(y, Tensor) else None
