"""Finds the norm or pool that a node calls, or that it is the key step of where one is spelled out in arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from .._compat.dispatch import schema_of
from .._compat.graphs import OpOverload
from .._integration.operator import OPERATORS
from .._runtime.planning import Arguments
from . import nodes
from .chains import Chain, Declined
from .nodes import argument, name_of, sole_user
from .values import aten, derive, equals, is_float_tensor, is_number, same_sizes, size, unfit, value

LAYERS = frozenset({"linear", "conv2d"})
NORMS_AND_POOLS = frozenset({*nodes.NORMS, *nodes.POOLS, "channel_layer_norm", "global_response_norm"})
_DECOMPOSED = ("native_layer_norm", "native_group_norm", "_native_batch_norm_legit_no_training")


def find(node: Node) -> Chain | None:
    """With nothing fused yet."""
    name = name_of(node)
    if name in _DECOMPOSED:
        raise Declined("it is already decomposed")
    if nodes.own_op(node) is not None:
        chain = _own_call(node)
    elif name in _SPELLED_OUT:
        chain = _SPELLED_OUT[name](node) if node.args and is_float_tensor(node.args[0]) else None
    else:
        chain = _torch_call(node)
    if chain is not None and (reason := unfit(chain.input)):
        raise Declined(reason)
    return chain


def kind(node: Node) -> str:
    """What a report calls a node at which `find` declined."""
    return nodes.own_op(node) or {"rsqrt": "rms_norm"}.get(name_of(node), name_of(node))


def own_arguments(node: Node) -> Arguments | None:
    """Of the public function, for a call of one of our ops that writes to nothing."""
    op = nodes.own_op(node)
    if op is None or node.kwargs or schema_of(node.target).is_mutable:
        return None
    return OPERATORS[op].custom_op.arguments(node.target, node.args)


def _own_call(node: Node) -> Chain | None:
    """Made by a patched module, or by the model itself."""
    op, arguments = str(nodes.own_op(node)), own_arguments(node)
    if arguments is None or "input" not in arguments or op in ("add", "mul") or not is_float_tensor(node):
        return None
    return Chain(op, arguments, node, node, frozenset({node}), (op,))


def _torch_call(node: Node) -> Chain | None:
    op = name_of(node).removesuffix("_with_indices")
    if op not in NORMS_AND_POOLS | LAYERS or node.op != "call_function":
        return None
    try:
        chain = Chain.of(op, _named_arguments(node, op), node)
    except TypeError as error:
        raise Declined(str(error)) from None
    arguments = chain.arguments
    if "return_indices" in arguments:
        arguments["return_indices"] = isinstance(value(node), (tuple, list))
    if arguments.get("stride") == []:
        arguments["stride"] = None
    if arguments.get("out") is not None:
        raise Declined("it writes to out=")
    if arguments.get("running_mean") is not None and (arguments.get("training") or arguments.get("use_input_stats")):
        raise Declined("it updates running statistics")
    return chain


def _named_arguments(node: Node, op: str) -> Arguments:
    name = name_of(node)
    if node.target is getattr(F, name, None):  # these have the ops' own signatures
        names = OPERATORS[op].definition.positional
    else:
        overload = node.target if isinstance(node.target, OpOverload) else getattr(aten, name).default
        names = [parameter.name for parameter in schema_of(overload).arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return {"input" if key == "self" else key: item for key, item in given.items() if not key.startswith("cudnn")}


def _spelled(op: str, arguments: Arguments, root: Node, *members: Any) -> Chain | None:
    """None if the graph needs one of the intermediate values, or changes one in place."""
    chain = Chain.of(op, arguments, root, members)
    return None if chain.staying or any(map(nodes.in_place, chain.members)) else chain


def _other(node: Any, name: str, known: Any) -> Any:
    """The other operand of a sum or a product."""
    pair = nodes.operands(node, name)
    return pair[pair[0] is known] if pair and (pair[0] is known or pair[1] is known) else None


def _kept_mean(node: Any) -> list[int] | None:
    """The dims of a mean with `keepdim=True`."""
    is_one = name_of(node) == "mean" and argument(node, 2, "keepdim") is True and "dtype" not in node.kwargs
    return nodes.dims(node, 1) if is_one else None


def _rms_norm(root: Node) -> Chain | None:
    """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, as language models write it, or over dim 1."""
    shifted, product = argument(root, 0), sole_user(root)
    mean, eps = nodes.operands(shifted, "add") or (None, None)
    x = _other(product, "mul", root)
    if mean is None or not is_float_tensor(x) or not is_number(eps):
        return None
    square = argument(mean, 0)
    if name_of(square) != "square" and (nodes.operands(square, "pow") or (0, 0))[1] != 2:
        return None
    wide = argument(square, 0)
    if wide is not x and nodes.widened(wide) is not x:
        return None
    members = (square, mean, shifted, product, *[wide] * (wide is not x))
    if _kept_mean(mean) == [1] and value(x).dim() > 2:
        return _spelled("channel_layer_norm", {"input": x, "eps": eps, "uncentred": True}, root, *members)
    if _kept_mean(mean) != [value(x).dim() - 1]:
        return None
    return _spelled("rms_norm", {"input": x, "normalized_shape": [size(x, -1)], "eps": eps}, root, *members)


def _global_pool(root: Node) -> Chain | None:
    """`x.mean((2, 3))`, as squeeze-and-excitation and classifier heads write it."""
    x = argument(root, 0)
    rank = value(x).dim() - 2
    if rank not in (2, 3) or nodes.dims(root, 1) != list(range(2, rank + 2)) or value(root).dtype != value(x).dtype:
        return None
    chain = _spelled(f"adaptive_avg_pool{rank}d", {"input": x, "output_size": 1}, root)
    if chain is None or "out" in root.kwargs:
        return None
    return chain if value(root).dim() > 2 else replace(chain, view=lambda y: derive(aten.flatten.using_ints, y, 1))


def _by_norm(root: Node) -> Chain | None:
    p, dims = argument(root, 1, "p", "ord", default=2), nodes.dims(root, 2)
    if not is_number(p) or dims is None or argument(root, 3, "keepdim") is not True:
        return None
    if value(root).dtype != value(root.args[0]).dtype or root.kwargs.get("out") is not None:
        return None
    return _normalize(root, p, dims) or (_global_response_norm(root, dims) if equals(p, 2) else None)


def _normalize(root: Node, p: Any, dims: list[int]) -> Chain | None:
    """`x / x.norm(p, dims, keepdim=True).clamp_min(eps)`, which is also how `F.normalize` is exported."""
    x, floored = root.args[0], sole_user(root)
    if floored is None or name_of(floored) not in ("clamp_min", "clamp") or argument(floored, 2, "max") is not None:
        return None
    spread, eps = sole_user(floored), argument(floored, 1, "min")
    divisor = spread if spread is not None and name_of(spread) == "expand_as" and spread.args[1] is x else floored
    quotient = sole_user(divisor)
    if not is_number(eps) or nodes.operands(quotient, "div") != (x, divisor):
        return None
    return _spelled("normalize", {"input": x, "p": p, "dim": dims, "eps": eps}, root, floored, divisor, quotient)


def _global_response_norm(root: Node, dims: list[int]) -> Chain | None:
    """`x + weight * (x * n) + bias`, where `n = g / (g.mean(channels) + eps)` and `root` is `g`, in any order."""
    x = argument(root, 0)
    rank = value(x).dim()
    channels = next((c for c in (1, rank - 1) if dims == [d for d in range(1, rank) if d != c]), None)
    mean = next((user for user in root.users if _kept_mean(user) == [channels]), None)
    if channels is None or mean is None or (shifted := sole_user(mean)) is None:
        return None
    eps, gain = _other(shifted, "add", mean), sole_user(shifted)
    if gain is None or not is_number(eps) or nodes.operands(gain, "div") != (root, shifted):
        return None
    members, factors, terms = [mean, shifted, gain], list[Any](), list[Any]()
    while len(factors) + len(terms) < 4 and (user := sole_user(members[-1])) is not None:
        if not terms and (factor := _other(user, "mul", members[-1])) is not None:
            factors.append(factor)
        elif not terms and (triple := nodes.addcmul(user)) and triple[0] is not members[-1]:
            factors.append(triple[2 if triple[1] is members[-1] else 1])
            terms.append(triple[0])
        elif (term := _other(user, "add", members[-1])) is not None:
            terms.append(term)
        else:
            return None
        members.append(user)
    if len(factors) != 2 or len(terms) != 2 or x not in factors or x not in terms:
        return None
    weight, bias = (_vector(pair[pair[0] is x], x, channels) for pair in (factors, terms))
    if weight is None or bias is None:
        return None
    image = x if channels == 1 else derive(aten.permute.default, x, [0, channels, *dims])
    chain = _spelled(
        "global_response_norm", {"input": image, "weight": weight, "bias": bias, "eps": eps}, root, *members
    )
    if chain is None or channels == 1:
        return chain
    return replace(chain, view=lambda y: derive(aten.movedim.int, y, 1, -1))


def _vector(operand: Any, x: Node, dim: int) -> Any:
    """An operand that has one value for each index of `x` along `dim`, as a vector."""
    if not is_float_tensor(operand) or value(operand).dim() > value(x).dim():
        return None
    shape = [1] * (value(x).dim() - value(operand).dim()) + list(value(operand).shape)
    wanted = [n if d == dim else 1 for d, n in enumerate(value(x).shape)]
    return derive(aten.reshape.default, operand, [-1]) if same_sizes(shape, wanted) else None


# By the name of the key step.
_SPELLED_OUT: dict[str, Callable[[Node], Chain | None]] = {"rsqrt": _rms_norm, "mean": _global_pool, "norm": _by_norm}
