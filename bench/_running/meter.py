"""Every reading that is taken from the GPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from tritonops._core.geometry import clamp
from tritonops._tuning import timing as _timing

from .._results.records import Device, Time

_WALL_BATCH_US = 2000
_WALL_BATCHES = 9


class Meter:
    device = torch.device("cuda", 0)
    environment: ClassVar[dict[str, str]] = {"TRITON_INTERPRET": "0"}  # of the processes that use it

    def describe(self) -> Device:
        gpu = torch.cuda.get_device_properties(self.device)
        return Device(gpu.name, gpu.multi_processor_count, gpu.L2_cache_size, gpu.total_memory)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def device_time(self, function: Callable[..., Any], arguments: Mapping[str, Any], nbytes: int) -> Time:
        timing = _timing.measure(function, arguments, nbytes)
        return Time(timing.median, timing.spread)

    def copy_time(self, nbytes: int) -> Time:
        torch.cuda.empty_cache()
        timing = _timing.measure_copy(self.device, nbytes)
        return Time(timing.median, timing.spread)

    def wall_time(self, function: Callable[..., Any], arguments: Mapping[str, Any], device_us: float) -> float:
        """Microseconds per call, when Python makes one after another: the host's cost or the device's, the larger."""
        calls = clamp(round(_WALL_BATCH_US / device_us), 2, 100)
        samples = []
        for _ in range(_WALL_BATCHES):
            self.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function(**arguments)
            self.synchronize()
            samples.append((time.perf_counter() - start) * 1e6 / calls)
        return statistics.median(samples)

    def extra_memory(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> int:
        """Bytes at the call's peak beyond its results, as asked of the allocator, which rounds them up."""
        torch.cuda.reset_peak_memory_stats(self.device)
        results = function(**arguments)
        requested = torch.cuda.memory_stats_as_nested_dict(self.device)["requested_bytes"]["all"]
        del results
        return int(requested["peak"] - requested["current"])
