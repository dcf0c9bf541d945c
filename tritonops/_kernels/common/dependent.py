"""Programmatic dependent launch: a kernel is set up while the one before it on the stream is still finishing.

A kernel that takes part is launched with `dependent=True`, and is given the target's `dependent_launch`.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def await_previous(DEPENDENT: tl.constexpr) -> None:
    """Must come before the first store, and before any load of what an earlier kernel may still be writing."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()


@triton.jit
def admit_next(DEPENDENT: tl.constexpr) -> None:
    """Lets the call's next launch start at once. A call's first launch does this only after `await_previous`."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
