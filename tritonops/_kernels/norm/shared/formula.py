"""What a norm computes around its statistics: the one prologue and the one epilogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from ...._core.fused import PROLOGUE, Activation
from ...._core.geometry import accumulator
from ...._core.target import Target
from ...common.affine import affine
from ...common.axes import Constant, constants
from ...common.epilogue import Activate, Real, activate, exp, normal_eps, real, triton_dtype, value_of
from ...common.space import Space
from .tiles import Inputs, Operands, Parameters, Tile, Tiling, load

Measure = Literal["centred", "exp", "value", "square", "abs", "negated_abs", "nonzero", "power"]
Fold = Literal["mean", "sum", "max"]
Scale = Literal["rsqrt", "sqrt_plus", "norm", "response", "none"]


@dataclass(frozen=True)
class LastStep:
    """What happens to a norm's result between the epilogue and memory, as the host needs to know it.

    By default it is only stored. rotation.py and quantization.py each have a subclass, with its device functions, and
    finish.py chooses among those. Only `resident` and `streamed` take a last step, since only they hold whole rows.
    """

    @property
    def least_cols(self) -> int:
        """The narrowest tile that holds all the elements which the step needs together."""
        return 1

    def pieces(self, length: int) -> list[int]:
        """The lengths of the parts of a row that have tiles of their own."""
        return [length]


PLAIN = LastStep()


@dataclass(frozen=True)
class Formula:
    """`activation(((s - mean) * rstd * weight + bias) * post_scale * post_mul + post_add)`, and then a `last_step`.

    `s` is `pre_activation((x + pre_bias) * pre_mul + pre_add + pre_add_bias)`. In front of a global pool, a batch
    norm's `pre_mean` and `pre_var` join the first two operands. Each reduction has two statistics, which all kernels
    name after a layer norm's: `mean`, which is subtracted, and `var`, the `fold` of a `measure` of each element.

    | measure   | `mean`      | measure of an element |
    |-----------|-------------|-----------------------|
    | centred   | the mean    | (s - mean)²           |
    | exp       | the maximum | exp(s - mean), which also stands in for `s - mean` above |
    | value, square, abs, negated_abs, nonzero, power | 0 | s, s², abs(s), -abs(s), s != 0, abs(s) ** power |

    | scale     | `rstd` |
    |-----------|--------|
    | rsqrt     | rsqrt(var + eps) |
    | sqrt_plus | 1 / (sqrt(var) + eps) |
    | norm      | 1 / max(the root of var that undoes the measure, eps) |
    | response  | sqrt(var) / (its mean over `channels` + eps), which the merge works out; `s` itself is added too |
    """

    measure: Measure = "centred"
    fold: Fold = "mean"
    scale: Scale = "rsqrt"
    eps: float = 0.0
    power: float | None = None
    pre_eps: float | None = None  # of pre_var
    weight_offset: float | None = None
    post_scale: float | None = None
    factor: float | None = None  # a number to add to post_mul, or to stand for it
    shift: float | None = None  # a number to stand for post_add
    momentum: float | None = None  # of the running statistics
    pre_activation: Activation = None
    activation: Activation = None
    gate_activation: Activation = None  # of pre_mul and post_mul themselves
    last_step: LastStep = PLAIN
    channels: int | None = None  # of the scale "response"
    sum_dtype: torch.dtype | None = None  # what `s` is rounded to, if it is

    @property
    def has_mean(self) -> bool:
        return self.measure in ("centred", "exp")

    def compute_dtype(self, space: Space) -> torch.dtype:
        wide = (space.views[role].dtype for role in ("x", "y") if role in space.views)
        return accumulator(self.sum_dtype or torch.float32, *wide)

    def argument(self, space: Space, target: Target) -> FormulaArgs:
        compute = self.compute_dtype(space)
        rounds = space.views.keys() & PROLOGUE or self.measure == "exp"  # softmax's dtype= casts its input
        return FormulaArgs(
            pre_activation=Activate.of(self.pre_activation, compute),
            activation=Activate.of(self.activation, compute),
            gate_activation=Activate.of(self.gate_activation, compute),
            eps=normal_eps(self.eps, compute),
            power=real(self.power, compute),
            pre_eps=real(self.pre_eps, compute),
            weight_offset=real(self.weight_offset, compute),
            post_scale=real(self.post_scale, compute),
            factor=real(self.factor, compute),
            shift=real(self.shift, compute),
            momentum=real(self.momentum, compute),
            SUM_DTYPE=tl.constexpr(triton_dtype(self.sum_dtype)) if rounds and self.sum_dtype else None,
            CHANNELS=self.channels and tl.constexpr(self.channels),
            **constants(
                DTYPE=triton_dtype(compute),
                MEASURE=self.measure,
                FOLD=self.fold,
                SCALE=self.scale,
                BATCH_INVARIANT=target.batch_invariant,
            ),
        )


class FormulaArgs(NamedTuple):
    """A `Formula` as kernels take it."""

    pre_activation: Activate
    activation: Activate
    gate_activation: Activate
    eps: Real
    power: Real | None
    pre_eps: Real | None
    weight_offset: Real | None
    post_scale: Real | None
    factor: Real | None
    shift: Real | None
    momentum: Real | None
    SUM_DTYPE: Constant | None
    DTYPE: Constant
    MEASURE: Constant
    FOLD: Constant
    SCALE: Constant
    CHANNELS: Constant  # or None
    BATCH_INVARIANT: Constant


@triton.jit
def load_inputs(tensors: Operands, tiling: Tiling, tiles: tl.tuple, LAST_USE: tl.constexpr = False) -> tl.tuple:
    """What `prologue` needs for each tile. There is no arithmetic here, so that all loads can be in flight at once."""
    inputs = ()
    for k in tl.static_range(len(tiles)):
        each = Inputs(
            load(tensors.x, tiling.strides.x, tiling, tiles[k], LAST_USE),
            load(tensors.pre_bias, tiling.strides.pre_bias, tiling, tiles[k]),
            load(tensors.pre_mul, tiling.strides.pre_mul, tiling, tiles[k]),
            load(tensors.pre_add, tiling.strides.pre_add, tiling, tiles[k]),
            load(tensors.pre_add_bias, tiling.strides.pre_add_bias, tiling, tiles[k]),
            load(tensors.pre_mean, tiling.strides.pre_mean, tiling, tiles[k]),
            load(tensors.pre_var, tiling.strides.pre_var, tiling, tiles[k]),
        )
        inputs += (each,)
    return inputs


@triton.jit
def load_parameters(tensors: Operands, tiling: Tiling, tile: Tile) -> Parameters:
    """What `epilogue` needs from memory."""
    return Parameters(
        load(tensors.weight, tiling.strides.weight, tiling, tile),
        load(tensors.bias, tiling.strides.bias, tiling, tile),
        load(tensors.post_mul, tiling.strides.post_mul, tiling, tile),
        load(tensors.post_add, tiling.strides.post_add, tiling, tile),
    )


@triton.jit
def prologue(tensors: Operands, tiling: Tiling, formula: FormulaArgs, inputs: Inputs) -> tl.tensor:
    x, pre_bias, pre_mul, pre_add, pre_add_bias, pre_mean, pre_var = [tl.cast(each, formula.DTYPE) for each in inputs]
    x = affine(x, pre_bias, pre_mean, pre_var, activate(pre_mul, formula.gate_activation), pre_add, formula.pre_eps)
    if tensors.pre_add_bias is not None:
        x += pre_add_bias
    x = activate(x, formula.pre_activation)
    if formula.SUM_DTYPE is not None:
        x = x.to(formula.SUM_DTYPE).to(formula.DTYPE)
    return tl.broadcast_to(x, (tiling.ROWS, tiling.COLS))


@triton.jit
def rstd_of(var: tl.tensor, formula: FormulaArgs) -> tl.tensor:
    eps = value_of(formula.eps, formula.DTYPE)
    if formula.SCALE == "none":
        rstd = tl.full((1, 1), 1, formula.DTYPE)
    elif formula.SCALE == "response":
        rstd = var
    elif formula.SCALE == "rsqrt":
        rstd = tl.rsqrt(var + eps)
    elif formula.SCALE == "sqrt_plus":
        rstd = 1.0 / (tl.sqrt(var) + eps)
    else:
        if formula.MEASURE == "square":
            var = tl.sqrt(var)
        elif formula.MEASURE == "negated_abs":
            var = tl.abs(var)
        elif formula.MEASURE == "power":
            var = tl.exp2(tl.log2(var) / value_of(formula.power, formula.DTYPE))
        rstd = 1.0 / tl.where(var < eps, eps, var)
    return rstd


@triton.jit
def epilogue(
    tensors: Operands, formula: FormulaArgs, s: tl.tensor, mean: tl.tensor, rstd: tl.tensor, parameters: Parameters
) -> tl.tensor:
    """The mean is subtracted first. Folding it into the bias would lose digits where it is large."""
    weight, bias, post_mul, post_add = [tl.cast(operand, formula.DTYPE) for operand in parameters]
    y = s - mean
    if formula.MEASURE == "exp":
        y = exp(y)
    if formula.weight_offset is not None:
        weight += value_of(formula.weight_offset, formula.DTYPE)
    gain = rstd if tensors.weight is None else rstd * weight
    y *= gain + 1.0 if formula.SCALE == "response" else gain
    if tensors.bias is not None:
        y += bias
    if formula.post_scale is not None:
        y *= value_of(formula.post_scale, formula.DTYPE)
    if formula.factor is not None:
        factor = value_of(formula.factor, formula.DTYPE)
        y *= factor if tensors.post_mul is None else post_mul + factor
    elif tensors.post_mul is not None:
        y *= activate(post_mul, formula.gate_activation)
    if formula.shift is not None:
        y += value_of(formula.shift, formula.DTYPE)
    elif tensors.post_add is not None:
        y += post_add
    return activate(y, formula.activation)
