"""Extends RMS norms over the rotary embedding that follows them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from . import nodes, operands, rotations
from .chains import Chain
from .values import Derived, aten, constant, derive, dim_order, permuted, size, value


def rotated(norm: Chain) -> Chain | None:
    """Heads may be transposed between the norm and the rotation."""
    if not norm.is_plain("rms_norm"):
        return None
    x, order, views = norm.last, list(range(value(norm.last).dim())), []
    while (user := nodes.sole_user(x)) and (step := nodes.permutation(user)) and step[-1] == order[-1]:
        x, order = user, [order[d] for d in step]
        views.append(user)
    if (chain := _over_rotation(norm.having(*views), x)) is None:
        return None
    # The op's result is contiguous. With the dims as they lie in memory, it lies as the input does.
    lying = [*(d for d in dim_order(norm.input) if d != order[-1]), order[-1]]
    tables = {name: permuted(chain.arguments[name], [order.index(d) for d in lying]) for name in ("cos", "sin")}
    chain = chain.having(input=permuted(norm.input, lying), **tables)
    return replace(chain, view=lambda y: permuted(y, [lying.index(d) for d in order]))


def _over_rotation(norm: Chain, x: Node) -> Chain | None:
    """`x` holds the norm's result, and the tables are as it needs them."""
    if (found := rotations.find(x)) is None:
        return None
    rotation, members = found
    if any(value(node).dtype not in norm.working for node in (x, members[-1])):
        return None
    arguments = {name: norm.arguments[name] for name in ("input", "weight", "eps", "weight_offset")}
    arguments |= {"cos": None, "sin": None, "rotary_dim": rotation.size, "interleaved": rotation.interleaved}
    chain = replace(Chain.of("rotary_rms_norm", arguments, norm.root, norm.members), steps=norm.steps)
    chain = operands.widening(operands.widening(chain, "cos", rotation.cos), "sin", rotation.sin)
    return chain.having(*members).after(members[-1], "rotation")


@dataclass(frozen=True, eq=False)
class Joined(Chain):
    """Norms whose results are concatenated and then rotated, as the text and the image of a diffusion transformer are.

    Each is a call that rotates its own stretch, and writes it where the concatenation would have put it.
    """

    pieces: tuple[Chain, ...] = ()
    dim: int = 0  # counted from the end

    @property
    def calls(self) -> tuple[Chain, ...]:
        return self.pieces

    def results(self) -> list[Derived]:
        first, dtype = self.pieces[0].input, value(self.last).dtype
        stretches = list(_stretches(self.pieces, self.dim))
        shape = [size(first, d) for d in range(value(first).dim())]
        shape[self.dim] = _sum(*stretches[-1])
        whole = derive(aten.new_empty.default, first, shape, dtype=dtype)
        writes = [
            piece.call(out=derive(aten.narrow.default, whole, self.dim, *stretch))
            for piece, stretch in zip(self.pieces, stretches, strict=True)
        ]
        return [replace(derive(aten.alias.default, whole), after=tuple(writes))]


def joined(chains: Iterable[Chain]) -> Iterator[Joined]:
    """Each has the root of its first piece."""
    norms = {chain.last: chain for chain in chains if chain.is_plain("rms_norm")}
    for cat in dict.fromkeys(filter(None, map(nodes.sole_user, norms))):
        parts, dim = nodes.pieces(cat, "cat") or ((), 0)
        dim -= value(cat).dim() if parts else 0
        if dim >= -1 or len(set(parts)) < len(parts) or not all(part in norms for part in parts):
            continue
        found = [_over_rotation(norms[part].having(cat), cat) for part in parts]
        wholes = [whole for whole in found if whole is not None]
        if len(wholes) == len(parts):
            pieces = tuple(
                replace(_within(whole, dim, *stretch), last=part)
                for whole, part, stretch in zip(wholes, parts, _stretches(wholes, dim), strict=True)
            )
            first, members = wholes[0], frozenset[Node]().union(*(whole.members for whole in wholes))
            yield Joined(first.op, first.arguments, first.root, first.last, members, (), pieces=pieces, dim=dim)


def _within(chain: Chain, dim: int, start: Any, length: Any) -> Chain:
    """With its own stretch of the tables."""
    for name in ("cos", "sin"):
        table = chain.arguments[name]
        if value(table).dim() >= -dim and constant(value(table).shape[dim]) != 1:
            chain = chain.having(**{name: derive(aten.narrow.default, table, dim, start, length)})
    return chain


def _stretches(pieces: Iterable[Chain], dim: int) -> Iterator[tuple[Any, Any]]:
    """The start and the length of each."""
    start = 0
    for piece in pieces:
        yield start, (length := size(piece.input, dim))
        start = _sum(start, length)


def _sum(a: Any, b: Any) -> Any:
    return a + b if isinstance(a, int) and isinstance(b, int) else derive(operator.add, a, b)
