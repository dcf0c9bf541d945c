"""The bytes that a call must move. They follow from the call and the device alone, so no plan can move its own bar."""

from __future__ import annotations

import math

from tritonops._integration.operator import OPERATORS
from tritonops._runtime.planning import Request

# The result passes through L2 as well, and a line is held in both its halves.
_SHARE_OF_L2 = 1 / 5


def floor_bytes(request: Request, l2_bytes: int) -> int:
    """Each operand read once and each result written once, and the input again if L2 cannot hold one reduction."""
    first = next(iter(request.given.values()))
    reduction = min(_reduced_elements(request) * first.dtype.itemsize, first.nbytes)
    return request.bytes_moved() + (first.nbytes if reduction >= _SHARE_OF_L2 * l2_bytes else 0)


def _reduced_elements(request: Request) -> int:
    """How many must be seen before the first of them can be normalized."""
    definition, x = OPERATORS[request.op].definition, next(iter(request.given.values()))
    sharding, arguments = definition.facts.sharding, request.arguments
    is_windowed = definition.family(arguments) == "pooling" or request.op == "local_response_norm"
    if sharding is None or is_windowed or request.results[0].shape != x.shape:
        return 0
    reduced = set(sharding.spans(arguments, len(x.shape)))  # what cannot be split over devices
    # Channels that lie side by side share their cache lines, so their reductions are read as one.
    if reduced and len(x.shape) > 1 and x.strides[1] == 1:
        return math.prod(x.shape[dim] for dim in reduced | {1})
    return math.prod(x.shape[dim] for dim in reduced) // arguments.get("num_groups", 1)
