"""Depthwise convolution. There is no sum over channels for tensor cores to do, so each thread convolves by itself.

A thread keeps a block of output pixels in registers, and spends each input that it loads on all of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.activation import Activation
from ..._core.geometry import View, cdiv, ceil_pow2
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.axes import constants, divide, index_type, number, whole, within
from ..common.dependent import admit_next, await_previous
from ..common.epilogue import Activate, accumulator, activate, triton_dtype
from .conv import Convolution, Side

MOST_TAPS = 64  # along the width, which is always unrolled
_MOST_LOADS = 160  # of inputs and weights, unrolled: compile time grows faster than their square
_PACK_BLOCK = tl.constexpr(256)

# The channels, rows and columns that a thread takes. Sevens divide the image sizes of ImageNet models.
Blocks = tuple[tuple[int, int, int], ...]
_PLANAR: Blocks = (
    (1, 1, 1), (1, 2, 1), (1, 4, 1), (1, 7, 1), (1, 8, 1), (1, 14, 1), (1, 4, 2), (1, 7, 2), (1, 4, 4), (2, 4, 1),
)  # fmt: skip
_SMALL_WINDOWS: Blocks = (
    (8, 1, 2), (8, 1, 4), (8, 2, 2), (4, 1, 2), (4, 2, 2), (4, 2, 4), (4, 4, 2), (4, 4, 4), (4, 7, 1), (2, 4, 4),
)  # fmt: skip
_LARGE_WINDOWS: Blocks = (
    (8, 1, 4), (8, 1, 7), (4, 1, 4), (4, 1, 7), (4, 1, 8), (4, 1, 14), (2, 1, 7), (2, 1, 14), (2, 2, 7), (2, 4, 4),
)  # fmt: skip


class Operands(NamedTuple):
    """The kernel's tensors, and likewise their four strides."""

    x: Any = None
    weight: Any = None
    bias: Any = None
    post_add: Any = None
    y: Any = None


class Sweep(NamedTuple):
    """The height or the width, and how many outputs along it a thread takes."""

    size: Any
    outputs: Any
    blocks: Any
    BEFORE: Any
    TAPS: Any
    STRIDE: Any
    DILATION: Any
    BLOCK: Any  # 1 where there is dilation, so that the inputs needed are evenly spaced


class Tiling(NamedTuple):
    images: Any
    CHANNELS: Any
    MULTIPLIER: Any  # output channels for each input channel
    BLOCK: Any
    PLANAR: Any  # neighbouring threads lie along the width, not along the channels
    LOOPED: Any
    INDEX: Any
    DTYPE: Any
    DEPENDENT: Any


