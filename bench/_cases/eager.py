"""Each op as PyTorch users write it: `torch.nn.functional` calls, one step at a time, in the input's own dtype.

These are the eager rival, and what `torch.compile` is given. They take no arithmetic from the library.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.fused import Fused, PoolSteps
from tritonops._integration.definition import Definition
from tritonops._integration.operator import OPERATORS

from . import quantizers

Formula = Callable[..., Any]


class NotApplicable(Exception):
    """A rival has no way to spell this call."""


_ACTIVATIONS: dict[str, Formula] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": F.hardswish,
    "clamp": torch.clamp,
}
_FUSIONS = frozenset({*Fused.__annotations__, *PoolSteps.__annotations__})


def formula(op: str, given: Iterable[str], core: Formula | None = None) -> Formula:
    """Takes the op's `given` arguments by name. `core` stands in for PyTorch's op, between the same other steps."""
    if op.startswith("quantized_"):
        return _quantized(op.removeprefix("quantized_"), given)
    core = core or _core(OPERATORS[op].definition)
    if op in ("linear", "conv2d"):
        return _layer(core, -1 if op == "linear" else -3)
    if op == "activate" or _FUSIONS.isdisjoint(given):
        return core

    def steps(
        input: Tensor,
        pre_bias: Tensor | None = None,
        pre_mean: Tensor | None = None,
        pre_var: Tensor | None = None,
        pre_eps: float = 0.0,
        pre_mul: Tensor | None = None,
        pre_add: Tensor | None = None,
        pre_add_bias: Tensor | None = None,
        pre_activation: Any = None,
        return_sum: bool = False,
        sum_out: Tensor | None = None,
        post_scale: float | None = None,
        post_mul: Tensor | None = None,
        post_mul_offset: float = 0.0,
        post_add: Tensor | None = None,
        activation: Any = None,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        **arguments: Any,
    ) -> Any:
        s = _standardize(_affine(input, None, pre_bias), pre_mean, pre_var, pre_mul, pre_add, pre_eps)
        s = _affine(s, None, pre_add_bias)
        if sum_out is not None:
            s = sum_out.copy_(s)
        y, indices = core(_activate(s, pre_activation), **arguments), None
        if isinstance(y, tuple):
            y, indices = y
        if post_scale is not None:
            y = y * post_scale
        if post_mul is not None and post_mul_offset:
            post_mul = post_mul + post_mul_offset
        y = _activate(_affine(y, post_mul, post_add), activation, out)
        if out is None and out_dtype is not None:
            y = y.to(out_dtype)
        return (y, s) if return_sum else y if indices is None else (y, indices)

    return steps


def unquantized(op: str, given: Iterable[str]) -> Formula:
    """The norm inside a quantized one."""
    given = set(given)
    return formula(op, given, _gated_by_rows if "gate" in given else None)


def _layer(product: Formula, channel_dim: int) -> Formula:
    def steps(
        input: Tensor,
        pre_bias: Tensor | None = None,
        pre_mean: Tensor | None = None,
        pre_var: Tensor | None = None,
        pre_eps: float = 0.0,
        pre_mul: Tensor | None = None,
        pre_add: Tensor | None = None,
        pre_activation: Any = None,
        norm_mean: Tensor | None = None,
        norm_var: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_bias: Tensor | None = None,
        norm_eps: float = 0.0,
        post_add: Tensor | None = None,
        activation: Any = None,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        return_statistics: bool = False,
        statistic: str | None = None,
        **arguments: Any,
    ) -> Any:
        x = _standardize(_affine(input, None, pre_bias), pre_mean, pre_var, pre_mul, pre_add, pre_eps)
        y = product(_activate(x, pre_activation).to(input.dtype), **arguments)
        norm = norm_mean, norm_var, norm_weight, norm_bias
        if norm_mean is not None and norm_var is not None and y.dim() + channel_dim == 1:
            y = F.batch_norm(y, *norm, eps=norm_eps)
        else:
            mean, var, weight, bias = (v if v is None else v.reshape(v.shape + (1,) * (-1 - channel_dim)) for v in norm)
            y = _standardize(y, mean, var, weight, bias, norm_eps)
        y = _activate(_affine(y, None, post_add), activation, out)
        if out is None and out_dtype is not None:
            y = y.to(out_dtype)
        if not return_statistics:
            return y
        pixels = [d for d in range(1, y.dim()) if d != y.dim() + channel_dim]
        return y, y.norm(dim=pixels, keepdim=True) if statistic == "norm" else y.mean(pixels, keepdim=True)

    return steps


def _quantized(op: str, given: Iterable[str]) -> Formula:
    norm = unquantized(op, given)

    def steps(
        input: Tensor,
        scale: Tensor | None = None,
        global_scale: Tensor | None = None,
        block_size: int | None = None,
        power_of_two: bool = False,
        swizzled: bool = False,
        scales_out: Tensor | None = None,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        amax_floor: float = 1e-10,
        **arguments: Any,
    ) -> Any:
        results = norm(input, normalized_shape=input.shape[-1:], **arguments)
        y, *sums = results if isinstance(results, tuple) else (results,)
        dtype = out.dtype if out is not None else out_dtype or torch.float8_e4m3fn
        if block_size == 16:
            q, scales = quantizers.nvfp4(y, global_scale if scale is None else scale)
        elif scale is not None:
            q, scales = quantizers.encoded(y.float() / scale.reshape(()), dtype), scale
        else:
            is_exponent = swizzled or (scales_out is not None and scales_out.dtype != torch.float32)
            q, scales = quantizers.by_block(y, dtype, block_size, power_of_two or is_exponent, amax_floor)
            scales = scales.to(torch.float8_e8m0fnu) if is_exponent else scales
        scales = quantizers.swizzle(scales) if swizzled else scales
        return q if out is None else out.copy_(q), scales if scales_out is None else scales_out.copy_(scales), *sums

    return steps


def _core(definition: Definition) -> Formula:
    """The op without its fusions: torch's function of that name, where that takes all the other arguments."""
    name, own = definition.name, definition.replaces
    wrappers: dict[str, Formula] = {"max_pool": _max_pool, "avg_pool": _avg_pool}
    if padded := wrappers.get(name[:-2]):
        return functools.partial(padded, int(name[-2]), own)
    if (core := _WRITTEN_OUT.get(name, own)) is None:
        raise NotApplicable(f"PyTorch has no {name}")
    return core


