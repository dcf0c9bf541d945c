"""How many of its parameters a thread of `resident` can load along with its input."""

from __future__ import annotations

from ....._core.geometry import cdiv, clamp
from ....._core.symbolic import example, known
from ....common.space import Space, extent
from ...shared.formula import Formula
from ...shared.layout import Layout
from ...shared.tiles import ANGLES, INPUTS, PARAMETERS
from ..rows import is_strided

_DATA_REGISTERS = 88  # of a thread: with addresses and temporaries it stays under 128, so 16 warps fit a multiprocessor
_PROGRAM_DATA_REGISTERS = 1536  # of one lane of all its warps: three quarters of a multiprocessor's 2048
_REGISTER_BYTES = 4


def prefetched_chunks(space: Space, formula: Formula, layout: Layout, warps: int) -> int:
    """How many chunks' parameters fit in the registers that the input leaves."""
    elements = cdiv(layout.block_rows * layout.block_cols, 32 * warps)  # of one chunk, in one thread
    inputs, parameters, angles = (
        sum(_registers(space, role, elements) for role in roles if role in space.views)
        for roles in (INPUTS, PARAMETERS, ANGLES)
    )
    held = max(inputs, elements * formula.compute_dtype(space).itemsize // _REGISTER_BYTES)
    spare = min(_DATA_REGISTERS, _PROGRAM_DATA_REGISTERS // warps) - layout.chunks * held
    if angles:
        spare -= angles * cdiv(example(space.views["cos"].shape[-1]), layout.block_cols)
    return clamp(spare // max(parameters, 1), 0, layout.chunks)


def _registers(space: Space, role: str, elements: int) -> int:
    """That a thread needs for an operand of so many of the input's elements."""
    view, x = space.views[role], space.views["x"]
    if not any(dim.strides[role] for dim in space.reduced) and not is_strided(space):
        return 1
    inner = space.dims[0]
    run = inner.size if is_strided(space) else extent(space.reduced)
    in_vectors = example(run) % x.vector == 0 and not x.misalignment
    if in_vectors and inner.strides[role] == 0:
        return 2 * cdiv(elements, x.vector)  # a vector can straddle two values
    is_packed = in_vectors and known(inner.strides[role] == 1) and not view.misalignment
    each = view.dtype.itemsize if is_packed else max(_REGISTER_BYTES, view.dtype.itemsize)
    return elements * each // _REGISTER_BYTES
