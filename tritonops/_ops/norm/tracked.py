"""Batch and instance norm, which can use and update running statistics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from ..._core.fused import Fused
from ..._core.geometry import View, dense_strides
from ..._core.schedule import Problem
from ..._integration.definition import Facts, Sharding
from ..._integration.operator import operator
from ..._kernels.norm.running import TrackedInstances
from ..._kernels.norm.shared.formula import Formula
from ..._reference import norms as reference
from ..._runtime.planning import Arguments, Call, Views
from ..checks import contiguous, formatted_like, require_floats, require_rank, require_shape
from .fusions import Fusions, along, elementwise, parameters, reduction
from .norms import moments, summed

_RUNNING = ("running_mean", "running_var")


def per_channel(input: Tensor, slot: str) -> View:
    """Stands in for a dense [samples, channels] scratch buffer, which only a schedule can allocate."""
    shape = (*input.shape[:2], *[1] * (input.dim() - 2))
    return View(slot, torch.float32, shape, dense_strides(shape))


def _channel_norm(
    fused: Fusions, dims: Sequence[int] | None, running_mean: Tensor | None, running_var: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, momentum: float, eps: float,
) -> Call:  # fmt: skip
    """By statistics over `dims`, or by the running ones where that is None."""
    input = fused.input
    if dims is not None and math.prod(input.shape[d] for d in dims) == 1:
        raise ValueError(f"statistics need more than 1 value per channel, but input has shape {tuple(input.shape)}")
    for name, statistic in zip(_RUNNING, (running_mean, running_var), strict=True):
        if statistic is None and dims is None:
            raise RuntimeError(f"{name} must be given when the input's own statistics are not used, got None")
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must both be given, or both be None")
    require_shape(input.shape[1:2], running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    updates = _RUNNING if dims is not None and running_mean is not None else ()

    def lower(views: Views) -> Problem:
        operands = fused.operands(views) | parameters(views, [1])
        formula = fused.formula(Formula(eps=eps, momentum=momentum if updates else None))
        if dims is None:
            operands |= along(views, [1], mean="running_mean", var="running_var")
            return elementwise(operands, formula, fixed=[1])
        if updates and 0 not in dims and input.shape[0] > 1:
            operands |= {role: per_channel(input, role) for role in ("mean", "var")}
            running = {name: views[name] for name in _RUNNING}
            return TrackedInstances(**vars(reduction(operands, formula, dims, [1])), running=running)
        operands |= along(views, [1], running_mean="running_mean", running_var="running_var")
        return reduction(operands, formula, dims, fixed=[1])

    def norm(s: Tensor) -> Tensor:
        return reference.channel_norm(s, dims, running_mean, running_var, weight, bias, momentum, eps)

    return fused.call(formatted_like(input), lower, norm, updates)


def _update_apart(flag: str, over_batch: bool, arguments: Arguments, op: Callable[[Arguments], Any]) -> Any:
    """An op with a backward must be functional, so under the dispatcher the update is a step of its own."""
    input, running_mean, running_var = (arguments[name] for name in ("input", *_RUNNING))
    if not arguments[flag] or running_mean is None or running_var is None:
        return op(arguments)
    dims = [0] * over_batch + list(range(2, input.dim()))
    with torch.no_grad():  # before the op, which may overwrite the input
        mean, var = moments(summed(input, arguments), dims, keepdim=True)
    result = op({**arguments, "running_mean": None, "running_var": None})
    if input.numel() != 0:
        with torch.no_grad():
            elements = math.prod([input.shape[d] for d in dims])
            reference.update_running(running_mean, running_var, mean, var, elements, arguments["momentum"])
    return result


def _facts(flag: str, over_batch: bool, **facts: Any) -> Facts:
    """`flag` is the argument that chooses the input's own statistics."""
    spans = Sharding(lambda arguments, rank: [0] * over_batch + [*range(2, rank)] if arguments[flag] else (), True)
    traced = functools.partial(_update_apart, flag, over_batch)
    return Facts("channel norms", spans, traced=traced, statistic="variance", costly_in_torch=True, **facts)


@operator(_facts("use_input_stats", over_batch=False, planar_in_torch=True))
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **keywords: Unpack[Fused],
) -> Call:
    """`torch.nn.functional.instance_norm`, with fusions. Channels-last input gives a channels-last result."""
    fused = Fusions(input, keywords)
    require_rank(input, 2, ValueError if use_input_stats else IndexError)
    dims = range(2, input.dim()) if use_input_stats else None
    return _channel_norm(fused, dims, running_mean, running_var, weight, bias, momentum, eps)


@operator(_facts("training", over_batch=True))
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **keywords: Unpack[Fused],
) -> Call:
    """`torch.nn.functional.batch_norm`, with fusions. Inference is one launch and one read."""
    fused = Fusions(input, keywords)
    if input.dim() == 1 and input.numel() == 0:  # torch lets this through
        return _channel_norm(fused, (0,), None, None, None, None, momentum, eps)
    require_rank(input, 2, IndexError)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be {'positive in training' if training else 'at least 0'}, got {eps}")
    dims = [0, *range(2, input.dim())] if training else None
    return _channel_norm(fused, dims, running_mean, running_var, weight, bias, momentum, eps)


@operator(Facts("other norms", results=2))
def fold_batch_norm(
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Call:
    """The weight and bias of one convolution that equals this one followed by inference batch norm.

    Output channels lie along dim 0, as in torch's dense, grouped and depthwise convolutions and in `linear`.
    """
    require_floats(conv_weight=conv_weight)
    if conv_weight.dim() == 0:
        raise RuntimeError("conv_weight must have at least 1 dimension, got shape ()")
    if eps < 0:
        raise ValueError(f"eps must be at least 0, got {eps}")
    channels = conv_weight.shape[:1]
    require_shape(channels, conv_bias=conv_bias, running_mean=running_mean, running_var=running_var)
    require_shape(channels, weight=weight, bias=bias)

    def lower(views: Views) -> Problem:
        filters, formula = views["conv_weight"], Formula(eps=eps, sum_dtype=conv_weight.dtype)
        scale = {role: views.get(name) for role, name in (("var", "running_var"), ("weight", "weight"))}
        by_filter = {role: view and view.spread([0], filters.shape) for role, view in scale.items()}
        shift = {"x": views["conv_bias"], "mean": views["running_mean"]} if "conv_bias" in views else {}
        # With no bias to centre, the mean is scaled and taken off the norm's bias instead.
        shift = shift or {"x": views["running_mean"]}
        operands = shift | scale | {"post_add": views.get("bias"), "y": views["result1"]}
        sign = formula if "conv_bias" in views else replace(formula, factor=-1.0)
        scaled = elementwise({"x": filters, "y": views["result"]} | by_filter, formula, fixed=())
        return replace(scaled, aside=elementwise(operands, sign, fixed=()))

    def fold(dtype: torch.dtype) -> list[Tensor]:
        filters = reference.standardize(conv_weight.to(dtype).movedim(0, -1), None, running_var, weight, None, eps)
        shift = torch.zeros_like(running_mean, dtype=dtype) if conv_bias is None else conv_bias.to(dtype)
        return [filters.movedim(-1, 0), reference.standardize(shift, running_mean, running_var, weight, bias, eps)]

    bias_dtype = conv_weight.dtype if conv_bias is None else conv_bias.dtype
    return Call([formatted_like(conv_weight), contiguous(channels, bias_dtype)], lower, fold)
