"""RMS norm with the step that follows it in a language model: a gate, or a rotary embedding."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..._core.fused import Activation
from ..._core.geometry import View
from ..._core.schedule import Problem
from ..._integration.definition import Facts
from ..._integration.operator import operator
from ..._kernels.norm.last_steps.rotation import Rotation
from ..._kernels.norm.shared.tiles import ANGLES
from ..._reference import norms as reference
from ..._runtime.planning import Call, Views
from ..checks import contiguous, require_broadcast, require_floats, require_rank, require_shape
from ..shards import BY_ROWS
from .fusions import gate_role, over_rows, parameters, reduction, rms_formula


@operator(Facts("row norms", BY_ROWS, by_rows=True))
def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    gate_activation: Activation = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Call:
    """`rms(input) * weight * act(gate)` over the last dim, or with `gate_first` `rms(input * act(gate)) * weight`.

    With `group_size`, each run of that many elements has statistics of its own. The result is contiguous.
    """
    require_floats(input=input)
    require_rank(input, 1)
    role = gate_role(input, gate, gate_first)
    require_shape(input.shape[-1:], weight=weight)
    width, last = input.shape[-1], input.dim() - 1
    formula = replace(rms_formula(weight, 0.0, eps, input.dtype), gate_activation=gate_activation)
    if group_size is not None and (group_size <= 0 or width % group_size != 0):
        raise ValueError(f"group_size must be a positive divisor of input's last size, {width}, got {group_size}")
    groups = 1 if group_size is None or width == 0 else width // group_size

    def lower(views: Views) -> Problem:
        operands = {"x": views["input"], "y": views["result"], role: views["gate"]} | parameters(views, [last])
        grouped = {role: view.unflatten(last, int(groups)) for role, view in operands.items()}
        return reduction(grouped, formula, [last + 1], fixed=[last, last + 1])

    def compute(dtype: torch.dtype) -> list[Tensor]:
        x = input.to(dtype)
        return [reference.gated_rms_norm(x, gate, weight, formula.eps, gate_activation, gate_first, groups)]

    return Call([contiguous(input.shape, input.dtype)], lower, compute, in_place=("input", "gate"))


@operator(Facts("row norms", BY_ROWS, by_rows=True))
def rotary_rms_norm(
    input: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    head_dim: int | None = None,
) -> Call:
    """`y = rms(input) * (weight + weight_offset)` over the last dim, then `y * cos + turn(y) * sin`.

    The first `rotary_dim` elements are rotated. `turn` takes a pair `(a, b)` to `(-b, a)`, and pairs are
    `(i, i + rotary_dim / 2)`, or `(2i, 2i + 1)` if `interleaved`. `cos` and `sin` have a value for each element or for
    each pair. They and `weight` broadcast over the other dims. The result is contiguous.

    With `head_dim`, the norm still spans the row, but `cos` and `sin` are those of one head, and serve each in turn.
    """
    require_floats(input=input)
    require_rank(input, 1)
    require_broadcast(input.shape, weight=weight)
    formula, size = rms_formula(weight, weight_offset, eps, input.dtype), _rotated_size(input, rotary_dim)
    if head_dim is not None:
        _require_heads(input, size := head_dim, rotary_dim, interleaved)
    _require_angles(input, cos, sin, size)

    def lower(views: Views) -> Problem:
        names = {"x": "input", "y": "result", "weight": "weight", "cos": "cos", "sin": "sin"}
        operands, by_pair = {role: views[name] for role, name in names.items() if name in views}, cos.shape[-1] != size
        if head_dim is None:
            return over_rows(operands, replace(formula, last_step=Rotation(int(size), bool(interleaved), by_pair)))
        rotation = Rotation(int(input.shape[-1]), interleaved=True, by_pair=False)
        row = range(input.dim() - 1, input.dim() + 2)
        return reduction(_by_heads(operands, int(head_dim), by_pair), replace(formula, last_step=rotation), row, row)

    def compute(dtype: torch.dtype) -> list[Tensor]:
        y = reference.rms_norm(input.to(dtype), 1, weight, formula.eps, weight_offset)
        if head_dim is None:
            return [reference.rotate(y, cos, sin, size, interleaved)]
        heads = y.unflatten(-1, (y.shape[-1] // size, size))
        return [reference.rotate(heads, cos.unsqueeze(-2), sin.unsqueeze(-2), size, interleaved).flatten(-2)]

    return Call([contiguous(input.shape, input.dtype)], lower, compute, in_place=("input",))


def _by_heads(operands: dict[str, View], head_dim: int, by_pair: bool) -> dict[str, View]:
    """With each row as `[heads, pairs, 2]`. The angles are then plain operands, which broadcast over the heads."""
    *rows, width = operands["x"].shape
    shape, split = (*rows, int(width) // head_dim, head_dim // 2, 2), {}
    for role, view in operands.items():
        *outer, step = view.expand(operands["x"].shape).strides
        pairs = (step, 0) if role in ANGLES and by_pair else (2 * step, step)
        split[role] = replace(view, shape=shape, strides=(*outer, 0 if role in ANGLES else head_dim * step, *pairs))
    return split


def _require_heads(input: Tensor, head_dim: int, rotary_dim: int | None, interleaved: bool) -> None:
    if head_dim <= 0 or head_dim % 2 != 0 or input.shape[-1] % head_dim != 0:
        raise ValueError(f"head_dim must be an even divisor of input's last size, {input.shape[-1]}, got {head_dim}")
    if rotary_dim is not None or not interleaved:
        raise ValueError(f"head_dim needs interleaved=True and no rotary_dim, got {interleaved} and {rotary_dim}")


def _rotated_size(input: Tensor, rotary_dim: int | None) -> int:
    width = input.shape[-1]
    if rotary_dim is None and width % 2 != 0:
        raise ValueError(f"input's last size must be even unless rotary_dim is given, got shape {tuple(input.shape)}")
    if rotary_dim is not None and (rotary_dim % 2 != 0 or not 0 < rotary_dim <= width):
        raise ValueError(f"rotary_dim must be even, positive and at most input's last size, {width}, got {rotary_dim}")
    return width if rotary_dim is None else rotary_dim


def _require_angles(input: Tensor, cos: Tensor, sin: Tensor, size: int) -> None:
    for name, table in (("cos", cos), ("sin", sin)):
        if table.dim() == 0 or not (table.shape[-1] == size or 2 * table.shape[-1] == size):
            raise RuntimeError(
                f"{name} must have a last size of {size}, for each rotated element, or {size // 2}, for each pair, "
                f"got shape {tuple(table.shape)}"
            )
    if cos.shape[-1] != sin.shape[-1]:
        raise RuntimeError(f"cos and sin must have one last size, got shapes {tuple(cos.shape)} and {tuple(sin.shape)}")
    require_broadcast((*input.shape[:-1], cos.shape[-1]), cos=cos, sin=sin)
