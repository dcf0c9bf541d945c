"""What all pooling ops share: their input's form, their result's layout, and the mapping onto the kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor, nn

from ..._core.fused import PoolSteps
from ..._core.schedule import Problem, Sizes
from ..._core.windows import Windows
from ..._integration.definition import Facts, Sharding
from ..._integration.operator import operator
from ..._integration.schema import FLOATS
from ..._kernels.norm.shared.formula import Formula
from ..._kernels.pool.fold import SOURCES, Reducer, Tensors, integer_bounds
from ..._kernels.pool.pooling import Pooling
from ..._reference import pooling as reference
from ..._reference.fused import activate, prologue
from ..._runtime.planning import Call, Result, Views
from ..checks import contiguous, formatted_like, require_broadcast, require_floats
from ..norm.fusions import reduction

P = ParamSpec("P")
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def pool_facts(dims: int, module: type[nn.Module], **facts: Any) -> Facts:
    by_planes = Sharding(lambda _, rank: range(rank - dims, rank), needs_channels=True)
    return Facts("pooling", by_planes, module, pooled_dims=dims, **facts)


def of_rank(body: Callable[Concatenate[int, P], Call], facts: Facts) -> Callable[P, Any]:
    """The op of one rank, from a definition that takes the rank first. `_max_pool` gives `max_pool2d`."""
    ranked: Any = functools.partial(body, facts.pooled_dims)
    ranked.__name__ = ranked.__qualname__ = f"{body.__name__.lstrip('_')}{facts.pooled_dims}d"
    ranked.__doc__ = body.__doc__ and body.__doc__.format(rank=facts.pooled_dims)
    return operator(facts)(ranked)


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


def _require_dtypes(input: Tensor, reducer: Reducer, steps: PoolSteps) -> None:
    if input.dtype in FLOATS or not reducer.maximum or reducer.norm is not None:
        return require_floats(input=input)
    if input.dtype not in _INTEGERS:
        raise NotImplementedError(f"input must be floating point, a signed integer or uint8, got {input.dtype}")
    for name in (*SOURCES[1:], "pre_activation"):
        if steps.get(name) is not None:
            raise NotImplementedError(f"{name} needs floating-point input, got {input.dtype}")
    integer_bounds(steps.get("activation"), input.dtype)


def pooled(
    input: Tensor, counts: Sequence[int], make_windows: Callable[[], Sequence[Windows]], reducer: Reducer,
    steps: PoolSteps, indexed: bool = False,
) -> Call:  # fmt: skip
    """`make_windows` is called only if there is anything to compute."""
    activation, pre_activation = steps.get("activation"), steps.get("pre_activation")
    given = {name: tensor for name in SOURCES[1:] if isinstance(tensor := steps.get(name), Tensor)}
    _require_dtypes(input, reducer, steps)
    require_broadcast(input.shape, **given)
    if (pre_eps := steps.get("pre_eps", 0.0)) and "pre_var" not in given:
        raise ValueError(f"pre_eps={pre_eps} needs a pre_var, got None")
    fused: dict[str, Any] = {"pre_activation": pre_activation, "activation": activation}
    fused["pre_eps"] = pre_eps if "pre_var" in given else None
    reducer = replace(reducer, **fused)
    rank, result, integral = len(counts), resized(input, counts), input.dtype in _INTEGERS

    def lower(views: Views) -> Problem:
        x, windows, as_reduction = views["input"], make_windows(), None
        operands = {name: views[name].expand(x.shape) if name in views else None for name in SOURCES[1:]}
        tensors = Tensors(x=x, y=views["result"], indices=views.get("result1"), **operands)
        if reducer.is_plain and not (indexed or integral) and all(each.is_global for each in windows):
            formula = Formula("value", "max" if reducer.maximum else "mean", **fused)
            dims = range(len(x.shape) - rank, len(x.shape))
            as_reduction = reduction({"x": x, **operands, "var": tensors.y}, formula, dims, [dims[0] - 1])
        if as_reduction and not x.numel:
            return as_reduction
        return Pooling(tensors, reducer, windows, tuning_sizes(x.shape, rank), as_reduction)

    def compute(dtype: torch.dtype) -> list[Tensor]:
        if not input.numel() or not math.prod(counts):  # all that can be left is an average of nothing
            return [input.new_full(result.shape, math.nan, dtype=dtype)] * (1 + indexed)
        windows = [each.as_bins() for each in make_windows()]
        if integral:
            y, *indices = reference.max_pool(input, windows, indexed, torch.iinfo(input.dtype).min)
            low, high = integer_bounds(activation, input.dtype)
            return [y if low is None else y.clamp(low, high), *indices]
        operands = {name: tensor.to(dtype) for name, tensor in given.items()}
        x, indices = activate(prologue(input.to(dtype), operands, pre_eps), pre_activation), []
        if reducer.norm is not None:
            y = reference.lp_pool(x, windows, reducer.norm)
        elif reducer.maximum:
            y, *indices = reference.max_pool(x, windows, indexed)
        else:
            y = reference.sum_pool(x, windows, reducer.counted) * reducer.factor
        return [activate(y, activation), *indices]

    return Call([result, result._replace(dtype=torch.int64)][: 1 + indexed], lower, compute)
