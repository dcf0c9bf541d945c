"""The keywords that every fused norm takes. Signatures, schemas, checks and kernel arguments all follow from these."""

from __future__ import annotations

from operator import add, mul
from typing import TypedDict

import torch
from torch import Tensor

from .activation import Activation


class Out(TypedDict, total=False):
    out: Tensor | None


class Steps(TypedDict, total=False):
    """Each is off by default. Schemas keep this order, so a new one goes last, and into APPENDED."""

    out_dtype: torch.dtype | None
    pre_add: Tensor | None
    return_sum: bool
    post_mul: Tensor | None
    post_add: Tensor | None
    activation: Activation
    pre_bias: Tensor | None
    pre_mul: Tensor | None
    post_mul_offset: float
    sum_out: Tensor | None
    post_scale: float | None
    pre_add_bias: Tensor | None


APPENDED = (
    "post_scale",
    "pre_add_bias",
    "amax_floor",
)  # newer than some ops' own keywords, which they follow in schemas


class Fused(Out, Steps):
    pass


class PoolSteps(TypedDict, total=False):
    """Those of the max and average pools."""

    activation: Activation
    out: Tensor | None
    pre_mul: Tensor | None
    pre_add: Tensor | None
    pre_activation: Activation
    pre_bias: Tensor | None
    pre_mean: Tensor | None
    pre_var: Tensor | None
    pre_eps: float


# The operands that broadcast to the input, in the order of their steps: before the norm, and after it.
PROLOGUE = {"pre_bias": add, "pre_mul": mul, "pre_add": add, "pre_add_bias": add}
EPILOGUE = {"post_mul": mul, "post_add": add}
OPERANDS = (*PROLOGUE, *EPILOGUE)
PRE_STATISTICS = ("pre_mean", "pre_var")  # of a batch norm in front of a pool
