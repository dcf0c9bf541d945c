"""Both passes of a split, a slab of whole reductions at a time, so that the second finds its input in L2.

The work is one list of programs: the first pass of a slab, beside the second pass of the slab before it. Either each
such stage is a launch, or the whole list is one, and programs draw their place in it from a counter. Those then wait
only for programs with earlier tickets, which have started and wait for none, so no order of scheduling can hang.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._core.geometry import cdiv
from ...._core.schedule import Schedule
from ...common.axes import Number, decode, number
from ...common.ordering import admit_next, await_previous
from ...common.space import Dim, collapse, extent
from ..shared.formula import FormulaArgs
from ..shared.layout import Layout
from ..shared.tiles import Operands, Tiling
from .apply import apply_tiles
from .merged import Merge
from .moments import Partials, take_partials

_ROLE = "partial_var"
_CLEARED = 1024  # counters, by one program


class Pass(NamedTuple):
    each: Number  # programs of one slab
    total: Number


@triton.jit
def tritonops_norm_slabs(
    tensors: Operands, measuring: Tiling, applying: Tiling, formula: FormulaArgs, merge: Merge, first: Pass,
    second: Pass, start: tl.tensor, PER_SPLIT: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`counters` holds the tickets drawn, and then how many programs have finished each slab's first pass."""
    firsts, seconds = decode(first.each, tl.int32), decode(second.each, tl.int32)
    await_previous(measuring.DEPENDENT)
    admit_next(measuring.DEPENDENT)
    if tensors.counters is None:  # a launch starts with the second pass, whose slab is still in L2
        item = decode(start, tl.int32) + tl.program_id(0)
        slab, place = item // (firsts + seconds), item % (firsts + seconds)
        is_first, place = place >= seconds, tl.where(place >= seconds, place - seconds, place)
    else:  # a stage starts with the first pass, so that it is over before any program waits for it
        item = tl.atomic_add(tensors.counters, 1, sem="relaxed")
        slab, place = item // (firsts + seconds), item % (firsts + seconds)
        is_first, place = place < firsts, tl.where(place < firsts, place, place - firsts)

    if is_first:
        if slab * firsts + place < decode(first.total, tl.int32):
            take_partials(tensors, measuring, formula, slab * firsts + place, PER_SPLIT, STAGES)
        if tensors.counters is not None:
            tl.debug_barrier()  # one thread signals for the whole program, so all must have stored first
            tl.atomic_add(tensors.counters + 1 + slab, 1, sem="release")
    elif (slab > 0) & ((slab - 1) * seconds + place < decode(second.total, tl.int32)):
        if tensors.counters is not None:
            while tl.atomic_add(tensors.counters + slab, 0, sem="acquire") < firsts:
                pass
        apply_tiles(tensors, applying, formula, merge, (slab - 1) * seconds + place, True)


@triton.jit
def tritonops_clear_counters(tensors: Operands, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(tensors.counters + index, 0, index < decode(count, tl.int32))


def _outermost(dims: Sequence[Dim]) -> tuple[int, int]:
    return next(((dim.size, dim.strides[_ROLE]) for dim in reversed(collapse(dims, [_ROLE]))), (1, 0))


def units(partials: Partials, applying: Layout) -> int:
    """Into how many runs of programs both passes fall alike, each with reductions of its own. 1 if they do not."""
    size, stride = _outermost(applying.batch)
    is_alike = _outermost(partials.layout.batch) == (size, stride * partials.parts.pitch.value)
    return size if is_alike and size * stride == extent(partials.space.kept) else 1


def launch(
    partials: Partials, applying: Layout, merge: Merge, per_slab: int, tickets: bool, schedule: Schedule
) -> None:
    """`per_slab` counts `units`."""
    count, layouts = units(partials, applying), (partials.layout, applying)
    firsts, seconds = (layout.programs // count * per_slab for layout in layouts)
    passes = [Pass(number(n), number(layout.programs)) for n, layout in zip((firsts, seconds), layouts, strict=True)]
    slabs, stage, tensors = cdiv(count, per_slab), firsts + seconds, Operands(**applying.views)
    left = applying.programs - (slabs - 1) * seconds  # of the last slab's second pass
    if tickets:
        counters = schedule.allocate((slabs + 2,), torch.int32)
        cleared = (Operands(counters=counters), number(counters.numel), tl.constexpr(_CLEARED))
        schedule.launch(tritonops_clear_counters, cdiv(counters.numel, _CLEARED), *cleared, warps=4)
        tensors, spans = tensors._replace(counters=counters), [(0, slabs * stage + firsts + left)]
    else:
        spans = [(seconds, firsts), *((slab * stage, stage) for slab in range(1, slabs)), (slabs * stage, left)]
    tilings = [layout.tiling(schedule, partials.warps) for layout in layouts]
    terms = partials.formula.argument(partials.space, schedule.target)
    for start, programs in spans:
        arguments = (*tilings, terms, merge, *passes, number(start), *partials.constants)
        schedule.launch(tritonops_norm_slabs, programs, tensors, *arguments, warps=partials.warps, dependent=True)
