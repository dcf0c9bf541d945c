"""Keeps a thread's loads in flight together."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def issue_loads() -> None:
    """No load written before this is issued after it. Call it between a kernel's loads and their first use.

    To save registers, ptxas moves each load down to its use, which turns one wait for memory into as many as six. No
    load passes a barrier, and no arithmetic is lifted over a loop; either alone is undone. The loop never runs, since
    no grid has a third axis, but the compiler cannot know that.
    """
    for _ in range(tl.program_id(2)):
        tl.debug_barrier()
