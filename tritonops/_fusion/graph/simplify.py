"""Clears away what stands between the steps of a pattern, without changing any value or any aliasing that can show."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.fx import Graph, Node

from ..._compat.dispatch import in_functorch_transform, log_usage
from . import calls
from .calls import argument, name_of
from .derived import NOTE, hand_over
from .effects import effects_of
from .memory import Memory
from .metadata import equals, is_float_tensor, is_tensor, same_shape, same_sizes, value

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout")
_STEPS = ("add", "mul", "addcmul", *calls.NORMS, *calls.POOLS, *calls.CONVOLUTIONS, *calls.PLAIN_ACTIVATIONS)
_ASSERTION = NOTE + "assertion"


def simplify(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        _pass_operands_by_position(node)
        if not node.users and _is_leftover(node):
            graph.erase_node(node)
    earliest: dict[Node, Node] = {}
    for node in list(graph.nodes):
        if (source := _passed_on(node)) is not None:
            _bypass(node, source)
        elif name_of(node) in calls.SIZE_QUERIES and is_float_tensor(asked := argument(node, 0)):
            node.update_arg(0, _earliest_like(asked, earliest))  # or the question would keep a step of a pattern alive
        elif (written := effects_of(node).returns) is not None and written.op != "placeholder":
            # After `y.relu_()`, the graph goes on naming `y`. Both are one tensor, so name its latest state.
            hand_over(written, node)
    _drop_factors_of_one(graph)


@contextlib.contextmanager
def assertions_apart(graph: Graph) -> Iterator[None]:
    """Export asserts the dtype of each tensor that is cast, which makes one more user in the middle of a pattern.

    The assertions come back for all tensors that are still there, so another dtype is refused as it was before.
    """
    for node in list(graph.nodes):
        if name_of(node) == "_assert_tensor_metadata" and len(node.all_input_nodes) == 1:
            node.all_input_nodes[0].meta[_ASSERTION] = node.target, node.args[1:], node.kwargs, node.meta
            graph.erase_node(node)
    yield
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        if _ASSERTION in node.meta:
            target, args, kwargs, meta = node.meta.pop(_ASSERTION)
            with graph.inserting_before(start if node.op == "placeholder" else node.next):
                graph.call_function(target, (node, *args), dict(kwargs)).meta = meta


def _pass_operands_by_position(node: Node) -> None:
    """`F.relu(input=x)` and `torch.add(x, other=y)`, so that patterns have one place to look."""
    if node.kwargs and name_of(node):
        for index, keyword in enumerate(("input", "other")):
            if len(node.args) == index and keyword in node.kwargs:
                node.args = (*node.args, node.kwargs[keyword])
                node.kwargs = {name: item for name, item in node.kwargs.items() if name != keyword}


def _is_leftover(node: Node) -> bool:
    """A question that Dynamo has answered, such as `x.is_cuda`, or an empty call, by which a module learns a dtype."""
    if node.target in (getattr, in_functorch_transform, log_usage):
        return True
    if not is_tensor(node) or not name_of(node) or not any(type(n) is int and n == 0 for n in value(node).shape):
        return False
    effects = effects_of(node)
    return not effects.reshapes and all(written is effects.returns for written in effects.writes)


def _bypass(node: Node, source: Node) -> None:
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def _passed_on(node: Node) -> Node | None:
    """The operand that this node returns as it is."""
    source, name = argument(node, 0), name_of(node)
    if name in _DROPOUTS and argument(node, 2, "training", "train", default=True) is False:
        return source if is_float_tensor(source) else None
    is_needless_cast = name != "_to_copy" and calls.converted(node) and value(source).dtype == value(node).dtype
    return source if is_needless_cast else None


def _earliest_like(tensor: Node, known: dict[Node, Node]) -> Node:
    """The first tensor of this shape among those that it is computed from, step by step."""
    path = [tensor]
    while path[-1] not in known:
        alike = [x for x in path[-1].all_input_nodes if is_float_tensor(x) and same_shape(x, tensor)]
        if alike:
            path.append(min(alike))
        else:
            known[path[-1]] = path[-1]
    known |= dict.fromkeys(path, known[path[-1]])
    return known[tensor]


def _drop_factors_of_one(graph: Graph) -> None:
    """diffusers divides each block's sum by a scale that is nearly always 1. Adding 0 has to stay: -0 + 0 is 0."""

    def is_step(node: Node) -> bool:
        """Elsewhere the factor parts no pattern, and dropping it would only change what Inductor recomputes."""
        return is_float_tensor(node) and (name_of(node) in _STEPS or calls.own_op(node) is not None)

    pairs = {node: calls.operands(node, "div") or calls.operands(node, "mul") for node in graph.nodes}
    found = [node for node, pair in pairs.items() if pair and is_step(pair[0]) and equals(pair[1], 1)]
    if not found:
        return
    memory = Memory(graph)

    def can_stand_in(source: Node, node: Node) -> bool:
        is_whole = memory.effects[source].returns is not None or not memory.sources(source)
        lies_alike = same_sizes(value(source).stride(), value(node).stride())
        return is_whole and lies_alike and memory.is_dead_after(source, node)

    for node in [node for node in found if can_stand_in(argument(node, 0), node)]:
        _bypass(node, argument(node, 0))
