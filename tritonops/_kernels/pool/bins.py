"""Large or uneven windows, as reductions: a team of threads shares each output, and steps through its window.

Where outputs are too few to fill the GPU, programs share the steps too, and a second launch merges their parts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2
from ..._core.schedule import Config, Schedule
from ..common.axes import number
from ..common.dependent import admit_next, await_previous
from . import window_taps
from .fold import Fold, Tensors, combine, empty, merge, merge_lanes, read, sources_of
from .window import Place, bounds, pool, store
from .window_axes import Job, coordinates, decode, decode_extents
from .window_taps import Taps

_MOST_STEPS = 1024  # a thread adds up its steps one after another, so more would cost digits
_CLOSE_FITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_REGISTERS = 128
_MOST_PARTS = 65535  # of a grid's second axis
_SCRATCH_BYTES = 1 << 19


@dataclass(frozen=True)
class Team:
    """The threads that share an output."""

    size: int
    across: int  # neighbouring threads that have outputs of their own, as channels do
    members: tuple[int, ...] = ()  # along each axis
    pitches: tuple[int, ...] = ()  # cells from one member to the next
    leaps: tuple[int, ...] = ()  # cells from one step to the next
    planes: int = 1  # in which the team takes the same window, to share the cost of finding it
    runs: bool = False  # whether windows are read by `_pool_run`


@triton.jit
def tritonops_pool_bins(
    tensors: Tensors, sizes: tl.tuple, extents: tl.tuple, fold: Fold, WALK: tl.constexpr, TEAM: tl.constexpr
) -> None:
    extents = decode_extents(extents, WALK.index)
    outputs, steps, steps_per_part = decode(sizes, WALK.index)
    serial, member = _assign(WALK, TEAM)
    valid, blocks = (serial < outputs) & (member == 0), coordinates(tl.minimum(serial, outputs - 1), extents)
    starts, limits, rest = (), (), member
    for axis in tl.static_range(len(extents)):
        start, stop = bounds(blocks[axis] * WALK.axes[axis].patch, extents, axis, WALK)
        starts += (start + rest % TEAM.members[axis] * TEAM.pitches[axis],)
        limits += (extents[axis].size if WALK.axes[axis].patch > 1 else tl.maximum(stop, 0),)
        rest //= TEAM.members[axis]
    part = tl.program_id(1).to(WALK.index)
    cells = ()  # type: tl.tuple
    for _ in tl.static_range(tl.constexpr(TEAM.planes)):
        cells += (empty(WALK.axes[0].patch, WALK, fold),)
    await_previous(WALK.dependent)
    if tensors.partial_values is not None:
        admit_next(WALK.dependent)

    for step in range(part * steps_per_part, tl.minimum((part + 1) * steps_per_part, steps)):
        if TEAM.runs:
            found = (_pool_run(tensors, blocks, member * TEAM.pitches[0] + step * TEAM.leaps[0], extents, fold, WALK),)
        else:
            origins, left = (), step
            for axis in tl.static_range(len(extents)):
                origins += (starts[axis] + left % extents[axis].steps * TEAM.leaps[axis],)
                left //= extents[axis].steps
            found = pool(tensors, Place(origins, limits, extents), fold, WALK)
        merged = ()
        for i in tl.static_range(len(cells)):
            merged += (merge(cells[i], found[i], fold),)
        cells = merged

    cells = [_merge_team(cell, fold, TEAM) for cell in cells]
    if tensors.partial_values is None:
        store(tensors, cells, blocks, valid, extents, fold, WALK)
    else:
        offsets = (part * outputs + serial) * WALK.axes[0].patch + tl.arange(0, WALK.axes[0].patch)[None, :]
        tl.store(tensors.partial_values + offsets, cells[0][0], valid)
        if fold.INDEXED:
            tl.store(tensors.partial_indices + offsets, cells[0][1], valid)


@triton.jit
def tritonops_merge_bins(
    tensors: Tensors, sizes: tl.tuple, extents: tl.tuple, fold: Fold, WALK: tl.constexpr, TEAM: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = WALK.axes[0].patch
    extents = decode_extents(extents, WALK.index)
    outputs, parts = decode(sizes, WALK.index)
    serial, member = _assign(WALK, TEAM)
    cell = empty(WIDTH, WALK, fold)
    await_previous(WALK.dependent)
    for first in tl.range(0, parts, TEAM.size, loop_unroll_factor=4):
        offsets = ((member + first) * outputs + serial) * WIDTH + tl.arange(0, WIDTH)[None, :]
        mask = (serial < outputs) & (member + first < parts)
        part = (tl.load(tensors.partial_values + offsets, mask, fold.FILL),)
        if fold.INDEXED:
            part += (tl.load(tensors.partial_indices + offsets, mask, -1),)
        cell = merge(cell, part, fold)
    valid, blocks = (serial < outputs) & (member == 0), coordinates(tl.minimum(serial, outputs - 1), extents)
    store(tensors, (_merge_team(cell, fold, TEAM),), blocks, valid, extents, fold, WALK)


@triton.jit
def _assign(WALK: tl.constexpr, TEAM: tl.constexpr) -> tl.tuple:
    """The serial number of each thread's output, and which member of that output's team the thread is."""
    thread = tl.arange(0, WALK.threads)[:, None]
    team = thread // (TEAM.across * TEAM.size) * TEAM.across + thread % TEAM.across
    serial = tl.program_id(0).to(WALK.index) * (WALK.threads // TEAM.size) + team
    return serial, (thread // TEAM.across % TEAM.size).to(WALK.index)


@triton.jit
def _merge_team(cell: tl.tuple, fold: Fold, TEAM: tl.constexpr) -> tl.tuple:
    """Gives every member its team's outcome."""
    THREADS: tl.constexpr = cell[0].shape[0]
    WIDTH: tl.constexpr = cell[0].shape[1]
    TEAMS: tl.constexpr = THREADS // (TEAM.size * TEAM.across)
    if TEAM.size > 1:
        teams = merge_lanes([tl.reshape(tile, (TEAMS, TEAM.size, TEAM.across * WIDTH)) for tile in cell], fold)
        teams = [tl.broadcast_to(tile, (TEAMS, TEAM.size, TEAM.across * WIDTH)) for tile in teams]
        cell = [tl.reshape(tile, (THREADS, WIDTH)) for tile in teams]
    return cell


