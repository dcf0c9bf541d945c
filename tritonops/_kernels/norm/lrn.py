"""Local response normalization in one launch, with the squares kept in registers.

A window has up to two dims. A thread slides `down` one that is strided in memory, and remembers the rows it has
passed. It reads `across` the other, by whole vectors where that dim is contiguous.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.geometry import View, accumulator, cdiv, ceil_pow2, floor_pow2
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.symbolic import example, known
from ..._core.target import Target
from ..common.axes import (
    Constant,
    Number,
    Step,
    constants,
    decode,
    dim_of,
    divide,
    index_type,
    number,
    offset,
    steps,
    stride_of,
    vector,
    within,
)
from ..common.columns import join_columns, split_columns
from ..common.epilogue import Real, real, triton_dtype, value_of
from ..common.ordering import await_previous
from ..common.power import Power, raised
from ..common.space import Dim, collapse, extent

_MOST_UNROLLED = 17  # taps along one dim; wider windows loop


class Tensors(NamedTuple):
    x: View
    y: View


class Reach(NamedTuple):
    """One dim of the window. Across, the size and strides count vectors, and the taps elements."""

    size: Number
    x_stride: Number
    y_stride: Number
    before: Constant
    taps: Constant


class Walk(NamedTuple):
    count: Number  # of positions, which stand for every dim but the one slid down
    x: tuple[Step, ...]
    y: tuple[Step, ...]
    column: tuple[Step, ...]  # the steps that give a position's place across the window's dim
    segments: Number  # programs that share the way down
    BLOCK: Constant
    VECTOR: Constant  # elements at each position, where vectors lie across the window
    DEPTH: Constant  # rows loaded before any is used
    STEPS: Constant
    INDEX: Constant
    DEPENDENT: Constant


class Response(NamedTuple):
    """`x * (k + coefficient * energy) ** power`, where the energy is a window's sum of squares."""

    power: Power
    k: Real
    coefficient: Real
    DTYPE: Constant


class Place(NamedTuple):
    """Of a program's positions."""

    source: tl.tensor  # with target, pointers into row 0
    target: tl.tensor
    mask: tl.tensor
    column: tl.tensor
    first_row: tl.tensor


@triton.jit
def tritonops_lrn_sliding(tensors: Tensors, walk: Walk, down: Reach, across: Reach, response: Response) -> None:
    place = _place(tensors, walk)
    await_previous(walk.DEPENDENT)
    passed = _read_rows(place, place.first_row - down.before, down.taps - 1, walk, down, across, response.DTYPE)
    for step in range(walk.STEPS):
        top = place.first_row + step * walk.DEPTH
        # All the loads come first: the compiler may not move one above a store.
        below = top + (down.taps - 1 - down.before)
        rows = passed + _read_rows(place, below, walk.DEPTH, walk, down, across, response.DTYPE)
        for i in tl.static_range(walk.DEPTH):
            results = ()
            for lane in tl.static_range(walk.VECTOR):
                # Summed afresh: a running sum would cancel, and would carry an infinity past its window.
                energy = rows[i][lane][1]
                for tap in tl.static_range(1, down.taps):
                    energy += rows[i + tap][lane][1]
                results += (_respond(rows[i + down.before][lane][0], energy, response),)
            _write_row(place, top + i, join_columns(results), walk, down)
        if down.taps > 1:
            passed = rows[walk.DEPTH :]


@triton.jit
def tritonops_lrn_looped(tensors: Tensors, walk: Walk, down: Reach, across: Reach, response: Response) -> None:
    """For windows too wide to unroll: one row a program, and every tap a load."""
    place = _place(tensors, walk)
    centre = place.source + place.first_row * decode(down.x_stride, walk.INDEX)
    await_previous(walk.DEPENDENT)
    energy = tl.zeros((walk.BLOCK,), response.DTYPE)
    for i in range(-down.before, down.taps - down.before):
        line = centre + decode(down.x_stride, walk.INDEX) * i
        in_rows = place.mask & within(place.first_row + i, decode(down.size, walk.INDEX))
        for j in range(-across.before, across.taps - across.before):
            present = in_rows & within(place.column + j, decode(across.size, walk.INDEX))
            tap = tl.load(line + decode(across.x_stride, walk.INDEX) * j, present, other=0.0).to(response.DTYPE)
            energy += tap * tap
    x = tl.load(centre, place.mask).to(response.DTYPE)
    _write_row(place, place.first_row, _respond(x, energy, response), walk, down)


