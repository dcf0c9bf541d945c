"""Max unpooling: zeros, then a scatter. Indices may point anywhere, so the two cannot share a launch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from ..._core.geometry import View, cdiv
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.axes import Constant, Number, Step, constants, decode, dim_of, index_type, number, offset, steps
from ..common.ordering import await_previous

_CLEARED_BYTES = 16384  # by one program


class Tensors(NamedTuple):
    x: View | None
    indices: View | None
    y: View


class Walk(NamedTuple):
    x: tuple[Step, ...]  # the steps from an element's serial number to its offset
    indices: tuple[Step, ...]
    plane: tuple[Step, ...]  # likewise to the start of its plane in the result
    elements: Number
    plane_size: Number
    plane_stride: Number  # from one index to the next
    BLOCK: Constant
    INDEX: Constant
    DEPENDENT: Constant


@triton.jit
def tritonops_unpool_clear(tensors: Tensors, elements: Number, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    lanes, left = tl.arange(0, BLOCK), decode(elements, tl.int64) - first
    zeros = tl.full((BLOCK,), 0, tl.float32)
    await_previous(DEPENDENT)
    if left >= BLOCK:  # a mask that may end anywhere would rule out wide stores
        tl.store(tensors.y + first + lanes, zeros)
    else:
        tl.store(tensors.y + first + lanes, zeros, lanes < left)


@triton.jit
def tritonops_unpool_scatter(tensors: Tensors, walk: Walk) -> None:
    serial = tl.program_id(0).to(walk.INDEX) * walk.BLOCK + tl.arange(0, walk.BLOCK)
    elements = decode(walk.elements, walk.INDEX)
    # Clamped rather than masked: neighbouring threads then take neighbouring elements, as the stores need.
    valid, serial = serial < elements, tl.minimum(serial, elements - 1)
    await_previous(walk.DEPENDENT)
    value = tl.load(tensors.x + offset(serial, walk.x))
    index = tl.load(tensors.indices + offset(serial, walk.indices))
    target = offset(serial, walk.plane) + index.to(walk.INDEX) * decode(walk.plane_stride, walk.INDEX)
    inside = (index >= 0) & (index < decode(walk.plane_size, walk.INDEX))
    # Pooling gives the index -1 to a window that lies wholly in the padding.
    tl.device_assert(inside | (index == -1), "max_unpool: indices holds a value outside the result's plane")
    tl.store(tensors.y + target, value, valid & inside)


@dataclass(frozen=True)
class Unpooling:
    """`y` is dense, and its last `rank` dims are in row-major order."""

    x: View
    indices: View
    y: View
    rank: int
    sizes: Sizes

    def heuristic(self, target: Target) -> Config:
        return Config.of("scatter", block=512, warps=4)

    def candidates(self, target: Target) -> Iterator[Config]:
        for warps in (4, 8):
            for each in (1, 2, 4, 8):
                yield Config.of("scatter", block=32 * warps * each, warps=warps)

    def build(self, config: Config, schedule: Schedule) -> None:
        x, y, dependent = self.x, self.y, schedule.target.dependent_launch
        cleared = _CLEARED_BYTES // y.dtype.itemsize
        schedule.launch(
            tritonops_unpool_clear, cdiv(y.numel, cleared), Tensors(None, None, y), number(y.numel), cleared, dependent,
            warps=4, dependent=True,
        )  # fmt: skip
        planes = replace(y, strides=y.strides[: -self.rank] + (0,) * self.rank)
        views = {"x": x, "indices": self.indices, "plane": planes}
        dims = [dim_of(views, dim) for dim in sorted(range(len(x.shape)), key=y.strides.__getitem__)]
        walk = Walk(
            **{role: steps(dims, role) for role in views},
            elements=number(x.numel),
            plane_size=number(math.prod(y.shape[-self.rank :])),
            plane_stride=number(y.strides[-1]),
            INDEX=index_type((x, self.indices, y)),
            **constants(BLOCK=config["block"], DEPENDENT=dependent),
        )
        programs, tensors, warps = cdiv(x.numel, config["block"]), Tensors(x, self.indices, y), config["warps"]
        schedule.launch(tritonops_unpool_scatter, programs, tensors, walk, warps=warps, dependent=True, asserts=True)
