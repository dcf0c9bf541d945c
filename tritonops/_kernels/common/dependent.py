"""Programmatic dependent launch: a kernel is set up while the one before it on the stream is still finishing.

A kernel that takes part is launched with `dependent=True`, and is given the target's `dependent_launch`.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def await_previous(DEPENDENT: tl.constexpr) -> None:
    """Must come before the kernel's first load and its first store."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()


@triton.jit
def admit_next(DEPENDENT: tl.constexpr) -> None:
    """Lets the next launch be set up at once. That one still waits for this one to end before it touches memory."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
