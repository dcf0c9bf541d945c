"""Layer norm and RMS norm that write eight bits and their scales, as a quantized matrix product takes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Unpack

import torch
from torch import Tensor

from ..._core.quantized import BLOCK_SIZES, TOPS, Quantized
from ..._core.schedule import Problem
from ..._integration.definition import Facts
from ..._integration.operator import operator
from ..._kernels.norm.formula import Formula
from ..._kernels.norm.quantization import Quantization
from ..._reference import norms as reference
from ..._reference.quantization import quantize, scales_of
from ..._runtime.planning import Call, Result, Views
from ..checks import contiguous, require_rank, require_shape
from ..shards import BY_ROWS
from .fusions import Fusions, along, over_rows, require_weight, rms_eps


@operator(Facts("row norms", BY_ROWS))
def quantized_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    **keywords: Unpack[Quantized],
) -> Call:
    """`rms_norm` over the last dim, with fusions, as `(q, scales)` of which `q * scales` stands for the result.

    `q` is float8_e4m3fn, or by `out_dtype` float8_e5m2 or int8. There is a scale for each row, or for each
    `block_size` elements of it, or the one `scale` that is given.
    """
    quantizer = _Quantizer(input, keywords)
    require_shape(input.shape[-1:], weight=weight)
    require_weight(weight, weight_offset)
    epsilon = rms_eps(eps, quantizer.fused.dtype)
    formula = Formula("square", eps=epsilon, weight_offset=weight_offset or None)
    return quantizer.call(formula, lambda s: reference.rms_norm(s, s.shape[-1:], weight, epsilon, weight_offset))


@operator(Facts("row norms", BY_ROWS))
def quantized_layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **keywords: Unpack[Quantized],
) -> Call:
    """`layer_norm` over the last dim, with fusions, as `(q, scales)`. The keywords are `quantized_rms_norm`'s."""
    quantizer = _Quantizer(input, keywords)
    require_shape(input.shape[-1:], weight=weight, bias=bias)
    return quantizer.call(Formula(eps=eps), lambda s: reference.layer_norm(s, s.shape[-1:], weight, bias, eps))


class _Quantizer:
    """A call's `Quantized` keywords, checked."""

    def __init__(self, input: Tensor, given: Quantized) -> None:
        self.fused = Fusions(input, given)
        require_rank(input, 1)
        self._shape, self._dtype = input.shape, _result_dtype(given)
        self._static, self._block = given.get("scale"), given.get("block_size")
        self._scales_dtype = _scales_dtype(given.get("scales_out"))
        self._power_of_two = bool(given.get("power_of_two")) or self._scales_dtype == torch.float8_e8m0fnu
        if self._block is not None and not any(self._block == size for size in BLOCK_SIZES):
            raise ValueError(f"block_size must be None or one of {BLOCK_SIZES}, got {self._block}")
        if self._static is not None:
            _require_static(self._static, given)

    def call(self, formula: Formula, norm: Callable[[Tensor], Tensor]) -> Call:
        scales = [] if self._static is not None else [self._scales]

        def lower(views: Views) -> Problem:
            operands = self.fused.operands(views, before_sum=1 + len(scales))
            operands |= along(views, [len(self._shape) - 1], weight="weight", bias="bias")
            operands["y"] = replace(operands["y"], dtype=torch.int8)
            if scales:
                is_float32 = self._scales_dtype == torch.float32
                operands["scales"] = views["result1"] if is_float32 else replace(views["result1"], dtype=torch.uint8)
            else:
                operands["static_scale"] = replace(views["scale"], shape=(), strides=())
            block = int(self._block) if self._block and self._block < self._shape[-1] else None
            quantization = Quantization(self._dtype, block, self._power_of_two, is_static=not scales)
            return over_rows(operands, replace(self.fused.formula(formula), last_step=quantization))

        def compute(dtype: torch.dtype) -> list[Tensor]:
            (y, *sums), top = unquantized.reference(dtype), TOPS[self._dtype]
            if self._static is not None:
                return [quantize(y, self._static.reshape(()), top, None), *sums]
            found = scales_of(y, top, self._block, self._power_of_two)
            return [quantize(y, found, top, self._block), found, *sums]

        q = contiguous(self._shape, self._dtype)
        unquantized = self.fused.call(q, lower, norm)
        return replace(unquantized, results=[q, *scales, *unquantized.results[1:]], reference=compute)

    @property
    def _scales(self) -> Result:
        *rows, width = self._shape
        blocks = 1 if self._block is None else (width + self._block - 1) // self._block
        return contiguous((*rows, blocks), self._scales_dtype)


def _result_dtype(given: Quantized) -> torch.dtype:
    out = given.get("out")
    name, dtype = ("out", out.dtype) if out is not None else ("out_dtype", given.get("out_dtype"))
    if dtype is not None and dtype not in TOPS:
        raise RuntimeError(f"{name} must be float8_e4m3fn, float8_e5m2 or int8, got {dtype}")
    return dtype or torch.float8_e4m3fn


def _scales_dtype(scales_out: Tensor | None) -> torch.dtype:
    if scales_out is not None and scales_out.dtype not in (torch.float32, torch.float8_e8m0fnu):
        raise RuntimeError(f"scales_out must be float32 or float8_e8m0fnu, got {scales_out.dtype}")
    return torch.float32 if scales_out is None else scales_out.dtype


def _require_static(scale: Tensor, given: Quantized) -> None:
    if scale.dtype != torch.float32 or scale.numel() != 1:
        raise RuntimeError(f"scale must be one float32 element, got {scale.dtype} of shape {tuple(scale.shape)}")
    others = {
        f"block_size={given.get('block_size')}": given.get("block_size") is not None,
        "power_of_two=True": given.get("power_of_two"),
        "scales_out": given.get("scales_out") is not None,
    }
    for other, is_given in others.items():
        if is_given:
            raise ValueError(f"scale replaces the computed scales, so it excludes {other}")
