"""A pooling call as a list of axes, from the innermost outwards, and the numbers that kernels are told of each.

Batch and channels are axes too, with windows of one tap. That is why one body serves every rank and both layouts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import triton
import triton.language as tl

from ..._core.geometry import VECTOR_BYTES, View
from ..._core.symbolic import common_factor, example, is_symbolic, known, larger
from ..._core.target import Target
from ..._core.windows import Windows
from ..common.axes import Number, decode, index_type, number, stride_of
from .fold import Fold, Reducer, Tensors
from .window_taps import Taps

SHORT_ROW = 32  # the side of the planes in a network's late layers
BUSY_THREADS = 512  # on each multiprocessor, which are enough to hide memory's latency
_SMALL_BYTES = 2 << 20  # memory delivers so little in less time than a launch takes
_USUAL_BATCH = 8  # what every batch is planned as, for batch invariance


@dataclass(frozen=True)
class Axis:
    windows: Windows
    strides: Mapping[str, int]  # by tensor, and of the "flat" index within a plane
    fixed: bool = False  # the channels, which belong to the model
    stretch: float = 1.0  # of the last window's average
    counted: bool = False  # whether each window counts its own taps for an average

    @property
    def pooled(self) -> bool:
        return not self.windows.is_identity or self.stretch != 1

    def continues(self, inner: Axis, roles: Iterable[str]) -> bool:
        return all(known(self.strides[role] == inner.strides[role] * inner.windows.size) for role in roles)


@dataclass(frozen=True)
class Walk:
    """How a kernel is compiled to go through the axes."""

    axes: tuple[Taps, ...]
    threads: int
    index: Any  # the dtype of offsets, coordinates and flat indices alike
    dependent: bool
    load_width: int  # of which the input's outer strides are multiples
    store_width: int  # likewise for the results' outer strides, and their innermost size


class Extent(NamedTuple):
    """The numbers of one axis. Each is a run-time argument or compiled in, as the walk chooses."""

    source_strides: tl.tuple
    flat_stride: tl.tensor
    y_stride: tl.tensor
    indices_stride: tl.tensor
    size: tl.tensor  # with the next four, as in `Windows`
    count: tl.tensor
    span: tl.tensor
    stride: tl.tensor
    before: tl.tensor
    blocks: tl.tensor  # threads' shares of the outputs
    magic: tl.tensor  # with the next two, divides by `blocks`
    fraction: tl.tensor
    shift: tl.tensor
    steps: tl.tensor  # that a thread takes through one window


@dataclass(frozen=True)
class Job:
    """What both walks start from."""

    tensors: Tensors
    reducer: Reducer  # its factor has all of an average's divisor that is the same for every window
    axes: Sequence[Axis]
    target: Target
    outputs: int  # with nbytes, of the input, the size that heuristics plan for
    nbytes: int

    @classmethod
    def of(cls, tensors: Tensors, reducer: Reducer, windows: Sequence[Windows], target: Target) -> Self:
        """`windows` are for the last dims. These keep their order, in which ties are broken."""
        x, factor, axes = tensors.x, reducer.factor, list[Axis]()
        channel = len(x.shape) - len(windows) - 1
        are_counted_alike = is_symbolic(*x.shape[channel + 1 :]) and all(each.is_global for each in windows)
        for dim, each in enumerate([*(Windows(n, n) for n in x.shape[: channel + 1]), *windows]):
            strides = {role: view.strides[dim] for role, view in tensors._asdict().items() if view}
            strides["flat"] = math.prod(x.shape[dim + 1 :]) if tensors.indices and dim > channel else 0
            # The host cannot divide by a symbolic size.
            is_open = dim > channel and each.is_global and (are_counted_alike or is_symbolic(each.size))
            taps, last_taps = (1, 1) if is_open else each.divisors(reducer.counted)
            counted = reducer.counted != "none" if is_open else reducer.counted == "input" and each.clipped().is_ragged
            factor, stretch = factor / taps, 1.0 if known(taps == last_taps) else taps / last_taps
            fixed = dim == channel and not is_symbolic(each.size)
            axes.insert(0, Axis(each.clipped(), strides, fixed, stretch, counted))
        planar = [example(axis.strides["x"]) for axis in axes[: len(windows)] if not known(axis.windows.size <= 1)]
        if all(0 < example(x.strides[channel]) < stride for stride in planar):
            axes.insert(0, axes.pop(len(windows)))
        axes = [axis for axis in axes if axis.pooled or not known(axis.windows.size <= 1)] or axes[:1]
        outputs, nbytes = example(tensors.y.numel), example(x.numel) * x.dtype.itemsize
        if target.batch_invariant:  # the order of a sum follows from the plan, so every batch gets the same one
            batch = example(math.prod(x.shape[:channel]))
            outputs, nbytes = (n // batch * _USUAL_BATCH for n in (outputs, nbytes))
            tensors = tensors._replace(x=_as_any_sample(x) if channel else x)
        return cls(tensors, replace(reducer, factor=factor), _joined(axes, _join_unpooled), target, outputs, nbytes)

    def flattened(self) -> Self:
        """With each axis that is pooled whole made part of the next: a 2 x 7 x 7 window of 7 x 7 planes is one run."""
        return replace(self, axes=_joined(self.axes, functools.partial(_join_global, [*self.tensors.sources, "flat"])))

    @property
    def is_small(self) -> bool:
        """Latency bounds such a call, so it gains nothing from a kernel of its own."""
        return self.nbytes < _SMALL_BYTES

    @property
    def is_tailored(self) -> bool:
        """Whether to compile for the very size: for the small, square planes of late layers, of which there are few."""
        sizes = [axis.windows.size for axis in self.axes if axis.pooled]
        return not self.is_small and not is_symbolic(*sizes) and len(set(sizes[:2])) == 1 and sizes[0] <= SHORT_ROW

    @functools.cached_property
    def streams(self) -> int:
        """How many of the sources are loaded for each tap, not once for a window."""
        pooled = [axis for axis in self.axes if axis.pooled]
        return max(1, sum(any(axis.strides[role] for axis in pooled) for role in self.tensors.sources))

    @functools.cached_property
    def load_width(self) -> int:
        """Elements in the widest load of the input that is aligned at the start of every row, and ends with it."""
        x, (inner, *outer) = self.tensors.x, self.axes
        if not known(inner.strides["x"] == 1) or x.misalignment:
            return 1
        return common_factor(x.vector, inner.windows.size, *(axis.strides["x"] for axis in outer))

    def arguments(
        self, taps: Sequence[Taps], blocks: Sequence[int], load_width: int, threads: int,
        steps: Sequence[Number] = (),
    ) -> tuple[tuple[Extent, ...], Fold, Walk]:  # fmt: skip
        """A walk in `steps` is told its windows' geometry only at run time."""
        inner, *outer = self.axes
        outer_strides = (axis.strides.get(role, 0) for axis in outer for role in ("y", "indices"))
        store_width = common_factor(taps[0].patch, inner.windows.count, *outer_strides)
        # Where the innermost size is compiled in and the next axis is dense, its taps lie at constant offsets.
        is_constant = self.is_tailored and not steps if inner.pooled else inner.fixed

        def stride(i: int, role: str) -> Number:
            is_read = role in self.tensors.sources
            row, width = (inner.windows.size, load_width) if is_read else (inner.windows.count, store_width)
            n = self.axes[i].strides.get(role, 0)
            return number(n, is_constant and i == 1 and known(n == row), width) if i else stride_of(n, 1)

        extents, described = [], []
        for i, axis in enumerate(self.axes):
            windows, fixed, compiled = axis.windows, is_constant and i == 0, not steps or not axis.pooled
            varies = tuple(role == "x" or axis.strides[role] != 0 for role in self.tensors.sources)
            placed = replace(taps[i], dilation=windows.dilation, adaptive=windows.adaptive)
            described.append(replace(placed, counted=axis.counted, varies=varies))
            # Nothing divides by the blocks of the outermost axis, unless it has bins.
            is_unused = is_symbolic(blocks[i]) and i + 1 == len(self.axes) and not windows.adaptive
            magic, fraction, shift = _reciprocal(example(blocks[i]) if is_unused else blocks[i], fixed)
            extents.append(
                Extent(
                    source_strides=tuple(stride(i, role) for role in self.tensors.sources),
                    flat_stride=stride_of(axis.strides["flat"], 1),
                    y_stride=stride(i, "y"),
                    indices_stride=stride(i, "indices"),
                    size=number(windows.size, fixed),
                    count=number(windows.count, fixed),
                    span=number(windows.span, compiled),
                    stride=number(windows.stride, compiled),
                    before=number(windows.before, compiled),
                    blocks=number(blocks[i], fixed),
                    magic=magic,
                    fraction=fraction,
                    shift=shift,
                    steps=steps[i] if steps else number(1, fixed=True),
                )
            )
        fold = Fold.of(self.reducer, self.tensors, [axis.stretch for axis in self.axes])
        walk = Walk(tuple(described), threads, self._index, self.target.dependent_launch, load_width, store_width)
        return tuple(extents), fold, walk

    @property
    def _index(self) -> tl.dtype:
        """Offsets of masked taps may wrap round; their coordinates may not."""
        reaches = [math.prod(axis.windows.count + 1 for axis in self.axes)]
        for windows in (axis.windows for axis in self.axes):
            size, count = windows.size, windows.count
            padded = abs(windows.before) + larger(size, windows.end) + 64 * windows.stride
            reaches += [(size + 1) * (count + 1) if windows.adaptive else padded, 2 * windows.span]
        return index_type(filter(None, self.tensors), *reaches).value


