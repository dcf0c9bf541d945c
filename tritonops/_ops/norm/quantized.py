"""Norms of the last dim whose result is quantized to four or eight bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from ..._core.fused import PROLOGUE
from ..._core.geometry import dense_strides
from ..._core.quantized import (
    BLOCK_SIZES,
    E4M3,
    FLOAT4,
    MX_BLOCK,
    NVFP4_BLOCK,
    TOPS,
    Format,
    GatedQuantized,
    Quantized,
    given_scale,
    swizzled_sizes,
)
from ..._core.schedule import Problem
from ..._integration.definition import Facts, Sharding
from ..._integration.operator import operator
from ..._kernels.norm.last_steps.quantization import Quantization
from ..._kernels.norm.shared.formula import Formula
from ..._reference import norms as reference
from ..._reference.quantization import divisors, scales_of, swizzled
from ..._runtime.planning import Arguments, Call, Views
from ..checks import contiguous, require_rank, require_shape
from .fusions import Fusions, gate_role, over_rows, parameters, rms_formula


def _traced(arguments: Arguments, op: Callable[[Arguments], Any]) -> Any:
    """The overloads that take `scale` compute no scales, so NVFP4's goes to the op by its other name."""
    is_moved = arguments["block_size"] == NVFP4_BLOCK and arguments["global_scale"] is None
    return op({**arguments, "scale": None, "global_scale": arguments["scale"]} if is_moved else arguments)


# Swizzled scales mix their rows, and so cannot be sharded.
_SHARDING = Sharding(lambda given, rank: range(rank) if given["swizzled"] else [rank - 1])
_FACTS = Facts("row norms", _SHARDING, traced=_traced, by_rows=True)


@operator(_FACTS)
def quantized_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    **keywords: Unpack[GatedQuantized],
) -> Call:
    """`rms_norm` over the last dim, with fusions, as `(q, scales)` of which `q * scales` stands for the result.

    `q` is float8_e4m3fn, or by `out_dtype` float8_e5m2, int8 or float4_e2m1fn_x2. There is a scale for each row,
    or for each `block_size` elements of it, or the one `scale` that is given. float4 in blocks of 16 is NVFP4, where
    `scale` multiplies the blocks' own. `swizzled` lays the scales out for Blackwell's block-scaled products.
    A block's largest magnitude counts as at least `amax_floor`, by default 1e-10.
    With a `gate` the norm is `gated_rms_norm`, without groups.
    """
    quantizer = _Quantizer(input, keywords)
    require_shape(input.shape[-1:], weight=weight)
    formula = rms_formula(weight, weight_offset, eps, quantizer.fused.dtype)
    if (gate := keywords.get("gate")) is None:
        return quantizer.call(formula, lambda s: reference.rms_norm(s, 1, weight, formula.eps, weight_offset))
    activation, first = keywords["gate_activation"], keywords["gate_first"]
    for name in PROLOGUE if first else ("pre_mul", "post_mul"):
        if keywords.get(name) is not None:
            raise ValueError(f"a gate with gate_first={first} excludes {name}")

    def gated(s: Tensor) -> Tensor:
        scale = weight.to(s.dtype) + weight_offset if weight is not None and weight_offset else weight
        return reference.gated_rms_norm(s, gate, scale, formula.eps, activation, first, groups=1)

    return quantizer.call(replace(formula, gate_activation=activation), gated, gate_role(input, gate, first))


