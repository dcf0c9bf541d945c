"""The keywords that every fused norm shares, and the mapping of a norm onto the kernel skeletons."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._core.activation import Activation, parse_activation
from ..._core.geometry import View
from ..._core.schedule import Problem, Sizes
from ..._kernels.common.space import Space
from ..._kernels.norm.apply import Elementwise
from ..._kernels.norm.formula import Formula
from ..._kernels.norm.reduction import Reduction
from ..._reference.fused import activate, affine
from ..._runtime.planning import Call, Result, Views
from ..checks import require_broadcast, require_floats

_OPERANDS = ("pre_add", "post_mul", "post_add")


def sizes_of(view: View, fixed: Collection[int]) -> Sizes:
    """Free dims on the same side of the fixed ones count as one: [4, 512, C] and [2048, C] share a winner."""
    split = min(fixed, default=len(view.shape) - 1)
    after = (n for d, n in enumerate(view.shape) if d >= split and d not in fixed)
    free = (math.prod(view.shape[:split]), math.prod(after))
    return Sizes(tuple(n for d, n in enumerate(view.shape) if d in fixed), free)


def reduction(
    operands: Mapping[str, View | None], formula: Formula, reduced: Collection[int], fixed: Collection[int]
) -> Reduction:
    """`fixed` are the dims that belong to the model, not to the batch, the sequence or the image."""
    space = Space.of(operands, fixed, reduced)
    return Reduction(space, formula, sizes_of(space.views["x"], fixed))


def elementwise(operands: Mapping[str, View | None], formula: Formula, fixed: Collection[int]) -> Elementwise:
    space = Space.of(operands, fixed)
    return Elementwise(space, formula, sizes_of(space.views["x"], fixed))


def along(views: Views, dims: Collection[int], **roles: str) -> dict[str, View]:
    """The named arguments that were given, by role, with their dims lying along `dims` of the input."""
    shape = views["input"].shape
    return {role: views[name].spread(list(dims), shape) for role, name in roles.items() if name in views}


@dataclass(frozen=True)
class Fusions:
    input: Tensor
    pre_add: Tensor | None
    return_sum: bool
    post_mul: Tensor | None
    post_add: Tensor | None
    activation: Activation

    def __post_init__(self) -> None:
        require_floats(input=self.input)
        require_broadcast(self.input.shape, pre_add=self.pre_add, post_mul=self.post_mul, post_add=self.post_add)
        parse_activation(self.activation)
        if self.return_sum and self.pre_add is None:
            raise ValueError("return_sum=True needs a pre_add, got None")

    @property
    def dtype(self) -> torch.dtype:
        """Of `input + pre_add`, and so of the result."""
        return self.input.dtype if self.pre_add is None else torch.result_type(self.input, self.pre_add)

    def operands(self, views: Views) -> dict[str, View]:
        """By their role in the kernels, in the input's shape."""
        names = {"x": "input", "y": "result", "sum": "result1"} | {name: name for name in _OPERANDS}
        return {role: views[name].expand(views["input"].shape) for role, name in names.items() if name in views}

    def formula(self, formula: Formula) -> Formula:
        return replace(formula, activation=self.activation, sum_dtype=self.dtype)

    def call(
        self, result: Result, lower: Callable[[Views], Problem], norm: Callable[[Tensor], Tensor],
        updates: tuple[str, ...] = (),
    ) -> Call:  # fmt: skip
        def reference(dtype: torch.dtype) -> list[Tensor]:
            s = self.input.to(dtype)
            if self.pre_add is not None:
                s = (s + self.pre_add.to(dtype)).to(self.dtype).to(dtype)
            y = activate(affine(norm(s), self.post_mul, self.post_add), self.activation)
            return [y, s][: 1 + self.return_sum]

        results = [result._replace(dtype=self.dtype)] * (1 + bool(self.return_sum))
        return Call(results, lower, reference, updates, in_place=("input", *_OPERANDS))
