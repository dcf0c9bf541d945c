"""The eight-bit formats that a norm can write, and the keywords that choose their scales."""

from __future__ import annotations

import torch
from torch import Tensor

from .fused import Fused

TOPS = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}  # the largest magnitude of each
BLOCK_SIZES = (32, 64, 128, 256)
LEAST_PEAK = 1e-10  # so that a block of zeros has a scale that can be divided by


class Quantized(Fused, total=False):
    scale: Tensor | None
    block_size: int | None
    power_of_two: bool
    scales_out: Tensor | None
