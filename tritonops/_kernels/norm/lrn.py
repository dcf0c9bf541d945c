"""Local response normalization in one launch, with the squares kept in registers.

A window has up to two dims. A thread slides `down` one that is strided in memory, and remembers the rows it has
passed. It reads `across` the other, by whole vectors where that dim is contiguous.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.geometry import View, cdiv, ceil_pow2, floor_pow2
from ..._core.schedule import Config, Schedule, Sizes
from ..._core.target import Target
from ..common.axes import constants, dim_of, divide, index_type, number, offset, steps, stride_of, vector, whole, within
from ..common.dependent import await_previous
from ..common.epilogue import accumulator, real, triton_dtype, value_of
from ..common.space import Dim, collapse, extent

_MOST_UNROLLED = 17  # taps along one dim; wider windows loop


class Tensors(NamedTuple):
    x: Any
    y: Any


class Reach(NamedTuple):
    """One dim of the window. Across, the size and strides count vectors, and the taps elements."""

    size: Any
    x_stride: Any
    y_stride: Any
    before: Any
    taps: Any


class Walk(NamedTuple):
    count: Any  # of positions, which stand for every dim but the one slid down
    x: Any
    y: Any
    column: Any  # the steps that give a position's place across the window's dim
    segments: Any  # programs that share the way down
    BLOCK: Any
    LANES: Any
    DEPTH: Any  # rows loaded before any is used
    STEPS: Any
    INDEX: Any
    DEPENDENT: Any


class Response(NamedTuple):
    k: Any
    coefficient: Any
    beta: Any
    POWER: Any
    DTYPE: Any


@triton.jit
def _respond(x: tl.tensor, energy: tl.tensor, f: Response) -> tl.tensor:
    base = energy * value_of(f.coefficient, f.DTYPE) + value_of(f.k, f.DTYPE)
    if f.POWER == "three_quarters":
        root = tl.rsqrt(base)
        x *= root * tl.sqrt(root)
    elif f.POWER == "half":
        x *= tl.rsqrt(base)
    elif f.POWER == "one":
        x /= base
    elif f.POWER == "fraction":
        x *= tl.exp2(tl.log2(base) * -value_of(f.beta, f.DTYPE))
    elif f.POWER != "zero":  # a whole power is defined for a negative base too
        x *= tl.exp2(tl.log2(tl.abs(base)) * -value_of(f.beta, f.DTYPE))
        if f.POWER == "odd":
            x = tl.where(base < 0, -x, x)
    return x


@triton.jit
def _load_lanes(pointer: tl.tensor, mask: tl.tensor, LANES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """A vector at each position, as one tensor for each lane. No data moves between threads."""
    if LANES > 1:
        pointer += tl.arange(0, LANES)[None, :]
    lanes: tl.tuple = (tl.load(pointer, mask, other=0.0).to(DTYPE),)
    for _ in tl.static_range((LANES > 1) + (LANES > 2) + (LANES > 4)):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for i in tl.static_range(len(lanes)):
            even, odd = tl.split(tl.reshape(lanes[i], (lanes[i].shape[0], lanes[i].shape[1] // 2, 2)))
            evens += (even,)
            odds += (odd,)
        lanes = evens + odds
    return lanes


@triton.jit
def _store_lanes(pointer: tl.tensor, lanes: tl.tuple, mask: tl.tensor, LANES: tl.constexpr) -> None:
    for _ in tl.static_range((LANES > 1) + (LANES > 2) + (LANES > 4)):
        joined: tl.tuple = ()
        for i in tl.static_range(len(lanes) // 2):
            pair = tl.join(lanes[i], lanes[i + len(lanes) // 2])
            joined += (tl.reshape(pair, (pair.shape[0], pair.shape[1] * 2)),)
        lanes = joined
    if LANES > 1:
        pointer += tl.arange(0, LANES)[None, :]
    tl.store(pointer, lanes[0].to(pointer.dtype.element_ty), mask)


@triton.jit
def _read_row(
    source: tl.tensor, mask: tl.tensor, column: tl.tensor, row: tl.tensor, w: Walk, down: Reach, across: Reach,
    DTYPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each lane, its value and the sum of squares across."""
    LEFT: tl.constexpr = (across.before + w.LANES - 1) // w.LANES
    RIGHT: tl.constexpr = (across.taps - 1 - across.before + w.LANES - 1) // w.LANES
    source += row * whole(down.x_stride, w.INDEX)
    mask &= within(row, whole(down.size, w.INDEX))
    line: tl.tuple = ()
    for i in tl.static_range(-LEFT, RIGHT + 1):
        present = mask if i == 0 else mask & within(column + i, whole(across.size, w.INDEX))
        line += _load_lanes(source + whole(across.x_stride, w.INDEX) * i, present, w.LANES, DTYPE)
    values: tl.tuple = ()
    energies: tl.tuple = ()
    for centre in tl.static_range(LEFT * w.LANES, (LEFT + 1) * w.LANES):
        energy = line[centre - across.before] * line[centre - across.before]
        for tap in tl.static_range(centre - across.before + 1, centre - across.before + across.taps):
            energy += line[tap] * line[tap]
        values += (line[centre],)
        energies += (energy,)
    return values, energies


