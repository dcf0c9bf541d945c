"""Cuts a match out of its graph, with the steps that Inductor would have fused there, as two functions to be timed.

An op that is timed alone misleads, because it also parts the steps before it from those behind it. So a site reaches
to the library calls on either side, or to a tensor that other steps need in any case.
"""

from __future__ import annotations

import functools
import hashlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_aggregate

from ..._compat.dynamo import Sizes
from ..._compat.graphs import expression_of
from ..._compat.symbols import example_of
from ..._core.geometry import dense_strides
from ..._tuning.sites import Program, Site, stored, wait_for
from ..._tuning.workloads import TensorSpec
from ..graph import calls
from ..graph.derived import emit
from ..graph.expansion import can_expand, in_torch
from ..graph.metadata import (
    Operand,
    constant,
    example_order,
    example_sizes,
    is_float_tensor,
    is_small,
    is_tensor,
    results,
    value,
)
from ..match.match import Match
from .layouts import traced_innermost
from .neighbours import Neighbours, repeated

_MOST_STEPS = 48  # on either side of a match
_SMALL, _LARGE = 1 << 18, 1 << 26  # bytes of the input at which a dynamic site is timed too


class Cutter:
    def __init__(self, neighbours: Neighbours) -> None:
        self.neighbours = neighbours
        self.depth: dict[Node, int] = {}  # the most library calls that lie in front of each step, one after another
        for node in neighbours.memory.position:
            before = max(map(self.depth.__getitem__, node.all_input_nodes), default=0)
            is_call = bool(node.all_input_nodes and results(node)) and not neighbours.is_fusable(node)
            self.depth[node] = before + is_call
        targets = (str(node.target) for node in self.depth)
        self.is_autocast = torch.is_autocast_enabled("cuda") or any("autocast" in target for target in targets)


