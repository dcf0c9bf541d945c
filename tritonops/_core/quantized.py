"""The four- and eight-bit formats that a norm can write, and the keywords that choose their scales."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from .fused import Fused, Gated, Keyword
from .geometry import cdiv

FLOAT4, E4M3, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu
TOPS = {E4M3: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0, FLOAT4: 6.0}  # the largest magnitude of each
NVFP4_BLOCK, MX_BLOCK = 16, 32
BLOCK_SIZES = (NVFP4_BLOCK, MX_BLOCK, 64, 128, 256)
AMAX_FLOOR = 1e-10  # by default, so that a block of zeros has a scale that can be divided by
LEAST_E8M0_SCALE = 2.0**-127  # and its largest is the inverse
LEAST_NVFP4_SCALE = 2.0**-6  # float8_e4m3fn's least normal number
SWIZZLE_ROWS, SWIZZLE_BLOCKS = 128, 4  # of the scales that a block-scaled product reads as one run of 512 bytes


class Quantized(Fused, total=False):
    scale: Tensor | None
    block_size: int | None
    power_of_two: bool
    scales_out: Tensor | None
    swizzled: bool
    global_scale: Tensor | None  # NVFP4's `scale` in a schema, where `scale` itself means that no scales are computed
    amax_floor: Annotated[float | None, Keyword(batch=2)]


class GatedQuantized(Quantized, Gated):
    pass


@dataclass(frozen=True)
class Format:
    """What a call's `Quantized` keywords mean."""

    dtype: torch.dtype
    block: int | None  # elements that share a scale; None for the whole row
    scales_dtype: torch.dtype | None  # None where the call gives the one scale
    power_of_two: bool
    swizzled: bool
    least_scale: float  # before any rounding

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Format:
        out, scales_out, block = keywords.get("out"), keywords.get("scales_out"), keywords.get("block_size")
        dtype = out.dtype if out is not None else keywords.get("out_dtype") or E4M3
        block, swizzled = None if block is None else int(block), bool(keywords.get("swizzled"))
        scales_dtype: torch.dtype | None = torch.float32
        if block == NVFP4_BLOCK:
            scales_dtype = E4M3
        elif keywords.get("scale") is not None:
            scales_dtype = None
        elif swizzled or (scales_out is not None and scales_out.dtype == E8M0):
            scales_dtype = E8M0
        floor = keywords.get("amax_floor")
        least = (AMAX_FLOOR if floor is None else float(floor)) / TOPS.get(dtype, 1.0)
        if scales_dtype in (E4M3, E8M0):
            least = LEAST_NVFP4_SCALE if scales_dtype == E4M3 else max(least, LEAST_E8M0_SCALE)
        power_of_two = bool(keywords.get("power_of_two")) or scales_dtype == E8M0
        return cls(dtype, block, scales_dtype, power_of_two, swizzled, least)

    @property
    def top(self) -> float:
        return TOPS[self.dtype]

    @property
    def is_nvfp4(self) -> bool:
        return self.block == NVFP4_BLOCK

    @property
    def saturates(self) -> bool:
        """Whether its scales keep to both ends of float8_e8m0fnu's range. A block at the lower end has zeros."""
        return self.power_of_two and self.least_scale == LEAST_E8M0_SCALE

    def blocks(self, width: int) -> int:
        return 1 if self.block is None else cdiv(width, self.block)


def given_scale(keywords: Mapping[str, Any]) -> Tensor | None:
    """The one scale of the whole tensor, by either of its names."""
    scale = keywords.get("scale")
    return keywords.get("global_scale") if scale is None else scale


def swizzled_sizes(rows: int, blocks: int) -> tuple[int, int]:
    """With their padding."""
    return cdiv(rows, SWIZZLE_ROWS) * SWIZZLE_ROWS, cdiv(blocks, SWIZZLE_BLOCKS) * SWIZZLE_BLOCKS
