"""The layout in which Blackwell's block-scaled products read their scales, one byte each.

It is made of runs of 512 bytes, each for 128 rows by 4 blocks. Rows and blocks are padded to whole runs with zeros.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...._core.geometry import View
from ...._core.quantized import swizzled_sizes
from ...common.axes import Constant, Number, constants, decode, number
from ..shared.tiles import Operands, Tile, Tiling, offset_of

_PADDING_LANES = tl.constexpr(512)  # stores that a program makes at once to clear padded rows


class Swizzle(NamedTuple):
    rows: Number
    BLOCKS: Constant
    PADDED_BLOCKS: Constant
    STRIDE: Constant  # of the flat tensor
    UNIT: Constant  # bytes that one store can clear

    @classmethod
    def of(cls, rows: int, blocks: int, flat: View) -> Swizzle:
        blocks, stride = int(blocks), int(flat.strides[0])
        sizes = constants(BLOCKS=blocks, PADDED_BLOCKS=swizzled_sizes(1, blocks)[1], STRIDE=stride)
        return cls(number(rows), **sizes, UNIT=tl.constexpr(4 if stride == 1 and flat.misalignment % 4 == 0 else 1))


@triton.jit
def _locate(pointer: tl.tensor, row: tl.tensor, block: tl.tensor, swizzle: Swizzle) -> tl.tensor:
    of_row = (row >> 7) * (128 * swizzle.PADDED_BLOCKS) + (row & 31) * 16 + (row >> 5 & 3) * 4
    offset = of_row + ((block >> 2) * 512 + (block & 3))
    return pointer + (offset if swizzle.STRIDE == 1 else offset.to(tl.int64) * swizzle.STRIDE)


@triton.jit
def store_swizzled(
    tensors: Operands, tiling: Tiling, tile: Tile, block: tl.tensor, values: tl.tensor, END: tl.constexpr,
    swizzle: Swizzle,
) -> None:  # fmt: skip
    """The scales of a tile's rows, for the blocks before END. The strides of `scales` give each row's number."""
    row = offset_of(tiling.strides.scales, tiling, (tile.batch, tile.row, 0)) + tl.zeros_like(tile.row)
    mask = (tile.row < decode(tiling.rows, tiling.INDEX)) & (block < END)
    tl.store(_locate(tensors.scales, row, block, swizzle), values, mask)


@triton.jit
def clear_padding(tensors: Operands, tiling: Tiling, tile: Tile, swizzle: Swizzle) -> None:
    """Each program clears the padded blocks of its own rows, and a share of the padded rows."""
    if swizzle.BLOCKS < swizzle.PADDED_BLOCKS:
        padding = tl.arange(0, 4)[None, :] + swizzle.BLOCKS
        store_swizzled(tensors, tiling, tile, padding, 0, swizzle.PADDED_BLOCKS, swizzle)
    rows = decode(swizzle.rows, tiling.INDEX)
    UNITS: tl.constexpr = 128 * swizzle.PADDED_BLOCKS // swizzle.UNIT  # of the last 128 rows
    if (rows & 127) != 0:
        last = _locate(tensors.scales, rows >> 7 << 7, 0, swizzle)
        last = last.to(tl.pointer_type(tl.int32)) if swizzle.UNIT == 4 else last
        for share in range(tl.program_id(0), tl.cdiv(UNITS, _PADDING_LANES), tl.num_programs(0)):
            unit = tl.arange(0, _PADDING_LANES) + share * _PADDING_LANES
            byte = unit * swizzle.UNIT
            is_padding = (byte >> 4 & 31) + (byte >> 2 & 3) * 32 >= (rows & 127)
            tl.store(last + unit.to(tl.int64) * swizzle.STRIDE, 0, (unit < UNITS) & is_padding)
