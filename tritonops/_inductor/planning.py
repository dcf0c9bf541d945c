"""Plans a call of a graph, whose sizes may be symbolic: the launches that are right at every size that it admits."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import triton.language as tl

from .._compat.flat import KernelCall, Placement, Size, SizeRange
from .._compat.symbols import Symbols, expression_of
from .._core import symbolic
from .._core.geometry import VECTOR_BYTES, View, clamp
from .._core.schedule import Config, Schedule
from .._core.target import Target
from .._integration.definition import Definition
from .._runtime.planning import Arguments, Request
from .entry import kernel_call

_USUAL_SIZE = 1024  # stands for the example of a size that depends on data
_LARGE_ELEMENTS = 1 << 28  # of a tensor for which the heuristic chooses an algorithm that takes any size


@dataclass(frozen=True)
class Plan:
    calls: Sequence[KernelCall]
    buffers: Mapping[str, Placement]  # to allocate, by slot: the fresh results and the scratch
    returned: Sequence[str]
    written: Sequence[str]
    guards: Sequence[sympy.Basic]  # the sizes for which the calls are right


class GraphCall:
    """A call whose tensors are `Placement`s, and whose integers may be a graph's expressions."""

    def __init__(
        self, definition: Definition, arguments: Arguments, target: Target, range_of: Callable[[sympy.Expr], SizeRange]
    ) -> None:
        self._definition, self._arguments, self._target, self._range_of = definition, arguments, target, range_of
        self._names: dict[sympy.Expr, str] = {}  # of each symbolic factor of a size, for messages
        for name, value in arguments.items():
            for place, size in _sizes_in(name, value):
                for factor in self._factors(size)[1]:
                    self._names.setdefault(factor, place if factor == size else f"({place} / {size / factor})")
        self._ranges = {factor: range_of(factor) for factor in self._names}
        self._usual = {
            factor: each.example or clamp(_USUAL_SIZE, each.least, each.most or _USUAL_SIZE)
            for factor, each in self._ranges.items()
        }

    @property
    def in_place(self) -> Collection[str]:
        """The arguments that the kernels read just where they write."""
        return self._request(self._usual).call.in_place

    def for_graph(self) -> Plan | None:
        """With the kernels of an eager call at the example's sizes. None unless those suit all other sizes too."""
        if any(each.example is None for each in self._ranges.values()):
            return None
        eager = self._request(self._usual)
        config = None if eager.is_empty else eager.choice().config
        schedule = eager.schedule(config)
        if not self._names:
            return _plan(eager, schedule, int, [])
        with symbolic.guarded() as assumptions:
            plan, general, conditions = self._symbolic(self._usual, config, assumptions)
        return plan if not conditions and _kernels(general) == _kernels(schedule) else None

    def for_package(self) -> Plan:
        """Right over the whole exported range, since a package checks no guard and cannot compile again."""
        if plan := None if self._names else self.for_graph():
            return plan
        refusals = []
        for sizes, config in self._attempts():
            plan, _, conditions = self._symbolic(sizes, config, [])
            if not conditions:
                return plan
            refusals.append(conditions)
        needed = " and ".join(map(str, min(refusals, key=lambda conditions: sum(c.is_Equality for c in conditions))))
        raise RuntimeError(
            f"tritonops.{self._definition.name} has no kernel for the whole exported range: it needs {needed}. "
            "Declare that with torch.export.Dim(min=..., max=...), or leave the size out of dynamic_shapes"
        )

    def _attempts(self) -> Iterator[tuple[dict[sympy.Expr, int], Config | None]]:
        """The choices for the example and for a declared bound, and then each algorithm at ever larger sizes."""
        usual = self._request(self._usual)
        yield self._usual, None if usual.is_empty else usual.choice().config
        most = {factor: each.most for factor, each in self._ranges.items() if each.most}
        if len(most) == len(self._ranges):
            yield most, self._request(most).choice().config
        elements = max(1, *(view.numel for view in usual.given.values()))
        growth = max(1.0, _LARGE_ELEMENTS / elements) ** (1 / len(self._ranges))
        uneven = {factor: min(n + 1, most.get(factor, n + 1)) for factor, n in self._usual.items()}
        large = {factor: int(n * growth) for factor, n in self._usual.items()} | most
        for sizes in (self._usual, uneven, large):
            by_algorithm: dict[str, Config] = {}
            for config in self._request(sizes).candidates():
                by_algorithm.setdefault(config.algorithm, config)
            yield from ((sizes, config) for config in by_algorithm.values())

    def _symbolic(
        self, sizes: Mapping[sympy.Expr, int], config: Config | None, assumptions: Sequence[torch.SymBool]
    ) -> tuple[Plan, Schedule, list[sympy.Basic]]:
        """The plan, its schedule, and the conditions beyond `assumptions` under which it is right, for people."""
        symbols = Symbols()
        values = {factor: symbols.new(n, *self._ranges[factor][1:]) for factor, n in sizes.items()}
        factors = {expression_of(value): factor for factor, value in values.items()}

        def translate(value: int | torch.SymBool) -> Size:
            if not isinstance(value, (torch.SymInt, torch.SymBool)):
                return value
            expression = expression_of(value).xreplace(factors)
            return int(expression) if expression.is_Integer else expression

        with symbols.fake_tensors():
            request = self._request(values)  # what validation requires of the sizes, tracing has already ensured
            conditions = symbols.watch()
            schedule = request.schedule(config)
            plan = _plan(request, schedule, translate, assumptions)
        names = {symbol: sympy.Symbol(self._names[factor]) for symbol, factor in factors.items()}
        return plan, schedule, [condition.xreplace(names) for condition in conditions()]

    def _request(self, values: Mapping[sympy.Expr, int | torch.SymInt]) -> Request:
        """On meta tensors, with `values` for the symbolic factors."""

        def size(n: Size) -> int:
            coefficient, factors = self._factors(n)
            return math.prod((values[factor] for factor in factors), start=coefficient)  # type: ignore[return-value]

        arguments: Arguments = {}
        views = {}
        for name, value in self._arguments.items():
            if isinstance(value, Placement):
                shape, strides = tuple(map(size, value.shape)), tuple(map(size, value.strides))
                views[name] = View(name, value.dtype, shape, strides, self._misalignment(value))
                arguments[name] = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
            else:
                arguments[name] = _with_sizes(value, size)
        return self._definition.bound_request(arguments, self._target, views)

    def _factors(self, size: Size) -> tuple[int, list[sympy.Expr]]:
        """An integer, and the positive expressions that it is multiplied by.

        Each of those becomes one symbol, so that a stride is plainly the product of the sizes inside it, whatever
        roundings those came from.
        """
        if isinstance(size, int) or size.is_Integer:
            return int(size), []
        coefficient, product = sympy.factor(size).as_coeff_Mul()
        factors = [base for base, power in product.as_powers_dict().items() for _ in range(int(power))]
        is_plain = (
            coefficient.is_Integer and coefficient > 0 and all((self._range_of(f).example or 1) > 0 for f in factors)
        )
        return (int(coefficient), factors) if is_plain else (1, [size])

    def _misalignment(self, tensor: Placement) -> int:
        """The least that there can be, where it is not known."""
        coefficient, factors = self._factors(tensor.offset)
        offset = coefficient * tensor.dtype.itemsize % VECTOR_BYTES
        return offset if tensor.is_aligned and not (offset and factors) else tensor.dtype.itemsize


