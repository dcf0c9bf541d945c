"""Has an op write a graph's output in the layout that the caller gets, where a copy would otherwise follow it.

torch's group and instance norm return a planar image for a channels-last one. A kernel that reads pixels can store
planes at almost no cost.
"""

from __future__ import annotations

import dataclasses

from ..graph.derived import aten, derive, size
from ..graph.metadata import Operand, is_float_tensor, same_shape, value
from ..match.match import Match
from .layouts import traced_innermost
from .neighbours import Neighbours


@dataclasses.dataclass(frozen=True, eq=False)
class Planar(Match):
    def results(self, follows_autocast: bool = False) -> list[Operand]:
        call = self.call(out_dtype=None)
        written = dataclasses.replace(derive(aten.alias.default, self.arguments["out"]), after=(call,))
        return [written, *[call] * len(self.extras)]


def as_returned(match: Match, neighbours: Neighbours) -> Match:
    x, y = match.input, match.last
    if type(match) is not Match or match.view or match.arguments.get("out", 0) is not None or not is_float_tensor(y):
        return match
    is_planar = traced_innermost(y) == value(y).dim() - 1 and all(user.op == "output" for user in y.users)
    if not is_planar or not same_shape(x, y) or not neighbours.is_copied(match):
        return match
    out = derive(aten.new_empty.default, x, [size(x, d) for d in range(value(x).dim())], dtype=value(y).dtype)
    fields = {field.name: getattr(match, field.name) for field in dataclasses.fields(match)}
    return Planar(**fields).having(out=out)