@triton.jit
def pack_filters(t: Operands, at: tl.tuple, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, g: Tiling) -> None:
    """Copies the weights into [taps, channels]. As they come, a warp's load of one tap takes a cache line a lane."""
    await_previous(g.DEPENDENT)
    admit_next(g.DEPENDENT)
    channel, tap = tl.program_id(0).to(g.INDEX) * _PACK_BLOCK + tl.arange(0, _PACK_BLOCK), tl.program_id(1)
    source = t.weight + _offset(at, channel, 0, tap.to(g.INDEX) // WIDTH, tap.to(g.INDEX) % WIDTH, g)
    tl.store(t.y + tap * CHANNELS + channel, tl.load(source, channel < CHANNELS).to(g.DTYPE), channel < CHANNELS)


@triton.jit
def _offset(at: tl.tuple, i: tl.tensor, j: tl.tensor, row: tl.tensor, column: tl.tensor, g: Tiling) -> tl.tensor:
    outer = whole(at[0], g.INDEX) * i + whole(at[1], g.INDEX) * j
    return outer + whole(at[2], g.INDEX) * row + whole(at[3], g.INDEX) * column


@triton.jit
def _read_line(x: tl.tensor, at: tl.tuple, mask: tl.tensor, left: tl.tensor, w: Sweep, g: Tiling) -> tl.tuple:
    line: tl.tuple = ()
    for i in tl.static_range((w.BLOCK - 1) * w.STRIDE + w.TAPS):
        present = mask & within(left + i * w.DILATION, whole(w.size, g.INDEX))
        line += (tl.load(x + whole(at[3], g.INDEX) * (i * w.DILATION), present, other=0.0).to(g.DTYPE),)
    return line


@triton.jit
def _read_taps(weight: tl.tensor, at: tl.tuple, row: tl.tensor, w: Sweep, g: Tiling) -> tl.tuple:
    taps: tl.tuple = ()
    for i in tl.static_range(w.TAPS):
        taps += (tl.load(weight + _offset(at, 0, 0, row, i, g)).to(g.DTYPE),)
    return taps


@triton.jit
def _convolve(sums: tl.tuple, line: tl.tuple, taps: tl.tuple, w: Sweep) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(w.BLOCK):
        total = sums[i]
        for tap in tl.static_range(w.TAPS):
            total += line[i * w.STRIDE + tap] * taps[tap]
        results += (total,)
    return results


@triton.jit
def depthwise(t: Operands, at: Operands, g: Tiling, h: Sweep, w: Sweep, activation: Activate) -> None:
    index = tl.program_id(0).to(g.INDEX) * g.BLOCK + tl.arange(0, g.BLOCK)
    if not g.PLANAR:
        index, channel = divide(index, g.CHANNELS)
    index, column = divide(index, whole(w.blocks, g.INDEX))
    index, row = divide(index, whole(h.blocks, g.INDEX))
    if g.PLANAR:
        index, channel = divide(index, g.CHANNELS)
    image, row, column = index, row * h.BLOCK, column * w.BLOCK
    mask, height = image < whole(g.images, g.INDEX), whole(h.size, g.INDEX)
    top, left = row * h.STRIDE - h.BEFORE, column * w.STRIDE - w.BEFORE
    x = t.x + _offset(at.x, image, channel // g.MULTIPLIER if g.MULTIPLIER > 1 else channel, top, left, g)
    weight = t.weight + channel * whole(at.weight[0], g.INDEX)
    await_previous(g.DEPENDENT)

    start = tl.zeros((g.BLOCK,), g.DTYPE)
    if t.bias is not None:
        start = tl.load(t.bias + channel * whole(at.bias[1], g.INDEX)).to(g.DTYPE)
    blank: tl.tuple = ()
    for _ in tl.static_range(w.BLOCK):
        blank += (start,)
    if g.LOOPED:
        for tap in range(h.TAPS):
            down = tl.cast(tap, g.INDEX) * h.DILATION
            line = _read_line(x + whole(at.x[2], g.INDEX) * down, at.x, mask & within(top + down, height), left, w, g)
            blank = _convolve(blank, line, _read_taps(weight, at.weight, tap, w, g), w)
        sums: tl.tuple = (blank,)
    else:
        sums = ()
        filters: tl.tuple = ()
        for _ in tl.static_range(h.BLOCK):
            sums += (blank,)
        for i in tl.static_range((h.BLOCK - 1) * h.STRIDE + h.TAPS):
            present = mask & within(top + i * h.DILATION, height)
            line = _read_line(x + whole(at.x[2], g.INDEX) * (i * h.DILATION), at.x, present, left, w, g)
            if i < h.TAPS:
                filters += (_read_taps(weight, at.weight, i, w, g),)
            updated: tl.tuple = ()
            for r in tl.static_range(h.BLOCK):
                if (i >= r * h.STRIDE) & (i < r * h.STRIDE + h.TAPS):
                    updated += (_convolve(sums[r], line, filters[i - r * h.STRIDE], w),)
                else:
                    updated += (sums[r],)
            sums = updated

    rows_left, columns_left = whole(h.outputs, g.INDEX) - row, whole(w.outputs, g.INDEX) - column
    for r in tl.static_range(h.BLOCK):
        for c in tl.static_range(w.BLOCK):
            y, wanted = sums[r][c], mask & (rows_left > r) & (columns_left > c)
            if t.post_add is not None:
                addend = t.post_add + _offset(at.post_add, image, channel, row, column, g)
                y += tl.load(addend + _offset(at.post_add, 0, 0, r, c, g), wanted).to(g.DTYPE)
            target = t.y + _offset(at.y, image, channel, row, column, g) + _offset(at.y, 0, 0, r, c, g)
            tl.store(target, activate(y, activation).to(t.y.dtype.element_ty), wanted)


@dataclass(frozen=True)
class Depthwise:
    convolution: Convolution
    activation: Activation
    tuning_sizes: Sizes

    @property
    def flops(self) -> int:
        return self.convolution.flops

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        outputs = self.convolution.views["y"].numel
        small = outputs < target.multiprocessors * 2**12
        if self._is_planar:
            return self._config(1, 2 if small else 8, 1)
        if small:
            return self._config(1, 1, 2, packed=outputs * self._taps > 2**21)
        return (
            self._config(4, 2, 4)
            if self._taps <= 9
            else self._config(4, 1, 7 if self.convolution.width.outputs % 7 == 0 else 8)
        )

    def candidates(self, target: Target) -> Iterator[Config]:
        if self._is_planar:
            blocks = _PLANAR
        else:
            blocks = _SMALL_WINDOWS if self._taps <= 9 else _LARGE_WINDOWS
        yield from (self._config(*block) for block in blocks)
        yield self.heuristic(target).but(warps=2)
        yield self._config(1, 1, 2, packed=False)

    def build(self, config: Config, schedule: Schedule) -> None:
        convolution, views = self.convolution, dict(self.convolution.views)
        images, channels = views["y"].shape[:2]
        height, width = convolution.height, convolution.width
        block = 32 * config["warps"] * config["lanes"]
        count = images * channels * cdiv(height.outputs, config["rows"]) * cdiv(width.outputs, config["cols"])
        looped = config["rows"] == 1 and self._taps > 9
        tiling = Tiling(
            images=number(images),
            INDEX=index_type(views.values(), convolution.reach),
            **constants(
                CHANNELS=channels,
                MULTIPLIER=channels // convolution.groups,
                BLOCK=block,
                PLANAR=self._is_planar,
                LOOPED=looped,
                DTYPE=triton_dtype(self._compute),
                DEPENDENT=schedule.target.dependent_launch,
            ),
        )
        if config["packed"]:
            packed = schedule.allocate((height.taps, width.taps, 1, channels), self._compute)
            schedule.launch(
                pack_filters,
                (cdiv(channels, _PACK_BLOCK.value), self._taps),
                Operands(weight=views["weight"], y=packed),
                self._strides("weight", views["weight"]),
                *map(tl.constexpr, (channels, width.taps)),
                tiling,
                warps=4,
                dependent=True,
            )
            views["weight"] = packed.permute((3, 2, 0, 1))
        schedule.launch(
            depthwise,
            cdiv(count, block),
            Operands(**views),
            Operands(**{role: self._strides(role, view) for role, view in views.items()}),
            tiling,
            _sweep(height, config["rows"]),
            _sweep(width, config["cols"]),
            Activate.of(self.activation, self._compute),
            warps=config["warps"],
            dependent=True,
        )

    def _config(self, lanes: int, rows: int, cols: int, packed: bool = True) -> Config:
        """A thread takes `rows` by `cols` pixels of `lanes` channels, or as much of that as this call can share."""
        height, width = self.convolution.height, self.convolution.width
        rows, cols = _shared(height, rows), _shared(width, cols)
        while cols > 1 and _inputs(width, cols) + width.taps > _MOST_LOADS:
            cols //= 2
        while rows > 1 and _inputs(height, rows) * _inputs(width, cols) + self._taps > _MOST_LOADS:
            rows //= 2  # a single row loops over the window's
        if not self._is_planar:
            lanes = math.gcd(lanes, self._lanes)
        if self._compute == torch.float64 or width.taps > 16:
            lanes = 1
        weight = self.convolution.views["weight"]
        packed = packed and not self._is_planar and weight.strides[0] != 1 and weight.numel <= 2**18
        packed = packed and self._taps < 2**16  # one program each along the grid's second axis
        return Config.of("depthwise", lanes=lanes, rows=rows, cols=cols, packed=int(packed), warps=4)

    def _strides(self, role: str, view: View) -> tuple[Any, ...]:
        """Those that only the model decides are compiled in, and become part of the instructions that load."""
        channels = None if self._is_planar else view.shape[1]
        return tuple(number(n, role == "weight" or n in (1, channels), self._lanes) for n in view.strides)

    @property
    def _taps(self) -> int:
        return self.convolution.height.taps * self.convolution.width.taps

    @property
    def _is_planar(self) -> bool:
        x = self.convolution.views["x"]
        return x.shape[1] == 1 or any(0 < stride < x.strides[1] for stride in x.strides[2:])

    @property
    def _compute(self) -> torch.dtype:
        return accumulator(*(view.dtype for view in self.convolution.views.values()))

    @property
    def _lanes(self) -> int:
        """The channels that one access can take, in both the input and the result."""
        x, y = self.convolution.views["x"], self.convolution.views["y"]
        if (
            self._is_planar
            or x.shape[1] != y.shape[1]
            or any(view.misalignment or view.strides[1] != 1 for view in (x, y))
        ):
            return 1
        return math.gcd(x.shape[1], *(n for view in (x, y) for n in (view.vector, view.strides[0], *view.strides[2:])))


def _shared(side: Side, block: int) -> int:
    """Outputs are worth taking together only where their windows overlap."""
    return min(block, ceil_pow2(side.outputs)) if side.dilation == 1 and side.stride <= side.taps else 1


def _inputs(side: Side, block: int) -> int:
    return (block - 1) * side.stride + side.taps


def _sweep(side: Side, block: int) -> Sweep:
    known = constants(BEFORE=side.before, TAPS=side.taps, STRIDE=side.stride, DILATION=side.dilation, BLOCK=block)
    return Sweep(number(side.size), number(side.outputs), number(cdiv(side.outputs, block)), **known)
