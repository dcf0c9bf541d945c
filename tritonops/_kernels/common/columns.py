"""Between a tile with one row for each thread and the tuple of its columns. No data moves between threads."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def split_columns(tile: tl.tensor) -> tl.tuple:
    if tile.shape[1] == 1:
        columns = (tile,)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        even, odd, columns = split_columns(even), split_columns(odd), ()
        for i in tl.static_range(len(even)):
            columns += (even[i], odd[i])
    return columns


@triton.jit
def join_columns(columns: tl.tuple) -> tl.tensor:
    if len(columns) == 1:
        tile = columns[0]
    else:
        pairs = ()
        for i in tl.static_range(len(columns) // 2):
            pair = tl.join(columns[i], columns[i + len(columns) // 2])
            pairs += (tl.reshape(pair, (pair.shape[0], 2 * pair.shape[1])),)
        tile = join_columns(pairs)
    return tile
