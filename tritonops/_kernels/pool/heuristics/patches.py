"""The patch of outputs that one thread of `patches` takes."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...._core.geometry import cdiv, ceil_pow2, clamp, floor_pow2
from ...._core.schedule import Config
from ...._core.windows import Windows
from ..patches import KNOBS, MOST_REGISTERS, Patches, idle_threads
from ..window_axes import BUSY_THREADS, SHORT_ROW

_LONGEST_ROW = 128  # taps along the innermost axis, which is always unrolled
_MOST_ACCUMULATORS = 64  # registers that hold a thread's outputs
_REGISTERS = 168  # of a thread, so that three programs of 4 warps fit a multiprocessor
_MOST_IDLE = 8  # threads of a warp that only load taps for others
_BYTES_IN_FLIGHT = 64  # of a thread, which hide memory's latency
_MOST_ROWS = 32  # of a patch: each is unrolled
_OVERLAP = 3  # windows that a tap belongs to, along the outer axes, from which tall patches save many loads
_HEAVY_OVERLAP = 9  # from which arithmetic is the limit, and taller patches only cost registers
_SHARING_ROWS = 8  # of a patch whose windows overlap
_WIDE_KERNEL, _VERY_WIDE_KERNEL = 7, 13  # beyond which a thread takes 4 and then 2 channels, to fit its registers
_LONG_AXIS = 96  # outputs, beyond which a last patch of 16 wastes little


class PatchesHeuristic(Patches):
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
        area, most = self._area(inner), self.outputs // (inner * BUSY_THREADS * self.target.multiprocessors)
        if self._outer_overlap >= _HEAVY_OVERLAP:
            area = min(area, _SHARING_ROWS)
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
        if self._outer_overlap >= _OVERLAP:
            yield from (middle.but(registers=64), middle.but(registers=128))

    @property
    def _outer_overlap(self) -> float:
        return math.prod(max(1.0, axis.windows.kernel / axis.windows.stride) for axis in self.axes[1:])

    def _area(self, inner: int) -> int:
        """Rows in a patch: enough to keep memory busy, and to share taps where windows overlap."""
        consumed = inner * math.prod(axis.windows.stride for axis in self.axes) * self.tensors.x.dtype.itemsize
        least = _SHARING_ROWS if self._outer_overlap >= _OVERLAP else 2 if self._outer_overlap > 1 else 1
        return clamp(floor_pow2(_BYTES_IN_FLIGHT // consumed), least, _MOST_ROWS)

    def _inner_patch(self) -> int:
        """The fewest outputs whose run is whole vectors. Long windows take more, to share their taps."""
        windows, width = self.axes[0].windows, self.load_width
        if not self.axes[0].pooled:
            widest = max(axis.windows.kernel for axis in self.axes)
            narrow = self.tensors.indices is not None or widest > _WIDE_KERNEL  # registers are scarcer than bandwidth
            return min(width, 2 if widest > _VERY_WIDE_KERNEL else 4) if narrow else width
        whole = min(width // math.gcd(width, windows.stride), floor_pow2(3 * self.tensors.x.vector // windows.stride))
        return max(whole, min(floor_pow2(windows.kernel // (2 * windows.stride)), 8))

    def _can_share(self, inner: int) -> bool:
        return self.tensors.indices is None and 0 < sum(idle_threads(self._inner_taps(inner, True))) <= _MOST_IDLE

    def _config(self, inner: int, area: int, share: bool, exact: bool = True) -> Config:
        """Grows the patch over the outer axes to `area` rows, each time where that saves the most loads."""
        row = self._inner_taps(inner, share)
        cells = inner * 3 if self.tensors.indices else sum(load.width for load in row.loads)
        plain = self.tensors.sources == ["x"] and not self.reducer.pre_activation and not self.tensors.indices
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
            roomy = 2 * math.prod(patches[1:]) * self._registers(row) <= MOST_REGISTERS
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
                patches[i] = 16 if count > _LONG_AXIS else 8
        knobs = dict(zip(KNOBS, patches, strict=False))
        return Config.of("patches", **knobs, share=int(share), warps=4, registers=_REGISTERS)


def _is_dense(windows: Windows) -> bool:
    """Whether a loop over the cells of neighbouring windows would mostly meet taps."""
    return (windows.span + windows.stride) // math.gcd(windows.stride, windows.dilation) <= 8 * windows.kernel
