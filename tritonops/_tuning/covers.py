"""Loaded kernels for every size of a kind of call: the variants that a graph with dynamic sizes would hold."""

from __future__ import annotations

import collections
import functools
import os
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from .._compat.flat import Placement
from .._compat.symbols import evaluator
from .._compat.triton import compile_flat
from .._core.geometry import View, same_walk
from .._core.schedule import Schedule
from .._inductor.graph_call import GraphCall
from .._inductor.planning import Plan, for_graph
from .._inductor.samples import samples
from .._integration.operator import OPERATORS
from .._runtime import launch
from .._runtime.planning import Request
from .kinds import kinds

Key = TypeVar("Key", bound=Hashable)

_MOST_KERNELS = 32  # of a kind of call that has no cover
_MOST_THREADS = 16


class Covers:
    def __init__(self) -> None:
        self._by_kind: dict[Hashable, list[_Cover]] = collections.defaultdict(list)
        self._kernels: dict[tuple[str, torch.device], CompiledKernel] = {}

    def __call__(self, request: Request) -> launch.Loaded | None:
        return next(filter(None, (cover(request) for cover in self._by_kind.get(_kind(request), ()))), None)

    def add(self, request: Request) -> None:
        known = self._by_kind[_kind(request)]
        if not all(view.numel for view in (*request.given.values(), *request.results)):
            return
        for call in kinds(request):
            if any(cover.described == repr(call.tensors) for cover in known):
                continue
            if (plan := for_graph(call)) is None:
                _load_the_likeliest(call, request)
                plan = Plan([], {}, [])
            wanted = {(repr(each.kernel), request.device): each.kernel for v in plan.variants for each in v.calls}
            jobs = {key: functools.partial(compile_flat, wanted[key]) for key in wanted if key not in self._kernels}
            self._kernels |= _compile_all(jobs, request)
            kernels = [[self._kernels[repr(each.kernel), request.device] for each in v.calls] for v in plan.variants]
            known.append(_Cover(call, plan, kernels))


class _Cover:
    def __init__(self, call: GraphCall, plan: Plan, kernels: Sequence[Sequence[CompiledKernel]]) -> None:
        self.described, self._plan, self._kernels = repr(call.tensors), plan, kernels
        self._tensors: Mapping[str, Placement] = {**call.tensors, **plan.results}
        symbols, numbers = list(call.example), [(*each.shape, *each.strides) for each in self._tensors.values()]
        places = {n: (i, j) for i, each in enumerate(numbers) for j, n in enumerate(each)}
        self._places, self._numbers = [places[symbol] for symbol in symbols], evaluator(symbols, numbers)
        self._conditions = evaluator(symbols, [variant.conditions for variant in plan.variants])
        self._launches = [
            evaluator(symbols, ([*v.scratch.values()], [(each.grid, each.arguments) for each in v.calls]))
            for v in plan.variants
        ]

    def __call__(self, request: Request) -> launch.Loaded | None:
        """None for a call of another kind."""
        views = {view.slot: view for view in (*request.given.values(), *request.fresh)}
        if not self._plan.variants or not all(view.numel for view in views.values()):
            return None
        found = [views[slot] for slot in self._tensors]
        sizes = [(*found[i].shape, *found[i].strides)[j] for i, j in self._places]
        if not all(sizes) or not all(map(_fits, found, self._tensors.values(), self._numbers(*sizes))):
            return None
        chosen = next(i for i, conditions in enumerate(self._conditions(*sizes)) if all(conditions))
        (scratch, calls), schedule = self._launches[chosen](*sizes), Schedule(request.target)
        views |= {view.slot: view for view in (schedule.allocate((n,), torch.uint8) for n in scratch)}
        ready = [
            launch.Ready(kernel, grid, tuple(views[each] if isinstance(each, str) else each for each in arguments))
            for kernel, (grid, arguments) in zip(self._kernels[chosen], calls, strict=True)
        ]
        return launch.Loaded(ready, schedule)


def _kind(request: Request) -> Hashable:
    """All but the sizes and strides. The op's schema has one spelling for each option."""
    op = OPERATORS[request.op]
    overload, fields = op.custom_op.overload(request.arguments)
    fields = [(each.dtype, each.dim()) if isinstance(each, Tensor) else each for each in fields]
    settings = op.definition.facts.settings
    return overload, repr(fields), request.device, request.target, settings and settings()


def _fits(view: View, tensor: Placement, numbers: Sequence[int]) -> bool:
    shape, strides = numbers[: len(view.shape)], numbers[len(view.shape) :]
    return (
        shape == view.shape
        and same_walk(shape, strides, view.strides)
        and not (tensor.is_aligned and view.misalignment)
    )


def _load_the_likeliest(call: GraphCall, request: Request) -> None:
    """Of the kernels that eager calls of this kind take."""
    launches = [each for sample in samples(call) for each in sample.request.schedule(sample.config).launches]
    by_kernel = {each.specialization(): each for each in launches}
    likeliest = collections.Counter(each.specialization() for each in launches).most_common(_MOST_KERNELS)
    jobs = {key: functools.partial(launch.compile_launch, by_kernel[key]) for key, _ in likeliest}
    with launch.on(request.device):
        for key in _compile_all(jobs, request):
            launch.ready(by_kernel[key], request.device)


def _compile_all(jobs: Mapping[Key, Callable[[], CompiledKernel]], request: Request) -> dict[Key, CompiledKernel]:
    """And loads them. Threads will do, since Triton's passes and its assembler run outside Python."""

    def compiled(job: Callable[[], CompiledKernel]) -> CompiledKernel:
        with launch.on(request.device):
            return launch.resident(job())

    shape = "x".join(map(str, next(iter(request.given.values())).shape))
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as threads:
        futures = {key: threads.submit(compiled, job) for key, job in jobs.items()}
        for done, _ in enumerate(as_completed(futures.values()), 1):
            if done == len(jobs) or sys.stderr.isatty():
                line = f"tritonops.warm_up: {request.op} of {shape}, {done} of {len(jobs)} kernels"
                print(line, end="\n" if done == len(jobs) else "\r", file=sys.stderr, flush=True)
    return {key: future.result() for key, future in futures.items()}
