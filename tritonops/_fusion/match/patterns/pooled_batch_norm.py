"""An inference batch norm in front of a pool, whose parameters the pool reads as they are."""

from __future__ import annotations

from collections.abc import Iterator

from ...._core.fused import AFTER, BEFORE
from ...graph import calls
from ...graph.biases import is_bias
from ...graph.derived import per_channel
from ...graph.metadata import is_float_tensor, is_number, value
from .. import operands
from ..match import Declined, Match
from ..rules import Stage, grows
from .direct import own_call, torch_call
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
    match = match.having(pre_activation=given["activation"] or pool.arguments["pre_activation"])
    yield from as_loaded(match)
    if is_bias(x):  # a convolution promises no order for its sum, so its bias may meet the mean first
        convolution, bias = x.args
        yield operands.given(match.having(x, input=convolution), "pre_bias", bias)


def _inference_batch_norm(pool: Match) -> Match | None:
    node = pool.input
    if (calls.own_op(node) or calls.name_of(node)) != "batch_norm":
        return None
    try:
        norm = own_call(node) if calls.own_op(node) else torch_call(node)
    except Declined:
        return None
    if norm is None or norm.arguments["training"] is not False or not is_number(norm.arguments["eps"]):
        return None
    # Of our own call's fusions, the pool can take over an activation.
    steps = {name for name in (*BEFORE, *AFTER) if norm.arguments.get(name) is not None}
    if not steps <= ({"activation"} if pool.arguments["pre_activation"] is None else set()):
        return None
    return norm if is_float_tensor(norm.input) else None
