"""Writes calls of our own ops back in torch's terms, so that a patched model is judged as the plain one would be."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from .._core.activation import Activation, parse_activation
from .._core.fused import Fused
from .._integration.operator import OPERATORS
from .._runtime.planning import Arguments
from . import cores, nodes
from .values import Derived, accumulating, aten, cast, derive, emit, per_channel, same_layout, size, unfit, value

_GATING = ("gate_activation", "gate_first", "group_size")
_FUSIONS = frozenset({*Fused.__annotations__, "pre_activation", "weight_offset", "uncentred", *_GATING})
_OVERFLOWING = ("lp_pool", "local_response_norm", "global_response_norm", "normalize", "gated_rms_norm")


def expand(graph: Graph, ops: Collection[str]) -> set[Node]:
    """A call that torch has no form for stays. Returns the new nodes whose strides differ from those they replace."""
    loose = set()
    calls = (str(node.target) for node in graph.nodes if node.op == "call_function")
    autocast = any(map(torch.is_autocast_enabled, ("cuda", "cpu"))) or any("autocast" in call for call in calls)
    for node in list(graph.nodes):
        op, arguments = nodes.own_op(node), cores.own_arguments(node)
        if op is None or op not in ops or arguments is None or unfit(arguments["input"]):
            continue
        is_pair = not isinstance(value(node), Tensor)
        if is_pair and not (
            arguments.get("return_sum") and all(user.target is operator.getitem for user in node.users)
        ):
            continue
        try:
            results = _in_torch(op, arguments, (value(node)[0] if is_pair else value(node)).dtype, autocast)
        except (RuntimeError, ValueError, TypeError):
            continue
        made: dict[Any, Node] = {}
        for old, index in [(user, user.args[1]) for user in node.users] if is_pair else [(node, 0)]:
            with graph.inserting_before(node):
                new = emit(results[index], node, made)
            if not same_layout(new, old):
                loose.add(new)
            new.meta = old.meta
            old.replace_all_uses_with(new)
            graph.erase_node(old)
        if is_pair:
            graph.erase_node(node)
    return loose


def _in_torch(op: str, arguments: Arguments, dtype: torch.dtype, autocast: bool) -> tuple[Any, Any]:
    """The result, and the sum of the prologue."""
    definition, x = OPERATORS[op].definition, arguments["input"]
    for name in set(definition.names) - set(definition.positional) - _FUSIONS:
        if arguments[name] != definition.defaults[name]:
            raise ValueError(f"torch's {op} takes no {name}")
    tensors = {name: item for name, item in arguments.items() if isinstance(value(item), Tensor)}
    sum_dtype = torch.result_type(value(x), value(tensors.get("pre_add", x)))
    # torch wants one dtype for all operands, and some of its ops overflow in half precision.
    is_plain = not op.startswith(_OVERFLOWING) and all(value(item).dtype == dtype for item in tensors.values())
    wide = dtype if is_plain else torch.promote_types(accumulating(x), sum_dtype)
    a = arguments | {name: cast(item, wide) for name, item in tensors.items()}

    s = _affine(_affine(a["input"], None, a.get("pre_bias")), a.get("pre_mul"), a.get("pre_add"))
    total = cast(s, sum_dtype) if s is not a["input"] and "return_sum" in a else s
    a["input"] = _activated(cast(total, wide), a.get("pre_activation"))
    if a.get("weight_offset"):
        a["weight"] = derive(aten.add.Tensor, a["weight"], a["weight_offset"])
    if a.get("post_mul_offset"):
        a["post_mul"] = derive(aten.add.Tensor, a["post_mul"], a["post_mul_offset"])
    if op == "channel_layer_norm":
        y = _channel_layer_norm(a)
    elif op == "gated_rms_norm":
        y = _gated_rms_norm(a)
    elif op == "global_response_norm":
        y = _global_response_norm(a["input"], arguments["weight"], arguments["bias"], a["eps"])
    else:
        positional = [_as_torch_takes(name, a[name]) for name in definition.positional if name != "out"]
        y = derive(definition.replaces, *positional)
    y = _activated(_affine(y, a.get("post_mul"), a.get("post_add")), a.get("activation"))
    # `derive` cannot see whether autocast will be on at this node, and widen torch's result.
    return derive(aten.to.dtype, y, dtype) if autocast else cast(y, dtype), total


def _as_torch_takes(name: str, item: Any) -> Any:
    """Our schemas spell one number for all dims as a list of one, and no number as an empty list."""
    if name == "normalized_shape" or not isinstance(item, (tuple, list)) or len(item) > 1:
        return item
    return item[0] if item else None


def _affine(x: Any, factor: Any, term: Any) -> Any:
    x = x if factor is None else derive(aten.mul.Tensor, x, factor)
    return x if term is None else derive(aten.add.Tensor, x, term)


def _activated(x: Any, activation: Activation) -> Any:
    name, parameters = parse_activation(activation)
    if name == "gelu_tanh":
        return derive(aten.gelu.default, x, approximate="tanh")
    return x if name is None else derive(getattr(aten, name).default, x, *parameters)


def _channel_layer_norm(a: Arguments) -> Derived:
    rows, shape = derive(aten.movedim.int, a["input"], 1, -1), [size(a["input"], 1)]
    if a["uncentred"]:
        y = _affine(derive(F.rms_norm, rows, shape, a["weight"], a["eps"]), None, a["bias"])
    else:
        y = derive(F.layer_norm, rows, shape, a["weight"], a["bias"], a["eps"])
    return derive(aten.movedim.int, y, -1, 1)


def _gated_rms_norm(a: Arguments) -> Any:
    x, gate, group = a["input"], _activated(a["gate"], a["gate_activation"]), a["group_size"]
    x = _affine(x, gate if a["gate_first"] else None, None)
    if group is None:
        y = derive(F.rms_norm, x, [size(x, -1)], a["weight"], a["eps"])
    else:
        y = derive(F.rms_norm, derive(aten.unflatten.int, x, -1, [-1, group]), [group], None, a["eps"])
        y = _affine(derive(aten.flatten.using_ints, y, -2), a["weight"], None)
    return _affine(y, None if a["gate_first"] else gate, None)


def _global_response_norm(x: Any, weight: Any, bias: Any, eps: float) -> Derived:
    rank = value(x).dim()
    weight, bias = (None if vector is None else per_channel(vector, rank) for vector in (weight, bias))
    energy = derive(aten.linalg_vector_norm.default, x, 2, list(range(2, rank)), True)
    gain = derive(aten.div.Tensor, energy, derive(aten.add.Tensor, derive(aten.mean.dim, energy, [1], True), eps))
    return derive(aten.add.Tensor, _affine(derive(aten.mul.Tensor, x, gain), weight, bias), x)
