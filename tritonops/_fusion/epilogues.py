"""The steps behind a norm or a pool that its op can do before it stores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from . import nodes, operands
from .chains import Chain
from .nodes import argument, name_of
from .values import aten, is_float_tensor, is_number, is_small, same_shape, same_sizes, value


def epilogues(start: Chain) -> Iterator[Chain]:
    """`start` with each run of steps that it could take, from none to all."""
    chain: Chain | None = start
    while chain is not None:
        yield chain
        y = chain.last
        if not is_float_tensor(y) or value(y).dtype not in start.working:
            return
        chain = _extended(chain)
        if chain is None or not is_float_tensor(chain.last) or not same_shape(chain.last, y):
            return
        if value(chain.last).dtype == torch.float64 and torch.float64 not in start.working:
            return


def _extended(chain: Chain) -> Chain | None:
    y, user = chain.last, nodes.sole_user(chain.last)
    if user is None:
        return _swish(chain)
    if argument(user, 0) is y:
        if name_of(user) == "contiguous" or nodes.converted(user):
            return chain.after(user, None)
        if chain.takes("activation") and (activation := nodes.activation(user)) is not None:
            return chain.after(user, name_of(user), activation=activation)
    elif _relays(user, y):
        return chain.having(argument(user, 0)).after(user, None)
    elif not nodes.hides_no_write(user):
        return None
    if chain.view is not None:  # an operand would not have the shape of the op's result
        return None
    if (triple := nodes.addcmul(user)) and y in triple[1:] and chain.takes("post_mul"):
        factor = triple[2 if triple[1] is y else 1]
        scaled = operands.given_with_offset(chain.after(user, "addcmul"), "post_mul", factor)
        return operands.given(scaled, "post_add", triple[0])
    for name, take in (("mul", _multiplied), ("add", _shifted)):
        if pair := nodes.operands(user, name):
            return take(chain, user, pair[pair[0] is y])
    return None


def _relays(user: Node, y: Node) -> bool:
    """`empty_like(x).copy_(y)`, by which a patched module gives its result torch's strides."""
    fresh = argument(user, 0)
    is_one = name_of(user) == "copy" and name_of(fresh) == "empty_like" and nodes.sole_user(fresh) is user
    return is_one and value(user).device == value(y).device


def _swish(chain: Chain) -> Chain | None:
    """`y * sigmoid(y)`."""
    y = chain.last
    if len(y.users) != 2 or not chain.takes("activation"):
        return None
    gate, product = sorted(y.users)
    if name_of(gate) != "sigmoid" or nodes.sole_user(gate) is not product or nodes.in_place(gate) or gate.kwargs:
        return None
    is_one = set(nodes.operands(product, "mul") or ()) == {y, gate}
    return chain.having(gate).after(product, "silu", activation="silu") if is_one else None


def _multiplied(chain: Chain, user: Node, factor: Any) -> Chain | None:
    if _fits(chain, "weight", factor):
        return operands.given_with_offset(chain.after(user, None), "weight", factor)
    if chain.takes("post_mul") and is_float_tensor(factor):
        return operands.given_with_offset(chain.after(user, "mul"), "post_mul", factor)
    if chain.takes("post_mul") and is_number(factor):  # no op takes a number, but a tensor may follow
        return chain.after(user, "mul", post_mul=factor)
    earlier = chain.arguments.get("post_mul")
    if earlier is None or not chain.takes("post_add") or chain.arguments.get("post_mul_offset"):
        return None
    tensors = [x for x in (earlier, factor) if not is_number(x)]
    if not tensors or not all(is_small(x, user) for x in tensors):
        return None
    return chain.after(user, "mul", post_mul=operands.combined(aten.mul.Tensor, chain, earlier, factor))


def _shifted(chain: Chain, user: Node, term: Any) -> Chain | None:
    if _fits(chain, "bias", term):
        return operands.given(chain.after(user, None), "bias", term)
    if chain.takes("post_add") and is_float_tensor(term):
        return operands.given(chain.after(user, "add"), "post_add", term)
    return None


def _fits(chain: Chain, name: str, operand: Any) -> bool:
    """Whether this operand is a parameter of a row norm that was written apart from it."""
    is_by_rows = chain.op == "gated_rms_norm" or len(value(chain.arguments.get("normalized_shape", ()))) == 1
    if not is_by_rows or not chain.takes(name) or not is_float_tensor(operand):
        return False
    return same_sizes(value(operand).shape, value(chain.last).shape[-1:])
