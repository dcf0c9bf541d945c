"""Elementwise ops, on the apply skeleton, and softmax, on the norms' reductions."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.fused import Activation
from ..._core.schedule import Problem
from ..._integration.definition import Facts, autocast_to_float32
from ..._integration.operator import operator
from ..._kernels.norm.shared.formula import Formula
from ..._reference import fused as reference
from ..._runtime.planning import Arguments, Call, Views
from ..checks import dimensions, formatted_like, require_floats
from ..norm.fusions import elementwise, reduction
from ..shards import ANYWHERE, over


def _binary(
    input: Tensor, other: Tensor | float, activation: Activation, role: str, combine: Callable[..., Tensor]
) -> Call:
    """`role` is the other operand's part in the epilogue: "post_add" or "post_mul"."""
    tensor, number = (other, None) if isinstance(other, Tensor) else (None, other)
    require_floats(input=input, other=tensor)
    shape = input.shape if tensor is None else torch.broadcast_shapes(input.shape, tensor.shape)
    dtype = input.dtype if tensor is None else torch.result_type(input, tensor)
    leads = tensor is None or tuple(input.shape) == tuple(shape)

    def lower(views: Views) -> Problem:
        # Both ops commute, and the kernel walks memory in the order of its x.
        x, second = ("input", "other") if leads else ("other", "input")
        operands = {"x": views[x].expand(shape), role: views.get(second), "y": views["result"]}
        factor, shift = (number, None) if role == "post_mul" else (None, number)
        formula = Formula(factor=factor, shift=shift, activation=activation, sum_dtype=dtype)
        return elementwise(operands, formula, [1] if len(shape) > 3 else [])

    def compute(dtype: torch.dtype) -> list[Tensor]:
        return [reference.activate(combine(input.to(dtype), other if tensor is None else tensor.to(dtype)), activation)]

    result = formatted_like(input if leads or tensor is None else tensor, shape, dtype)
    return Call([result], lower, compute, in_place=("input", "other"))


@operator(Facts("elementwise", ANYWHERE))
def add(input: Tensor, other: Tensor | float, *, activation: Activation = None, out: Tensor | None = None) -> Call:
    """`activation(input + other)`, broadcast and promoted as in torch, and rounded once."""
    return _binary(input, other, activation, "post_add", torch.add)


@operator(Facts("elementwise", ANYWHERE))
def mul(input: Tensor, other: Tensor | float, *, activation: Activation = None, out: Tensor | None = None) -> Call:
    """`activation(input * other)`, broadcast and promoted as in torch, and rounded once."""
    return _binary(input, other, activation, "post_mul", torch.mul)


@operator(Facts("elementwise", ANYWHERE))
def activate(input: Tensor, activation: Activation, *, out: Tensor | None = None) -> Call:
    """One of the activations that the other ops can fuse, on its own."""
    require_floats(input=input)
    return Call(
        [formatted_like(input)],
        lambda views: elementwise({"x": views["input"], "y": views["result"]}, Formula(activation=activation), []),
        lambda dtype: [reference.activate(input.to(dtype), activation)],
        in_place=("input",),
    )


def _autocast_softmax(arguments: Arguments) -> None:
    if arguments["dtype"] is None:
        autocast_to_float32(arguments)


@operator(Facts("elementwise", over("dim"), autocast=_autocast_softmax))
def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Call:
    """`torch.nn.functional.softmax`, over a dim of any length."""
    require_floats(input=input)
    if dim is None:
        dim = 0 if input.dim() in (0, 1, 3) else 1
        warnings.warn(f"softmax with no dim is deprecated in torch; using dim={dim}", stacklevel=_stacklevel + 3)
    dims = dimensions("dim", dim, input.dim())
    if dtype is not None and not (dtype.is_floating_point and dtype.itemsize > 1):
        raise NotImplementedError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")
    if dtype is not None and out is not None and out.dtype != dtype:
        raise RuntimeError(f"out has dtype {out.dtype}, but dtype is {dtype}")
    rounded = dtype or input.dtype

    def lower(views: Views) -> Problem:
        formula = Formula("exp", "sum", "norm", sum_dtype=rounded)
        return reduction({"x": views["input"], "y": views["result"]}, formula, dims, fixed=())

    result = formatted_like(input, dtype=rounded)
    return Call([result], lower, lambda dtype: [torch.softmax(input.to(rounded).to(dtype), dim)])
