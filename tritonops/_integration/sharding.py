"""Tells DTensor along which dims each op can run shard by shard.

An input that is sharded along a dim that its op reduces is redistributed first, as for torch's own ops.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from .._compat.dispatch import schema_of
from .._compat.dtensor import register_sharding
from .._core.geometry import cdiv
from .definition import Sharding
from .registration import CustomOp

_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def register(op: CustomOp) -> None:
    if sharding := op.definition.facts.sharding:
        for overload in op.overloads:
            if not schema_of(overload).is_mutable:
                register_sharding(overload, functools.partial(_placements, op, sharding, overload))


def _is_tensor(field: Any) -> bool:
    return hasattr(field, "placements")  # DTensor passes a description in each tensor's place


def _placements(op: CustomOp, sharding: Sharding, overload: Any, *fields: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    """For one dim of the mesh: the placements of the results, and those of the arguments."""
    from torch.distributed.tensor import Replicate, Shard  # too slow to import up front

    arguments, schema = op.arguments(overload, fields), schema_of(overload)
    yield [Replicate()] * len(schema.returns), [Replicate() if _is_tensor(field) else None for field in fields]

    input = arguments["input"]
    shape = tuple(input.shape)
    if _is_tensor(arguments.get("other")):
        shape = tuple(torch.broadcast_shapes(shape, arguments["other"].shape))
    spanned = set(sharding.spans(arguments, len(shape)))

    def placement(name: str, field: Any, dim: int) -> Any:
        if not _is_tensor(field):
            return None
        if name in ("scale", "global_scale"):  # one value for the whole tensor
            return Replicate()
        if sharding.by_channel and name in _PARAMETERS:
            return Shard(0) if dim == 1 else Replicate()
        own = dim - len(shape) + len(field.shape)
        return Shard(own) if own >= 0 and field.shape[own] == shape[dim] else Replicate()

    for dim in sorted(set(range(len(shape))) - spanned):
        leaves_a_rank_empty = (cdiv(shape[dim], n) * (n - 1) >= shape[dim] for n in input.mesh.shape)
        if sharding.needs_channels and dim + 1 in spanned and any(leaves_a_rank_empty):
            continue
        dropped = 0 if arguments.get("keepdim", True) else sum(d < dim for d in spanned)
        inputs = [placement(known.name, field, dim) for known, field in zip(schema.arguments, fields, strict=False)]
        yield [Shard(dim - dropped)] * len(schema.returns), inputs
