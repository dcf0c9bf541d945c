"""What timed and untimed runs both find out about a case: its plan and machine code, and whether a result is right."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tritonops._core.schedule import Launch
from tritonops._runtime.launch import compile_launch
from tritonops._runtime.planning import Request
from tritonops._testing.machine_code import Code
from tritonops._tuning.accuracy import Expected

from ._floor import floor_bytes
from ._results import Kernel, Measurement, Plan

# A rival rounds after each of its steps, where tritonops rounds once. A wrong formula is off by far more than this.
ROUNDING_ALLOWANCE = 16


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


class Judge:
    """Holds one call's right results, for each implementation of it in turn."""

    def __init__(self, request: Request) -> None:
        self._request, self.expected = request, Expected(request)
        self.expected.require_checkable()

    def check(self, run: Callable[[], Any], rival: bool) -> Measurement:
        """`run` makes the call on the request's own tensors."""
        request = self._request
        given = {view.slot: request.tensors[view.slot] for view in request.results if view.slot in request.given}
        for tensor in given.values():  # or it would pass on what the one before it wrote
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)
        with contextlib.nullcontext() if rival else poisoned():
            returned = run()
        found = given | dict(
            zip(request.returned, returned if isinstance(returned, tuple) else [returned], strict=True)
        )
        error, tolerance = accuracy = self.expected.check([found[view.slot] for view in request.results])
        measured = Measurement("ok", error=error if math.isfinite(error) else None, tolerance=tolerance)
        if not accuracy.ok:
            measured.status = "rounded" if rival and error <= ROUNDING_ALLOWANCE * tolerance else "wrong"
            measured.note = f"error {error:.2g} against float64, where the tolerance is {tolerance:g}"
        return measured


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """New tensors start as NaN. Otherwise an unwritten result could pass on what an earlier call left in its memory."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _input_bytes(request: Request) -> int:
    return next(iter(request.given.values())).nbytes


def _kernel(launch: Launch, shared_memory: int) -> Kernel:
    code = Code.of(compile_launch(launch))
    if code.shared_memory > shared_memory:
        raise RuntimeError(f"{launch.name} needs {code.shared_memory} bytes of shared memory, of {shared_memory}")
    loads = code.loads
    usual = max(loads, key=lambda bits: bits * loads[bits], default=None)
    return Kernel(launch.name, launch.programs, launch.options["num_warps"], code.registers, code.spilled, usual)
