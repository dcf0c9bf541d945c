"""The Python cost of a cached call, with the launch stubbed: `python tools/host_cost.py`. Needs no GPU."""

from __future__ import annotations

import timeit
from typing import Any

import torch
import torch.nn.functional as F
from triton.runtime import driver

import tritonops
from tritonops._core import target
from tritonops._testing.driver import StandInDriver

_CALLS, _ROUNDS = 1000, 300


class _Stub:
    def __init__(self, source: Any, metadata: Any) -> None: ...

    def __call__(self, *args: Any) -> None: ...


def main() -> None:
    stand_in = StandInDriver(target.DEFAULT, takes_cpu_tensors=True)
    stand_in.launcher_cls = _Stub
    driver.set_active(stand_in)
    torch.set_num_threads(1)
    x, weight, bias = torch.randn(1, 8), torch.randn(8), torch.randn(8)
    calls = {
        "F.layer_norm on the CPU": lambda: F.layer_norm(x, (8,), weight, bias),
        "tritonops.layer_norm": lambda: tritonops.layer_norm(x, (8,), weight, bias),
        "torch.ops.tritonops.layer_norm": lambda: torch.ops.tritonops.layer_norm.default(x, [8], weight, bias),
    }
    # In turns, so that a busy moment costs each the same.
    rounds = [[timeit.timeit(call, number=_CALLS) for call in calls.values()] for _ in range(_ROUNDS)]
    best = [min(times) / _CALLS * 1e6 for times in zip(*rounds, strict=True)]
    for name, time in zip(calls, best, strict=True):
        print(f"{name:32}{time:6.2f} us {time / best[0]:6.2f}x")


if __name__ == "__main__":
    main()
