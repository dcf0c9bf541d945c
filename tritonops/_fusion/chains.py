"""A chain is a run of nodes that one op could replace: a norm or a pool, with steps before and after it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from .._integration.operator import OPERATORS
from .._runtime.planning import Arguments
from . import nodes
from .values import Derived, derive, parts, unfit, value

# In the order in which the kernels apply them, going outwards from the op.
_PROLOGUE = ("pre_activation", "pre_add", "pre_mul", "pre_bias")
_EPILOGUE = ("weight", "bias", "post_mul", "post_add", "activation")


class Declined(Exception):
    """Says why a call is left to PyTorch."""


@dataclass(frozen=True, eq=False)
class Chain:
    op: str
    arguments: Arguments  # of the public function, with nodes and derived values for tensors
    root: Node  # the node at which it was found
    last: Node  # the node that the result stands for
    members: frozenset[Node]  # all that it computes or looks through; those with other users stay in the graph
    steps: tuple[str, ...]  # for the report
    sum: Node | None = None  # the member that the second result stands for
    view: Callable[[Derived], Derived] | None = None  # from the op's result to the shape of `last`

    @classmethod
    def of(cls, op: str, arguments: Arguments, root: Node, members: Iterable[Node] = ()) -> Chain:
        members = frozenset({root, *members})
        return cls(op, OPERATORS[op].definition.bind((), arguments), root, max(members), members, (op,))

    @property
    def input(self) -> Any:
        return self.arguments["input"]

    @property
    def calls(self) -> tuple[Chain, ...]:
        """One chain for each call of the op."""
        return (self,)

    @property
    def working(self) -> tuple[torch.dtype, ...]:
        """The dtypes that a step inside the op may have. Rounding to any other is part of the model's meaning."""
        source = value(self.input).dtype
        if (other := self.arguments.get("pre_add")) is not None and "return_sum" in self.arguments:
            source = torch.result_type(value(self.input), value(other))
        return (source,) if source == torch.float64 else (source, torch.float32)

    def is_plain(self, op: str) -> bool:
        """Whether it is this norm of the last dim, with at most a weight."""
        steps = (self.arguments.get(name) for name in (*_PROLOGUE, *_EPILOGUE[1:]))
        return self.op == op and all(x is None for x in steps) and len(value(self.arguments["normalized_shape"])) == 1

    def takes(self, keyword: str) -> bool:
        """Whether the op has this fusion, and has been given neither it nor one that lies further out."""
        order = _PROLOGUE if keyword in _PROLOGUE else _EPILOGUE
        further = order[order.index(keyword) :]
        return keyword in self.arguments and all(self.arguments.get(name) is None for name in further)

    def having(self, *members: Node, **arguments: Any) -> Chain:
        return replace(self, arguments=self.arguments | arguments, members=self.members | set(members))

    def before(self, node: Node, step: str, **arguments: Any) -> Chain:
        return replace(self.having(node, **arguments), steps=(step, *self.steps))

    def after(self, node: Node, step: str | None, **arguments: Any) -> Chain:
        return replace(self.having(node, **arguments), last=node, steps=(*self.steps, step) if step else self.steps)

    @functools.cached_property
    def operands(self) -> frozenset[Node]:
        given = [item for call in self.calls for item in call.arguments.values()]
        return frozenset(part for part in parts(given) if isinstance(part, Node))

    @functools.cached_property
    def staying(self) -> frozenset[Node]:
        """The members that the rest of the graph, or the op itself, still needs."""
        staying: set[Node] = set()
        for member in sorted(self.members - {self.last, self.sum}, reverse=True):
            if member in self.operands or any(user in staying or user not in self.members for user in member.users):
                staying.add(member)
        return frozenset(staying)

    def excludes(self, other: Chain) -> bool:
        """Whether one of the two removes a node that the other computes or looks through."""
        return not (self.members & other.members) <= (self.staying & other.staying)

    def can_move(self) -> bool:
        """The op runs where the last member did, since operands such as a shortcut may be computed only just before."""
        if self.root in self.staying or self.sum in self.operands or self.sum in _inputs(self.staying):
            return False
        if self.sum is not None and any(user not in self.members and user < self.last for user in self.sum.users):
            return False
        node = min(self.members)
        while node is not self.last:
            if (node in self.staying or node not in self.members) and not self._is_unaffected_by(node):
                return False
            node = node.next
        return True

    def _is_unaffected_by(self, node: Node) -> bool:
        written = nodes.overwrites(node)
        return nodes.is_pure(node) or (written not in self.operands and nodes.is_private(written, node))

    def call(self, **further: Any) -> Derived:
        """Calling the op on fake tensors applies its validation, and may decline."""
        try:
            arguments = {name: map_aggregate(item, _as_argument) for name, item in self.arguments.items()}
            overload, fields = OPERATORS[self.op].custom_op.overload(arguments | further)
            return derive(overload, *fields)
        except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            raise Declined(str(error).partition("\n")[0]) from None

    def results(self) -> list[Derived]:
        """What replaces `last` and `sum`."""
        originals = [self.last] if self.sum is None else [self.last, self.sum]
        first = value(self.last)[0] if isinstance(value(self.last), (tuple, list)) else value(self.last)
        call = self.call(out_dtype=first.dtype, **({} if self.sum is None else {"return_sum": True}))
        results = [call] if self.sum is None else [derive(operator.getitem, call, index) for index in (0, 1)]
        for result, original in zip(results, originals, strict=True):
            ours, theirs = (x[0] if isinstance(x, (tuple, list)) else x for x in (result.value, value(original)))
            if ours.dtype != theirs.dtype:
                raise Declined(f"torch gives {theirs.dtype} here, and the kernels {ours.dtype}")
        return results if self.view is None else [self.view(results[0]), *results[1:]]


def _inputs(members: Iterable[Node]) -> set[Node]:
    return {operand for member in members for operand in member.all_input_nodes}


def _as_argument(item: Any) -> Any:
    """Ops take tensors and sizes from the graph, and everything else as constants."""
    known = value(item)
    if isinstance(known, Tensor):
        if reason := unfit(item):
            raise Declined(reason)
        return item
    if isinstance(known, torch.SymInt):
        return int(known) if item is known else item
    if isinstance(known, (torch.SymFloat, torch.SymBool)):
        return float(known) if isinstance(known, torch.SymFloat) else bool(known)
    if isinstance(item, Node) and isinstance(known, (tuple, list)):  # such as `x.shape[-1:]`, under dynamic shapes
        return [_as_argument(derive(operator.getitem, item, index)) for index in range(len(known))]
    if isinstance(item, Node) and not isinstance(known, (int, float)):
        raise Declined("an argument is computed in the graph")
    return known
