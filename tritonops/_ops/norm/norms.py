"""The norms that keep no running statistics."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor, nn

from ..._compat.dispatch import autocast_covers
from ..._core.fused import PROLOGUE, Fused
from ..._core.geometry import accumulator
from ..._core.schedule import Problem
from ..._integration.definition import Facts, Sharding, autocast_to_float32
from ..._integration.operator import operator
from ..._integration.schema import Ints, Shape
from ..._kernels.norm.shared.formula import Formula, Scale
from ..._reference import norms as reference
from ..._runtime.planning import Call, Views
from ..checks import (
    contiguous,
    dimensions,
    formatted_like,
    integers,
    require_broadcast,
    require_floats,
    require_rank,
    require_shape,
)
from ..shards import ANYWHERE, BY_SAMPLES, over
from .fusions import Fusions, along, elementwise, parameters, reduction, rms_formula

_BY_ROWS = Sharding(lambda arguments, rank: range(rank - len(arguments["normalized_shape"]), rank))
_BY_PIXELS = Sharding(lambda _, rank: [1], by_channel=True)


def _trailing_dims(input: Tensor, normalized_shape: Shape, too_short: type[Exception]) -> range:
    shape = integers("normalized_shape", normalized_shape)
    if not shape:
        raise RuntimeError(f"normalized_shape must name at least one size, got {normalized_shape!r}")
    if tuple(input.shape[-len(shape) :]) != shape:
        error = too_short if input.dim() < len(shape) else RuntimeError
        raise error(f"normalized_shape {shape} must be how input's shape ends, but that is {tuple(input.shape)}")
    return range(input.dim() - len(shape), input.dim())


@operator(Facts("row norms", _BY_ROWS, nn.LayerNorm, autocast_to_float32, by_rows=True, statistic="variance"))
def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: Unpack[Fused],
) -> Call:
    """`torch.nn.functional.layer_norm`, with fusions. The result is contiguous."""
    fused = Fusions(input, keywords)
    dims = _trailing_dims(input, normalized_shape, RuntimeError)
    require_shape(normalized_shape, weight=weight, bias=bias)

    result, lower = contiguous(input.shape, input.dtype), fused.reducing(Formula(eps=eps), dims, fixed=dims)
    return fused.call(result, lower, lambda s: reference.layer_norm(s, normalized_shape, weight, bias, eps))


_RMS_AUTOCAST = autocast_to_float32 if autocast_covers("aten::rms_norm") else None


@operator(Facts("row norms", _BY_ROWS, nn.RMSNorm, _RMS_AUTOCAST, by_rows=True))
def rms_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    **keywords: Unpack[Fused],
) -> Call:
    """`torch.nn.functional.rms_norm`, scaled by `weight + weight_offset`, with fusions. The result is contiguous."""
    fused = Fusions(input, keywords)
    dims = _trailing_dims(input, normalized_shape, ValueError)
    require_shape(normalized_shape, weight=weight)
    formula = rms_formula(weight, weight_offset, eps, fused.dtype)
    result, lower = contiguous(input.shape, input.dtype), fused.reducing(formula, dims, fixed=dims)
    return fused.call(result, lower, lambda s: reference.rms_norm(s, len(dims), weight, formula.eps, weight_offset))


@operator(
    Facts(
        "channel norms", BY_SAMPLES, nn.GroupNorm, autocast_to_float32,
        statistic="variance", planar_in_torch=True, costly_in_torch=True,
    )
)  # fmt: skip
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: Unpack[Fused],
) -> Call:
    """`torch.nn.functional.group_norm`, with fusions. Channels-last input gives a channels-last result."""
    fused = Fusions(input, keywords)
    require_rank(input, 2)
    samples, channels, *positions = input.shape
    if num_groups <= 0:
        raise (ZeroDivisionError if num_groups == 0 else RuntimeError)(f"num_groups must be positive, got {num_groups}")
    if samples * channels // num_groups * math.prod(positions) == 1 and channels % num_groups == 0:
        raise ValueError(f"input must have more than 1 value per group, got shape {tuple(input.shape)}")
    if channels % num_groups != 0:
        raise RuntimeError(f"num_groups must divide input's {channels} channels, got {num_groups}")
    if channels * math.prod(positions) == 0:
        raise RuntimeError(f"only input's batch may be empty, got shape {tuple(input.shape)}")
    require_shape((channels,), weight=weight, bias=bias)

    def lower(views: Views) -> Problem:
        operands = fused.operands(views) | parameters(views, [1])
        grouped = {role: view.unflatten(1, int(num_groups)) for role, view in operands.items()}
        return reduction(grouped, fused.formula(Formula(eps=eps)), range(2, input.dim() + 1), fixed=(1, 2))

    return fused.call(formatted_like(input), lower, lambda s: reference.group_norm(s, num_groups, weight, bias, eps))


class OverChannels(Fused, total=False):
    uncentred: bool


@operator(Facts("row norms", _BY_PIXELS, autocast=autocast_to_float32, statistic="variance"))
def channel_layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    **keywords: Unpack[OverChannels],
) -> Call:
    """Layer norm over dim 1 at each position ("LayerNorm2d"), with fusions, in the input's own layout.

    `uncentred` leaves the mean in, which makes it an RMS norm.
    """
    fused, uncentred = Fusions(input, keywords), keywords.get("uncentred", False)
    require_rank(input, 2)
    require_shape(input.shape[1:2], weight=weight, bias=bias)
    formula = Formula("square" if uncentred else "centred", eps=eps)
    result, lower = formatted_like(input), fused.reducing(formula, [1], fixed=[1])
    return fused.call(result, lower, lambda s: reference.channel_layer_norm(s, weight, bias, eps, uncentred))


def model_dims(input: Tensor) -> list[int]:
    """Where the op does not say, dim 1 of an image or video is taken for its channels."""
    return [1] if input.dim() > 3 else []


@operator(Facts("other norms", over("dims"), autocast=autocast_to_float32))
def mean_variance_norm(
    input: Tensor,
    dims: Ints,
    eps: float = 1e-9,
    *,
    normalize_variance: bool = True,
    eps_inside_sqrt: bool = True,
    **keywords: Unpack[Fused],
) -> Call:
    """Subtracts the mean over `dims`, then divides by `sqrt(var + eps)`, by `sqrt(var) + eps`, or not at all."""
    fused = Fusions(input, keywords)
    reduced = dimensions("dims", dims, input.dim())

    scale: Scale = "none" if not normalize_variance else "rsqrt" if eps_inside_sqrt else "sqrt_plus"
    lower = fused.reducing(Formula(scale=scale, eps=eps), reduced, model_dims(input))

    def norm(s: Tensor) -> Tensor:
        return reference.mean_variance_norm(s, reduced, eps, normalize_variance, eps_inside_sqrt)

    return fused.call(formatted_like(input), lower, norm)


@operator(Facts("other norms", over("dims"), results=2))
def moments(input: Tensor, dims: Ints, keepdim: bool = False) -> Call:
    """The mean and the biased variance over `dims`, in float32 (float64 for float64 input)."""
    require_floats(input=input)
    reduced = dimensions("dims", dims, input.dim())
    kept = [d for d in range(input.dim()) if d not in reduced]
    shape = [1 if d in reduced else n for d, n in enumerate(input.shape) if keepdim or d in kept]

    def lower(views: Views) -> Problem:
        statistics = {"mean": views["result"], "var": views["result1"]}
        if not keepdim:
            statistics = along(views, kept, mean="result", var="result1")
        return reduction({"x": views["input"]} | statistics, Formula(), reduced, model_dims(input))

    results = [contiguous(shape, accumulator(input.dtype))] * 2
    return Call(results, lower, lambda dtype: [m.reshape(shape) for m in reference.moments(input.to(dtype), reduced)])


@operator(Facts("other norms", ANYWHERE))
def standardize(
    input: Tensor,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: Unpack[Fused],
) -> Call:
    """`(input - mean) * rsqrt(var + eps) * weight + bias`, with fusions. Each operand is optional and broadcast."""
    fused = Fusions(input, keywords)
    require_broadcast(input.shape, mean=mean, var=var, weight=weight, bias=bias)

    def lower(views: Views) -> Problem:
        operands = fused.operands(views) | {role: views.get(role) for role in ("mean", "var", "weight", "bias")}
        return elementwise(operands, fused.formula(Formula(eps=eps)), model_dims(input))

    return fused.call(formatted_like(input), lower, lambda s: reference.standardize(s, mean, var, weight, bias, eps))


def summed(input: Tensor, keywords: Mapping[str, Any]) -> Tensor:
    """The prologue on its own, for statistics that are taken apart from their norm."""
    given = {name: keywords[name] for name in PROLOGUE if keywords.get(name) is not None}
    return standardize(input, **given) if given else input
