"""A call of one of torch's norms, pools or layers, or of one of our own ops."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch.nn.functional as F
from torch.fx import Node

from ...._compat.dispatch import schema_of
from ...._compat.graphs import OpOverload
from ...._integration.operator import OPERATORS
from ...._runtime.planning import Arguments
from ...graph import calls
from ...graph.derived import aten
from ...graph.metadata import is_float_tensor, is_number, is_tensor
from .. import operands
from ..match import Declined, Match
from ..rules import OWN_CALL, Stage, finds, grows


@finds(*calls.NORMS, *calls.POOLS, *calls.LAYERS)
def torch_call(node: Node) -> Match | None:
    if node.op != "call_function":
        return None
    op = calls.name_of(node)
    try:
        match = Match.of(op, _named_arguments(node, op), node)
    except TypeError as error:
        raise Declined(str(error)) from None
    arguments = match.arguments
    if "return_indices" in arguments:
        arguments["return_indices"] = not is_tensor(node)
    if arguments.get("stride") == []:
        arguments["stride"] = None
    if arguments.get("out") is not None:
        raise Declined("it writes to out=")
    if arguments.get("running_mean") is not None and (arguments.get("training") or arguments.get("use_input_stats")):
        raise Declined("it updates running statistics")
    return match


def _named_arguments(node: Node, op: str) -> Arguments:
    if node.target in (getattr(F, op, None), getattr(F, f"{op}_with_indices", None)):
        names = OPERATORS[op].definition.positional  # these have the ops' own signatures
    else:
        overload = node.target if isinstance(node.target, OpOverload) else getattr(aten, op).default
        names = [parameter.name for parameter in schema_of(overload).arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return {"input" if key == "self" else key: item for key, item in given.items() if not key.startswith("cudnn")}


@finds(OWN_CALL)
def own_call(node: Node) -> Match | None:
    """Made by a patched module, or by the model itself."""
    op, arguments = str(calls.own_op(node)), calls.own_arguments(node)
    if arguments is None or "input" not in arguments or op in ("add", "mul"):
        return None
    if is_float_tensor(node):
        return Match(op, arguments, node, node, frozenset({node}), (op,))
    taken = {calls.argument(user, 1): user for user in node.users if user.target is operator.getitem}
    is_with_its_sum = arguments.get("return_sum") and "scales_out" not in arguments
    if not is_with_its_sum or len(taken) < len(node.users) or 0 not in taken:
        return None
    members, total = frozenset({node, *taken.values()}), (taken[1],) if 1 in taken else ()
    return Match(op, arguments | {"return_sum": bool(total)}, node, taken[0], members, (op,), total)


def call_of(node: Node | None, op: str) -> Match | None:
    """For a pattern that takes in another op: its call at this node, whether torch's or ours, if it has one result."""
    if node is None or (calls.own_op(node) or calls.name_of(node)) != op or not is_float_tensor(node):
        return None
    try:
        return own_call(node) if calls.own_op(node) else torch_call(node)
    except Declined:
        return None


def inference_batch_norm(node: Node | None) -> Match | None:
    """With no steps in front of it. Our own may have some behind it."""
    norm = call_of(node, "batch_norm")
    if norm is None or norm.arguments["training"] is not False or not is_number(norm.arguments["eps"]):
        return None
    return norm if is_float_tensor(norm.input) and not norm.has_prologue else None


@finds("native_layer_norm", "native_group_norm", "_native_batch_norm_legit_no_training")
def decomposed(node: Node) -> None:
    raise Declined("it is already decomposed")


@grows(Stage.OPERANDS)
def as_they_lie(bare: Match) -> Iterator[Match]:
    """Less the conversions of its parameters, and then of its input."""
    if bare.op in calls.LAYERS or bare.arguments.get("return_indices"):  # rounding decides among tied maxima
        return
    match = bare
    for name in ("weight", "bias"):
        if isinstance(parameter := bare.arguments.get(name), Node):
            give = operands.given if bare.arguments.get(f"{name}_offset") else operands.given_with_offset
            match = give(match, name, parameter)
    if match.members != bare.members:
        yield match
    *_, plain = match, *operands.unconverted(match)
    # A norm rounds the sum of its prologue to the dtype of its terms, which must then stay as it was.
    rounds = bare.has_prologue and "return_sum" in bare.arguments
    if plain is not match and not (rounds and plain.stream_dtype != bare.stream_dtype):
        yield plain
