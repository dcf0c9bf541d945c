"""Sizes that a compiled graph learns only at run time. For plain integers these are the plain operations.

A schedule can be built for symbolic sizes. Each Python branch on one then becomes a condition, which limits the sizes
that the schedule is right for. So code that builds schedules branches in one of two ways that set no condition:

- on `known(...)`, where a fact allows a shortcut and the other branch is right anyway;
- on `example(...)`, where either branch is right and the size only suggests which is faster.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from triton import JITFunction

from .._compat.symbols import example_of

_assumptions: ContextVar[list[torch.SymBool] | None] = ContextVar("tritonops_assumptions", default=None)


@dataclass(frozen=True)
class Computed:
    """A kernel argument that the host cannot write as an expression. The kernel starts with `function(size)`."""

    function: JITFunction
    size: int
    like: object = None  # an ordinary argument of the same type, if the function costs next to nothing


def is_symbolic(*sizes: object) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def known(condition: Any) -> bool:
    """Whether it holds at every size."""
    if isinstance(condition, torch.SymBool):  # then whatever made the size has loaded this module
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return bool(condition)


def example(size: int) -> int:
    return example_of(size)


def at_most(size: int) -> int:
    """A plain integer that bounds the size: its example. This sets the condition that the size stays within it."""
    bound = example(size)
    bool(size <= bound)
    return bound


def larger(a: int, b: int) -> int:
    return torch.sym_max(a, b) if is_symbolic(a, b) else max(a, b)  # type: ignore[return-value]


def smaller(a: int, b: int) -> int:
    return torch.sym_min(a, b) if is_symbolic(a, b) else min(a, b)  # type: ignore[return-value]


def common_factor(unit: int, *sizes: int) -> int:
    """The largest divisor of `unit` that is known to divide all sizes."""
    if not is_symbolic(*sizes):
        return math.gcd(unit, *sizes)
    return next(n for n in range(unit, 0, -1) if unit % n == 0 and all(known(size % n == 0) for size in sizes))


def assume(condition: Any) -> bool:
    """As `known`. But inside `guarded`, it is enough that the condition holds for the example."""
    assumptions = _assumptions.get()
    if known(condition):
        return True
    if assumptions is None or not example_of(condition):
        return False
    assumptions.append(condition)
    return True


@contextlib.contextmanager
def guarded() -> Iterator[list[torch.SymBool]]:
    """For a graph that can be compiled again. Yields what is assumed in the block, which that graph must guard."""
    assumptions: list[torch.SymBool] = []
    token = _assumptions.set(assumptions)
    try:
        yield assumptions
    finally:
        _assumptions.reset(token)
