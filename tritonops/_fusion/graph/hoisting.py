"""Moves a `cat` or a `pad` in front of the other users of its operand.

An op that writes into the joined tensor runs where the join did, so those users have to come later.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from .calls import name_of
from .effects import is_pure
from .metadata import is_float_tensor, unfit

_REACH = 16  # nodes. Moving a join further would keep its memory for longer


def hoist_joins(graph: Graph) -> None:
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
