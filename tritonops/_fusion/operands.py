"""Gives an op its operands as they lie in memory, so that no launch is spent on preparing them."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from . import nodes
from .chains import Chain
from .values import accumulating, aliases, aten, cast, derive, is_number, same_sizes, value

_RESHAPES = ("getitem", "slice", "unsqueeze", "view", "reshape")


def given(chain: Chain, name: str, operand: Any) -> Chain:
    """With this operand, less a conversion that the kernels make as they load or that only matches the input."""
    is_needless = nodes.widened(operand) or (
        nodes.narrowed(operand) and value(operand).dtype == value(chain.input).dtype
    )
    return chain.having(operand, **{name: operand.args[0]}) if is_needless else chain.having(**{name: operand})


def widening(chain: Chain, name: str, operand: Any) -> Chain:
    """With this operand, less only a conversion that the kernels make as they load."""
    source = nodes.widened(operand)
    return chain.having(**{name: operand}) if source is None else chain.having(operand, **{name: source})


def given_with_offset(chain: Chain, name: str, operand: Any) -> Chain:
    """As `given`, and `1 + scale` becomes `scale` and an offset."""
    views, inner = [], operand
    while _only_adds_dims(inner):
        views.append(inner)
        inner = inner.args[0]
    scale = nodes.plus_one(inner)
    if scale is None or f"{name}_offset" not in chain.arguments:
        return given(chain, name, operand)
    chain = given(chain.having(inner, *views, **{f"{name}_offset": 1.0}), name, scale)
    return chain.having(**{name: _shaped_like(chain.arguments[name], operand)})


def _telling(item: Any) -> list[Any]:
    return [n for n in value(item).shape if not (isinstance(n, int) and n == 1)]


def _only_adds_dims(node: Any) -> bool:
    if not isinstance(node, Node) or nodes.name_of(node) not in _RESHAPES or not aliases(node, node.args[0]):
        return False
    source = node.args[0]
    return value(node).dtype == value(source).dtype and same_sizes(_telling(node), _telling(source))


def _shaped_like(item: Any, like: Node) -> Any:
    """Their shapes differ only by dims of size 1."""
    if same_sizes(value(item).shape, value(like).shape):
        return item
    ones = [[d for d, n in enumerate(value(x).shape) if isinstance(n, int) and n == 1] for x in (item, like)]
    item = derive(aten.squeeze.dims, item, ones[0]) if ones[0] else item
    for dim in ones[1]:
        item = derive(aten.unsqueeze.default, item, dim)
    return item


def combined(target: Any, chain: Chain, a: Any, b: Any) -> Any:
    """The sum or product of two small operands, unrounded. One may be None, or a number."""
    dtype = accumulating(chain.input)
    if a is None or b is None:
        return b if a is None else a
    if is_number(a):
        a, b = b, a
    return derive(target, cast(a, dtype), b if is_number(b) else cast(b, dtype))
