"""Writes a launch as a kernel with flat parameters, which is all that Inductor can launch.

Our kernels take nested tuples of pointers, numbers and constants. The entry point takes the pointers and the run-time
numbers, spells the tuples out, and calls the kernel. It compiles to the same instructions as the kernel itself.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection

import torch
import triton.language as tl

from .._compat.flat import Kernel, KernelCall, Size
from .._core import release
from .._core.geometry import VECTOR_BYTES, View
from .._core.schedule import Launch
from .._core.symbolic import Computed, is_symbolic
from .._kernels.common.epilogue import name_of_dtype

_POINTERS = {
    torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64", torch.bool: "*u1",
    torch.int8: "*i8", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64", torch.uint8: "*u8",
}  # fmt: skip


def kernel_call(launch: Launch, translate: Callable[[int], Size], written: Collection[str]) -> KernelCall:
    """`translate` turns a size, which may be symbolic, into the graph's expression for it. `written` are slots."""
    writer = _Writer(translate)
    arguments = [writer.pointers(launch.tensors)]
    arguments += map(writer.argument, launch.marked_args)
    # Triton's cache does not see a change in the tuples' classes, and so the source names the release.
    body = [f"# tritonops {release.identity()}", f"{writer.imported(launch.kernel.fn)}("]
    body += [*(f"    {argument}," for argument in arguments), ")"]
    kernel = Kernel(
        launch.name,
        "\n".join(writer.preamble),
        "\n".join(f"    {line}" for line in body),
        writer.signature,
        writer.aligned,
        [name for name, argument in zip(writer.signature, writer.arguments, strict=True) if argument in written],
        launch.options,
    )
    return KernelCall(kernel, writer.arguments, [*map(translate, launch.grid)])


class _Writer:
    """Each method gives the source of a value, and notes the parameters and module-level lines that this needs."""

    def __init__(self, translate: Callable[[int], Size]) -> None:
        self._translate = translate
        self._globals: dict[object, str] = {}
        self.preamble: list[str] = []
        self.signature: dict[str, str] = {}
        self.aligned: list[str] = []
        self.arguments: list[str | Size] = []

    def pointers(self, tensors: tuple[View | None, ...]) -> str:
        names = [
            view and self._parameter(f"{role}_ptr", _POINTERS[view.dtype], view.slot, not view.misalignment)
            for role, view in zip(tensors._fields, tensors, strict=True)  # type: ignore[attr-defined]
        ]
        return self._tuple(tensors, list(map(str, names)))

    def argument(self, value: object) -> str:
        """Specialized as Triton's JIT would specialize it."""
        if isinstance(value, tuple):
            return self._tuple(value, list(map(self.argument, value)))
        if isinstance(value, Computed):
            return f"{self.imported(value.function.fn)}({self._integer(value.size)})"
        if isinstance(value, (float, torch.SymFloat)):  # as its bits, since C++ wrappers cannot spell every float
            bits = torch.tensor(float(value), dtype=torch.float32, device="cpu").view(torch.int32).item()
            return f"{self._parameter(f'n{len(self.signature)}', 'i32', int(bits), False)}.to(tl.float32, bitcast=True)"
        if is_symbolic(value) or (type(value) is int and value != 1):
            return self._integer(value)  # type: ignore[arg-type]
        return self.constant(value)

    def constant(self, value: object) -> str:
        value = value.value if isinstance(value, tl.constexpr) else value
        source = self._literal(value)
        if dataclasses.is_dataclass(value) or isinstance(value, tuple) or source.startswith("float("):
            return self._global(source, "CONSTANT", lambda name: f"{name} = tl.constexpr({source})")
        return source

    def imported(self, thing: type | Callable[..., object]) -> str:
        line = f"from {thing.__module__} import {thing.__name__}"
        name = thing.__name__.removeprefix("tritonops_")
        return self._global(thing, name, lambda alias: line if alias == thing.__name__ else f"{line} as {alias}")

    def _global(self, key: object, name: str, line: Callable[[str], str]) -> str:
        if key not in self._globals:
            self._globals[key] = f"{name}_{len(self._globals)}" if name in self._globals.values() else name
            self.preamble.append(line(self._globals[key]))
        return self._globals[key]

    def _literal(self, value: object) -> str:
        if dataclasses.is_dataclass(value):
            fields = (self._literal(getattr(value, field.name)) for field in dataclasses.fields(value))
            return f"{self.imported(type(value))}({', '.join(fields)})"
        if isinstance(value, tuple):
            return self._tuple(value, list(map(self._literal, value)))
        if isinstance(value, tl.dtype):
            return f"tl.{name_of_dtype(value)}"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, (torch.SymInt, torch.SymBool)):  # compiling it in sets the condition that it is fixed
            value = int(value) if is_symbolic(value) else bool(value)
        return repr(value)

    def _tuple(self, value: tuple[object, ...], items: list[str]) -> str:
        if type(value) is tuple:
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        return f"{self.imported(type(value))}({', '.join(items)})"

    def _integer(self, value: int) -> str:
        size = self._translate(value)
        is_narrow = isinstance(size, int) and -(2**31) <= size < 2**31
        is_aligned = isinstance(size, int) and size % VECTOR_BYTES == 0
        return self._parameter(f"n{len(self.signature)}", "i32" if is_narrow else "i64", size, is_aligned)

    def _parameter(self, name: str, kind: str, argument: str | Size, is_aligned: bool) -> str:
        self.signature[name] = kind
        self.aligned += [name] * is_aligned
        self.arguments.append(argument)
        return name
