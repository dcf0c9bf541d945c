"""Each op in float64, by the benchmark's eager rival, which takes no arithmetic from the library."""

import pytest
import torch
from support import listed
from tritonops.bench._cases.eager import NotApplicable, formula, unquantized
from tritonops.bench._cases.quantizers import swizzle

from tritonops._integration.operator import OPERATORS

_PROLOGUE = {"pre_bias": torch.add, "pre_mul": torch.mul, "pre_add": torch.add, "pre_add_bias": torch.add}
_DESTINATIONS = ("out", "out_dtype", "sum_out", "scales_out")


def independently(subject):
    """All of a call's results, unrounded."""
    request, definition = subject.request(), OPERATORS[subject.op].definition
    if request.is_empty:
        first, *others = [torch.empty(view.shape, dtype=torch.float64) for view in request.results]
        return [
            first.repeat_interleave(2, -1) if request.results[0].dtype == torch.float4_e2m1fn_x2 else first,
            *others,
        ]
    given = dict(zip(definition.positional, subject.args, strict=False)) | subject.kwargs
    given = {name: _widened(value) for name, value in given.items() if name not in _DESTINATIONS}
    sums, stream = [], torch.result_type(subject.args[0], subject.kwargs.get("pre_add", subject.args[0]))
    if "return_sum" in definition.names:  # a norm's sum is rounded before it is normalized
        for name, step in _PROLOGUE.items():
            given["input"] = step(given["input"], given.pop(name)) if name in given else given["input"]
        given["input"] = given["input"].to(stream).double()
        sums = [given["input"]] * (given.pop("return_sum", False) or "sum_out" in subject.kwargs)
    if "rms" in subject.op and given.get("eps") is None:
        given["eps"] = torch.finfo(torch.promote_types(stream, torch.float32)).eps
    if dtype := given.pop("dtype", None):
        given["input"] = given["input"].to(dtype).double()
    if subject.op.startswith("quantized_"):
        return _unrounded_codes(subject.op.removeprefix("quantized_"), **given) + sums
    try:
        return listed(formula(subject.op, given)(**given)) + sums
    except NotApplicable as reason:
        pytest.skip(str(reason))


def _unrounded_codes(op, input, scale=None, block_size=None, power_of_two=False, swizzled=False, **given):
    """With scales of 1: a result is judged by the product of the two, from which its right scales follow."""
    given.pop("amax_floor", None)
    y = unquantized(op, given)(input, normalized_shape=input.shape[-1:], **given)
    codes, blocks = y if scale is None else y / scale.reshape(()), -(-y.shape[-1] // block_size) if block_size else 1
    if scale is not None and block_size is None:
        return [codes]
    scales = y.new_ones(*y.shape[:-1], blocks)
    return [codes, swizzle(scales.to(torch.float8_e4m3fn)).double() if swizzled else scales]


def _widened(value):
    is_kept = not torch.is_tensor(value) or value.dtype in (torch.int32, torch.int64)
    return value if is_kept else value.to(torch.float64, copy=True)
