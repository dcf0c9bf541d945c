"""Matrix products and convolution, and the steps that they take before and behind them."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

import torch
from torch import Tensor, nn

from ..._core.geometry import View
from ..._core.schedule import Problem, Sizes
from ..._core.windows import Windows
from ..._integration.definition import Facts, Family, autocast_to_half
from ..._integration.operator import operator
from ..._integration.schema import Ints
from ..._kernels.common.axes import dim_of
from ..._kernels.common.space import Dim, extent
from ..._kernels.gemm.conv import Convolution
from ..._kernels.gemm.depthwise import MOST_TAPS, Depthwise
from ..._kernels.gemm.fusions import PROLOGUE, Fusions, parts_samples
from ..._kernels.gemm.product import Product
from ..._reference import layers as reference
from ..._runtime.planning import Arguments, Call, Views
from ..checks import contiguous, formatted_like, require_broadcast, require_floats, require_shape
from ..padding import Padding, per_dimension, resolve_padding
from .steps import LayerSteps, Steps


def _matmul_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _conv_tf32() -> bool:
    """torch allows TF32 in convolutions unasked. Here float32 stays exact until matrix products may use it too."""
    return _matmul_tf32() and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _with_dim(view: View, dim: int) -> View:
    """With a dim of one inserted before `dim`."""
    shape, strides = view.shape, view.strides
    return replace(view, shape=(*shape[:dim], 1, *shape[dim:]), strides=(*strides[:dim], 0, *strides[dim:]))


def _product(views: Views, fusions: Fusions, fixed: bool) -> Product:
    """Of x `[..., rows, depth]` and weight `[..., depth, cols]`. `fixed` says that the latter is a model's."""
    *leading, rows, cols = shape = views["y"].shape
    depth = views["x"].shape[-1]
    inputs = {role: views[role].expand((*leading, rows, depth)) for role in ("x", *PROLOGUE) if role in views}
    weight = views["weight"].expand((*leading, depth, cols))
    summed = {role: view.strides[-1] for role, view in inputs.items()} | {"weight": weight.strides[-2]}
    in_result = {role: replace(view, shape=shape, strides=(*view.strides[:-1], 0)) for role, view in inputs.items()}
    in_result["weight"] = replace(weight, shape=shape, strides=(*weight.strides[:-2], 0, weight.strides[-1]))
    col, *outer = (
        dim_of({"y": views["y"], **views, **in_result}, d, fixed and d == len(shape) - 1)
        for d in reversed(range(len(shape)))
    )
    # Matrices that share their right operand are one taller matrix.
    batch = [d for d in outer if d.strides["weight"] or parts_samples(d)]
    stacked = [d for d in outer if not (d.strides["weight"] or parts_samples(d))]
    free, widths = (extent(batch), extent(stacked)), (cols, depth)
    sizes = Sizes(widths, free) if fixed else Sizes((), free + widths)
    axes = batch, stacked, [col], [Dim(depth, summed, fixed, reduced=True)]
    return Product({**views, **inputs, "weight": weight}, *axes, fusions, _matmul_tf32(), sizes)


@operator(Facts("matrix products", autocast=autocast_to_half, settings=_matmul_tf32))
def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Call:
    """`torch.matmul`, with its ranks and broadcasting. float32 is exact unless torch's settings allow TF32."""
    require_floats(input=input, other=other)

    def refusal(fault: str) -> RuntimeError:
        return RuntimeError(f"{fault}: input has shape {tuple(input.shape)} and other {tuple(other.shape)}")

    if input.dim() == 0 or other.dim() == 0:
        raise refusal("both operands need at least one dimension")
    if input.dtype != other.dtype:
        raise RuntimeError(f"other must have input's dtype {input.dtype}, got {other.dtype}")
    if input.shape[-1] != other.shape[-min(2, other.dim())]:
        raise refusal("the inner sizes differ")
    for m, n in zip(reversed(input.shape[:-2]), reversed(other.shape[:-2]), strict=False):
        if m != n and m != 1 and n != 1:
            raise refusal("the batch dims do not broadcast")
    batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    shape = (*batch, *input.shape[-2:-1], *other.shape[-1:][: other.dim() - 1])

    def lower(views: Views) -> Problem:
        a, b, y = views["input"], views["other"], views["result"]
        if len(a.shape) == 1:
            a, y = _with_dim(a, 0), _with_dim(y, len(batch))
        if len(b.shape) == 1:
            b, y = _with_dim(b, 1), _with_dim(y, len(batch) + 1)
        return _product({"x": a, "weight": b, "y": y}, Fusions(), fixed=False)

    return Call([contiguous(shape, input.dtype)], lower, lambda dtype: [input.to(dtype) @ other.to(dtype)])


