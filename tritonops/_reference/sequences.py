"""Pooling over the tokens of sequences."""

from __future__ import annotations

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.fakes import is_fake


def sequence_pool(
    x: Tensor, mode: str, mask: Tensor | None, offsets: Tensor | None, normalize: bool, eps: float
) -> Tensor:
    if offsets is None:
        counts = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask != 0
        return _padded(x, counts, mode, normalize, eps)
    # A trace cannot read the offsets, so there each sequence sees all tokens.
    if torch.compiler.is_compiling() or is_fake(offsets) or len(offsets) == 1:
        token = torch.arange(x.shape[0], device=x.device)
        return _padded(x[None], (offsets[:-1, None] <= token) & (token < offsets[1:, None]), mode, normalize, eps)
    sequences = (x[None, start:end] for start, end in itertools.pairwise(offsets.clamp(min=0).tolist()))
    return torch.cat([sequence_pool(sequence, mode, None, None, normalize, eps) for sequence in sequences])


def _padded(x: Tensor, counts: Tensor, mode: str, normalize: bool, eps: float) -> Tensor:
    """Tokens that do not count are replaced and not multiplied by 0, since they may be NaN."""
    count = counts.sum(1, keepdim=True)
    if mode in ("first", "last"):
        counts = counts & (counts.cumsum(1) == (1 if mode == "first" else count))
    if mode == "max":
        y = F.pad(torch.where(counts[..., None], x, -math.inf), (0, 0, 0, 1), value=-math.inf).amax(1)
    else:
        y = torch.where(counts[..., None], x, 0).sum(1) / (count.clamp(min=1) if mode == "mean" else 1)
    return torch.where(count > 0, F.normalize(y, eps=eps) if normalize else y, 0)
