"""Small or overlapping windows: each thread computes a patch of outputs, and loads each tap of it once.

In channels-last data a patch is one vector of channels deep. Otherwise it runs along a row, read in the widest loads
that the row's length allows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from ..._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2
from ..._core.schedule import Config, Schedule
from ..common.dependent import await_previous
from ..common.epilogue import Activate
from . import window_taps
from .fold import Reducer
from .window import SHORT_ROW, arguments, pool, store
from .window_axes import Axis, Tensors, coordinates, decode_extents, encode, load_width
from .window_taps import Taps

_LONGEST_ROW = 128  # taps along the innermost axis, which is always unrolled
_MOST_LOADS = 96  # unrolled; beyond that, outer axes become loops
_MOST_REGISTERS = 160  # that the unrolled loads may fill
_MOST_ACCUMULATORS = 64  # registers
_REGISTERS = 168
_MOST_IDLE_LANES = 8  # of a warp, that only lend their loads
_KNOBS = ("patch0", "patch1", "patch2", "patch3", "patch4")


@triton.jit
def pool_patches(
    t: Tensors, total: tl.tensor, extents: tl.tuple, factor: tl.tuple, activation: Activate, W: tl.constexpr,
    F: tl.constexpr, BEFORE: tl.constexpr, WORKING: tl.constexpr,
) -> None:  # fmt: skip
    """In each warp, `WORKING` lanes from lane `BEFORE` on have outputs. The others load taps for these to borrow."""
    extents, total = decode_extents(extents, W.index), tl.cast(total >> 2, W.index)
    thread = tl.arange(0, W.threads)[:, None]
    number = tl.program_id(0).to(W.index) * (W.threads // 32 * WORKING) + thread
    valid = number < total
    if WORKING < 32:
        number -= thread // 32 * (32 - WORKING) + BEFORE
        valid = (number < total) & (thread % 32 >= BEFORE) & (thread % 32 < BEFORE + WORKING)
        number = tl.maximum(number, 0)
    blocks = coordinates(tl.minimum(number, total - 1), extents)
    origins = ()
    for a in tl.static_range(len(extents)):
        origins += (blocks[a] * extents[a].stride * W.axes[a].patch,)
    await_previous(W.overlap)
    cells = pool(t.x, origins, [e.size for e in extents], extents, W, F)
    store(t, cells, blocks, valid, extents, factor, activation, W, F)


@dataclass(frozen=True)
class Patches:
    t: Tensors
    reducer: Reducer
    axes: Sequence[Axis]

    @property
    def applies(self) -> bool:
        return not any(axis.windows.adaptive for axis in self.axes) and self.axes[0].windows.kernel <= _LONGEST_ROW

    def heuristic(self, multiprocessors: int) -> Config:
        inner = self._inner_patch()
        most = self.t.y.numel // (inner * 512 * multiprocessors)  # leaves each multiprocessor enough threads
        area = min(self._area(inner), floor_pow2(most) if self._overlap < 9 else 8)
        return self._config(inner, area, self._can_share(inner), 4)

    def candidates(self) -> Iterator[Config]:
        usual = self._inner_patch()
        narrower = [usual // 2] * (usual > 1 and self._overlap > 1)
        wider = [usual * 2] * (usual == 1 or self.axes[0].windows.count % (usual * 2) == 0)
        for inner in [usual, *(wider if self.axes[0].pooled else narrower)]:
            area = self._area(inner)
            for share in (False, True)[: 1 + self._can_share(inner)]:
                for each in (area // 4, area // 2, area, area * 2, area * 4) if inner == usual else (area // 2, area):
                    yield self._config(inner, each, share, 4)
        middle = self._config(usual, self._area(usual), self._can_share(usual), 4)
        yield from (middle.but(warps=2), middle.but(warps=8))
        if self._overlap >= 3:
            yield from (middle.but(registers=64), middle.but(registers=128))

    def build(self, config: Config, schedule: Schedule) -> None:
        patches = [config[knob] for knob in _KNOBS[: len(self.axes)]]
        width, threads = self._width(patches[0]), 32 * config["warps"]
        blocks = [self._blocks(patches[0], bool(config["share"]))]
        taps = [self._inner_taps(patches[0], bool(config["share"]))]
        loads, registers = len(taps[0].loads), self._registers(taps[0])
        for axis, patch in zip(self.axes[1:], patches[1:], strict=True):
            w = axis.windows
            blocks.append(cdiv(w.count, patch))
            rows = min(patch * w.kernel, (patch - 1) * w.stride + w.span)
            loads, registers = loads * rows, registers * rows
            fits = w.kernel == 1 or (loads <= _MOST_LOADS and registers <= _MOST_REGISTERS)
            taps.append(window_taps.sliding(w, patch, blocks[-1]) if fits else window_taps.rolled(w, patch))
        before, after = _idle_lanes(taps[0])
        total, working = math.prod(blocks), 32 - before - after
        common = arguments(
            self.t, self.reducer, self.axes, taps, blocks, width, threads, schedule.target.overlaps_launches
        )
        programs = cdiv(total, working * config["warps"])
        given = (encode(total), *common, before, working)
        schedule.launch(
            pool_patches,
            programs,
            self.t,
            *given,
            warps=config["warps"],
            registers=config["registers"],
            overlapped=True,
        )

    @property
    def _overlap(self) -> float:
        """Of windows along the outer axes."""
        return math.prod(max(1.0, axis.windows.kernel / axis.windows.stride) for axis in self.axes[1:])

    def _area(self, inner: int) -> int:
        """Rows in a patch: enough to keep 64 bytes in flight, and to share taps where windows overlap."""
        consumed = inner * math.prod(axis.windows.stride for axis in self.axes) * self.t.x.dtype.itemsize
        return clamp(floor_pow2(64 // consumed), 8 if self._overlap >= 3 else 2 if self._overlap > 1 else 1, 32)

    def _inner_patch(self) -> int:
        """The fewest outputs whose run is whole vectors. Long windows take more, to share their taps."""
        w, width = self.axes[0].windows, load_width(self.t.x, self.axes)
        if not self.axes[0].pooled:
            widest = max(axis.windows.kernel for axis in self.axes)
            narrow = self.t.indices is not None or widest > 7  # registers are scarcer than bandwidth
            return min(width, 2 if widest > 13 else 4) if narrow else width
        whole = min(width // math.gcd(width, w.stride), floor_pow2(3 * self.t.x.lanes // w.stride))
        return max(whole, min(floor_pow2(w.kernel // (2 * w.stride)), 8))

    def _width(self, inner: int) -> int:
        return math.gcd(load_width(self.t.x, self.axes), inner * self.axes[0].windows.stride)

    def _blocks(self, inner: int, share: bool) -> int:
        """Along the innermost axis. Where lanes share, every tap needs one that owns it."""
        w = self.axes[0].windows
        return max(cdiv(w.count, inner), cdiv(min(w.size, w.end), inner * w.stride) if share else 0)

    def _inner_taps(self, inner: int, share: bool) -> Taps:
        if not self.axes[0].pooled and self._width(inner) == inner:
            return window_taps.vector(inner)
        return window_taps.sliding(self.axes[0].windows, inner, self._blocks(inner, share), self._width(inner), share)

    def _can_share(self, inner: int) -> bool:
        return self.t.indices is None and 0 < sum(_idle_lanes(self._inner_taps(inner, True))) <= _MOST_IDLE_LANES

    def _registers(self, row: Taps) -> int:
        """That the loads of one row fill. With indices, each element is unpacked beside its own."""
        size = self.t.x.dtype.itemsize
        return sum(2 * load.width if self.t.indices else cdiv(load.width * size, 4) for load in row.loads)

    def _config(self, inner: int, area: int, share: bool, warps: int) -> Config:
        """Grows the patch over the outer axes to `area` rows, each time where that saves the most loads."""
        row = self._inner_taps(inner, share)
        cells = inner * 3 if self.t.indices else sum(load.width for load in row.loads)
        packed = self.reducer.maximum and self.t.indices is None and self.t.x.dtype.itemsize == 2
        registers = cells / 2 if packed else cells * cdiv(self.t.x.dtype.itemsize, 4)
        patches = [inner] + [1] * (len(self.axes) - 1)

        def saving(a: int) -> tuple[float, int]:
            w = self.axes[a].windows
            halo = max(0, w.span - w.stride) if w.kernel > 1 else 0
            return halo / (2 * (patches[a] * w.stride + halo)), a if halo or not self.axes[0].pooled else -a

        while math.prod(patches[1:]) < area and 2 * math.prod(patches[1:]) * registers <= _MOST_ACCUMULATORS:
            # Windows of one tap cannot become a loop, so they grow only while their loads fit.
            roomy = 2 * math.prod(patches[1:]) * self._registers(row) <= _MOST_REGISTERS
            growing = [
                a
                for a, axis in enumerate(self.axes)
                if a and 2 * patches[a] <= ceil_pow2(axis.windows.count) and (roomy or axis.windows.kernel > 1)
            ]
            if not growing:
                break
            patches[max(growing, key=saving)] *= 2
        for a in range(1, len(patches)):
            count = self.axes[a].windows.count
            if count <= SHORT_ROW:  # 17 rows are three patches of 6, rather than of 8
                patches[a] = cdiv(count, cdiv(count, patches[a]))
            elif patches[a] > 8:  # each length is a compile, so longer axes have few to choose from
                patches[a] = 16 if count > 96 else 8
        return Config.of(
            "patches", **dict(zip(_KNOBS, patches, strict=False)), share=int(share), warps=warps, registers=_REGISTERS
        )


def _idle_lanes(row: Taps) -> tuple[int, int]:
    """At the start of a warp, and at its end."""
    lanes = [0, *(loan.lane for loan in row.loans)]
    return -min(lanes), max(lanes)
