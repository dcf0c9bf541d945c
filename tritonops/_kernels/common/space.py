"""An iteration space: the dims that a kernel walks, with every operand's stride along each."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..._core.geometry import View, cdiv, powers_of_two
from ..._core.symbolic import example, is_symbolic, known


@dataclass(frozen=True)
class Dim:
    size: int
    strides: Mapping[str, int]  # by operand; 0 where it is broadcast
    fixed: bool  # one of the model's sizes, which a kernel may be compiled for
    reduced: bool

    def split(self, inner: int) -> tuple[Dim, Dim]:
        outer = {role: stride * inner for role, stride in self.strides.items()}
        return replace(self, size=inner, fixed=True), replace(self, size=self.size // inner, strides=outer)

    def continues(self, inner: Dim, role: str) -> bool:
        return known(self.strides[role] == inner.strides[role] * inner.size)


def extent(dims: Iterable[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def collapse(dims: Iterable[Dim], roles: Collection[str], keep_reduced_apart: bool = False) -> list[Dim]:
    """Joins neighbours that all of `roles` step through evenly. Dims run from the innermost outwards."""
    joined: list[Dim] = []
    for dim in dims:
        last = joined[-1] if joined else None
        may_join = last is not None and not (keep_reduced_apart and last.reduced != dim.reduced)
        if last and may_join and all(dim.continues(last, role) for role in roles):
            joined[-1] = replace(last, size=last.size * dim.size, fixed=last.fixed and dim.fixed)
        elif not known(dim.size == 1):
            joined.append(replace(dim, strides={role: dim.strides[role] for role in roles}))
    return joined


@dataclass(frozen=True)
class Space:
    views: Mapping[str, View]  # by the operand's role in the kernel
    dims: Sequence[Dim]  # from the innermost outwards
    sample: Sequence[Dim] = ()  # the reduced and the fixed dims of x alone, which no size of a batch changes

    @classmethod
    def of(cls, views: Mapping[str, View | None], fixed: Collection[int], reduced: Collection[int] = ()) -> Space:
        """All views broadcast to the shape of `views["x"]`."""
        given = {role: view for role, view in views.items() if view is not None}
        shape = given["x"].shape
        strides = {role: view.expand(shape).strides for role, view in given.items()}
        dims = []
        for d, size in reversed(list(enumerate(shape))):
            along = {role: strides[role][d] for role in given}
            dims.append(Dim(size, along, d in fixed and not is_symbolic(size), d in reduced))
        sample = cls({"x": given["x"]}, [dim for dim in dims if dim.fixed or dim.reduced]).ordered_by("x")
        return cls(given, dims, sample.dims).ordered_by("x")

    def ordered_by(self, role: str) -> Space:
        dims = sorted(self.dims, key=lambda dim: example(dim.strides[role]) or math.inf)
        return replace(self, dims=collapse(dims, self.views, keep_reduced_apart=True))

    def only(self, roles: Collection[str]) -> Space:
        views = {role: view for role, view in self.views.items() if role in roles}
        return Space(views, collapse(self.dims, views, keep_reduced_apart=True), self.sample)

    def adding(self, role: str, view: View, strides: Iterable[int]) -> Space:
        dims = [replace(d, strides={**d.strides, role: s}) for d, s in zip(self.dims, strides, strict=True)]
        return Space({**self.views, role: view}, dims, self.sample)

    def group_strides(self) -> list[int]:
        """Strides of a dense buffer that holds one element for each reduction."""
        strides, unit = [], 1
        for dim in self.dims:
            strides.append(0 if dim.reduced else unit)
            unit *= 1 if dim.reduced else dim.size
        return strides

    @property
    def kept(self) -> list[Dim]:
        return [dim for dim in self.dims if not dim.reduced]

    @property
    def reduced(self) -> list[Dim]:
        return [dim for dim in self.dims if dim.reduced]


def wasted(size: int, block: int) -> float:
    """The share of lanes that covering `size` with such blocks leaves idle."""
    return 1 - example(size) / (max(1, cdiv(example(size), block)) * block)


def leading(dims: Sequence[Dim], block: int) -> tuple[list[Dim], list[Dim]]:
    """The fewest innermost dims that fill blocks well, and the rest."""
    count = 0
    while count < len(dims) and wasted(extent(dims[:count]), block) > 1 / 8:
        count += 1
    return list(dims[:count]), list(dims[count:])


def fold(run: int, dim: Dim, fits: Callable[[int], bool], most: int) -> tuple[list[Dim], list[Dim]]:
    """Lengthens a run by the smallest power of two out of `dim` that fits, or else by the largest there is.

    This turns 3 or 144 channels into whole tiles, by taking several pixels as one.
    """
    factors = [factor for factor in powers_of_two(1, most) if known(dim.size % factor == 0)]
    inner, outer = dim.split(next((factor for factor in factors if fits(run * factor)), factors[-1]))
    return [inner] * (inner.size != 1), [outer] * (not known(outer.size == 1))
