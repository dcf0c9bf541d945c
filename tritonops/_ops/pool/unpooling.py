"""The partial inverse of max pooling."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._core.schedule import Problem
from ..._integration.definition import Facts
from ..._integration.schema import Ints
from ..._kernels.pool.unpooling import Unpooling
from ..._reference import pooling as reference
from ..._runtime.planning import Call, Views
from ..checks import integers, require_floats
from ..padding import per_dimension
from .pooled import of_rank, resized, spatial_sizes, tuning_sizes
from .sliding import kernel_and_stride


def _plane(usual: Sequence[int], strides: Sequence[int], output_size: Ints | None) -> tuple[int, ...]:
    """Several sizes pool to the same one, and `output_size` picks among them."""
    rank, given = len(usual), () if output_size is None else integers("output_size", output_size)
    if len(given) not in (0, rank, rank + 1, rank + 2):
        raise ValueError(f"output_size must hold {rank} spatial sizes, or the whole shape, got {output_size!r}")
    plane = given[-rank:] or tuple(usual)
    if any(abs(n - size) >= stride for n, size, stride in zip(plane, usual, strides, strict=True)):
        raise ValueError(f"output_size must differ from {tuple(usual)} by less than the stride, got {output_size!r}")
    if any(n < 0 for n in plane):
        raise ValueError(f"kernel_size, stride, padding and output_size give a negative size: {plane}")
    return plane


def _max_unpool(
    rank: int, input: Tensor, indices: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0,
    output_size: Ints | None = None,
) -> Call:  # fmt: skip
    """`torch.nn.functional.max_unpool{rank}d`. The index -1 is ignored."""
    require_floats(input=input)
    kernel, strides = kernel_and_stride(kernel_size, stride, rank)
    geometry = zip(spatial_sizes(input, rank), kernel, strides, per_dimension("padding", padding, rank, 0), strict=True)
    plane = _plane([(n - 1) * s + k - 2 * p for n, k, s, p in geometry], strides, output_size)
    if indices.dtype != torch.int64:
        raise RuntimeError(f"indices must be int64, got {indices.dtype}")
    if tuple(indices.shape) != tuple(input.shape):
        raise RuntimeError(f"indices must have the input's shape {tuple(input.shape)}, got {tuple(indices.shape)}")

    def lower(views: Views) -> Problem:
        x = views["input"]
        return Unpooling(x, views["indices"], views["result"], rank, tuning_sizes(x.shape, rank))

    return Call([resized(input, plane)], lower, lambda dtype: [reference.max_unpool(input.to(dtype), indices, plane)])


max_unpool1d = of_rank(_max_unpool, Facts("pooling", module=nn.MaxUnpool1d, pooled_dims=1))
max_unpool2d = of_rank(_max_unpool, Facts("pooling", module=nn.MaxUnpool2d, pooled_dims=2))
max_unpool3d = of_rank(_max_unpool, Facts("pooling", module=nn.MaxUnpool3d, pooled_dims=3))
