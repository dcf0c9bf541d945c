"""Times a piece of a graph with our op and without it, each compiled by Inductor.

This runs in the tuner's process and on made-up data, so no tensor or random state of the user's is within its reach.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_aggregate

from .._compat.dynamo import mark_varying
from .._compat.inductor import changed_options
from .._configs import store
from .._configs.table import Entry
from .._core.report import Times
from .._core.target import target_of
from .._runtime import launch
from .._runtime.observers import observing
from .._runtime.planning import Request, plans
from .timing import Stopwatch, Timing
from .workloads import TensorSpec, Workload

_ROUNDS, _SAMPLES = 4, 4  # in turns, so that any drift of the GPU's clocks falls on both
_LEAST_NOISE = 0.02  # of a time: steady samples can still be off by this much from run to run
_MOST_SPREAD = 0.15  # of a time, beyond which something else is using the GPU


class UnmeasurableError(RuntimeError):
    """Its message completes "not measured, since ..."."""


class Program(NamedTuple):
    """A graph as text, which another process can run."""

    source: str
    functions: dict[str, Any]  # that it names, beside the modules that every graph has

    @classmethod
    def of(cls, graph: Graph) -> Program:
        def on_any_gpu(item: Any) -> Any:
            return torch.device(item.type) if isinstance(item, torch.device) else item

        for node in graph.nodes:  # a site is the same on each GPU of a machine
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), on_any_gpu)
        code = graph.python_code("self")
        return cls(code.src, {name: item for name, item in code.globals.items() if name not in _usual_globals()})

    def load(self) -> Callable[..., list[Tensor]]:
        scope: dict[str, Any] = _usual_globals() | self.functions | {"__name__": __name__}
        exec(self.source, scope)
        return functools.partial(scope["forward"], None)


class Site(NamedTuple):
    ours: Program
    inductor: Program
    sizes: list[list[Any]]  # the arguments, as specs or numbers: of the first call, then of a small and a large one
    varying: list[list[int]]  # the dims of each argument that change
    autocast: torch.dtype | None

    def under_autocast(self) -> torch.autocast:
        return torch.autocast("cuda", self.autocast, enabled=self.autocast is not None)


class Heat(NamedTuple):
    """At one size."""

    ours: Timing
    inductor: Timing
    stream_loss: float = 0.0  # microseconds by which ours is the slower outside a CUDA graph, where the host counts

    @property
    def gain(self) -> float:
        """Beyond the noise. It is 0 for a tie."""
        noise = max(_LEAST_NOISE * self.inductor.median, (self.ours.spread + self.inductor.spread) / 2)
        gain = self.inductor.median - self.ours.median - max(self.stream_loss, 0)
        return gain if abs(gain) > noise else 0


def times_of(heats: Sequence[Heat]) -> Times:
    if any(timing.spread > _MOST_SPREAD * timing.median for heat in heats for timing in (heat.ours, heat.inductor)):
        raise UnmeasurableError("the timings were unsteady")
    gains = [heat.gain for heat in heats]
    return Times(round(heats[0].ours.median, 3), round(heats[0].inductor.median, 3), max(gains) > 0 <= min(gains))


@torch.no_grad()
def calls_of(site: Site, device: torch.device) -> list[Workload]:
    """Those of our ops, to be tuned."""
    seen: list[Workload] = []

    def note(request: Request) -> None:
        seen.extend([] if request.is_empty else [Workload.of(request)])

    with launch.on(device), site.under_autocast(), observing(note):
        site.ours.load()(*_arguments(site, site.sizes[0], device))
    return seen


@torch.no_grad()
def heats_of(
    site: Site, device: torch.device, options: Mapping[str, Any], entries: Sequence[Entry], cuda_graphs: bool,
    stopwatch_type: type[Stopwatch],
) -> list[Heat]:  # fmt: skip
    """With these tuned entries, which are not stored yet."""
    plans.clear()
    with launch.on(device), site.under_autocast(), store.trying(target_of(device).name, entries):
        rivals = compiled(site, options)
        for specs in site.sizes[:-1]:  # a number among the arguments becomes dynamic only once it has changed
            for rival in rivals:
                rival(*_arguments(site, specs, device))
        heats = [_heat(site, specs, device, rivals, cuda_graphs, stopwatch_type) for specs in reversed(site.sizes)]
    return heats[::-1]


def compiled(site: Site, options: Mapping[str, Any]) -> list[Callable[..., list[Tensor]]]:
    """Ours, and Inductor's."""
    torch.compiler.reset()
    dynamic, changed = None if site.sizes[1:] else False, changed_options(options)
    programs = site.ours.load(), site.inductor.load()
    return [torch.compile(program, fullgraph=True, dynamic=dynamic, options=changed) for program in programs]


def _heat(
    site: Site, specs: list[Any], device: torch.device, rivals: Sequence[Callable[..., list[Tensor]]],
    cuda_graphs: bool, stopwatch_type: type[Stopwatch],
) -> Heat:  # fmt: skip
    first = _arguments(site, specs, device)
    nbytes = sum(x.untyped_storage().nbytes() for x in (*first, *rivals[0](*first)) if isinstance(x, Tensor))
    stopwatch = stopwatch_type(device, nbytes)
    sets = [first, *(_arguments(site, specs, device) for _ in range(stopwatch.copies - 1))]
    calls = [[functools.partial(rival, *arguments) for arguments in sets] for rival in rivals]
    samplers = [*map(stopwatch.prepare, calls)]
    rounds = [[sample(_SAMPLES) for sample in samplers] for _ in range(_ROUNDS)]
    ours, inductor = (Timing.of([n for samples in column for n in samples]) for column in zip(*rounds, strict=True))
    if cuda_graphs:
        return Heat(ours, inductor)
    streamed = [stopwatch.in_stream(each, _SAMPLES) for each in calls]
    beyond_noise = streamed[0].median - streamed[1].median - (streamed[0].spread + streamed[1].spread) / 2
    return Heat(ours, inductor, beyond_noise - max(ours.median - inductor.median, 0))


def _arguments(site: Site, specs: list[Any], device: torch.device) -> list[Any]:
    """Positive, so that they can be variances, and zero where they may be indices."""
    arguments = list(specs)
    for i, spec in enumerate(specs):
        if isinstance(spec, TensorSpec):
            arguments[i], memory = spec.allocate(device)
            if memory.is_floating_point() and memory.element_size() > 1:
                memory.uniform_(0.5, 1.5)
            else:
                memory.view(torch.uint8).zero_()
            arguments[i] = arguments[i].detach()  # Dynamo would otherwise guard the flat tensor behind it too
            mark_varying(arguments[i], site.varying[i])
    return arguments


def stored(result: Tensor, dtype: torch.dtype, order: list[int]) -> Tensor:
    """As the rest of the graph needs it, so that both rivals do the same job."""
    return result.to(dtype).permute(order).contiguous()


def wait_for(operand: Tensor, result: Tensor) -> None:
    """Stands for a library call that makes `operand` from `result`. It launches nothing, but no kernel spans it."""
    torch.ops.tritonops_sites.wait_for(operand, result)


_library = torch.library.Library("tritonops_sites", "DEF")
_library.define("wait_for(Tensor(a!) operand, Tensor result) -> ()")
_library.impl("wait_for", lambda operand, result: None, "CompositeExplicitAutograd")


@functools.cache
def _usual_globals() -> dict[str, Any]:
    return Graph().python_code("self").globals
