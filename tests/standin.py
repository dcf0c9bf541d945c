"""Runs in a child process that has Triton's compiler and a stand-in driver, and treats CPU tensors as a GPU's."""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import Call, listed
from triton import knobs
from triton.runtime import driver

import tritonops
from tritonops._core import target
from tritonops._runtime import planning
from tritonops._testing.driver import StandInDriver

GRID_STREAM_FUNCTION = slice(0, 5)  # of a launcher's arguments; metadata and two hooks follow, then the kernel's own
HOOKS = slice(7, 9)
KERNEL_ARGUMENTS = slice(9, None)


@functools.cache
def installed():
    stand_in = StandInDriver(target.DEFAULT, takes_cpu_tensors=True)
    driver.set_active(stand_in)
    return stand_in


def launched(function):
    installed().launches.clear()
    return function(), list(installed().launches)


def run_time_values(value):
    """Flattened, without what Triton compiles in. A launcher takes a tensor or its address alike."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in run_time_values(item)]
    if isinstance(value, torch.Tensor):
        return [value.data_ptr()]
    return [value] if isinstance(value, float) or (type(value) is int and value != 1) else []


def cached_and_jit(make):
    """For each launch of a repeated call: what the cached path hands the launcher, and what the JIT would."""
    warm, subject = (Call(*make()) for _ in range(2))
    launched(warm)
    plans = len(planning.plans.entries)
    results, cached = launched(subject)
    assert len(planning.plans.entries) == plans, "the second call did not hit the cache"
    request = subject.request()
    schedule = request.schedule()
    slots = request.tensors | {view.slot: result for view, result in zip(request.results, listed(results), strict=True)}
    arena = torch.empty(schedule.scratch_bytes, dtype=torch.uint8)
    slots |= {view.slot: arena[at : at + view.nbytes].view(view.dtype) for view, at in schedule.scratch}
    pairs, shifts = [], set()
    for launch, ours in zip(schedule.launches, cached, strict=True):
        tensors = launch.tensors._make(view and slots[view.slot] for view in launch.tensors)
        _, [theirs] = launched(functools.partial(launch.kernel[launch.grid], tensors, *launch.args, **launch.options))
        arguments = list(ours[KERNEL_ARGUMENTS])
        for i, view in enumerate(filter(None, launch.tensors)):
            if view.slot.startswith("scratch"):  # the cached call's arena was elsewhere
                shifts.add(arguments[i] - slots[view.slot].data_ptr())
                arguments[i] = slots[view.slot].data_ptr()
        wanted = run_time_values(theirs[KERNEL_ARGUMENTS])
        pairs.append(((ours[GRID_STREAM_FUNCTION], arguments), (theirs[GRID_STREAM_FUNCTION], wanted)))
    assert len(shifts) <= 1, "the scratch buffers do not lie in one arena as scheduled"
    return pairs


def rows(offset=0, weight_offset=0):
    x = torch.zeros(offset + 8 * 256, dtype=torch.half)[offset:].view(8, 256)
    weight = torch.zeros(weight_offset + 256, dtype=torch.half)[weight_offset:]
    return "layer_norm", (x, [256], weight), {"pre_add": torch.zeros(8, 256), "return_sum": True}


def groups():
    x = torch.zeros(2, 64, 64, 40, dtype=torch.bfloat16).movedim(-1, 1)
    return "group_norm", (x, 4), {"out": x, "bias": torch.zeros(40), "activation": ("leaky_relu", 0.2)}


def kernels_for(op, shapes, *args):
    """How many different kernels the calls launch."""
    calls = [functools.partial(getattr(tritonops, op), torch.empty(shape, dtype=torch.half), *args) for shape in shapes]
    return len({launch[4] for function in calls for launch in launched(function)[1]})


def plans_after_threads(limit):
    """The cache's size, and the rows that each launch was given, after threads race through more shapes than fit."""
    planning.plans.limit = limit
    inputs = [torch.empty(16 * (20 + i % 40), 1024) for i in range(400)]
    try:
        with ThreadPoolExecutor(8) as pool:
            _, launches = launched(lambda: list(pool.map(lambda x: tritonops.rms_norm(x, (1024,)), inputs)))
    finally:
        planning.plans.limit = 4096
    grids = {launch[9]: launch[0] for launch in launches}
    wanted = {x.data_ptr(): Call("rms_norm", (x, (1024,)), {}).request().schedule().launches[0].grid[0] for x in inputs}
    return len(planning.plans.entries), grids, wanted


def hooks_given(how):
    """Whether the launcher gets an enter hook and an exit hook that would be called, before, with and after `how`."""
    x, runtime = torch.zeros(8, 256), knobs.runtime

    def given():
        _, [launch] = launched(lambda: tritonops.rms_norm(x, (256,)))
        return [bool(getattr(hook, "calls", hook)) for hook in launch[HOOKS]]

    before = given()
    with runtime.scope():
        runtime.launch_enter_hook, runtime.launch_exit_hook = knobs.HookChain(), knobs.HookChain()
        if how.startswith("add"):
            getattr(runtime, how.split()[1]).add(print)
        else:
            setattr(runtime, how.split()[1], print)
        during = given()
    return before, during, given()


def cpu_launches(takes_cpu_tensors):
    stand_in = StandInDriver(target.DEFAULT, takes_cpu_tensors=takes_cpu_tensors)
    driver.set_active(stand_in)
    try:
        tritonops.softmax(torch.zeros(3, 5 + takes_cpu_tensors), 1)
    finally:
        driver.set_active(installed())
    return len(stand_in.launches)


def refused_load(width, is_capturing):
    """The message of a first call whose kernel the driver will not load, and how many launches the next one makes."""
    subject = functools.partial(tritonops.rms_norm, torch.zeros(2, width), (width,))
    with (
        mock.patch.object(installed().utils, "load_binary", side_effect=RuntimeError("operation not permitted")),
        mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: is_capturing),
        pytest.raises(RuntimeError) as raised,
    ):
        subject()
    return str(raised.value), len(launched(subject)[1])
