"""The steps around a match, as Inductor treats them.

Inductor fuses plain arithmetic and reductions with one another, and stores a tensor only where a call that it cannot
see into needs it. Our ops are such calls, so taking one can make Inductor store what it would otherwise not.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch.fx import Node

from ..._integration.operator import facts_of
from ..graph import calls
from ..graph.biases import is_bias
from ..graph.calls import name_of
from ..graph.derived import is_view, parts
from ..graph.expansion import can_expand
from ..graph.memory import Memory
from ..graph.metadata import Derived, Operand, example_bytes, example_sizes, is_small, is_tensor, results, unfit, value
from ..match.match import Match
from .layouts import Layouts, traced_innermost

LAUNCH = 5_000_000  # bytes that a copy moves in the time of one launch, on a GPU whose memory is among the fastest

_CALLED = (*calls.CONVOLUTIONS, *calls.PRODUCTS, "", "einsum", "multi_head_attention_forward", "sort", "topk")


def repeated(match: Match) -> list[Node]:
    """The large steps that the op computes, and that the graph still needs. Any reader adds a bias at no cost."""
    large = (member for member in match.staying if is_tensor(member) and not is_small(member, match.input))
    return sorted(member for member in large if not is_bias(member))


class Neighbours:
    def __init__(self, memory: Memory, layouts: Layouts) -> None:
        self.memory, self.layouts = memory, layouts

    def is_fusable(self, node: Node) -> bool:
        """Whether Inductor writes the code for this step: not for inputs, library calls, or ops that stay ours."""
        tensors = results(node)
        is_plain = bool(tensors) and not any(map(unfit, tensors)) and not self.memory.effects[node].is_opaque
        return is_plain and node.op.startswith("call_") and (name_of(node) not in _CALLED or can_expand(node))

    def holder(self, node: Node) -> Node:
        """The step that made the memory of which this is a view, or itself. It may have several results."""
        return self._viewed(node)[-1]

    def _viewed(self, node: Node) -> list[Node]:
        """The node, what it is a view of, and so on."""
        chain = [node]
        while self.memory.effects[chain[-1]].is_view and (sources := self.memory.effects[chain[-1]].shares):
            chain.append(sources[0])
        return chain

    def readers(self, node: Node) -> Iterator[Node]:
        """The steps that read a tensor's values, directly or through views."""
        for user in node.users:
            if self.memory.effects[user].is_view:
                yield from self.readers(user)
            elif results(user) or user.op == "output" or self.memory.effects[user].is_opaque:
                yield user

    def is_needed_in_memory(self, node: Node) -> bool:
        """A product's weight of a tensor subclass, such as torchao's, hides steps that Inductor fuses with `node`."""
        called = (reader for reader in self.readers(node) if not self.is_fusable(reader))
        return any(not any(unfit(x) for x in reader.all_input_nodes if is_tensor(x)) for reader in called)

    def is_stored(self, node: Node, stored: Collection[Node] = ()) -> bool:
        """Whether it is in memory whatever is decided. `stored` has what the ops that are taken read and write."""
        holder = self.holder(node)
        return node in stored or holder in stored or not self.is_fusable(holder) or self.is_needed_in_memory(holder)

    def cost(self, match: Match, stored: Collection[Node] = ()) -> int:
        """In bytes: the passes and launches that the op adds around itself, and that Inductor would have fused."""
        x = match.input
        # A tensor that the result is joined to is read by Inductor's own kernel, as before.
        given = [item for each in match.launches for name, item in each.arguments.items() if name != "out"]
        found = set(parts(given))
        chains = [self._viewed(node) for node in found if isinstance(node, Node) and is_tensor(node)]
        computed = {next(filter(is_tensor, chain[::-1])) for chain in chains if not self.is_stored(chain[-1], stored)}
        streams = {node for node in computed if self._is_stream(node, match)}
        passes: list[Operand] = [*(computed - streams)]
        passes += [call for call in found if isinstance(call, Derived) and not is_view(call)]
        passes += [item for item in given if is_tensor(item) and not is_small(item, x) and self._strays(item, x)]
        if is_tensor(match.last) and (not self.is_needed_in_memory(match.last) or self.is_copied(match)):
            passes.append(match.last)
        large = [item for item in passes if not is_small(item, x)]
        launches = len(large) + (len(large) < len(passes))  # Inductor computes the small operands together
        return launches * LAUNCH + 2 * sum(map(example_bytes, large)) + sum(map(example_bytes, streams))

    def _is_stream(self, node: Node, match: Match) -> bool:
        """Whether it is a residual sum that other steps read too. They would each read its terms, so little is lost."""
        is_sum = name_of(calls.converted(node) or node) in ("add", "addcmul") and not is_small(node, match.input)
        return is_sum and not is_bias(node) and not match.members.issuperset(self.readers(node))

    def _strays(self, operand: Operand, x: Operand) -> bool:
        """Whether it lies otherwise than the input, so that a kernel reads it an element at a time."""
        own, wanted = (self.layouts.innermost(item) for item in (operand, x))
        return None not in (own, wanted) and own - value(operand).dim() != wanted - value(x).dim()

    def is_copied(self, match: Match) -> bool:
        """Whether a user insists on another layout, in which Inductor's own kernel would have stored the result."""
        if match.view is not None or sum(n > 1 for n in example_sizes(match.last)[1:]) < 2:  # all layouts are one
            return False
        if (out := match.arguments.get("out")) is not None:
            given = traced_innermost(out)
        else:
            given = value(match.last).dim() - 1 if facts_of(match.op).by_rows else self.layouts.innermost(match.input)
        wanted = [
            traced_innermost(match.last) if user.op == "output" else self.layouts.innermost(user)
            for user in match.last.users
            if user.op == "output" or name_of(user) in calls.CONVOLUTIONS
        ]
        return any((dim == 1) != (given == 1) for dim in wanted)
