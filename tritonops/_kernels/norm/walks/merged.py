"""Merges the first pass's partial results inside the second, which saves the launch between them.

Every program repeats the merge for the reductions that its own tile meets, so this pays only while those are few.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...._core.geometry import cdiv, ceil_pow2
from ...._core.symbolic import example, is_symbolic, known
from ...common.axes import Constant, Number, constants, decode, number
from ...common.epilogue import value_of
from ...common.space import collapse, extent
from ..shared.formula import Formula, FormulaArgs, rstd_of
from ..shared.layout import Layout
from ..shared.statistics import Parts, load_parts, merge_parts
from ..shared.tiles import Operands, Tile, Tiling, offset_of

SHARE = 4  # elements of the input that a program should have for each partial result that it merges
LEAST_SHARE = 3  # the same, where slabs depend on the merge and would save a whole read
_ALWAYS = 256  # partial results that any program can merge


class Merge(NamedTuple):
    parts: Parts
    along: Number  # reductions that all the columns meet
    GROUPS: Constant  # reductions that a tile's columns can meet; 0 if they all lie in one
    WRAPS: Constant  # whether a tile's columns can come to the first of those again


def plan(layout: Layout, formula: Formula, parts: Parts, share: int) -> Merge | None:
    """None where a launch of its own merges for less."""
    strides, groups, wraps = layout.strides.partial_var, 0, False
    along = None
    if strides.has_rows and (strides.has_cols or layout.stack > 1):
        return None
    if strides.has_cols:
        dims = collapse(layout.cols, ["partial_var"])
        if is_symbolic(*(dim.size for dim in dims[:2] if dim is dims[0] or dim.strides["partial_var"])):
            return None
        width = 1 if dims[0].strides["partial_var"] else dims.pop(0).size
        along, *beyond = dims
        if not known(along.strides["partial_var"] == 1) or any(dim.strides["partial_var"] for dim in beyond):
            return None
        met = cdiv(layout.block_cols - 1, width) + 1 if layout.block_cols % width else layout.block_cols // width
        groups, wraps = ceil_pow2(along.size if beyond else min(met, along.size)), bool(beyond)
    reductions = groups or (layout.block_rows if strides.has_rows else 1)
    if formula.channels:
        if strides.has_rows or (along and formula.channels % along.size):  # a tile could meet several samples
            return None
        reductions += ceil_pow2(formula.channels) // 4  # these are only added up
    elements = min(layout.block_rows * layout.stack, example(extent(layout.rows))) * layout.block_cols
    if reductions * parts.BLOCK.value > (max(_ALWAYS, elements // share) if reductions > 1 else _ALWAYS):
        return None
    met_by_all = number(along.size, along.fixed) if along else number(0)
    return Merge(parts, met_by_all, **constants(GROUPS=groups, WRAPS=wraps))


@triton.jit
def _first_group(tiling: Tiling, merge: Merge, tile: Tile) -> tl.tensor:
    return offset_of(tiling.strides.partial_var, tiling, (tile.batch, tile.row, tile.start * (not merge.WRAPS)))


@triton.jit
def _groups(tiling: Tiling, merge: Merge, tile: Tile) -> tl.tuple:
    """The reductions that a tile meets, and which of them it may read."""
    group = _first_group(tiling, merge, tile)
    end = decode(merge.parts.groups, tiling.INDEX)
    if merge.GROUPS > 0:  # those of the next sample may not have had their first pass
        end = group - group % decode(merge.along, tiling.INDEX) + decode(merge.along, tiling.INDEX)
        group += tl.arange(0, merge.GROUPS)[:, None]
    return group, group < end


@triton.jit
def load_partials(tensors: Operands, tiling: Tiling, formula: FormulaArgs, merge: Merge, tile: Tile) -> tl.tuple:
    """What `statistics_of` needs from memory."""
    sample = 0.0
    if formula.CHANNELS is not None:
        channel = tl.arange(0, triton.next_power_of_2(formula.CHANNELS))[:, None]
        first = _first_group(tiling, merge, tile) // formula.CHANNELS * formula.CHANNELS
        _, sample = load_parts(tensors, formula, merge.parts, first + channel, channel < formula.CHANNELS)
    group, exists = _groups(tiling, merge, tile)
    means, totals = load_parts(tensors, formula, merge.parts, group, exists)
    return means, totals, sample


@triton.jit
def statistics_of(
    tensors: Operands, tiling: Tiling, formula: FormulaArgs, merge: Merge, tile: Tile, partials: tl.tuple
) -> tl.tuple:
    """Mean and rstd, if they are the same for all columns. Otherwise the statistics are left in memory.

    If they were returned in registers, Triton would give the merge the input tile's layout, and every thread would
    repeat most of it.
    Programs that meet the same reduction store the same bits.
    """
    means, totals, sample = partials
    mean, var = merge_parts(means, totals, formula, merge.parts)
    if formula.CHANNELS is not None:
        _, energies = merge_parts(sample, sample, formula, merge.parts)
        average = tl.sum(tl.sqrt(energies)) / formula.CHANNELS
        var = tl.sqrt(var) / (average + value_of(formula.eps, formula.DTYPE))
    rstd = rstd_of(var, formula)
    if merge.GROUPS > 0:
        group, exists = _groups(tiling, merge, tile)
        if tensors.mean is not None:
            tl.store(tensors.mean + group, mean, exists)
        tl.store(tensors.var + group, var, exists)
        tl.debug_barrier()
        mean, rstd = 0.0, 1.0
    elif not tiling.strides.partial_var.has_rows:
        mean, rstd = tl.sum(mean), tl.sum(rstd)  # as scalars, which have no layout to convert
    return mean, rstd
