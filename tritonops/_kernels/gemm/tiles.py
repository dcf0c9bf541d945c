"""The configuration space of the matrix product, and the model that picks from it untuned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2
from ..._core.target import Target

_LEAST = 16  # of a tile's sides, for `tl.dot`
_SCRATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class Shape:
    batch: int
    rows: int
    cols: int
    depth: int
    itemsize: int  # of what is multiplied
    tensor_cores: bool
    vectorized: bool  # whether both operands come in 128-bit loads
    has_prologue: bool
    has_norm: bool
    summed: bool  # whether each tile also sums its columns, for which it must be finished whole

    @property
    def is_fused(self) -> bool:
        """Such steps take about a third more registers."""
        return self.has_prologue or self.has_norm or self.summed


@dataclass(frozen=True)
class Tile:
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    splits: int = 1  # programs that share the depth, and leave partial sums for a second launch
    persistent: int = 0  # if not 0, this many programs for each multiprocessor share out all the tiles

    @property
    def is_halved(self) -> bool:
        """Whether it is finished in two halves, since the epilogue of the whole would not fit in the registers."""
        return self.rows * self.cols > 128 * 128

    def programs(self, shape: Shape) -> int:
        return shape.batch * cdiv(shape.rows, self.rows) * cdiv(shape.cols, self.cols) * self.splits

    def steps(self, shape: Shape) -> int:
        return cdiv(shape.depth, self.depth * self.splits)

    def shared_memory(self, shape: Shape) -> int:
        return self.stages * (self.rows + self.cols) * self.depth * shape.itemsize


# Depths are for two-byte elements.
_STREAMED = (
    Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 3), Tile(256, 128, 64, 8, 4), Tile(128, 128, 64, 8, 3),
    Tile(128, 128, 64, 4, 3), Tile(128, 128, 64, 8, 5), Tile(128, 128, 32, 4, 4), Tile(256, 64, 64, 8, 3),
    Tile(128, 64, 64, 4, 3), Tile(128, 64, 32, 4, 4), Tile(64, 128, 64, 4, 4), Tile(64, 64, 64, 4, 4),
    Tile(64, 32, 128, 4, 4),
)  # fmt: skip
# Beside a norm, memory limits the product. Small tiles let one program load during another's epilogue.
_FUSED = (Tile(64, 128, 64, 4, 3), Tile(128, 32, 64, 4, 3))
_PERSISTENT = (
    Tile(128, 256, 64, 8, 4, 1, 1), Tile(128, 256, 64, 8, 3, 1, 1), Tile(128, 128, 64, 8, 5, 1, 1),
    Tile(128, 128, 32, 4, 4, 1, 2), Tile(128, 64, 64, 4, 3, 1, 2),
)  # fmt: skip
# With few rows the product is bound by reading the other operand, so what counts is bytes in flight.
_SKINNY = (
    Tile(32, 16, 256, 2, 5), Tile(32, 32, 256, 4, 5), Tile(32, 32, 128, 2, 6), Tile(32, 64, 256, 4, 4),
    Tile(32, 64, 128, 4, 4), Tile(32, 64, 64, 4, 6), Tile(32, 128, 128, 4, 4),
)  # fmt: skip
# Element by element, each load in flight holds registers for its address and its value.
_GATHERED = (
    Tile(128, 128, 32, 8, 2), Tile(128, 64, 32, 8, 2), Tile(128, 64, 16, 4, 2), Tile(256, 64, 16, 8, 2),
    Tile(64, 128, 32, 8, 2), Tile(64, 64, 32, 4, 2), Tile(64, 64, 16, 4, 2), Tile(32, 32, 32, 4, 2),
)  # fmt: skip
# Without tensor cores a step is unrolled into one instruction for each product.
_SCALAR = (
    Tile(128, 128, 32, 8, 3), Tile(128, 64, 32, 8, 3), Tile(128, 64, 32, 4, 3), Tile(64, 128, 32, 4, 3),
    Tile(64, 64, 32, 4, 3), Tile(64, 32, 64, 4, 3), Tile(32, 64, 64, 4, 3), Tile(32, 32, 64, 4, 3),
)  # fmt: skip


def _family(shape: Shape) -> tuple[Tile, ...]:
    if shape.itemsize == 8:
        return _SCALAR[4:] if shape.vectorized else _SCALAR[-1:]
    if not shape.tensor_cores:
        return _SCALAR if shape.vectorized else _SCALAR[1:2] + _SCALAR[4:]
    if not shape.vectorized:
        return _GATHERED
    return _SKINNY if shape.rows <= 32 else _STREAMED + _FUSED if shape.is_fused else _STREAMED


def _fitted(tile: Tile, shape: Shape, target: Target) -> Tile:
    """No larger than the product needs, nor than shared memory holds."""
    rows = clamp(ceil_pow2(shape.rows), _LEAST, tile.rows)
    cols = clamp(ceil_pow2(shape.cols), _LEAST, tile.cols)
    depth = max(_LEAST, min(ceil_pow2(shape.depth), tile.depth * 2 // shape.itemsize))
    if depth > 32 and shape.depth % depth == depth // 2 and shape.depth < 4 * depth:
        depth //= 2
    if shape.is_fused and shape.vectorized and shape.depth * shape.itemsize <= 256:  # too short for a pipeline to pay
        depth = max(_LEAST, ceil_pow2(shape.depth))
    warps = min(tile.warps, 4 if rows * cols < 128 * (128 if shape.is_fused else 64) else 8)
    stages = min(tile.stages, max(1 if shape.is_fused else 2, cdiv(shape.depth, depth)))
    tile = Tile(rows, cols, depth, warps, stages)
    while tile.stages > 2 and tile.shared_memory(shape) > target.shared_memory:
        tile = replace(tile, stages=tile.stages - 1)
    return tile


def _splits(tile: Tile, shape: Shape, target: Target) -> int:
    """As many as there are idle multiprocessors for, within the scratch that a call may take."""
    partial_bytes = shape.batch * shape.rows * shape.cols * max(4, shape.itemsize)
    idle = target.multiprocessors // tile.programs(shape)
    return floor_pow2(min(idle, tile.steps(shape) // 4, _SCRATCH_BYTES // partial_bytes))


def candidates(shape: Shape, target: Target) -> Iterator[Tile]:
    for tile in dict.fromkeys(_fitted(tile, shape, target) for tile in _family(shape)):
        if tile.shared_memory(shape) <= target.shared_memory and not (shape.summed and tile.is_halved):
            yield tile
            if not shape.summed and (splits := _splits(tile, shape, target)) > 1:
                yield replace(tile, splits=splits)
    if _family(shape)[0] is _STREAMED[0] and not shape.summed:
        for tile in _PERSISTENT:
            fits = tile.persistent * (tile.shared_memory(shape) + 2**15) <= target.shared_memory
            suits = fits and shape.itemsize == 2 and shape.cols >= tile.cols
            if suits and tile.programs(shape) > tile.persistent * target.multiprocessors:
                yield tile


def _cycles(tile: Tile, shape: Shape, target: Target) -> float:
    """A rough time: the busiest multiprocessor's programs, each bound by arithmetic or by loads."""
    rate = 8192 / shape.itemsize if shape.tensor_cores else 128
    loads = tile.rows * (1 + shape.has_prologue) + tile.cols  # a prologue takes its operand through the registers
    step = max(tile.rows * tile.cols / rate, loads * shape.itemsize / 48) * tile.depth
    held = tile.rows * tile.cols * (4 if shape.is_fused else 3) // 3
    ends = 1500 + held / 8  # filling the pipeline, and the epilogue
    turns = cdiv(tile.programs(shape), target.multiprocessors)
    resident = clamp(min(target.shared_memory // tile.shared_memory(shape), 2**15 // held), 1, turns)
    setup = 200 * shape.is_fused  # instructions for addresses and parameters, which no other program can hide
    return turns * (tile.steps(shape) * step + setup + ends / resident) + 3000 * (tile.splits > 1)


def heuristic(shape: Shape, target: Target) -> Tile:
    plain = [tile for tile in candidates(shape, target) if not tile.persistent]
    if shape.is_fused:  # with more than 64 sums in a thread, the steps would spill
        plain = [tile for tile in plain if tile.rows * tile.cols <= 64 * 32 * tile.warps]
    return min(plain, key=lambda tile: _cycles(tile, shape, target))
