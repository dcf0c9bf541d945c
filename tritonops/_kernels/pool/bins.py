"""Large or uneven windows, as reductions: several lanes share each output, and step through its window together.

Where outputs are too few to fill the GPU, programs share the steps too, and a second launch merges their parts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2
from ..._core.schedule import Config, Schedule
from ..common.dependent import admit_next, await_previous
from ..common.epilogue import Activate
from . import window_taps
from .fold import Reducer, combine, empty, merge, merge_lanes, read
from .window import arguments, bounds, pool, store
from .window_axes import Axis, Tensors, coordinates, decode, decode_extents, encode, load_width
from .window_taps import Taps

_MOST_STEPS = 1024  # a lane adds up its steps one after another, so more would cost digits
_CLOSE_FITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_REGISTERS = 128
_MOST_PARTS = 65535  # of a grid's second axis
_SCRATCH_BYTES = 1 << 19


@dataclass(frozen=True)
class Team:
    """The lanes that share an output."""

    size: int
    across: int  # neighbouring threads that have outputs of their own, as channels do
    lanes: tuple[int, ...] = ()  # along each axis
    pitches: tuple[int, ...] = ()  # cells from one lane to the next
    leaps: tuple[int, ...] = ()  # cells from one step to the next
    planes: int = 1  # in which the team takes the same window, to share the cost of finding it
    runs: bool = False  # whether windows are read by `_pool_run`


@triton.jit
def _place(block: tl.tensor, W: tl.constexpr, TEAM: tl.constexpr) -> tl.tuple:
    """Each thread's output, and its lane in that output's team."""
    thread = tl.arange(0, W.threads)[:, None]
    within = thread // (TEAM.across * TEAM.size) * TEAM.across + thread % TEAM.across
    return block * (W.threads // TEAM.size) + within, (thread // TEAM.across % TEAM.size).to(W.index)


@triton.jit
def _merge_team(cell: tl.tuple, TEAM: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """Gives every lane its team's outcome."""
    THREADS: tl.constexpr = cell[0].shape[0]
    WIDTH: tl.constexpr = cell[0].shape[1]
    TEAMS: tl.constexpr = THREADS // (TEAM.size * TEAM.across)
    if TEAM.size > 1:
        teams = merge_lanes([tl.reshape(tile, (TEAMS, TEAM.size, TEAM.across * WIDTH)) for tile in cell], F)
        teams = [tl.broadcast_to(tile, (TEAMS, TEAM.size, TEAM.across * WIDTH)) for tile in teams]
        cell = [tl.reshape(tile, (THREADS, WIDTH)) for tile in teams]
    return cell


