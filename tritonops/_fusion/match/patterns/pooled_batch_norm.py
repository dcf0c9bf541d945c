"""An inference batch norm in front of a pool or a layer, whose parameters that op reads as they are."""

from __future__ import annotations

from collections.abc import Iterator

from ...._core.fused import AFTER
from ...graph import calls
from ...graph.biases import is_bias
from ...graph.derived import per_channel
from ...graph.metadata import value
from .. import operands
from ..match import Match
from ..rules import Stage, grows
from .direct import inference_batch_norm
from .prologue import as_loaded, has_room

_ROLES = {"running_mean": "pre_mean", "running_var": "pre_var", "weight": "pre_mul", "bias": "pre_add"}


@grows(Stage.PROLOGUE)
def batch_norm(pool: Match) -> Iterator[Match]:
    if pool.op not in calls.POOLS or not has_room(pool) or not pool.takes("pre_add"):
        return
    if (match := as_prologue(operands.unrounded(pool))) is None:
        return
    yield from as_loaded(match)
    if is_bias(x := match.input):  # a convolution promises no order for its sum, so its bias may meet the mean first
        convolution, bias = x.args
        yield operands.given(match.having(x, input=convolution), "pre_bias", bias)


def as_prologue(match: Match) -> Match | None:
    """With the batch norm that gives its input."""
    if (norm := inference_batch_norm(match.input)) is None:
        return None
    x, given, activation = norm.input, norm.arguments, match.arguments["pre_activation"]
    # Of our own call's fusions, a prologue can take over an activation.
    if not {name for name in AFTER if given[name] is not None} <= ({"activation"} if activation is None else set()):
        return None
    vectors = {
        role: per_channel(given[name], value(x).dim()) for name, role in _ROLES.items() if given[name] is not None
    }
    match = match.before(norm.anchor, "batch_norm", input=x, pre_eps=given["eps"], **vectors)
    return match.having(pre_activation=given["activation"] or activation)
