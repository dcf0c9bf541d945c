"""Hands calls of our own ops back to the compiler, as the plain torch that `_reference` computes them with."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._compat.graphs import trace
from ..._core.geometry import accumulator
from ..._integration.operator import OPERATORS
from . import calls
from .derived import aten, derive, emit, signature
from .memo import recalled
from .metadata import Operand, is_float_tensor, is_tensor, results, unfit, value
from .strides import Strides

_OPS = frozenset({*calls.NORMS, *calls.POOLS, "channel_layer_norm", "global_response_norm", "gated_rms_norm"})
# Where torch has no op for a pool's windows the reference stores every tap, which no compiler makes fast.
_GATHERS = (aten.unfold.default, aten.index.Tensor)


def expand(graph: Graph, strides: Strides, nodes: Iterable[Node]) -> None:
    """Replaces each of `nodes` by what `in_torch` gives for it."""
    for node in nodes:
        made, known = in_torch(node), dict[Operand, Node]()
        taken = {node: 0} if is_tensor(node) else {user: calls.argument(user, 1) for user in node.users}
        for old, index in taken.items():
            with graph.inserting_before(node):
                strides.replace(old, emit(made[index], node, known))
        for old in dict.fromkeys([*taken, node]):
            graph.erase_node(old)


def can_expand(node: Node) -> bool:
    """Whether it is a call of ours that a compiler has good code for. Not of integers, which floats would round."""
    if calls.own_op(node) not in _OPS or calls.own_arguments(node) is None:
        return False
    if not all(map(is_float_tensor, results(node))) or any(unfit(x) for x in node.all_input_nodes if is_tensor(x)):
        return False
    is_taken_apart = is_tensor(node) or all(user.target is operator.getitem for user in node.users)
    return is_taken_apart and _traced(node) is not None


def in_torch(node: Node) -> list[Operand]:
    """The results of a call that `can_expand`."""
    steps: Any = _traced(node)
    made: dict[Node, Any] = dict(zip(steps.find_nodes(op="placeholder"), _variables(node), strict=True))

    def derived(step: Node) -> Operand:
        if step not in made:
            made[step] = derive(step.target, *map_arg(step.args, derived), **map_arg(step.kwargs, derived))  # type: ignore[arg-type]
        return made[step]

    return list(map(derived, steps.output_node().args[0]))


def _variables(node: Node) -> list[Node]:
    """Its tensors, and its sizes that vary."""
    return [x for x in node.all_input_nodes if isinstance(value(x), (torch.Tensor, torch.SymInt))]


def _traced(node: Node) -> Graph | None:
    op, variables = OPERATORS[str(calls.own_op(node))], _variables(node)

    def reference(*given: Any) -> list[torch.Tensor]:
        values = dict(zip(variables, given, strict=True))
        fields = map_arg(node.args, lambda x: values[x] if x in values else _constant(x))
        call = op.definition.validate(op.custom_op.arguments(node.target, fields))
        made = call.reference(accumulator(*(x.dtype for item in (node, *variables) for x in results(item))))
        return [each.to(result.dtype) for each, result in zip(made, results(node), strict=True)]

    places = map_arg(node.args, lambda x: variables.index(x) if x in variables else None)
    with torch.no_grad(), torch.autocast(results(node)[0].device.type, enabled=False):
        key = _traced, node.target, signature(node.args), str(places)
        steps = recalled(key, lambda: trace(reference, list(map(value, variables))))
    return None if any(step.target in _GATHERS for step in steps.nodes) else steps


def _constant(number: Node) -> float:
    """Schemas take plain floats, so the call has fixed any that was symbolic."""
    return float(value(number)) if isinstance(value(number), torch.SymFloat) else value(number)
