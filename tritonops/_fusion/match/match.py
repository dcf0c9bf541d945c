"""A match is a group of nodes that one op could replace: a norm, a pool or a layer, with the steps around it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from ..._core.fused import AFTER, BEFORE
from ..._integration.definition import REFUSALS
from ..._integration.operator import OPERATORS
from ..._runtime.planning import Arguments
from ..graph.calls import LAYERS
from ..graph.derived import derive, parts
from ..graph.metadata import Derived, Operand, is_number, is_small, results, unfit, value

M = TypeVar("M", bound="Match")
# In the order in which the kernels apply them, going outwards from the op.
_PROLOGUE, _EPILOGUE = BEFORE[::-1], ("weight", "bias", *AFTER)


class Declined(Exception):
    """Says why a call is left to PyTorch."""


@dataclass(frozen=True, eq=False)
class Match:
    """It claims only that the op computes what its members do. `legality` decides whether it may replace them."""

    op: str
    arguments: Arguments  # of the public function, with nodes and derived calls for tensors
    anchor: Node  # the node at which it was found
    last: Node  # the node that the result stands for, and where the op runs
    members: frozenset[Node]  # all that it computes or looks through; those with other users stay in the graph
    steps: tuple[str, ...]  # for the report
    extras: tuple[Node, ...] = ()  # the members that the op's further results stand for
    view: Callable[[Operand], Operand] | None = None  # from the op's result to the shape of `last`
    inner: Node | None = None  # the member that the result stands for, where `out` is only a part of `last`
    extra_view: Callable[[Operand], Operand] | None = None  # from a further result to the shape and dtype of its extra

    @classmethod
    def of(cls, op: str, arguments: Arguments, anchor: Node, members: Iterable[Node] = ()) -> Match:
        members = frozenset({anchor, *members})
        return cls(op, OPERATORS[op].definition.bind((), arguments), anchor, max(members), members, (op,))

    @classmethod
    def spelled_out(cls, op: str, arguments: Arguments, anchor: Node, *members: Node) -> Match | None:
        """Of an op that is written in arithmetic. None if the graph needs one of the intermediate values."""
        match = cls.of(op, arguments, anchor, members)
        return None if match.staying else match

    def becoming(self, op: str, **arguments: Any) -> Match:
        """The same members, as a call of another op."""
        return replace(self, op=op, arguments=OPERATORS[op].definition.bind((), arguments))

    def as_a(self, kind: type[M], **changes: Any) -> M:
        """As a subclass, which builds its results in another way."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(Match)} | changes)

    def having(self, *members: Node, **arguments: Any) -> Match:
        return replace(self, arguments=self.arguments | arguments, members=self.members | set(members))

    def before(self, node: Node, step: str, **arguments: Any) -> Match:
        return replace(self.having(node, **arguments), steps=(step, *self.steps))

    def after(self, node: Node, step: str | None, **arguments: Any) -> Match:
        return replace(self.having(node, **arguments), last=node, steps=(*self.steps, step) if step else self.steps)

    @property
    def input(self) -> Any:
        return self.arguments["input"]

    @property
    def launches(self) -> tuple[Match, ...]:
        """One match for each call of the op."""
        return (self,)

    @property
    def replaced(self) -> tuple[Node, ...]:
        """The members whose users get the op's results."""
        return self.last, *self.extras

    @property
    def stream_dtype(self) -> torch.dtype:
        """That of the tensor that is normalized or pooled. A norm rounds the sum of its prologue to it."""
        if self.op in LAYERS:  # autocast may multiply in another dtype than the input's
            return value(self.anchor).dtype
        other = self.arguments.get("pre_add") if "return_sum" in self.arguments else None
        return value(self.input).dtype if other is None else torch.result_type(value(self.input), value(other))

    @property
    def working(self) -> tuple[torch.dtype, ...]:
        """The dtypes that a step inside the op may have. Rounding to any other is part of the model's meaning."""
        stream = self.stream_dtype
        return (stream,) if stream == torch.float64 else (stream, torch.float32)

    @property
    def has_prologue(self) -> bool:
        return any(self.arguments.get(name) is not None for name in _PROLOGUE)

    def is_plain(self, op: str) -> bool:
        """Whether it is this norm of the last dim, with at most a weight."""
        if self.op != op or self.has_prologue or any(self.arguments.get(name) is not None for name in _EPILOGUE[1:]):
            return False
        return len(value(self.arguments["normalized_shape"])) == 1

    def takes(self, keyword: str) -> bool:
        """Whether the op has this fusion, and has been given neither it nor one that lies further out."""
        order = _PROLOGUE if keyword in _PROLOGUE else _EPILOGUE
        further = order[order.index(keyword) :]
        return keyword in self.arguments and all(self.arguments.get(name) is None for name in further)

    @functools.cached_property
    def operands(self) -> frozenset[Node]:
        given = [item for launch in self.launches for item in launch.arguments.values() if item is not None]
        return frozenset(part for part in parts(given) if isinstance(part, Node))

    @functools.cached_property
    def staying(self) -> frozenset[Node]:
        """The members that the rest of the graph, or the op itself, still needs."""
        staying: set[Node] = set()
        for member in sorted(self.members.difference(self.replaced), reverse=True):
            if member in self.operands or any(user in staying or user not in self.members for user in member.users):
                staying.add(member)
        return frozenset(staying)

    @functools.cached_property
    def removed(self) -> frozenset[Node]:
        return self.members - self.staying

    @property
    def repeats_a_pass(self) -> bool:
        """Whether a large step is computed both by the op and by the graph."""
        return any(not is_small(member, self.input) for member in self.staying)

    def call(self, **further: Any) -> Derived:
        """Calling the op on fake tensors applies its validation, and may decline."""
        spellings = OPERATORS[self.op].definition.spellings
        try:
            arguments = {
                name: _as_argument(item, takes_sizes=name in spellings and "SymInt" in spellings[name].fields[0])
                for name, item in self.arguments.items()
            }
            overload, given = OPERATORS[self.op].custom_op.overload(arguments | further)
            return derive(overload, *given)
        except REFUSALS as error:
            raise Declined(str(error).partition("\n")[0]) from None

    def results(self, follows_autocast: bool = False) -> list[Operand]:
        """What takes the place of each of `replaced`.

        With `follows_autocast`, a match that converts nothing leaves its dtype to the op, as torch's own calls do.
        """
        dtypes = [results(node)[0].dtype for node in self.replaced]
        is_uniform = all(x.dtype == dtypes[0] for node in (self.input, *self.members) for x in results(node)[:1])
        call = self.call(out_dtype=self.arguments.get("out_dtype") if follows_autocast and is_uniform else dtypes[0])
        count = len(self.replaced)
        made: list[Operand] = [derive(operator.getitem, call, i) for i in range(count)] if self.extras else [call]
        made[1:] = map(self.extra_view, made[1:]) if self.extra_view else made[1:]
        for result, dtype in zip(made, dtypes, strict=True):
            if results(result)[0].dtype != dtype:
                raise Declined(f"torch gives {dtype} here, and the kernels {results(result)[0].dtype}")
        return made if self.view is None else [self.view(made[0]), *made[1:]]


def _as_argument(item: Any, takes_sizes: bool) -> Any:
    """Ops take tensors from the graph, sizes where their schemas have a `SymInt`, and all else as constants."""
    if isinstance(item, (tuple, list)):
        return map_aggregate(item, lambda inner: _as_argument(inner, takes_sizes))
    if not isinstance(item, (Node, Derived)):
        return item
    known = value(item)
    if isinstance(known, Tensor):
        if reason := unfit(item):
            raise Declined(reason)
        return item
    if isinstance(known, torch.SymInt) and takes_sizes:
        return item
    if isinstance(known, (tuple, list)):  # such as `x.shape[-1:]`, under dynamic shapes
        return [_as_argument(derive(operator.getitem, item, index), takes_sizes) for index in range(len(known))]
    if not is_number(item):
        raise Declined("an argument is computed in the graph")
    return float(known) if isinstance(known, torch.SymFloat) else known
