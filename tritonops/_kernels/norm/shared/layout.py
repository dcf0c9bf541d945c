"""Lays a space's dims along a tile's axes, and turns that into the arguments that tiles.py decodes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton import JITFunction

from ...._core.geometry import View, cdiv
from ...._core.schedule import Schedule
from ...._core.symbolic import common_factor, example, is_symbolic, known, larger
from ...common.axes import Number, constants, index_type, number, stride_of
from ...common.space import Dim, collapse, extent
from .tiles import PARTIALS, RESULTS, SCALES, Operands, Strides, Term, Tiling

_SHORT = 256  # elements: of longer runs, only whether whole vectors divide them is worth a kernel of its own
_SHIFTED = 128  # vectors in a tile, from which aligning them gains more than a row's two ends cost


@dataclass(frozen=True)
class Layout:
    """Which dims each axis stands for, and the size of a tile."""

    views: Mapping[str, View]
    batch: Sequence[Dim]
    rows: Sequence[Dim]
    cols: Sequence[Dim]
    block_rows: int
    block_cols: int
    chunks: int = 1
    span: Number | None = None
    stack: int = 1
    may_shift: bool = False  # whether the kernel can take tiles that start before their row

    @property
    def programs(self) -> int:
        col_blocks = 1 if self.span is None else cdiv(extent(self.cols) + self._lead, self.span.value)
        col_blocks = larger(1, col_blocks)
        return extent(self.batch) * cdiv(extent(self.rows), self.block_rows * self.stack) * col_blocks

    @property
    def strides(self) -> Any:
        return self._addressing[0]

    @property
    def _vector(self) -> int:
        return self.views["x"].vector if "x" in self.views else 1

    def launch(self, schedule: Schedule, kernel: JITFunction, *args: object, warps: int) -> None:
        """`kernel(tensors, tiling, *args)`, which must call `await_previous`."""
        tiling = self.tiling(schedule, warps)
        schedule.launch(kernel, self.programs, Operands(**self.views), tiling, *args, warps=warps, dependent=True)

    def tiling(self, schedule: Schedule, warps: int) -> Tiling:
        rows, cols, across = extent(self.rows), extent(self.cols), self._is_contiguous(self.rows)
        is_even = all(dim.fixed for dim in self.cols) and cols and cols % self.block_cols == 0
        return Tiling(
            strides=self.strides,
            rows=self._size(self.rows, self.rows),
            cols=self._size(self.cols, self.cols),
            sizes=self._addressing[1],
            span=self.span,
            each_chunk=tuple(map(tl.constexpr, range(self.chunks))),
            each_of_stack=tuple(map(tl.constexpr, range(self.stack))),
            INDEX=index_type(self.views.values(), extent(self.batch) * rows * cols),
            **constants(
                ROWS=self.block_rows,
                COLS=self.block_cols,
                CHUNKS=self.chunks,
                STACK=self.stack,
                RAGGED=self.chunks if is_symbolic(cols) and self.chunks > 1 else not is_even or self._lead > 0,
                LEAD=self._lead,
                BATCHED=bool(self.batch),
                ROWS_FIRST=across and not self._is_contiguous(self.cols),
                DEPENDENT=schedule.target.dependent_launch,
                REPLICATED=warps > 1 and self.block_rows * self.block_cols < 32 * warps * self._vector,
            ),
        )

    @functools.cached_property
    def _addressing(self) -> tuple[Any, tuple[Number, ...]]:
        sizes = {(0, "1"): number(1, fixed=True)}  # by axis and value, as text since a symbolic one has no hash
        return Operands(**{role: self._strides(role, sizes) for role in self.views}), tuple(sizes.values())

    @functools.cached_property
    def _lead(self) -> int:
        """Rows of odd length start anywhere in a vector. Where all operands agree on that, tiles start as far back."""
        if not self.may_shift or self.block_rows * self.stack > 1 or is_symbolic(*(dim.size for dim in self.cols)):
            return 0
        if not self._is_shiftable("x"):
            return 0
        vector, length = self.views["x"].vector, extent(self.cols)
        fits = self.span is not None or length + vector - 1 <= self.chunks * self.block_cols
        is_odd = 4 * self._unit([length, *(dim.strides["x"] for dim in (*self.batch, *self.rows))]) <= vector
        # A channel's parameter may change anywhere in a vector, as it may for such planes unshifted.
        planes = (collapse(self.cols, [role]) for role in self.views if not self._is_shiftable(role))
        are_planes = all(
            not any(inner.strides.values()) and (not outer or (inner.size % vector and inner.size > vector))
            for inner, *outer in planes
        )
        return vector - 1 if fits and is_odd and are_planes and self.block_cols >= _SHIFTED * vector else 0

    def _is_shiftable(self, role: str) -> bool:
        """Whether its rows lie in vectors as those of x do, and no such vector reaches out of it."""
        view, vector = self.views[role], self.views["x"].vector
        return (
            [known(dim.strides[role] == 1) for dim in collapse(self.cols, [role])] == [True]
            and all(known((dim.strides[role] - dim.strides["x"]) % vector == 0) for dim in (*self.batch, *self.rows))
            and not view.misalignment
            and known(view.span % vector == 0)
        )

    def _is_contiguous(self, dims: Sequence[Dim]) -> bool:
        return bool(dims) and any(known(dims[0].strides.get(role) == 1) for role in ("x", "y"))

    def _size(self, dims: Sequence[Dim], axis: Sequence[Dim]) -> Number:
        unit = self._unit([extent(dims)]) if self._is_contiguous(axis) else 1
        return number(extent(dims), all(dim.fixed for dim in dims), unit)

    def _unit(self, numbers: Sequence[int]) -> int:
        """How many elements the compiler may take in one access, as far as these sizes or strides have a say."""
        vector = self._vector
        unit = common_factor(vector, *numbers)
        is_model = any(self._is_contiguous(axis) and axis[0].fixed for axis in (self.rows, self.cols))
        if is_model or unit == vector:
            return unit
        return 4 if unit == 4 and _SHORT // 4 < min(map(example, numbers)) <= _SHORT else 1

    def _strides(self, role: str, sizes: dict[tuple[int, str], Number]) -> Strides:
        axes = (self.batch, self.rows, self.cols)

        def place_of(axis: int, dims: Sequence[Dim]) -> int:
            key = (0, "1") if known(extent(dims) <= 1) else (axis, str(extent(dims)))
            sizes.setdefault(key, self._size(dims, axes[axis]))
            return list(sizes).index(key)

        joined = [collapse(dims, [role]) for dims in axes]
        terms = [
            (axis, place_of(axis, dims[:i]), place_of(axis, [dim]) if i + 1 < len(dims) else 0, dim.strides[role])
            for axis, dims in enumerate(joined)
            for i, dim in enumerate(dims)
            if dim.strides[role]
        ]
        has_rows, has_cols = (role in RESULTS or any(term[0] == axis for term in terms) for axis in (1, 2))
        inner = joined[2][0] if has_cols and joined[2] else None
        repeat, run = 1, 0
        if inner and inner.strides[role] == 0:  # a channel's parameter over its plane, or a group's over its channels
            vector = min(self.views["x"].vector, self.block_cols)
            dividing = (n for n in (self.block_cols, vector) if known(inner.size % n == 0))
            repeat = next(dividing, common_factor(vector, inner.size))
            if repeat < vector and known(vector < inner.size):
                repeat, run = vector, place_of(2, [inner])
        # A load with an element for every thread gets a layout of its own unless it looks like the input's, and Triton
        # then moves whole tiles between the two through shared memory. A smaller one is simply repeated by each thread.
        tall = has_rows or bool(inner and known(inner.strides[role] == 1) and not self._is_contiguous(self.rows))
        # All that a stride tells the compiler is how wide an access can be, which its least aligned one decides.
        leaps = [stride for *_, stride in terms if not known(stride == 1)]
        unit = 1 if role in PARTIALS + SCALES else self._unit(leaps)
        parts = [Term(stride_of(n, unit), *map(tl.constexpr, places)) for *places, n in terms or [(0, 0, 0, 0)]]
        shifted = self._lead > 0 and self._is_shiftable(role)
        flags = constants(has_rows=has_rows, has_cols=has_cols, tall=tall, repeat=repeat, run=run, shifted=shifted)
        return Strides(tuple(parts), **flags)
