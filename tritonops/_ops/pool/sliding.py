"""Max, average and Lp pooling over sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Unpack

from torch import Tensor, nn

from ..._core.fused import PoolSteps
from ..._core.windows import Windows
from ..._integration.definition import autocast_to_float32
from ..._integration.operator import operator
from ..._integration.schema import Ints
from ..._kernels.pool.fold import Reducer
from ..._runtime.planning import Arguments, Call
from ..padding import Padding, is_symmetric, per_dimension, resolve_padding
from .pooled import of_rank, pool_facts, pooled, spatial_sizes


def kernel_and_stride(kernel_size: Ints, stride: Ints | None, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    kernel = per_dimension("kernel_size", kernel_size, rank)
    unset = stride is None or (isinstance(stride, Sequence) and not stride)
    return kernel, kernel if unset else per_dimension("stride", stride, rank)  # type: ignore[arg-type]


def _sliding(
    input: Tensor, rank: int, kernel_size: Ints, stride: Ints | None, padding: Padding, dilation: Ints, ceil_mode: bool
) -> list[Windows]:
    kernel, strides = kernel_and_stride(kernel_size, stride, rank)
    sizes, dilations = spatial_sizes(input, rank), per_dimension("dilation", dilation, rank)
    sides = resolve_padding(padding, sizes, kernel, strides, dilations)
    if is_symmetric(padding) and any(before > k // 2 for (before, _), k in zip(sides, kernel, strict=True)):
        raise RuntimeError(
            f"padding must be at most half of kernel_size, got {padding!r} and {kernel_size!r}; "
            "(before, after) pairs have no such limit"
        )
    geometry = zip(sizes, kernel, strides, dilations, sides, strict=True)
    windows = [Windows.sliding(*each, ceil_mode=bool(ceil_mode)) for each in geometry]
    if any(each.count < 1 for each in windows):
        raise RuntimeError(
            f"input of spatial size {sizes} is too small for kernel_size={kernel_size!r} with padding={padding!r} "
            f"and dilation={dilation!r}"
        )
    return windows


def _max_pool(
    rank: int, input: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Padding = 0, dilation: Ints = 1,
    ceil_mode: bool = False, return_indices: bool = False, **steps: Unpack[PoolSteps],
) -> Call:  # fmt: skip
    """`torch.nn.functional.max_pool{rank}d`, with named or per-side padding, a prologue and an activation."""
    windows = _sliding(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
    counts = [each.count for each in windows]
    return pooled(input, counts, lambda: windows, Reducer(maximum=True), steps, bool(return_indices))


def _avg_pool(
    rank: int, input: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Padding = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None, *, dilation: Ints = 1,
    **steps: Unpack[PoolSteps],
) -> Call:  # fmt: skip
    """`torch.nn.functional.avg_pool{rank}d`, with named or per-side padding, dilation, a prologue and an activation."""
    windows = _sliding(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
    if rank == 3 and is_symmetric(padding) and any(each.size < each.kernel for each in windows):  # as torch does
        raise RuntimeError(
            f"kernel_size={kernel_size!r} is larger than input of shape {tuple(input.shape)}; "
            "padding in (before, after) pairs has no such limit"
        )
    if divisor_override is None:
        reducer = Reducer(maximum=False, counted="padded" if count_include_pad else "input")
    elif divisor_override == 0:
        raise RuntimeError("divisor_override must not be 0")
    else:
        reducer = Reducer(maximum=False, factor=1 / divisor_override)
    return pooled(input, [each.count for each in windows], lambda: windows, reducer, steps)


def _lp_pool(
    rank: int, input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Call:
    """`torch.nn.functional.lp_pool{rank}d`, with the powers taken in float32 or wider."""
    norm = float(norm_type)
    if norm == 0 or math.isnan(norm):
        raise ValueError(f"norm_type must be a number other than 0, got {norm_type!r}")
    windows = _sliding(input, rank, kernel_size, stride, 0, 1, ceil_mode)
    if math.isinf(norm):
        reducer = Reducer(maximum=True, norm=norm)
    else:  # a window that ceil_mode cuts short is scaled up to a whole one
        reducer = Reducer(maximum=False, counted="input", factor=math.prod(each.kernel for each in windows), norm=norm)
    return pooled(input, [each.count for each in windows], lambda: windows, reducer, {})


def _autocast_lp(arguments: Arguments) -> None:
    """In torch it is the power that autocast widens, and the infinite norms take none."""
    if arguments["norm_type"] not in (math.inf, -math.inf):
        autocast_to_float32(arguments)


@operator(pool_facts(1, nn.AvgPool1d))
def avg_pool1d(
    input: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Padding = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, *, dilation: Ints = 1, **steps: Unpack[PoolSteps],
) -> Call:  # fmt: skip
    """`torch.nn.functional.avg_pool1d`, with named or per-side padding, dilation, a prologue and an activation."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, dilation=dilation, **steps)


avg_pool2d = of_rank(_avg_pool, pool_facts(2, nn.AvgPool2d))
avg_pool3d = of_rank(_avg_pool, pool_facts(3, nn.AvgPool3d))
max_pool1d = of_rank(_max_pool, pool_facts(1, nn.MaxPool1d))
max_pool2d = of_rank(_max_pool, pool_facts(2, nn.MaxPool2d))
max_pool3d = of_rank(_max_pool, pool_facts(3, nn.MaxPool3d))
lp_pool1d = of_rank(_lp_pool, pool_facts(1, nn.LPPool1d, autocast=_autocast_lp, costly_in_torch=True))
lp_pool2d = of_rank(_lp_pool, pool_facts(2, nn.LPPool2d, autocast=_autocast_lp, costly_in_torch=True))
lp_pool3d = of_rank(_lp_pool, pool_facts(3, nn.LPPool3d, autocast=_autocast_lp, costly_in_torch=True))
