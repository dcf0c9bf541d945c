"""Global response normalization's merge: each channel's magnitude, over the mean of its sample's."""

from __future__ import annotations

import triton
import triton.language as tl

from ...._core.geometry import cdiv, ceil_pow2, clamp
from ...._core.schedule import Schedule
from ...common.epilogue import value_of
from ...common.ordering import admit_next, await_previous
from ...common.space import Space, extent
from ..shared.formula import FormulaArgs
from ..shared.statistics import Parts, load_parts, merge_parts
from ..shared.tiles import Operands
from .moments import Partials

_TILE = 8192


@triton.jit
def _magnitudes(
    tensors: Operands, formula: FormulaArgs, parts: Parts, first: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    _, totals = load_parts(tensors, formula, parts, first + channel, channel < formula.CHANNELS)
    return tl.sqrt(merge_parts(totals, totals, formula, parts)[1])


@triton.jit
def tritonops_merge_response(
    tensors: Operands, formula: FormulaArgs, parts: Parts, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """One sample's `g / (mean(g) + eps)`, where `g` is each channel's L2 norm."""
    admit_next(DEPENDENT)
    await_previous(DEPENDENT)
    first, lane = tl.program_id(0).to(tl.int64) * formula.CHANNELS, tl.arange(0, BLOCK)[:, None]
    total = tl.full((BLOCK, 1), 0, formula.DTYPE)
    for start in range(0, formula.CHANNELS, BLOCK):
        total += _magnitudes(tensors, formula, parts, first, start + lane)
    scale = 1.0 / (tl.sum(total) / formula.CHANNELS + value_of(formula.eps, formula.DTYPE))
    for start in range(0, formula.CHANNELS, BLOCK):
        channel = start + lane
        magnitudes = total if BLOCK >= formula.CHANNELS else _magnitudes(tensors, formula, parts, first, channel)
        tl.store(tensors.var + first + channel, magnitudes * scale, channel < formula.CHANNELS)


def launch_merge(partials: Partials, space: Space, schedule: Schedule) -> None:
    channels, parts = partials.formula.channels or 1, partials.parts.BLOCK.value
    block, terms = min(ceil_pow2(channels), cdiv(_TILE, parts)), partials.formula.argument(space, schedule.target)
    tensors = Operands(var=space.views["var"], partial_var=space.views["partial_var"])
    arguments = (terms, partials.parts, *map(tl.constexpr, (block, schedule.target.dependent_launch)))
    samples, warps = extent(space.kept) // channels, clamp(block * parts // 256, 1, 16)
    schedule.launch(tritonops_merge_response, samples, tensors, *arguments, warps=warps, dependent=True)
