"""The steps in front of a norm or a pool that its op can do as it loads.

They are `pre_activation((input + pre_bias) * pre_mul + pre_add)`. Each operand is one step of the model, in the model's
order: multiplied out, `(x + shift) * scale` would cancel where `x` is large.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from ...._core.fused import AFTER
from ...graph import calls
from ...graph.biases import is_bias
from ...graph.derived import per_channel
from ...graph.metadata import is_float_tensor, is_small, same_shape, value
from .. import operands
from ..match import Match
from ..rules import Stage, grows
from .direct import inference_batch_norm

_ROLES = {"running_mean": "pre_mean", "running_var": "pre_var", "weight": "pre_mul", "bias": "pre_add"}


def has_room(match: Match) -> bool:
    """Not with indices, since rounding decides among tied maxima."""
    return match.op not in calls.LAYERS and not match.arguments.get("return_indices")


@grows(Stage.PRE_ACTIVATION)
def activation(match: Match) -> Iterator[Match]:
    if not has_room(match) or not match.takes("pre_activation"):
        return
    match = operands.unrounded(match)
    match, node, alike = operands.behind_permutation(match, match.input)
    if (function := calls.activation(node)) is not None:
        match = match.before(node, calls.name_of(node), input=alike(node.args[0]), pre_activation=function)
        yield from as_loaded(match)


def as_loaded(match: Match) -> Iterator[Match]:
    """`match`, and the same less the conversions of its input. A pool's result has the dtype of its input."""
    yield match
    yield from operands.unconverted(match)


@grows(Stage.PROLOGUE)
def batch_norm(pool: Match) -> Iterator[Match]:
    """An inference batch norm in front of a pool, which reads its parameters as they are."""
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
    rank = value(x).dim()
    vectors = {role: per_channel(given[name], rank) for name, role in _ROLES.items() if given[name] is not None}
    match = match.before(norm.anchor, "batch_norm", input=x, pre_eps=given["eps"], **vectors)
    return match.having(pre_activation=given["activation"] or activation)


@grows(Stage.PROLOGUE)
def arithmetic(match: Match) -> Iterator[Match]:
    if not has_room(match):
        return
    start, total = operands.unrounded(match), match.input
    for added in (start, *_added(start)):
        for scaled in (added, *_scaled(added)):
            for biased in (scaled, *_biased(scaled)):
                if biased is start:
                    continue
                if "return_sum" not in match.arguments:
                    yield from as_loaded(biased)
                elif (typed := _summing_to(biased, match.stream_dtype)) is not None:
                    yield typed
                    # The op's sum is `total` only if the op had no prologue before.
                    if total in typed.staying and typed.arguments["pre_add"] is not None and not match.has_prologue:
                        yield replace(typed.having(return_sum=True), extras=(total,))


def _splits(node: object, name: str) -> list[tuple[Node, Node]]:
    """The ways to read a sum or product of two tensors as one of its own shape and an operand."""
    pairs = calls.either_way(node, name)
    return [(a, b) for a, b in pairs if is_float_tensor(a) and is_float_tensor(b) and same_shape(a, node)]


def _added(match: Match) -> Iterator[Match]:
    total = match.input
    if not match.takes("pre_add"):
        return
    give = operands.widening if "return_sum" not in match.arguments else lambda m, name, x: m.having(**{name: x})
    for main, other in [] if is_bias(total) else _splits(total, "add"):
        yield give(match.before(total, "add", input=main), "pre_add", other)
    if (triple := calls.addcmul(total)) and all(map(is_float_tensor, triple)):
        term, *factors = triple
        for main, gate in (factors, factors[::-1]):
            if same_shape(main, total):
                yield operands.given(give(match.before(total, "addcmul", input=main), "pre_add", term), "pre_mul", gate)


def _scaled(match: Match) -> Iterator[Match]:
    if match.takes("pre_mul"):
        for main, gate in _splits(match.input, "mul"):
            yield operands.given(match.before(match.input, "mul", input=main), "pre_mul", gate)


def _biased(match: Match) -> Iterator[Match]:
    if not match.takes("pre_bias"):
        return
    may_move_a_bias = match.arguments.get("pre_mul") is None and "pre_add_bias" in match.arguments
    if (unbiased := _without_bias(match, "input", "pre_bias")) is not None:
        may_move_a_bias &= _is_convolutions(match, "input")
        yield (match := unbiased)
    # Both terms of a residual sum may come from convolutions. A convolution promises no order for its sum, so the
    # second one's bias may be added last. No other term may change its place.
    if may_move_a_bias and match.arguments["pre_add_bias"] is None and _is_convolutions(match, "pre_add"):
        yield from filter(None, [_without_bias(match, "pre_add", "pre_add_bias")])


def _is_convolutions(match: Match, name: str) -> bool:
    return is_bias(operands.behind_permutation(match, match.arguments.get(name))[1])


def _without_bias(match: Match, name: str, bias_name: str) -> Match | None:
    match, total, alike = operands.behind_permutation(match, match.arguments.get(name))
    main, bias = next(((a, b) for a, b in _splits(total, "add") if is_small(b, a)), (None, None))
    if main is None or value(main).dtype != value(total).dtype:
        return None
    match = operands.given(match.having(total) if is_bias(total) else match.before(total, "add"), bias_name, bias)
    return match.having(**{name: alike(main), bias_name: alike(match.arguments[bias_name])})


def _summing_to(match: Match, dtype: torch.dtype) -> Match | None:
    """A norm rounds its sum to the dtype of `input + pre_add`, which has to be that in which the model holds it."""
    narrow = match
    for name in ("input", "pre_add"):
        narrow = operands.widening(narrow, name, match.arguments[name])
    return next((option for option in (narrow, match) if option.stream_dtype == dtype), None)
