"""vLLM's and FlashInfer's own fused norm kernels, for the workloads that one of them computes whole.

Several overwrite their input or their residual, and so each runs on `own_arguments`.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from tritonops._ops.norm.fusions import rms_eps
from tritonops._runtime.planning import Arguments
from tritonops._tuning.timing import duplicate
from tritonops._tuning.workloads import TensorSpec, Workload

from .._results.records import FLASHINFER, LABELS, VLLM
from .eager import Formula, NotApplicable

PACKAGES = {VLLM: "vllm", FLASHINFER: "flashinfer"}

_RESIDUAL = ("pre_add", "return_sum")


def build(name: str, workload: Workload) -> Formula:
    """Takes `own_arguments`. Raises `NotApplicable` where the server has no one kernel for the call."""
    adapt = _ADAPTERS[name].get(workload.op)
    function = adapt(workload) if adapt else None
    if function is None:
        raise NotApplicable(f"{LABELS[name]} has no kernel for {workload.op} with these arguments")
    return function


def own_arguments(workload: Workload, arguments: Arguments) -> Arguments:
    """Copies that a kernel may overwrite, and beside them what a server keeps from call to call, which is not timed."""
    own: Arguments = {
        name: duplicate(value) if isinstance(value, Tensor) else value for name, value in arguments.items()
    }
    return own | _rotary_operands(**own) if workload.op == "rotary_rms_norm" else own


def _is_plain(workload: Workload, *options: Collection[str]) -> bool:
    """Dense rows, a weight and perhaps a residual of their dtype, and no other arguments than `options`."""
    input, args = workload.input, workload.args
    like = {"weight": input.shape[-1:]} | ({"pre_add": input.shape} if "pre_add" in args else {})
    return (
        input == TensorSpec(input.shape, input.dtype)
        and all(args.get(name) == TensorSpec(shape, input.dtype) for name, shape in like.items())
        and args.keys() <= {"weight", "eps", "normalized_shape"}.union(*options)
        and ("pre_add" in args) == bool(args.get("return_sum"))
    )


def _by_rows(workload: Workload, kernel: Formula) -> Formula:
    """`kernel(x, weight, eps, residual, **others)` takes matrices, and returns all the results but the sum."""
    shapes = [view.shape for view in workload.request().results]

    def call(input: Tensor, weight: Tensor, eps: float | None = None, pre_add: Any = None, **others: Any) -> Any:
        x, residual = (t if t is None else t.view(-1, input.shape[-1]) for t in (input, pre_add))
        y, *scales = kernel(x, weight, rms_eps(eps, input.dtype), residual, **others)
        scales = scales if "scale" in others else [each.view(shapes[1]) for each in scales]
        results = (y.view(input.shape), *scales, *[pre_add] * (pre_add is not None))
        return results if len(results) > 1 else results[0]

    return call


def _vllm_rms_norm(workload: Workload) -> Formula | None:
    if not _is_plain(workload, _RESIDUAL):
        return None
    ops = importlib.import_module("vllm._custom_ops")

    def kernel(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, **_: Any) -> list[Tensor]:
        if residual is not None:
            ops.fused_add_rms_norm(x, residual, weight, eps)
            return [x]
        ops.rms_norm(y := torch.empty_like(x), x, weight, eps)
        return [y]

    return _by_rows(workload, kernel)


def _vllm_quantized(workload: Workload) -> Formula | None:
    block, dtype = workload.args.get("block_size"), workload.args.get("out_dtype") or torch.float8_e4m3fn
    dtypes = [torch.float8_e4m3fn] + [torch.int8] * ("scale" not in workload.args)
    if not _is_plain(workload, _RESIDUAL, ("out_dtype", "scale", "block_size")) or dtype not in dtypes:
        return None
    if block is not None and (block not in (64, 128) or workload.input.shape[-1] % block):
        return None
    ops = importlib.import_module("vllm._custom_ops")

    def kernel(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: Any = None, **_: Any) -> Any:
        if block is not None:
            return ops.rms_norm_per_block_quant(x, weight, eps, dtype, [1, block], residual=residual)
        if scale is None:
            return ops.rms_norm_dynamic_per_token_quant(x, weight, eps, dtype, residual=residual)
        q, static = torch.empty_like(x, dtype=dtype), torch.ops._C
        if residual is None:
            static.rms_norm_static_fp8_quant(q, x, weight, scale, eps)
        else:
            static.fused_add_rms_norm_static_fp8_quant(q, x, residual, weight, scale, eps)
        return q, scale

    return _by_rows(workload, kernel)


def _vllm_gated(workload: Workload) -> Formula | None:
    args = workload.args
    if not args.get("weight") or not args.keys() <= {"gate", "weight", "eps", "gate_first", "group_size"}:
        return None
    kernel = importlib.import_module("vllm.model_executor.layers.mamba.ops.layernorm_gated").rms_norm_gated
    eps = rms_eps(args.get("eps"), workload.input.dtype)
    options = eps, args.get("group_size"), not args.get("gate_first")
    return lambda input, gate, weight, **_: kernel(input, weight, None, gate, *options)


def _vllm_rotary(workload: Workload) -> Formula | None:
    """For [tokens, heads, width], which may lie in a packed qkv. The last head is taken for k, and the others for q."""
    input, args = workload.input, workload.args
    if len(input.shape) < 3 or not args["weight"] or args.keys() & {"out", "out_dtype"}:
        return None
    *tokens, heads, width = input.shape
    by_token = all(
        args[name].shape[-2:-1] == (1,) and _rows(args[name]) == math.prod(tokens) for name in ("cos", "sin")
    )
    if not by_token or args["weight"].shape not in ((width,), (heads, width)) or input.view.strides[-2:] != (width, 1):
        return None
    kernel = importlib.import_module("vllm._custom_ops").fused_qk_norm_rope
    eps, is_neox = rms_eps(args.get("eps"), workload.input.dtype), not args.get("interleaved")

    def call(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, cache: Tensor, positions: Tensor, **_: Any) -> Tensor:
        counts = heads - 1, 1, qkv.shape[1] - heads
        kernel(qkv.flatten(1), *counts, width, eps, q_weight, k_weight, cache, is_neox, positions)
        return qkv[:, :heads].view(input.shape)

    return call


def _rows(spec: TensorSpec) -> int:
    return math.prod(spec.shape[:-1])


def _rotary_operands(
    input: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, weight_offset: float = 0.0, rotary_dim: int | None = None,
    interleaved: bool = False, **_: Any,
) -> Arguments:  # fmt: skip
    """As vLLM takes them. It has one angle for a pair and one weight for all of q, so the values are first made so."""
    heads, width = input.shape[-2:]
    if cos.shape[-1] == (size := rotary_dim or width):
        halves = [(t[..., ::2], t[..., 1::2]) if interleaved else t.chunk(2, -1) for t in (cos, sin)]
        cos, sin = (second.copy_(first) for first, second in halves)
    if weight.dim() == 2:
        weight[1:-1] = weight[0]
    weights = (weight + weight_offset).to(input.dtype).view(-1, width)
    rows = input.flatten(0, -3)
    qkv = rows.new_zeros(len(rows), max(heads, rows.stride(0) // width), width)
    qkv[:, :heads] = rows
    cache, positions = (
        torch.cat([cos, sin], -1).to(input.dtype).view(-1, size),
        torch.arange(len(rows), device=cos.device),
    )
    return {"qkv": qkv, "q_weight": weights[0], "k_weight": weights[-1], "cache": cache, "positions": positions}


def _flashinfer_rms_norm(workload: Workload) -> Formula | None:
    offset = workload.args.get("weight_offset", 0)
    if not _is_plain(workload, _RESIDUAL, ["weight_offset"]) or offset not in (0, 1):
        return None
    norm, prefix = importlib.import_module("flashinfer.norm"), "gemma_" if offset else ""
    alone, adding = getattr(norm, f"{prefix}rmsnorm"), getattr(norm, f"{prefix}fused_add_rmsnorm")

    def kernel(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, **_: Any) -> list[Tensor]:
        if residual is None:
            return [alone(x, weight, eps)]
        adding(x, residual, weight, eps)
        return [x]

    return _by_rows(workload, kernel)


def _flashinfer_quantized(workload: Workload) -> Formula | None:
    dtype = workload.args.get("out_dtype") or torch.float8_e4m3fn
    if (
        not _is_plain(workload, _RESIDUAL, ("out_dtype", "scale"))
        or "scale" not in workload.args
        or dtype == torch.int8
    ):
        return None
    norm = importlib.import_module("flashinfer.norm")

    def kernel(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: Tensor, **_: Any) -> Any:
        q = torch.empty_like(x, dtype=dtype)
        if residual is None:
            norm.rmsnorm_quant(q, x, weight, scale, eps)
        else:
            norm.fused_add_rmsnorm_quant(q, x, residual, weight, scale, eps)
        return q, scale

    return _by_rows(workload, kernel)


_ADAPTERS = {
    VLLM: {
        "rms_norm": _vllm_rms_norm,
        "quantized_rms_norm": _vllm_quantized,
        "gated_rms_norm": _vllm_gated,
        "rotary_rms_norm": _vllm_rotary,
    },
    FLASHINFER: {"rms_norm": _flashinfer_rms_norm, "quantized_rms_norm": _flashinfer_quantized},
}
