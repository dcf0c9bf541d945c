"""Makes `torch.onnx.export` write each op as the standard operators of its plain-torch reference.

The exporter has no registry that a library can add to, and an entry in torch's table of decompositions would replace
the fake kernels as well. But it functionalizes every program, so the op is exchanged there, and only for ONNX.
So it is in a package for the CPU, if the call has an infinity or a NaN, which a package cannot pass to a custom op.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatch import FunctionalTensorMode
from .._compat.functional import is_packaging
from .._core.quantized import FLOAT4
from .._reference.quantization import rounded
from .._runtime.planning import Result
from . import destinations
from .operator import OPERATORS
from .registration import CustomOp

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def register() -> None:
    """To be called once all ops are defined."""
    for op in OPERATORS.values():
        rule = functools.partial(_functionalize, op.custom_op)
        for overload in op.custom_op.overloads:
            torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule)


def _functionalize(op: CustomOp, mode: Any, overload: Any, types: Any, fields: Sequence[Any], kwargs: Any) -> Any:
    if not (torch.onnx.is_in_onnx_export() or (is_packaging() and fields[0].is_cpu and not _is_finite(fields))):
        return destinations.functionalize(op, mode, overload, types, fields, kwargs)
    with mode:
        arguments = op.arguments(overload, fields)
        call = op.definition.validate(arguments)
        dtypes = [value.dtype for value in arguments.values() if isinstance(value, Tensor)]
        dtypes += [result.dtype for result in call.results]
        if FLOAT4 in dtypes:
            raise NotImplementedError(f"{op.definition.name}: torch has no conversion to float4 that it could export")
        values = call.reference(torch.float64 if torch.float64 in dtypes else torch.float32)
        made = dict(zip(call.slots, map(_like, call.results, values), strict=True))
        for slot in [slot for slot in made if slot in arguments]:  # `out` or `sum_out`
            arguments[slot].copy_(made.pop(slot))
    results = list(made.values())
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _is_finite(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


def _like(result: Result, value: Tensor) -> Tensor:
    """A copy with the strides that the graph's later views were traced for. In ONNX it is at most a cast."""
    last = result.strides[-1] if result.strides else 1
    layout = torch.contiguous_format if isinstance(last, int) and last == 1 else _CHANNELS_LAST[value.dim()]
    return rounded(value, result.dtype).to(result.dtype).clone(memory_format=layout)