def _affine(x: Tensor, factor: Tensor | None, term: Tensor | None) -> Tensor:
    x = x if factor is None else x * factor
    return x if term is None else x + term


def _activate(input: Tensor, activation: Any, out: Tensor | None = None) -> Tensor:
    if activation is None:
        y = input
    elif isinstance(activation, str):
        y = _ACTIVATIONS[activation](input)
    else:
        y = _ACTIVATIONS[activation[0]](input, *activation[1:])
    return y if out is None else out.copy_(y)


def _rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Any = None, eps: float | None = None, weight_offset: float = 0.0
) -> Tensor:
    return F.rms_norm(input, normalized_shape, weight + weight_offset if weight_offset else weight, eps)


def _gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    gate_activation: Any = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
) -> Tensor:
    gate = _activate(gate, gate_activation)
    x = input * gate if gate_first else input
    if group_size is None:
        y = F.rms_norm(x, x.shape[-1:], weight, eps)
    else:
        y = _affine(F.rms_norm(x.unflatten(-1, (-1, group_size)), [group_size], None, eps).flatten(-2), weight, None)
    return y if gate_first else y * gate


def _gated_by_rows(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, weight_offset: float = 0.0, **arguments: Any
) -> Tensor:
    return _gated_rms_norm(
        input, weight=weight + weight_offset if weight is not None and weight_offset else weight, **arguments
    )


def _rotary_rms_norm(
    input: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None = None,
    weight_offset: float = 0.0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    head_dim: int | None = None,
) -> Tensor:
    y, size = F.rms_norm(input, input.shape[-1:], None, eps), rotary_dim or input.shape[-1]
    y = y if weight is None else y * (weight + weight_offset if weight_offset else weight)
    if head_dim is not None:
        cos, sin = (t.tile(size // head_dim) for t in (cos, sin))
    if cos.shape[-1] != size:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1) for t in (cos, sin))
    head = y[..., :size]
    if interleaved:
        turned = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-head[..., size // 2 :], head[..., : size // 2]], -1)
    head = (head * cos + turned * sin).to(input.dtype)
    return head if size == input.shape[-1] else torch.cat([head, y[..., size:].to(input.dtype)], -1)


def _channel_layer_norm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6, uncentred: bool = False
) -> Tensor:
    if uncentred:
        y = F.rms_norm(input.movedim(1, -1), input.shape[1:2], weight, eps)
        return (y if bias is None else y + bias).movedim(-1, 1)
    return F.layer_norm(input.movedim(1, -1), input.shape[1:2], weight, bias, eps).movedim(-1, 1)