@triton.jit
def _place(tensors: Tensors, walk: Walk) -> Place:
    block, segment = divide(tl.program_id(0), decode(walk.segments, tl.int32))
    position, lanes = block.to(walk.INDEX) * walk.BLOCK + tl.arange(0, walk.BLOCK), 0
    if walk.VECTOR > 1:
        position, lanes = position[:, None], tl.arange(0, walk.VECTOR)[None, :]
    source, target = tensors.x + offset(position, walk.x) + lanes, tensors.y + offset(position, walk.y) + lanes
    mask, first_row = position < decode(walk.count, walk.INDEX), segment.to(walk.INDEX) * (walk.DEPTH * walk.STEPS)
    return Place(source, target, mask, offset(position, walk.column), first_row)


@triton.jit
def _read_rows(
    place: Place, top: tl.tensor, COUNT: tl.constexpr, walk: Walk, down: Reach, across: Reach, DTYPE: tl.constexpr
) -> tl.tuple:
    """For each row and each lane of its vector, the value and the sum of squares across."""
    LEFT: tl.constexpr = (across.before + walk.VECTOR - 1) // walk.VECTOR
    RIGHT: tl.constexpr = (across.taps - 1 - across.before + walk.VECTOR - 1) // walk.VECTOR
    rows = ()
    for i in tl.static_range(COUNT):
        source = place.source + (top + i) * decode(down.x_stride, walk.INDEX)
        mask = place.mask & within(top + i, decode(down.size, walk.INDEX))
        line = ()  # type: tl.tuple
        for j in tl.static_range(-LEFT, RIGHT + 1):
            present = mask if j == 0 else mask & within(place.column + j, decode(across.size, walk.INDEX))
            tile = tl.load(source + decode(across.x_stride, walk.INDEX) * j, present, other=0.0).to(DTYPE)
            line += split_columns(tile) if walk.VECTOR > 1 else (tile,)
        row = ()
        for centre in tl.static_range(LEFT * walk.VECTOR, (LEFT + 1) * walk.VECTOR):
            energy = line[centre - across.before] * line[centre - across.before]
            for tap in tl.static_range(centre - across.before + 1, centre - across.before + across.taps):
                energy += line[tap] * line[tap]
            row += ((line[centre], energy),)
        rows += (row,)
    return rows


@triton.jit
def _respond(x: tl.tensor, energy: tl.tensor, response: Response) -> tl.tensor:
    base = energy * value_of(response.coefficient, response.DTYPE) + value_of(response.k, response.DTYPE)
    return x * raised(base, response.power)


@triton.jit
def _write_row(place: Place, row: tl.tensor, y: tl.tensor, walk: Walk, down: Reach) -> None:
    mask = place.mask & (row < decode(down.size, walk.INDEX))
    tl.store(place.target + row * decode(down.y_stride, walk.INDEX), y, mask)


class _Side(NamedTuple):
    """One dim of the window, without the taps that could never land inside it."""

    dim: Dim
    before: int
    taps: int


_NO_SIDE = _Side(Dim(1, {"x": 0, "y": 0}, fixed=True, reduced=False), 0, 1)


