"""Lowers one call into Inductor's own allocations and launches."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy
import torch

from .._compat import inductor_ir
from .._compat.flat import Placement
from .._compat.functional import is_packaging
from .._compat.graphs import untraced
from .._compat.inductor_ir import Box
from .._core import target
from .._core.geometry import View
from .._integration.registration import CustomOp
from .._runtime.aliasing import MAY_BE, share_memory
from .._runtime.observers import listeners
from .._runtime.planning import Arguments, as_returned
from .graph_call import GraphCall
from .planning import Plan, for_graph, for_package

_MANY = 1 << 31  # rows, which stand for any number
# Layers repeat, and planning for symbolic sizes is slow.
_plans: weakref.WeakKeyDictionary[object, dict[str, Plan | None]] = weakref.WeakKeyDictionary()


def lower(op: CustomOp, overload: Any, fields: Sequence[Any]) -> Box | tuple[Box, ...] | None:
    arguments = op.arguments(overload, fields)
    by_rows = op.definition.facts.by_rows
    tensors = {name: inductor_ir.in_memory(box, by_rows) for name, box in arguments.items() if isinstance(box, Box)}
    destinations = op.definition.destinations(arguments)
    device = next(iter(tensors.values())).get_device_or_error()
    for destination in destinations:
        # Inductor drops a `clone` that nothing in its functional graph writes to, and may then have an op write there.
        needed = [name for name in _overwritten(op, arguments, tensors, destination) if name not in destinations]
        tensors |= {name: inductor_ir.copied(tensors[name]) for name in needed}
    plan = _plan(op, _placed(arguments, tensors), device)
    if plan is None:
        results = inductor_ir.call_opaquely(overload, op.overload(arguments | tensors)[1])
    else:
        for condition in plan.guards:
            inductor_ir.guard(condition)
        made = tuple(inductor_ir.empty(each.shape, each.strides, each.dtype, device) for each in plan.results.values())
        if any(variant.calls for variant in plan.variants):
            slots = tensors | dict(zip(plan.results, made, strict=True))
            inductor_ir.Launches(plan.variants, slots, [*plan.written, *plan.results])
        results = as_returned(made)
    for name in destinations:
        inductor_ir.write_back(arguments[name], tensors[name])
    return results


def _plan(op: CustomOp, arguments: Arguments, device: torch.device) -> Plan | None:
    """None where the graph is to call the op."""
    if listeners() and not is_packaging():
        inductor_ir.disable_cuda_graphs("tritonops is observing this graph's calls, which a replay would hide")
        return None
    if device.type != "cuda" or target.INTERPRETING or inductor_ir.is_making_fx():
        return None
    known, key = _plans.setdefault(inductor_ir.current_graph(), {}), repr((op.definition.name, arguments, device))
    if key not in known:
        with untraced():
            call = GraphCall(op.definition, arguments, target.target_of(device), inductor_ir.range_of)
            known[key] = for_package(call) if is_packaging() else for_graph(call)
    return known[key]


def _placed(arguments: Arguments, tensors: Mapping[str, Box]) -> Arguments:
    return arguments | {name: inductor_ir.placement(box) for name, box in tensors.items()}


def _overwritten(op: CustomOp, arguments: Arguments, tensors: Mapping[str, Box], destination: str) -> list[str]:
    """The other tensors of which the call may overwrite an element while it is still needed."""
    buffer, written = tensors[destination].get_name(), inductor_ir.placement(tensors[destination])
    twins, others = [], []
    for name, box in tensors.items():
        if name == destination or inductor_ir.owners(box.get_name()).isdisjoint(inductor_ir.owners(buffer)):
            continue
        operand = inductor_ir.placement(box)
        if box.get_name() == buffer and _walk(operand) == _walk(written):
            twins.append(name)
        elif box.get_name() != buffer or _may_overlap(operand, written):
            others.append(name)
    in_place: Collection[str] = ()
    if set(twins).intersection(MAY_BE.get(destination, ())):
        with untraced():
            call = GraphCall(op.definition, _placed(arguments, tensors), target.DEFAULT, inductor_ir.range_of)
            in_place = call.request(call.example).call.in_place
    return others + [name for name in twins if name not in in_place]


def _may_overlap(*pair: Placement) -> bool:
    """Of two tensors in one buffer. If they overlap with some rows, they do with more."""
    places: list[Any] = []
    for tensor in pair:
        shape = tuple(_MANY if i == 0 and isinstance(n, sympy.Expr) else n for i, n in enumerate(tensor.shape))
        if any(isinstance(n, sympy.Expr) for n in (tensor.offset, *shape, *tensor.strides)):
            return True
        places += [View("", tensor.dtype, shape, tensor.strides), tensor.offset * tensor.dtype.itemsize]
    return share_memory(*places)


def _walk(tensor: Placement) -> tuple[Any, ...]:
    steps = [n for pair in zip(tensor.shape, tensor.strides, strict=True) if pair[0] != 1 for n in pair]
    return tensor.dtype, tensor.offset, steps
