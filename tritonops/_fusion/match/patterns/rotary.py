"""Extends RMS norms over the rotary embedding that follows them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ...graph import calls
from ...graph.derived import Length, aten, derive, permuted, size, total, unpermuted
from ...graph.metadata import Operand, constant, example_order, value
from .. import operands, rotations
from ..match import Match
from ..rules import Stage, grows, joins


@grows(Stage.TAIL)
def rotated(norm: Match) -> Iterator[Match]:
    """Heads may be transposed between the norm and the rotation."""
    if not norm.is_plain("rms_norm"):
        return
    match, order = _behind_transposes(norm, norm.last)
    if match is None:
        return
    # The op's result is contiguous. With the dims as they lie in memory, it lies as the input does.
    lying = [*(d for d in example_order(norm.input) if d != order[-1]), order[-1]]
    tables = {name: permuted(match.arguments[name], [order.index(d) for d in lying]) for name in ("cos", "sin")}
    match = match.having(input=permuted(norm.input, lying), **tables)
    yield replace(match, view=lambda y: permuted(y, [lying.index(d) for d in order]))


@grows(Stage.TAIL)
def rotated_by_heads(norm: Match) -> Iterator[Match]:
    """The norm spans all heads, which are then taken apart and rotated by the same angles, as in Wan."""
    heads = calls.sole_user(norm.last)
    if not norm.is_plain("rms_norm") or heads is None or (head_dim := calls.group_size(heads)) is None:
        return
    match, order = _behind_transposes(norm.having(heads), heads)
    if match is None or not match.arguments["interleaved"] or match.arguments["rotary_dim"] != head_dim:
        return
    for name in ("cos", "sin"):
        table = unpermuted(match.arguments[name], order)
        if value(table).dim() > 1:
            if constant(value(table).shape[-2]) != 1:
                return
            table = derive(aten.select.int, table, -2, 0)
        match = match.having(**{name: table})
    match = match.having(rotary_dim=None, head_dim=head_dim)
    yield replace(match, view=lambda y: permuted(derive(aten.unflatten.int, y, -1, [-1, head_dim]), order))


def _behind_transposes(norm: Match, x: Node) -> tuple[Match | None, list[int]]:
    """The match up to the rotation, and the order in which that has the dims of `x`."""
    order = list(range(value(x).dim()))
    while (user := calls.sole_user(x)) and (step := calls.permutation(user)) and step[-1] == order[-1]:
        norm, x, order = norm.having(user), user, [order[d] for d in step]
    return _over_rotation(norm, x), order


def _over_rotation(norm: Match, x: Node) -> Match | None:
    """`x` holds the norm's result, and the tables are as it needs them."""
    if (found := rotations.find(x)) is None:
        return None
    rotation, members = found
    if any(value(node).dtype not in norm.working for node in (x, members[-1])):
        return None
    kept = {name: norm.arguments[name] for name in ("input", "weight", "eps", "weight_offset")}
    pairs = {"rotary_dim": rotation.size, "interleaved": rotation.interleaved}
    match = norm.becoming("rotary_rms_norm", cos=None, sin=None, **kept, **pairs)
    match = operands.widening(operands.widening(match, "cos", rotation.cos), "sin", rotation.sin)
    return match.having(*members).after(members[-1], "rotation")


@dataclass(frozen=True, eq=False)
class Joined(Match):
    """Norms whose results are concatenated and then rotated, as the text and the image of a diffusion transformer are.

    Each is a call that rotates its own stretch, and writes it where the concatenation would have put it.
    """

    pieces: tuple[Match, ...] = ()
    dim: int = 0  # counted from the end

    @property
    def launches(self) -> tuple[Match, ...]:
        return self.pieces

    def results(self, follows_autocast: bool = False) -> list[Operand]:
        first, dtype = self.pieces[0].input, value(self.last).dtype
        stretches = list(_stretches(self.pieces, self.dim))
        shape = [size(first, d) for d in range(value(first).dim())]
        shape[self.dim] = total(*stretches[-1])
        whole = derive(aten.new_empty.default, first, shape, dtype=dtype)
        writes = [
            piece.call(out=derive(aten.narrow.default, whole, self.dim, *stretch))
            for piece, stretch in zip(self.pieces, stretches, strict=True)
        ]
        return [replace(derive(aten.alias.default, whole), after=tuple(writes))]


@joins
def joined(matches: Sequence[Match]) -> Iterator[Joined]:
    """Each has the anchor of its first piece."""
    norms = {match.last: match for match in matches if match.is_plain("rms_norm")}
    for cat in dict.fromkeys(filter(None, map(calls.sole_user, norms))):
        parts, dim = calls.pieces(cat, "cat") or ([], 0)
        dim -= value(cat).dim() if parts else 0
        if dim >= -1 or len(set(parts)) < len(parts) or not all(part in norms for part in parts):
            continue
        found = [_over_rotation(norms[part].having(cat), cat) for part in parts]
        wholes = [whole for whole in found if whole is not None]
        if len(wholes) == len(parts) and all(value(part).dim() == value(cat).dim() for part in parts):
            pieces = tuple(
                replace(_within(whole, dim, *stretch), last=part)
                for whole, part, stretch in zip(wholes, parts, _stretches(wholes, dim), strict=True)
            )
            first, members = wholes[0], frozenset[Node]().union(*(whole.members for whole in wholes))
            yield first.as_a(Joined, members=members, steps=(), pieces=pieces, dim=dim)


def _within(match: Match, dim: int, start: Length, length: Length) -> Match:
    """With its own stretch of the tables."""
    for name in ("cos", "sin"):
        table = match.arguments[name]
        if value(table).dim() >= -dim and constant(value(table).shape[dim]) != 1:
            match = match.having(**{name: derive(aten.narrow.default, table, dim, start, length)})
    return match


def _stretches(pieces: Iterable[Match], dim: int) -> Iterator[tuple[Length, Length]]:
    """The start and the length of each."""
    start: Length = 0
    for piece in pieces:
        yield start, (length := size(piece.input, dim))
        start = total(start, length)
