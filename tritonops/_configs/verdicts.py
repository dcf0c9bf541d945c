"""The outcome of a race between a fusion and Inductor's own code, and what it holds for."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton

from .._core import release
from .._core.report import Times


class Stack(NamedTuple):
    """What decides the two rivals' code and its launches, beside the GPU."""

    torch: str
    triton: str
    tritonops: str
    cuda_graphs: bool

    @classmethod
    def current(cls, cuda_graphs: bool) -> Stack:
        return cls(str(torch.__version__), triton.__version__, f"{release.VERSION}+{release.identity()}", cuda_graphs)


class Verdict(NamedTuple):
    stack: Stack
    site: str  # a digest of both rivals' steps, and of their operands' dtypes, sizes and layouts
    name: str  # for people
    times: Times
