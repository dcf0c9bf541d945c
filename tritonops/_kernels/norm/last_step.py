"""What happens to a norm's result between the epilogue and memory. By default it is only stored.

A kind of last step is one file, such as rotation.py or quantization.py: a subclass of `LastStep`, and the device
functions that its `argument` names. Only `resident` and `streamed` take one, since only they hold whole rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._core.target import Target
from ..common.axes import Constant
from .tiles import Operands, Tile, Tiling, side_by_side, store


class LastStepArgs(NamedTuple):
    """A `LastStep` as kernels take it. The functions below show what each device function is given."""

    options: tuple[Any, ...] | None
    tiles: triton.JITFunction  # places the tiles of one step along a row
    load: triton.JITFunction  # loads what `store` needs, along with the parameters
    store: triton.JITFunction  # stores tiles of the result
    reduce_peaks: triton.JITFunction | None  # stands in for `load` where `streamed` must first find each row's peak
    STEPS: Constant  # in which the tiles of `streamed` cover a row; 0 if they simply lie side by side
    BY_TILE: Constant  # whether a tile can be stored before the next is computed


@triton.jit
def row_tiles(tiling: Tiling, first: Tile, start: tl.tensor, RAGGED: tl.constexpr, options: tl.tuple) -> tl.tuple:
    return side_by_side(tiling, first, start, RAGGED)


@triton.jit
def load_nothing(tensors: Operands, tiling: Tiling, tiles: tl.tuple, options: tl.tuple) -> tl.tensor:
    return 0.0  # Triton 3.6 cannot return None


@triton.jit
def store_plain(
    tensors: Operands, tiling: Tiling, tiles: tl.tuple, ys: tl.tuple, FIRST: tl.constexpr, loaded: tl.tensor,
    options: tl.tuple,
) -> None:  # fmt: skip
    """`ys` are the results so far, of which those from FIRST on are not stored yet."""
    for k in tl.static_range(FIRST, len(ys)):
        store(tensors.y, tiling.strides.y, tiling, tiles[k], ys[k])


@dataclass(frozen=True)
class LastStep:
    @property
    def least_cols(self) -> int:
        """The narrowest tile that holds all the elements which the step needs together."""
        return 1

    def pieces(self, length: int) -> list[int]:
        """The lengths of the parts of a row that have tiles of their own."""
        return [length]

    def argument(self, target: Target, length: int, cols: int, step_cols: int | None = None) -> LastStepArgs:
        """For tiles of `cols` columns that cover a row, or that walk each of its pieces `step_cols` at a time."""
        return LastStepArgs(None, row_tiles, load_nothing, store_plain, None, tl.constexpr(0), tl.constexpr(True))


PLAIN = LastStep()
