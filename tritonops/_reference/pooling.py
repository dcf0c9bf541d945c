"""Pooling in plain torch, one dimension at a time. Windows are boxes, so that gives what the whole box would."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.windows import Windows


def _taps(w: Windows, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """`[count, kernel]` tables: each tap's cell, whether it is in the input, and whether in that or the padding."""
    output, tap = torch.arange(w.count, device=device)[:, None], torch.arange(w.kernel, device=device)
    if w.adaptive:
        cells = output * w.size // w.count + tap
        inside = padded = cells * w.count < (output + 1) * w.size
    else:
        cells = output * w.stride - w.before + tap * w.dilation
        inside, padded = (cells >= 0) & (cells < w.size), cells < w.size + w.after
    return cells.clamp(0, w.size - 1), inside, padded


def max_pool(x: Tensor, windows: Sequence[Windows], indexed: bool, lowest: float = -math.inf) -> list[Tensor]:
    """The values, and the indices if `indexed`: of the last NaN, or else of the first maximum."""
    plane = x.shape[-len(windows) :]
    index = torch.arange(math.prod(plane), device=x.device).reshape(plane).expand(x.shape) if indexed else None
    for dim, w in enumerate(reversed(windows), 1):
        cells, inside, _ = _taps(w, x.device)
        taps = x.movedim(-dim, -1)[..., cells].masked_fill_(~inside, lowest)
        best = taps.amax(-1, keepdim=True)
        if index is not None:
            index = index.movedim(-dim, -1)[..., cells].masked_fill_(~inside, -1)
            last_nan = index.where(taps != taps, -1).amax(-1)
            first = index.where((taps == best) & (index >= 0), math.prod(plane)).amin(-1)
            index = first.where(first < math.prod(plane), last_nan).movedim(-1, -dim)
        x = best.squeeze(-1).movedim(-1, -dim)
    return [x] if index is None else [x, index]


def sum_pool(x: Tensor, windows: Sequence[Windows], counted: str) -> Tensor:
    """Divided by the number of taps in the "input", in the "padded" input, or by "none"."""
    for dim, w in enumerate(reversed(windows), 1):
        cells, inside, padded = _taps(w, x.device)
        x = x.movedim(-dim, -1)[..., cells].masked_fill_(~inside, 0).sum(-1)
        if counted != "none":
            x = x / (padded if counted == "padded" else inside).sum(-1).clamp(min=1)
        x = x.movedim(-1, -dim)
    return x


def lp_pool(x: Tensor, windows: Sequence[Windows], norm: float) -> Tensor:
    if math.isinf(norm):
        return max_pool(x.abs() if norm > 0 else -x.abs(), windows, False)[0].abs()
    return (sum_pool(x.pow(norm), windows, "input") * math.prod(w.kernel for w in windows)).pow(1 / norm)


def max_unpool(x: Tensor, indices: Tensor, plane: Sequence[int]) -> Tensor:
    size, indices = math.prod(plane), indices.flatten(-len(plane))
    y = x.new_zeros((*indices.shape[:-1], size + 1))  # the last cell takes whatever is out of range
    y.scatter_(-1, indices.where((indices >= 0) & (indices < size), size), x.flatten(-len(plane)))
    return y[..., :size].unflatten(-1, tuple(plane))
