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

from ..._core.geometry import View, accumulator, cdiv, ceil_pow2
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.symbolic import common_factor, example, known
from ..._core.target import Target
from ..._core.windows import Windows
from ..common.affine import affine
from ..common.axes import Constant, Number, constants, decode, dim_of, divide, index_type, number, steps, within
from ..common.epilogue import activate, triton_dtype
from ..common.ordering import admit_next, await_previous
from . import fusions as fused
from .conv import Convolution
from .fusions import NORM, ByChannel, Channels, FusionArgs, Fusions, Operands

MOST_TAPS = 64  # along the width, which is always unrolled
_MOST_LOADS = 160  # of inputs and weights, unrolled: compile time grows faster than their square
_BY_NORMS = (*NORM, "statistics")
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


class Sweep(NamedTuple):
    """The height or the width, and how many outputs along it a thread takes."""

    size: Number
    outputs: Number
    blocks: Number
    BEFORE: Constant
    TAPS: Constant
    STRIDE: Constant
    DILATION: Constant
    BLOCK: Constant  # 1 where there is dilation, so that the inputs needed are evenly spaced


class Tiling(NamedTuple):
    images: Number
    parts: Number  # programs that share an image's pixels, if there is a SPAN
    CHANNELS: Constant
    SPAN: Constant  # a program takes this many channels of one image, or with 0 a run of all channels and pixels
    MULTIPLIER: Constant  # output channels for each input channel
    BLOCK: Constant
    PLANAR: Constant  # neighbouring threads lie along the width, not along the channels
    LOOPED: Constant
    INDEX: Constant
    DTYPE: Constant
    DEPENDENT: Constant


class Place(NamedTuple):
    """Of an element in a 4-D tensor. For the weights, `image` is the filter."""

    image: tl.tensor
    channel: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Source(NamedTuple):
    """What a thread needs to read its inputs."""

    corner: tl.tensor  # points to the first, which may lie in the padding
    mask: tl.tensor
    top: tl.tensor
    left: tl.tensor
    prologue: tl.tuple  # its operands


