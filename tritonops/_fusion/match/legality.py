"""Decides whether a match may replace its members. Every match passes here, so no pattern has to check any of it."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Node

from ..._ops.checks import holds
from ..graph import calls
from ..graph.memory import Memory
from ..graph.metadata import Operand, is_float_tensor, results, value
from ..graph.strides import is_dense
from .match import Declined, Match


def check(match: Match, memory: Memory, pinned: Collection[Node]) -> None:
    """Raises `Declined` unless the graph means the same with the op in place of the members that it removes."""
    if not _can_run_last(match):
        raise Declined("the graph needs one of its steps before the last")
    if not _reads_the_same(match, memory):
        raise Declined("something may write to its operands halfway")
    if not all(_hides_no_write(member, match, memory) for member in match.removed):
        raise Declined("it writes to a tensor that is used elsewhere")
    if any(node in pinned for node in match.replaced):
        raise Declined("later values depend on its layout, which follows that of the program's inputs")
    if not _keeps_precision(match, memory):
        raise Declined("one of its steps has a precision that the kernels would not keep")
    match.results()


def _can_run_last(match: Match) -> bool:
    """The op runs where the last member did, since operands such as a shortcut may be computed only just before."""
    if match.anchor in match.staying:
        return False
    return all(
        extra not in match.operands and all(user in match.removed or user > match.last for user in extra.users)
        for extra in match.extras
    )


def _reads_the_same(match: Match, memory: Memory) -> bool:
    """Whether each member read what the one before it computed, and the op finds its operands as they were read."""
    if memory.has_opaque_node(min(match.members), max(match.members)):
        return False
    for member in match.members:
        if memory.effects[member].is_opaque:
            return False
        for operand in member.all_input_nodes:
            is_computed = operand in match.members
            writers = memory.writers(operand, operand, member) if is_computed else []
            if operand in match.operands or not is_computed:
                writers += memory.writers(operand, member.prev, match.last)
            if not match.removed.issuperset(writers):
                return False
    return True


def _hides_no_write(member: Node, match: Match, memory: Memory) -> bool:
    """The op returns new memory, so a member's write must show only through that member's own result."""
    writes = memory.effects[member].writes
    if writes and member in match.replaced and not is_dense(member):
        return False
    return all(memory.is_dead_after(tensor, member) for tensor in writes)


def _keeps_precision(match: Match, memory: Memory) -> bool:
    """The kernels work in float32, or in float64 on float64 input, and round once at the end.

    That may spare a rounding to the dtype of the input or of the result. A rounding to anything narrower is one that
    the model asked for, and arithmetic in anything wider would be lost.
    """
    inputs = [_input_dtype(launch.input, match) for launch in match.launches]
    outputs = [result.dtype for node in match.replaced for result in results(node)[:1] if is_float_tensor(result)]
    steps = [member for member in match.members if is_float_tensor(member) and not memory.effects[member].is_view]
    if not all(any(holds(value(step).dtype, end) for end in inputs + outputs) for step in steps):
        return False
    if all(launch.stream_dtype == torch.float64 for launch in match.launches) or len(match.members) == 1:
        return True
    tensors = (result for node in (*match.members, *match.operands) for result in results(node))
    return all(tensor.dtype not in (torch.float64, torch.complex128) for tensor in tensors)


def _input_dtype(x: Operand, match: Match) -> torch.dtype:
    """Behind `.bfloat16().float()` the model works in float32, even if the op reads the rounded tensor."""
    if isinstance(x, Node) and calls.narrowed(x) and all(map(calls.widened, match.members.intersection(x.users))):
        return torch.float32
    return value(x).dtype