@triton.jit
def _pool_run(
    tensors: Tensors, blocks: tl.tuple, skipped: tl.tensor, extents: tl.tuple, fold: Fold, WALK: tl.constexpr
) -> tl.tuple:
    """Of a window that is one run of memory, at any offset: reads the aligned vectors over it, and drops the excess.

    The thread's vectors begin `skipped` cells after the first. Each source lies as the input does, or has one value
    for the whole run.
    """
    TAPS: tl.constexpr = WALK.axes[0]
    WIDTH: tl.constexpr = TAPS.loads[0].width
    sources = sources_of(tensors)
    rows = ()  # type: tl.tuple
    for i in tl.static_range(len(sources)):
        row = tl.full(skipped.shape, 0, WALK.index)
        for axis in tl.static_range(1, len(extents)):
            row += blocks[axis] * extents[axis].source_strides[i]
        rows += (row,)
    start, stop = bounds(blocks[0], extents, 0, WALK)
    first, end = rows[0] + start, rows[0] + stop
    origin = (first + skipped) // WIDTH * WIDTH
    left = tl.where(first < end, end - origin, 0)
    for load in tl.static_range(len(TAPS.loads)):
        positions, pointers, masks = tl.arange(0, WIDTH)[None, :] + TAPS.loads[load].position, (), ()
        for i in tl.static_range(len(sources)):
            pointers += (sources[i] + origin + positions if TAPS.varies[i] else sources[i] + rows[i],)
            masks += (left > (TAPS.loads[load].position if TAPS.varies[i] else 0),)
        inside = (positions < left) & (positions >= first - origin) if load == 0 else positions < left
        found = (tl.where(inside, read(pointers, masks, fold), fold.FILL),)
        if fold.INDEXED:
            found += (tl.where(inside, positions + (origin - rows[0]), -1),)
        if load == 0:
            cell = found
        else:
            cell = combine((cell,), (found,), fold)[0]
    return merge_lanes(cell, fold)


