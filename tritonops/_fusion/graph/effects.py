"""What one node does beside computing its value: which operands it writes, and which its result may be a view of."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from ..._compat.dispatch import schema_of
from ..._compat.graphs import OpOverload, OpOverloadPacket
from . import calls
from .memo import memo
from .metadata import is_tensor, results, value
from .probe import observe

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_DEVICE_QUERIES = (torch.cuda.get_device_capability, torch.cuda.get_device_properties)  # Dynamo records these


class Effects(NamedTuple):
    writes: tuple[Node, ...] = ()
    shares: tuple[Node, ...] = ()  # in some layout of the operands, if not in that of the example
    returns: Node | None = None  # the operand that it writes and returns, as `x.relu_()` does
    is_view: bool = False  # in the example, and without writing
    is_elementwise: bool = False
    is_opaque: bool = False  # it may write to any memory, or switch a mode such as autocast
    reshapes: bool = False  # it changes an operand's sizes or strides, as `x.transpose_(0, 1)` does


_NONE = Effects()


def effects_of(node: Node) -> Effects:
    """A node that is not understood is opaque."""
    known = memo.get()
    target, args, kwargs, effects = known.get(node, (None, None, None, _NONE))
    if target is not node.target or args is not node.args or kwargs is not node.kwargs:
        effects = _find_effects(node)
        known[node] = node.target, node.args, node.kwargs, effects
    return effects


def is_pure(node: Node) -> bool:
    """Whether it only computes a value."""
    effects = effects_of(node)
    return not (effects.writes or effects.is_opaque or effects.reshapes)


def _find_effects(node: Node) -> Effects:
    if node.op in ("placeholder", "get_attr", "output") or node.target in _DEVICE_QUERIES:
        return _NONE
    name, target = calls.name_of(node), node.target
    tensors = tuple(operand for operand in node.all_input_nodes if results(operand))
    if name and (not tensors or _is_numbers(value(node))) and value(node) is not None:
        return _NONE  # a new tensor, arithmetic on sizes, or a question to a tensor
    if name and isinstance(target, OpOverload) and not schema_of(target).returns and not schema_of(target).is_mutable:
        return _NONE  # an assertion
    if target is operator.getitem and not is_tensor(node.args[0]):
        return Effects(shares=tensors, is_view=True)
    if calls.own_arguments(node) is not None or calls.is_exponent_rounded_up(node):
        return _NONE
    opaque = Effects(writes=tensors, shares=tensors, is_opaque=True)
    if not tensors or not (name or isinstance(target, (OpOverload, OpOverloadPacket))):
        return opaque
    seen, inputs = observe(node), node.all_input_nodes
    if not seen.succeeded or not (results(node) or seen.written):
        return opaque._replace(reshapes=seen.reshapes)
    # Calls such as `contiguous` and `reshape` copy in one layout, and return a view in another.
    shared = seen.viewed if name == "clone" else (*seen.viewed, *seen.copied)
    return Effects(
        writes=() if _writes_back_unchanged(node) else tuple(inputs[i] for i in seen.written),
        shares=tuple(inputs[i] for i in shared),
        returns=None if seen.returned is None else inputs[seen.returned],
        is_view=bool(seen.viewed) and not seen.written,
        is_elementwise=bool(seen.ops) and all(torch.Tag.pointwise in op.tags for op in seen.ops),
        reshapes=seen.reshapes,
    )


def _is_numbers(known: object) -> bool:
    return all(isinstance(n, _NUMBERS) for n in (known if isinstance(known, (tuple, list)) else [known]))


def _writes_back_unchanged(node: Node) -> bool:
    """torch's instance norm copies its running statistics back even where it has only read them."""
    return calls.name_of(node) == "instance_norm" and calls.argument(node, 5, "use_input_stats") is False
