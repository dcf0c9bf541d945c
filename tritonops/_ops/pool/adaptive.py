"""Adaptive pooling: the windows follow from the size of the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from torch import Tensor, nn

from ..._core.fused import PoolSteps
from ..._core.windows import Windows
from ..._integration.schema import INTEGER, SPELLINGS, Spelling
from ..._kernels.pool.fold import Reducer
from ..._runtime.planning import Call
from ..checks import integers, surely
from .pooled import of_rank, pool_facts, pooled, spatial_sizes

OutputSize = int | Sequence[int | None]

_KEPT = -1  # how a schema says None


def _require_sizes(output_size: Any) -> list[Any]:
    counts = list(output_size) if isinstance(output_size, (tuple, list)) else [output_size]
    if any(isinstance(n, INTEGER) and n < 0 for n in counts):
        raise RuntimeError(f"output_size must be at least 0, got {output_size!r}")
    return counts


SPELLINGS["OutputSize"] = Spelling(
    "an int, or a sequence of ints and Nones",
    (*INTEGER, tuple, list),
    ("SymInt[] {}",),
    lambda output_size: ([_KEPT if n is None else n for n in _require_sizes(output_size)],),
    lambda counts: [None if isinstance(n, int) and n == _KEPT else n for n in counts],
)


def _adaptive(
    rank: int, input: Tensor, output_size: OutputSize, reducer: Reducer, steps: PoolSteps, return_indices: bool = False
) -> Call:
    wanted = _require_sizes(output_size)
    if isinstance(output_size, Sequence) and input.dim() <= len(wanted) and rank > 1:
        raise ValueError(f"input has too few dimensions for output_size={output_size!r}: shape {tuple(input.shape)}")
    if len(wanted) not in (1, rank):
        raise RuntimeError(f"output_size must hold one size for each of {rank} dims, got {output_size!r}")
    wanted *= rank // len(wanted)
    # As in torch, an average may have no channels, and a global one no cells either.
    is_global = surely(input.numel() == 0) and all(n == 1 for n in wanted)
    sizes = spatial_sizes(input, rank, empty_from=0 if reducer.maximum else rank + 1 if is_global else 1)
    counts = integers("output_size", [size if n is None else n for n, size in zip(wanted, sizes, strict=True)])
    return pooled(input, counts, lambda: Windows.bins(sizes, counts), reducer, steps, bool(return_indices))


def _adaptive_max_pool(
    rank: int, input: Tensor, output_size: OutputSize, return_indices: bool = False, **steps: Unpack[PoolSteps]
) -> Call:
    """`torch.nn.functional.adaptive_max_pool{rank}d`, with a prologue and an activation."""
    return _adaptive(rank, input, output_size, Reducer(maximum=True), steps, return_indices)


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: OutputSize, **steps: Unpack[PoolSteps]) -> Call:
    """`torch.nn.functional.adaptive_avg_pool{rank}d`, with a prologue and an activation."""
    return _adaptive(rank, input, output_size, Reducer(maximum=False, counted="input"), steps)


adaptive_max_pool1d = of_rank(_adaptive_max_pool, pool_facts(1, nn.AdaptiveMaxPool1d))
adaptive_max_pool2d = of_rank(_adaptive_max_pool, pool_facts(2, nn.AdaptiveMaxPool2d))
adaptive_max_pool3d = of_rank(_adaptive_max_pool, pool_facts(3, nn.AdaptiveMaxPool3d))
adaptive_avg_pool1d = of_rank(_adaptive_avg_pool, pool_facts(1, nn.AdaptiveAvgPool1d))
adaptive_avg_pool2d = of_rank(_adaptive_avg_pool, pool_facts(2, nn.AdaptiveAvgPool2d))
adaptive_avg_pool3d = of_rank(_adaptive_avg_pool, pool_facts(3, nn.AdaptiveAvgPool3d))
