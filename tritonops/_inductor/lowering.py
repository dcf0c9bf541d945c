"""Has Inductor lower the ops by `calls.py`, unless this release of torch lacks what that needs."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._compat.functional import write_any_dtype
from .._integration.operator import OPERATORS
from .._integration.registration import CustomOp

_faults: list[str] = []


@functools.cache
def register() -> None:
    with or_plain_ops():
        write_any_dtype("tritonops")
    with or_plain_ops():
        from .._compat import inductor_ir

        inductor_ir.lower_storage_offsets()
        inductor_ir.require_late_names()
        for op in OPERATORS.values():
            for overload in op.custom_op.overloads:
                inductor_ir.register_lowering(overload, functools.partial(_lower, op.custom_op, overload))


@contextlib.contextmanager
def or_plain_ops() -> Iterator[None]:
    """Ends the block if a private name is gone or has changed. From then on graphs call the ops as any custom op."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        _faults.append(f"{type(error).__name__}: {error}")
        if len(_faults) == 1:
            warnings.warn(
                f"tritonops does not know the Inductor of torch {torch.__version__} ({_faults[0]}). Compiled graphs "
                "call its ops as plain custom ops, which costs the host more, and a package needs tritonops to run",
                RuntimeWarning,
                stacklevel=3,
            )


def _lower(op: CustomOp, overload: Any, *fields: Any) -> Any:
    from .._compat import inductor_ir

    if not _faults:
        with or_plain_ops():
            from . import calls

            return calls.lower(op, overload, fields)
    return inductor_ir.call_opaquely(overload, fields)
