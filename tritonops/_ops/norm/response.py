"""Norms that divide by a magnitude, with no centring."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.schedule import Problem
from ..._integration.definition import Facts, autocast_to_float32
from ..._integration.operator import operator
from ..._integration.schema import Ints
from ..._kernels.common.space import Space
from ..._kernels.norm.formula import Formula, Measure
from ..._kernels.norm.response import GlobalResponse
from ..._reference import norms as reference
from ..._runtime.planning import Call, Views
from ..checks import dimensions, formatted_like, require_floats, require_rank, require_shape
from ..shards import BY_SAMPLES, over
from .fusions import along, reduction, sizes_of
from .norms import model_dims
from .tracked import per_channel

_MEASURES: dict[float, Measure] = {0: "nonzero", 1: "abs", 2: "square", math.inf: "abs", -math.inf: "negated_abs"}


@operator(Facts("other norms", BY_SAMPLES, autocast=autocast_to_float32))
def global_response_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Call:
    """ConvNeXt-V2's `x + weight * x * g / (mean(g) + eps) + bias`, where `g` is the L2 norm of each channel (dim 1)."""
    require_floats(input=input)
    require_rank(input, 3)
    require_shape(input.shape[1:2], weight=weight, bias=bias)

    def lower(views: Views) -> Problem:
        operands = {"x": views["input"], "y": views["result"], "weight": per_channel(input, "gain")}
        space = Space.of(operands | along(views, [1], bias="bias"), [1], range(2, input.dim()))
        return GlobalResponse(space, views.get("weight"), eps, sizes_of(views["input"], [1]))

    return Call(
        [formatted_like(input)],
        lower,
        lambda dtype: [reference.global_response_norm(input.to(dtype), weight, bias, eps)],
    )


@operator(Facts("other norms", over("dim"), autocast=autocast_to_float32))
def normalize(
    input: Tensor, p: float = 2.0, dim: Ints | None = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Call:
    """`torch.nn.functional.normalize`: `input / max(norm, eps)`, with the Lp norm taken in float32 or wider."""
    require_floats(input=input)
    dims = dimensions("dim", dim, input.dim())
    if (p < 0 or p == math.inf) and any(input.shape[d] == 0 for d in dims):
        raise RuntimeError(f"p={p} has no value over an empty dim, and input has shape {tuple(input.shape)}")

    def lower(views: Views) -> Problem:
        measure = _MEASURES.get(p, "power")
        formula = Formula(measure, "max" if math.isinf(p) else "sum", "norm", eps, p if measure == "power" else None)
        # An embedding's width belongs to the model; a signal's length does not.
        fixed = dims if input.dim() == 2 else model_dims(input)
        return reduction({"x": views["input"], "y": views["result"]}, formula, dims, fixed)

    return Call([formatted_like(input)], lower, lambda dtype: [F.normalize(input.to(dtype), p, dims or None, eps)])  # type: ignore[arg-type]
