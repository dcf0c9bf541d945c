"""Guesses which norm an unknown `forward` computes. Neither its class's name nor its base class can be trusted.

The forward runs on a stand-in for the module, with random parameters, and is compared with each formula. The attributes
that it reads become premises. The guess is not relied on: `confirm` checks it for each kind of call that is made.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat.modules import ABSENT, attribute, own_tensors, submodules
from . import layouts, tails
from .formulas import BIASES, GATES, STATISTICS, WEIGHTS, Formula, Gating, random_tensor
from .proof import arithmetic, code
from .proof.confirm import MAX_CHANNELS, Confirmer
from .proof.premises import Premises, Unverified
from .proof.standins import TAIL, TAIL_CALLS, StandIn, apply_tail, is_plain
from .recipes import Variant

_EPSILONS = ("eps", "variance_epsilon", "epsilon")
_USUAL_EPSILONS = (1e-5, 1e-6)
_FLOOR = 1e-12  # that F.normalize puts under the norm by default
_RANKS = (2, 3, 4, 5)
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
        if not probe.keeps_dtypes(formula, ranks[-1]):
            raise Unverified("it changes its input's dtype")
        gives_channels_last, calls = probe.try_layouts(formula, ranks[-1])
        read_in_eval = set(probe.read)
        in_training = probe.agrees(formula, ranks[-1], training=True)
    read = (probe.read if in_training else read_in_eval) | ({"num_groups"} if formula.op == "group_norm" else set())
    premises = _with_attributes(premises, module, (read | probe.tensors.keys()) - {formula.eps})
    tails.read_classes()
    if (formula.op, formula.axis) == ("layer_norm", 1) and not gives_channels_last:
        formula = replace(formula, op="channel_layer_norm")
    tail = bool(submodules(module))
    return Variant(
        formula, ranks, tail, in_training, keep_channels_last, premises, probe.channels if probe.is_sized else None,
        tuple(probe.tensors), Confirmer(cls, formula, premises, tail), calls - TAIL_CALLS * tail,
    )  # fmt: skip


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


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING and is_plain(value)}


class _OnlyArithmetic(TorchFunctionMode):
    def __init__(self, further: frozenset[str]) -> None:
        super().__init__()
        self._further = further
        self.calls = 0  # that compute

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += arithmetic.allowed_name(func, self._further) in arithmetic.ARITHMETIC | self._further
        return func(*args, **(kwargs or {}))


class _Probe:
    def __init__(self, module: nn.Module, cls: type[nn.Module], methods: Collection[str], gate: str | None) -> None:
        """With a `gate`, the forward is called with a second input, which it takes under that name."""
        self.gate = gate
        self.module, self.settings, self.tensors = module, _settings(module), _tensors(module)
        self.stand_in = StandIn(cls, methods, self._other_attribute)
        self.read = self.stand_in.read
        self.calls = 0  # that the forward made when it last ran
        self.refusal: str | None = None
        self.weight = next((name for name in WEIGHTS if name in self.tensors), None)
        self.bias = next((name for name in BIASES if name in self.tensors), None)
        self.tensors.pop("num_batches_tracked", None)
        if unknown := set(self.tensors) - {self.weight, self.bias, *STATISTICS}:
            raise Unverified(f"no known formula has a tensor named {min(unknown)}")
        sizes = {tensor.numel() for tensor in self.tensors.values()}
        stated = self.settings.get("normalized_shape", self.settings.get("num_channels"))
        self.is_sized = bool(sizes or stated)
        sizes = sizes or set(stated if isinstance(stated, (tuple, list)) else [stated or 24])
        if len(sizes) != 1 or not 2 <= min(sizes) <= MAX_CHANNELS:
            raise Unverified(f"its parameters are not one value for each of 2 to {MAX_CHANNELS} channels")
        self.channels = sizes.pop()
        self.random = torch.Generator().manual_seed(0)

    def matches(self) -> dict[Formula, tuple[int, ...]]:
        """Each formula that the forward agrees with, and for which ranks. An eps is best read from the module."""
        named = {name: value for name in _EPSILONS if isinstance(value := self.settings.get(name), float)}
        floors: list[str | float] = [*named, _FLOOR]
        floored = [Formula("normalize", axis, self.weight, self.bias, eps) for eps in floors for axis in (-1, 1)]
        for formulas in (
            [formula for eps in named for formula in self._formulas(eps)],
            [formula for eps in named.values() or _USUAL_EPSILONS for formula in self._formulas(eps)],
            floored if self.gate is None else [],
        ):
            if found := {formula: ranks for formula in formulas if (ranks := self._ranks(formula))}:
                return found
        return {}

    def _formulas(self, eps: str | float) -> list[Formula]:
        if self.gate is not None:
            gatings = self._gatings(self.gate)
            return [Formula("gated_rms_norm", -1, self.weight, None, eps, gating=each) for each in gatings]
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
        forms = itertools.product(GATES, (False, True), (None, *sizes))
        return [Gating(gate, *form) for form in forms if self.is_sized]

    def _ranks(self, formula: Formula) -> tuple[int, ...]:
        return tuple(rank for rank in _RANKS if self.agrees(formula, rank))

    def agrees(self, formula: Formula, rank: int, training: bool = False) -> bool:
        # An attribute is given another value, to show that the forward follows it.
        eps = 2 * self.settings[formula.eps] + 1e-7 if isinstance(formula.eps, str) else formula.eps
        for scale in (1.0, formula.scale_near_eps(eps or 1.0, self.channels)):
            state, inputs = self._state(scale, training=training), self._inputs(formula, rank, scale)
            if isinstance(formula.eps, str):
                state[formula.eps] = eps
            theirs = self._run(formula, state, inputs)
            if theirs is None or theirs.shape != inputs[0].shape or theirs.dtype != torch.float32:
                return False
            try:
                ours = formula.reference(state, inputs)
            except (RuntimeError, ValueError, TypeError, AttributeError):
                return False
            ours = apply_tail(ours) if submodules(self.module) else ours
            if not (theirs - ours).abs().max() <= _TOLERANCE * ours.abs().max():
                return False
        return True

    def keeps_dtypes(self, formula: Formula, rank: int) -> bool:
        for dtype in (torch.float16, torch.bfloat16):
            y = self._run(formula, self._state(dtype=dtype), [x.to(dtype) for x in self._inputs(formula, rank)])
            if y is None or y.dtype != dtype:
                return False
        return True

    def try_layouts(self, formula: Formula, rank: int) -> tuple[bool, int]:
        """Whether a contiguous input gives a channels-last result, and how many calls of the forward compute.

        A channels-last input is run too, so that the attributes which only its branch reads become premises.
        """
        state, inputs = self._state(), self._inputs(formula, rank)
        self._run(formula, state, [layouts.channels_last(x, x) for x in inputs])
        y = self._run(formula, state, inputs)
        return y is not None and y.movedim(1, -1).is_contiguous(), self.calls

    def _inputs(self, formula: Formula, rank: int, scale: float = 1.0) -> list[Tensor]:
        """No two sizes are equal, so that a formula over the wrong dim fails."""
        shape = [n for n in (2, 3, 4, 5, 7) if n != self.channels][: rank - 1]
        shape.insert(formula.axis % rank, self.channels)
        x, gate = torch.randn(2, *shape, generator=self.random, dtype=torch.float32)
        return [(x + 0.5) * scale] if self.gate is None else [(x + 0.5) * scale, 2 * gate]

    def _state(self, scale: float = 1.0, training: bool = False, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
        """A stand-in's attributes."""
        state = dict.fromkeys(own_tensors(self.module)) | self.settings
        for name, tensor in self.tensors.items():
            state[name] = random_tensor(name, tensor.shape, scale, self.random).to(dtype)
        return state | {"training": training} | (TAIL if submodules(self.module) else {})

    def _other_attribute(self, name: str) -> Any:
        """Such as a class's attribute or a property. Only what a premise can follow is let through."""
        value = getattr(self.module, name, ABSENT)
        if not is_plain(value):
            raise Unverified(f"its attribute {name} is a {type(value).__name__}, whose effect cannot be checked")
        return copy.copy(value)

    def _run(self, formula: Formula, state: dict[str, Any], inputs: Sequence[Tensor]) -> Tensor | None:
        """None if the forward refuses this input, or does more than return a tensor."""
        tensors = [(each, each.clone()) for each in (*inputs, *state.values()) if type(each) is Tensor]
        mode = _OnlyArithmetic(formula.further_calls)
        try:
            with mode:
                y = self.stand_in.run(state, *inputs)
            if not all(torch.equal(*pair) for pair in tensors):
                raise Unverified("its forward changes its input or its own state")
        except Unverified as refusal:
            self.refusal = str(refusal)
            return None
        except Exception:  # other people's code, on a shape that it may never have been meant for
            return None
        self.calls = mode.calls
        return y if isinstance(y, Tensor) else None
