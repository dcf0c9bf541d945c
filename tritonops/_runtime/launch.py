"""Runs a schedule. The program that `program_of` returns is the hot path of every eager call on a GPU."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver

from .._compat import cuda
from .._compat.triton import Launcher, can_flatten, flat_launcher, interpreted_asserts, mend_interpreter
from .._core.geometry import View, empty
from .._core.schedule import Launch, Schedule
from .._core.target import INTERPRETING

# Takes a call's tensors and their addresses, and returns the result that it allocated, or a tuple of them.
Program = Callable[[Sequence[Tensor], list[Any]], Any]

_knobs = knobs.runtime
_loaded: set[tuple[torch.device, Hashable]] = set()  # by `Launch.specialization`


class Ready(NamedTuple):
    """A launch whose kernel is loaded. Views stand for its tensors."""

    kernel: CompiledKernel
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]


class Loaded(NamedTuple):
    launches: Sequence[Ready]
    schedule: Schedule  # for its scratch


def compile_launch(launch: Launch) -> CompiledKernel:
    """The kernel that Triton's JIT would pick for this launch on the current device. Needs no tensors."""
    return launch.kernel.warmup(launch.tensors, *launch.args, grid=launch.grid, **launch.options)


def load(schedule: Schedule, given: Sequence[str], results: Sequence[View], device: torch.device) -> Program:
    """`given` names the slots of the tensors that callers will pass, and `results` are those to allocate."""
    if INTERPRETING:
        return _interpreted(schedule, given, results, device)
    with on(device):
        launches = [ready(launch, device) for launch in schedule.launches]
    return program_of(Loaded(launches, schedule), given, results, device)


def is_loaded(schedule: Schedule, device: torch.device) -> bool:
    return INTERPRETING or all((device, launch.specialization()) in _loaded for launch in schedule.launches)


def on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device((device.index or 0) if device.type == "cuda" else -1)


def ready(launch: Launch, device: torch.device) -> Ready:
    """`device` must be the current one."""
    kernel = resident(compile_launch(launch))
    _loaded.add((device, launch.specialization()))
    return Ready(kernel, launch.grid, (launch.tensors, *launch.args))


def resident(kernel: CompiledKernel) -> CompiledKernel:
    """Compiling touches no stream. Loading is allowed under a graph capture by some drivers, and refused by others."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    try:
        kernel[1, 1, 1]
    except RuntimeError as error:
        if not is_capturing:
            raise
        raise RuntimeError(
            f"the driver refused to load {kernel.name} during a CUDA graph capture. Warm up first: make the same call "
            "once before the capture begins"
        ) from error
    return kernel


def _run_time_arguments(types: Any, value: Any) -> Iterator[tuple[str, View | int | float]]:
    """The leaves of nested arguments that are not compiled in, each with its type."""
    if isinstance(types, tuple):
        for pair in zip(types, value, strict=True):
            yield from _run_time_arguments(*pair)
    elif types != "constexpr":
        yield types, value


def _flat_launchers(launches: Sequence[Ready], slots: Sequence[str]) -> tuple[list[tuple[Launcher, Any]], list[Any]]:
    """Each with what picks its arguments from one list: the addresses of all slots, and then the returned numbers."""
    launchers, numbers = [], list[Any]()
    for kernel, grid, arguments in launches:
        types, places = [], []
        for kind, value in _run_time_arguments(tuple(kernel.src.signature.values()), arguments):
            types.append(kind)
            places.append(slots.index(value.slot) if isinstance(value, View) else len(slots) + len(numbers))
            numbers += [] if isinstance(value, View) else [value]
        pick = operator.itemgetter(*places) if places[1:] else operator.itemgetter(slice(places[0], places[0] + 1))
        launchers.append((flat_launcher(kernel, grid, types), pick))
    return launchers, numbers


def program_of(loaded: Loaded, given: Sequence[str], results: Sequence[View], device: torch.device) -> Program:
    """Launches without the JIT, and so checks nothing: callers key it by everything that Triton specializes on."""
    launches, schedule = loaded
    # Inductor's allocator is the quickest, but does not fill new memory as torch does in its deterministic mode.
    is_plain = device.type != "cuda" or torch.are_deterministic_algorithms_enabled()
    index, allocate = device.index or 0, functools.partial(empty, device) if is_plain else cuda.allocator()
    current_device, current_stream = cuda.device_getter(device), driver.active.get_current_stream
    slots = [*given, *(view.slot for view in results), *(view.slot for view, _ in schedule.scratch)]
    layouts = [(view.shape, view.strides, view.dtype) for view in results]
    single = layouts[0] if len(layouts) == 1 else None
    arena = ((schedule.scratch_bytes,), (1,), torch.uint8) if schedule.scratch_bytes else None
    offsets = [offset for _, offset in schedule.scratch]
    is_flat = all(can_flatten(each.kernel) for each in launches)
    launchers, numbers = _flat_launchers(launches, slots) if is_flat else ([], [])

    def launch_as_triton_does(addresses: list[Any], stream: int) -> None:
        def placed(value: Any) -> Any:
            return addresses[slots.index(value.slot)] if isinstance(value, View) else value

        for kernel, grid, (first, *others) in launches:
            first = tuple(map(placed, first)) if isinstance(first, tuple) else placed(first)
            kernel[grid](first, *map(placed, others), stream=stream)

    def program(tensors: Sequence[Tensor], addresses: list[Any]) -> Any:
        if current_device() != index:
            with torch.cuda.device(index):
                return program(tensors, addresses)
        made: Any
        if single:
            made = allocate(*single)
            addresses.append(made.data_ptr())
        else:
            made = tuple(itertools.starmap(allocate, layouts))
            addresses += map(Tensor.data_ptr, made)
        if arena:
            # Freed on return, which is safe: the allocator reuses a block only for later work on this stream.
            scratch = allocate(*arena)
            addresses += map(scratch.data_ptr().__add__, offsets)
        addresses += numbers
        stream, enter, leave = current_stream(index), _knobs.launch_enter_hook, _knobs.launch_exit_hook
        # Profilers add to Triton's chains of hooks, or put a function of their own in a chain's place.
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave) or not is_flat:
            launch_as_triton_does(addresses, stream)
        else:
            for launcher, pick in launchers:
                launcher(stream, pick(addresses))
        return made

    return program


def _interpreted(schedule: Schedule, given: Sequence[str], results: Sequence[View], device: torch.device) -> Program:
    """The same launches under Triton's interpreter, which takes tensors rather than addresses."""
    mend_interpreter()

    def program(tensors: Sequence[Tensor], addresses: list[Any]) -> Any:
        slots = dict(zip(given, tensors, strict=True))
        for view in (*results, *(view for view, _ in schedule.scratch)):
            slots[view.slot] = view.empty(device)
        for launch in schedule.launches:
            operands = type(launch.tensors)._make(  # type: ignore[attr-defined]
                view and slots[view.slot].detach().view(view.dtype) for view in launch.tensors
            )
            with interpreted_asserts() if "debug" in launch.options else contextlib.nullcontext():
                launch.kernel[launch.grid](operands, *launch.args, **launch.options)
        return slots[results[0].slot] if len(results) == 1 else tuple(slots[view.slot] for view in results)

    return program
