"""Has an op write its result straight into the `cat` or the `pad` that follows it.

The rest of that tensor is built first, with a hole for the result. A causal convolution joins each norm to the frames
before it and pads the two, which would otherwise be two more passes.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.fx import Node

from ...graph import calls
from ...graph.calls import argument, name_of
from ...graph.derived import Length, aten, derive, size, total, unpermuted
from ...graph.memo import memo
from ...graph.metadata import (
    Derived,
    Operand,
    constant,
    example_numel,
    example_order,
    is_float_tensor,
    same_sizes,
    unfit,
    value,
)
from ..match import Match
from ..rules import Stage, grows

_MOST_PIECES = 8  # of one `cat` that are tried

Margins = dict[int, tuple[Length, Length]]  # by dim: the elements before, and after


class _Hole(NamedTuple):
    """A tensor that has all its values but the op's."""

    whole: Derived
    starts: dict[int, tuple[Length, Length]]  # by dim: where the hole starts, and its length

    def within(self, tensor: Operand) -> Operand:
        for dim, (start, length) in self.starts.items():
            tensor = derive(aten.narrow.default, tensor, dim, start, length)
        return tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Placed(Match):
    hole: _Hole

    def results(self, follows_autocast: bool = False) -> list[Operand]:
        """Other users of the result get a copy, so that nothing is aliased that was not. Inductor inlines it."""
        call = self.call(out_dtype=None)
        whole = replace(derive(aten.alias.default, self.hole.whole), after=(call,))
        copy = derive(aten.clone.default, self.hole.within(whole))
        return [whole, *(copy if extra is self.inner else call for extra in self.extras)]


@grows(Stage.DESTINATION)
def placed(match: Match) -> Iterator[Placed]:
    y = match.last
    if match.view is not None or match.op in calls.LAYERS or "out" not in match.arguments or not is_float_tensor(y):
        return
    for user in y.users:
        if name_of(user) == "cat" and y in _largest_pieces(user):
            pad = calls.sole_user(user)
            if pad is not None and (padding := padding_of(pad, user)) and (hole := _in_cat(match, user, *padding)):
                yield _placed(match, hole, user, pad)
            if hole := _in_cat(match, user, {}, 0):
                yield _placed(match, hole, user)
        elif (padding := padding_of(user, y)) and padding[0] and (hole := _in_pad(match, user, *padding)):
            yield _placed(match, hole, user)


def _largest_pieces(cat: Node) -> list[Node]:
    """Only one op can write into a `cat`, and to weigh one takes as long as the `cat` has pieces."""
    known, key = memo.get(), (_largest_pieces, cat)
    if key not in known or known[key][0] is not cat.args:
        pieces = filter(is_float_tensor, cat.all_input_nodes)
        known[key] = cat.args, heapq.nlargest(_MOST_PIECES, pieces, key=example_numel)
    return known[key][1]


def _placed(match: Match, hole: _Hole, *joins: Node) -> Placed:
    y, match = match.last, match.having(out=hole.within(hole.whole))
    for join in joins:
        match = match.after(join, name_of(join))
    return match.as_a(Placed, extras=match.extras + (y,) * (len(y.users) > 1), inner=y, hole=hole)


def padding_of(node: Node, source: Node) -> tuple[Margins, float] | None:
    """Of a `pad` that only adds a constant around `source`."""
    if name_of(node) != "pad" or argument(node, 0) is not source or not is_float_tensor(node):
        return None
    is_aten = "constant_pad_nd" in str(node.target)
    mode = "constant" if is_aten else argument(node, 2, "mode", default="constant")
    widths, fill = argument(node, 1, "pad"), argument(node, 2 if is_aten else 3, "value")
    if mode != "constant" or not isinstance(widths, (tuple, list)) or not isinstance(fill, int | float | None):
        return None
    if not all(isinstance(n, int) and n >= 0 for n in widths) or value(node).dtype != value(source).dtype:
        return None
    pairs = zip(reversed(range(value(node).dim())), zip(widths[::2], widths[1::2], strict=True), strict=False)
    return {dim: pair for dim, pair in pairs if any(pair)}, 0 if fill is None else fill


def _length(match: Match, dim: int) -> Length | None:
    """Of the result, which cannot be asked before the op has run."""
    x, y = value(match.input), value(match.last)
    if (n := constant(y.shape[dim])) is not None:
        return n
    return size(match.input, dim) if x.dim() == y.dim() and same_sizes([x.shape[dim]], [y.shape[dim]]) else None


def _in_pad(match: Match, pad: Node, margins: Margins, fill: float) -> _Hole | None:
    order = example_order(pad)
    lengths: dict[int, Any] = {d: _length(match, d) for d in order}
    if None in lengths.values():
        return None
    shape = [total(lengths[d], *margins.get(d, ())) for d in order]
    filled = derive(aten.new_full.default, match.input, shape, fill, dtype=value(pad).dtype)
    whole: Any = unpermuted(filled, order)
    return _Hole(whole, {d: (before, lengths[d]) for d, (before, _) in margins.items()})


def _in_cat(match: Match, cat: Node, margins: Margins, fill: float) -> _Hole | None:
    """A neighbour is padded by the hole, so that Inductor writes all the rest in one kernel."""
    pieces, dim = calls.pieces(cat, "cat") or ([], 0)
    if len(pieces) < 2 or pieces.count(match.last) != 1 or "out" in cat.kwargs or any(map(unfit, pieces)):
        return None
    if any((value(piece).dtype, value(piece).dim()) != (value(cat).dtype, value(cat).dim()) for piece in pieces):
        return None
    if (length := _length(match, dim)) is None:
        return None
    at = pieces.index(match.last)
    others: list[Any] = pieces[:at] + pieces[at + 1 :]
    starts = {d: (before, size(others[0], d)) for d, (before, _) in margins.items()}
    before, after = margins.get(dim, (0, 0))
    starts[dim] = total(before, *(size(piece, dim) for piece in pieces[:at])), length
    if len(others) == 1:
        around = (before, total(length, after)) if at else (total(before, length), after)
        return _Hole(_padded(others[0], margins | {dim: around}, fill), starts)
    neighbour = max(at - 1, 0)
    others[neighbour] = _padded(others[neighbour], {dim: (0, length) if at else (length, 0)}, fill)
    whole = derive(aten.cat.default, others, dim)
    return _Hole(_padded(whole, margins, fill) if margins else whole, starts)


def _padded(tensor: Operand, margins: Margins, fill: float) -> Derived:
    dims = reversed(range(min(margins), value(tensor).dim()))
    return derive(aten.constant_pad_nd.default, tensor, [n for d in dims for n in margins.get(d, (0, 0))], fill)