def _mean_variance_norm(
    input: Tensor, dims: list[int], eps: float = 1e-9, normalize_variance: bool = True, eps_inside_sqrt: bool = True
) -> Tensor:
    if not normalize_variance:
        return input - input.mean(dims, keepdim=True)
    var, mean = torch.var_mean(input, dims, correction=0, keepdim=True)
    return (input - mean) * torch.rsqrt(var + eps) if eps_inside_sqrt else (input - mean) / (var.sqrt() + eps)


def _moments(input: Tensor, dims: list[int], keepdim: bool = False) -> tuple[Tensor, Tensor]:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    var, mean = torch.var_mean(wide, dims, correction=0, keepdim=keepdim)
    return mean, var


def _standardize(
    input: Tensor,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    y = input if mean is None else input - mean
    y = y if var is None else y * torch.rsqrt(var + eps)
    return _affine(y, weight, bias)


def _global_response_norm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    by_channel = (-1,) + (1,) * (input.dim() - 2)
    norms = torch.linalg.vector_norm(input, dim=tuple(range(2, input.dim())), keepdim=True)
    response = input * (norms / (norms.mean(1, keepdim=True) + eps))
    if weight is not None and bias is not None:
        return input + torch.addcmul(bias.view(by_channel), weight.view(by_channel), response)
    response = response if weight is None else response * weight.view(by_channel)
    return input + (response if bias is None else response + bias.view(by_channel))


def _local_response_norm(
    input: Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    region: str = "channels",
    before: int | None = None,
    scaled: bool = True,
) -> Tensor:
    before = size // 2 if before is None else before
    rank = 2 if region == "plane" else 1
    alpha = alpha if scaled else alpha * size**rank
    if region == "channels" and before == size // 2:
        return F.local_response_norm(input, size, alpha, beta, k)
    x = input.movedim(1, -1) if region == "channels" else input
    squares = F.pad(x.square(), (before, size - 1 - before) * rank)
    pool = F.avg_pool2d if region == "plane" else F.avg_pool1d
    energy = pool(squares.reshape(-1, 1, *squares.shape[-rank:]), size, 1).view(x.shape)
    y = x / (k + alpha * energy).pow(beta)
    return y.movedim(-1, 1) if region == "channels" else y


def _fold_batch_norm(
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(running_var + eps)
    scale = scale if weight is None else scale * weight
    shift = (-running_mean if conv_bias is None else conv_bias - running_mean) * scale
    return conv_weight * scale.view((-1,) + (1,) * (conv_weight.dim() - 1)), shift if bias is None else shift + bias


def _each(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return values * (rank // len(values))


def _is_torchs_own(padding: Any) -> bool:
    return not any(isinstance(sides, (str, tuple, list)) for sides in _each(padding, 6))


def _sides(input: Tensor, rank: int, padding: Any, kernel: Any, stride: Any, dilation: Any) -> list[int]:
    """Named or per-side padding in `F.pad`'s order, with the names as ONNX defines them."""
    sides: list[int] = []
    each = (_each(value, rank) for value in (padding, kernel, stride or kernel, dilation))
    for size, pad, k, s, d in zip(input.shape[-rank:], *each, strict=True):
        total = max(((size + s - 1) // s - 1) * s + (k - 1) * d + 1 - size, 0)
        named = {"valid": 0, "same": (total // 2, (total + 1) // 2), "same_lower": ((total + 1) // 2, total // 2)}
        sides[:0] = _each(named[pad] if isinstance(pad, str) else pad, 2)
    return sides


def _max_pool(
    rank: int,
    pool: Formula,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if not _is_torchs_own(padding):
        if ceil_mode or return_indices:
            raise NotApplicable("PyTorch has no per-side padding with ceil_mode or indices")
        lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
        input, padding = F.pad(input, _sides(input, rank, padding, kernel_size, stride, dilation), value=lowest), 0
    return pool(input, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices)


def _avg_pool(
    rank: int,
    pool: Formula,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **counting: Any,
) -> Tensor:
    stride = stride or kernel_size
    if any(step != 1 for step in _each(dilation, rank)):
        raise NotApplicable("PyTorch has no dilated average pooling")
    if _is_torchs_own(padding):
        return pool(input, kernel_size, stride, padding, **counting)
    if counting.get("ceil_mode"):
        raise NotApplicable("PyTorch has no per-side padding with ceil_mode")
    sides = _sides(input, rank, padding, kernel_size, stride, 1)
    y = pool(F.pad(input, sides), kernel_size, stride, **counting)
    if counting.get("count_include_pad", True) or counting.get("divisor_override"):
        return y
    inside = pool(F.pad(input.new_ones((1, *input.shape[-rank:])), sides), kernel_size, stride)
    return y / inside.clamp(min=torch.finfo(y.dtype).tiny)


def _sequence_pool(
    input: Tensor,
    mode: str = "mean",
    mask: Tensor | None = None,
    offsets: Tensor | None = None,
    dimensions: int | None = None,
    normalize: bool = False,
    eps: float = 1e-12,
    prompt_length: int | None = None,
) -> Tensor:
    x = input[..., :dimensions]
    if offsets is not None and (prompt_length or mode in ("mean_sqrt_len", "weighted_mean")):
        token = offsets[:-1, None] + torch.arange(int(offsets.diff().max()), device=x.device)
        x, mask, offsets = x[token.clamp(max=len(x) - 1)], token < offsets[1:, None], None
    y = _pool_padded(x, mode, mask, prompt_length) if offsets is None else _pool_packed(x, mode, offsets.long())
    return F.normalize(y, eps=eps) if normalize else y


def _pool_padded(x: Tensor, mode: str, mask: Tensor | None, prompt_length: int | None) -> Tensor:
    if mask is None and not prompt_length and mode in ("mean", "max", "first", "last"):
        return x.mean(1) if mode == "mean" else x.amax(1) if mode == "max" else x[:, 0 if mode == "first" else -1]
    counts = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask != 0
    position = torch.arange(1, x.shape[1] + 1, device=x.device)
    if prompt_length is not None:
        position = position - counts.byte().argmax(1, keepdim=True)
        counts = counts & (position > prompt_length)
    skipped, count = ~counts[..., None], counts.sum(1, keepdim=True)
    if mode in ("mean", "mean_sqrt_len"):
        y = x.masked_fill(skipped, 0).sum(1) / (count if mode == "mean" else count.to(x.dtype).sqrt())
    elif mode == "weighted_mean":
        y = (x.masked_fill(skipped, 0) * position[..., None]).sum(1) / (position * counts).sum(1, keepdim=True)
    elif mode == "max":
        y = x.masked_fill(skipped, -math.inf).amax(1)
    else:
        token = skipped.byte().argmin(1) if mode == "first" else x.shape[1] - 1 - skipped.flip(1).byte().argmin(1)
        y = x.gather(1, token[..., None].expand(-1, 1, x.shape[2])).squeeze(1)
    return y.masked_fill(count == 0, 0)


def _pool_packed(x: Tensor, mode: str, offsets: Tensor) -> Tensor:
    if mode in ("mean", "max"):
        y = torch.segment_reduce(x, mode, offsets=offsets, unsafe=True)
    else:
        y = x[(offsets[:-1] if mode == "first" else offsets[1:] - 1).clamp(0, len(x) - 1)]
    return y.masked_fill(offsets.diff()[:, None] <= 0, 0)


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if not _is_torchs_own(padding):
        sides = _sides(input, 2, padding, tuple(weight.shape[2:]), stride, dilation)
        left, right, top, bottom = sides
        input, padding = (input, (top, left)) if (top, left) == (bottom, right) else (F.pad(input, sides), 0)
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)


# The ops that torch lacks, or that take more arguments here than there.
_WRITTEN_OUT: dict[str, Formula] = {
    "rms_norm": _rms_norm,
    "gated_rms_norm": _gated_rms_norm,
    "rotary_rms_norm": _rotary_rms_norm,
    "channel_layer_norm": _channel_layer_norm,
    "mean_variance_norm": _mean_variance_norm,
    "moments": _moments,
    "standardize": _standardize,
    "global_response_norm": _global_response_norm,
    "local_response_norm": _local_response_norm,
    "fold_batch_norm": _fold_batch_norm,
    "activate": _activate,
    "sequence_pool": _sequence_pool,
    "conv2d": _conv2d,
}
