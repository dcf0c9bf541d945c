"""A pooling call as a list of axes, from the innermost outwards, and the numbers that kernels are told of each.

Batch and channels are axes too, with windows of one tap. That is why one body serves every rank and both layouts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._core.geometry import View
from ..._core.windows import Windows

_INT32_REACH = 2**31 - 2**22  # leaves room for the lanes past the end of the last tile


@dataclass(frozen=True)
class Axis:
    windows: Windows
    x: int  # strides
    y: int
    indices: int
    weight: int  # what one step adds to a flat index
    fixed: bool = False  # the channels, which belong to the model

    @property
    def pooled(self) -> bool:
        return not self.windows.is_identity


class Tensors(NamedTuple):
    x: Any
    y: Any
    indices: Any = None
    partial_values: Any = None
    partial_indices: Any = None


def axes_of(t: Tensors, windows: Sequence[Windows]) -> list[Axis]:
    """`windows` are for the last dims. These keep their order, in which ties are broken."""
    x, channel = t.x, len(t.x.shape) - len(windows) - 1
    axes: list[Axis] = []
    for dim, each in enumerate([*(Windows(n, n) for n in x.shape[: channel + 1]), *windows]):
        indices = t.indices.strides[dim] if t.indices else 0
        weight = math.prod(x.shape[dim + 1 :]) if t.indices and dim > channel else 0
        axes.insert(0, Axis(each, x.strides[dim], t.y.strides[dim], indices, weight, dim == channel))
    if all(0 < x.strides[channel] < axis.x for axis in axes[: len(windows)] if axis.windows.size > 1):
        axes.insert(0, axes.pop(len(windows)))
    return _joined([axis for axis in axes if axis.pooled or axis.windows.size > 1] or axes[:1], _join_unpooled)


def flattened(axes: Sequence[Axis]) -> list[Axis]:
    """With each axis that is pooled whole made part of the next: a 2 x 7 x 7 window of 7 x 7 planes is a run of 98."""
    return _joined(axes, _join_whole)


def _joined(axes: Sequence[Axis], join: Callable[[Axis, Axis], Axis | None]) -> list[Axis]:
    joined = [axes[0]]
    for axis in axes[1:]:
        both = join(joined[-1], axis)
        joined[-1:] = [both] if both else [joined[-1], axis]
    return joined


def _continues(inner: Axis, outer: Axis, *strides: str) -> bool:
    return all(getattr(outer, name) == getattr(inner, name) * inner.windows.size for name in strides)


def _join_unpooled(inner: Axis, outer: Axis) -> Axis | None:
    if inner.pooled or outer.pooled or not _continues(inner, outer, "x", "y", "indices", "weight"):
        return None
    size = inner.windows.size * outer.windows.size
    return replace(inner, windows=Windows(size, size), fixed=False)


def _join_whole(inner: Axis, outer: Axis) -> Axis | None:
    w, n = outer.windows, inner.windows.size
    if not (inner.pooled and outer.pooled and inner.windows.is_whole and _continues(inner, outer, "x", "weight")):
        return None
    if w.adaptive or w.dilation > 1:
        return None
    windows = Windows(w.size * n, w.count, w.kernel * n, w.stride * n, 1, w.before * n, w.after * n)
    return replace(outer, windows=windows, x=inner.x, weight=inner.weight)


def load_width(x: View, axes: Sequence[Axis]) -> int:
    """Elements in the widest load that is aligned at the start of every row, and ends with it."""
    inner, *outer = axes
    if inner.x != 1 or x.misalignment:
        return 1
    return math.gcd(x.lanes, inner.windows.size, *(axis.x for axis in outer))


def index_dtype(views: Sequence[View | None], axes: Sequence[Axis]) -> tl.dtype:
    """For offsets, coordinates and flat indices alike. Masked taps may wrap round; their coordinates may not."""
    reaches = [max(view.span, view.numel) for view in views if view is not None]
    reaches.append(math.prod(axis.windows.count + 1 for axis in axes))
    for w in (axis.windows for axis in axes):
        reaches.append((w.size + 1) * (w.count + 1) if w.adaptive else w.size + w.before + w.after + 64 * w.stride)
        reaches.append(2 * w.span)
    return tl.int32 if max(reaches) < _INT32_REACH else tl.int64


class Extent(NamedTuple):
    """The numbers of one axis. Each is a run-time argument or compiled in, as the walk chooses."""

    size: Any
    count: Any
    blocks: Any  # threads' shares of the outputs
    magic: Any  # with shift, divides by `blocks`
    shift: Any
    x: Any
    y: Any
    indices: Any
    weight: Any
    span: Any
    stride: Any
    before: Any
    low: Any  # up to high, the cells that an average counts
    high: Any
    steps: Any  # that a thread takes through one window


def encode(n: int, constant: bool = False) -> Any:
    """Triton compiles again whenever an integer in a tuple becomes 1 or a multiple of 16. `4n + 2` never does."""
    return tl.constexpr(4 * n + 2) if constant else 4 * n + 2


@triton.jit
def decode(numbers: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    return [tl.cast(n >> 2, INDEX) for n in numbers]


@triton.jit
def decode_extents(extents: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    return [Extent(*decode(e, INDEX)) for e in extents]


def divisor(n: int) -> tuple[int, int]:
    """`magic` and `shift` for `divide`."""
    shift = (n - 1).bit_length()
    return -(-(1 << 31 + shift) // n), shift


@triton.jit
def divide(n: tl.tensor, e: Extent) -> tl.tensor:
    """`n // e.blocks` of a non-negative `n`: three instructions, where a run-time division takes twenty."""
    if n.dtype == tl.int64:
        quotient = n // e.blocks
    else:
        quotient = (tl.umulhi(n.to(tl.uint32) << 1, e.magic.to(tl.uint32)) >> e.shift.to(tl.uint32)).to(tl.int32)
    return quotient


@triton.jit
def coordinates(number: tl.tensor, extents: tl.tuple) -> tl.tuple:
    """Which block along each axis has this flat number."""
    blocks = ()
    for a in tl.static_range(len(extents) - 1):
        rest = divide(number, extents[a])
        blocks += (number - rest * extents[a].blocks,)
        number = rest
    return blocks + (number,)  # noqa: RUF005
