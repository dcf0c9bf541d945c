"""The bytes that a call must move. They follow from the call and the device alone, so no plan can move its own bar."""

from __future__ import annotations

import math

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
    arguments, x = request.arguments, next(iter(request.given.values()))
    shape, sample = x.shape, math.prod(x.shape[1:])
    # Channels that lie side by side share their cache lines, so their reductions are read as one.
    side_by_side = len(shape) > 1 and x.strides[1] == 1
    match request.op:
        case "layer_norm" | "rms_norm":
            trailing = arguments["normalized_shape"]
            return trailing if isinstance(trailing, int) else math.prod(trailing)
        case "channel_layer_norm":
            return shape[1]
        case "global_response_norm":
            return sample
        case "group_norm":
            return sample if side_by_side else sample // arguments["num_groups"]
        case "instance_norm" if arguments["use_input_stats"]:
            return sample if side_by_side else sample // shape[1]
        case "batch_norm" if arguments["training"]:
            return x.numel if side_by_side else x.numel // shape[1]
        case "mean_variance_norm" | "normalize" | "softmax" if shape:
            dims = arguments.get("dims", arguments.get("dim"))
            if dims is None:  # torch's choice for softmax; normalize then takes them all
                dims = int(len(shape) not in (1, 3)) if request.op == "softmax" else range(len(shape))
            reduced = {dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims)}
            return math.prod(shape[dim] for dim in reduced | ({1} if side_by_side else set()))
    return 0
