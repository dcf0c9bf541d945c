"""A mean over whole planes, as squeeze-and-excitation blocks and classifier heads write it."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from ...graph import calls
from ...graph.derived import aten, derive
from ...graph.metadata import is_float_tensor, same_sizes, value
from ..match import Match
from ..rules import finds
from .direct import call_of


@finds("mean")
def global_pool(mean: Node) -> Match | None:
    """`x.mean((2, 3))`, with or without `keepdim`."""
    x = calls.argument(mean, 0)
    if not is_float_tensor(x) or value(mean).dtype != value(x).dtype or value(x).dim() not in (4, 5):
        return None
    if calls.dims(mean, 1) != list(range(2, value(x).dim())):
        return None
    match = Match.of(f"adaptive_avg_pool{value(x).dim() - 2}d", {"input": x, "output_size": 1}, mean)
    return match if value(mean).dim() > 2 else replace(match, view=lambda y: derive(aten.flatten.using_ints, y, 1))


def is_global_mean(node: Node, dims: list[int]) -> bool:
    """Whether it only averages its operand over these dims, as a mean or as a pool."""
    if calls.name_of(node) == "mean":
        return calls.dims(node, 1) == dims and "dtype" not in node.kwargs and "out" not in node.kwargs
    pool = call_of(node, "adaptive_avg_pool2d")
    if pool is None or pool.has_prologue or pool.arguments["activation"] is not None or value(node).dim() != 4:
        return False
    return dims == [2, 3] and same_sizes(value(node).shape[2:], [1, 1])
