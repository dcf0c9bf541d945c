"""The norms that a module with a `forward` of its own can turn out to compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._compat.modules import attribute
from .._integration.operator import OPERATORS
from .._ops.forwards import Find

WEIGHTS, BIASES, STATISTICS = ("weight", "gamma", "scale"), ("bias", "beta"), ("running_mean", "running_var")
GATES = ("silu", "sigmoid")  # the activations that a forward with a gate may call too


@dataclass(frozen=True)
class Gating:
    """How the second input of a `forward` gates its norm."""

    argument: str  # its name there
    activation: str
    first: bool
    group_size: int | None


@dataclass(frozen=True)
class Formula:
    """A norm in terms of a module's attributes. "normalize" is Wan's: `F.normalize(x) * sqrt(channels) * weight`."""

    op: str
    axis: int  # of the channels: 1 or -1
    weight: str | None
    bias: str | None
    eps: str | float  # an attribute's name, or a number written into `forward`
    weight_offset: float = 0.0
    gating: Gating | None = None

    @property
    def further_calls(self) -> frozenset[str]:
        """That a forward with this formula may make beside plain arithmetic."""
        return frozenset(GATES if self.gating else ["normalize"] if self.op == "normalize" else [])

    def eps_of(self, module: Any) -> Any:
        return getattr(module, self.eps, None) if isinstance(self.eps, str) else self.eps

    def scale_near_eps(self, eps: float, channels: int) -> float:
        """Of an input for which eps counts as much as the statistic, so that a wrong or misplaced one shows."""
        eps = abs(eps) or 1e-30
        if self.op == "normalize":
            return eps / (8 * channels**0.5)  # every norm then lies under the floor
        return eps if self.op == "global_response_norm" else eps**0.5

    def reference(self, state: Mapping[str, Any], inputs: Sequence[Tensor]) -> Tensor:
        """In plain torch, for a module with these attributes."""
        return self.run(reference_of, SimpleNamespace(**state, _parameters={}, _buffers={}), *inputs)

    def run(self, find: Find, m: Any, x: Tensor, gate: Tensor | None = None, **fused: Any) -> Tensor:
        op, weight, bias, eps = find(self.op), _vector(m, self.weight), _vector(m, self.bias), self.eps_of(m)
        if (gating := self.gating) is not None:
            fused |= {"gate_activation": gating.activation, "gate_first": gating.first, "group_size": gating.group_size}
            return op(x, gate, weight, eps, **fused)
        if self.op == "normalize":
            return self._normalize(op, x, weight, bias, eps, **fused)
        axis = -1 if self.op in ("layer_norm", "rms_norm") else 1
        x = x if axis == self.axis else x.movedim(self.axis, axis)
        if self.op == "layer_norm":
            y = op(x, x.shape[-1:], weight, bias, eps, **fused)
        elif self.op == "rms_norm":
            y = op(x, x.shape[-1:], weight, eps, weight_offset=self.weight_offset, post_add=bias, **fused)
        elif self.op == "group_norm":
            y = op(x, m.num_groups, weight, bias, eps, **fused)
        elif self.op == "batch_norm":
            y = op(x, _vector(m, "running_mean"), _vector(m, "running_var"), weight, bias, eps=eps, **fused)
        else:
            y = op(x, weight, bias, eps, **fused)
        return y if axis == self.axis else y.movedim(axis, self.axis)

    def _normalize(
        self, op: Callable[..., Tensor], x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **fused: Any
    ) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 1 - self.axis % x.dim())
        post_mul, post_add = (None if vector is None else vector.view(shape) for vector in (weight, bias))
        scale = int(x.shape[self.axis]) ** 0.5
        return op(x, 2.0, self.axis, eps, post_scale=scale, post_mul=post_mul, post_add=post_add, **fused)


def _vector(module: Any, name: str | None) -> Tensor | None:
    tensor = None if name is None else attribute(module, name)
    return tensor if tensor is None or tensor.dim() == 1 else tensor.flatten()


def reference_of(op: str) -> Callable[..., Tensor]:
    """A `Find` for plain torch, on any device."""
    return lambda *args, **kwargs: OPERATORS[op].definition.request(args, kwargs).run_reference()


def random_tensor(name: str, shape: Sequence[int], scale: float, generator: torch.Generator) -> Tensor:
    """A float64 parameter or statistic, of a size at which it matters beside an input of about `scale`."""
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    if name == "running_var":
        return (values.square() + 0.5) * scale**2
    return values * scale if name == "running_mean" else values * min(scale, 1) if name in BIASES else values