@operator(Facts("matrix products", module=nn.Linear, autocast=autocast_to_half, settings=_matmul_tf32, is_layer=True))
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **keywords: Unpack[LayerSteps]) -> Call:
    """`activation(norm(prologue(input) @ weight.T + bias) + post_add)`, rounded once."""
    require_floats(input=input, weight=weight)
    if input.dim() == 0:
        raise RuntimeError("input must have at least one dimension, got a scalar")
    if weight.dim() not in (1, 2) or weight.shape[-1] != input.shape[-1]:
        raise RuntimeError(f"weight must have shape (out_features, {input.shape[-1]}), got {tuple(weight.shape)}")
    shape = (*input.shape[:-1], *weight.shape[:-1])
    require_broadcast(weight.shape[:-1], bias=bias)
    steps = Steps(input, contiguous(shape, input.dtype), keywords, channel_dim=-1, has_channels=weight.dim() == 2)

    def lower(views: Views) -> Problem:
        (inputs, outputs), matrix = steps.operands(views), views["weight"]
        if len(matrix.shape) == 1:
            matrix, outputs = _with_dim(matrix, 0), {role: _with_dim(v, len(shape)) for role, v in outputs.items()}
        operands = {role: _with_dim(v, 0) if input.dim() == 1 else v for role, v in (inputs | outputs).items()}
        return _product(operands | {"weight": matrix.permute((1, 0))}, steps.fusions, fixed=True)

    return steps.call(lower, lambda x: reference.linear(x, weight, bias))


def _convolution_family(arguments: Arguments) -> Family:
    return "depthwise convolution" if arguments["groups"] == arguments["input"].shape[-3] > 1 else "dense convolution"


@operator(Facts(_convolution_family, module=nn.Conv2d, autocast=autocast_to_half, settings=_conv_tf32, is_layer=True))
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    **keywords: Unpack[LayerSteps],
) -> Call:
    """`activation(norm(conv2d(prologue(input), ...)) + post_add)`, rounded once: dense, grouped or depthwise.

    `padding` also takes "same" with any stride, "same_lower", and one `(before, after)` pair for each dim.
    """
    require_floats(input=input, weight=weight)
    _check_filters(input, weight, groups)
    require_shape(weight.shape[:1], bias=bias)
    strides, dilations = per_dimension("stride", stride, 2), per_dimension("dilation", dilation, 2)
    pads = resolve_padding(padding, input.shape[-2:], weight.shape[2:], strides, dilations)
    geometry = zip(input.shape[-2:], weight.shape[2:], strides, dilations, pads, strict=True)
    height, width = (Windows.sliding(*each, ceil_mode=False) for each in geometry)
    if any(side.before + side.size + side.after < side.span for side in (height, width)):
        raise RuntimeError(
            f"weight of shape {tuple(weight.shape)} with dilation {dilation} is larger than "
            f"input of shape {tuple(input.shape)} with padding {padding!r}"
        )
    shape = (*input.shape[:-3], weight.shape[0], height.count, width.count)
    steps = Steps(input, formatted_like(input, shape), keywords, channel_dim=-3)

    def lower(views: Views) -> Problem:
        (inputs, outputs), filters = steps.operands(views), views["weight"]
        operands = {role: v if len(shape) == 4 else _with_dim(v, 0) for role, v in (inputs | outputs).items()}
        operands["weight"], full = filters.expand(filters.shape), operands["y"].shape
        convolution = Convolution(operands, height.plain(), width.plain(), int(groups))
        sizes = Sizes((*filters.shape, int(groups), *strides, *dilations), (full[0], *full[2:]))
        if filters.shape[1] == 1 and full[1] // groups < 16 and width.kernel <= MOST_TAPS:
            return Depthwise(convolution, steps.fusions, sizes)
        return Product.of_convolution(convolution, steps.fusions, _conv_tf32(), sizes)

    return steps.call(lower, lambda x: reference.conv2d(x, weight, bias, strides, pads, dilations, groups))


def _check_filters(input: Tensor, weight: Tensor, groups: int) -> None:
    if input.dim() not in (3, 4):
        raise RuntimeError(f"input must have shape ([batch,] channels, height, width), got {tuple(input.shape)}")
    if weight.dim() != 4 or any(n == 0 for n in weight.shape[2:]):
        raise RuntimeError(
            f"weight must have shape (filters, channels / groups, height, width) and a tap, got {tuple(weight.shape)}"
        )
    if groups < 1:
        raise RuntimeError(f"groups must be at least 1, got {groups}")
    if weight.shape[0] < groups or weight.shape[0] % groups:
        raise RuntimeError(f"groups must divide the {weight.shape[0]} filters of weight, got {groups}")
    if input.shape[-3] != weight.shape[1] * groups:
        raise RuntimeError(
            f"weight of shape {tuple(weight.shape)} with groups={groups} needs {weight.shape[1] * groups} channels, "
            f"but input has shape {tuple(input.shape)}"
        )
