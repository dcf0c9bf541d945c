"""Which tap a maximum's index names. As in torch, the first of equal maxima wins, and the last NaN.

Each function takes and returns pairs of values and indices. The index -1 marks a cell that has seen no tap yet.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def in_order(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """All of `earlier`'s taps come before `later`'s, so the indices need not be compared."""
    best, index = earlier
    value, its_index = later
    wins = (value > best) | (value != value) | (index < 0)
    return tl.where(wins, value, best), tl.where(wins, its_index, index)


@triton.jit
def in_any_order(cell: tl.tuple, other: tl.tuple) -> tl.tuple:
    best, index = cell
    value, its_index = other
    first_of_equals = (value == best) & ((index < 0) | ((its_index >= 0) & (its_index < index)))
    last_nan = (value != value) & ((best == best) | (its_index > index))
    wins = (value > best) | first_of_equals | last_nan
    return tl.where(wins, value, best), tl.where(wins, its_index, index)


@triton.jit
def across_lanes(cell: tl.tuple, best: tl.tensor, is_nan: tl.tensor) -> tl.tuple:
    """Along axis 1, given the largest value that is no NaN: whether there is a NaN, and the winner's index."""
    values, indices = cell
    last_nan = tl.max(tl.where(is_nan, indices, -1), 1, keep_dims=True)
    # As an unsigned number, -1 loses every comparison for the least.
    ties = tl.where(values == best, indices, -1).to(tl.uint64 if indices.dtype == tl.int64 else tl.uint32)
    return last_nan >= 0, tl.where(last_nan >= 0, last_nan, tl.min(ties, 1, keep_dims=True).to(indices.dtype))
