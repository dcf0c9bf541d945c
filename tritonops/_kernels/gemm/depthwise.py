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
from ..._core.symbolic import common_factor, example, known
from ..._core.target import Target
from ..common.axes import Constant, Number, constants, decode, divide, index_type, number, within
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
    CHANNELS: Constant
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


@triton.jit
def tritonops_depthwise_conv(
    tensors: Operands, strides: Operands, tiling: Tiling, height: Sweep, width: Sweep, activation: Activate
) -> None:
    place = _place(tiling, height, width)
    mask, rows = place.image < decode(tiling.images, tiling.INDEX), decode(height.size, tiling.INDEX)
    top, left = place.row * height.STRIDE - height.BEFORE, place.column * width.STRIDE - width.BEFORE
    group = place.channel // tiling.MULTIPLIER if tiling.MULTIPLIER > 1 else place.channel
    x = tensors.x + _offset(Place(place.image, group, top, left), strides.x, tiling)
    weight = tensors.weight + place.channel * decode(strides.weight[0], tiling.INDEX)
    row_stride = decode(strides.x[2], tiling.INDEX)
    await_previous(tiling.DEPENDENT)

    bias = tl.zeros((tiling.BLOCK,), tiling.DTYPE)
    if tensors.bias is not None:
        bias = tl.load(tensors.bias + place.channel * decode(strides.bias[1], tiling.INDEX)).to(tiling.DTYPE)
    row_sums: tl.tuple = ()
    for _ in tl.static_range(width.BLOCK):
        row_sums += (bias,)
    if tiling.LOOPED:
        for tap in range(height.TAPS):
            down = tl.cast(tap, tiling.INDEX) * height.DILATION
            line = _read_line(x + row_stride * down, strides.x, mask & within(top + down, rows), left, width, tiling)
            row_sums = _convolve(row_sums, line, _read_taps(weight, strides.weight, tap, width, tiling), width)
        sums: tl.tuple = (row_sums,)
    else:
        sums = ()
        filters: tl.tuple = ()
        for _ in tl.static_range(height.BLOCK):
            sums += (row_sums,)
        for i in tl.static_range((height.BLOCK - 1) * height.STRIDE + height.TAPS):
            present = mask & within(top + i * height.DILATION, rows)
            line = _read_line(x + row_stride * (i * height.DILATION), strides.x, present, left, width, tiling)
            if i < height.TAPS:
                filters += (_read_taps(weight, strides.weight, i, width, tiling),)
            updated: tl.tuple = ()
            for row in tl.static_range(height.BLOCK):
                if (i >= row * height.STRIDE) & (i < row * height.STRIDE + height.TAPS):
                    updated += (_convolve(sums[row], line, filters[i - row * height.STRIDE], width),)
                else:
                    updated += (sums[row],)
            sums = updated

    rows_left = decode(height.outputs, tiling.INDEX) - place.row
    columns_left = decode(width.outputs, tiling.INDEX) - place.column
    for row in tl.static_range(height.BLOCK):
        for column in tl.static_range(width.BLOCK):
            y, wanted = sums[row][column], mask & (rows_left > row) & (columns_left > column)
            if tensors.post_add is not None:
                addend = _locate(tensors.post_add, strides.post_add, place, row, column, tiling)
                y += tl.load(addend, wanted).to(tiling.DTYPE)
            tl.store(_locate(tensors.y, strides.y, place, row, column, tiling), activate(y, activation), wanted)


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
def _place(tiling: Tiling, height: Sweep, width: Sweep) -> Place:
    """Of each thread's first output."""
    rest = tl.program_id(0).to(tiling.INDEX) * tiling.BLOCK + tl.arange(0, tiling.BLOCK)
    if not tiling.PLANAR:
        rest, channel = divide(rest, tiling.CHANNELS)
    rest, column = divide(rest, decode(width.blocks, tiling.INDEX))
    rest, row = divide(rest, decode(height.blocks, tiling.INDEX))
    if tiling.PLANAR:
        rest, channel = divide(rest, tiling.CHANNELS)
    return Place(rest, channel, row * height.BLOCK, column * width.BLOCK)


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
    x: tl.tensor, strides: tl.tuple, mask: tl.tensor, left: tl.tensor, width: Sweep, tiling: Tiling
) -> tl.tuple:
    line: tl.tuple = ()
    for i in tl.static_range((width.BLOCK - 1) * width.STRIDE + width.TAPS):
        present = mask & within(left + i * width.DILATION, decode(width.size, tiling.INDEX))
        pointer = x + decode(strides[3], tiling.INDEX) * (i * width.DILATION)
        line += (tl.load(pointer, present, other=0.0).to(tiling.DTYPE),)
    return line


