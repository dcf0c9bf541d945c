"""Validation and result layouts that ops share. Sizes may be symbolic, so nothing here hashes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.geometry import channels_last_order, dense_strides
from .._integration.schema import FLOATS, INTEGER, Ints
from .._runtime.planning import Result


def surely(condition: Any) -> bool:
    """A condition on sizes. It counts as false where a size depends on data, as in `x[mask]`, and leaves it open."""
    if isinstance(condition, torch.SymBool) or torch.compiler.is_dynamo_compiling():  # which passes one off as a bool
        return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)  # loaded by whatever made the size
    return bool(condition)


def require_floats(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in FLOATS:
            raise NotImplementedError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def require_rank(input: Tensor, least: int, error: type[Exception] = RuntimeError) -> None:
    if input.dim() < least:
        raise error(f"input must have at least {least} dimensions, got shape {tuple(input.shape)}")


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the second dtype is one of the first. Neither float16 nor bfloat16 holds the other."""
    if wide.itemsize == 1 or narrow.itemsize == 1:  # torch promotes no float8
        return wide == narrow
    return torch.promote_types(wide, narrow) == wide


def require_shape(shape: Sequence[int], **tensors: Tensor | None) -> None:
    require_floats(**tensors)
    for name, tensor in tensors.items():
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            raise RuntimeError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")


def require_broadcast(shape: Sequence[int], **tensors: Tensor | None) -> None:
    require_floats(**tensors)
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.dim() > len(shape) or not all(n == size or n == 1 for n, size in pairs):
            raise RuntimeError(f"{name} must broadcast to shape {tuple(shape)}, got {tuple(tensor.shape)}")


def integers(name: str, value: Ints) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if not all(isinstance(n, INTEGER) and not isinstance(n, bool) for n in values):
        raise TypeError(f"{name} must hold ints, got {value!r}")
    return tuple(n if isinstance(n, torch.SymInt) else int(n) for n in values)


def dimensions(name: str, value: Ints | None, rank: int) -> tuple[int, ...]:
    """Sorted and non-negative. As in torch, none means all, and a scalar tensor answers to 0 and -1."""
    dims = [] if value is None else [int(dim) for dim in integers(name, value)]
    extent = max(rank, 1)
    if not all(-extent <= dim < extent for dim in dims):
        raise IndexError(f"{name} must lie in [{-extent}, {extent - 1}], got {value!r}")
    if len({dim % extent for dim in dims}) < len(dims):
        raise RuntimeError(f"{name} names a dimension twice: {value!r}")
    return tuple(sorted(dim % rank for dim in dims) if dims and rank else range(rank))


def is_channels_last(tensor: Tensor) -> bool:
    """Also of a slice of such a tensor. Where both formats hold, they are the same in memory."""
    return tensor.dim() in (4, 5) and bool(tensor.stride(1) == 1) and not tensor.is_contiguous()


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Result:
    return Result(tuple(shape), dense_strides(shape), dtype)


def formatted_like(tensor: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Result:
    """Channels-last if `tensor` is, otherwise contiguous."""
    shape = tuple(tensor.shape if shape is None else shape)
    order = channels_last_order(len(shape)) if len(shape) == tensor.dim() and is_channels_last(tensor) else None
    return Result(shape, dense_strides(shape, order), dtype or tensor.dtype)
