"""Runs a schedule. The program that `_compiled` returns is the hot path of every eager call on a GPU."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, empty_like, empty_strided
from triton import knobs
from triton.runtime import driver

from .._compat.triton import mend_interpreted_loops
from .._core.geometry import View
from .._core.schedule import Launch, Schedule
from .._core.target import INTERPRETING

# Takes a call's tensors and their addresses, and returns the result that it allocated, or a tuple of them.
Program = Callable[[list[Tensor], list[Any]], Any]

_knobs = knobs.runtime


def compile_launch(launch: Launch) -> Any:
    """The kernel that Triton's JIT would pick for this launch on the current device. Needs no tensors."""
    return launch.kernel.warmup(launch.tensors, *launch.args, grid=launch.grid, **launch.options)


def load(
    schedule: Schedule, given: Sequence[str], results: Sequence[View], device: torch.device, first: View | None = None
) -> Program:
    """`given` names the slots of the tensors that callers will pass, of which `first` may describe the first.

    `results` are those to allocate.
    """
    if INTERPRETING:
        return _interpreted(schedule, given, results, device)
    return _compiled(schedule, given, results, device, first)


def _loaded(launch: Launch) -> Any:
    """Compiling touches no stream. Loading is allowed under a graph capture by some drivers, and refused by others."""
    kernel = compile_launch(launch)
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    try:
        kernel[launch.grid]
    except RuntimeError as error:
        if not is_capturing:
            raise
        raise RuntimeError(
            f"the driver refused to load {launch.name} during a CUDA graph capture. Warm up first: make the same call "
            "once before the capture begins"
        ) from error
    return kernel


def _compiled(
    schedule: Schedule, given: Sequence[str], results: Sequence[View], device: torch.device, first: View | None
) -> Program:
    """Launches without the JIT, and so checks nothing: callers key it by everything that Triton specializes on."""
    index, scratch_bytes, offsets = device.index or 0, schedule.scratch_bytes, [at for _, at in schedule.scratch]
    current_device, current_stream = driver.active.get_current_device, driver.active.get_current_stream
    slots = [*given, *(view.slot for view in results), *(view.slot for view, _ in schedule.scratch), None]
    like = first and (first.shape, first.strides, first.dtype)
    layouts = [(view.shape, view.strides, view.dtype) for view in results]
    # None for a result laid out as the first tensor is: `empty_like` has fewer arguments to parse.
    allocations = [None if layout == like else layout for layout in layouts]
    single, launches = len(results) == 1, []
    with torch.cuda.device(index if device.type == "cuda" else -1):
        for launch in schedule.launches:
            kernel = _loaded(launch)
            pick = operator.itemgetter(*(slots.index(view and view.slot) for view in launch.tensors))
            hooked, direct = kernel[launch.grid], functools.partial(kernel.run, *launch.grid)
            launches.append((hooked, direct, kernel.function, kernel.packed_metadata, pick, launch.args))

    def program(tensors: list[Tensor], addresses: list[Any]) -> Any:
        if current_device() != index:
            with torch.cuda.device(index):
                return program(tensors, addresses)
        made = []
        for layout in allocations:
            result = (
                empty_strided(layout[0], layout[1], dtype=layout[2], device=device)
                if layout
                else empty_like(tensors[0])
            )
            made.append(result)
            addresses.append(result.data_ptr())
        if scratch_bytes:
            # Freed on return, which is safe: the allocator reuses a block only for later work on this stream.
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in offsets]
        addresses.append(None)
        stream, enter, leave = current_stream(index), _knobs.launch_enter_hook, _knobs.launch_exit_hook
        # Profilers add to Triton's chains of hooks, or put a function of their own in a chain's place.
        watched = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        for hooked, direct, function, metadata, pick, args in launches:
            if watched:
                hooked(pick(addresses), *args, stream=stream)
            else:  # the same call, less the description that only hooks read
                direct(stream, function, metadata, None, None, None, pick(addresses), *args)
        return result if single else tuple(made)

    return program


def _interpreted(schedule: Schedule, given: Sequence[str], results: Sequence[View], device: torch.device) -> Program:
    """The same launches under Triton's interpreter, which takes tensors rather than addresses."""
    mend_interpreted_loops()

    def program(tensors: list[Tensor], addresses: list[Any]) -> Any:
        slots = dict(zip(given, tensors, strict=True))
        for view in (*results, *(view for view, _ in schedule.scratch)):
            slots[view.slot] = empty_strided(view.shape, view.strides, dtype=view.dtype, device=device)
        for launch in schedule.launches:
            operands = launch.tensors._make(
                view and slots[view.slot].detach().view(view.dtype) for view in launch.tensors
            )
            launch.kernel[launch.grid](operands, *launch.args, **launch.options)
        return slots[results[0].slot] if len(results) == 1 else tuple(slots[view.slot] for view in results)

    return program
