"""Pooling over the tokens of sequences."""

from __future__ import annotations

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.graphs import assert_in_graph, is_fake

_BAD_OFFSETS = "sequence_pool: offsets must not fall, nor lie outside the input"


def sequence_pool(
    x: Tensor, mode: str, mask: Tensor | None, offsets: Tensor | None, normalize: bool, eps: float,
    prompt_length: int | None = None,
) -> Tensor:  # fmt: skip
    def pool(x: Tensor, counts: Tensor | None, from_first: bool) -> Tensor:
        counts = x.new_ones(x.shape[:2], dtype=torch.bool) if counts is None else counts
        positions = ((counts.cumsum(1) > 0) if from_first else torch.ones_like(counts)).cumsum(1)
        return _padded(x, counts & (positions > (prompt_length or 0)), positions, mode, normalize, eps)

    if offsets is None:
        return pool(x, None if mask is None else mask != 0, prompt_length is not None)
    # A trace cannot read the offsets, so there each sequence sees all tokens.
    if torch.compiler.is_compiling() or is_fake(offsets) or len(offsets) == 1:
        starts, ends = offsets[:-1], offsets[1:]
        assert_in_graph(((starts >= 0) & (starts <= ends) & (ends <= x.shape[0])).all(), _BAD_OFFSETS)
        token = torch.arange(x.shape[0], device=x.device)
        return pool(x[None], (starts[:, None] <= token) & (token < ends[:, None]), True)
    bounds = list(itertools.pairwise(offsets.tolist()))
    if wrong := [(start, end) for start, end in bounds if not 0 <= start <= end <= len(x)]:
        raise RuntimeError(f"{_BAD_OFFSETS} of {len(x)} tokens, got {wrong[0]}")
    return torch.cat([pool(x[None, start:end], None, False) for start, end in bounds])


def _padded(x: Tensor, counts: Tensor, positions: Tensor, mode: str, normalize: bool, eps: float) -> Tensor:
    """Tokens that do not count are replaced and not multiplied by 0, since they may be NaN."""
    count = counts.sum(1, keepdim=True)
    if mode in ("first", "last"):
        counts = counts & (counts.cumsum(1) == (1 if mode == "first" else count))
    if mode == "max":
        y = F.pad(torch.where(counts[..., None], x, -math.inf), (0, 0, 0, 1), value=-math.inf).amax(1)
    else:
        weights = counts * positions if mode == "weighted_mean" else counts.long()
        total = weights.sum(1, keepdim=True).clamp(min=1).to(x.dtype)
        y = (torch.where(counts[..., None], x, 0) * weights[..., None]).sum(1)
        y = y / (total.sqrt() if mode == "mean_sqrt_len" else total)
    return torch.where(count > 0, F.normalize(y, eps=eps) if normalize else y, 0)
