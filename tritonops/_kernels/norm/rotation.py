"""The rotary embedding, as a step after the epilogue: `y * cos + turn(y) * sin`.

Tiles are cut where the halves of the rotated part meet. The two elements of a pair then lie in one thread, in the same
lane of two tiles or in neighbouring lanes of one, so turning them loads nothing twice and exchanges nothing.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._core.geometry import cdiv
from ..common.axes import constants
from .tiles import Operands, Strides, Tile, Tiling, between, load, locate_coarse


@dataclass(frozen=True)
class Rotation:
    size: int  # elements at the start of a row that are rotated
    interleaved: bool
    by_pair: bool  # whether cos and sin have one value for each pair, and not one for each element

    def pieces(self, length: int) -> list[int]:
        """The lengths of the parts of a row that have tiles of their own."""
        rotated = [self.size] if self.interleaved else [self.size // 2] * 2
        return rotated + [length - self.size] * (length > self.size)

    def argument(self, length: int, cols: int, step: int | None = None) -> Turn:
        """For tiles that cover the row, or else the first `step` columns of each piece."""
        pieces = self.pieces(length)
        spans = [
            Span(**constants(START=end - piece + at, END=end, RAGGED=bool(piece % step) if step else at + cols > piece))
            for piece, end in zip(pieces, itertools.accumulate(pieces), strict=True)
            for at in range(0, step or piece, cols)
        ]
        rotated = sum(span.END.value <= self.size for span in spans)
        return Turn(
            tuple(spans),
            **constants(ROTATED=rotated, STEPS=cdiv(max(pieces), step or length), INTERLEAVED=self.interleaved),
            BY_PAIR=tl.constexpr(self.by_pair),
        )


class Span(NamedTuple):
    """The columns of one tile."""

    START: Any
    END: Any  # of its piece
    RAGGED: Any


class Turn(NamedTuple):
    """A `Rotation` as kernels take it."""

    spans: Any
    ROTATED: Any  # how many of the tiles are; they come first
    STEPS: Any  # in which they cover the row
    INTERLEAVED: Any
    BY_PAIR: Any


@triton.jit
def by_pieces(tiling: Tiling, tile: Tile, cols: tl.tensor, turn: Turn) -> tl.tuple:
    """The tiles of each piece, from `cols` columns into it."""
    return [between(tiling, tile, tile.start + cols + span.START, span.END, span.RAGGED) for span in turn.spans]


@triton.jit
def _angle(pointer: tl.tensor, strides: Strides, tiling: Tiling, turn: Turn, tile: Tile) -> tl.tensor:
    if turn.INTERLEAVED & turn.BY_PAIR & strides.has_cols:
        pointers, mask = locate_coarse(pointer, strides, tiling, tile, 2)
        value = tl.load(pointers, mask)
        value = tl.interleave(value, value)
    else:
        value = load(pointer, strides, tiling, tile)
    return value


@triton.jit
def fetch_angles(tensors: Operands, tiling: Tiling, turn: Turn, tiles: tl.tuple) -> tl.tuple:
    """What `rotate` needs from memory. Where the halves share their angles, only those of the first."""
    cosines, sines = (), ()
    for k in tl.static_range(turn.ROTATED // 2 if turn.BY_PAIR and not turn.INTERLEAVED else turn.ROTATED):
        cosines += (_angle(tensors.cos, tiling.strides.cos, tiling, turn, tiles[k]),)
        sines += (_angle(tensors.sin, tiling.strides.sin, tiling, turn, tiles[k]),)
    return cosines, sines


@triton.jit
def _turned(ys: tl.tuple, k: tl.constexpr, turn: Turn) -> tl.tensor:
    """Tile `k`, with each pair (a, b) taken to (-b, a)."""
    if turn.INTERLEAVED:
        a, b = tl.split(tl.reshape(ys[k], (ys[k].shape[0], ys[k].shape[1] // 2, 2)))
        turned = tl.interleave(-b, a)
    elif k < turn.ROTATED // 2:
        turned = -ys[k + turn.ROTATED // 2]
    else:
        turned = ys[k - turn.ROTATED // 2]
    return turned


@triton.jit
def rotate(ys: tl.tuple, k: tl.constexpr, angles: tl.tuple, turn: Turn) -> tl.tensor:
    """Tile `k` of those that `by_pieces` gave."""
    y = ys[k]
    if k < turn.ROTATED:
        cos, sin = [values[k % len(values)].to(y.dtype) for values in angles]
        y = y * cos + _turned(ys, k, turn) * sin
    return y
