"""Gives the steps that join tensors the form and the place in which patterns look for them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from . import calls
from .calls import argument, name_of
from .derived import aten, cast, derive, emit
from .effects import is_pure
from .metadata import constant, is_float_tensor, same_sizes, unfit, value
from .strides import Strides

_REACH = 16  # nodes. Moving a join further would keep its memory for longer


class _Write(NamedTuple):
    start: int
    source: Any
    nodes: tuple[Node, ...]  # the last one writes


def stack_interleaved_writes(graph: Graph, strides: Strides) -> None:
    """Writes `out[..., 0::2] = a; out[..., 1::2] = b`, which fills a new tensor, as the `stack` that it amounts to.

    Wan's transformer and its relatives end their rotary embedding so. Patterns are made of values, and not of writes.
    """
    for out in [node for node in graph.nodes if name_of(node) == "empty_like" and node not in strides.pinned]:
        users = sorted(out.users)
        writes = [write for user in users[:2] if (write := _write(user, out)) and _fills_half(write.source, out)]
        if len(writes) != 2 or [write.start for write in writes] not in ([0, 1], [1, 0]):
            continue
        first, last = sorted(write.nodes[-1] for write in writes)
        passed = first.next
        while passed is not last and is_pure(passed):
            passed = passed.next
        if passed is not last or any(user < last for user in users[2:]):
            continue
        halves = [write.source for write in (writes[::-1] if writes[0].start else writes)]
        if value(halves[0]).dtype != value(halves[1]).dtype:
            continue
        rows = derive(aten.flatten.using_ints, derive(aten.stack.default, halves, -1), -2)
        with graph.inserting_before(last):
            stacked = emit(cast(rows, value(out).dtype), out, {})
        for node in sorted((node for write in writes for node in write.nodes), reverse=True):
            graph.erase_node(node)
        strides.replace(out, stacked)
        graph.erase_node(out)


def _write(user: Node, out: Node) -> _Write | None:
    """To every other element of each row."""
    if argument(user, 0) is not out or not is_float_tensor(out) or (start := calls.every_other(user)) is None:
        return None
    if name_of(user) == "setitem":
        return None if user.users else _Write(start, user.args[2], (user,))
    copy = calls.sole_user(user)
    if copy is None or copy.target is not aten.copy_.default or copy.args[0] is not user or copy.users:
        return None
    return _Write(start, copy.args[1], (user, copy))


def _fills_half(source: object, out: Node) -> bool:
    if not is_float_tensor(source) or unfit(source) or unfit(out) or value(source).device != value(out).device:
        return False
    *rows, width = value(out).shape
    length = constant(width)
    return length is not None and length % 2 == 0 and same_sizes(value(source).shape, [*rows, length // 2])


def hoist_joins(graph: Graph) -> None:
    """Moves a `cat` or a `pad` in front of the other users of its operand.

    An op that writes into the joined tensor runs where the join did, so those users have to come later.
    """
    moved = set[Node]()
    for join in list(graph.nodes):
        if name_of(join) not in ("cat", "pad") or not is_float_tensor(join) or unfit(join) or not is_pure(join):
            continue
        latest = max(join.all_input_nodes)
        if latest.op == "placeholder" or (latest not in moved and min(latest.users) is join):
            continue
        passed = join.prev
        for _ in range(_REACH):
            if passed is not latest and is_pure(passed):
                passed = passed.prev
        if passed is latest:
            moved.add(join)
            if join.prev is not latest:
                latest.append(join)
