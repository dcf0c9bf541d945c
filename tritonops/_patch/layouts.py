"""The strides that torch's ops give their results. A later `.view()` may rely on them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from .._core.geometry import CHANNELS_LAST, channels_last_order, suggests_channels_last
from .._ops.checks import surely

# Where a batch norm's result lies then depends on whether torch picks cuDNN.
PERMUTED = "the strides of torch's own result cannot be foreseen for a permuted input"


def _lies_in(x: Tensor, order: Sequence[int]) -> bool:
    """Whether dims run from outermost to innermost in `order`, with or without gaps."""
    strides = [x.stride(d) for d in order if x.shape[d] != 1]
    return all(outer >= inner > 0 for outer, inner in itertools.pairwise(strides))


def _lies_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and not _lies_in(x, range(x.dim())) and _lies_in(x, channels_last_order(x.dim()))


def dense_order(x: Tensor) -> tuple[int, ...] | None:
    """Of the memory format in which it is dense, if any."""
    if x.is_contiguous():
        return tuple(range(x.dim()))
    is_channels_last = x.dim() in CHANNELS_LAST and x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()])
    return channels_last_order(x.dim()) if is_channels_last else None


def memory_order(x: Tensor) -> tuple[int, ...]:
    """Outermost first. This is an insertion sort, since Dynamo cannot trace `sorted` over symbolic strides."""
    order: list[int] = []
    for d in range(x.dim()):
        order.insert(len([other for other in order if not _lies_outside(x, d, other)]), d)
    return tuple(order)


def _lies_outside(x: Tensor, d: int, earlier: int) -> bool:
    if surely(x.stride(d) == x.stride(earlier)):
        return surely(x.shape[earlier] == 1) and surely(x.shape[d] > 1)
    return surely(x.stride(d) > x.stride(earlier))


def is_unforeseeable(x: Tensor, batch_dims: int) -> bool:
    """Whether a size depends on data, as in `x[mask]`, and is more than the length of a contiguous batch."""
    is_open = [not (surely(n == 0) or surely(n == 1) or surely(n > 1)) for n in x.shape]
    if not any(is_open):
        return False
    dense: Any = 1
    for d in reversed(range(x.dim())):
        if (is_open[d] and d >= batch_dims) or not (surely(x.shape[d] == 1) or surely(x.stride(d) == dense)):
            return True
        dense *= torch.sym_max(x.shape[d], 1) if is_open[d] else x.shape[d]
    return False


def is_row_major(x: Tensor) -> bool:
    """Contiguous, or a slice of such a tensor."""
    return x.is_contiguous() or _lies_in(x, range(x.dim()))


def is_permuted(x: Tensor) -> bool:
    """Neither of torch's two memory formats, nor a slice of one."""
    return dense_order(x) is None and not is_row_major(x) and not (x.dim() in CHANNELS_LAST and _lies_channels_last(x))


def contiguous(y: Tensor, x: Tensor) -> Tensor:
    """For any input. An exported program is not guarded by strides, and the method would leave no trace in it."""
    return torch.ops.aten.contiguous.default(y) if is_exporting() else y.contiguous()


def channels_last(y: Tensor, x: Tensor) -> Tensor:
    if y.dim() in CHANNELS_LAST:
        return y.contiguous(memory_format=CHANNELS_LAST[y.dim()])
    return y.movedim(1, -1).contiguous().movedim(-1, 1)


def memory_format(y: Tensor, x: Tensor) -> Tensor:
    """Channels-last if the input is: the rule of most of torch's kernels."""
    if x.is_contiguous() or x.dim() not in CHANNELS_LAST:
        return y.contiguous()
    return channels_last(y, x) if suggests_channels_last(x.shape, x.stride()) else y.contiguous()


def memory_format_on_cpu(y: Tensor, x: Tensor) -> Tensor:
    return memory_format(y, x) if x.is_cpu else contiguous(y, x)


def elementwise(y: Tensor, x: Tensor) -> Tensor:
    """The input's own order of dims, as arithmetic gives."""
    if x.is_contiguous():
        return y.contiguous()
    if y.stride() == x.stride():
        return y
    like = torch.empty_like(x, dtype=y.dtype)
    return y if like.stride() == y.stride() else like.copy_(y)


def as_image(y: Tensor, x: Tensor) -> Tensor:
    """torch pools a signal as an image of height 1, so a transposed one counts as channels-last."""
    return channels_last(y, x) if x.dim() == 3 and _lies_channels_last(x) else y.contiguous()


def batched_volume(y: Tensor, x: Tensor) -> Tensor:
    return memory_format(y, x) if x.dim() == 5 else y.contiguous()


def in_order(y: Tensor, x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Dense, with dims from outermost to innermost in `order`. It copies only if `y` lies otherwise."""
    if order == tuple(range(y.dim())):
        return y.contiguous()
    if y.dim() in CHANNELS_LAST and order == channels_last_order(y.dim()):
        return channels_last(y, x)
    if order == memory_order(x) and all(surely(stride > 0) for stride in x.stride()):
        return elementwise(y, x)
    return y.permute(order).contiguous().permute([order.index(d) for d in range(y.dim())])


def unchanged(y: Tensor, x: Tensor) -> Tensor:
    return y


# By op. Each takes the kernels' result and the input, and copies only where the two layouts differ.
OF_TORCH = {
    "layer_norm": unchanged,
    "rms_norm": memory_format,
    "group_norm": memory_format_on_cpu,
    "instance_norm": contiguous,
    "batch_norm": memory_format,
    "local_response_norm": elementwise,
    "linear": contiguous,
    "max_pool3d": batched_volume,
    "max_unpool1d": contiguous,
    "max_unpool2d": memory_format_on_cpu,
    "max_unpool3d": contiguous,
}
for _pool in ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "lp_pool"):
    OF_TORCH = {f"{_pool}1d": as_image, f"{_pool}2d": memory_format, f"{_pool}3d": contiguous} | OF_TORCH


def like_torch(op: str, result: Tensor, x: Tensor, module: torch.nn.Module) -> Tensor:
    if op == "conv2d":  # follows whichever of its operands is channels-last
        return memory_format(result, module.weight if x.is_contiguous() and x.dim() == 4 else x)  # type: ignore[arg-type]
    if op == "max_pool1d" and x.is_cpu and not module.return_indices:  # has a CPU kernel of its own
        return result.contiguous()
    return OF_TORCH[op](result, x)
