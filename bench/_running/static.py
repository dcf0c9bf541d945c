"""What a case's plan and machine code show, without running it."""

from __future__ import annotations

import functools

from tritonops._core.schedule import Launch
from tritonops._runtime.launch import compile_launch
from tritonops._runtime.planning import Request
from tritonops._testing.machine_code import Code

from .._judging.floor import floor_bytes
from .._results.records import Kernel, Plan

# The launches of a slabbed norm share one kernel, and disassembling it takes most of a second.
_code_of = functools.lru_cache(maxsize=4)(Code.of)


def plan_of(request: Request, l2_bytes: int) -> Plan:
    """Compiles the launches for Triton's active driver."""
    config, source = request.choice()
    schedule = request.schedule(config)
    return Plan(
        config=str(config),
        source=source,
        untuned_config=str(request.candidates()[0]),
        kernels=[_kernel(launch, request.target.shared_memory) for launch in schedule.launches],
        input_bytes=_input_bytes(request),
        operand_bytes=request.bytes_moved(),
        floor_bytes=floor_bytes(request, l2_bytes),
        bytes_moved=request.bytes_moved(schedule),
        scratch_bytes=schedule.scratch_bytes,
        flops=getattr(request.problem, "flops", None),
    )


def _input_bytes(request: Request) -> int:
    return next(iter(request.given.values())).nbytes


def _kernel(launch: Launch, shared_memory: int) -> Kernel:
    code = _code_of(compile_launch(launch))
    if code.shared_memory > shared_memory:
        raise RuntimeError(f"{launch.name} needs {code.shared_memory} bytes of shared memory, of {shared_memory}")
    loads = code.loads
    usual = max(loads, key=lambda bits: bits * loads[bits], default=None)
    return Kernel(launch.name, launch.programs, launch.options["num_warps"], code.registers, code.spilled, usual)
