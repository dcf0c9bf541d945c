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
from .._core.activation import Activation
from .._ops.forwards import FORWARDS, kernel
from . import layouts, tails
from .premises import Premises

STATISTICS = ("running_mean", "running_var")
_FORWARDS = dict(FORWARDS.values())
_MAY_STAY_CHANNELS_LAST = ("group_norm", "instance_norm")
# Where a batch norm's result lies then depends on whether torch picks cuDNN.
_PERMUTED = "the strides of torch's own result cannot be foreseen for a permuted input"
_DEPENDS_ON_DATA = "a size that depends on data leaves the layout of its result open"

LAYOUTS = {
    layout.__name__: layout
    for layout in (layouts.contiguous, layouts.channels_last, layouts.elementwise, layouts.memory_format)
}


@dataclass(frozen=True)
class Stock:
    """For a module whose `forward` is torch's own."""

    op: str
    keep_channels_last: bool
    premises: Premises | None = None
    tensors: tuple[str, ...] = ()  # that the op reads

    def describe(self, module: nn.Module) -> str:
        return self.op

    def obstacle(self, module: nn.Module, x: Tensor, more_arguments: bool, traced: bool) -> str | None:
        if traced and layouts.is_unforeseeable(x, self._batch_dims(module, x)):
            return _DEPENDS_ON_DATA
        if self.op == "conv2d" and module.padding_mode != "zeros":
            return f"its padding_mode is {module.padding_mode}"
        return _PERMUTED if self.op == "batch_norm" and layouts.is_permuted(x) else None

    def _batch_dims(self, module: Any, x: Tensor) -> int:
        if self.op in ("layer_norm", "rms_norm"):
            return x.dim() - len(module.normalized_shape)
        if self.op == "linear":
            return x.dim() - 1
        return int("pool" not in self.op or x.dim() == int(self.op[-2]) + 2)

    def run(self, module: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = _FORWARDS[self.op](module, x, *args, **kwargs)
        if self.keep_channels_last and self.op in _MAY_STAY_CHANNELS_LAST:
            return result
        if isinstance(result, tuple):
            return tuple(layouts.like_torch(self.op, part, x, module) for part in result)
        return layouts.like_torch(self.op, result, x, module)


@dataclass(frozen=True)
class Gating:
    """How the second input of a `forward` gates its norm."""

    argument: str  # its name there
    activation: str
    first: bool
    group_size: int | None


@dataclass(frozen=True)
class Formula:
    """A norm in terms of a module's attributes."""

    op: str
    axis: int  # of the channels: 1 or -1
    weight: str | None
    bias: str | None
    eps: str | float  # an attribute's name, or a number written into `forward`
    weight_offset: float = 0.0
    gating: Gating | None = None

    def run(self, m: Any, find: Callable[[str], Any], x: Tensor, gate: Tensor | None = None, **fused: Any) -> Tensor:
        """`find` gives an op by its name."""
        weight, bias = _vector(m, self.weight), _vector(m, self.bias)
        eps = getattr(m, self.eps) if isinstance(self.eps, str) else self.eps
        if (gating := self.gating) is not None:
            fused |= {"gate_activation": gating.activation, "gate_first": gating.first, "group_size": gating.group_size}
            return find(self.op)(x, gate, weight, eps, **fused)
        axis = -1 if self.op in ("layer_norm", "rms_norm") else 1
        x = x if axis == self.axis else x.movedim(self.axis, axis)
        if self.op == "layer_norm":
            y = find(self.op)(x, x.shape[-1:], weight, bias, eps, **fused)
        elif self.op == "rms_norm":
            y = find(self.op)(x, x.shape[-1:], weight, eps, weight_offset=self.weight_offset, post_add=bias, **fused)
        elif self.op == "group_norm":
            y = find(self.op)(x, m.num_groups, weight, bias, eps, **fused)
        elif self.op == "batch_norm":
            y = find(self.op)(x, _vector(m, "running_mean"), _vector(m, "running_var"), weight, bias, eps=eps, **fused)
        else:
            y = find(self.op)(x, weight, bias, eps, **fused)
        return y if axis == self.axis else y.movedim(axis, self.axis)


def _vector(module: nn.Module, name: str | None) -> Tensor | None:
    tensor = None if name is None else attribute(module, name)
    return tensor if tensor is None or tensor.dim() == 1 else tensor.flatten()


@dataclass(frozen=True)
class Variant:
    """For a module with a `forward` of its own, which the probe found equal to a formula."""

    formula: Formula
    layout: str
    ranks: tuple[int, ...]  # of the inputs for which it did
    tail: bool  # timm's `self.act(self.drop(y))` follows
    in_training: bool  # the formula holds in training mode too
    keep_channels_last: bool
    premises: Premises | None = None
    channels: int | None = None  # None if the module does not say, and so takes any number
    tensors: tuple[str, ...] = ()  # that the formula reads

    @property
    def op(self) -> str:
        return self.formula.op

    def describe(self, module: Any) -> str:
        formula = self.formula
        words = [formula.op]
        if formula.axis == 1 and formula.op in ("layer_norm", "rms_norm"):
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
        if isinstance(formula.eps, str) and not isinstance(getattr(module, formula.eps, None), (float, int)):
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
        if self.tail and tails.is_watched(module):
            return "its activation or dropout has hooks"
        return _PERMUTED if formula.op == "batch_norm" and layouts.is_permuted(x) else None

    def run(self, module: Any, inputs: Sequence[Tensor], out_dtype: torch.dtype) -> Tensor:
        x = inputs[0]
        activation: Activation = tails.fusable(module) if self.tail else None
        fused: dict[str, Any] = {} if activation is None else {"activation": activation}
        # A row norm over dim 1 gives channels-last, which would then be copied. In a graph that is for the compiler.
        if (self.op, self.formula.axis) == ("rms_norm", 1) and self.layout != "channels_last":
            if not is_compiling() and x.is_contiguous():
                fused["out"] = torch.empty_like(x, dtype=out_dtype).movedim(1, -1)
        y = self.formula.run(module, kernel, *inputs, out_dtype=out_dtype, **fused)
        if self.formula.op != "group_norm":
            y = LAYOUTS[self.layout](y, x)
        elif not self.keep_channels_last:
            y = layouts.memory_format_on_cpu(y, x)
        return module.act(module.drop(y)) if self.tail and activation is None else y


Recipe = Stock | Variant
