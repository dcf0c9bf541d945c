"""Quantization to eight bits."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.quantized import LEAST_PEAK


def scales_of(y: Tensor, top: float, block_size: int | None, power_of_two: bool) -> Tensor:
    """In float32, with one for each block along the last dim. A `block_size` of None stands for the whole row."""
    width = y.shape[-1]
    size, count = (width or 1, 1) if block_size is None else (block_size, (width + block_size - 1) // block_size)
    blocks = F.pad(y.abs(), (0, size * count - width)).unflatten(-1, (count, size))
    scales = (blocks.amax(-1).clamp(min=LEAST_PEAK) / top).float()
    if not power_of_two:
        return scales
    nearest = torch.pow(2.0, scales.log2().round())  # a logarithm is too coarse to show that a scale is just above one
    return torch.where(nearest < scales, 2 * nearest, nearest)


def by_element(scales: Tensor, width: int, block_size: int | None) -> Tensor:
    """So that they broadcast against rows of this width."""
    return scales if block_size is None else scales.repeat_interleave(block_size, -1)[..., :width]


def quantize(y: Tensor, scales: Tensor, top: float, block_size: int | None) -> Tensor:
    """Not yet rounded."""
    return (y / by_element(scales, y.shape[-1], block_size)).clamp(-top, top)


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Ready to be converted to `dtype`. A conversion to an integer would truncate, and has no rule for NaN."""
    return value.nan_to_num(0).round() if value.is_floating_point() and not dtype.is_floating_point else value
