"""Ops that models write in arithmetic: RMS norm, a global pool, `normalize` and ConvNeXt-V2's response norm."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.fx import Node

from ...._ops.checks import holds
from ...graph import calls
from ...graph.calls import argument, name_of, other_operand, sole_user
from ...graph.derived import aten, derive, size
from ...graph.metadata import Derived, equals, is_float_tensor, is_number, same_sizes, value
from ..match import Match
from ..rules import finds
from .direct import call_of


@finds("rsqrt")
def rms_norm(root: Node) -> Match | None:
    """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, or the same over dim 1."""
    shifted, product = argument(root, 0), calls.sole_user(root)
    mean, eps = next((pair for pair in calls.either_way(shifted, "add") if is_number(pair[1])), (None, None))
    x, dims = calls.other_operand(product, "mul", root), calls.kept_mean(mean)
    if dims is None or product is None or not is_float_tensor(x):
        return None
    square = argument(mean, 0)
    wide = argument(square, 0)
    is_square = name_of(square) == "square" or equals((calls.operands(square, "pow") or (0, 0))[1], 2)
    if not is_square or x not in (wide, calls.widened(wide)):
        return None
    members = (square, mean, shifted, product, *[wide] * (wide is not x))
    if dims == [1] and value(x).dim() > 2:
        return Match.spelled_out("channel_layer_norm", {"input": x, "eps": eps, "uncentred": True}, root, *members)
    if dims != [value(x).dim() - 1]:
        return None
    return Match.spelled_out("rms_norm", {"input": x, "normalized_shape": [size(x, -1)], "eps": eps}, root, *members)


@finds("mean")
def global_pool(mean: Node) -> Match | None:
    """`x.mean((2, 3))`, with or without `keepdim`, as squeeze-and-excitation blocks and classifier heads write it."""
    x = calls.argument(mean, 0)
    if not is_float_tensor(x) or value(mean).dtype != value(x).dtype or value(x).dim() not in (4, 5):
        return None
    if calls.dims(mean, 1) != list(range(2, value(x).dim())):
        return None
    match = Match.of(f"adaptive_avg_pool{value(x).dim() - 2}d", {"input": x, "output_size": 1}, mean)
    return match if value(mean).dim() > 2 else replace(match, view=lambda y: derive(aten.flatten.using_ints, y, 1))


def is_global_mean(node: Node, dims: list[int]) -> bool:
    """Whether it only averages its operand over these dims, as a mean or as a pool."""
    if calls.name_of(node) == "mean":
        return calls.dims(node, 1) == dims and "dtype" not in node.kwargs and "out" not in node.kwargs
    pool = call_of(node, "adaptive_avg_pool2d")
    if pool is None or pool.has_prologue or pool.arguments["activation"] is not None or value(node).dim() != 4:
        return False
    return dims == [2, 3] and same_sizes(value(node).shape[2:], [1, 1])


@finds("norm")
def by_vector_norm(norm: Node) -> Match | None:
    x, p, dims = argument(norm, 0), argument(norm, 1, "p", "ord", default=2), calls.dims(norm, 2)
    if not is_float_tensor(x) or not is_number(p) or dims is None or argument(norm, 3, "keepdim") is not True:
        return None
    match = _normalize(norm, p, dims) if value(norm).dtype == value(x).dtype else None
    if match is None and equals(p, 2) and holds(value(norm).dtype, value(x).dtype):  # autocast widens a norm
        return _global_response_norm(norm, dims)
    return match


def _normalize(norm: Node, p: float | Node, dims: list[int]) -> Match | None:
    """`x / x.norm(p, dims, keepdim=True).clamp_min(eps)`, which is also how `F.normalize` is exported."""
    x, floored = norm.args[0], sole_user(norm)
    if floored is None or name_of(floored) not in ("clamp_min", "clamp"):
        return None
    if argument(floored, 0) is not norm or argument(floored, 2, "max") is not None:
        return None
    spread, eps = sole_user(floored), argument(floored, 1, "min")
    divisor = spread if spread is not None and calls.operands(spread, "expand_as") == (floored, x) else floored
    quotient = sole_user(divisor)
    if quotient is None or not is_number(eps) or calls.operands(quotient, "div") != (x, divisor):
        return None
    arguments = {"input": x, "p": p, "dim": dims, "eps": eps}
    return Match.spelled_out("normalize", arguments, norm, floored, divisor, quotient)


def _global_response_norm(norm: Node, dims: list[int]) -> Match | None:
    """`x + weight * (x * n) + bias`, where `n = g / (g.mean(channels) + eps)` and `norm` is `g`, in any order."""
    x = argument(norm, 0)
    rank = value(x).dim()
    channels = next((c for c in (1, rank - 1) if dims == [d for d in range(1, rank) if d != c]), None)
    mean = next((user for user in norm.users if calls.kept_mean(user) == [channels]), None)
    if channels is None or mean is None or (shifted := sole_user(mean)) is None:
        return None
    eps, gain = other_operand(shifted, "add", mean), sole_user(shifted)
    if gain is None or not is_number(eps) or calls.operands(gain, "div") != (norm, shifted):
        return None
    members, factors, terms = [mean, shifted, gain], list[Any](), list[Any]()
    while len(factors) + len(terms) < 4 and (user := sole_user(members[-1])) is not None:
        if not terms and (factor := other_operand(user, "mul", members[-1])) is not None:
            factors.append(factor)
        elif not terms and (triple := calls.addcmul(user)) and triple[0] is not members[-1]:
            factors.append(triple[2 if triple[1] is members[-1] else 1])
            terms.append(triple[0])
        elif (term := other_operand(user, "add", members[-1])) is not None:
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
    arguments = {"input": image, "weight": weight, "bias": bias, "eps": eps}
    match = Match.spelled_out("global_response_norm", arguments, norm, *members)
    if match is None or channels == 1:
        return match
    return replace(match, view=lambda y: derive(aten.movedim.int, y, 1, -1))


def _vector(operand: Any, x: Node, dim: int) -> Derived | None:
    """An operand that has one value for each index of `x` along `dim`, as a vector."""
    if not is_float_tensor(operand) or value(operand).dim() > value(x).dim():
        return None
    shape = [1] * (value(x).dim() - value(operand).dim()) + list(value(operand).shape)
    wanted = [n if d == dim else 1 for d, n in enumerate(value(x).shape)]
    return derive(aten.reshape.default, operand, [-1]) if same_sizes(shape, wanted) else None
