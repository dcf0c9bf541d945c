"""Sizes that a compiled graph learns only at run time. For plain integers these are the plain operations.

A schedule can be built for symbolic sizes. Each Python branch on one then becomes a condition, which limits the sizes
that the schedule is right for. So code that builds schedules branches in one of these ways, which set no such limit:

- on `known(...)`, where a fact allows a shortcut and the other branch is right anyway;
- on `example(...)`, where either branch is right and the size only suggests which is faster;
- on `assume(...)`, as on `known`, where the shortcut is worth a variant of its own for the sizes that allow it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import JITFunction

from .._compat.symbols import example_of
from .scopes import scoped


class Asked(NamedTuple):
    """The conditions that `assume` was given."""

    assumed: list[torch.SymBool]
    declined: list[torch.SymBool]


_asking: ContextVar[tuple[bool, Asked]] = ContextVar("tritonops_asking")


@dataclass(frozen=True)
class Computed:
    """A kernel argument that the host cannot write as an expression. The kernel starts with `function(size)`."""

    function: JITFunction
    size: int


def is_symbolic(*sizes: object) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def known(condition: Any) -> bool:
    """Whether it holds at every size."""
    if isinstance(condition, torch.SymBool):  # then whatever made the size has loaded this module
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return bool(condition)


def example(size: Any) -> int:
    return example_of(size)


def at_most(size: int, step: int) -> int:
    """A plain integer that bounds the size: for a symbol, its example rounded up. It sets that as a condition."""
    bound = -(-example(size) // step) * step if is_symbolic(size) else size
    bool(size <= bound)
    return bound


def larger(a: int, b: int) -> int:
    return torch.sym_max(a, b) if is_symbolic(a, b) else max(a, b)  # type: ignore[return-value]


def smaller(a: int, b: int) -> int:
    return torch.sym_min(a, b) if is_symbolic(a, b) else min(a, b)  # type: ignore[return-value]


def common_factor(unit: int, *sizes: int) -> int:
    """The largest divisor of `unit` that can be assumed to divide all sizes."""
    if not is_symbolic(*sizes):
        return math.gcd(unit, *sizes)
    return next(n for n in range(unit, 0, -1) if unit % n == 0 and assume(*(size % n == 0 for size in sizes)))


def assume(*conditions: Any) -> bool:
    """Whether all are known. Or, where `asking` allows assumptions, whether they hold for the example."""
    unknown = [condition for condition in conditions if not known(condition)]
    if not unknown or not all(isinstance(condition, torch.SymBool) for condition in unknown):
        return not unknown
    may_assume, asked = _asking.get((False, Asked([], [])))
    holds = may_assume and all(map(example_of, unknown))
    (asked.assumed if holds else asked.declined).extend(unknown)
    return holds


@contextlib.contextmanager
def asking(may_assume: bool) -> Iterator[Asked]:
    """What is built in this block is right only where all that it has assumed holds."""
    with scoped(_asking, (may_assume, asked := Asked([], []))):
        yield asked
