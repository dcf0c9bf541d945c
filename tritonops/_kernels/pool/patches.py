"""Small or overlapping windows: each thread computes a patch of outputs, and loads each tap of it once.

In channels-last data a patch is one vector of channels deep. Otherwise it runs along a row, read in the widest loads
that the row's length allows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import triton
import triton.language as tl

from ..._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2
from ..._core.schedule import Config, Schedule
from ..._core.symbolic import known, larger, smaller
from ..._core.windows import Windows
from ..common.axes import Number, number, whole
from ..common.dependent import await_previous
from . import window_taps
from .fold import Fold, Tensors
from .window import Place, pool, store
from .window_axes import SHORT_ROW, Job, coordinates, decode_extents
from .window_taps import Taps

_LONGEST_ROW = 128  # taps along the innermost axis, which is always unrolled
_MOST_LOADS = 96  # unrolled; beyond that, outer axes become loops
_MOST_REGISTERS = 160  # that the unrolled loads may fill
_MOST_ACCUMULATORS = 64  # registers
_REGISTERS = 168
_MOST_IDLE = 8  # threads of a warp that only lend their loads
_KNOBS = ("patch0", "patch1", "patch2", "patch3", "patch4")


@triton.jit
def tritonops_pool_patches(
    tensors: Tensors, count: Number, extents: tl.tuple, fold: Fold, WALK: tl.constexpr, IDLE: tl.constexpr,
    WORKING: tl.constexpr,
) -> None:  # fmt: skip
    """In each warp, `WORKING` threads after the first `IDLE` have outputs. The others load taps for these to borrow."""
    extents, patches = decode_extents(extents, WALK.index), whole(count, WALK.index)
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
    cells = pool(tensors, Place(origins, [extent.size for extent in extents], extents), fold, WALK)
    store(tensors, cells, blocks, valid, extents, fold, WALK)


class Patches(Job):
    @property
    def applies(self) -> bool:
        """Every tap is visited, so most of them should be able to lie in the input."""
        windows = [axis.windows for axis in self.axes]
        regular = not any(each.adaptive or each.kernel > 2 * each.most_taps + 8 for each in windows)
        return regular and windows[0].kernel <= _LONGEST_ROW

    @property
    def taps(self) -> int:
        return math.prod(axis.windows.kernel for axis in self.axes)

    @property
    def overlap(self) -> float:
        return math.prod(axis.windows.overlap for axis in self.axes)

    def heuristic(self) -> Config:
        inner = self._inner_patch()
        area, most = self._area(inner), self.outputs // (inner * 512 * self.target.multiprocessors)
        if self._outer_overlap >= 9:
            area = min(area, 8)
        elif most < area:  # it would leave multiprocessors too few threads
            area = floor_pow2(most) if self.is_tailored else 1 if self.is_small else min(area, 2)
        return self._config(inner, area, self._can_share(inner), exact=self.is_tailored)

    def candidates(self) -> Iterator[Config]:
        usual = self._inner_patch()
        narrower = [usual // 2] * (usual > 1 and self._outer_overlap > 1)
        wider = [usual * 2] * (usual == 1 or self.axes[0].windows.count % (usual * 2) == 0)
        for inner in [usual, *(wider if self.axes[0].pooled else narrower)]:
            area = self._area(inner)
            for share in (False, True)[: 1 + self._can_share(inner)]:
                for each in (area // 4, area // 2, area, area * 2, area * 4) if inner == usual else (area // 2, area):
                    yield self._config(inner, each, share)
        middle = self._config(usual, self._area(usual), self._can_share(usual))
        yield from (middle.but(warps=2), middle.but(warps=8))
        if self._outer_overlap >= 3:
            yield from (middle.but(registers=64), middle.but(registers=128))

    def build(self, config: Config, schedule: Schedule) -> None:
        patches, warps = [dict(config.knobs).get(knob, 1) for knob in _KNOBS[: len(self.axes)]], config["warps"]
        blocks = [self._blocks(patches[0], bool(config["share"]))]
        taps = [self._inner_taps(patches[0], bool(config["share"]))]
        loads, registers = len(taps[0].loads) * self.streams, self._registers(taps[0])
        for axis, patch in zip(self.axes[1:], patches[1:], strict=True):
            windows = axis.windows
            blocks.append(cdiv(windows.count, patch))
            rows = min(patch * windows.kernel, (patch - 1) * windows.stride + windows.span)
            loads, registers = loads * rows, registers * rows
            fits = windows.kernel == 1 or (loads <= _MOST_LOADS and registers <= _MOST_REGISTERS)
            taps.append(self._sliding(windows, patch, blocks[-1]) if fits else window_taps.rolled(windows, patch))
        before, after = _idle_threads(taps[0])
        total, working = math.prod(blocks), 32 - before - after
        shared = self.arguments(taps, blocks, self._width(patches[0]), 32 * warps)
        schedule.launch(
            tritonops_pool_patches, cdiv(total, working * warps), self.tensors, number(total), *shared, before, working,
            warps=warps, registers=config["registers"], dependent=True,
        )  # fmt: skip

    @property
    def _outer_overlap(self) -> float:
        return math.prod(max(1.0, axis.windows.kernel / axis.windows.stride) for axis in self.axes[1:])

    def _area(self, inner: int) -> int:
        """Rows in a patch: enough to keep 64 bytes in flight, and to share taps where windows overlap."""
        consumed = inner * math.prod(axis.windows.stride for axis in self.axes) * self.tensors.x.dtype.itemsize
        return clamp(
            floor_pow2(64 // consumed), 8 if self._outer_overlap >= 3 else 2 if self._outer_overlap > 1 else 1, 32
        )

    def _inner_patch(self) -> int:
        """The fewest outputs whose run is whole vectors. Long windows take more, to share their taps."""
        windows, width = self.axes[0].windows, self.load_width
        if not self.axes[0].pooled:
            widest = max(axis.windows.kernel for axis in self.axes)
            narrow = self.tensors.indices is not None or widest > 7  # registers are scarcer than bandwidth
            return min(width, 2 if widest > 13 else 4) if narrow else width
        whole = min(width // math.gcd(width, windows.stride), floor_pow2(3 * self.tensors.x.vector // windows.stride))
        return max(whole, min(floor_pow2(windows.kernel // (2 * windows.stride)), 8))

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

    def _can_share(self, inner: int) -> bool:
        return self.tensors.indices is None and 0 < sum(_idle_threads(self._inner_taps(inner, True))) <= _MOST_IDLE

    def _registers(self, row: Taps) -> int:
        """That the loads of one row fill. With indices, each element is unpacked beside its own."""
        size = self.tensors.x.dtype.itemsize
        each = (2 * load.width if self.tensors.indices else cdiv(load.width * size, 4) for load in row.loads)
        return sum(each) * self.streams

    def _config(self, inner: int, area: int, share: bool, exact: bool = True) -> Config:
        """Grows the patch over the outer axes to `area` rows, each time where that saves the most loads."""
        row = self._inner_taps(inner, share)
        cells = inner * 3 if self.tensors.indices else sum(load.width for load in row.loads)
        plain = self.sources == ["x"] and not self.reducer.pre_activation and not self.tensors.indices
        packed = self.reducer.maximum and plain and self.tensors.x.dtype.itemsize == 2
        registers = cells / 2 if packed else cells * cdiv(self.tensors.x.dtype.itemsize, 4)
        patches = [inner] + [1] * (len(self.axes) - 1)

        def saving(i: int) -> tuple[float, int]:
            windows = self.axes[i].windows
            halo = max(0, windows.span - windows.stride) if windows.kernel > 1 else 0
            # For batch invariance the batch grows last, so that its size cannot affect the other axes.
            outwards = not halo and (self.axes[0].pooled or self.target.batch_invariant)
            return halo / (2 * (patches[i] * windows.stride + halo)), -i if outwards else i

        while math.prod(patches[1:]) < area and 2 * math.prod(patches[1:]) * registers <= _MOST_ACCUMULATORS:
            # Windows of one tap cannot become a loop, so they grow only while their loads fit.
            roomy = 2 * math.prod(patches[1:]) * self._registers(row) <= _MOST_REGISTERS
            growing = [
                i
                for i, axis in enumerate(self.axes)
                if i and 2 * patches[i] <= ceil_pow2(axis.windows.count)
                if (roomy if axis.windows.kernel == 1 else _is_dense(axis.windows))
            ]
            if not growing:
                break
            patches[max(growing, key=saving)] *= 2
        for i in range(1, len(patches)):
            count = self.axes[i].windows.count
            if exact and count <= SHORT_ROW:  # 17 rows are three patches of 6, rather than of 8
                patches[i] = cdiv(count, cdiv(count, patches[i]))
            elif patches[i] > 8:  # each length is a compile, so longer axes have few to choose from
                patches[i] = 16 if count > 96 else 8
        return Config.of(
            "patches", **dict(zip(_KNOBS, patches, strict=False)), share=int(share), warps=4, registers=_REGISTERS
        )


def _idle_threads(row: Taps) -> tuple[int, int]:
    """At the start of a warp, and at its end."""
    lenders = [0, *(loan.lender for loan in row.loans)]
    return -min(lenders), max(lenders)


def _is_dense(windows: Windows) -> bool:
    """Whether a loop over the cells of neighbouring windows would mostly meet taps."""
    return (windows.span + windows.stride) // math.gcd(windows.stride, windows.dilation) <= 8 * windows.kernel
