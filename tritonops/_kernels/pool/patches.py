"""Small or overlapping windows: each thread computes a patch of outputs, and loads each tap of it once.

In channels-last data a patch is one vector of channels deep. Otherwise it runs along a row, read in the widest loads
that the row's length allows.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from ..._core.geometry import cdiv
from ..._core.schedule import Config, Schedule
from ..._core.symbolic import known, larger, smaller
from ..._core.windows import Windows
from ..common.axes import Number, decode, number
from ..common.ordering import await_previous
from . import window_taps
from .addressing import Place
from .fold import Fold, Tensors
from .outputs import store_outputs
from .reducing import reduce_windows
from .window_axes import Job, coordinates, decode_extents
from .window_taps import Taps

_MOST_LOADS = 96  # unrolled; beyond that, outer axes become loops
MOST_REGISTERS = 160  # that the unrolled loads may fill
KNOBS = ("patch0", "patch1", "patch2", "patch3", "patch4")


@triton.jit
def tritonops_pool_patches(
    tensors: Tensors, count: Number, extents: tl.tuple, fold: Fold, WALK: tl.constexpr, IDLE: tl.constexpr,
    WORKING: tl.constexpr,
) -> None:  # fmt: skip
    """In each warp, `WORKING` threads after the first `IDLE` have outputs. The others only load taps for them."""
    extents, patches = decode_extents(extents, WALK.index), decode(count, WALK.index)
    thread = tl.arange(0, WALK.threads)[:, None]
    serial = tl.program_id(0).to(WALK.index) * (WALK.threads // 32 * WORKING) + thread
    valid = serial < patches
    if WORKING < 32:
        serial -= thread // 32 * (32 - WORKING) + IDLE
        valid = (serial < patches) & (thread % 32 >= IDLE) & (thread % 32 < IDLE + WORKING)
        serial = tl.maximum(serial, 0)
    blocks, origins = coordinates(tl.minimum(serial, patches - 1), extents), ()
    for axis in tl.static_range(len(extents)):
        origins += (blocks[axis] * extents[axis].stride * WALK.axes[axis].patch,)
    await_previous(WALK.dependent)
    cells = reduce_windows(tensors, Place(origins, [extent.size for extent in extents], extents), fold, WALK)
    store_outputs(tensors, cells, blocks, valid, extents, fold, WALK)


class Patches(Job):
    def build(self, config: Config, schedule: Schedule) -> None:
        patches, warps = [dict(config.knobs).get(knob, 1) for knob in KNOBS[: len(self.axes)]], config["warps"]
        blocks = [self._blocks(patches[0], bool(config["share"]))]
        taps = [self._inner_taps(patches[0], bool(config["share"]))]
        loads, registers = len(taps[0].loads) * self.streams, self._registers(taps[0])
        for axis, patch in zip(self.axes[1:], patches[1:], strict=True):
            windows = axis.windows
            blocks.append(cdiv(windows.count, patch))
            rows = min(patch * windows.kernel, (patch - 1) * windows.stride + windows.span)
            loads, registers = loads * rows, registers * rows
            fits = windows.kernel == 1 or (loads <= _MOST_LOADS and registers <= MOST_REGISTERS)
            taps.append(self._sliding(windows, patch, blocks[-1]) if fits else window_taps.rolled(windows, patch))
        before, after = idle_threads(taps[0])
        total, working = math.prod(blocks), 32 - before - after
        shared = self.arguments(taps, blocks, self._width(patches[0]), 32 * warps)
        schedule.launch(
            tritonops_pool_patches, cdiv(total, working * warps), self.tensors, number(total), *shared, before, working,
            warps=warps, registers=config["registers"], dependent=True,
        )  # fmt: skip

    def _width(self, inner: int) -> int:
        return math.gcd(self.load_width, inner * self.axes[0].windows.stride)

    def _blocks(self, inner: int, share: bool) -> int:
        """Along the innermost axis. Where threads share, every tap needs one that owns it."""
        windows = self.axes[0].windows
        owners = cdiv(smaller(windows.size, windows.end), inner * windows.stride)
        return larger(cdiv(windows.count, inner), owners) if share else cdiv(windows.count, inner)

    def _inner_taps(self, inner: int, share: bool) -> Taps:
        if not self.axes[0].pooled and self._width(inner) == inner:
            return window_taps.vector(inner)
        return self._sliding(self.axes[0].windows, inner, self._blocks(inner, share), self._width(inner), share)

    def _sliding(self, windows: Windows, patch: int, blocks: int, width: int = 1, share: bool = False) -> Taps:
        runs_fit = not self.is_small and known(blocks * patch * windows.stride <= windows.size)
        return window_taps.sliding(windows, patch, runs_fit, width, share)

    def _registers(self, row: Taps) -> int:
        """That the loads of one row fill. With indices, each element is unpacked beside its own."""
        size = self.tensors.x.dtype.itemsize
        each = (2 * load.width if self.tensors.indices else cdiv(load.width * size, 4) for load in row.loads)
        return sum(each) * self.streams


def idle_threads(row: Taps) -> tuple[int, int]:
    """At the start of a warp, and at its end."""
    source_lanes = [0, *(shuffle.source_lane for shuffle in row.shuffles)]
    return -min(source_lanes), max(source_lanes)
