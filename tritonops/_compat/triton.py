"""Triton's driver, launcher and interpreter."""

from __future__ import annotations

import contextlib
import functools
import linecache
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import triton
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import driver

if TYPE_CHECKING:
    from .flat import Kernel

# Takes a stream, and the kernel's run-time arguments in one flat sequence.
Launcher = Callable[[int, Sequence[int | float]], None]

_RELEASE = tuple(triton.__version__.split(".")[:2])


def chosen_driver() -> Any:
    """Triton's active driver, or None. `driver.active` would start a GPU's, or raise where there is no GPU."""
    return driver._active


def compile_flat(kernel: Kernel) -> CompiledKernel:
    """For the current device and just this signature, where the JIT would compile anew for some values."""
    source = f"import triton\nimport triton.language as tl\n{kernel.preamble}\n{kernel.definition(kernel.name)}"
    file, module = f"<{kernel.name} {uuid.uuid5(uuid.NAMESPACE_OID, source)}>", {"__name__": __name__}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where Triton reads it
    exec(compile(source, file, "exec", dont_inherit=True), module)
    code = ASTSource(module[kernel.name], dict(kernel.signature), {}, kernel.attributes)
    return triton.compile(code, options=dict(kernel.options))


def can_flatten(kernel: CompiledKernel) -> bool:
    """Whether its launcher is just an instance of the driver's class, as on NVIDIA and AMD, so that another will do."""
    return type(kernel.run) is driver.active.launcher_cls


def flat_launcher(kernel: CompiledKernel, grid: Sequence[int], types: Sequence[str]) -> Launcher:
    """A launcher for a loaded kernel whose run-time arguments have these types.

    The kernel's own launcher walks all its nested tuples and constants at every call, which takes ten times as long
    as the launch. The GPU gets the same parameters from both.
    """
    metadata, function, packed, (x, y, z) = kernel.metadata, kernel.function, kernel.packed_metadata, grid
    source = SimpleNamespace(fn=kernel.src.fn, signature=dict(enumerate(types)), constants={})
    launcher = driver.active.launcher_cls(source, metadata)
    # NVIDIA's launcher is a C function inside a Python wrapper, which only allocates scratch for instrumented kernels.
    if type(launcher).__name__ == "CudaLauncher" and not (
        metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode
    ):
        launch, pdl = launcher.launch, launcher.launch_pdl
        if _RELEASE == ("3", "8"):
            annotations, signature = launcher.arg_annotations, launcher.kernel_signature
            return lambda stream, arguments: launch(
                x, y, z, stream, function, False, pdl, packed, None, None, None, None, None, annotations, signature,
                arguments,
            )  # fmt: skip
        if _RELEASE == ("3", "6"):
            return lambda stream, arguments: launch(
                x, y, z, stream, function, False, pdl, None, None, packed, None, None, None, *arguments
            )
    return lambda stream, arguments: launcher(x, y, z, stream, function, packed, None, None, None, *arguments)


@functools.cache
def mend_interpreter() -> None:
    """Two faults that would give users of TRITON_INTERPRET an error or a wrong sign.

    Triton 3.6 takes a loop's bound as `int` of an array of one element, which NumPy 2.4 refuses. And the interpreter
    takes a float argument for a constant, which turns -0.0 into 0.0.
    """
    from triton.runtime import interpreter

    patch, convert = interpreter._patch_lang_tensor, interpreter._implicit_cvt

    def patch_tensor(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def convert_argument(argument: object) -> object:
        is_negative_zero = isinstance(argument, float) and argument == 0 and math.copysign(1, argument) < 0
        return interpreted_float(-0.0) if is_negative_zero else convert(argument)

    interpreter._patch_lang_tensor, interpreter._implicit_cvt = patch_tensor, convert_argument
    _patch_once_a_launch(interpreter.InterpretedFunction)


def _patch_once_a_launch(function: Any) -> None:
    """Triton patches its whole language again at every call of a device function, which is most of a run's time."""
    launch, call = function.run, function.__call__
    patched: set[str] = set()  # modules whose view of triton.language the running launch has patched

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        try:
            return launch(self, *args, **kwargs)
        finally:
            patched.clear()

    def quick_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    function.run, function.__call__ = run, quick_call


def interpreted_float(value: float) -> triton.language.tensor:
    """A float32 scalar, as a GPU's kernel gets it."""
    from triton.runtime import interpreter

    float32 = triton.language.float32
    return triton.language.tensor(interpreter.TensorHandle(interpreter.np.array([value], "float32"), float32), float32)


@contextlib.contextmanager
def interpreted_asserts() -> Iterator[None]:
    """The interpreter ignores a launch's `debug` option. In this block a failed `device_assert` raises."""
    from triton.runtime import errors, interpreter

    builder = interpreter.interpreter_builder
    options, builder.options = builder.options, replace(builder.options, debug=True, sanitize_overflow=False)
    try:
        yield
    except errors.InterpreterError as error:
        if isinstance(error.__cause__, AssertionError):
            raise RuntimeError(str(error.__cause__)) from None
        raise
    finally:
        builder.options = options
