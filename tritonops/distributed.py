"""Norms whose statistics span several ranks."""

from __future__ import annotations

import math
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from ._core.fused import PROLOGUE, Fused
from ._core.geometry import accumulator
from ._integration.definition import autocast_to_float32
from ._integration.operator import OPERATORS
from ._ops.checks import require_rank, require_shape
from ._ops.norm.norms import moments, standardize, summed

__all__ = ["group_norm"]

_OF_SUM = ("return_sum", "sum_out")


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    group: dist.ProcessGroup | None = None,
    **keywords: Unpack[Fused],
) -> Any:
    """This rank's part of `tritonops.group_norm` over an image or video whose positions are split across `group`.

    `input` is the local shard. Every rank has the same samples and channels, and any number of positions, even none.
    The ranks exchange three numbers for each sample and group, in one collective.
    """
    last_step = OPERATORS["standardize"].definition
    last_step.validate(last_step.bind((input,), dict(keywords)))  # now, and not once the other ranks are waiting
    require_rank(input, 3)
    samples, channels, *positions = input.shape
    if not isinstance(num_groups, int) or num_groups <= 0 or channels % num_groups != 0:
        raise RuntimeError(f"num_groups must divide input's {channels} channels, got {num_groups!r}")
    require_shape((channels,), weight=weight, bias=bias)
    if dist.get_rank(group) < 0:
        raise ValueError(f"group must include the calling rank, {dist.get_rank()}")
    after: dict[str, Any] = {name: value for name, value in keywords.items() if name not in (*PROLOGUE, *_OF_SUM)}
    if input.is_cuda and torch.is_autocast_enabled("cuda"):
        arguments = {"input": input, **keywords}
        autocast_to_float32(arguments)
        after["out_dtype"] = arguments.get("out_dtype")

    s = summed(input, keywords)
    mean, var = _moments_over_ranks(s.detach().unflatten(1, (num_groups, channels // num_groups)), group)
    ones = [1] * len(positions)
    mean, var = (m.repeat_interleave(channels // num_groups, 1).view(samples, channels, *ones) for m in (mean, var))
    weight, bias = (None if p is None else p.view(channels, *ones) for p in (weight, bias))
    y = standardize(s, mean, var, weight, bias, eps, **after)
    if (sum_out := keywords.get("sum_out")) is not None:
        s = sum_out.copy_(s)
    return (y, s) if keywords.get("return_sum") else y


def _moments_over_ranks(grouped: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """Of `[samples, groups, ...]`. Every rank merges the same numbers in the same order, so all get the same bits."""
    local = grouped.new_zeros((3, *grouped.shape[:2]), dtype=torch.float64)
    if elements := math.prod(grouped.shape[2:]):
        local[0].fill_(elements)
        local[1], local[2] = moments(grouped, tuple(range(2, grouped.dim())))
    gathered = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, local, group=group)
    counts, means, variances = torch.stack(gathered, 1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    var = (shares * (variances + (means - mean).square())).sum(0)
    return mean.to(accumulator(grouped.dtype)), var.to(accumulator(grouped.dtype))
