"""The norms. Each works in the dtype of `x`, and converts its parameters to that."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fused import Activation
from .fused import activate, affine


def _by_channel(x: Tensor, parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.reshape(-1, *[1] * (x.dim() - 2))


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """With the reduced dims kept."""
    if not dims:
        return x.clone(), (x - x).square()
    dims = tuple(dims)
    pivot = x.mean(dims, keepdim=True).nan_to_num(0, 0, 0)
    mean = pivot + (x - pivot).mean(dims, keepdim=True)
    return mean, (x - mean).square().mean(dims, keepdim=True)


def standardize(
    x: Tensor, mean: Tensor | None, var: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    x = x if mean is None else x - mean.to(x.dtype)
    return affine(x if var is None else x * (var.to(x.dtype) + eps).rsqrt(), weight, bias)


def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return affine(F.layer_norm(x, shape, eps=eps), weight, bias)


def rms_norm(x: Tensor, dims: int, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    """Over so many of the last dims."""
    y = F.rms_norm(x, list(x.shape[-dims:]), eps=eps)
    return y if weight is None else y * (weight.to(x.dtype) + weight_offset)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, activation: Activation, gate_first: bool, groups: int
) -> Tensor:
    gate = activate(gate.to(x.dtype), activation)
    grouped = (x * gate if gate_first else x).unflatten(-1, (groups, x.shape[-1] // groups))
    y = affine(F.rms_norm(grouped, grouped.shape[-1:], eps=eps).flatten(-2), weight, None)
    return y if gate_first else y * gate


def rotate(x: Tensor, cos: Tensor, sin: Tensor, size: int, interleaved: bool) -> Tensor:
    """The first `size` elements of each row. `cos` and `sin` have that many, or half as many."""
    pairs, within = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    cos, sin = (t.unflatten(-1, pairs) if t.shape[-1] == size else t.unsqueeze(within) for t in (cos, sin))
    head = x[..., :size].unflatten(-1, pairs)
    a, b = head.unbind(within)
    head = head * cos.to(x.dtype) + torch.stack([-b, a], within) * sin.to(x.dtype)
    return torch.cat([head.flatten(-2), x[..., size:]], -1)


def channel_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, uncentred: bool = False
) -> Tensor:
    rows = (F.rms_norm if uncentred else F.layer_norm)(x.movedim(1, -1), x.shape[1:2], eps=eps)
    return affine(rows, weight, bias).movedim(-1, 1)


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    # Contiguous, because torch's channels-last CPU kernel takes the variance as E[x²] - E[x]².
    y = F.group_norm(x.contiguous(), groups, eps=eps)
    return affine(y, _by_channel(x, weight), _by_channel(x, bias))


def channel_norm(
    x: Tensor, dims: Sequence[int] | None, running_mean: Tensor | None, running_var: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, momentum: float, eps: float,
) -> Tensor:  # fmt: skip
    """Batch and instance norm: by statistics over `dims`, or by the running ones where that is None."""
    if dims is None:
        mean, var = _by_channel(x, running_mean), _by_channel(x, running_var)
    else:
        mean, var = moments(x, dims)
        if running_mean is not None and running_var is not None and x.numel():
            update_running(running_mean, running_var, mean, var, math.prod(x.shape[d] for d in dims), momentum)
    return standardize(x, mean, var, _by_channel(x, weight), _by_channel(x, bias), eps)


def update_running(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, var: Tensor, elements: int, momentum: float
) -> None:
    """`mean` and the biased `var` are [samples or 1, channels, 1, ...]."""
    for running, measured in ((running_mean, mean), (running_var, var * elements / (elements - 1))):
        running.copy_(running.to(mean.dtype) * (1 - momentum) + measured.mean(0).flatten() * momentum)


def mean_variance_norm(x: Tensor, dims: Sequence[int], eps: float, divide: bool, eps_inside_sqrt: bool) -> Tensor:
    mean, var = moments(x, dims)
    if not divide:
        return x - mean
    return (x - mean) / ((var + eps).sqrt() if eps_inside_sqrt else var.sqrt() + eps)


def global_response_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=tuple(range(2, x.dim())), keepdim=True)
    response = x * (norms / (norms.mean(1, keepdim=True) + eps))
    return x + affine(response, _by_channel(x, weight), _by_channel(x, bias))


def local_response_norm(
    x: Tensor, dims: Sequence[int], size: int, before: int, coefficient: float, beta: float, k: float
) -> Tensor:
    if not x.numel():
        return x
    energy = x.square()
    for dim in dims:
        sides = [min(taps, x.shape[dim] - 1) for taps in (before, size - 1 - before)]  # no tap further out counts
        energy = F.pad(energy.transpose(dim, -1), sides).unfold(-1, sum(sides) + 1, 1).sum(-1).transpose(dim, -1)
    return x / (k + coefficient * energy).pow(beta)
