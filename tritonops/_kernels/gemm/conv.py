"""Convolution as a matrix product whose left operand is read straight from the image.

A row of that operand is an output pixel, and its depth is the channels and taps under that pixel's window. Both are
plain strided axes, so all that a convolution adds to the product is the mask for its padding.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from ..._core.geometry import View
from ..._core.symbolic import known
from ..._core.windows import Windows
from ..common.axes import (
    Constant,
    Number,
    Step,
    constants,
    decode,
    dim_of,
    divide,
    number,
    offset,
    steps,
    stride_of,
    within,
)
from ..common.space import Dim
from .fusions import PROLOGUE, parts_samples


@dataclass(frozen=True)
class Convolution:
    views: Mapping[str, View]  # by role, all 4-D: the prologue's in the shape of "x", the epilogue's in that of "y"
    height: Windows
    width: Windows
    groups: int

    @property
    def is_padded(self) -> bool:
        return self.height.is_ragged or self.width.is_ragged

    @property
    def flops(self) -> int:
        return 2 * self.views["y"].numel * self.views["weight"].shape[1] * self.height.kernel * self.width.kernel

    @property
    def reach(self) -> int:
        """Bounds every coordinate, and every offset into the padding, that a kernel computes."""
        x = self.views["x"]
        sides = zip((self.height, self.width), x.strides[2:], strict=True)
        return x.span + sum((side.end + 2 * side.before) * (stride or 1) for side, stride in sides)

    def axes(self) -> tuple[list[Dim], list[Dim], list[Dim], list[Dim]]:
        """The product's batch, rows, columns and depth, each from its innermost dim outwards."""
        x, weight = self.views["x"], self.views["weight"]
        inputs = {role: view.strides for role, view in self.views.items() if role in ("x", *PROLOGUE)}
        outputs = {role: view for role, view in self.views.items() if role not in ("weight", *inputs)}
        filters, channels = weight.shape[0] // self.groups, weight.shape[1]

        def in_inputs(d: int, step: int) -> dict[str, int]:
            return {role: step * strides[d] for role, strides in inputs.items()}

        def output(d: int, step: int, in_weight: int = 0) -> Dim:
            dim = dim_of(outputs, d, fixed=d == 1)
            return replace(dim, strides={**dim.strides, **in_inputs(d, step), "weight": in_weight})

        def summed(d: int, step: int, down: int = 0, right: int = 0) -> Dim:
            strides = in_inputs(d, step) | {"weight": weight.strides[d], "down": down, "right": right}
            return Dim(weight.shape[d], strides, fixed=True, reduced=True)

        cols, group = output(1, 0, weight.strides[0]).split(filters)
        group = replace(group, strides={**group.strides, **in_inputs(1, channels)})
        pixels, samples = [output(3, self.width.stride), output(2, self.height.stride)], output(0, 1)
        taps = [
            summed(3, self.width.dilation, right=self.width.dilation),
            summed(2, self.height.dilation, down=self.height.dilation),
        ]
        # With the channels innermost a step along the depth stays within one tap, and needs one mask a pixel.
        inside = known(x.strides[1] == 1) or (channels % 32 == 0 and self.is_padded)
        depth = [summed(1, 1), *taps] if inside else [*taps, summed(1, 1)]
        if parts_samples(samples):
            return [group, samples], pixels, [cols], depth
        return [group], [*pixels, samples], [cols], depth

    def window(self, unit: int) -> Window:
        """`unit` is the input's vector."""
        x, depth = self.views["x"], self.axes()[3]

        def edge(side: Windows, stride: int, role: str) -> Edge:
            return Edge(
                size=number(side.size),
                outputs=number(side.count),
                x_stride=stride_of(stride, unit),
                taps=steps(depth, role),
                **constants(STRIDE=side.stride, BEFORE=side.before),
            )

        height, width = edge(self.height, x.strides[2], "down"), edge(self.width, x.strides[3], "right")
        return Window(height, width, number(x.strides[0], unit=unit))


class Edge(NamedTuple):
    """The windows along the height or the width."""

    size: Number
    outputs: Number
    x_stride: Number
    taps: tuple[Step, ...]  # from a place along the depth to its distance from the window's corner
    STRIDE: Constant
    BEFORE: Constant


class Window(NamedTuple):
    height: Edge
    width: Edge
    x_stride: Number  # between images


@triton.jit
def corner(pixel: tl.tensor, window: Window) -> tl.tuple:
    """The offset, row and column of each output pixel's first tap, which may lie in the padding."""
    rest, column = divide(pixel, decode(window.width.outputs, pixel.dtype))
    image, row = divide(rest, decode(window.height.outputs, pixel.dtype))
    top = row * window.height.STRIDE - window.height.BEFORE
    left = column * window.width.STRIDE - window.width.BEFORE
    start = image * decode(window.x_stride, pixel.dtype) + top * decode(window.height.x_stride, pixel.dtype)
    return start + left * decode(window.width.x_stride, pixel.dtype), top, left


@triton.jit
def in_image(top: tl.tensor, left: tl.tensor, depth: tl.tensor, window: Window) -> tl.tensor:
    row, column = top + offset(depth, window.height.taps), left + offset(depth, window.width.taps)
    return within(row, decode(window.height.size, top.dtype)) & within(column, decode(window.width.size, top.dtype))
