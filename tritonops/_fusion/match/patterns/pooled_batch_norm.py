"""An inference batch norm in front of a pool, as the pool's `(input - mean) * scale + bias`."""

from __future__ import annotations

from collections.abc import Iterator

from ...graph import calls
from ...graph.biases import is_bias
from ...graph.derived import aten, cast, derive, per_channel
from ...graph.metadata import Operand, accumulating, is_float_tensor, is_number, value
from .. import operands
from ..match import Declined, Match
from ..rules import Stage, grows
from .direct import torch_call
from .prologue import as_loaded, has_room


@grows(Stage.PROLOGUE)
def batch_norm(pool: Match) -> Iterator[Match]:
    if pool.op not in calls.POOLS or not has_room(pool) or not pool.takes("pre_add"):
        return
    pool = operands.unrounded(pool)
    if (norm := _inference_batch_norm(pool)) is None:
        return
    x, given, dtype = norm.input, norm.arguments, accumulating(norm.input)
    rstd = derive(aten.rsqrt.default, derive(aten.add.Tensor, cast(given["running_var"], dtype), given["eps"]))
    scale = operands.combined(aten.mul.Tensor, norm, given["weight"], rstd)
    centre: Operand = derive(aten.neg.default, cast(given["running_mean"], dtype))
    bias = None if given["bias"] is None else per_channel(given["bias"], value(x).dim())
    match = pool.before(norm.anchor, "batch_norm", input=x, pre_add=bias)
    yield from as_loaded(_centred(match, centre, scale))
    if is_bias(x):  # a convolution promises no order for its sum, so its bias may meet the mean first
        convolution, term = x.args
        centre = operands.combined(aten.add.Tensor, norm, derive(aten.flatten.using_ints, term), centre)
        yield _centred(match.having(x, input=convolution), centre, scale)


def _centred(match: Match, centre: Operand, scale: Operand) -> Match:
    """The two vectors are rows of one tensor, so that Inductor computes them in one launch."""
    both, rank = derive(aten.stack.default, [centre, scale]), value(match.input).dim()
    pre_bias, pre_mul = (per_channel(derive(aten.select.int, both, 0, row), rank) for row in (0, 1))
    return match.having(pre_bias=pre_bias, pre_mul=pre_mul)


def _inference_batch_norm(pool: Match) -> Match | None:
    try:
        norm = torch_call(pool.input) if calls.name_of(pool.input) == "batch_norm" else None
    except Declined:
        return None
    if norm is None or norm.arguments["training"] is not False or not is_number(norm.arguments["eps"]):
        return None
    return norm if is_float_tensor(norm.input) else None
