"""Shapes and strides. Nothing here reads or writes a tensor's elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from .symbolic import known, larger

VECTOR_BYTES = 16
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def powers_of_two(low: int, high: int) -> list[int]:
    """From `low` to `high`, both included."""
    return [1 << e for e in range(high.bit_length()) if 1 << e >= low]


def clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides of a gapless tensor. `order` lists dims from outermost to innermost; sizes may be symbolic."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * (shape[dim] if known(shape[dim] >= 1) else larger(shape[dim], 1))
    return tuple(strides)


def stride_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dims, from outermost to innermost."""
    return sorted(range(len(shape)), key=lambda d: (-strides[d], shape[d] == 1))


def same_walk(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two sets of strides put each element in the same place. Those of dims of size 1 move none."""
    return all(n == 1 or p == q for n, p, q in zip(shape, a, b, strict=True))


def accumulator(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype in which ops work on tensors of these."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def empty(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In its deterministic mode torch fills new tensors, and it can fill float4 only as bytes."""
    if dtype == torch.float4_e2m1fn_x2:
        return empty(device, shape, strides, torch.uint8).view(dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


@dataclass(frozen=True)
class View:
    """A tensor as a plan knows it: everything but its address."""

    slot: str  # which tensor of the call: an argument's name, a result or a scratch buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # the address modulo VECTOR_BYTES

    @classmethod
    def of(cls, slot: str, tensor: torch.Tensor) -> View:
        return cls(slot, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % VECTOR_BYTES)

    def empty(self, device: torch.device) -> torch.Tensor:
        return empty(device, self.shape, self.strides, self.dtype)

    def data_ptr(self) -> int:
        """With `dtype` and `ptr_range`, this is all that Triton asks of a tensor to compile for it."""
        return self.misalignment

    def ptr_range(self) -> int:
        """The bytes that a kernel can reach. Under 2 GiB, AMD's compiler uses buffer loads."""
        return self.span * self.dtype.itemsize

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of the distinct elements: a broadcast dim counts once."""
        sizes = (n for n, stride in zip(self.shape, self.strides, strict=True) if stride or not n)
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return self.numel and 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def vector(self) -> int:
        """Elements in one 128-bit access."""
        return VECTOR_BYTES // self.dtype.itemsize

    def expand(self, shape: Sequence[int]) -> View:
        kept = (0 if known(n == 1) else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + tuple(kept))

    def spread(self, dims: Sequence[int], shape: Sequence[int]) -> View:
        """Broadcast to `shape`, with this view's own dims lying along `dims`."""
        strides = dict(zip(dims, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=tuple(strides.get(d, 0) for d in range(len(shape))))

    def permute(self, order: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[d] for d in order), strides=tuple(self.strides[d] for d in order))

    def unflatten(self, dim: int, outer: int) -> View:
        inner, stride = self.shape[dim] // outer, self.strides[dim]
        shape = (*self.shape[:dim], outer, inner, *self.shape[dim + 1 :])
        strides = (*self.strides[:dim], inner * stride, stride, *self.strides[dim + 1 :])
        return replace(self, shape=shape, strides=strides)


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As torch's kernels decide it. Unlike `is_contiguous`, they go by the strides of dims of size 1 too."""
    extent = 0
    for d in reversed(channels_last_order(len(shape))):
        if strides[d] < extent or strides[1] == 0 or (d == 0 and extent == strides[1]):
            return False
        extent = strides[d] * shape[d]
    return True
