"""The keywords that every fused norm shares, and the mapping of a norm onto the kernel skeletons."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..._core.fused import OPERANDS, PROLOGUE, Steps
from ..._core.geometry import View, accumulator
from ..._core.schedule import Problem, Sizes
from ..._kernels.common.space import Space
from ..._kernels.norm.problems import Elementwise, Reduction
from ..._kernels.norm.shared.formula import Formula
from ..._reference.fused import epilogue, take_steps
from ..._runtime.planning import Call, Result, Views, result_slot
from ..checks import require_broadcast, require_floats, require_shape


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


def over_rows(operands: Mapping[str, View], formula: Formula) -> Reduction:
    """Along the last dim. An operand may be shorter there, if the formula's last step knows by how much."""
    last = [len(operands["x"].shape) - 1]
    return reduction(operands, formula, last, last)


def elementwise(operands: Mapping[str, View | None], formula: Formula, fixed: Collection[int]) -> Elementwise:
    space = Space.of(operands, fixed)
    return Elementwise(space, formula, sizes_of(space.views["x"], fixed))


def along(views: Views, dims: Collection[int], **roles: str) -> dict[str, View]:
    """The named arguments that were given, by role, with their dims lying along `dims` of the input."""
    shape = views["input"].shape
    return {role: views[name].spread(list(dims), shape) for role, name in roles.items() if name in views}


def parameters(views: Views, dims: Collection[int]) -> dict[str, View]:
    return along(views, dims, weight="weight", bias="bias")


def rms_eps(eps: float | None, dtype: torch.dtype) -> float:
    """torch's default is that of the dtype in which it accumulates."""
    return torch.finfo(accumulator(dtype)).eps if eps is None else eps


def rms_formula(weight: Tensor | None, weight_offset: float, eps: float | None, dtype: torch.dtype) -> Formula:
    if weight_offset and weight is None:
        raise ValueError(f"weight_offset={weight_offset} needs a weight, got None")
    return Formula("square", eps=rms_eps(eps, dtype), weight_offset=weight_offset or None)


def gate_role(input: Tensor, gate: Tensor, first: bool) -> str:
    """Checks a gate. The kernels take it as one of their two factors, to which they apply its activation."""
    require_shape(input.shape, gate=gate)
    return "pre_mul" if first else "post_mul"


class Fusions:
    """A call's `Fused` keywords, checked."""

    def __init__(self, input: Tensor, given: Steps) -> None:
        self.input, self._given = input, given
        self._tensors: dict[str, Tensor] = {name: t for name in OPERANDS if isinstance(t := given.get(name), Tensor)}
        self._has_sum = bool(given.get("return_sum")) or given.get("sum_out") is not None
        self._offset, self._scale = given.get("post_mul_offset", 0.0), given.get("post_scale")
        require_floats(input=input)
        require_broadcast(input.shape, **self._tensors)
        if self._has_sum and self._tensors.keys().isdisjoint(PROLOGUE):
            asked = "return_sum=True" if given.get("return_sum") else "sum_out"
            raise ValueError(f"{asked} needs a pre_add, a pre_bias or a pre_mul, got None")
        if "post_mul" not in self._tensors and self._offset:
            raise ValueError(f"post_mul_offset={self._offset} needs a post_mul, got None")

    @property
    def dtype(self) -> torch.dtype:
        """Of `input + pre_add`, and so of the result."""
        pre_add = self._tensors.get("pre_add")  # export records `result_type`, as one more reader of the input
        return self.input.dtype if pre_add is None else torch.result_type(self.input, pre_add)

    def operands(self, views: Views, before_sum: int = 1) -> dict[str, View]:
        """By their role in the kernels, in the input's shape. `before_sum` results come before the sum."""
        names = {"x": "input", "y": "result", "sum": result_slot(before_sum)} | {name: name for name in OPERANDS}
        return {role: views[name].expand(views["input"].shape) for role, name in names.items() if name in views}

    def formula(self, formula: Formula) -> Formula:
        formula = replace(formula, post_scale=self._scale, factor=self._offset or None)
        return replace(formula, activation=self._given.get("activation"), sum_dtype=self.dtype)

    def reducing(self, norm: Formula, dims: Collection[int], fixed: Collection[int]) -> Callable[[Views], Problem]:
        """The lowering of a norm over `dims`, along which its parameters lie too."""
        return lambda views: reduction(self.operands(views) | parameters(views, dims), self.formula(norm), dims, fixed)

    def call(
        self, result: Result, lower: Callable[[Views], Problem], norm: Callable[[Tensor], Tensor],
        updates: tuple[str, ...] = (),
    ) -> Call:  # fmt: skip
        def reference(dtype: torch.dtype) -> list[Tensor]:
            tensors = {name: tensor.to(dtype) for name, tensor in self._tensors.items()}
            s = take_steps(self.input.to(dtype), PROLOGUE, tensors)
            s = s if tensors.keys().isdisjoint(PROLOGUE) else s.to(self.dtype).to(dtype)
            y = epilogue(norm(s), tensors, self._offset, self._scale, self._given.get("activation"))
            return [y, s][: 1 + self._has_sum]

        results = [result._replace(dtype=self.dtype)] * (1 + self._has_sum)
        return Call(results, lower, reference, updates, in_place=("input", *OPERANDS))