class Cut:
    """One match's site. Sites that are alike have the same `key`, whatever the first call's sizes where those vary."""

    def __init__(self, match: Match, cutter: Cutter) -> None:
        self._match, self._neighbours, self._depth = match, cutter.neighbours, cutter.depth
        self._late: set[Node] = set()  # steps that have to wait for a library call behind the op
        behind = self._behind()
        self._steps = sorted(behind | self._in_front(behind))
        inside = set(self._steps)
        self._inputs = list(dict.fromkeys(x for step in self._steps for x in step.all_input_nodes if x not in inside))
        wanted = (behind - match.members) | {*match.replaced, *repeated(match)}
        self._outputs = [x for x in self._steps if x in wanted and is_tensor(x) and not inside.issuperset(x.users)]
        self._arguments = [x for x in self._inputs if _expressions(value(x)) or is_tensor(x)]
        self._programs = self._program(ours=True), self._program(ours=False)
        halves = (value(x).dtype for x in self._inputs if is_float_tensor(x) and value(x).dtype.itemsize == 2)
        self._autocast = next(halves, None) if cutter.is_autocast else None

    @functools.cached_property
    def key(self) -> str:
        names = {symbol: sympy.Symbol(f"n{i}") for i, symbol in enumerate(self._symbols)}
        described = [program.source for program in self._programs], self._specs(names), self._autocast
        return hashlib.sha256(repr(described).encode()).hexdigest()[:24]

    @property
    def name(self) -> str:
        shape = "x".join(str(constant(n) or "n") for n in value(self._match.input).shape)
        return f"{' + '.join(self._match.launches[0].steps)[-120:]} on {shape[:70]}"

    def site(self) -> Site:
        shapes = (value(x).shape if is_tensor(x) else () for x in self._arguments)
        varying = [[d for d, n in enumerate(shape) if _expressions(n)] for shape in shapes]
        return Site(*self._programs, [*map(self._specs, self._sizes())], varying, self._autocast)

    def _behind(self) -> set[Node]:
        """The members, and the steps that Inductor could fuse onto their results."""
        match, is_fusable = self._match, self._neighbours.is_fusable
        found, waiting = set(match.members), deque([*match.replaced, *repeated(match)])
        while waiting and len(found) < len(match.members) + _MOST_STEPS:
            source = waiting.popleft()
            for user in (user for user in source.users if user not in found and is_fusable(user)):
                if self._depth[user] <= self._depth[match.last]:
                    found.add(user)
                    waiting.append(user)
                elif source in match.staying:  # Inductor may compute that again here, and never store it
                    found.add(user)
                    self._late.add(user)
        for node in sorted(found - match.members, reverse=True):
            if found.isdisjoint(node.users) and (self._neighbours.memory.effects[node].is_view or not is_tensor(node)):
                found.remove(node)
        return found

    def _in_front(self, steps: set[Node]) -> set[Node]:
        """Those that only these steps need, and small ones, which Inductor computes again for each user."""
        found, waiting = set(steps), deque(sorted(steps, reverse=True))
        while waiting and len(found) < len(steps) + _MOST_STEPS:
            step = waiting.popleft()
            for node in () if step in self._late else step.all_input_nodes:
                takes_no_tuple = all(is_tensor(x) or not results(x) for x in node.all_input_nodes)
                if node not in found and is_tensor(node) and self._neighbours.is_fusable(node) and takes_no_tuple:
                    if found.issuperset(node.users) or is_small(node, self._match.input):
                        found.add(node)
                        waiting.append(node)
        return found - steps

    def _program(self, ours: bool) -> Program:
        match, graph, holder = self._match, Graph(), self._neighbours.holder
        constants = (x for x in self._inputs if x not in self._arguments)
        made: dict[Any, Any] = {x: map_aggregate(value(x), example_of) for x in constants}
        made |= {x: graph.placeholder(f"argument{i}") for i, x in enumerate(self._arguments)}
        first = made[self._arguments[0]]
        written = {holder(x) for step in self._steps for x in self._neighbours.memory.effects[step].writes}
        for x in self._arguments:  # in the whole graph, a write to an intermediate tensor need not reach memory
            if holder(x) in written and holder(x).op.startswith("call_"):
                made[x] = graph.call_method("clone", (made[x],))
        # A late step may stand before the last member, but runs after it.
        for step in sorted(self._steps, key=self._late.__contains__):
            for x in step.all_input_nodes if step in self._late and is_tensor(match.last) else ():
                if x in self._arguments and is_tensor(x):
                    graph.call_function(wait_for, (made[x], made[match.last]))
            if ours and step is match.last:
                made |= zip(match.replaced, [emit(result, first, made) for result in match.results()], strict=True)
            elif ours and step in match.removed:
                continue
            elif can_expand(step):
                handed = tuple(emit(result, first, made) for result in in_torch(step))
                made[step] = handed[0] if is_tensor(step) else handed
            else:
                args, kwargs = torch.fx.map_arg((step.args, step.kwargs), made.__getitem__)
                made[step] = graph.create_node(step.op, step.target, args, kwargs)
        outputs = ((made[x], value(x).dtype, self._order(x, self._wanted_innermost(x))) for x in self._outputs)
        graph.output([graph.call_function(stored, each) for each in outputs])
        return Program.of(graph)

    def _wanted_innermost(self, output: Node) -> int | None:
        layouts = self._neighbours.layouts
        convolutions = (user for user in output.users if calls.name_of(user) in calls.CONVOLUTIONS)
        if any(layouts.innermost(convolution) == 1 for convolution in convolutions):
            return 1
        is_returned = any(user.op == "output" for user in output.users)
        return traced_innermost(output) if is_returned else layouts.innermost(output)

    @staticmethod
    def _order(tensor: Operand, innermost: int | None) -> list[int]:
        return sorted(example_order(tensor), key=lambda d: d == innermost)

    def _specs(self, values: Mapping[sympy.Expr, Any]) -> list[Any]:
        """Of the arguments, each in the layout that Inductor will have given it."""

        def size(n: Any) -> Any:
            given = sympy.sympify(expression_of(n)).xreplace(values) if _expressions(n) else example_of(n)
            return int(found) if (found := sympy.sympify(given)).is_Integer else found

        specs = []
        for x in self._arguments:
            if not is_tensor(x):
                specs.append(map_aggregate(tuple(value(x)) if isinstance(value(x), tuple) else value(x), size))
                continue
            strides, innermost = tuple(map(size, value(x).stride())), self._neighbours.layouts.innermost(x)
            if innermost != traced_innermost(x) and not _expressions(value(x)):
                strides = dense_strides(example_sizes(x), self._order(x, innermost))
            specs.append(TensorSpec(tuple(map(size, value(x).shape)), value(x).dtype, strides))
        return specs

    @functools.cached_property
    def _symbols(self) -> list[sympy.Expr]:
        found = (sympy.sympify(expression_of(n)) for x in self._arguments for n in _expressions(value(x)))
        return list(dict.fromkeys(symbol for each in found for symbol in sorted(each.free_symbols, key=str)))

    def _sizes(self) -> list[dict[sympy.Expr, int]]:
        """The symbols' values in the first call, and for a small and a large input that the graph's guards admit."""
        if not self._symbols:
            return [{}]
        sizes = Sizes(next(n for x in self._arguments for n in _expressions(value(x))))
        x, first = value(self._match.input), {symbol: sizes.example(symbol) for symbol in self._symbols}
        nbytes = sympy.sympify(expression_of(x.numel() * x.element_size()))
        found = [first]
        for factor, is_reached in ((0.5, lambda n: n <= _SMALL), (2, lambda n: n >= _LARGE)):
            values, waiting = first, deque(symbol for symbol in self._symbols if symbol in nbytes.free_symbols)
            while waiting and not is_reached(nbytes.xreplace(values)):
                symbol = waiting.popleft()
                if sizes.admits(changed := values | {symbol: int(values[symbol] * factor)}):
                    values = changed
                    waiting.append(symbol)
            found += [values] * (values not in found)
        return found


def _expressions(item: object) -> list[torch.SymInt]:
    """The sizes in a value that vary."""
    if isinstance(item, torch.Tensor):
        return _expressions((*item.shape, *item.stride()))
    if isinstance(item, (tuple, list)):
        return [n for part in item for n in _expressions(part)]
    return [item] if isinstance(item, torch.SymInt) and has_free_symbols(item) else []