@triton.jit
def lrn(t: Tensors, w: Walk, down: Reach, across: Reach, f: Response) -> None:
    block, segment = divide(tl.program_id(0), whole(w.segments, tl.int32))
    position = block.to(w.INDEX) * w.BLOCK + tl.arange(0, w.BLOCK)
    if w.LANES > 1:
        position = position[:, None]
    mask = position < whole(w.count, w.INDEX)
    source, target, column = t.x + offset(position, w.x), t.y + offset(position, w.y), offset(position, w.column)
    first, length = segment.to(w.INDEX) * (w.DEPTH * w.STEPS), whole(down.size, w.INDEX)
    await_previous(w.DEPENDENT)

    passed_values: tl.tuple = ()
    passed_energies: tl.tuple = ()
    for i in tl.static_range(down.taps - 1):
        row_values, row_energies = _read_row(source, mask, column, first + (i - down.before), w, down, across, f.DTYPE)
        passed_values, passed_energies = passed_values + row_values, passed_energies + row_energies
    for step in range(w.STEPS):
        start = first + step * w.DEPTH
        # All the loads come first: the compiler may not move one above a store.
        values, energies = passed_values, passed_energies
        for i in tl.static_range(down.taps - 1, down.taps - 1 + w.DEPTH):
            new_values, new_energies = _read_row(
                source, mask, column, start + (i - down.before), w, down, across, f.DTYPE
            )
            values, energies = values + new_values, energies + new_energies
        for i in tl.static_range(w.DEPTH):
            results: tl.tuple = ()
            for lane in tl.static_range(i * w.LANES, (i + 1) * w.LANES):
                # Summed afresh: a running sum would cancel, and would carry an infinity past its window.
                energy = energies[lane]
                for tap in tl.static_range(1, down.taps):
                    energy += energies[lane + tap * w.LANES]
                results += (_respond(values[lane + down.before * w.LANES], energy, f),)
            row = start + i
            _store_lanes(target + row * whole(down.y_stride, w.INDEX), results, mask & (row < length), w.LANES)
        if down.taps > 1:
            passed_values, passed_energies = values[w.DEPTH * w.LANES :], energies[w.DEPTH * w.LANES :]


@triton.jit
def lrn_looped(t: Tensors, w: Walk, down: Reach, across: Reach, f: Response) -> None:
    """For windows too wide to unroll: one row a program, and every tap a load."""
    block, row = divide(tl.program_id(0), whole(w.segments, tl.int32))
    position, row = block.to(w.INDEX) * w.BLOCK + tl.arange(0, w.BLOCK), row.to(w.INDEX)
    mask = position < whole(w.count, w.INDEX)
    source = t.x + offset(position, w.x) + row * whole(down.x_stride, w.INDEX)
    column = offset(position, w.column)
    await_previous(w.DEPENDENT)
    energy = tl.zeros((w.BLOCK,), f.DTYPE)
    for i in range(-down.before, down.taps - down.before):
        line = source + whole(down.x_stride, w.INDEX) * i
        in_rows = mask & within(row + i, whole(down.size, w.INDEX))
        for j in range(-across.before, across.taps - across.before):
            present = in_rows & within(column + j, whole(across.size, w.INDEX))
            tap = tl.load(line + whole(across.x_stride, w.INDEX) * j, present, other=0.0).to(f.DTYPE)
            energy += tap * tap
    y = _respond(tl.load(source, mask).to(f.DTYPE), energy, f)
    _store_lanes(t.y + offset(position, w.y) + row * whole(down.y_stride, w.INDEX), (y,), mask, 1)


