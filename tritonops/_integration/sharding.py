"""Tells DTensor along which dims each op can run shard by shard. Importing this module registers the rules.

An input that is sharded along a dim that its op reduces is redistributed first, as for torch's own ops.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from .._compat import register_sharding, schema_of
from .._ops.checks import dimensions
from .._runtime.planning import Arguments
from .operator import OPERATORS

_POOL = re.compile(r"(?:adaptive_)?(?:max|avg|lp)_pool(\d)d")
_BY_CHANNEL = ("group_norm", "instance_norm", "batch_norm", "channel_layer_norm", "global_response_norm")
_OTHERS = (
    "layer_norm", "rms_norm", "mean_variance_norm", "moments", "normalize", "softmax", "local_response_norm",
    "standardize", "add", "mul", "activate",
)  # fmt: skip
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def _reduced(op: str, arguments: Arguments, rank: int) -> set[int]:
    """The dims of the input along which one result depends on several elements."""
    positions = set(range(2, rank))
    if pool := _POOL.fullmatch(op):
        return set(range(rank - int(pool[1]), rank))
    match op:
        case "layer_norm" | "rms_norm":
            return set(range(rank - len(arguments["normalized_shape"]), rank))
        case "group_norm" | "global_response_norm":
            return {1, *positions}
        case "channel_layer_norm":
            return {1}
        case "instance_norm":
            return positions if arguments["use_input_stats"] else set()
        case "batch_norm":
            return {0, *positions} if arguments["training"] else set()
        case "mean_variance_norm" | "moments":
            return set(dimensions("dims", arguments["dims"], rank))
        case "normalize" | "softmax":
            return set(dimensions("dim", arguments["dim"], rank))
        case "local_response_norm":
            return {"channels": {1}, "width": {rank - 1}, "plane": {rank - 2, rank - 1}}[arguments["region"]]
    return set()


def _is_tensor(field: Any) -> bool:
    return hasattr(field, "placements")  # DTensor passes a description in each tensor's place


def _strategies(op: str, overload: Any, *fields: Any) -> Iterator[tuple[list[Placement], list[Placement | None]]]:
    """For one dim of the mesh: the placements of the results, and those of the arguments."""
    arguments = OPERATORS[op].custom_op.arguments(overload, fields)
    names = [parameter.name for parameter in schema_of(overload).arguments]
    results = len(schema_of(overload).returns)
    yield [Replicate()] * results, [Replicate() if _is_tensor(field) else None for field in fields]

    shape = tuple(arguments["input"].shape)
    if op in ("add", "mul") and _is_tensor(arguments["other"]):
        shape = tuple(torch.broadcast_shapes(shape, arguments["other"].shape))
    reduced = _reduced(op, arguments, len(shape))

    def placement(name: str, field: Any, dim: int) -> Placement | None:
        if not _is_tensor(field):
            return None
        if op in _BY_CHANNEL and name in _PARAMETERS:
            return Shard(0) if dim == 1 else Replicate()
        own = dim - len(shape) + len(field.shape)
        return Shard(own) if own >= 0 and field.shape[own] == shape[dim] else Replicate()

    for dim in sorted(set(range(len(shape))) - reduced):
        dropped = sum(d < dim for d in reduced) if op == "moments" and not arguments["keepdim"] else 0
        inputs = [placement(name, field, dim) for name, field in zip(names, fields, strict=False)]
        yield [Shard(dim - dropped)] * results, inputs


def _listed(op: str, overload: Any, *fields: Any) -> list[Any]:
    return list(_strategies(op, overload, *fields))


for _op in OPERATORS:
    if _op in (*_BY_CHANNEL, *_OTHERS) or _POOL.fullmatch(_op):
        _packet = getattr(torch.ops.tritonops, _op)
        for _name in _packet.overloads():
            if not _name.endswith("into"):
                _overload = getattr(_packet, _name)
                register_sharding(_overload, functools.partial(_listed, _op, _overload))
