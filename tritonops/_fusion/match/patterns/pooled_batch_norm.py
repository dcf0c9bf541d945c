"""An inference batch norm in front of a pool, whose parameters the pool reads as they are."""

from __future__ import annotations

from collections.abc import Iterator

from ...graph import calls
from ...graph.biases import is_bias
from ...graph.derived import per_channel
from ...graph.metadata import is_float_tensor, is_number, value
from .. import operands
from ..match import Declined, Match
from ..rules import Stage, grows
from .direct import torch_call
from .prologue import as_loaded, has_room

_ROLES = {"running_mean": "pre_mean", "running_var": "pre_var", "weight": "pre_mul", "bias": "pre_add"}


@grows(Stage.PROLOGUE)
def batch_norm(pool: Match) -> Iterator[Match]:
    if pool.op not in calls.POOLS or not has_room(pool) or not pool.takes("pre_add"):
        return
    pool = operands.unrounded(pool)
    if (norm := _inference_batch_norm(pool)) is None:
        return
    x, given = norm.input, norm.arguments
    vectors = {
        role: per_channel(given[name], value(x).dim()) for name, role in _ROLES.items() if given[name] is not None
    }
    match = pool.before(norm.anchor, "batch_norm", input=x, pre_eps=given["eps"], **vectors)
    yield from as_loaded(match)
    if is_bias(x):  # a convolution promises no order for its sum, so its bias may meet the mean first
        convolution, bias = x.args
        yield operands.given(match.having(x, input=convolution), "pre_bias", bias)


def _inference_batch_norm(pool: Match) -> Match | None:
    try:
        norm = torch_call(pool.input) if calls.name_of(pool.input) == "batch_norm" else None
    except Declined:
        return None
    if norm is None or norm.arguments["training"] is not False or not is_number(norm.arguments["eps"]):
        return None
    return norm if is_float_tensor(norm.input) else None
