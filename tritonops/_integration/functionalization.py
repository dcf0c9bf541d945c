"""How a trace functionalizes an op: as itself, with its destinations in place, or as its plain-torch reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatch import FunctionalTensorMode
from .._compat.functional import base_of, is_packaging, is_tracing_for_inductor, traced_tensors
from .._core.geometry import CHANNELS_LAST, View, accumulator, dense_strides, empty
from .._core.quantized import FLOAT4
from .._core.symbolic import example, known
from .._core.target import target_of
from .._reference.quantization import rounded
from .._runtime.aliasing import OverlapGuard
from .._runtime.planning import Result, as_returned
from .operator import OPERATORS
from .registration import CustomOp

_APART = 1 << 48  # bytes between the made-up addresses of two storages


def register() -> None:
    """To be called once all ops are defined."""
    for op in OPERATORS.values():
        rule = functools.partial(_functionalize, op.custom_op)
        for overload in op.custom_op.overloads:
            torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule)


def _functionalize(op: CustomOp, mode: Any, overload: Any, types: Any, fields: Sequence[Any], kwargs: Any) -> Any:
    """ONNX gets the standard operators of the reference.

    Its exporter has no registry that a library can add to, and an entry in torch's table of decompositions would
    replace the fake kernels as well. But it functionalizes every program, so the op is exchanged here. So it is in a
    package for the CPU, if the call has an infinity or a NaN, which a package cannot pass to a custom op.
    """
    if not (torch.onnx.is_in_onnx_export() or (is_packaging() and fields[0].is_cpu and not _is_finite(fields))):
        return _with_destinations(op, mode, overload, types, fields, kwargs)
    with mode:
        arguments = op.arguments(overload, fields)
        call = op.definition.validate(arguments)
        dtypes = [value.dtype for value in arguments.values() if isinstance(value, Tensor)]
        dtypes += [result.dtype for result in call.results]
        if FLOAT4 in dtypes:
            raise NotImplementedError(f"{op.definition.name}: torch has no conversion to float4 that it could export")
        values = call.reference(accumulator(*dtypes))
        made = dict(zip(call.slots, map(_like, call.results, values), strict=True))
        for slot in [slot for slot in made if slot in arguments]:  # `out` or `sum_out`
            arguments[slot].copy_(made.pop(slot))
    return as_returned(list(made.values()))


def _is_finite(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


def _like(result: Result, value: Tensor) -> Tensor:
    """A copy with the strides that the graph's later views were traced for. In ONNX it is at most a cast."""
    last = result.strides[-1] if result.strides else 1
    layout = torch.contiguous_format if isinstance(last, int) and last == 1 else CHANNELS_LAST[value.dim()]
    return rounded(value, result.dtype).to(result.dtype).clone(memory_format=layout)


def _with_destinations(op: CustomOp, mode: Any, overload: Any, types: Any, fields: Sequence[Any], kwargs: Any) -> Any:
    """Has the compiled call write where the eager one does.

    torch finds a view again by its offset in the storage, which is wrong once the viewed tensor has an offset of its
    own. Wherever that can happen, the op writes a new tensor, and a `copy_` takes it to its place.
    """
    arguments = op.arguments(overload, fields)
    destinations = {name: arguments[name] for name in op.definition.destinations(arguments)}
    _refuse_overlap(destinations)
    with mode:
        staged = {name: _empty_like(tensor) for name, tensor in destinations.items() if not _is_found_again(tensor)}
    results = mode.__torch_dispatch__(overload, types, op.overload(arguments | staged)[1] if staged else fields, kwargs)
    with mode:
        for name, tensor in staged.items():
            _plain(destinations[name]).copy_(_plain(tensor))
    return results


def _is_found_again(destination: Tensor) -> bool:
    base = base_of(destination)
    if base is None or torch.compiler.is_exporting():  # then torch goes by the views themselves
        return True
    if not is_tracing_for_inductor():  # which alone counts from an input's start, whose offset no guard holds
        return False
    if destination.dtype.itemsize == 1 and destination.is_floating_point() and not _is_native(destination):
        return False
    # Inductor may put any tensor of the same size in the place of its copy.
    offset = (each for each in traced_tensors() if not known(each.storage_offset() == 0))
    return known(base.storage_offset() == 0) and not any(known(each.numel() == base.numel()) for each in offset)


def _is_native(tensor: Tensor) -> bool:
    """Whether Inductor surely has this float8 or float4 type. It leaves the views of any other to torch."""
    return tensor.is_cuda and target_of(tensor.device).converts_to_float8 and tensor.dtype != torch.float8_e8m0fnu


def _empty_like(tensor: Tensor) -> Tensor:
    order = sorted(range(tensor.dim()), key=lambda dim: -(example(tensor.stride(dim)) or 0))
    return empty(tensor.device, tensor.shape, dense_strides(tensor.shape, order), tensor.dtype)


def _plain(tensor: Tensor) -> Tensor:
    """Every compiler can copy bytes, but not every float8 or float4."""
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def _refuse_overlap(destinations: Mapping[str, Tensor]) -> None:
    """As an eager call would at the example's sizes."""
    views, addresses, storages = [], [], [tensor.untyped_storage() for tensor in destinations.values()]
    for (name, tensor), storage in zip(destinations.items(), storages, strict=True):
        shape, strides = (tuple(map(example, sizes)) for sizes in (tensor.shape, tensor.stride()))
        if None not in (*shape, *strides, offset := example(tensor.storage_offset())):
            views.append(View(name, tensor.dtype, shape, strides))
            addresses.append([*map(id, storages)].index(id(storage)) * _APART + offset * tensor.dtype.itemsize)
    OverlapGuard(views, destinations, in_place=())(addresses)
