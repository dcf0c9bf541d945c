"""All that a `forward` can see of a call, as plain values. Dynamo traces this, so a compiled graph is guarded by it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.checks import surely
from ..layouts import dense_order, memory_order

Fields = tuple[tuple[int | None, ...], tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]  # of an `Operand`


class Operand(NamedTuple):
    """A tensor without its data. Its layout is told apart from its sizes, so that it can be built at any other."""

    sizes: tuple[int | None, ...]  # None where it is symbolic
    order: tuple[int, ...]  # of the dims in memory, outermost first
    spacing: tuple[int, ...]  # of each dim in `order`: 0 if it is broadcast, 1 if it is dense, 2 if it leaves gaps
    dtype: torch.dtype
    device: torch.device

    def empty(self, shape: Sequence[int]) -> Tensor:
        strides, extent = [0] * len(shape), 1
        for d, spacing in zip(reversed(self.order), reversed(self.spacing), strict=True):
            strides[d] = extent * spacing
            extent = strides[d] * shape[d] or extent
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)


class Signature(NamedTuple):
    inputs: tuple[Operand, ...]
    tensors: tuple[tuple[str, Operand], ...]  # the module's, by name
    eps: float
    training: bool


class Modes(NamedTuple):
    """The state of torch that a `forward` may ask about. The code of one that asks about any other is refused."""

    autocast: tuple[tuple[str, bool, torch.dtype], ...]  # by device type
    grad: bool
    compiling: bool

    @classmethod
    def current(cls) -> Modes:
        autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
        return cls(tuple(autocast), torch.is_grad_enabled(), torch.compiler.is_compiling())

    def enter(self) -> None:
        """For the rest of this thread's life."""
        torch.set_grad_enabled(self.grad)
        for kind, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


def described(x: Tensor, traced: bool) -> Fields:
    """A plain tuple, since Dynamo hands no other kind intact to a function that runs at trace time."""
    sizes = tuple([_static(n) for n in x.shape]) if traced else tuple(x.shape)
    # Where a dim of size 1 lies makes no difference to a format, but can to the layout that torch gives a result.
    if 1 not in sizes and (order := dense_order(x)) is not None:
        return sizes, order, (1,) * x.dim(), x.dtype, x.device
    order = memory_order(x)
    return sizes, order, _spacing(x, order), x.dtype, x.device


def constant(number: Any, traced: bool) -> Any:
    """Dynamo makes a module's floats symbolic under `dynamic=True`. This guards the graph by the value."""
    if traced and torch.compiler.is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_scalar(number)
    return number


def _spacing(x: Tensor, order: tuple[int, ...]) -> tuple[int, ...]:
    spacing: list[int] = []
    extent = 1
    for d in reversed(order):
        if surely(x.shape[d] == 1):
            spacing.insert(0, 1)
        elif surely(x.stride(d) == 0):
            spacing.insert(0, 0)
        else:
            spacing.insert(0, 1 if surely(x.stride(d) == extent) else 2)
            extent = x.stride(d) * x.shape[d]
    return tuple(spacing)


def _static(n: Any) -> int | None:
    shapes: Any = torch.fx.experimental.symbolic_shapes  # loaded by whatever is tracing
    return shapes.guard_scalar(n) if shapes.has_static_value(n) else None