@triton.jit
def _pool_run(
    x: tl.tensor, blocks: tl.tuple, skipped: tl.tensor, extents: tl.tuple, W: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """Of a window that is one run of memory, at any offset: reads the aligned vectors over it, and drops the excess.

    The thread's vectors begin `skipped` cells after the first.
    """
    TAPS: tl.constexpr = W.axes[0]
    WIDTH: tl.constexpr = TAPS.loads[0].width
    row = tl.full(skipped.shape, 0, W.index)
    for a in tl.static_range(1, len(extents)):
        row += blocks[a] * extents[a].x
    start, stop = bounds(blocks[0], extents[0], TAPS.adaptive)
    first, end = row + tl.maximum(start, 0), row + tl.minimum(stop, extents[0].size)
    origin = (first + skipped) // WIDTH * WIDTH
    left, parts = tl.where(first < end, end - origin, 0), ()
    for i in tl.static_range(len(TAPS.loads)):
        positions = tl.arange(0, WIDTH)[None, :] + TAPS.loads[i].position
        inside = (positions < left) & (positions >= first - origin) if i == 0 else positions < left
        part = (tl.where(inside, read(x + origin + positions, left > TAPS.loads[i].position, F), F.fill),)
        if F.indexed:
            part += (tl.where(inside, positions + (origin - row), -1),)
        parts += ((part,),)
    cells = parts[0]  # type: ignore[misc]
    for i in tl.static_range(1, len(parts)):
        cells = combine(cells, parts[i], F)
    return merge_lanes(cells[0], F)


@triton.jit
def pool_bins(
    t: Tensors, sizes: tl.tuple, extents: tl.tuple, factor: tl.tuple, activation: Activate, W: tl.constexpr,
    F: tl.constexpr, TEAM: tl.constexpr,
) -> None:  # fmt: skip
    extents = decode_extents(extents, W.index)
    total, steps, each = decode(sizes, W.index)
    number, lane = _place(tl.program_id(0).to(W.index), W, TEAM)
    valid = (number < total) & (lane == 0)
    blocks = coordinates(tl.minimum(number, total - 1), extents)
    starts, limits, skipped = (), (), lane * TEAM.pitches[0]
    for a in tl.static_range(len(extents)):
        start, stop = bounds(blocks[a] * W.axes[a].patch, extents[a], W.axes[a].adaptive)
        starts += (start + lane % TEAM.lanes[a] * TEAM.pitches[a],)
        limits += (tl.maximum(tl.minimum(stop + (W.axes[a].patch - 1), extents[a].size), 0),)
        lane //= TEAM.lanes[a]
    part = tl.program_id(1).to(W.index)
    cells = ()  # type: tl.tuple
    for _ in tl.static_range(tl.constexpr(TEAM.planes)):
        cells += (empty(W.threads, W.axes[0].patch, F, W.index),)
    await_previous(W.overlap)
    if t.partial_values is not None:
        admit_next(W.overlap)
    for step in range(part * each, tl.minimum((part + 1) * each, steps)):
        if TEAM.runs:
            found = (_pool_run(t.x, blocks, skipped + step * TEAM.leaps[0], extents, W, F),)
        else:
            origins, rest = (), step
            for a in tl.static_range(len(extents)):
                origins += (starts[a] + rest % extents[a].steps * TEAM.leaps[a],)
                rest //= extents[a].steps
            found = pool(t.x, origins, limits, extents, W, F)
        merged = ()  # type: tl.tuple
        for i in tl.static_range(len(cells)):
            merged += (merge(cells[i], found[i], F),)
        cells = merged
    cells = [_merge_team(cell, TEAM, F) for cell in cells]
    if t.partial_values is None:
        store(t, cells, blocks, valid, extents, factor, activation, W, F)
    else:
        offsets = (part * total + number) * W.axes[0].patch + tl.arange(0, W.axes[0].patch)[None, :]
        tl.store(t.partial_values + offsets, cells[0][0], valid)
        if F.indexed:
            tl.store(t.partial_indices + offsets, cells[0][1], valid)


@triton.jit
def merge_bins(
    t: Tensors, sizes: tl.tuple, extents: tl.tuple, factor: tl.tuple, activation: Activate, W: tl.constexpr,
    F: tl.constexpr, TEAM: tl.constexpr,
) -> None:  # fmt: skip
    extents = decode_extents(extents, W.index)
    total, parts = decode(sizes, W.index)
    number, lane = _place(tl.program_id(0).to(W.index), W, TEAM)
    cell = empty(W.threads, W.axes[0].patch, F, W.index)
    await_previous(W.overlap)
    for first in tl.range(0, parts, TEAM.size, loop_unroll_factor=4):
        offsets = ((lane + first) * total + number) * W.axes[0].patch + tl.arange(0, W.axes[0].patch)[None, :]
        mask = (number < total) & (lane + first < parts)
        part = (tl.load(t.partial_values + offsets, mask, F.fill),)
        if F.indexed:
            part += (tl.load(t.partial_indices + offsets, mask, -1),)
        cell = merge(cell, part, F)
    blocks = coordinates(tl.minimum(number, total - 1), extents)
    store(t, (_merge_team(cell, TEAM, F),), blocks, (number < total) & (lane == 0), extents, factor, activation, W, F)


@dataclass(frozen=True)
class Bins:
    t: Tensors
    reducer: Reducer
    axes: Sequence[Axis]

    def heuristic(self, multiprocessors: int) -> Config:
        """The smallest team that reads whole sectors and fills the GPU."""
        wanted = ceil_pow2(cdiv(512 * multiprocessors, self._outputs))
        busy = ceil_pow2(cdiv(2 * math.prod(self._loads), self._unroll))  # a larger team has too little to do
        coalesced = clamp(ceil_pow2(self._loads[0]) // (8 if self.reads_runs else 4), 1, 32)
        return self._config(max(min(wanted, busy), coalesced), self._unroll, 4, 8, multiprocessors)

    def candidates(self, multiprocessors: int) -> Iterator[Config]:
        usual = self.heuristic(multiprocessors)
        team, unroll, loads = usual["team"], usual["unroll"], math.prod(self._loads)
        for size in (team // 2, team, team * 2, team * 4):
            for each in (unroll // 2, unroll, unroll * 2):
                if size <= loads and (each == unroll or size * each < 2 * loads or self._plane_axis):
                    yield self._config(size, each, 8 if size > 2 * team else 4, 8, multiprocessors)
        if self._outputs * team < 1024 * multiprocessors and loads >= 4 * team * unroll:
            yield from (usual.but(waves=waves) for waves in (2, 4, 16))
            for warps, across in ((8, 4), (16, 4), (16, 8), (32, 8)):  # one launch of large programs
                size = 32 * warps // (1 if self.axes[0].pooled else across)
                yield self._config(size, unroll, warps, 0, multiprocessors)

    def build(self, config: Config, schedule: Schedule) -> None:
        t, warps, size = self.t, config["warps"], config["team"]
        lanes, unrolled = self._arrange(size, config["unroll"])
        pitches = [axis.windows.dilation * (1 if a else self._width) for a, axis in enumerate(self.axes)]
        leaps = tuple(map(math.prod, zip(pitches, lanes, unrolled, strict=True)))
        across = 1 if self.axes[0].pooled else 32 * warps // size
        team = Team(size, across, tuple(lanes), tuple(pitches), leaps, config["planes"], self.reads_runs)
        steps = [cdiv(n, each * count) for n, each, count in zip(self._loads, lanes, unrolled, strict=True)]
        taps = [self._taps(a, team, unrolled[a], steps[a]) for a in range(len(steps))]
        blocks = [cdiv(axis.windows.count, each.patch) for axis, each in zip(self.axes, taps, strict=True)]
        width, overlap = 1 if self.reads_runs else self._width, schedule.target.overlaps_launches
        common = arguments(t, self.reducer, self.axes, taps, blocks, width, 32 * warps, overlap, steps)

        *_, walk, fold = common
        outputs, length = math.prod(blocks), math.prod(steps)
        programs = cdiv(outputs * size, 32 * warps)
        dtypes = [_torch_dtype(dtype) for dtype in (fold.dtype, walk.index)[: 1 + fold.indexed]]
        affordable = max(_SCRATCH_BYTES, t.x.nbytes // 80) // (t.y.numel * sum(dtype.itemsize for dtype in dtypes))
        filling = min(config["waves"] * schedule.target.multiprocessors // programs, length // 2)
        each = cdiv(length, clamp(max(filling, cdiv(length, _MOST_STEPS)), 1, min(affordable, _MOST_PARTS)))
        parts = cdiv(length, each)
        if parts > 1:
            t = Tensors(t.x, t.y, t.indices, *(schedule.allocate((parts, t.y.numel), dtype) for dtype in dtypes))
        sizes = tuple(map(encode, (outputs, length, each)))
        schedule.launch(
            pool_bins, (programs, parts), t, sizes, *common, team, warps=warps, registers=_REGISTERS, overlapped=True
        )
        if parts > 1:
            size = 32 if parts > 16 else 4
            given = ((encode(outputs), encode(parts)), *common, Team(size, 32 * warps // size))
            programs = cdiv(outputs * size, 32 * warps)
            schedule.launch(merge_bins, programs, t._replace(x=None), *given, warps=warps, overlapped=True)

    @functools.cached_property
    def reads_runs(self) -> bool:
        """Whether to read past the ends of windows, for wider loads. The last vector must still end in the tensor."""
        x, (inner, *outer) = self.t.x, self.axes
        contiguous = inner.x == 1 and inner.windows.dilation == 1 and not any(axis.pooled for axis in outer)
        width = math.gcd(x.lanes, x.span)
        return contiguous and not x.misalignment and self._exact_width < width <= inner.windows.kernel // 4

    @functools.cached_property
    def _width(self) -> int:
        return math.gcd(self.t.x.lanes, self.t.x.span) if self.reads_runs else self._exact_width

    @property
    def _exact_width(self) -> int:
        """Along a pooled axis, a vector must lie wholly inside a window or outside it."""
        w, width = self.axes[0].windows, load_width(self.t.x, self.axes)
        if not self.axes[0].pooled:
            return width
        return 1 if w.adaptive or w.dilation > 1 else math.gcd(width, w.kernel, w.before, w.stride * (w.count > 1))

    @functools.cached_property
    def _loads(self) -> list[int]:
        """That a window takes along each axis."""
        inner, *outer = (axis.windows.kernel for axis in self.axes)
        return [cdiv(inner + (self._width - 1) * self.reads_runs, self._width), *outer]

    @property
    def _outputs(self) -> int:
        """Counting a vector of channels as one."""
        return self.t.y.numel // (1 if self.axes[0].pooled else self._width)

    @property
    def _unroll(self) -> int:
        """Loads that a thread has in flight."""
        return clamp(128 // (self._width * self.t.x.dtype.itemsize), 8, 40) // (2 if self.t.indices else 1)

    @property
    def _plane_axis(self) -> int | None:
        """Along which a team may take several planes."""
        unpooled = (a for a, axis in enumerate(self.axes) if a and not axis.pooled)
        return next(unpooled, None) if self.axes[0].pooled and not self.reads_runs else None

    def _taps(self, a: int, team: Team, unrolled: int, steps: int) -> Taps:
        w, width, lanes = self.axes[a].windows, 1 if a else self._width, team.lanes[a]
        if not self.axes[a].pooled:
            planes = team.planes if a == self._plane_axis else 1
            return window_taps.sliding(w, planes, cdiv(w.count, planes)) if a else window_taps.vector(width)
        only_last = steps == 1 and w.sure_taps >= (unrolled - 1) * lanes * width and not self.reads_runs
        return window_taps.spaced(unrolled, lanes * width * w.dilation, width, only_last)

    def _config(self, team: int, unroll: int, warps: int, waves: int, multiprocessors: int) -> Config:
        vectors = 1 if self.axes[0].pooled else floor_pow2(self.axes[0].windows.size // self._width)
        across = min(8 if waves else 4, vectors)
        team = clamp(team, 1, min(32 * warps // across, floor_pow2(math.prod(self._loads) // 2)))
        lanes, unrolled = self._arrange(team, unroll)
        planes = 1
        # Only windows that take one step, which are never split between programs.
        if self._plane_axis and all(n <= a * b for n, a, b in zip(self._loads, lanes, unrolled, strict=True)):
            spare = self._outputs * team // (512 * multiprocessors)
            planes = floor_pow2(min(unroll // math.prod(unrolled), spare, self.axes[self._plane_axis].windows.size, 8))
        return Config.of("bins", team=team, unroll=unroll, planes=planes, warps=warps, waves=waves)

    def _arrange(self, team: int, unroll: int) -> tuple[list[int], list[int]]:
        """Lanes, and loads per lane and step, along each axis. Inner axes are served first."""
        lanes, unrolled = [], []
        for loads in self._loads:
            lanes.append(min(team, ceil_pow2(loads)))
            team //= lanes[-1]
            unrolled.append(cdiv(loads, lanes[-1]))
        # Each shape of a step is a compile. So only a window that is done in one step has its shape followed closely.
        close = [next((n for n in _CLOSE_FITS if n >= each), each) for each in unrolled]
        if math.prod(close) <= unroll:
            return lanes, close
        for a, each in enumerate(unrolled):
            unrolled[a] = min(floor_pow2(unroll), ceil_pow2(each) if each <= 4 else max(4, floor_pow2(each // 2)))
            unroll //= unrolled[a]
        return lanes, unrolled


def _torch_dtype(dtype: tl.dtype) -> torch.dtype:
    return getattr(torch, f"{'float' if dtype.is_floating() else 'int'}{dtype.primitive_bitwidth}")
