"""Refuses to write a tensor whose memory another operand, or another of its own elements, shares."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import SimpleNamespace

import numpy as np

from .._core.geometry import View, same_walk

_SEARCH_LIMIT = 100_000  # steps of the exact test, which is NP-complete; real layouts take a handful
_NOT_NULL = 4096  # added to addresses, since NumPy refuses 0, which an offset may be
MAY_BE = {"out": ("input",), "sum_out": ("input", "pre_add")}  # what a destination of an in-place op may be


class OverlapGuard:
    """Checks one plan's written tensors against its others, given their addresses."""

    def __init__(self, views: Sequence[View], written: Collection[str], in_place: Collection[str]) -> None:
        self._views = views
        self._bytes = [view.span * view.dtype.itemsize for view in views]
        slots = [view.slot for view in views]
        targets = [i for i, view in enumerate(views) if view.slot in written and view.numel]
        self._pairs = [(i, j) for i in targets for j, other in enumerate(views) if i != j and other.numel]
        # By a destination and an operand that can be one tensor: the operands of which it must then be one.
        self._twins: dict[tuple[int, int], list[int]] = {}
        for i in targets:
            twins = [j for j, view in enumerate(views) if view.slot in in_place and _are_alike(view, views[i])]
            self._twins |= {(i, j): [k for k in twins if slots[k] in MAY_BE.get(slots[i], ())] for j in twins}
        for i in targets:
            if _repeats_elements(views[i]):
                raise RuntimeError(
                    f"{slots[i]} is written, so its elements must not share memory, "
                    f"but it has shape {views[i].shape} and strides {views[i].strides}"
                )

    def __call__(self, addresses: Sequence[int]) -> None:
        for i, j in self._pairs:
            a, b = addresses[i], addresses[j]
            if a >= b + self._bytes[j] or b >= a + self._bytes[i]:
                continue
            if any(a == b == addresses[k] for k in self._twins.get((i, j), ())):
                continue
            if share_memory(self._views[i], a, self._views[j], b):
                raise RuntimeError(f"{self._views[i].slot} is written, but shares memory with {self._views[j].slot}")


def _are_alike(a: View, b: View) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and same_walk(a.shape, a.strides, b.strides)


def _repeats_elements(view: View) -> bool:
    reach = 0
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def share_memory(a: View, a_address: int, b: View, b_address: int) -> bool:
    """Exact, so that one slice of a buffer can be written from another that interleaves with it."""
    try:
        return bool(np.shares_memory(_array(a, a_address), _array(b, b_address), max_work=_SEARCH_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _array(view: View, address: int) -> np.ndarray:
    """An array that is never read: the address may be a GPU's."""
    size = view.dtype.itemsize
    strides = tuple(stride * size for stride in view.strides)
    interface = {
        "version": 3,
        "data": (address + _NOT_NULL, True),
        "typestr": f"|V{size}",
        "shape": view.shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
