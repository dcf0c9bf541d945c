"""What one thread loads along one axis, and the order in which it combines that. Kernels are compiled for these."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..._core.windows import Windows


@dataclass(frozen=True)
class Load:
    position: int  # from the thread's origin
    width: int
    guarded: bool  # may lie outside the input


@dataclass(frozen=True)
class Shuffle:
    """A cell that another thread of the warp has loaded."""

    position: int
    source_lane: int  # counted from this thread
    cell: int


@dataclass(frozen=True)
class Step:
    """Combines two cells, of which all the earlier one's taps come first in their window."""

    earlier: int
    later: int


@dataclass(frozen=True)
class Taps:
    """Cells are numbered in this order: the elements of `loads`, the `shuffles`, and the outcome of each step."""

    patch: int  # outputs per thread
    loads: tuple[Load, ...] = ()
    shuffles: tuple[Shuffle, ...] = ()
    steps: tuple[Step, ...] = ()
    outputs: tuple[int, ...] = ()  # none where the loaded vector is the output as it stands
    rolled: bool = False  # a loop in place of all the above, over every `pitch`-th cell
    pitch: int = 1
    dilation: int = 1
    adaptive: bool = False
    counted: bool = False  # whether an average's divisor varies along this axis
    varies: tuple[bool, ...] = ()  # whether each source does


def vector(width: int) -> Taps:
    """Of an innermost axis that is not pooled."""
    return Taps(width, (Load(0, width, False),))


def rolled(windows: Windows, patch: int) -> Taps:
    return Taps(patch, rolled=True, pitch=math.gcd(windows.dilation, windows.stride * (patch > 1)))


def sliding(windows: Windows, patch: int, runs_fit: bool, width: int = 1, shared: bool = False) -> Taps:
    """`patch` neighbouring windows. Their strides make up the thread's *run*, which lies in the input if `runs_fit`.

    If `shared`, taps beyond the run come by warp shuffle from the threads in whose runs they lie.
    """
    geometry = map(int, (windows.kernel, windows.stride, windows.dilation, windows.before))  # these are compiled in
    return _sliding(*geometry, patch, width, shared, runs_fit)


@functools.lru_cache(maxsize=1024)
def _sliding(
    kernel: int, stride: int, dilation: int, before: int, patch: int, width: int, shared: bool, runs_fit: bool
) -> Taps:
    run = patch * stride
    windows = [[output * stride + tap * dilation for tap in range(kernel)] for output in range(patch)]
    wanted = sorted({position - before for window in windows for position in window})
    shuffled = [position for position in wanted if shared and not 0 <= position < run]
    loads = _covering(sorted({position % run for position in wanted}) if shared else wanted, width)
    loads = [replace(load, guarded=not (runs_fit and 0 <= load.position < run)) for load in loads]
    loaded = [load.position + i for load in loads for i in range(load.width)]
    shuffles = [Shuffle(position, position // run, loaded.index(position % run)) for position in shuffled]
    cells = {position + before: cell for cell, position in enumerate(loaded + shuffled)}
    return Taps(patch, tuple(loads), tuple(shuffles), *_steps(windows, cells, max(1, kernel - 1) * dilation))


def spaced(count: int, pitch: int, width: int, sure: int) -> Taps:
    """One output from `count` loads, `pitch` apart. The first `sure` cannot leave the window."""
    loads = tuple(Load(i * pitch, width, i >= sure) for i in range(count))
    cells = list(range(count * width))
    return Taps(1, loads, (), *_steps([cells], dict(enumerate(cells)), len(cells)))


def _covering(positions: Sequence[int], width: int) -> list[Load]:
    """For each vector that holds any of `positions`, the narrowest aligned load that covers those."""
    vectors: dict[int, list[int]] = {}
    for position in positions:
        vectors.setdefault(position // width, []).append(position)
    sizes = [(inside[0], 1 << (inside[0] ^ inside[-1]).bit_length()) for inside in vectors.values()]
    return [Load(first - first % size, size, True) for first, size in sizes]


def _steps(
    windows: Sequence[Sequence[int]], cells: dict[int, int], period: int
) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    """Steps and outputs, by van Herk's method: about three steps a window, however long.

    A window is cut where it crosses a multiple of `period`. Both parts grow outwards from the cut, so that all the
    windows which cross it share them.
    """
    steps: dict[Step, int] = {}

    def step(earlier: int, later: int) -> int:
        return steps.setdefault(Step(earlier, later), len(cells) + len(steps))

    outputs = []
    for window in windows:
        cut = (window[0] // period + 1) * period
        head, tail = [cells[tap] for tap in window if tap < cut], [cells[tap] for tap in window if tap >= cut]
        if len(windows) == 1:  # nothing to share, so each tap is used as it arrives
            head, tail = [], head + tail
        parts = [functools.reduce(lambda rest, cell: step(cell, rest), reversed(head))] if head else []
        parts += [functools.reduce(step, tail)] if tail else []
        outputs.append(functools.reduce(step, parts))
    return tuple(steps), tuple(outputs)