class Bins(Job):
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
        tensors, warps, size = self.tensors, config["warps"], config["team"]
        members, unrolled = self._arrange(size, config["unroll"])
        pitches = [axis.windows.dilation * (1 if i else self._width) for i, axis in enumerate(self.axes)]
        leaps = tuple(map(math.prod, zip(pitches, members, unrolled, strict=True)))
        across = 1 if self.axes[0].pooled else 32 * warps // size
        team = Team(size, across, tuple(members), tuple(pitches), leaps, config["planes"], self.reads_runs)
        steps = [cdiv(n, each * count) for n, each, count in zip(self._loads, members, unrolled, strict=True)]
        taps = [self._taps(i, team, unrolled[i], steps[i]) for i in range(len(steps))]
        blocks = [cdiv(axis.windows.count, each.patch) for axis, each in zip(self.axes, taps, strict=True)]
        width, dependent = 1 if self.reads_runs else self._width, schedule.target.dependent_launch
        _, fold, walk = shared = self.arguments(taps, blocks, width, 32 * warps, dependent, steps)

        outputs, length = math.prod(blocks), math.prod(steps)
        programs = cdiv(outputs * size, 32 * warps)
        dtypes = [_torch_dtype(dtype) for dtype in (fold.DTYPE.value, walk.index)[: 2 if tensors.indices else 1]]
        part_bytes = tensors.y.numel * sum(dtype.itemsize for dtype in dtypes)
        affordable = min(max(_SCRATCH_BYTES, tensors.x.nbytes // 80) // part_bytes, _MOST_PARTS)
        filling = min(config["waves"] * schedule.target.multiprocessors // programs, length // 2)
        steps_per_part = cdiv(length, clamp(max(filling, cdiv(length, _MOST_STEPS)), 1, affordable))
        parts = cdiv(length, steps_per_part)
        if parts > 1:
            buffers = (schedule.allocate((parts, tensors.y.numel), dtype) for dtype in dtypes)
            tensors = tensors._replace(**dict(zip(("partial_values", "partial_indices"), buffers, strict=False)))
        schedule.launch(
            tritonops_pool_bins, (programs, parts), tensors, tuple(map(number, (outputs, length, steps_per_part))),
            *shared, team, warps=warps, registers=_REGISTERS, dependent=True,
        )  # fmt: skip
        if parts > 1:
            size = 32 if parts > 16 else 4
            schedule.launch(
                tritonops_merge_bins, cdiv(outputs * size, 32 * warps), tensors._replace(**dict.fromkeys(self.sources)),
                (number(outputs), number(parts)), *shared, Team(size, 32 * warps // size), warps=warps, dependent=True,
            )  # fmt: skip

    @functools.cached_property
    def reads_runs(self) -> bool:
        """Whether to read past the ends of windows, for wider loads. The last vector must still end in the tensor."""
        x, (inner, *outer) = self.tensors.x, self.axes
        contiguous = inner.strides["x"] == inner.windows.dilation == 1 and not any(axis.pooled for axis in outer)
        varying = [role for role in self.sources if inner.strides[role]]
        alike = all(axis.strides[role] == axis.strides["x"] for role in varying for axis in self.axes)
        width = math.gcd(x.vector, x.span)
        return contiguous and alike and not x.misalignment and self._exact_width < width <= inner.windows.most_taps // 4

    @functools.cached_property
    def _width(self) -> int:
        return math.gcd(self.tensors.x.vector, self.tensors.x.span) if self.reads_runs else self._exact_width

    @property
    def _exact_width(self) -> int:
        """Along a pooled axis, a vector must lie wholly inside a window or outside it."""
        windows, width = self.axes[0].windows, self.load_width
        if not self.axes[0].pooled:
            return width
        return (
            1
            if windows.adaptive or windows.dilation > 1
            else math.gcd(width, windows.kernel, windows.before, windows.stride * (windows.count > 1))
        )

    @functools.cached_property
    def _loads(self) -> list[int]:
        """That a window takes along each axis."""
        inner, *outer = (axis.windows.most_taps for axis in self.axes)
        return [cdiv(inner + (self._width - 1) * self.reads_runs, self._width), *outer]

    @property
    def _outputs(self) -> int:
        """Counting a vector of channels as one."""
        return self.tensors.y.numel // (1 if self.axes[0].pooled else self._width)

    @property
    def _unroll(self) -> int:
        """Loads that a thread has in flight."""
        return clamp(128 // (self._width * self.tensors.x.dtype.itemsize), 8, 40) // (
            self.streams + bool(self.tensors.indices)
        )

    @property
    def _plane_axis(self) -> int | None:
        """Along which a team may take several planes."""
        unpooled = (i for i, axis in enumerate(self.axes) if i and not axis.pooled)
        return next(unpooled, None) if self.axes[0].pooled and not self.reads_runs else None

    def _taps(self, i: int, team: Team, unrolled: int, steps: int) -> Taps:
        windows, width, members = self.axes[i].windows, 1 if i else self._width, team.members[i]
        if not self.axes[i].pooled:
            planes = team.planes if i == self._plane_axis else 1
            return window_taps.sliding(windows, planes, cdiv(windows.count, planes)) if i else window_taps.vector(width)
        only_last = steps == 1 and windows.sure_taps >= (unrolled - 1) * members * width and not self.reads_runs
        return window_taps.spaced(unrolled, members * width * windows.dilation, width, only_last)

    def _config(self, team: int, unroll: int, warps: int, waves: int, multiprocessors: int) -> Config:
        vectors = 1 if self.axes[0].pooled else floor_pow2(self.axes[0].windows.size // self._width)
        across = min(8 if waves else 4, vectors)
        team = clamp(team, 1, min(32 * warps // across, floor_pow2(math.prod(self._loads) // 2)))
        members, unrolled = self._arrange(team, unroll)
        planes = 1
        # Only windows that take one step, which are never split between programs.
        if self._plane_axis and all(
            n <= count * each for n, count, each in zip(self._loads, members, unrolled, strict=True)
        ):
            spare = self._outputs * team // (512 * multiprocessors)
            planes = floor_pow2(min(unroll // math.prod(unrolled), spare, self.axes[self._plane_axis].windows.size, 8))
        return Config.of("bins", team=team, unroll=unroll, planes=planes, warps=warps, waves=waves)

    def _arrange(self, team: int, unroll: int) -> tuple[list[int], list[int]]:
        """Members, and loads per member and step, along each axis. Inner axes are served first."""
        members, unrolled = [], []
        for loads in self._loads:
            members.append(min(team, ceil_pow2(loads)))
            team //= members[-1]
            unrolled.append(cdiv(loads, members[-1]))
        # Each shape of a step is a compile. So only a window that is done in one step has its shape followed closely.
        close = [next((n for n in _CLOSE_FITS if n >= each), each) for each in unrolled]
        if math.prod(close) <= unroll:
            return members, close
        for i, each in enumerate(unrolled):
            unrolled[i] = min(floor_pow2(unroll), ceil_pow2(each) if each <= 4 else max(4, floor_pow2(each // 2)))
            unroll //= unrolled[i]
        return members, unrolled


def _torch_dtype(dtype: tl.dtype) -> torch.dtype:
    return getattr(torch, f"{'float' if dtype.is_floating() else 'int'}{dtype.primitive_bitwidth}")
