"""Makes Triton's interpreter a fair stand-in for a GPU, for the tests and the untimed benchmark.

Left alone it truncates to bfloat16, multiplies bfloat16 matrices as raw bits, reads and writes any address, zeroes
masked lanes, and mistypes some arguments. Nothing here is active in a program that merely sets TRITON_INTERPRET.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from .._compat.triton import interpreted_float, mend_interpreter


@dataclasses.dataclass
class Watch:
    backwards: bool = False
    kernels: list[str] = dataclasses.field(default_factory=list)  # the names of those launched


_watches = [Watch()]
_extents: list[tuple[int, int]] = []  # of the running launch's tensors


@contextlib.contextmanager
def watch(backwards: bool = False) -> Iterator[Watch]:
    """Lists the launches in a block, and can run their programs in reverse, to expose any that depend on the order."""
    _watches.append(Watch(backwards))
    try:
        yield _watches[-1]
    finally:
        _watches.pop()


class _Builder(interpreter.InterpreterBuilder):
    def set_grid_idx(self, *index: int) -> None:
        if _watches[-1].backwards:
            index = tuple(size - 1 - i for size, i in zip(self.grid_dim, index, strict=True))
        super().set_grid_idx(*index)

    def cast_impl(self, source: Any, target: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            wide = torch.from_numpy(source.data.view(np.int16).copy()).view(torch.bfloat16).float()
            source = interpreter.TensorHandle(wide.numpy(), tl.float32)
        if target.scalar != tl.bfloat16:
            return super().cast_impl(source, target)
        narrow = torch.from_numpy(np.array(source.data, np.float32)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(narrow.numpy(), tl.bfloat16)

    def create_dot(self, a: Any, b: Any, *rest: Any) -> Any:
        if a.dtype.scalar == tl.bfloat16:
            a, b = self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32)
        return super().create_dot(a, b, *rest)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        _require_in_bounds(pointers, mask, "load")
        if other is None:  # all ones: NaN in every float type
            element = pointers.get_element_ty()
            junk = np.empty(pointers.data.shape, interpreter._get_np_dtype(element))
            junk.reshape(-1).view(np.uint8).fill(0xFF)
            other = interpreter.TensorHandle(junk, element)
        return super().create_masked_load(pointers, mask, other, *rest)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _require_in_bounds(pointers, mask, "store")
        return super().create_masked_store(pointers, value, mask, *rest)


def _require_in_bounds(pointers: Any, mask: Any, access: str) -> None:
    live = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
    if live.size:
        low, high = int(live.min()), int(live.max())
        if not any(first <= low and high <= last for first, last in _extents):
            raise IndexError(f"a {access} reaches outside the launch's tensors")


def _typed(convert: Callable[[Any], Any], argument: Any) -> Any:
    """Triton holds an int64 under 2^32 in 32 bits, and computes with a float argument in float64."""
    if isinstance(argument, float):
        return interpreted_float(argument)
    value = convert(argument)
    if isinstance(value, tl.tensor) and value.dtype == tl.int64:
        value.handle.data = value.handle.data.astype(np.int64)
    return value


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


@functools.cache
def mend() -> None:
    """Lasts for the process."""
    mend_interpreter()
    builder, function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    builder.__class__ = _Builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it never reports, only slows
    interpreter._implicit_cvt = functools.partial(_typed, interpreter._implicit_cvt)
    launch = function.run

    def checked_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if max(kwargs["grid"][1:], default=1) > 65535:
            raise ValueError(f"no GPU launches a grid of {kwargs['grid']}")
        tensors = args[0] if isinstance(args[0], tuple) else args  # an entry point for Inductor takes them one by one
        _extents[:] = [_extent(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.numel()]
        if len(_watches) > 1:
            _watches[-1].kernels.append(self.fn.__name__)
        with np.errstate(all="ignore"):
            return launch(self, *args, **kwargs)

    function.run = checked_launch