def _power(beta: float) -> str:
    named = {0: "zero", 0.5: "half", 0.75: "three_quarters", 1: "one"}
    return named.get(beta) or {0: "even", 1: "odd"}.get(beta % 2, "fraction")  # type: ignore[call-overload]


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
        lanes, positions, compute = self._lanes, self._positions, self._compute
        block = 32 * config["warps"] * config["each"]
        segments = cdiv(self._down.dim.size, config["depth"] * config["steps"])
        overlap = schedule.target.dependent_launch
        walk = Walk(
            count=number(extent(positions), unit=self._vector // lanes),
            x=steps(positions, "x", self._vector),
            y=steps(positions, "y", self._vector),
            column=steps(positions, "column", self._vector // lanes),
            segments=number(segments, self._down.dim.fixed),
            INDEX=index_type(self.views.values()),
            **constants(BLOCK=block, LANES=lanes, DEPTH=config["depth"], STEPS=config["steps"], DEPENDENT=overlap),
        )
        response = Response(
            k=real(self.k, compute),
            coefficient=real(self.coefficient, compute),
            beta=real(self.beta, compute),
            **constants(POWER=_power(self.beta), DTYPE=triton_dtype(compute)),
        )
        schedule.launch(
            lrn_looped if self._is_looped else lrn,
            cdiv(extent(positions), block) * segments,
            Tensors(**self.views),
            walk,
            self._reach(self._down, 1),
            self._reach(self._across, lanes),
            response,
            warps=config["warps"],
            dependent=True,
        )

    def _config(self, vectors: int, depth: int, count: int, warps: int) -> Config:
        """A thread takes `vectors` loads in each row, and `count` steps of `depth` rows."""
        length = self._down.dim.size
        depth = min(depth, ceil_pow2(length))
        # Whole steps that are masked out would still be computed, so the segments are made even.
        count = cdiv(cdiv(length, depth), cdiv(length, depth * count)) if self._down.dim.fixed else count
        count = min(count, ceil_pow2(cdiv(length, depth)))
        each = vectors * self._vector // self._lanes
        return Config.of("looped" if self._is_looped else "sliding", each=each, depth=depth, steps=count, warps=warps)

    def _reach(self, side: _Side, lanes: int) -> Reach:
        strides = (number(lanes, True) if lanes > 1 else stride_of(side.dim.strides[r], self._vector) for r in "xy")
        window = map(tl.constexpr, (side.before, side.taps))
        return Reach(number(side.dim.size // lanes, side.dim.fixed), *strides, *window)

    @functools.cached_property
    def _order(self) -> list[int]:
        """The dims that are longer than one, from the input's innermost outwards."""
        x = self.views["x"]
        return sorted((d for d, n in enumerate(x.shape) if n > 1), key=lambda d: x.strides[d] or math.inf)

    @functools.cached_property
    def _roles(self) -> dict[str, int]:
        dims = [d for d in self._order if d in self.dims]
        names = ("across", "down") if len(dims) == 2 or dims == self._order[:1] else ("down",)
        return dict(zip(names, dims, strict=False))

    def _side(self, role: str) -> _Side:
        if role not in self._roles:
            return _NO_SIDE
        dim = dim_of(self.views, self._roles[role], fixed=self._roles[role] == 1)
        before, after = (min(n, dim.size - 1) for n in (self.before, self.size - 1 - self.before))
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
        if set(inner.strides.values()) != {1} or (self._is_looped and self._is_read_across):
            return 1
        lanes = (vector(view, role, *window, others) for role, view in self.views.items())
        return math.gcd(floor_pow2(48 // self._down.taps), *lanes)

    @property
    def _is_read_across(self) -> bool:
        """Whether vectors lie along the window, not along the other dims."""
        return self._order[:1] == [self._roles.get("across")]

    @property
    def _lanes(self) -> int:
        return self._vector if self._is_read_across else 1

    @functools.cached_property
    def _positions(self) -> list[Dim]:
        dims = []
        for d in self._order:
            dim = dim_of(self.views, d, fixed=d == 1)
            if d == self._roles.get("across"):
                dim = dim.split(self._lanes)[1]
            if d != self._roles.get("down"):
                dims.append(replace(dim, strides={**dim.strides, "column": int(d == self._roles.get("across"))}))
        return collapse(dims, ["x", "y", "column"])
