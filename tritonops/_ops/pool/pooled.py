"""What all pooling ops share: their input's form, their result's layout, and the mapping onto the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._core.activation import parse_activation
from ..._core.schedule import Problem, Sizes
from ..._core.windows import Windows
from ..._kernels.norm.formula import Formula
from ..._kernels.pool.fold import Reducer, integer_bounds
from ..._kernels.pool.pooling import Pooling
from ..._kernels.pool.window_axes import Tensors
from ..._reference import pooling as reference
from ..._reference.fused import activate
from ..._runtime.planning import Call, Result, Views
from ..checks import FLOATS, contiguous, formatted_like, require_floats
from ..norm.fusions import reduction

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def spatial_sizes(input: Tensor, rank: int, empty_from: int = 0) -> tuple[int, ...]:
    """The last `rank` sizes. Of the channels and these, the first `empty_from` may be 0, as the batch always may."""
    if input.dim() not in (rank + 1, rank + 2):
        raise RuntimeError(f"input must have {rank + 1} or {rank + 2} dimensions, got shape {tuple(input.shape)}")
    if any(n == 0 for n in input.shape[-rank - 1 :][empty_from:]):
        raise RuntimeError(f"input must have no empty dimension but the batch, got shape {tuple(input.shape)}")
    return tuple(input.shape[-rank:])


def resized(input: Tensor, sizes: Sequence[int]) -> Result:
    """With other spatial sizes. Only a batch can be channels-last."""
    shape = (*input.shape[: -len(sizes)], *sizes)
    return formatted_like(input, shape) if input.dim() == len(sizes) + 2 else contiguous(shape, input.dtype)


def tuning_sizes(shape: Sequence[int], rank: int) -> Sizes:
    channels = len(shape) - rank - 1
    return Sizes((shape[channels],), (*shape[:channels], *shape[channels + 1 :]))


def pooled(
    input: Tensor, counts: Sequence[int], make_windows: Callable[[], Sequence[Windows]], reducer: Reducer,
    indexed: bool = False,
) -> Call:  # fmt: skip
    """`make_windows` is called only once sizes are concrete, and only if there is anything to compute."""
    parse_activation(reducer.activation)
    integral = reducer.maximum and reducer.norm is None and input.dtype not in FLOATS
    if not integral:
        require_floats(input=input)
    elif input.dtype not in _INTEGERS:
        raise NotImplementedError(f"input must be floating point, a signed integer or uint8, got {input.dtype}")
    low, high = integer_bounds(reducer.activation, input.dtype) if integral else (None, None)
    rank, result = len(counts), resized(input, counts)

    def lower(views: Views) -> Problem:
        x, windows = views["input"], make_windows()
        t, whole = Tensors(x, views["result"], views.get("result1")), None
        if all(w.is_whole for w in windows) and reducer.is_plain and not indexed and not integral:
            formula = Formula("value", "max" if reducer.maximum else "mean", activation=reducer.activation)
            dims = range(len(x.shape) - rank, len(x.shape))
            whole = reduction({"x": x, "spread": t.y}, formula, dims, [dims[0] - 1])
        return whole if whole and not x.numel else Pooling(t, reducer, windows, tuning_sizes(x.shape, rank), whole)

    def compute(dtype: torch.dtype) -> list[Tensor]:
        if not input.numel() or not math.prod(counts):  # all that can be left is an average of nothing
            return [input.new_full(result.shape, math.nan, dtype=dtype)] * (1 + indexed)
        if integral:
            y, *indices = reference.max_pool(input, make_windows(), indexed, torch.iinfo(input.dtype).min)
            return [y if low is None else y.clamp(low, high), *indices]
        x, indices = input.to(dtype), []
        if reducer.norm is not None:
            y = reference.lp_pool(x, make_windows(), reducer.norm)
        elif reducer.maximum:
            y, *indices = reference.max_pool(x, make_windows(), indexed)
        else:
            y = reference.sum_pool(x, make_windows(), reducer.counted) * reducer.factor
        return [activate(y, reducer.activation), *indices]

    return Call([result, result._replace(dtype=torch.int64)][: 1 + indexed], lower, compute)
