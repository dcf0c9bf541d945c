"""Writes calls of our own ops back in torch's terms, so that a patched model is judged as the plain one would be."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ..._compat.dispatch import schema_of
from ..._core.activation import Activation, parse_activation
from ..._core.fused import OPERANDS, PRE_STATISTICS, Fused, PoolSteps
from ..._integration.operator import OPERATORS
from ..._runtime.planning import Arguments
from . import calls
from .derived import aten, cast, derive, emit, per_channel, size
from .metadata import Derived, Operand, accumulating, is_float_tensor, is_tensor, results, unfit, value
from .strides import Strides

_GATING = ("gate_activation", "gate_first", "group_size")
_FUSIONS = frozenset({*Fused.__annotations__, *PoolSteps.__annotations__, "weight_offset", "uncentred", *_GATING})
_OVERFLOWING = ("lp_pool", "local_response_norm", "global_response_norm", "normalize", "gated_rms_norm")
_ONLY_IN_PYTHON = ("normalize", "local_response_norm", "lp_pool1d", "lp_pool2d", "lp_pool3d")
_EXPANDABLE = frozenset({*calls.NORMS, *calls.POOLS, "channel_layer_norm", "global_response_norm", "gated_rms_norm"})


def expand(graph: Graph, strides: Strides, skip: Collection[str], only_aten: bool) -> None:
    """A call that torch has no form for stays. So does one of integers, which float arithmetic would round."""
    found = [node for node in graph.nodes if calls.own_op(node) in _EXPANDABLE and calls.own_op(node) not in skip]
    targets = {node.target for node in graph.nodes if found and node.op == "call_function"}
    autocast = any(map(torch.is_autocast_enabled, ("cuda", "cpu"))) or any("autocast" in str(t) for t in targets)
    for node in found:
        arguments = calls.own_arguments(node)
        if arguments is None or not is_float_tensor(arguments["input"]) or unfit(arguments["input"]):
            continue
        is_pair = not is_tensor(node)
        is_taken_apart = all(user.target is operator.getitem for user in node.users)
        if node in strides.pinned or (is_pair and not (arguments.get("return_sum") and is_taken_apart)):
            continue
        try:
            made = _in_torch(str(calls.own_op(node)), arguments, results(node)[0].dtype, autocast, only_aten)
        except (RuntimeError, ValueError, TypeError):
            continue
        known: dict[Operand, Node] = {}
        for old, index in [(user, calls.argument(user, 1)) for user in node.users] if is_pair else [(node, 0)]:
            with graph.inserting_before(node):
                strides.replace(old, emit(made[index], node, known))
            graph.erase_node(old)
        if is_pair:
            graph.erase_node(node)


def _working_dtype(op: str, arguments: Arguments, dtype: torch.dtype, sum_dtype: torch.dtype) -> torch.dtype:
    """torch wants one dtype for all operands. It is half precision only where that rounds no more than our op does."""
    steps = {name for name in (*OPERANDS, *PRE_STATISTICS, "post_scale") if arguments.get(name) is not None}
    steps -= {"pre_add"} if "return_sum" in arguments else set()  # a norm rounds its sum too
    has_arithmetic = bool(steps) or bool(arguments.get("weight_offset")) or op.startswith(_OVERFLOWING)
    if not has_arithmetic and all(value(item).dtype == dtype for item in arguments.values() if is_tensor(item)):
        return dtype
    return torch.promote_types(accumulating(arguments["input"]), torch.promote_types(sum_dtype, dtype))


def _in_torch(
    op: str, arguments: Arguments, dtype: torch.dtype, autocast: bool, only_aten: bool
) -> tuple[Operand, Operand]:
    """The result, and the sum of the prologue."""
    definition, x = OPERATORS[op].definition, arguments["input"]
    for name in set(definition.names) - set(definition.positional) - _FUSIONS:
        if _as_torch_takes(name, arguments[name]) != definition.defaults[name]:
            raise ValueError(f"torch's {op} takes no {name}")
    tensors = {name: item for name, item in arguments.items() if is_tensor(item)}
    sum_dtype = torch.result_type(value(x), value(tensors.get("pre_add", x)))
    wide = _working_dtype(op, arguments, dtype, sum_dtype)
    a: Arguments = arguments | {name: cast(item, wide) for name, item in tensors.items()}

    if (mean := a.get("pre_mean")) is not None:
        a["pre_bias"] = _affine(derive(aten.neg.default, mean), None, a["pre_bias"])
    if (var := a.get("pre_var")) is not None:
        a["pre_mul"] = _affine(derive(aten.rsqrt.default, _affine(var, None, a["pre_eps"])), a["pre_mul"], None)
    s = _affine(_affine(a["input"], None, a.get("pre_bias")), a.get("pre_mul"), a.get("pre_add"))
    s = _affine(s, None, a.get("pre_add_bias"))
    total = cast(s, sum_dtype) if s is not a["input"] and "return_sum" in a else s
    a["input"] = _activated(cast(total, wide), a.get("pre_activation"))
    if a.get("weight_offset"):
        a["weight"] = derive(aten.add.Tensor, a["weight"], a["weight_offset"])
    if a.get("post_mul_offset"):
        a["post_mul"] = derive(aten.add.Tensor, a["post_mul"], a["post_mul_offset"])
    if op == "channel_layer_norm":
        y: Operand = _channel_layer_norm(a)
    elif op == "gated_rms_norm":
        y = _gated_rms_norm(a)
    elif op == "global_response_norm":
        y = _global_response_norm(a["input"], a["weight"], a["bias"], a["eps"])
    else:
        y = _same_op(op, a, only_aten)
    y = _affine(y, a.get("post_scale"), None)
    y = _activated(_affine(y, a.get("post_mul"), a.get("post_add")), a.get("activation"))
    # `derive` cannot see whether autocast will be on at this node, and widen torch's result.
    return derive(aten.to.dtype, y, dtype) if autocast else cast(y, dtype), total


def _same_op(op: str, arguments: Arguments, only_aten: bool) -> Derived:
    """A call of torch's op of this name. An exported program can hold ATen's ops, but no Python function."""
    definition = OPERATORS[op].definition
    given = {name: _as_torch_takes(name, arguments[name]) for name in definition.positional if name != "out"}
    if op in _ONLY_IN_PYTHON:
        if only_aten:
            raise ValueError(f"ATen has no {op}")
        return derive(getattr(F, op), *given.values())
    if op in calls.POOLS:
        for name in given.keys() & {"kernel_size", "stride", "padding", "dilation", "output_size"}:
            sizes = [] if given[name] is None and name == "stride" else given[name]
            given[name] = sizes if isinstance(sizes, (tuple, list)) else [sizes] * int(op[-2])
    overload = getattr(aten, op).default
    given |= {"self": given["input"], "cudnn_enabled": torch.backends.cudnn.enabled}
    y = derive(overload, *(given[each.name] for each in schema_of(overload).arguments if each.name in given))
    return y if is_tensor(y) else derive(operator.getitem, y, 0)


def _as_torch_takes(name: str, item: Any) -> Any:
    """Our schemas spell one number for all dims as a list of one, and no number as an empty list."""
    if name == "normalized_shape" or not isinstance(item, (tuple, list)) or len(item) > 1:
        return item
    return item[0] if item else None


def _affine(x: Operand, factor: Operand | None, term: Operand | None) -> Operand:
    x = x if factor is None else derive(aten.mul.Tensor, x, factor)
    return x if term is None else derive(aten.add.Tensor, x, term)


def _activated(x: Operand, activation: Activation) -> Operand:
    name, parameters = parse_activation(activation)
    if name == "gelu_tanh":
        return derive(aten.gelu.default, x, approximate="tanh")
    return x if name is None else derive(getattr(aten, name).default, x, *parameters)


def _channel_layer_norm(a: Arguments) -> Derived:
    rows, shape = derive(aten.movedim.int, a["input"], 1, -1), [size(a["input"], 1)]
    if a["uncentred"]:
        y = _affine(derive(aten.rms_norm.default, rows, shape, a["weight"], a["eps"]), None, a["bias"])
    else:
        y = derive(aten.layer_norm.default, rows, shape, a["weight"], a["bias"], a["eps"])
    return derive(aten.movedim.int, y, -1, 1)


def _gated_rms_norm(a: Arguments) -> Operand:
    x, gate, group = a["input"], _activated(a["gate"], a["gate_activation"]), a["group_size"]
    x = _affine(x, gate if a["gate_first"] else None, None)
    if group is None:
        y: Operand = derive(aten.rms_norm.default, x, [size(x, -1)], a["weight"], a["eps"])
    else:
        y = derive(aten.rms_norm.default, derive(aten.unflatten.int, x, -1, [-1, group]), [group], None, a["eps"])
        y = _affine(derive(aten.flatten.using_ints, y, -2), a["weight"], None)
    return _affine(y, None if a["gate_first"] else gate, None)


def _global_response_norm(x: Operand, weight: Operand | None, bias: Operand | None, eps: float) -> Derived:
    rank = value(x).dim()
    weight, bias = (None if vector is None else per_channel(vector, rank) for vector in (weight, bias))
    energy = derive(aten.linalg_vector_norm.default, x, 2, list(range(2, rank)), True)
    gain = derive(aten.div.Tensor, energy, derive(aten.add.Tensor, derive(aten.mean.dim, energy, [1], True), eps))
    return derive(aten.add.Tensor, _affine(derive(aten.mul.Tensor, x, gain), weight, bias), x)