@triton.jit
def _read_taps(weight: tl.tensor, strides: tl.tuple, row: tl.tensor, width: Sweep, tiling: Tiling) -> tl.tuple:
    taps: tl.tuple = ()
    for i in tl.static_range(width.TAPS):
        taps += (tl.load(weight + _offset(Place(0, 0, row, i), strides, tiling)).to(tiling.DTYPE),)
    return taps


@triton.jit
def _convolve(sums: tl.tuple, line: tl.tuple, taps: tl.tuple, width: Sweep) -> tl.tuple:
    results: tl.tuple = ()
    for i in tl.static_range(width.BLOCK):
        total = sums[i]
        for tap in tl.static_range(width.TAPS):
            total += line[i * width.STRIDE + tap] * taps[tap]
        results += (total,)
    return results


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
        if self._taps <= 9:
            return self._config(4, 2, 4)
        return self._config(4, 1, 7 if self.convolution.width.outputs % 7 == 0 else 8)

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
                tritonops_pack_filters, (cdiv(channels, _PACK_BLOCK.value), self._taps),
                Operands(weight=views["weight"], y=packed), self._strides("weight", views["weight"]),
                tl.constexpr(width.taps), tiling, warps=4, dependent=True,
            )  # fmt: skip
            views["weight"] = packed.permute((3, 2, 0, 1))
        strides = Operands(**{role: self._strides(role, view) for role, view in views.items()})
        schedule.launch(
            tritonops_depthwise_conv, cdiv(count, block), Operands(**views), strides, tiling,
            _sweep(height, config["rows"]), _sweep(width, config["cols"]), Activate.of(self.activation, self._compute),
            warps=config["warps"], dependent=True,
        )  # fmt: skip

    def _config(self, lanes: int, rows: int, cols: int, packed: bool = True) -> Config:
        """A thread takes `rows` by `cols` pixels of `lanes` channels, or as much of that as this call can share."""
        height, width = self.convolution.height, self.convolution.width
        rows, cols = _shared(height, rows), _shared(width, cols)
        while cols > 1 and _inputs(width, cols) + width.taps > _MOST_LOADS:
            cols //= 2
        while rows > 1 and _inputs(height, rows) * _inputs(width, cols) + self._taps > _MOST_LOADS:
            rows //= 2  # a single row loops over the window's
        if not self._is_planar:
            lanes = math.gcd(lanes, self._vector)
        if self._compute == torch.float64 or width.taps > 16:
            lanes = 1
        weight = self.convolution.views["weight"]
        packed = packed and not self._is_planar and weight.strides[0] != 1 and weight.numel <= 2**18
        packed = packed and self._taps < 2**16  # one program each along the grid's second axis
        return Config.of("depthwise", lanes=lanes, rows=rows, cols=cols, packed=int(packed), warps=4)

    def _strides(self, role: str, view: View) -> tuple[Any, ...]:
        """Those that only the model decides are compiled in, and become part of the instructions that load."""
        channels = None if self._is_planar else view.shape[1]
        return tuple(
            number(n, role == "weight" or known(n == 1) or known(n == channels), self._vector) for n in view.strides
        )

    @property
    def _taps(self) -> int:
        return self.convolution.height.taps * self.convolution.width.taps

    @property
    def _is_planar(self) -> bool:
        x = self.convolution.views["x"]
        return x.shape[1] == 1 or any(0 < example(stride) < example(x.strides[1]) for stride in x.strides[2:])

    @property
    def _compute(self) -> torch.dtype:
        return accumulator(*(view.dtype for view in self.convolution.views.values()))

    @property
    def _vector(self) -> int:
        """The channels that one access can take, in both the input and the result."""
        x, y = self.convolution.views["x"], self.convolution.views["y"]
        scattered = any(view.misalignment or not known(view.strides[1] == 1) for view in (x, y))
        if self._is_planar or scattered or x.shape[1] != y.shape[1]:
            return 1
        return common_factor(
            x.vector, x.shape[1], *(n for view in (x, y) for n in (view.vector, view.strides[0], *view.strides[2:]))
        )


def _shared(side: Side, block: int) -> int:
    """Outputs are worth taking together only where their windows overlap."""
    return min(block, ceil_pow2(side.outputs)) if side.dilation == 1 and side.stride <= side.taps else 1


def _inputs(side: Side, block: int) -> int:
    return (block - 1) * side.stride + side.taps


def _sweep(side: Side, block: int) -> Sweep:
    known = constants(BEFORE=side.before, TAPS=side.taps, STRIDE=side.stride, DILATION=side.dilation, BLOCK=block)
    return Sweep(number(side.size), number(side.outputs), number(cdiv(side.outputs, block)), **known)
