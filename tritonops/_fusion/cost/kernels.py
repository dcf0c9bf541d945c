"""What the rule believes about single kernels, ours and Inductor's.

Costs are in bytes: those that a copy would move in the same time. They depend far less on the GPU than times do.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ..._compat.graphs import example_of
from ..graph.metadata import Operand, example_numel, example_sizes, results, value
from ..match.match import Match
from .layouts import Layouts

LAUNCH = 5_000_000
HOST_CALL = 1_000_000  # Inductor launches our kernels as it does its own, but a call has its results to allocate
OPAQUE_CALL = 6_000_000  # where the kernel depends on a size that changes, so that the graph has to call the op
DOUBT = 0.05  # the share by which these beliefs may be wrong. Taking an op has to gain more than that
# A number of rows that changes may shrink, as from a prompt to decoding, while the kernel stays that of the first call.
DOUBT_OF_VARYING_ROWS = 0.1
STRAY = 3  # times its size, for an operand that lies otherwise than the input
STRAY_STORE = 1.5  # the same for a result, which nothing waits for

# For each element, where Inductor's arithmetic takes long enough to outlast a kernel's loads and stores.
EFFORT = {
    "gelu": 3.7, "silu": 3, "sigmoid": 3, "tanh": 3, "exp": 1.5, "cos": 3.7, "sin": 3.7, "div": 2, "normalize": 2,
    "pad": 3,
}  # fmt: skip
_OUR_EFFORT = 0.6  # of Inductor's, since our activations use the approximate instructions

_OF_LAST_DIM = ("gated_rms_norm", "rotary_rms_norm", "quantized_rms_norm", "quantized_layer_norm")
ROW_NORMS = ("layer_norm", "rms_norm", *_OF_LAST_DIM)  # their results are contiguous

_ON_CHIP = 16384  # elements of a reduction that one program holds
_WITHOUT_LOOP = 1024  # elements of a reduction that Inductor holds; over more it loops
_EACH_ROW = 480  # for the shuffles of a mean and a variance, which outlast the loads of a row of under 120 halves
_UNROLLED = 25  # taps of a window; Inductor has no fast kernel for more


class Work(NamedTuple):
    """The kernels that reduce."""

    launches: int = 1
    least: float = 0.0  # where instructions or scattered loads limit them, and not bytes
    apart: bool = False  # whatever uses their result is another pass over the input
    length: int = 0  # of each reduction
    each_step: float = 0.0  # beyond `least`, for each pointwise step that is inlined

    @property
    def loops(self) -> bool:
        return self.length > _WITHOUT_LOOP


def reduced_dims(bare: Match) -> list[int] | None:
    """None for an op that reduces nothing, or only windows."""
    arguments, rank = bare.arguments, value(bare.input).dim()
    match bare.op:
        case "layer_norm" | "rms_norm":
            return list(range(rank - len(value(arguments["normalized_shape"])), rank))
        case op if op in _OF_LAST_DIM:
            return [rank - 1]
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
    if bare.op.startswith("adaptive") and all(n == 1 for n in example_sizes(_first(bare))[2:]):
        return list(range(rank - int(bare.op[-2]), rank))
    return None


def _first(match: Match) -> Tensor:
    return results(match.anchor)[0]


class Reduction(NamedTuple):
    elements: int
    length: int  # of each reduction
    channels: int  # of dim 1 that share a reduction, beside the reduced dims
    along_memory: bool  # it includes the innermost dim
    is_long: bool

    @classmethod
    def of(cls, x: Operand, dims: list[int], layouts: Layouts, channels: int = 1) -> Reduction:
        shape = example_sizes(x) or [1]
        length = channels * math.prod(shape[d] for d in dims)
        # Sizes that change may grow, whatever they are in the first call.
        may_grow = len(dims) > 1 and any(has_free_symbols(value(x).shape[d]) for d in dims)
        along_memory = layouts.innermost(x) in (*dims, None)
        return cls(
            example_numel(x), length, channels, along_memory, may_grow or length > (_ON_CHIP if along_memory else 512)
        )


def _reduction(bare: Match, layouts: Layouts) -> Reduction | None:
    if (dims := reduced_dims(bare)) is None:
        return None
    groups = example_of(value(bare.arguments.get("num_groups", 0)))
    if groups == 1:
        return Reduction.of(bare.input, [1, *dims], layouts)
    return Reduction.of(bare.input, dims, layouts, example_sizes(bare.input)[1] // groups if groups else 1)


def _taps(bare: Match) -> int:
    """Of each window."""
    if bare.op.startswith("adaptive"):
        return math.ceil(example_numel(bare.input) / example_numel(_first(bare)))
    kernel = value(bare.arguments["kernel_size"])
    kernel = [
        n if isinstance(n, int) else _UNROLLED for n in (kernel if isinstance(kernel, (tuple, list)) else [kernel])
    ]
    return math.prod(kernel) ** (int(bare.op[-2]) // len(kernel))


def of_plain_reduction(reduction: Reduction) -> Work:
    """Inductor's, for a sum or a maximum."""
    return Work(1 + reduction.is_long, apart=reduction.is_long or not reduction.along_memory, length=reduction.length)