@operator(_FACTS)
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
        self._shape, self._format, self._scale = input.shape, Format.of(given), given_scale(given)
        _require_format(self._format, given, input.shape[-1])
        if self._scale is not None:
            _require_scale(self._scale, self._format, given)

    def call(self, formula: Formula, norm: Callable[[Tensor], Tensor], gate: str | None = None) -> Call:
        """`gate` is the role of that operand, if it is given."""
        format, (*rows, width) = self._format, self._shape
        scales = [] if format.scales_dtype is None else [contiguous(self._scales_shape, format.scales_dtype)]

        def lower(views: Views) -> Problem:
            operands = self.fused.operands(views, before_sum=1 + len(scales))
            operands |= parameters(views, [len(rows)])
            operands |= {gate: views["gate"]} if gate else {}
            operands["y"] = replace(operands["y"], dtype=torch.int8)
            if scale := views.get("scale") or views.get("global_scale"):
                operands["static_scale"] = replace(scale, shape=(), strides=())
            flat = views["result1"] if format.swizzled else None
            if flat:  # the kernel finds a scale's place from its row's number, which these strides give
                strides = (*dense_strides(rows), 0)
                operands["scales"] = replace(flat, dtype=torch.uint8, shape=(*rows, 1), strides=strides)
            elif scales:
                is_float32 = format.scales_dtype == torch.float32
                operands["scales"] = views["result1"] if is_float32 else replace(views["result1"], dtype=torch.uint8)
            is_one_block = format.block and format.block >= width and not (format.swizzled or format.is_nvfp4)
            step = Quantization(replace(format, block=None) if is_one_block else format, math.prod(rows), flat)
            whole = replace(self.fused.formula(formula), last_step=step)
            # Unlike the prologue's sum, a product with the gate is not rounded.
            return over_rows(operands, replace(whole, sum_dtype=None) if gate == "pre_mul" else whole)

        def compute(dtype: torch.dtype) -> list[Tensor]:
            y, *sums = unquantized.reference(dtype)
            if not scales:
                return [y / divisors(y, format, None, self._scale), *sums]
            found = scales_of(y, format, self._scale)
            return [y / divisors(y, format, found, self._scale), swizzled(found) if format.swizzled else found, *sums]

        q = contiguous((*rows, width // 2 if format.dtype == FLOAT4 else width), format.dtype)
        unquantized = self.fused.call(contiguous(self._shape, format.dtype), lower, norm)
        results = [q, *scales, *unquantized.results[1:]]
        return replace(unquantized, results=results, reference=compute, operands=("scale",) * format.is_nvfp4)

    @property
    def _scales_shape(self) -> tuple[int, ...]:
        *rows, width = self._shape
        blocks = self._format.blocks(width)
        return (math.prod(swizzled_sizes(math.prod(rows), blocks)),) if self._format.swizzled else (*rows, blocks)


def _require_format(format: Format, given: Quantized, width: int) -> None:
    dtype, block, scales_out = format.dtype, format.block, given.get("scales_out")
    if dtype not in TOPS:
        name = "out_dtype" if given.get("out") is None else "out"
        raise RuntimeError(f"{name} must be float8_e4m3fn, float8_e5m2, int8 or float4_e2m1fn_x2, got {dtype}")
    if block is not None and block not in BLOCK_SIZES:
        raise ValueError(f"block_size must be None or one of {BLOCK_SIZES}, got {block}")
    if format.is_nvfp4 and dtype != FLOAT4:
        raise ValueError(f"block_size={block} is NVFP4, and needs out_dtype=torch.float4_e2m1fn_x2, got {dtype}")
    if format.is_nvfp4 and format.power_of_two:
        raise ValueError(f"block_size={block} is NVFP4, whose scales are {E4M3}, so it excludes power_of_two=True")
    if format.swizzled and (block not in (NVFP4_BLOCK, MX_BLOCK) or dtype == torch.int8):
        raise ValueError(
            f"swizzled=True needs float8 or float4 in blocks of 32, or NVFP4, got {dtype} and block_size={block}"
        )
    if (dtype == FLOAT4 or format.swizzled) and width % (block or 2) != 0:
        whole = f"block_size={block}" if block else "2"
        raise ValueError(f"for float4 or swizzled scales, input's last size must be a multiple of {whole}, got {width}")
    if (floor := given.get("amax_floor")) is not None:
        if not 0 <= floor < math.inf:
            raise ValueError(f"amax_floor must be finite and not negative, got {floor}")
        if format.is_nvfp4 or format.scales_dtype is None:
            raise ValueError(f"amax_floor={floor} needs computed scales, and NVFP4 has a floor of its own")
    if scales_out is not None and format.scales_dtype not in (None, scales_out.dtype):
        wanted = format.scales_dtype if format.is_nvfp4 or format.swizzled else "float32 or float8_e8m0fnu"
        raise RuntimeError(f"scales_out must be {wanted}, got {scales_out.dtype}")


def _require_scale(scale: Tensor, format: Format, given: Quantized) -> None:
    if scale.dtype != torch.float32 or scale.numel() != 1:
        raise RuntimeError(f"scale must be one float32 element, got {scale.dtype} of shape {tuple(scale.shape)}")
    if given.get("global_scale") is not None and (given.get("scale") is not None or not format.is_nvfp4):
        raise ValueError(f"global_scale is NVFP4's scale, so it needs block_size={NVFP4_BLOCK} and excludes scale")
    others = {
        f"block_size={given.get('block_size')}": given.get("block_size") is not None,
        "power_of_two=True": given.get("power_of_two"),
        "scales_out": given.get("scales_out") is not None,
    }
    for other, is_given in others.items():
        if is_given and not format.is_nvfp4:
            raise ValueError(f"scale replaces the computed scales, so it excludes {other}")
