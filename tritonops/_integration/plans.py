"""`tritonops.plan`: a call validated, configured and explained, but not run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._core.scopes import batch_invariant
from .._runtime.planning import Arguments
from .operator import OPERATORS, Operator


class Plan:
    """Print it to see what the call launches. Call it with the same kind of arguments to run it."""

    def __init__(self, op: Operator, args: tuple[Any, ...], kwargs: Arguments) -> None:
        request = op.definition.request(args, kwargs)
        self._op, self._device = op, request.device
        self._mode = batch_invariant if request.target.batch_invariant else contextlib.nullcontext
        self._expected = _described(op.definition.bind(args, kwargs))
        lines = [f"{request.op} for {request.target.name}{', batch invariant' * request.target.batch_invariant}"]
        lines += [f"  {name}: {self._expected[name]}" for name in request.given]
        if request.is_empty:
            lines.append("  the result is empty: nothing is launched")
        else:
            config, source = request.choice()
            schedule = request.schedule(config)
            lines.append(f"  configuration: {config}, from the {source}")
            lines += [
                f"  launch {i}: {launch.name}, grid {launch.grid}, {launch.options['num_warps']} warps"
                for i, launch in enumerate(schedule.launches, 1)
            ]
            lines.append(f"  bytes moved: {request.bytes_moved(schedule):,}; scratch: {schedule.scratch_bytes:,}")
        self._text = "\n".join(lines)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._op.definition.name
        arguments = self._op.definition.bind(args, kwargs)
        for argument, found in _described(arguments).items():
            if found != self._expected[argument]:
                raise ValueError(f"{name}: this plan was made for {argument} {self._expected[argument]}, got {found}")
        device = next(iter(arguments.values())).device
        if self._device.type != "meta" and device != self._device:
            raise ValueError(f"{name}: this plan was made for tensors on {self._device}, got {device}")
        with self._mode():
            return self._op.function(*args, **kwargs)

    def __repr__(self) -> str:
        return self._text


def plan(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Validates and configures `op(*args, **kwargs)` without running it. Meta tensors will do."""
    known = OPERATORS.get(getattr(op, "__name__", ""))
    if known is None or known.function is not op:
        raise TypeError(f"plan: op must be a tritonops function such as tritonops.layer_norm, got {op!r}")
    return Plan(known, args, kwargs)


def _described(arguments: Arguments) -> Arguments:
    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}, strides {list(value.stride())}"
        return [describe(item) for item in value] if isinstance(value, (tuple, list)) else value

    return {name: describe(value) for name, value in arguments.items()}
