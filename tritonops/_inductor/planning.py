"""Plans a call of a graph once for all its sizes, so that nothing is compiled later."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy

from .._compat.flat import Placement, Variant
from .._core.schedule import Config
from .graph_call import Built, GraphCall, Sizes
from .samples import Sample, samples
from .selection import select


@dataclass(frozen=True)
class Plan:
    variants: Sequence[Variant]  # the first whose conditions hold runs; where none does, the results are empty
    results: Mapping[str, Placement]  # to allocate and return, by slot
    written: Sequence[str]  # the call's own tensors
    guards: Sequence[sympy.Basic] = ()  # the sizes for which it is right


def for_graph(call: GraphCall) -> Plan | None:
    """None where only an eager call can give the right result, or under batch invariance the same bits."""
    if not call.keeps_its_order or not call.is_empty_with_its_sizes:
        return None
    plan = _plan(call)
    if isinstance(plan, Plan):
        return plan
    # A kernel is compiled for some of the model's sizes, such as a width. For another, so is the graph.
    pinned = {symbol: call.example[symbol] for symbol in call.model_sizes if call.range_of(symbol).example}
    plan = _plan(call.with_sizes(pinned)) if pinned else plan
    return replace(plan, guards=[*map(sympy.Eq, pinned, pinned.values())]) if isinstance(plan, Plan) else None


def for_package(call: GraphCall) -> Plan:
    """Right over the whole exported range, since a package checks no guard and cannot compile again."""
    plan = _plan(call)
    if isinstance(plan, Plan):
        return plan
    raise RuntimeError(
        f"tritonops.{call.op} has no kernel for the whole exported range: it needs {call.described(plan)}. "
        "Declare that with torch.export.Dim(min=..., max=...), or leave the size out of dynamic_shapes"
    )


def _plan(call: GraphCall) -> Plan | Sequence[sympy.Basic]:
    """Or else the mildest limits on the sizes that would allow one."""
    found = samples(call) if call.example else []
    refusals = []
    for sizes, config in _attempts(call, found):
        general = call.build(sizes, config)
        if not general.limits:
            variants = select(call, found, general) if found and call.keeps_its_order else [general.variant]
            return Plan(variants, general.results, general.written)
        refusals.append(general.limits)
        if _fixes_the_model(call, general):
            break
    return min(refusals, key=lambda limits: sum(limit.is_Equality for limit in limits))


def _attempts(call: GraphCall, found: Sequence[Sample]) -> Iterator[tuple[Sizes, Config | None]]:
    """At a variant for all sizes: each algorithm, for some telling samples."""
    if not found:
        yield call.example, None
        return
    # The longest sum's plan keeps its digits at any size. But where no other variant may join it, the example decides.
    longest = max(found, key=lambda sample: math.prod(getattr(sample.request.problem, "summed", ())))
    uneven = min(found, key=lambda sample: sample.alignment)  # a builder may take the example's alignment for granted
    for sample in (longest, *found[:2], uneven) if call.keeps_its_order else (*found[:2], uneven, longest):
        yield from ((sample.sizes, config) for config in sample.configs())


def _fixes_the_model(call: GraphCall, built: Built) -> bool:
    """Then every other configuration would too."""
    return any(limit.is_Equality and limit.lhs in call.model_sizes for limit in built.limits)
