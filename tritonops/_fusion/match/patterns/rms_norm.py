"""An RMS norm that is written in arithmetic, as language models write it."""

from __future__ import annotations

from torch.fx import Node

from ...graph import calls
from ...graph.calls import argument, name_of
from ...graph.derived import size
from ...graph.metadata import equals, is_float_tensor, is_number, value
from ..match import Match
from ..rules import finds


@finds("rsqrt")
def rms_norm(root: Node) -> Match | None:
    """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, or the same over dim 1."""
    shifted, product = argument(root, 0), calls.sole_user(root)
    mean, eps = next((pair for pair in calls.either_way(shifted, "add") if is_number(pair[1])), (None, None))
    x, dims = calls.other_operand(product, "mul", root), calls.kept_mean(mean)
    if dims is None or product is None or not is_float_tensor(x):
        return None
    square = argument(mean, 0)
    wide = argument(square, 0)
    is_square = name_of(square) == "square" or equals((calls.operands(square, "pow") or (0, 0))[1], 2)
    if not is_square or x not in (wide, calls.widened(wide)):
        return None
    members = (square, mean, shifted, product, *[wide] * (wide is not x))
    if dims == [1] and value(x).dim() > 2:
        return Match.spelled_out("channel_layer_norm", {"input": x, "eps": eps, "uncentred": True}, root, *members)
    if dims != [value(x).dim() - 1]:
        return None
    return Match.spelled_out("rms_norm", {"input": x, "normalized_shape": [size(x, -1)], "eps": eps}, root, *members)
