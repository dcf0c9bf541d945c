"""What passes between the library and Inductor, as plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import sympy
import torch

Size: TypeAlias = int | sympy.Expr


class SizeRange(NamedTuple):
    """Of a symbolic size, where it is positive."""

    example: int | None  # None where it depends on data
    least: int
    most: int | None


class Placement(NamedTuple):
    """Where a tensor's elements lie in its buffer."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    is_aligned: bool = True  # whether the buffer is known to start at a multiple of 16 bytes


@dataclass(frozen=True)
class Kernel:
    """A Triton kernel whose parameters are all run-time pointers and integers."""

    name: str
    preamble: str  # imports and constants
    body: str
    signature: Mapping[str, str]  # each parameter's type
    aligned: Sequence[str]  # the parameters that 16 divides
    written: Sequence[str]  # the pointers that it may store through
    options: Mapping[str, int | bool]

    @property
    def attributes(self) -> dict[tuple[int], list[list[str | int]]]:
        """`aligned`, as Triton is told."""
        return {(i,): [["tt.divisibility", 16]] for i, name in enumerate(self.signature) if name in self.aligned}

    def definition(self, name: str) -> str:
        return f"@triton.jit\ndef {name}({', '.join(self.signature)}):\n{self.body}\n"


class KernelCall(NamedTuple):
    kernel: Kernel
    arguments: Sequence[str | Size]  # a tensor goes by its name
    grid: Sequence[Size]


@dataclass(frozen=True)
class Variant:
    """One way to run a call."""

    conditions: Sequence[sympy.Basic]  # on the sizes, all of which must hold
    calls: Sequence[KernelCall]
    scratch: Mapping[str, Size]  # bytes, by slot
