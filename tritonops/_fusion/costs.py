"""What the rule believes about single kernels, ours and Inductor's.

Costs are in bytes: those that a copy would move in the same time. They depend far less on the GPU than times do.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch.fx.experimental.symbolic_shapes import has_free_symbols

from .chains import Chain
from .layouts import Layouts
from .values import numel, sizes, value

LAUNCH = 5_000_000
# Taking an op has to gain more than its call costs the host, and more than these beliefs may be wrong by.
CALL = 6_000_000
DOUBT = 0.05
STRAY = 3  # times its size, for an operand that lies otherwise than the input

_ON_CHIP = 16384  # elements of a reduction that one program holds
_UNROLLED = 25  # taps of a window; Inductor has no fast kernel for more


class Work(NamedTuple):
    """The kernels that reduce."""

    launches: int = 1
    least: float = 0.0  # where instructions or scattered loads limit them, and not bytes
    apart: bool = False  # whatever uses their result is another pass over the input


def reduced_dims(core: Chain) -> list[int] | None:
    """None for an op that reduces nothing, or only windows."""
    arguments, rank = core.arguments, value(core.input).dim()
    match core.op:
        case "layer_norm" | "rms_norm":
            return list(range(rank - len(value(arguments["normalized_shape"])), rank))
        case "channel_layer_norm":
            return [1]
        case "normalize":
            dims = value(arguments["dim"])
            return [d % max(rank, 1) for d in ([dims] if isinstance(dims, int) else dims or range(rank))]
        case "batch_norm":
            return [0, *range(2, rank)] if arguments["training"] else None
        case "instance_norm" if not arguments["use_input_stats"]:
            return None
        case "group_norm" | "instance_norm" | "global_response_norm":
            return list(range(2, rank))
    if core.op.startswith("adaptive") and all(n == 1 for n in sizes(_first(core))[2:]):
        return list(range(rank - int(core.op[-2]), rank))
    return None


def _first(core: Chain) -> Any:
    result = value(core.root)
    return result[0] if isinstance(result, (tuple, list)) else result


class Reduction(NamedTuple):
    elements: int
    length: int  # of each reduction
    along_memory: bool  # it includes the innermost dim
    is_long: bool

    @classmethod
    def of(cls, x: Any, dims: list[int], layouts: Layouts, channels: int = 1) -> Reduction:
        """`channels` of dim 1 share a reduction too."""
        shape = sizes(x) or [1]
        length = channels * math.prod(shape[d] for d in dims)
        # Sizes that change may grow, whatever they are in the first call.
        may_grow = len(dims) > 1 and any(has_free_symbols(value(x).shape[d]) for d in dims)
        along_memory = layouts.innermost(x) in (*dims, None)
        return cls(numel(x), length, along_memory, may_grow or length > (_ON_CHIP if along_memory else 512))


def _reduction(core: Chain, layouts: Layouts) -> Reduction | None:
    dims = reduced_dims(core)
    channels = sizes(core.input)[1] // value(core.arguments["num_groups"]) if core.op == "group_norm" else 1
    return None if dims is None else Reduction.of(core.input, dims, layouts, channels)


def _taps(core: Chain) -> int:
    """Of each window."""
    if core.op.startswith("adaptive"):
        return math.ceil(numel(core.input) / numel(_first(core)))
    kernel = value(core.arguments["kernel_size"])
    kernel = [
        n if isinstance(n, int) else _UNROLLED for n in (kernel if isinstance(kernel, (tuple, list)) else [kernel])
    ]
    return math.prod(kernel) ** (int(core.op[-2]) // len(kernel))


def of_plain_reduction(reduction: Reduction) -> Work:
    """Inductor's, for a sum or a maximum."""
    return Work(1 + reduction.is_long, apart=reduction.is_long or not reduction.along_memory)


def of_inductor(core: Chain, layouts: Layouts) -> Work | None:
    """None where the op is plain arithmetic on each element."""
    if core.op == "local_response_norm":
        return Work(least=14 * numel(core.input), apart=True)
    if (reduction := _reduction(core, layouts)) is None:
        if "pool" not in core.op:
            return None
        is_vectorized = layouts.innermost(core.input) == 1 and _taps(core) <= _UNROLLED
        return Work(least=(0.6 if is_vectorized else 1.4) * _taps(core) * numel(_first(core)))
    plain = of_plain_reduction(reduction)
    if core.op == "group_norm" and not reduction.along_memory:  # a program reads a few channels of each pixel
        return Work(1 + 2 * reduction.is_long, 10 * reduction.elements, apart=True)
    if core.op == "global_response_norm":
        return Work(plain.launches + 1, 4 * reduction.elements, apart=True)
    if core.op in ("rms_norm", "normalize") or "pool" in core.op or reduction.length <= 1024:
        return plain
    # A variance that is taken in a loop is Welford's, at a division for each element.
    return plain._replace(least=(3.4 if plain.apart else 5.5) * reduction.elements)


def of_ours(core: Chain, layouts: Layouts) -> Work:
    if core.op == "local_response_norm":
        return Work(least=6 * numel(core.input))
    if (reduction := _reduction(core, layouts)) is None:
        return Work(least=0.7 * _taps(core) * numel(_first(core)) if "pool" in core.op else 0)
    if "pool" in core.op:
        return Work(1 + reduction.is_long)
    if core.op == "global_response_norm":
        return Work(3, apart=True)
    if reduction.is_long and reduction.length > (_ON_CHIP if len(reduced_dims(core) or ()) == 1 else 0):
        return Work(3 - reduction.along_memory, apart=True)
    return Work()
