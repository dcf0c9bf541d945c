"""Max unpooling: zeros, then a scatter. Indices may point anywhere, so the two cannot share a launch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import triton
import triton.language as tl

from ..._core.geometry import View, cdiv
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..._core.windows import Windows
from ..common.dependent import await_previous
from .window_axes import Axis, Extent, Tensors, coordinates, decode, decode_extents, divisor, encode, index_dtype

_CLEARED_BYTES = 16384  # by one program


@triton.jit
def clear(t: Tensors, total: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    offsets, left = tl.arange(0, BLOCK), (total >> 2) - first
    zeros = tl.full((BLOCK,), 0, tl.float32)
    await_previous(OVERLAP)
    if left >= BLOCK:  # a mask that may end anywhere would rule out wide stores
        tl.store(t.y + first + offsets, zeros)
    else:
        tl.store(t.y + first + offsets, zeros, offsets < left)


@triton.jit
def scatter(
    t: Tensors, sizes: tl.tuple, extents: tl.tuple, BLOCK: tl.constexpr, INDEX: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    extents = decode_extents(extents, INDEX)
    total, plane, step = decode(sizes, INDEX)
    number = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    at = coordinates(tl.minimum(number, total - 1), extents)
    x, y, where = 0, 0, 0
    for a in tl.static_range(len(extents)):
        x, y, where = at[a] * extents[a].x + x, at[a] * extents[a].y + y, at[a] * extents[a].indices + where
    await_previous(OVERLAP)
    values, index = tl.load(t.x + x), tl.load(t.indices + where)
    tl.store(t.y + (y + index.to(INDEX) * step), values, (number < total) & (index >= 0) & (index < plane))


@dataclass(frozen=True)
class Unpooling:
    """`y` is dense, and its last `rank` dims are in row-major order."""

    x: View
    indices: View
    y: View
    rank: int
    tuning_sizes: Sizes

    def sizes(self) -> Sizes:
        return self.tuning_sizes

    def heuristic(self, target: Target) -> Config:
        return Config.of("scatter", block=512, warps=4)

    def candidates(self, target: Target) -> Iterator[Config]:
        for warps in (4, 8):
            for each in (1, 2, 4, 8):
                yield Config.of("scatter", block=32 * warps * each, warps=warps)

    def build(self, config: Config, schedule: Schedule) -> None:
        x, y, block = self.x, self.y, _CLEARED_BYTES // self.y.dtype.itemsize
        programs, overlap = cdiv(y.numel, block), schedule.target.overlaps_launches
        schedule.launch(clear, programs, Tensors(None, y), encode(y.numel), block, overlap, warps=4, overlapped=True)
        leading = len(x.shape) - self.rank
        axes = [
            Axis(Windows(n, n), x.strides[d], y.strides[d] if d < leading else 0, self.indices.strides[d], 0)
            for d, n in sorted(enumerate(x.shape), key=lambda pair: y.strides[pair[0]])
        ]
        t, plane = Tensors(x, y, self.indices), math.prod(y.shape[leading:])
        sizes = tuple(map(encode, (x.numel, plane, y.strides[-1])))
        arguments = (sizes, tuple(map(_extent, axes)), config["block"], index_dtype(t, axes), overlap)
        schedule.launch(scatter, cdiv(x.numel, config["block"]), t, *arguments, warps=config["warps"], overlapped=True)


def _extent(axis: Axis) -> Extent:
    magic, shift = divisor(axis.windows.size)
    used = {
        "blocks": axis.windows.size,
        "magic": magic,
        "shift": shift,
        "x": axis.x,
        "y": axis.y,
        "indices": axis.indices,
    }
    return Extent._make(encode(used.get(name, 0), name not in used) for name in Extent._fields)
