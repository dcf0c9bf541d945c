"""Gives an op its operands as they lie in memory, so that no launch is spent on preparing them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from ..._ops.checks import holds
from ..graph import calls
from ..graph.derived import aten, derive, permuted
from ..graph.effects import effects_of
from ..graph.metadata import Derived, Operand, Size, is_float_tensor, same_sizes, value
from .match import Match

_RESHAPES = ("getitem", "slice", "unsqueeze", "view", "reshape")


def widening(match: Match, name: str, operand: Any) -> Match:
    """With this operand, less a conversion that the kernels make as they load."""
    source = calls.widened(operand)
    return match.having(**{name: operand}) if source is None else match.having(operand, **{name: source})


def given(match: Match, name: str, operand: Any) -> Match:
    """As `widening`, and also less a conversion that only matches the input's dtype."""
    if (source := calls.narrowed(operand)) is not None and value(operand).dtype == value(match.input).dtype:
        return match.having(operand, **{name: source})
    return widening(match, name, operand)


def given_with_offset(match: Match, name: str, operand: Any) -> Match:
    """As `given`, and `1 + scale` becomes `scale` and an offset."""
    views, inner = [], operand
    while _only_adds_dims(inner):
        views.append(inner)
        inner = inner.args[0]
    scale = calls.plus_one(inner)
    if scale is None or f"{name}_offset" not in match.arguments or not holds(value(inner).dtype, match.stream_dtype):
        return given(match, name, operand)
    match = given(match.having(inner, *views, **{f"{name}_offset": 1.0}), name, scale)
    return match.having(**{name: _shaped_like(match.arguments[name], operand)})


def unconverted(match: Match) -> Iterator[Match]:
    """With the input as it was before each `float()` or `contiguous()`: the kernels widen, and read any layout."""
    while isinstance(node := match.input, Node):
        source = node.args[0] if calls.name_of(node) == "contiguous" else calls.widened(node)
        if source is None:
            return
        yield (match := match.having(node, input=source))


def unrounded(match: Match) -> Match:
    """With the input as it was before it was rounded to half precision."""
    source = calls.narrowed(match.input)
    return match if source is None else match.having(match.input, input=source)


def behind_permutation(match: Match, x: Any) -> tuple[Match, Any, Callable[[Operand], Operand]]:
    """If `x` permutes a tensor, as from a convolution to a layer norm: that tensor, and how to permute others alike."""
    if isinstance(x, Derived) and x.target is aten.permute.default:
        order = x.args[1]
    elif order := calls.permutation(x):
        match = match.having(x)
    else:
        return match, x, lambda item: item
    return match, x.args[0], lambda item: permuted(item, order)


def _is_one(n: Size) -> bool:
    return isinstance(n, int) and n == 1


def _only_adds_dims(node: object) -> bool:
    source = calls.argument(node, 0)
    if not isinstance(node, Node) or calls.name_of(node) not in _RESHAPES or not is_float_tensor(source):
        return False
    before, after = ([n for n in value(x).shape if not _is_one(n)] for x in (source, node))
    return value(node).dtype == value(source).dtype and same_sizes(before, after) and effects_of(node).is_view


def _shaped_like(item: Operand, like: Node) -> Operand:
    """Their shapes differ only by dims of size 1."""
    if same_sizes(value(item).shape, value(like).shape):
        return item
    ones = [[d for d, n in enumerate(value(x).shape) if _is_one(n)] for x in (item, like)]
    item = derive(aten.squeeze.dims, item, ones[0]) if ones[0] else item
    for dim in ones[1]:
        item = derive(aten.unsqueeze.default, item, dim)
    return item