@dataclass(frozen=True)
class LocalResponse:
    views: Mapping[str, View]  # "x" and "y"
    dims: Sequence[int]  # of the window
    size: int
    before: int
    coefficient: float
    beta: float
    k: float

    @property
    def sizes(self) -> Sizes:
        batch, channels, *image = self.views["x"].shape
        return Sizes((channels, self.size), (batch, *image))

    def heuristic(self, target: Target) -> Config:
        if self._is_looped:
            return self._config(1, 1, 1, 4)
        if self._down is _NO_SIDE:
            return self._config(2 if self._is_large(target) else 1, 1, 1, 4)
        depth = 16 // self._vector if self._across is _NO_SIDE else 2
        return self._config(1, max(depth, 4 if self._across is _NO_SIDE else 2), 4 if self._is_large(target) else 1, 4)

    def candidates(self, target: Target) -> Iterator[Config]:
        if self._is_looped or self._down is _NO_SIDE:
            for vectors in (1, 2, 4):
                yield from (self._config(vectors, 1, 1, warps) for warps in (2, 4, 8))
            return
        for vectors, depth, count in (
            (1, 4, 1), (1, 4, 8), (1, 8, 1), (1, 8, 4), (1, 16, 1), (1, 16, 2), (1, 16, 16), (1, 32, 1), (2, 8, 4),
            (2, 16, 1), (2, 16, 16), (4, 4, 8), (4, 8, 16), (1, 2, 8),
        ):  # fmt: skip
            held = vectors * self._vector * (depth + self._down.taps - 1) * (1 if self._across is _NO_SIDE else 2)
            if held * self._compute.itemsize <= 4 * 112:
                yield self._config(vectors, depth, count, 4)
        yield self.heuristic(target).but(warps=8)

    def build(self, config: Config, schedule: Schedule) -> None:
        width, positions, compute = self._vector_across, self._positions, self._compute
        block = 32 * config["warps"] * config["each"]
        segments = cdiv(self._down.dim.size, config["depth"] * config["steps"])
        walk = Walk(
            count=number(extent(positions), unit=self._vector // width),
            x=steps(positions, "x", self._vector),
            y=steps(positions, "y", self._vector),
            column=steps(positions, "column", self._vector // width),
            segments=number(segments, self._down.dim.fixed),
            INDEX=index_type(self.views.values()),
            DEPENDENT=tl.constexpr(schedule.target.dependent_launch),
            **constants(BLOCK=block, VECTOR=width, DEPTH=config["depth"], STEPS=config["steps"]),
        )
        k, coefficient = real(self.k, compute), real(self.coefficient, compute)
        response = Response(Power.of(-self.beta, compute), k, coefficient, tl.constexpr(triton_dtype(compute)))
        schedule.launch(
            tritonops_lrn_looped if self._is_looped else tritonops_lrn_sliding,
            cdiv(extent(positions), block) * segments, Tensors(**self.views), walk, self._reach(self._down, 1),
            self._reach(self._across, width), response, warps=config["warps"], dependent=True,
        )  # fmt: skip

    def _config(self, vectors: int, depth: int, count: int, warps: int) -> Config:
        """A thread takes `vectors` loads in each row, and `count` steps of `depth` rows."""
        length = self._down.dim.size
        depth = min(depth, ceil_pow2(length))
        # Whole steps that are masked out would still be computed, so the segments are made even.
        count = cdiv(cdiv(length, depth), cdiv(length, depth * count)) if self._down.dim.fixed else count
        count = min(count, ceil_pow2(cdiv(length, depth)))
        each = vectors * self._vector // self._vector_across
        return Config.of("looped" if self._is_looped else "sliding", each=each, depth=depth, steps=count, warps=warps)

    def _reach(self, side: _Side, width: int) -> Reach:
        strides = (number(width, True) if width > 1 else stride_of(side.dim.strides[r], self._vector) for r in "xy")
        window = map(tl.constexpr, (side.before, side.taps))
        return Reach(number(side.dim.size // width, side.dim.fixed), *strides, *window)

    @functools.cached_property
    def _order(self) -> list[int]:
        """The dims that are longer than one, from the input's innermost outwards."""
        x = self.views["x"]
        long = (d for d, n in enumerate(x.shape) if not known(n <= 1))
        return sorted(long, key=lambda d: example(x.strides[d]) or math.inf)

    @functools.cached_property
    def _roles(self) -> dict[str, int]:
        dims = [d for d in self._order if d in self.dims]
        names = ("across", "down") if len(dims) == 2 or dims == self._order[:1] else ("down",)
        return dict(zip(names, dims, strict=False))

    def _side(self, role: str) -> _Side:
        if role not in self._roles:
            return _NO_SIDE
        dim = dim_of(self.views, self._roles[role], fixed=self._roles[role] == 1)
        sides = self.before, self.size - 1 - self.before
        before, after = (dim.size - 1 if known(dim.size <= n) else n for n in sides)
        return _Side(dim, before, before + 1 + after)

    @functools.cached_property
    def _down(self) -> _Side:
        return self._side("down")

    @functools.cached_property
    def _across(self) -> _Side:
        return self._side("across")

    @property
    def _is_looped(self) -> bool:
        return max(self._down.taps, self._across.taps) > _MOST_UNROLLED

    @property
    def _compute(self) -> torch.dtype:
        return accumulator(*(view.dtype for view in self.views.values()))

    def _is_large(self, target: Target) -> bool:
        return self.views["x"].nbytes >= target.multiprocessors * 2**17

    @functools.cached_property
    def _vector(self) -> int:
        """The elements that one access takes in both tensors, few enough for a thread to remember the rows passed."""
        window = [[dim_of(self.views, d)] for d in self._roles.values()]
        others = [dim_of(self.views, d) for d in self._order if d not in self._roles.values()]
        inner = dim_of(self.views, self._order[0]) if self._order else _NO_SIDE.dim
        is_contiguous = all(known(stride == 1) for stride in inner.strides.values())
        if not is_contiguous or (self._is_looped and self._is_read_across):
            return 1
        widths = (vector(view, role, *window, others) for role, view in self.views.items())
        return math.gcd(floor_pow2(48 // self._down.taps), *widths)

    @property
    def _is_read_across(self) -> bool:
        """Whether vectors lie along the window, not along the other dims."""
        return self._order[:1] == [self._roles.get("across")]

    @property
    def _vector_across(self) -> int:
        return self._vector if self._is_read_across else 1

    @functools.cached_property
    def _positions(self) -> list[Dim]:
        dims = []
        for d in self._order:
            dim = dim_of(self.views, d, fixed=d == 1)
            if d == self._roles.get("across"):
                dim = dim.split(self._vector_across)[1]
            if d != self._roles.get("down"):
                dims.append(replace(dim, strides={**dim.strides, "column": int(d == self._roles.get("across"))}))
        return collapse(dims, ["x", "y", "column"])