def _as_any_sample(x: View) -> View:
    """No better aligned than a sample from the middle of a batch would be."""
    step = larger(x.strides[0], x.span) if known(x.shape[0] <= 1) else x.strides[0]
    alignment = common_factor(VECTOR_BYTES, step * x.dtype.itemsize)
    return replace(x, misalignment=x.misalignment or alignment % VECTOR_BYTES)


def _joined(axes: Sequence[Axis], join: Callable[[Axis, Axis], Axis | None]) -> list[Axis]:
    joined = [axes[0]]
    for axis in axes[1:]:
        both = join(joined[-1], axis)
        joined[-1:] = [both] if both else [joined[-1], axis]
    return joined


def _join_unpooled(inner: Axis, outer: Axis) -> Axis | None:
    if inner.pooled or outer.pooled or not outer.continues(inner, inner.strides):
        return None
    size = inner.windows.size * outer.windows.size
    return replace(inner, windows=Windows(size, size), fixed=False)


def _join_global(read: Sequence[str], inner: Axis, outer: Axis) -> Axis | None:
    windows, size = outer.windows, inner.windows.size
    if not (inner.pooled and outer.pooled and inner.windows.is_global and outer.continues(inner, read)):
        return None
    if windows.adaptive or windows.dilation > 1 or inner.counted != outer.counted:
        return None
    lengths = {name: getattr(windows, name) * size for name in ("size", "kernel", "stride", "before")}
    strides = {**outer.strides, **{role: inner.strides[role] for role in read}}
    return replace(outer, windows=replace(windows, **lengths), strides=strides)


