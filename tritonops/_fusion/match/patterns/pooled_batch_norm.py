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

    def by_channel(vector: Operand) -> Operand:
        return per_channel(vector, value(x).dim())

    scale: Operand = derive(
        aten.rsqrt.default, derive(aten.add.Tensor, cast(given["running_var"], dtype), given["eps"])
    )
    scale = operands.combined(aten.mul.Tensor, norm, given["weight"], scale)
    centre = by_channel(derive(aten.neg.default, cast(given["running_mean"], dtype)))
    bias = None if given["bias"] is None else by_channel(given["bias"])
    match = pool.before(norm.anchor, "batch_norm", input=x, pre_bias=centre, pre_mul=by_channel(scale), pre_add=bias)
    yield from as_loaded(match)
    if is_bias(x):  # a convolution promises no order for its sum, so its bias may meet the mean first
        convolution, term = x.args
        yield match.having(x, input=convolution, pre_bias=operands.combined(aten.add.Tensor, norm, term, centre))


def _inference_batch_norm(pool: Match) -> Match | None:
    try:
        norm = torch_call(pool.input) if calls.name_of(pool.input) == "batch_norm" else None
    except Declined:
        return None
    if norm is None or norm.arguments["training"] is not False or not is_number(norm.arguments["eps"]):
        return None
    return norm if is_float_tensor(norm.input) else None
