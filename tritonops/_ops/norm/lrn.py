"""Local response normalization, in every form that the common runtimes have."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..._core.schedule import Problem
from ..._integration.definition import Facts, Sharding, autocast_to_float32
from ..._integration.operator import operator
from ..._kernels.norm.lrn import LocalResponse
from ..._reference import norms as reference
from ..._runtime.planning import Arguments, Call, Views
from ..checks import formatted_like, require_floats, require_rank


def _window_dims(arguments: Arguments, rank: int) -> list[int]:
    return {"channels": [1], "width": [rank - 1], "plane": [rank - 2, rank - 1]}[arguments["region"]]


@operator(Facts("other norms", Sharding(_window_dims), nn.LocalResponseNorm, autocast_to_float32, costly_in_torch=True))
def local_response_norm(
    input: Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    region: str = "channels",
    before: int | None = None,
    scaled: bool = True,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Call:
    """`input / (k + alpha * mean(input ** 2)) ** beta`, the mean over a window that counts missing taps as 0.

    The window lies along `region`: "channels" (dim 1), "width" (the last dim) or "plane" (the last two). It has
    `before` taps ahead of its centre, `size // 2` by default. With `scaled=False` the mean is a sum.
    """
    require_floats(input=input)
    require_rank(input, 3, ValueError)
    regions = {"channels": (1,), "width": (input.dim() - 1,), "plane": (input.dim() - 2, input.dim() - 1)}
    if region not in regions:
        raise ValueError(f"region must be one of {', '.join(regions)}, got {region!r}")
    if size < 1:
        raise RuntimeError(f"size must be at least 1, got {size}")
    ahead = size // 2 if before is None else before
    if not 0 <= ahead < size:
        raise ValueError(f"before must lie in [0, {size - 1}], got {before}")
    dims = regions[region]

    def coefficient() -> float:
        return alpha / size ** len(dims) if scaled else alpha

    def lower(views: Views) -> Problem:
        operands = {"x": views["input"], "y": views["result"]}
        return LocalResponse(operands, dims, int(size), int(ahead), coefficient(), float(beta), k)

    return Call(
        [formatted_like(input)],
        lower,
        lambda dtype: [reference.local_response_norm(input.to(dtype), dims, size, ahead, coefficient(), beta, k)],
    )
