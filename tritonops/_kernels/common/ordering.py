"""When a kernel's loads are issued: beside the launch before it, and beside one another.

In a programmatic dependent launch, a kernel is set up while the one before it on the stream is still finishing. One
that takes part is launched with `dependent=True`, and is given the target's `dependent_launch`.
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


@triton.jit
def issue_loads() -> None:
    """No load written before this is issued after it. Call it between a kernel's loads and their first use.

    To save registers, ptxas moves each load down to its use, which turns one wait for memory into as many as six. No
    load passes a barrier, and no arithmetic is lifted over a loop; either alone is undone. The loop never runs, since
    no grid has a third axis, but the compiler cannot know that.
    """
    for _ in range(tl.program_id(2)):
        tl.debug_barrier()
