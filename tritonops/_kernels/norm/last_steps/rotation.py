"""The rotary embedding, as a last step: `y * cos + rotate_half(y) * sin`.

Tiles are cut where the halves of the rotated part meet. The two elements of a pair then lie in one thread, in the same
lane of two tiles or in neighbouring lanes of one, so nothing is loaded twice or exchanged between threads.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ...._core.geometry import cdiv
from ...common.axes import Constant, constants
from ..shared.formula import LastStep
from ..shared.tiles import Operands, Strides, Tile, Tiling, between, load, locate_coarse, store


class Span(NamedTuple):
    """The columns of one tile."""

    START: Constant
    END: Constant  # of its piece
    RAGGED: Constant  # whether it can reach past that


class RotationArgs(NamedTuple):
    spans: tuple[Span, ...]
    ROTATED: Constant  # how many of the tiles are; they come first
    INTERLEAVED: Constant
    BY_PAIR: Constant
    STEPS: Constant  # in which `streamed` covers the longest piece


@dataclass(frozen=True)
class Rotation(LastStep):
    size: int  # elements at the start of a row that are rotated
    interleaved: bool
    by_pair: bool  # whether cos and sin have one value for each pair, and not one for each element

    @property
    def least_cols(self) -> int:
        return 2

    def pieces(self, length: int) -> list[int]:
        rotated, rest = [self.size] if self.interleaved else [self.size // 2] * 2, int(length) - self.size
        return rotated + [rest] * (rest > 0)

    def argument(self, length: int, cols: int, step_cols: int | None) -> RotationArgs:
        pieces, spans = self.pieces(length), []
        for piece, end in zip(pieces, itertools.accumulate(pieces), strict=True):
            for at in range(0, step_cols or piece, cols):
                is_ragged = bool(piece % step_cols) if step_cols else at + cols > piece
                spans.append(Span(**constants(START=end - piece + at, END=end, RAGGED=is_ragged)))
        rotated = sum(span.END.value <= self.size for span in spans)
        steps = cdiv(max(pieces), step_cols) if step_cols else 1
        pairing = constants(INTERLEAVED=self.interleaved, BY_PAIR=self.by_pair)
        return RotationArgs(tuple(spans), **pairing, **constants(ROTATED=rotated, STEPS=steps))


@triton.jit
def tiles_by_pieces(tiling: Tiling, first: Tile, start: tl.tensor, rotation: RotationArgs) -> tl.tuple:
    """The tiles of each piece, from `start` columns into it."""
    return [between(tiling, first, first.start + start + span.START, span.END, span.RAGGED) for span in rotation.spans]


@triton.jit
def _load_angle(pointer: tl.tensor, strides: Strides, tiling: Tiling, tile: Tile, rotation: RotationArgs) -> tl.tensor:
    if rotation.INTERLEAVED & rotation.BY_PAIR & strides.has_cols:
        pointers, mask = locate_coarse(pointer, strides, tiling, tile, 2)
        value = tl.load(pointers, mask)
        value = tl.interleave(value, value)
    else:
        value = load(pointer, strides, tiling, tile)
    return value


@triton.jit
def load_angles(tensors: Operands, tiling: Tiling, tiles: tl.tuple, rotation: RotationArgs) -> tl.tuple:
    """The cosines and sines of each rotated tile. Where the halves share their angles, only those of the first."""
    cosines, sines = (), ()
    ARE_SHARED: tl.constexpr = rotation.BY_PAIR and not rotation.INTERLEAVED
    for k in tl.static_range(rotation.ROTATED // 2 if ARE_SHARED else rotation.ROTATED):
        cosines += (_load_angle(tensors.cos, tiling.strides.cos, tiling, tiles[k], rotation),)
        sines += (_load_angle(tensors.sin, tiling.strides.sin, tiling, tiles[k], rotation),)
    return cosines, sines


@triton.jit
def _rotate_half(ys: tl.tuple, k: tl.constexpr, rotation: RotationArgs) -> tl.tensor:
    """Tile `k`, with each pair (a, b) taken to (-b, a)."""
    if rotation.INTERLEAVED:
        a, b = tl.split(tl.reshape(ys[k], (ys[k].shape[0], ys[k].shape[1] // 2, 2)))
        swapped = tl.interleave(-b, a)
    elif k < rotation.ROTATED // 2:
        swapped = -ys[k + rotation.ROTATED // 2]
    else:
        swapped = ys[k - rotation.ROTATED // 2]
    return swapped


@triton.jit
def store_rotated(
    tensors: Operands, tiling: Tiling, tiles: tl.tuple, ys: tl.tuple, cosines: tl.tuple, sines: tl.tuple,
    rotation: RotationArgs,
) -> None:  # fmt: skip
    for k in tl.static_range(len(ys)):
        y = ys[k]
        if k < rotation.ROTATED:
            cos, sin = cosines[k % len(cosines)].to(y.dtype), sines[k % len(sines)].to(y.dtype)
            y = y * cos + _rotate_half(ys, k, rotation) * sin
        store(tensors.y, tiling.strides.y, tiling, tiles[k], y)
