"""What kernels hand to the planner: a problem, its configurations, and the launches that each one means."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import triton.language as tl
from triton import JITFunction

from .geometry import View, cdiv, dense_strides
from .target import Target

Tensors = tuple[View | None, ...]  # a named tuple, by role

_SCRATCH_ALIGNMENT = 128
_REGISTER_FILE = 65536
FREE_SCRATCH = 1 << 19  # bytes that any call may take
_SCRATCH_SHARE = 80  # beyond those, the input's bytes for each byte of scratch


def affordable_scratch(input_bytes: int) -> int:
    """The bytes of partial results that a call may take."""
    return max(FREE_SCRATCH, input_bytes // _SCRATCH_SHARE)


@dataclass(frozen=True)
class Config:
    """An algorithm and its integer knobs. Tuning caches store these, so names are kept."""

    algorithm: str
    knobs: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, algorithm: str, /, **knobs: int) -> Config:
        return cls(algorithm, tuple(sorted(knobs.items())))

    def __getitem__(self, knob: str) -> int:
        return dict(self.knobs)[knob]

    def but(self, **knobs: int) -> Config:
        return Config.of(self.algorithm, **(dict(self.knobs) | knobs))

    def __str__(self) -> str:
        return f"{self.algorithm}({', '.join(f'{name}={value}' for name, value in self.knobs)})"


@dataclass(frozen=True)
class Launch:
    """`kernel[grid](tensors, *args)`.

    A kernel's first parameter is a named tuple of all its tensors, here as views or None. Nothing else changes from
    call to call, so a cached launch only has to pick addresses.

    In the other arguments, put nested tuples before their parent's constants. Triton 3.6 otherwise loses the nested
    ones' own constants at the kernel's first loop.
    """

    kernel: JITFunction
    grid: tuple[int, int, int]
    tensors: Tensors
    args: tuple[object, ...]
    options: dict[str, int]  # for the compiler: num_warps and the like

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def marked_args(self) -> tuple[object, ...]:
        """With a `tl.constexpr` around those that the kernel's signature makes constants."""
        pairs = zip(self.args, _constant_parameters(self.kernel.fn)[1:], strict=True)
        return tuple(tl.constexpr(value) if is_constant else value for value, is_constant in pairs)

    @property
    def programs(self) -> int:
        return math.prod(self.grid)

    def specialization(self, constants: bool = True) -> Hashable:
        """Equal for launches that Triton compiles into one kernel. Without `constants`, only the arguments' types."""

        def reduce(value: Any) -> Hashable:
            if isinstance(value, tl.constexpr):
                return "constant", constants and repr(value.value)
            if isinstance(value, tuple):
                return type(value), *map(reduce, value)
            if isinstance(value, View):
                return (value.dtype, value.misalignment == 0, value.ptr_range() < 2**31) if constants else View
            if type(value) is int:
                return value == 1, constants and value % 16 == 0, -(2**31) <= value < 2**31, value < 2**63
            return float if type(value) is float else value

        code = (self.kernel.fn, *sorted(self.options.items())) if constants else None
        return code, reduce((self.tensors, *self.marked_args))


@dataclass
class Schedule:
    """The launches of one call, in order, and the scratch memory between them."""

    target: Target
    launches: list[Launch] = field(default_factory=list)
    scratch: list[tuple[View, int]] = field(default_factory=list)  # with byte offsets into one allocation
    scratch_bytes: int = 0
    reread_bytes: int = 0  # of operands that a reduction has to read a second time

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        view = View(f"scratch{len(self.scratch)}", dtype, tuple(shape), dense_strides(shape))
        self.scratch.append((view, self.scratch_bytes))
        self.scratch_bytes += cdiv(view.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return view

    def launch(
        self, kernel: JITFunction, grid: int | Sequence[int], tensors: Tensors, *args: object,
        warps: int, stages: int = 1,
        registers: int | None = None,
        dependent: bool = False, asserts: bool = False,
    ) -> None:  # fmt: skip
        """`dependent` lets the kernel start before the previous one ends: it must then call `await_previous`.

        Told no number of `registers`, ptxas may save some by spilling, or by keeping fewer loads in flight.
        Without `asserts`, Triton compiles a kernel's `device_assert` away.
        """
        x, y, z = (*grid, 1, 1)[:3] if isinstance(grid, Sequence) else (grid, 1, 1)
        # Configurations count warps of 32 threads, so that a tile means the same registers on every GPU.
        options = {"num_warps": max(1, warps * 32 // self.target.warp_size), "num_stages": stages}
        if registers and self.target.backend == "cuda":
            options["maxnreg"] = min(registers, _REGISTER_FILE // (32 * warps))
        if self.target.batch_invariant:  # which products join a sum differs from one kernel to the next
            options["enable_fp_fusion"] = False
        if dependent and self.target.dependent_launch:
            options["launch_pdl"] = True
        if asserts:
            options |= {"debug": True, "sanitize_overflow": False}
        self.launches.append(Launch(kernel, (x, y, z), tensors, args, options))


class Sizes(NamedTuple):
    """What a tuned configuration is looked up by, beside the call's op, dtypes, layouts and fusions."""

    fixed: tuple[int, ...]  # the model's own: matched exactly
    free: tuple[int, ...]  # batch, sequence and image sizes: matched by bucket


class Problem(Protocol):
    """One call in a kernel skeleton's terms.

    For graphs with symbolic sizes it may also have `summed`, the sizes that decide the order of its sums even under
    batch invariance, and `all_rounders`, configurations that are the best at no size but good at many.
    """

    @property
    def sizes(self) -> Sizes: ...

    def heuristic(self, target: Target) -> Config:
        """The untuned choice."""

    def candidates(self, target: Target) -> Iterable[Config]:
        """What the tuner may try beside the heuristic's choice. No other stored configuration is ever launched."""

    def build(self, config: Config, schedule: Schedule) -> None:
        """Append the launches for `config`."""


@functools.cache
def _constant_parameters(function: Callable[..., None]) -> list[bool]:
    return ["constexpr" in str(parameter.annotation) for parameter in inspect.signature(function).parameters.values()]
