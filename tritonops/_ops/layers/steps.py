"""The keywords that `linear` and `conv2d` share: their checks, their views and their reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypedDict

import torch
from torch import Tensor

from ..._core.fused import Activation
from ..._core.geometry import View, accumulator
from ..._core.schedule import Problem
from ..._kernels.gemm.fusions import NORM, PROLOGUE, Fusions
from ..._reference.fused import activate, affine, prologue
from ..._runtime.planning import Call, Result, Views
from ..checks import contiguous, require_broadcast, require_shape

_STATISTICS = ("mean", "norm")


class LayerSteps(TypedDict, total=False):
    """Each is off by default. Schemas keep this order, so a new one goes last."""

    post_add: Tensor | None
    activation: Activation
    out: Tensor | None
    out_dtype: torch.dtype | None
    norm_mean: Tensor | None
    norm_var: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    norm_eps: float
    pre_bias: Tensor | None
    pre_mean: Tensor | None
    pre_var: Tensor | None
    pre_eps: float
    pre_mul: Tensor | None
    pre_add: Tensor | None
    pre_activation: Activation
    return_statistics: bool
    statistic: str | None


class Steps:
    """Those of one call. Samples lie along dim 0, unless the channels do, and all other dims hold pixels."""

    def __init__(
        self, input: Tensor, result: Result, keywords: LayerSteps, channel_dim: int, has_channels: bool = True
    ) -> None:
        """`channel_dim` counts from the end. Without `has_channels`, the result lacks that dim."""
        self._input, self._result, self._channel_dim = input, result, channel_dim
        self._channels = (result.shape[channel_dim],) if has_channels else ()
        self._pixel_dims = [d for d in range(1, input.dim()) if d != input.dim() + channel_dim]
        self._tensors = {name: value for name, value in keywords.items() if isinstance(value, Tensor)}
        self._has_statistics = keywords["return_statistics"]
        self.fusions = Fusions(
            pre_activation=keywords["pre_activation"],
            activation=keywords["activation"],
            pre_eps=keywords["pre_eps"],
            norm_eps=keywords["norm_eps"],
            statistic="mean" if keywords["statistic"] is None else keywords["statistic"],
        )
        require_broadcast(result.shape, **self._given("post_add"))
        require_shape(self._channels, **self._given(*NORM))
        require_broadcast(self._by_sample(input.shape), **self._given(*PROLOGUE))
        for step, eps in (("pre", self.fusions.pre_eps), ("norm", self.fusions.norm_eps)):
            if eps and f"{step}_var" not in self._tensors:
                raise ValueError(f"{step}_eps={eps} needs a {step}_var, got None")
        if self.fusions.statistic not in _STATISTICS:
            raise ValueError(f"statistic must be one of {', '.join(_STATISTICS)}, got {self.fusions.statistic!r}")
        if keywords["statistic"] is not None and not self._has_statistics:
            raise ValueError(f"statistic={self.fusions.statistic!r} needs return_statistics=True")
        pixels = [result.shape[d] for d in self._pixel_dims]
        if self._has_statistics and not (has_channels and pixels and all(n != 0 for n in pixels)):
            raise RuntimeError(f"return_statistics needs a result with pixels and channels, got shape {result.shape}")

    def operands(self, views: Views) -> tuple[dict[str, View], dict[str, View]]:
        """By role: those that broadcast to the input, in its shape, and then likewise for the result."""
        x, y = views["input"], views["result"]
        inputs = {"x": x} | {role: views[role] for role in PROLOGUE if role in views}
        outputs = {"y": y} | {role: self._along_channels(views[role]) for role in ("bias", *NORM) if role in views}
        outputs |= {role: views[name] for role, name in (("post_add",) * 2, ("statistics", "result1")) if name in views}
        return (
            {role: view.expand(x.shape) for role, view in inputs.items()},
            {role: view.expand(y.shape) for role, view in outputs.items()},
        )

    def call(self, lower: Callable[[Views], Problem], product: Callable[[Tensor], Tensor]) -> Call:
        """`product` is the reference for the layer itself, with its bias."""
        fusions, results = self.fusions, [self._result]
        if self._has_statistics:  # a mean is a pooled value; a norm may be beyond the range of half precision
            dtype = self._input.dtype if fusions.statistic == "mean" else accumulator(self._input.dtype)
            results.append(contiguous(self._by_sample(self._result.shape), dtype))

        def compute(dtype: torch.dtype) -> list[Tensor]:
            given = {name: tensor.to(dtype) for name, tensor in self._given(*PROLOGUE, *NORM, "post_add").items()}
            y = product(activate(prologue(self._input.to(dtype), given, fusions.pre_eps), fusions.pre_activation))
            # The batch norm is the same arithmetic as the prologue.
            norm = {
                step: given[name].reshape(self._channels + (1,) * (-1 - self._channel_dim))
                for name, step in zip(NORM, PROLOGUE[1:], strict=True)
                if name in given
            }
            y = activate(affine(prologue(y, norm, fusions.norm_eps), None, given.get("post_add")), fusions.activation)
            if not self._has_statistics:
                return [y]
            if fusions.statistic == "mean":
                return [y, y.mean(self._pixel_dims, keepdim=True)]
            return [y, torch.linalg.vector_norm(y, 2, self._pixel_dims, keepdim=True)]

        return Call(results, lower, compute)

    def _given(self, *names: str) -> Mapping[str, Tensor]:
        return {name: self._tensors[name] for name in names if name in self._tensors}

    def _by_sample(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """With one pixel."""
        return tuple(1 if d in self._pixel_dims else n for d, n in enumerate(shape))

    def _along_channels(self, vector: View) -> View:
        behind = -1 - self._channel_dim
        return replace(vector, shape=vector.shape + (1,) * behind, strides=vector.strides + (0,) * behind)
