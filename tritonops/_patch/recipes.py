"""How a patched module computes its result, and when it cannot.

A recipe is plain data. It names the module's parameters and reads them at call time, so it survives `deepcopy`,
`.to()` and `load_state_dict(assign=True)`. Pickles name the classes here, so a new field needs a default.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._compat.modules import attribute
from .._core.fused import Activation
from .._core.geometry import channels_last_order
from .._integration.operator import facts_of, ops_with
from .._ops.forwards import FORWARDS, Find
from . import layouts, tails
from .formulas import Formula, Gating
from .proof.confirm import Confirmer, Verdict
from .proof.premises import Premises
from .proof.signature import constant, described

__all__ = ["Formula", "Gating", "Recipe", "Run", "Stock", "Variant"]  # stored pickles look for the first two here

_FORWARDS = dict(FORWARDS.values())
_MAY_STAY_CHANNELS_LAST = ops_with(lambda facts: facts.planar_in_torch)
_DEPENDS_ON_DATA = "a size that depends on data leaves the layout of its result open"


@dataclass(frozen=True)
class Stock:
    """For a module whose `forward` is torch's own."""

    op: str
    keep_channels_last: bool
    premises: Premises | None = None
    tensors: tuple[str, ...] = ()  # that the op reads
    settings: tuple[str, ...] = ()  # the other attributes that the call depends on

    def describe(self, module: nn.Module) -> str:
        return self.op

    def obstacle(self, module: nn.Module, x: Tensor, more_arguments: bool, traced: bool) -> str | None:
        if traced and layouts.is_unforeseeable(x, self._batch_dims(module, x)):
            return _DEPENDS_ON_DATA
        if self.op == "conv2d" and module.padding_mode != "zeros":
            return f"its padding_mode is {module.padding_mode}"
        return layouts.PERMUTED if self.op == "batch_norm" and layouts.is_permuted(x) else None

    def does_nothing_else(self, module: nn.Module) -> bool:
        """Whether a call has no effect beside its op's. A batch norm counts the batches that it trains on."""
        return not (self.op == "batch_norm" and module.training)

    def _batch_dims(self, module: Any, x: Tensor) -> int:
        if facts_of(self.op).by_rows:
            return x.dim() - len(module.normalized_shape)
        if self.op == "linear":
            return x.dim() - 1
        pooled = facts_of(self.op).pooled_dims
        return int(not pooled or x.dim() == pooled + 2)

    def run(self, find: Find, module: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = _FORWARDS[self.op](find, module, x, *args, **kwargs)
        if self.keep_channels_last and self.op in _MAY_STAY_CHANNELS_LAST:
            return result
        if isinstance(result, tuple):
            return tuple(layouts.like_torch(self.op, part, x, module) for part in result)
        return layouts.like_torch(self.op, result, x, module)


@dataclass(frozen=True)
class Variant:
    """For a module with a `forward` of its own, which the probe found equal to a formula."""

    formula: Formula
    ranks: tuple[int, ...]  # of the inputs for which it did
    tail: bool  # timm's `self.act(self.drop(y))` follows
    in_training: bool  # the formula holds in training mode too
    keep_channels_last: bool
    premises: Premises | None = None
    channels: int | None = None  # None if the module does not say, and so takes any number
    tensors: tuple[str, ...] = ()  # that the formula reads
    confirmer: Confirmer | None = None
    calls: int = 0  # that compute in its own forward, as opposed to views and casts

    @property
    def op(self) -> str:
        return self.formula.op

    @property
    def settings(self) -> tuple[str, ...]:
        """The attributes that the call depends on, and that the premises leave free."""
        return (self.formula.eps,) if isinstance(self.formula.eps, str) else ()

    def describe(self, module: Any) -> str:
        formula = self.formula
        words = [formula.op]
        if formula.axis == 1 and formula.op in ("layer_norm", "rms_norm", "normalize"):
            words.append("over dim 1")
        if formula.weight_offset:
            words.append("with 1 + weight")
        if gating := formula.gating:
            words.append(f"{'after' if gating.first else 'before'} its {gating.activation} gate")
            words += [f"in groups of {gating.group_size}"] * bool(gating.group_size)
        if self.tail and (activation := tails.fusable(module)):
            words.append(f"+ {activation if isinstance(activation, str) else activation[0]}")
        return " ".join(words)

    def gates(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """What a call has for the gate, if the formula has one."""
        gating = self.formula.gating
        return [] if gating is None else [args[1] if len(args) > 1 else kwargs.get(gating.argument)]

    def obstacle(self, module: Any, x: Tensor, more_arguments: bool, traced: bool) -> str | None:
        formula = self.formula
        if not isinstance(formula.eps_of(module), (float, int)):
            return f"its {formula.eps} is not a number"
        if more_arguments:
            return "it was given more arguments than its input"
        if module.training and not self.in_training:
            return "it is in training mode"
        rows = formula.axis == -1 and formula.op != "global_response_norm"
        if traced and layouts.is_unforeseeable(x, x.dim() - 1 if rows else 1):
            return _DEPENDS_ON_DATA
        if x.dim() not in self.ranks or (self.channels is not None and x.shape[formula.axis] != self.channels):
            return "it was not verified for inputs of that rank or width"
        return tails.obstacle(module) if self.tail else None

    def does_nothing_else(self, module: nn.Module) -> bool:
        return not self.tail or tails.fusable(module) is not None

    def verdict(self, module: nn.Module, inputs: Sequence[Tensor], traced: bool) -> Verdict:
        """For a call that has no obstacle, while the premises hold."""
        assert self.premises is not None and self.confirmer is not None
        tensors = [described(attribute(module, name), traced) for name, _ in self.premises.shapes]
        eps = constant(self.formula.eps_of(module), traced)
        return self.confirmer.verdict([described(x, traced) for x in inputs], tensors, eps, module.training)

    def run(self, verdict: Verdict, find: Find, module: Any, /, *inputs: Tensor) -> Tensor:
        if verdict.narrows_inputs:
            inputs = tuple([x.float() for x in inputs])
        x = inputs[0]
        activation: Activation = tails.fusable(module) if self.tail else None
        fused: dict[str, Any] = {} if activation is None else {"activation": activation}
        # A row norm over dim 1 gives channels-last, which would then be copied. In a graph that is for the compiler.
        is_channels_last = tuple(verdict.order or ()) == channels_last_order(x.dim())  # Dynamo 2.11 cannot compare None
        if (self.op, self.formula.axis) == ("rms_norm", 1) and not is_channels_last:
            if not is_compiling() and x.is_contiguous():
                fused["out"] = torch.empty_like(x, dtype=verdict.dtype).movedim(1, -1)
        y = self.formula.run(find, module, *inputs, out_dtype=verdict.dtype, **fused)
        if not (self.keep_channels_last and self.op in _MAY_STAY_CHANNELS_LAST):
            y = layouts.in_order(layouts.OF_TORCH[self.op](y, x) if self.op == "group_norm" else y, x, verdict.order)
        return module.act(module.drop(y)) if self.tail and activation is None else y


Recipe = Stock | Variant
Run = Callable[..., Any]  # a recipe's `run`: it takes a `Find`, the module and the call's arguments