@triton.jit
def decode_all(numbers: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    return [decode(n, INDEX) for n in numbers]


@triton.jit
def decode_extents(extents: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    return [Extent(decode_all(extent[0], INDEX), *decode_all(extent[1:], INDEX)) for extent in extents]


def divisor(n: int) -> tuple[int, int]:
    """`magic` and `shift` for `over_blocks`."""
    shift = (n - 1).bit_length()
    return -(-(1 << 31 + shift) // n), shift


def _reciprocal(n: int, fixed: bool) -> tuple[Number, Number, Number]:
    """`divisor` as arguments. The shift is one too large, since 0 would be compiled in."""
    if is_symbolic(n):  # a graph cannot take a logarithm, so it shifts nothing and keeps 31 more bits
        magic = ((1 << 62) - 1) // n + 1
        return number(magic // (1 << 31)), number(magic % (1 << 31)), number(1, fixed=True)
    magic, shift = divisor(n)
    return number(magic, fixed), number(0), number(shift + 1, fixed)


@triton.jit
def over_blocks(n: tl.tensor, extent: Extent) -> tl.tensor:
    """`n // extent.blocks` of a non-negative `n`: three instructions, where a run-time division takes twenty."""
    if n.dtype == tl.int64:
        quotient = n // extent.blocks
    else:
        twice = (n.to(tl.uint32) << 1).to(tl.uint64)
        wide = twice * extent.magic.to(tl.uint32) + (twice * extent.fraction.to(tl.uint32) >> 31)
        product = (wide >> 32).to(tl.uint32)
        quotient = (product >> (extent.shift - 1).to(tl.uint32)).to(tl.int32)
    return quotient


@triton.jit
def coordinates(serial: tl.tensor, extents: tl.tuple) -> tl.tuple:
    """Which block along each axis has this serial number."""
    blocks = ()
    for axis in tl.static_range(len(extents) - 1):
        rest = over_blocks(serial, extents[axis])
        blocks += (serial - rest * extents[axis].blocks,)
        serial = rest
    return blocks + (serial,)  # noqa: RUF005