def _plan(
    request: Request, schedule: Schedule, translate: Callable[[Any], Size], assumptions: Sequence[torch.SymBool]
) -> Plan:
    buffers = {
        view.slot: Placement(view.dtype, (*map(translate, view.shape),), (*map(translate, view.strides),))
        for view in (*request.fresh, *(view for view, _ in schedule.scratch))
    }
    written = [*request.written, *buffers]
    calls = [kernel_call(launch, translate, written) for launch in schedule.launches]
    returned = [view.slot for view in request.fresh]
    return Plan(calls, buffers, returned, written, [*map(translate, assumptions)])


def _sizes_in(name: str, value: object) -> list[tuple[str, Size]]:
    """Each with how a user would spell it."""
    if isinstance(value, Placement):
        strides = [(f"{name}.stride({i})", n) for i, n in enumerate(value.strides)]
        return _sizes_in(f"{name}.shape", value.shape) + strides
    if isinstance(value, (tuple, list)):
        return [pair for i, item in enumerate(value) for pair in _sizes_in(f"{name}[{i}]", item)]
    return [(name, value)] if isinstance(value, sympy.Expr) else []


def _with_sizes(value: object, size: Callable[[Size], int]) -> object:
    if isinstance(value, (tuple, list)):
        return type(value)(_with_sizes(item, size) for item in value)
    return size(value) if isinstance(value, sympy.Expr) else value


def _kernels(schedule: Schedule) -> list[object]:
    """What decides the code of a schedule's kernels, and none of their run-time values."""

    def outline(value: object) -> object:
        if isinstance(value, symbolic.Computed):
            return outline(value.like) if value.like else value.function
        if isinstance(value, tuple):
            return tuple(map(outline, value))
        if isinstance(value, View):
            return value.dtype, not value.misalignment
        return repr(value) if isinstance(value, tl.constexpr) else int if symbolic.is_symbolic(value) else type(value)

    return [(each.kernel, each.options, outline((each.tensors, *each.marked_args))) for each in schedule.launches]
