"""Device time of a call, with a cold L2 and without the host's share.

Many calls are captured in one CUDA graph, so that no Python runs between them. They rotate through copies of their
tensors that together exceed L2 severalfold, so that none finds what an earlier one left there.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.geometry import View, cdiv, clamp

_BYTES_PER_REPLAY = 1 << 30  # long enough that starting the graph is about 1% of it
_MAX_CALLS = 128
_L2_MULTIPLE = 4
_LEAST_L2 = 32 << 20  # some drivers report only the nearest of several cache levels


class Timing(NamedTuple):
    """Microseconds per call."""

    median: float
    spread: float  # between the quartiles
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, high - low, len(samples))


class Stopwatch:
    """Times calls that move about `nbytes` on one GPU."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self._device = device
        cache, nbytes = max(torch.cuda.get_device_properties(device).L2_cache_size, _LEAST_L2), max(nbytes, 1)
        self._calls = clamp(cdiv(_BYTES_PER_REPLAY, nbytes), 1, _MAX_CALLS)
        # Calls too small to exceed L2 get a copy each, which the flush before a replay leaves cold.
        self.copies = min(self._calls, max(2, cdiv(_L2_MULTIPLE * cache, nbytes)))
        self._flush = torch.empty(2 * cache, dtype=torch.uint8, device=device)

    def prepare(self, calls: Sequence[Callable[[], Any]]) -> Callable[[int], list[float]]:
        """Takes the call on each of `copies` sets of tensors. Returns a function that takes so many samples."""
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            calls[0]()  # compiling and loading must not fall inside the capture
            stream.synchronize()
            # Not `torch.cuda.graph`, which empties the allocator's cache each time.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                # While a result lives, the next call cannot be given its memory, which would be warm.
                results = [calls[i % len(calls)]() for i in range(self._calls)]
            finally:
                graph.capture_end()
        return functools.partial(self._sample, graph.replay, (calls, results))

    def in_stream(self, calls: Sequence[Callable[[], Any]], count: int) -> Timing:
        """With no graph, as an eager program makes the calls. Each launch then costs the device and the host more."""

        def replay() -> None:
            for i in range(self._calls):
                calls[i % len(calls)]()

        return Timing.of(self._sample(replay, None, count))

    def _sample(self, replay: Callable[[], None], kept_alive: Any, count: int) -> list[float]:
        with torch.cuda.device(self._device):
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
            replay()  # untimed: it uploads the graph, and lets the host get ahead of the device
            for start, end in events:
                self._flush.zero_()
                start.record()
                replay()
                end.record()
            events[-1][1].synchronize()
        return [1000 * start.elapsed_time(end) / self._calls for start, end in events]


def measure(function: Callable[..., Any], arguments: Mapping[str, Any], nbytes: int, samples: int = 15) -> Timing:
    """Times `function(**arguments)`, which moves about `nbytes`. It runs on copies: `arguments` are left alone."""
    device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
    torch.cuda.empty_cache()  # a graph allocates from a pool of its own, and cannot reclaim the others'
    stopwatch = Stopwatch(device, nbytes)
    copies = (
        {name: duplicate(value) if isinstance(value, Tensor) else value for name, value in arguments.items()}
        for _ in range(stopwatch.copies)
    )
    return Timing.of(stopwatch.prepare([functools.partial(function, **copy) for copy in copies])(samples))


def measure_copy(device: torch.device, nbytes: int, samples: int = 15, stopwatch: Stopwatch | None = None) -> Timing:
    """The floor for a call that moves `nbytes`: a device copy that reads half of them and writes the other half."""
    stopwatch = stopwatch or Stopwatch(device, nbytes)
    pairs = torch.empty(stopwatch.copies, 2, cdiv(max(nbytes, 1), 256) * 32, dtype=torch.int32, device=device)
    # The driver's copy, and a kernel that moves the same bytes: which is faster depends on the size and the GPU.
    ways = (
        [functools.partial(to.copy_, source) for source, to in pairs],
        [functools.partial(torch.bitwise_not, source, out=to) for source, to in pairs],
    )
    return min(Timing.of(stopwatch.prepare(calls)(samples)) for calls in ways)


def duplicate(tensor: Tensor) -> Tensor:
    """Unlike `clone`, keeps gaps, broadcasts and misalignment, all of which decide which kernel runs."""
    view = View.of("", tensor)
    offset = view.misalignment // tensor.element_size()
    memory = tensor.new_empty(offset + view.span)
    memory[offset:] = tensor.detach().as_strided((view.span,), (1,))
    return memory.as_strided(view.shape, view.strides, offset)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since libraries keep a workspace for each stream that they meet."""
    return torch.cuda.Stream(device)
