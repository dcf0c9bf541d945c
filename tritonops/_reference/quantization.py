"""Quantization to four and eight bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.quantized import E4M3, FLOAT4, SWIZZLE_BLOCKS, SWIZZLE_ROWS, TOPS, Format, swizzled_sizes

_FLOAT4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code; the fourth bit is the sign


def exact_scales(y: Tensor, format: Format, scale: Tensor | None) -> Tensor:
    """In float32, with one for each block along the last dim, before they are rounded to the format's own."""
    width = y.shape[-1]
    size, count = format.block or width or 1, format.blocks(width)
    peaks = F.pad(y.abs(), (0, size * count - width)).unflatten(-1, (count, size)).amax(-1)
    scales = peaks / format.top if scale is None else peaks / format.top / scale.reshape(())
    most = TOPS[E4M3] if format.is_nvfp4 else 1 / format.least_scale if format.saturates else None
    return scales.clamp(format.least_scale, most).float()


def scales_of(y: Tensor, format: Format, scale: Tensor | None) -> Tensor:
    """Rounded, but still in float32."""
    scales = exact_scales(y, format, scale)
    if format.is_nvfp4:
        return scales.to(E4M3).float()
    if not format.power_of_two:
        return scales
    nearest = torch.pow(2.0, scales.log2().round())  # a logarithm is too coarse to show that a scale is just above one
    return torch.where(nearest < scales, 2 * nearest, nearest)


def divisors(y: Tensor, format: Format, scales: Tensor | None, scale: Tensor | None) -> Tensor:
    """What each element of `y` is divided by, from its block's scale and the tensor's."""
    each = y.new_ones(()) if scale is None else scale.reshape(()).to(y.dtype)
    if scales is None:
        return each
    if format.saturates:
        scales = scales.masked_fill(scales == format.least_scale, 1)
    return each * (scales if format.block is None else scales.repeat_interleave(format.block, -1)[..., : y.shape[-1]])


def swizzled(scales: Tensor) -> Tensor:
    """Flat and padded with zeros. Within each run of 128 rows by 4 blocks, rows that are 32 apart lie side by side."""
    rows, blocks = math.prod(scales.shape[:-1]), scales.shape[-1]
    height, width = swizzled_sizes(rows, blocks)
    padded = F.pad(scales.reshape(rows, blocks), (0, width - blocks, 0, height - rows))
    return padded.view(height // SWIZZLE_ROWS, 4, 32, width // SWIZZLE_BLOCKS, SWIZZLE_BLOCKS).transpose(1, 3).flatten()


def unswizzled(flat: Tensor, shape: Sequence[int]) -> Tensor:
    rows, blocks = math.prod(shape[:-1]), shape[-1]
    height, width = swizzled_sizes(rows, blocks)
    padded = flat.reshape(height // SWIZZLE_ROWS, width // SWIZZLE_BLOCKS, 32, 4, SWIZZLE_BLOCKS).transpose(1, 3)
    return padded.reshape(height, width)[:rows, :blocks].reshape(shape)


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Ready to be copied into a tensor of `dtype`.

    torch's own conversions do not saturate to float8, truncate to an integer, and have no float4.
    """
    if dtype not in TOPS or not value.is_floating_point():
        return value
    value = value.clamp(-TOPS[dtype], TOPS[dtype])
    return _packed(value) if dtype == FLOAT4 else value.nan_to_num(0).round() if dtype == torch.int8 else value


def _packed(value: Tensor) -> Tensor:
    """The magnitudes are evenly spaced up to 2, from 2 to 4, and from 4 to 6, so each stretch has a linear code."""
    magnitude = value.abs().double()
    code = torch.minimum(2 * magnitude, torch.minimum(magnitude + 2, magnitude / 2 + 4)).round().nan_to_num(7)
    code = code.to(torch.uint8) + 8 * value.signbit().to(torch.uint8)
    return (code[..., ::2] + 16 * code[..., 1::2]).view(FLOAT4)


def widened(q: Tensor) -> Tensor:
    """The values of a result in float64, with float4's pairs unpacked."""
    if q.dtype != FLOAT4:
        return q.double()
    pairs = q.view(torch.uint8).long()
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    return torch.tensor(_FLOAT4_MAGNITUDES, dtype=torch.float64, device=q.device)[codes % 8] * (1 - 2 * (codes // 8))