@triton.jit
def tritonops_depthwise_conv(
    tensors: Operands, strides: Operands, tiling: Tiling, height: Sweep, width: Sweep, fusions: FusionArgs
) -> None:
    place, mask = _place(tiling, height, width)
    top, left = place.row * height.STRIDE - height.BEFORE, place.column * width.STRIDE - width.BEFORE
    group = place.channel // tiling.MULTIPLIER if tiling.MULTIPLIER > 1 else place.channel
    corner = tensors.x + _offset(Place(place.image, group, top, left), strides.x, tiling)
    weight = tensors.weight + place.channel * decode(strides.weight[0], tiling.INDEX)
    await_previous(tiling.DEPENDENT)
    operands = fused.load_prologue(tensors, strides, Channels(place.image, group, mask), fusions)
    source = Source(corner, mask, top, left, operands)
    channels = Channels(place.image, place.channel, mask)

    bias = tl.broadcast_to(fused.load_by_channel(tensors.bias, strides.bias, channels, fusions), (tiling.BLOCK,))
    row_sums: tl.tuple = ()
    for _ in tl.static_range(width.BLOCK):
        row_sums += (bias,)
    if tiling.LOOPED:
        for tap in range(height.TAPS):
            line = _read_line(source, tl.cast(tap, tiling.INDEX), tensors, strides, tiling, height, width, fusions)
            row_sums = _convolve(row_sums, line, _read_taps(weight, mask, strides.weight, tap, width, tiling), width)
        sums: tl.tuple = (row_sums,)
    else:
        sums = ()
        filters: tl.tuple = ()
        for _ in tl.static_range(height.BLOCK):
            sums += (row_sums,)
        for i in tl.static_range((height.BLOCK - 1) * height.STRIDE + height.TAPS):
            line = _read_line(source, i, tensors, strides, tiling, height, width, fusions)
            if i < height.TAPS:
                filters += (_read_taps(weight, mask, strides.weight, i, width, tiling),)
            updated: tl.tuple = ()
            for row in tl.static_range(height.BLOCK):
                if (i >= row * height.STRIDE) & (i < row * height.STRIDE + height.TAPS):
                    updated += (_convolve(sums[row], line, filters[i - row * height.STRIDE], width),)
                else:
                    updated += (sums[row],)
            sums = updated

    norm, total = fused.load_norm(tensors, strides, channels, fusions), tl.zeros((tiling.BLOCK,), tiling.DTYPE)
    rows_left = decode(height.outputs, tiling.INDEX) - place.row
    columns_left = decode(width.outputs, tiling.INDEX) - place.column
    for row in tl.static_range(height.BLOCK):
        for column in tl.static_range(width.BLOCK):
            y = affine(sums[row][column], *norm, fusions.norm_eps)
            wanted = mask & (rows_left > row) & (columns_left > column)
            if tensors.post_add is not None:
                addend = _locate(tensors.post_add, strides.post_add, place, row, column, tiling)
                y += tl.load(addend, wanted).to(tiling.DTYPE)
            y = activate(y, fusions.activation)
            tl.store(_locate(tensors.y, strides.y, place, row, column, tiling), y, wanted)
            total += fused.measure(y, wanted, fusions)
    if tensors.statistics is not None:
        image, part, first = _share(tiling)
        channel = first + tl.arange(0, tiling.SPAN)
        total = tl.sum(tl.reshape(total, (tiling.BLOCK // tiling.SPAN, tiling.SPAN)), 0)
        at = Channels(image, channel, channel < tiling.CHANNELS)
        fused.store_sums(total, part, at, tensors, strides.statistics, fusions)


@triton.jit
def tritonops_pack_filters(tensors: Operands, strides: tl.tuple, WIDTH: tl.constexpr, tiling: Tiling) -> None:
    """Copies the weights into [taps, channels]. As they come, each thread's load of a tap takes its own cache line."""
    await_previous(tiling.DEPENDENT)
    admit_next(tiling.DEPENDENT)
    channel = tl.program_id(0).to(tiling.INDEX) * _PACK_BLOCK + tl.arange(0, _PACK_BLOCK)
    tap, mask = tl.program_id(1).to(tiling.INDEX), channel < tiling.CHANNELS
    weight = tl.load(tensors.weight + _offset(Place(channel, 0, tap // WIDTH, tap % WIDTH), strides, tiling), mask)
    tl.store(tensors.y + tap * tiling.CHANNELS + channel, weight.to(tiling.DTYPE), mask)


@triton.jit
def _place(tiling: Tiling, height: Sweep, width: Sweep) -> tl.tuple:
    """Of each thread's first output, and whether there is one."""
    lane = tl.arange(0, tiling.BLOCK)
    if tiling.SPAN > 0:
        image, part, first = _share(tiling)
        pixel, channel = divide(lane, tiling.SPAN)
        row, column = divide(part * (tiling.BLOCK // tiling.SPAN) + pixel, decode(width.blocks, tiling.INDEX))
        channel += first
        mask = (row < decode(height.blocks, tiling.INDEX)) & (channel < tiling.CHANNELS)
    else:
        image = tl.program_id(0).to(tiling.INDEX) * tiling.BLOCK + lane
        if not tiling.PLANAR:
            image, channel = divide(image, tiling.CHANNELS)
        image, column = divide(image, decode(width.blocks, tiling.INDEX))
        image, row = divide(image, decode(height.blocks, tiling.INDEX))
        if tiling.PLANAR:
            image, channel = divide(image, tiling.CHANNELS)
        mask = image < decode(tiling.images, tiling.INDEX)
    return Place(image, channel, row * height.BLOCK, column * width.BLOCK), mask


@triton.jit
def _share(tiling: Tiling) -> tl.tuple:
    """A program's image, its part of that image's pixels, and the first of its `SPAN` channels."""
    rest, span = divide(tl.program_id(0).to(tiling.INDEX), (tiling.CHANNELS + tiling.SPAN - 1) // tiling.SPAN)
    image, part = divide(rest, decode(tiling.parts, tiling.INDEX))
    return image, part, span * tiling.SPAN


@triton.jit
def _offset(place: Place, strides: tl.tuple, tiling: Tiling) -> tl.tensor:
    plane = decode(strides[0], tiling.INDEX) * place.image + decode(strides[1], tiling.INDEX) * place.channel
    return plane + decode(strides[2], tiling.INDEX) * place.row + decode(strides[3], tiling.INDEX) * place.column


@triton.jit
def _locate(
    pointer: tl.tensor, strides: tl.tuple, place: Place, DOWN: tl.constexpr, RIGHT: tl.constexpr, tiling: Tiling
) -> tl.tensor:
    """The two offsets stay apart, so that all of a thread's outputs share the first."""
    return pointer + _offset(place, strides, tiling) + _offset(Place(0, 0, DOWN, RIGHT), strides, tiling)


@triton.jit
def _read_line(
    source: Source, row: tl.tensor, tensors: Operands, strides: Operands, tiling: Tiling, height: Sweep, width: Sweep,
    fusions: FusionArgs,
) -> tl.tuple:  # fmt: skip
    """The inputs under one row of a thread's windows."""
    start = source.corner + decode(strides.x[2], tiling.INDEX) * (row * height.DILATION)
    mask = source.mask & within(source.top + row * height.DILATION, decode(height.size, tiling.INDEX))
    line: tl.tuple = ()
    for i in tl.static_range((width.BLOCK - 1) * width.STRIDE + width.TAPS):
        present = mask & within(source.left + i * width.DILATION, decode(width.size, tiling.INDEX))
        x = tl.load(start + decode(strides.x[3], tiling.INDEX) * (i * width.DILATION), present, other=0.0)
        if fusions.PROLOGUE:  # padding stays zero
            x = tl.where(present, fused.prologue(x, source.prologue, fusions), 0.0)
        line += (x.to(tiling.DTYPE),)
    return line


@triton.jit
def _read_taps(
    weight: tl.tensor, mask: tl.tensor, strides: tl.tuple, row: tl.tensor, width: Sweep, tiling: Tiling
) -> tl.tuple:
    taps: tl.tuple = ()
    for i in tl.static_range(width.TAPS):
        pointer = weight + _offset(Place(0, 0, row, i), strides, tiling)
        # Only the last span can reach past the channels.
        taps += (tl.load(pointer, mask if tiling.SPAN > 0 else None).to(tiling.DTYPE),)
    return taps


@triton.jit
def _convolve(sums: tl.tuple, line: tl.tuple, taps: tl.tuple, width: Sweep) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(width.BLOCK):
        total = sums[i]
        for tap in tl.static_range(width.TAPS):
            total = tl.fma(line[i * width.STRIDE + tap], taps[tap], total)
        results += (total,)
    return results


@dataclass(frozen=True)
class Depthwise:
    convolution: Convolution
    fusions: Fusions
    sizes: Sizes

    @property
    def flops(self) -> int:
        return self.convolution.flops

    @property
    def shares_inputs(self) -> bool:
        """Whether neighbouring windows overlap, so that a thread can spend a load on several outputs."""
        return all(map(_overlaps, (self.convolution.height, self.convolution.width)))

    def heuristic(self, target: Target) -> Config:
        height, width = self.convolution.height, self.convolution.width
        is_at_copy_speed = self._taps <= 9 and self.convolution.views.keys().isdisjoint(_BY_NORMS)
        is_too_large = self._taps > 49 or self._compute == torch.float64  # for a block of several rows in registers
        if is_at_copy_speed or is_too_large or self._is_planar or not self.shares_inputs:
            return self._narrow(target)
        cols = 7 if width.count % 7 == 0 else 8 if width.count % 8 == 0 and 9 < self._taps <= 25 else 4
        if self._is_small(target):
            return self._in_spans(self._config(1, 2, cols, packed=False))
        if self._taps > 25:  # so many that a launch to pack them costs less than loading them as they lie
            return self._config(2, 4, cols)
        # The larger a thread's block, the fewer neighbours load and convert each of its inputs too.
        is_square = self._taps > 9 and cols == 7 and height.count % 7 == 0 and height.stride == width.stride == 1
        block = (1, 7, 7) if is_square else (2, 4 // min(height.stride, 2), cols)
        return self._in_spans(self._config(*block, packed=False))

    def candidates(self, target: Target) -> Iterator[Config]:
        blocks = _PLANAR if self._is_planar else _SMALL_WINDOWS if self._taps <= 9 else _LARGE_WINDOWS
        yield from (self._config(*block) for block in blocks)
        yield self._narrow(target)
        if "statistics" not in self.convolution.views:
            yield self._narrow(target).but(warps=2)
        yield self._config(1, 1, 2, packed=False)

    def build(self, config: Config, schedule: Schedule) -> None:
        convolution, views = self.convolution, dict(self.convolution.views)
        images, channels = views["y"].shape[:2]
        height, width = convolution.height, convolution.width
        block = 32 * config["warps"] * config["lanes"]
        pixels, span = self._blocks(config), dict(config.knobs).get("span", 0)
        parts = cdiv(pixels, block // span) if span else 0
        programs = images * parts * cdiv(channels, span) if span else cdiv(images * pixels * channels, block)
        looped = config["rows"] == 1 and self._taps > 9
        tiling = Tiling(
            images=number(images),
            parts=number(parts),
            INDEX=index_type(views.values(), convolution.reach),
            **constants(
                CHANNELS=channels,
                SPAN=span,
                MULTIPLIER=channels // convolution.groups,
                BLOCK=block,
                PLANAR=self._is_planar,
                LOOPED=looped,
                DTYPE=triton_dtype(self._compute),
                DEPENDENT=schedule.target.dependent_launch,
            ),
        )
        if config["packed"]:
            packed = schedule.allocate((height.kernel, width.kernel, 1, channels), self._compute)
            schedule.launch(
                tritonops_pack_filters, (cdiv(channels, _PACK_BLOCK.value), self._taps),
                Operands(weight=views["weight"], y=packed), self._strides("weight", views["weight"]),
                tl.constexpr(width.kernel), tiling, warps=4, dependent=True,
            )  # fmt: skip
            views["weight"] = packed.permute((3, 2, 0, 1))
        strides = Operands(**{role: self._strides(role, view) for role, view in views.items()})
        tensors = Operands(**views, sums=fused.allocate_sums(views, parts, self._compute, schedule))
        sweeps = _sweep(height, config["rows"]), _sweep(width, config["cols"])
        fusions = self.fusions.argument(views, self._compute)
        schedule.launch(
            tritonops_depthwise_conv, programs, tensors, strides, tiling, *sweeps, fusions,
            warps=config["warps"], dependent=True,
        )  # fmt: skip
        fused.merge_sums(tensors, fusions, schedule)

    def _is_small(self, target: Target) -> bool:
        return self.convolution.views["y"].numel < target.multiprocessors * 2**12

    def _narrow(self, target: Target) -> Config:
        """With a block of few pixels, which is quick to compile."""
        if self._is_planar:
            return self._config(1, 2 if self._is_small(target) else 8, 1)
        if self._is_small(target):
            return self._config(1, 1, 2, packed=self.convolution.views["y"].numel * self._taps > 2**21)
        if self._taps <= 9:
            return self._config(4, 2, 4)
        return self._config(4, 1, 7 if self.convolution.width.count % 7 == 0 else 8)

    def _in_spans(self, config: Config) -> Config:
        """With programs that take few channels of one image, and all its pixels if they can.

        A warp then needs so few filters that it can load them as they lie, and a program can sum its own pixels.
        """
        if self._is_planar:
            return config.but(span=1)
        lanes, pixels = config["lanes"], self._blocks(config)
        pixels = ceil_pow2(pixels) if pixels <= 16 * lanes else 16
        span = max(16, 64 * lanes // pixels)  # 16 of half precision fill a sector
        return config.but(span=span, warps=span * pixels // (32 * lanes))

    def _blocks(self, config: Config) -> int:
        """The threads that share one channel of an image."""
        height, width = self.convolution.height, self.convolution.width
        return cdiv(height.count, config["rows"]) * cdiv(width.count, config["cols"])

    def _config(self, lanes: int, rows: int, cols: int, packed: bool = True) -> Config:
        """A thread takes `rows` by `cols` pixels of `lanes` channels, or as much of that as this call can share."""
        height, width = self.convolution.height, self.convolution.width
        rows, cols = _shared(height, rows), _shared(width, cols)
        while cols > 1 and _inputs(width, cols) + width.kernel > _MOST_LOADS:
            cols //= 2
        while rows > 1 and _inputs(height, rows) * _inputs(width, cols) + self._taps > _MOST_LOADS:
            rows //= 2  # a single row loops over the window's
        if not self._is_planar:
            lanes = math.gcd(lanes, self.vector)
        if self._compute == torch.float64 or width.kernel > 16:
            lanes = 1
        weight = self.convolution.views["weight"]
        packed = packed and not self._is_planar and weight.strides[0] != 1 and weight.numel <= 2**18
        packed = packed and self._taps < 2**16  # one program each along the grid's second axis
        config = Config.of("depthwise", lanes=lanes, rows=rows, cols=cols, packed=int(packed), warps=4)
        return self._in_spans(config) if "statistics" in self.convolution.views else config

    def _strides(self, role: str, view: View) -> tuple[Any, ...]:
        """Those that only the model decides are compiled in, and become part of the instructions that load."""
        if role in fused.BY_CHANNEL:
            return ByChannel(*(steps([dim_of({role: view}, d)], role, self.vector) for d in (0, 1)))
        channels = None if self._is_planar else view.shape[1]
        return tuple(
            number(n, role == "weight" or known(n == 1) or known(n == channels), self.vector) for n in view.strides
        )

    @property
    def _taps(self) -> int:
        return self.convolution.height.kernel * self.convolution.width.kernel

    @property
    def _is_planar(self) -> bool:
        x = self.convolution.views["x"]
        return x.shape[1] == 1 or any(0 < example(stride) < example(x.strides[1]) for stride in x.strides[2:])

    @property
    def _compute(self) -> torch.dtype:
        return accumulator(*(view.dtype for view in self.convolution.views.values()))

    @property
    def vector(self) -> int:
        """The channels that one access can take, in both the input and the result."""
        x, y = self.convolution.views["x"], self.convolution.views["y"]
        scattered = any(view.misalignment or not known(view.strides[1] == 1) for view in (x, y))
        if self._is_planar or scattered or x.shape[1] != y.shape[1]:
            return 1
        strides = (n for view in (x, y) for n in (view.strides[0], *view.strides[2:]))
        return common_factor(x.vector, x.shape[1], y.vector, *strides)


def _overlaps(side: Windows) -> bool:
    return side.dilation == 1 and side.stride <= side.kernel


def _shared(side: Windows, block: int) -> int:
    """Outputs are worth taking together only where their windows overlap."""
    return min(block, ceil_pow2(side.count)) if _overlaps(side) else 1


def _inputs(side: Windows, block: int) -> int:
    return (block - 1) * side.stride + side.kernel


def _sweep(side: Windows, block: int) -> Sweep:
    known = constants(BEFORE=side.before, TAPS=side.kernel, STRIDE=side.stride, DILATION=side.dilation, BLOCK=block)
    return Sweep(number(side.size), number(side.count), number(cdiv(side.count, block)), **known)
