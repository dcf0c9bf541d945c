"""Large or uneven windows, as reductions: a team of threads shares each output, and steps through its window.

Where outputs are too few to fill the GPU, programs share the steps too, and a second launch merges their parts.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2
from ..._core.schedule import Config, Schedule, affordable_scratch
from ..._core.symbolic import common_factor, example, is_symbolic, known, larger
from ..common.axes import number
from ..common.epilogue import name_of_dtype
from ..common.ordering import admit_next, await_previous
from . import window_taps
from .addressing import Place, bounds
from .fold import INDICES, VALUES, Fold, Tensors, combine, empty, load_taps, merge, merge_lanes, sources_of
from .outputs import store_outputs
from .reducing import reduce_windows
from .window_axes import Job, coordinates, decode_all, decode_extents
from .window_taps import Taps

_MOST_STEPS = 1024  # a thread adds up its steps one after another, so more would cost digits
# Lengths that a window which grows with the image is rounded up to. Each is a compile, and two axes multiply them.
_DOUBLING = tuple(1 << n for n in range(48))
_COARSE = tuple(3 * n for n in _DOUBLING)
_FINE = (4, 8, 12, 16, *_COARSE[3:])  # where a load brings one element, a masked one costs as much as a real one
_REGISTERS = 128  # of a thread, so that 16 warps fit a multiprocessor
_MOST_PARTS = 65535  # of a grid's second axis


@dataclass(frozen=True)
class Team:
    """The threads that share an output."""

    size: int
    across: int  # neighbouring threads that have outputs of their own, as channels do
    members: tuple[int, ...] = ()  # along each axis
    pitches: tuple[int, ...] = ()  # elements from one member to the next
    leaps: tuple[int, ...] = ()  # elements from one step to the next
    planes: int = 1  # in which the team takes the same window, to share the cost of finding it
    runs: bool = False  # whether windows are read by `_pool_run`


@triton.jit
def tritonops_pool_bins(
    tensors: Tensors, sizes: tl.tuple, extents: tl.tuple, fold: Fold, WALK: tl.constexpr, TEAM: tl.constexpr
) -> None:
    extents = decode_extents(extents, WALK.index)
    outputs, steps, steps_per_part = decode_all(sizes, WALK.index)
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
            found = reduce_windows(tensors, Place(origins, limits, extents), fold, WALK)
        merged = ()
        for i in tl.static_range(len(cells)):
            merged += (merge(cells[i], found[i], fold),)
        cells = merged

    cells = [_merge_team(cell, fold, TEAM) for cell in cells]
    if tensors.partial_values is None:
        store_outputs(tensors, cells, blocks, valid, extents, fold, WALK)
    else:
        offsets = (part * outputs + serial) * WALK.axes[0].patch + tl.arange(0, WALK.axes[0].patch)[None, :]
        tl.store(tensors.partial_values + offsets, cells[0][VALUES], valid)
        if fold.INDEXED:
            tl.store(tensors.partial_indices + offsets, cells[0][INDICES], valid)


@triton.jit
def tritonops_merge_bins(
    tensors: Tensors, sizes: tl.tuple, extents: tl.tuple, fold: Fold, WALK: tl.constexpr, TEAM: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = WALK.axes[0].patch
    extents = decode_extents(extents, WALK.index)
    outputs, parts = decode_all(sizes, WALK.index)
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
    store_outputs(tensors, (_merge_team(cell, fold, TEAM),), blocks, valid, extents, fold, WALK)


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
    THREADS: tl.constexpr = cell[VALUES].shape[0]
    WIDTH: tl.constexpr = cell[VALUES].shape[1]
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
        found = (tl.where(inside, load_taps(pointers, masks, fold), fold.FILL),)
        if fold.INDEXED:
            found += (tl.where(inside, positions + (origin - rows[0]), -1),)
        if load == 0:
            cell = found
        else:
            cell = combine((cell,), (found,), fold)[0]
    return merge_lanes(cell, fold)


class Bins(Job):
    def build(self, config: Config, schedule: Schedule) -> None:
        tensors, warps, size = self.tensors, config["warps"], config["team"]
        members, unrolled = self._arrange(size, config["unroll"])
        pitches = [axis.windows.dilation * (1 if i else self.width) for i, axis in enumerate(self.axes)]
        leaps = tuple(map(math.prod, zip(pitches, members, unrolled, strict=True)))
        across = 1 if self.axes[0].pooled else 32 * warps // size
        team = Team(size, across, tuple(members), tuple(pitches), leaps, config["planes"], self._reads_runs)
        covered = [count * each for count, each in zip(members, unrolled, strict=True)]
        along = zip(self._loads, self._rungs, covered, strict=True)
        steps = [number(cdiv(n, step), most <= step) for n, most, step in along]
        taps = [self._taps(i, team, unrolled[i]) for i in range(len(steps))]
        blocks = [cdiv(axis.windows.count, each.patch) for axis, each in zip(self.axes, taps, strict=True)]
        _, fold, walk = shared = self.arguments(taps, blocks, 1 if team.runs else self.width, 32 * warps, steps)

        outputs, length = math.prod(blocks), math.prod(map(cdiv, self._loads, covered))
        of_cells = (fold.DTYPE.value, walk.index)[: 2 if tensors.indices else 1]
        dtypes = [getattr(torch, name_of_dtype(dtype)) for dtype in of_cells]
        part_bytes, usual = self.outputs * sum(dtype.itemsize for dtype in dtypes), example(length)
        affordable = min(affordable_scratch(self.nbytes) // part_bytes, _MOST_PARTS)
        idle = self.target.multiprocessors / self._programs(config)
        filling = int(min(config["waves"] * idle, max(usual // 2, min(usual, idle))))
        steps_per_part = cdiv(usual, clamp(max(filling, cdiv(usual, _MOST_STEPS)), 1, affordable))
        most = parts = cdiv(usual, steps_per_part)
        if is_symbolic(length):  # the parts stay at most as many as the example's, and grow with the window
            steps_per_part = cdiv(length, most)
            parts = larger(1, cdiv(length, steps_per_part)) if most > 1 else 1
        if most > 1:
            buffers = (schedule.allocate((parts, tensors.y.numel), dtype) for dtype in dtypes)
            tensors = tensors._replace(**dict(zip(("partial_values", "partial_indices"), buffers, strict=False)))
        schedule.launch(
            tritonops_pool_bins, (cdiv(outputs * size, 32 * warps), parts), tensors,
            tuple(map(number, (outputs, length, steps_per_part))), *shared, team, warps=warps, registers=_REGISTERS,
            dependent=True,
        )  # fmt: skip
        if most > 1:
            size = 32 if most > 16 else 4
            # It is told nothing of how the parts were loaded, so that one kernel serves all the ways.
            shared = self.arguments([Taps(each.patch) for each in taps], blocks, 1, 128, [number(0)] * len(taps))
            parts_only = tensors._replace(**dict.fromkeys(self.tensors.sources))  # type: ignore[arg-type]
            schedule.launch(
                tritonops_merge_bins, cdiv(outputs * size, 128), parts_only,
                (number(outputs), number(parts)), *shared, Team(size, 128 // size), warps=4, dependent=True,
            )  # fmt: skip

    @functools.cached_property
    def width(self) -> int:
        """Elements in one load."""
        return common_factor(self.tensors.x.vector, self.tensors.x.span) if self._reads_runs else self._exact_width

    @functools.cached_property
    def _reads_runs(self) -> bool:
        """Whether to read past the ends of windows, for wider loads. The last vector must still end in the tensor."""
        x, (inner, *outer) = self.tensors.x, self.axes
        contiguous = known(inner.strides["x"] == 1) and inner.windows.dilation == 1
        operands = [role for role in self.tensors.sources[1:] if inner.strides[role]]
        alike = all(known(axis.strides[role] == axis.strides["x"]) for role in operands for axis in self.axes)
        is_one_run = contiguous and alike and not any(axis.pooled for axis in outer)
        if not is_one_run or x.misalignment or (operands and self.target.batch_invariant):
            return False  # an operand that all samples share is alike only in a batch of one
        return self._exact_width < common_factor(x.vector, x.span) <= example(inner.windows.most_taps) // 4

    @property
    def _exact_width(self) -> int:
        """Along a pooled axis, a vector must lie wholly inside a window or outside it."""
        windows = self.axes[0].windows
        if not self.axes[0].pooled:
            return self.load_width
        if windows.adaptive or windows.dilation > 1:
            return 1
        stride = 0 if known(windows.count <= 1) else windows.stride
        return common_factor(self.load_width, windows.kernel, windows.before, stride)

    @functools.cached_property
    def _loads(self) -> list[int]:
        """That a window takes along each axis."""
        inner, *outer = (axis.windows.most_taps for axis in self.axes)
        return [cdiv(inner + (self.width - 1) * self._reads_runs, self.width), *outer]

    @functools.cached_property
    def _rungs(self) -> list[int]:
        """`_loads`, as kernels are compiled for them."""
        return [next(rung for rung in self._ladder(i) if rung >= example(loads)) for i, loads in enumerate(self._loads)]

    def _ladder(self, i: int) -> tuple[int, ...]:
        if not self.axes[i].windows.is_elastic:
            return (example(self._loads[i]),)
        if sum(axis.pooled for axis in self.axes) == 1:
            return _DOUBLING
        return _COARSE if self.width > 1 else _FINE[:3] + _FINE[4:] if i else _FINE

    @property
    def _teams(self) -> int:
        """One for each output, or each vector of channels."""
        return self.outputs // (1 if self.axes[0].pooled else self.width)

    @property
    def _plane_axis(self) -> int | None:
        """Along which a team may take several planes."""
        unpooled = (i for i, axis in enumerate(self.axes) if i and not axis.pooled)
        return next(unpooled, None) if self.axes[0].pooled and not self._reads_runs else None

    def _programs(self, config: Config) -> int:
        return cdiv(self._teams * config["team"], config["planes"] * config["warps"] * 32)

    def _taps(self, i: int, team: Team, unrolled: int) -> Taps:
        windows, width, members = self.axes[i].windows, 1 if i else self.width, team.members[i]
        if not self.axes[i].pooled:
            planes = team.planes if i == self._plane_axis else 1
            runs_fit = known(windows.count % planes == 0)
            return window_taps.sliding(windows, planes, runs_fit) if i else window_taps.vector(width)
        sure = 0
        is_one_step = self._rungs[i] <= members * unrolled and not is_symbolic(self._loads[i])
        if is_one_step and not team.runs:  # loads then have one place
            shorter = (rung for rung in self._ladder(i) if rung < self._loads[i])
            sure = max(shorter, default=0) if windows.is_elastic else self._loads[i] * (not windows.is_ragged)
        return window_taps.spaced(unrolled, members * width * windows.dilation, width, sure // members)

    def _arrange(self, team: int, unroll: int) -> tuple[list[int], list[int]]:
        """Members, and loads per member and step, along each axis. Inner axes are served first."""
        members, unrolled = [], []
        for loads in self._rungs:
            members.append(min(team, ceil_pow2(loads)))
            team //= members[-1]
            unrolled.append(cdiv(loads, members[-1]))
        if math.prod(unrolled) > unroll:  # a loop: its last step should not be mostly empty
            for i, each in enumerate(unrolled):
                unrolled[i] = min(floor_pow2(unroll), each if each <= 4 else max(4, floor_pow2(each // 2)))
                unroll //= unrolled[i]
        return members, unrolled