def of_inductor(bare: Match, layouts: Layouts) -> Work | None:
    """None where the op is plain arithmetic on each element."""
    if bare.op == "local_response_norm":
        return Work(least=14 * example_numel(bare.input), apart=True)
    if (reduction := _reduction(bare, layouts)) is None:
        if "pool" not in bare.op:
            return None
        is_vectorized = layouts.innermost(bare.input) == 1 and _taps(bare) <= _UNROLLED
        return Work(least=(0.6 if is_vectorized else 1.4) * _taps(bare) * example_numel(_first(bare)))
    plain = of_plain_reduction(reduction)
    if reduction.channels > 1 and not reduction.along_memory:  # a program reads a few channels of each pixel
        return Work(1 + 2 * reduction.is_long, 10 * reduction.elements, apart=True)
    if bare.op in ("rms_norm", "normalize", "global_response_norm") or "pool" in bare.op:
        return plain
    rows = reduction.elements // max(reduction.length, 1)
    if not plain.loops:
        return plain._replace(least=_EACH_ROW * rows * reduction.along_memory)
    # A variance that is taken in a loop is Welford's, at a division for each element. That leaves no issue slot free.
    if plain.apart:
        return plain._replace(least=3.4 * reduction.elements)
    lanes = rows * math.ceil(reduction.length / _WITHOUT_LOOP) * _WITHOUT_LOOP
    return plain._replace(least=5.5 * lanes, each_step=0.3 * lanes)


def of_ours(match: Match, layouts: Layouts) -> Work:
    if match.op == "local_response_norm":
        return Work(least=6 * example_numel(match.input))
    activation = match.arguments.get("pre_activation")
    effort = _OUR_EFFORT * EFFORT.get(activation.removesuffix("_tanh"), 0) if isinstance(activation, str) else 0
    if (reduction := _reduction(match, layouts)) is None:
        return Work(least=(0.7 + effort) * _taps(match) * example_numel(_first(match)) if "pool" in match.op else 0)
    if "pool" in match.op:
        return Work(1 + reduction.is_long, effort * reduction.elements)
    if match.op == "global_response_norm":
        return Work(3, apart=True)
    if reduction.is_long and (reduction.length > _ON_CHIP or len(reduced_dims(match) or ()) > 1):
        return Work(3 - reduction.along_memory, apart=True)
    return Work()


def with_margin(cost: float, match: Match) -> float:
    x, by_rows = value(match.input), match.op in ROW_NORMS
    doubt = DOUBT_OF_VARYING_ROWS if by_rows and has_free_symbols(x) else DOUBT
    return cost * (1 + doubt) + host_cost(match)


def host_cost(match: Match) -> int:
    """Kernels serve any number of rows or samples, but seldom any length of a row or size of an image."""
    shape = value(match.input).shape
    deciding = shape[-1:] if match.op in ROW_NORMS else shape[1:]
    return OPAQUE_CALL if any(map(has_free_symbols, deciding)) else HOST_CALL
