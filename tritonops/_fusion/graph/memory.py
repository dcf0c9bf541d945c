"""Alias analysis: which tensors of a graph may share memory, and when that memory is written."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from . import calls
from .effects import effects_of
from .metadata import results, value

_READING_NO_VALUES = (*calls.SIZE_QUERIES, "full_like")


@dataclass(eq=False)
class _Buffer:
    """Memory that several tensors may share. Nodes go by their positions in the graph."""

    tensors: list[int] = field(default_factory=list)
    writers: list[int] = field(default_factory=list)
    is_external: bool = False  # the caller or an opaque node has it too, and it may overlap any other such buffer


class Memory:
    """Of a graph as it stands. It does not follow later changes."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self._nodes)}
        self.effects = {node: effects_of(node) for node in self._nodes}
        self._buffers_of = self._find_buffers()
        self._opaque = [position for position, node in enumerate(self._nodes) if self.effects[node].is_opaque]
        external = {buffer for buffer in self._buffers_of.values() if buffer.is_external}
        self._external_writers = sorted(writer for buffer in external for writer in buffer.writers)
        self._last_reads = functools.cache(self._find_last_reads)
        self._last_shared_write = functools.cache(self._find_last_shared_write)

    def sources(self, node: Node) -> tuple[Node, ...]:
        """The operands of which the node's result may be a view."""
        shares = self.effects[node].shares
        if shares and node.target is operator.getitem and self._is_new_tuple(shares[0]):
            return ()
        return shares

    def _is_new_tuple(self, node: Node) -> bool:
        """Whether it holds new tensors that are each taken out once, so that each has a buffer of its own."""
        if not isinstance(value(node), (tuple, list)):
            return False
        indices = [user.args[1] if user.target is operator.getitem else None for user in node.users]
        is_taken_apart = all(isinstance(i, int) and i >= 0 for i in indices) and len(set(indices)) == len(indices)
        return is_taken_apart and not self.effects[node].shares and not self.effects[node].is_opaque

    def _find_buffers(self) -> dict[Node, _Buffer]:
        leaders = {node: node for node in self._nodes}

        def leader(node: Node) -> Node:
            while leaders[node] is not node:
                leaders[node] = node = leaders[leaders[node]]
            return node

        for node in self._nodes:
            for source in self.sources(node):
                leaders[leader(node)] = leader(source)
        buffers: dict[Node, _Buffer] = {}
        for position, node in enumerate(self._nodes):
            buffers[node] = buffer = buffers.setdefault(leader(node), _Buffer())
            buffer.is_external |= node.op in ("placeholder", "get_attr") or self.effects[node].is_opaque
            buffer.tensors.append(position)
            for written in self.effects[node].writes:
                buffers[written].writers.append(position)
        return buffers

    def has_opaque_node(self, after: Node, before: Node) -> bool:
        return bool(self._between(self._opaque, after, before))

    def writers(self, tensor: Node, after: Node, before: Node) -> list[Node]:
        """The nodes between two others that may write to a tensor."""
        buffer = self._buffers_of[tensor]
        return self._between(self._external_writers if buffer.is_external else buffer.writers, after, before)

    def _between(self, positions: list[int], after: Node, before: Node) -> list[Node]:
        first = bisect.bisect_right(positions, self.position[after])
        return [self._nodes[p] for p in positions[first : bisect.bisect_left(positions, self.position[before])]]

    def is_dead_after(self, tensor: Node, node: Node) -> bool:
        """Whether a write to `tensor` at `node` could show only through that node's own result."""
        buffer = self._buffers_of[tensor]
        return not buffer.is_external and not self._is_read_after(buffer, self.position[node])

    def shows_aliasing(self, view: Node) -> bool:
        """Whether the graph's results could change if this node made a copy in place of a view, or the reverse."""
        return self._last_shared_write(self._buffers_of[view]) > self.position[view]

    def _is_read_after(self, buffer: _Buffer, position: int) -> bool:
        """Through a tensor that was there before `position`."""
        earlier = bisect.bisect_left(buffer.tensors, position)
        return earlier > 0 and self._last_reads(buffer)[earlier - 1] > position

    def _find_last_reads(self, buffer: _Buffer) -> list[int]:
        """For each of its tensors, the last position at which that one or an earlier one is read."""

        def last_read(position: int) -> int:
            readers = (user for user in self._nodes[position].users if calls.name_of(user) not in _READING_NO_VALUES)
            return max((self.position[reader] for reader in readers), default=position)

        return list(itertools.accumulate(map(last_read, buffer.tensors), max))

    def _find_last_shared_write(self, buffer: _Buffer) -> int:
        """The last write that another tensor shows. The caller may write to what the graph returns."""
        tensors = (self._nodes[position] for position in buffer.tensors)
        if sum(self._nodes[-1] in node.users for node in tensors if results(node)) > 1:
            return len(self._nodes)
        return max((writer for writer in buffer.writers if self._is_read_after(buffer, writer)), default=-1)
