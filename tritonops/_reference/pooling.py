"""Pooling in plain torch, one dimension at a time. Windows are boxes, so that gives what the whole box would."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.graphs import is_fake
from .._core.symbolic import is_symbolic, known
from .._core.windows import Counted, Windows

_MOST_TAPS = 1 << 20  # held at once, unless one window over all planes has more


class _Group(NamedTuple):
    """Neighbouring windows along the last dim."""

    cells: Tensor | slice  # a `[windows, taps]` table, or the range of windows that lie wholly in the input
    inside: Tensor | None  # of the table's entries
    windows: Windows

    def taps(self, x: Tensor, fill: float) -> Tensor:
        if self.inside is None:
            return x[..., self.cells].unfold(-1, self.windows.span, self.windows.stride)[..., :: self.windows.dilation]
        return x[..., self.cells].masked_fill_(~self.inside, fill)


def _tabled(windows: Windows, output: Tensor, taps: int) -> _Group:
    """For the windows whose numbers are in `output`."""
    size, count, dilation, output = windows.size, windows.count, windows.dilation, output[:, None]
    if windows.adaptive:
        start, stop = output * size // count, ((output + 1) * size + count - 1) // count
    else:
        start = output * windows.stride - windows.before
        start, stop = start.where(start >= 0, start % dilation), (start + windows.span).clamp(max=size)
    cells = start + torch.arange(taps, device=output.device) * dilation
    return _Group(cells.clamp(max=size - 1), cells < stop, windows)


def _groups(windows: Windows, x: Tensor) -> Iterator[_Group]:
    if is_symbolic(*x.shape):  # a branch or a loop on a size would fix it in the exported model
        yield _tabled(windows, torch.arange(windows.count, device=x.device), windows.kernel)
        return
    windows = windows.clipped()
    size, count, stride = windows.size, windows.count, windows.stride
    step = max(1, _MOST_TAPS // (x.numel() // size * windows.most_taps))
    for first in range(0, count, step):
        last = min(first + step, count) - 1
        low, high = first * stride - windows.before, last * stride - windows.before + windows.span
        if not windows.adaptive and low >= 0 and high <= size:
            yield _Group(slice(low, high), None, windows)
        else:
            yield _tabled(windows, torch.arange(first, last + 1, device=x.device), windows.most_taps)


def _as_one_op(x: Tensor, windows: Sequence[Windows], counted: Counted | None) -> Tensor | None:
    """For a compiler, which has better code for torch's own pools than for their taps. None counts for a maximum."""
    if not is_fake(x) or torch.onnx.is_in_onnx_export():
        return None
    name = f"{'avg' if counted else 'max'}_pool{len(windows)}d"
    if any(each.adaptive for each in windows) or (counted != "none" and all(each.is_global for each in windows)):
        return getattr(F, f"adaptive_{name}")(x, [each.count for each in windows])
    if not all(known(each.before == each.after) and known(2 * each.before <= each.kernel) for each in windows):
        return None
    sizes = ((each.kernel, each.stride, each.before, each.dilation) for each in windows)
    (kernel, stride, padding, dilation), ceil_mode = zip(*sizes, strict=True), windows[0].ceil_mode
    if counted is None:
        return getattr(F, name)(x, kernel, stride, padding, dilation, ceil_mode)
    if any(n != 1 for n in dilation) or (len(windows) == 3 and any(each.size < each.kernel for each in windows)):
        return None
    divisor = {"divisor_override": 1} if counted == "none" else {}
    return getattr(F, name)(x, kernel, stride, padding, ceil_mode, counted == "padded", **divisor)


def max_pool(x: Tensor, windows: Sequence[Windows], indexed: bool, lowest: float = -math.inf) -> list[Tensor]:
    """The values, and the indices if `indexed`: of the last NaN, or else of the first maximum."""
    if not indexed and x.is_floating_point() and (whole := _as_one_op(x, windows, None)) is not None:
        return [whole]
    plane = x.shape[-len(windows) :]
    nowhere = math.prod(plane)
    results = [x, torch.arange(nowhere, device=x.device).reshape(plane).expand(x.shape)] if indexed else [x]

    def pool(group: _Group, x: Tensor, *flat: Tensor) -> list[Tensor]:
        taps = group.taps(x, lowest)
        best = taps.amax(-1)
        if not indexed:
            return [best]
        index = group.taps(flat[0], -1)
        first = index.where((taps == best[..., None]) & (index >= 0), nowhere).amin(-1)
        return [best, first.where(first < nowhere, index.where(taps != taps, -1).amax(-1))]

    for dim, each in enumerate(reversed(windows), 1):
        rows = [result.movedim(-dim, -1) for result in results]
        parts = [pool(group, *rows) for group in _groups(each, x=rows[0])]
        results = [torch.cat(part, -1).movedim(-1, -dim) for part in zip(*parts, strict=True)]
    return results


def sum_pool(x: Tensor, windows: Sequence[Windows], counted: Counted) -> Tensor:
    if (whole := _as_one_op(x, windows, counted)) is not None:
        return whole
    for dim, each in enumerate(reversed(windows), 1):
        rows, parts = x.movedim(-dim, -1), []
        for group in _groups(each, rows):
            taps = group.taps(rows, 0)
            number = taps.shape[-1] if group.inside is None else group.inside.sum(-1).clamp(min=1)
            parts.append(taps.sum(-1) / number if counted == "input" else taps.sum(-1))
        x = torch.cat(parts, -1)
        if counted == "padded":
            room = each.before + each.size + each.after - torch.arange(each.count, device=x.device) * each.stride
            x = x / ((room + each.dilation - 1) // each.dilation).clamp(max=each.kernel)
        x = x.movedim(-1, -dim)
    return x


def lp_pool(x: Tensor, windows: Sequence[Windows], norm: float) -> Tensor:
    if math.isinf(norm):
        return max_pool(x.abs() if norm > 0 else -x.abs(), windows, False)[0].abs()
    return (sum_pool(x.pow(norm), windows, "input") * math.prod(float(each.kernel) for each in windows)).pow(1 / norm)


def max_unpool(x: Tensor, indices: Tensor, plane: Sequence[int]) -> Tensor:
    size, indices = math.prod(plane), indices.flatten(-len(plane))
    if not is_fake(indices) and (outside := indices[(indices < -1) | (indices >= size)]).numel():
        raise RuntimeError(f"max_unpool: indices holds {int(outside[0])}, outside the result's plane of {tuple(plane)}")
    y = x.new_zeros((*indices.shape[:-1], size + 1))  # the last cell takes the values whose index is -1
    y.scatter_(-1, indices.where(indices >= 0, size), x.flatten(-len(plane)))
    return y[..., :size].unflatten(-1, tuple(plane))
