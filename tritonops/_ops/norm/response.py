"""Norms that divide by a magnitude, with no centring: the two response norms, and `normalize`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.fused import OPERANDS, Activation, Steps
from ..._core.schedule import Problem
from ..._integration.definition import Facts, Sharding, autocast_to_float32
from ..._integration.operator import operator
from ..._integration.schema import Ints
from ..._kernels.norm.lrn import LocalResponse
from ..._kernels.norm.shared.formula import Formula, Measure
from ..._reference import norms as reference
from ..._reference.fused import activate, affine
from ..._runtime.planning import Arguments, Call, Views
from ..checks import dimensions, formatted_like, require_broadcast, require_floats, require_rank, require_shape
from ..shards import BY_SAMPLES, over
from .fusions import Fusions, parameters, reduction
from .norms import model_dims
from .tracked import per_channel

_MEASURES: dict[float, Measure] = {0: "nonzero", 1: "abs", 2: "square", math.inf: "abs", -math.inf: "negated_abs"}


@operator(Facts("other norms", BY_SAMPLES, autocast=autocast_to_float32, statistic="response"))
def global_response_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    pre_bias: Tensor | None = None,
    pre_activation: Activation = None,
) -> Call:
    """ConvNeXt-V2's `x + weight * x * g / (mean(g) + eps) + bias`, where `g` is the L2 norm of each channel (dim 1).

    `x` is `pre_activation(input + pre_bias)`, which is never stored.
    """
    require_floats(input=input)
    require_broadcast(input.shape, pre_bias=pre_bias)
    require_rank(input, 3)
    require_shape(input.shape[1:2], weight=weight, bias=bias)

    def lower(views: Views) -> Problem:
        operands = {"x": views["input"], "y": views["result"], "group": per_channel(input, "group")}
        operands |= parameters(views, [1])
        formula = Formula("square", "sum", "response", eps, pre_activation=pre_activation, channels=int(input.shape[1]))
        return reduction(operands | {"pre_bias": views.get("pre_bias")}, formula, range(2, input.dim()), [1])

    def compute(dtype: torch.dtype) -> list[Tensor]:
        x = activate(affine(input.to(dtype), None, pre_bias), pre_activation)
        return [reference.global_response_norm(x, weight, bias, eps)]

    return Call([formatted_like(input)], lower, compute)


def _window_dims(arguments: Arguments, rank: int) -> list[int]:
    regions = {"channels": [1], "width": [rank - 1], "plane": [rank - 2, rank - 1]}
    if arguments["region"] not in regions:
        raise ValueError(f"region must be one of {', '.join(regions)}, got {arguments['region']!r}")
    return regions[arguments["region"]]


@operator(
    Facts(
        "other norms", Sharding(_window_dims), nn.LocalResponseNorm, autocast_to_float32,
        statistic="response", costly_in_torch=True,
    )
)  # fmt: skip
def local_response_norm(
    input: Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    region: str = "channels",
    before: int | None = None,
    scaled: bool = True,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Call:
    """`input / (k + alpha * mean(input ** 2)) ** beta`, the mean over a window that counts missing taps as 0.

    The window lies along `region`: "channels" (dim 1), "width" (the last dim) or "plane" (the last two). It has
    `before` taps ahead of its centre, `size // 2` by default. With `scaled=False` the mean is a sum.
    """
    require_floats(input=input)
    require_rank(input, 3, ValueError)
    dims = _window_dims({"region": region}, input.dim())
    if size < 1:
        raise RuntimeError(f"size must be at least 1, got {size}")
    ahead = size // 2 if before is None else before
    if not 0 <= ahead < size:
        raise ValueError(f"before must lie in [0, {size - 1}], got {before}")

    def coefficient() -> float:
        return alpha / size ** len(dims) if scaled else alpha

    def lower(views: Views) -> Problem:
        operands = {"x": views["input"], "y": views["result"]}
        return LocalResponse(operands, dims, int(size), int(ahead), coefficient(), float(beta), k)

    def compute(dtype: torch.dtype) -> list[Tensor]:
        return [reference.local_response_norm(input.to(dtype), dims, size, ahead, coefficient(), beta, k)]

    return Call([formatted_like(input)], lower, compute)


@operator(Facts("other norms", over("dim"), autocast=autocast_to_float32))
def normalize(
    input: Tensor, p: float = 2.0, dim: Ints | None = 1, eps: float = 1e-12, out: Tensor | None = None,
    **keywords: Unpack[Steps],
) -> Call:  # fmt: skip
    """`torch.nn.functional.normalize`, with fusions: `input / max(norm, eps)`, the norm in float32 or wider."""
    fused = Fusions(input, keywords)
    dims = dimensions("dim", dim, input.dim())
    if (p < 0 or p == math.inf) and any(input.shape[d] == 0 for d in dims):
        raise RuntimeError(f"p={p} has no value over an empty dim, and input has shape {tuple(input.shape)}")

    def lower(views: Views) -> Problem:
        measure = _MEASURES.get(p, "power")
        formula = Formula(measure, "max" if math.isinf(p) else "sum", "norm", eps, p if measure == "power" else None)
        # An embedding's width belongs to the model; a signal's length does not.
        fixed = dims if input.dim() == 2 else model_dims(input)
        return reduction(fused.operands(views), fused.formula(formula), dims, fixed)

    call = fused.call(formatted_like(input), lower, lambda s: F.normalize(s, p, dims or None, eps))  # type: ignore[arg-type]
    return replace(call, in_place=OPERANDS)
