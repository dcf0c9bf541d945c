"""From a validated call to something that runs: results, configuration, schedule, and the cache of those."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _configs
from .._core.bounded import writing
from .._core.geometry import View, accumulator
from .._core.schedule import Config, Problem, Schedule
from .._core.scopes import is_batch_invariant
from .._core.target import Target, target_of
from .._reference.quantization import rounded
from . import launch
from .aliasing import OverlapGuard

T = TypeVar("T")
Arguments = dict[str, Any]
Views = Mapping[str, View]
# Takes a call's tensors and their addresses, and returns what the public function does.
Runner = Callable[[Sequence[Tensor], list[Any]], Any]


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def result_slot(index: int) -> str:
    return f"result{index or ''}"


def as_returned(results: Sequence[T]) -> T | tuple[T, ...] | None:
    """None, one result or a tuple of them."""
    return tuple(results) if len(results) > 1 else results[0] if results else None


@dataclass(frozen=True)
class Call:
    """What an op's definition makes of its arguments. Shapes may be symbolic until `lower` or `reference` is called."""

    results: Sequence[Result]  # before `out`, `out_dtype` and autocast, which concern the first alone
    lower: Callable[[Views], Problem]  # views go by argument name, and the results' by `result_slot`
    reference: Callable[[torch.dtype], Sequence[Tensor]]  # plain torch, working in the given dtype; not yet rounded
    updates: tuple[str, ...] = ()  # arguments written beside the results
    in_place: tuple[str, ...] = ()  # arguments that a program reads just where it writes its results
    operands: tuple[str, ...] = ()  # arguments that stand in for a result in other calls of the op, but not in this one
    # These two follow from the signature: for each result, the argument that receives it or else its `result_slot`.
    slots: Sequence[str] = ()
    returned: Sequence[str] = ()


class Request:
    """One validated call. It holds the caller's tensors, so it is never cached."""

    def __init__(
        self, op: str, arguments: Arguments, options: Arguments, call: Call, target: Target | None = None,
        views: Views | None = None,
    ) -> None:  # fmt: skip
        """`options` has the default of each argument that is no real number. `views` are for fake tensors."""
        self.op, self.arguments, self.options, self.call = op, arguments, options, call
        self.tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        self.device = next(iter(self.tensors.values())).device
        self.target = target or target_of(self.device)
        if is_batch_invariant():
            self.target = replace(self.target, batch_invariant=True)
        self.given = dict(views or {name: View.of(name, tensor) for name, tensor in self.tensors.items()})
        self.results = [
            self.given.get(slot) or View(slot, dtype, tuple(shape), tuple(strides))
            for slot, (shape, strides, dtype) in zip(call.slots, call.results, strict=True)
        ]
        self.fresh = [view for view in self.results if view.slot not in self.given]
        self.written = [name for name in (*call.slots, *call.updates) if name in self.given]
        self.returned = call.returned

    @property
    def is_empty(self) -> bool:
        """There is nothing to compute, and so no problem to configure."""
        return not any(view.numel for view in self.results)

    @functools.cached_property
    def problem(self) -> Problem:
        return self.call.lower(self.given | {result_slot(i): view for i, view in enumerate(self.results)})

    def candidates(self) -> list[Config]:
        """Every configuration that may run this call, the heuristic's first."""
        if self.target.batch_invariant:  # a table's choice depends on the batch
            return [self.problem.heuristic(self.target)]
        return list(dict.fromkeys([self.problem.heuristic(self.target), *self.problem.candidates(self.target)]))

    def choice(self) -> _configs.Choice:
        return _configs.choose(self)

    def schedule(self, config: Config | None = None) -> Schedule:
        schedule = Schedule(self.target)
        if not self.is_empty:
            self.problem.build(config or self.choice().config, schedule)
        return schedule

    def bytes_moved(self, schedule: Schedule | None = None) -> int:
        """Each operand read once and each result written once, plus what `schedule` reads again."""
        views = {view.slot: view for view in (*self.given.values(), *self.results)}
        return sum(view.nbytes for view in views.values()) + (schedule.reread_bytes if schedule else 0)

    def is_loaded(self) -> bool:
        """Whether it can run without compiling or loading a kernel."""
        schedule = self.schedule()
        return launch.is_loaded(schedule, self.device) or bool(self._stand_in(schedule))

    def runner(self, config: Config | None = None, order: Sequence[str] | None = None) -> Runner:
        """Runs this call on any tensors like its own, given in `order`."""
        order = list(order or self.given)
        guard = self._guard(order)
        schedule = self.schedule(config)
        if config is None and not plans.warming and (stand_in := self._stand_in(schedule)):
            program = launch.program_of(stand_in, order, self.fresh, self.device)
        else:
            program = launch.load(schedule, order, self.fresh, self.device)
        slots = [*order, *(view.slot for view in self.fresh)]
        written = [order.index(name) for name in self.written]
        deliver = operator.itemgetter(*map(slots.index, self.returned)) if self.returned else lambda tensors: None

        def run(tensors: Sequence[Tensor], addresses: list[Any]) -> Any:
            guard(addresses)
            increment_version([tensors[i] for i in written])
            made = program(tensors, addresses)
            return deliver((*tensors, *made) if type(made) is tuple else (*tensors, made))

        return program if not written and list(self.returned) == slots[len(order) :] else run

    def run(self, config: Config | None = None) -> Any:
        """With the kernels, bypassing the plan cache."""
        tensors = list(self.tensors.values())
        return self.runner(config)(tensors, [tensor.data_ptr() for tensor in tensors])

    def run_reference(self) -> Any:
        """With plain torch, in the layouts and dtypes that the kernels give."""
        self._guard(list(self.given))([tensor.data_ptr() for tensor in self.tensors.values()])
        dtype = accumulator(*(view.dtype for view in (*self.given.values(), *self.results)))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            values = self.call.reference(dtype)
            slots = self.tensors | {view.slot: view.empty(self.device) for view in self.fresh}
            # Last first: `out` may be the input, which a later value may still be a view of.
            for view, value in reversed(list(zip(self.results, values, strict=True))):
                slots[view.slot].copy_(rounded(value, view.dtype))
        return as_returned([slots[name] for name in self.returned])

    def _stand_in(self, schedule: Schedule) -> launch.Loaded | None:
        """What `warm_up` has loaded for this call, if its own kernels are not."""
        stand_ins = plans.stand_ins
        return stand_ins(self) if stand_ins and not launch.is_loaded(schedule, self.device) else None

    def _guard(self, order: Sequence[str]) -> OverlapGuard:
        return OverlapGuard([self.given[name] for name in order], self.written, self.call.in_place)


class PlanCache:
    """Runners by call signature. Readers use `entries` directly and take no lock; the oldest entry goes first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.entries: dict[Hashable, Runner] = {}
        self.generation = 0  # counts `forget_runners`, for those who hold on to a runner
        self.warming: list[Callable[[Request], None]] = []  # for each open `warm_up`, what new calls are shown to
        self.stand_ins: Callable[[Request], launch.Loaded | None] | None = None  # what those have loaded

    def clear(self) -> None:
        """To be called when stored configurations change."""
        self.stand_ins = None
        self.forget_runners()

    def forget_runners(self) -> None:
        with writing:
            self.entries.clear()
            self.generation += 1


plans = PlanCache(limit=4096)
