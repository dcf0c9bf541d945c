"""Quantization as PyTorch users write it, for the eager rival of the quantized norms."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_FLOAT4 = torch.float4_e2m1fn_x2


def by_block(
    y: Tensor, dtype: torch.dtype, block_size: int | None, power_of_two: bool, floor: float = 1e-10
) -> tuple[Tensor, Tensor]:
    """The codes, and their scales in float32."""
    width = y.shape[-1]
    size = block_size or width
    blocks = (F.pad(y, (0, -width % size)) if width % size else y).float().unflatten(-1, (-1, size))
    scales = blocks.abs().amax(-1).clamp(min=floor) / _top(dtype)
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    return encoded((blocks / scales.unsqueeze(-1)).flatten(-2)[..., :width], dtype), scales


def nvfp4(y: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    blocks = (y.float() if scale is None else y.float() / scale.reshape(())).unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) / 6).clamp(2**-6, 448).to(torch.float8_e4m3fn)
    return encoded((blocks / scales.float().unsqueeze(-1)).flatten(-2), _FLOAT4), scales


def encoded(q: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != _FLOAT4:
        q = q.clamp(-_top(dtype), _top(dtype))
        return (q.round() if dtype == torch.int8 else q).to(dtype)
    # A code counts the midpoints below its magnitude. At a midpoint, the even code wins.
    magnitude, codes = q.abs(), q.signbit().byte() * 8
    for down, up in ((0.25, 0.75), (1.25, 1.75), (2.5, 3.5), (5.0, torch.nan)):
        codes = codes + (magnitude > down) + (magnitude >= up)
    return (codes[..., ::2] | codes[..., 1::2] << 4).view(_FLOAT4)


def swizzle(scales: Tensor) -> Tensor:
    matrix = scales.view(torch.uint8).reshape(-1, scales.shape[-1])
    padded = F.pad(matrix, (0, -matrix.shape[1] % 4, 0, -matrix.shape[0] % 128))
    tiles = padded.unflatten(1, (-1, 4)).unflatten(0, (-1, 128)).transpose(1, 2)
    return tiles.reshape(-1, 4, 32, 4).transpose(1, 2).flatten().view(scales.dtype)


def _top(dtype: torch.dtype) -> float:
    return 127 if dtype == torch.int8 else 6 if dtype == _FLOAT4 else torch.finfo(dtype).max
