"""The steps behind a norm, a pool or a layer that its op can do before it stores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ...graph import calls
from ...graph.biases import is_bias, parted_bias
from ...graph.calls import argument, name_of
from ...graph.derived import zero
from ...graph.metadata import equals, is_float_tensor, is_number, same_shape, same_sizes, value
from .. import operands
from ..match import Match
from ..rules import Stage, grows

# The op multiplies by its number before its tensor. A model's other order is taken only for a number so moderate that
# the swap cannot carry a product out of float32's range.
_LARGEST_FACTOR = 2.0**12


@grows(Stage.EPILOGUE)
def epilogues(start: Match) -> Iterator[Match]:
    """`start` with each run of steps that it could take."""
    match = start
    while is_float_tensor(y := match.last) and value(y).dtype in start.working:
        longer = _extended(match)
        if longer is None or not is_float_tensor(longer.last) or not same_shape(longer.last, y):
            return
        yield (match := longer)


@grows(Stage.STORE)
def after_a_tail(start: Match) -> Iterator[Match]:
    """A gate or a rotation may be followed by a weight or a cast."""
    if start.op in ("gated_rms_norm", "rotary_rms_norm") and calls.own_op(start.anchor) != start.op:
        yield from epilogues(start)


def _extended(match: Match) -> Match | None:
    y, user = match.last, calls.sole_user(match.last)
    if user is None:
        return _swish(match)
    if argument(user, 0) is y:
        if is_bias(user):
            return match.after(user, None, bias=parted_bias(user))
        if name_of(user) == "contiguous" or calls.converted(user):
            return match.after(user, None)
        if match.takes("activation") and (activation := calls.activation(user)) is not None:
            return match.after(user, name_of(user), activation=activation)
    elif _relays(user, y):
        return match.having(argument(user, 0)).after(user, None)
    if match.view is not None:  # an operand would not have the shape of the op's result
        return None
    if (triple := calls.addcmul(user)) and y in triple[1:] and match.takes("post_mul"):
        factor = triple[2 if triple[1] is y else 1]
        scaled = operands.given_with_offset(match.after(user, "addcmul"), "post_mul", factor)
        return operands.given(scaled, "post_add", triple[0])
    for name, take in (("mul", _multiplied), ("add", _shifted)):
        if (other := calls.other_operand(user, name, y)) is not None:
            return take(match, user, other)
    return None


def _relays(user: Node, y: Node) -> bool:
    """`empty_like(x).copy_(y)`, by which a patched module gives its result torch's strides."""
    fresh = argument(user, 0)
    is_one = name_of(user) == "copy" and name_of(fresh) == "empty_like" and calls.sole_user(fresh) is user
    return is_one and value(user).device == value(y).device


def _swish(match: Match) -> Match | None:
    """`y * sigmoid(y)`."""
    y = match.last
    if len(y.users) != 2 or not match.takes("activation"):
        return None
    gate, product = sorted(y.users)
    if name_of(gate) != "sigmoid" or argument(gate, 0) is not y or calls.sole_user(gate) is not product:
        return None
    is_one = calls.other_operand(product, "mul", y) is gate
    return match.having(gate).after(product, "silu", activation="silu") if is_one else None


def _multiplied(match: Match, user: Node, factor: Any) -> Match | None:
    if _fits(match, "weight", factor):
        return operands.given_with_offset(match.after(user, None), "weight", factor)
    if match.takes("post_mul") and is_float_tensor(factor):
        return operands.given_with_offset(match.after(user, "mul"), "post_mul", factor)
    if not is_number(factor) or match.arguments.get("post_scale", 0) is not None or not match.takes("post_add"):
        return None
    is_in_order = match.takes("post_scale")
    may_swap = 1 / _LARGEST_FACTOR <= abs(float(value(factor))) <= _LARGEST_FACTOR
    return match.after(user, "mul", post_scale=factor) if is_in_order or may_swap else None


def _shifted(match: Match, user: Node, term: Any) -> Match | None:
    if _fits(match, "bias", term):
        return operands.given(match.after(user, None), "bias", term)
    if not match.takes("post_add"):
        return None
    if is_float_tensor(term):
        return operands.given(match.after(user, "add"), "post_add", term)
    # diffusers adds 0.0 for a missing bias. It turns -0 into 0, so it cannot be left out.
    is_zero = equals(term, 0) and str(float(value(term))) == "0.0"
    return match.after(user, None, post_add=zero(user)) if is_zero else None


def _fits(match: Match, name: str, operand: object) -> bool:
    """Whether this operand is a parameter of a row norm that was written apart from it."""
    is_by_rows = match.op == "gated_rms_norm" or len(value(match.arguments.get("normalized_shape", ()))) == 1
    if not is_by_rows or not match.takes(name) or not is_float_tensor(operand):
        return False
    return same_sizes(value(operand).shape, value(match.last).shape[-1:])
