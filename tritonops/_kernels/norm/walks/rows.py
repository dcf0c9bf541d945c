"""How tiles cover whole reductions, as they do in `resident` and `streamed`: one reduction is one row of a tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...._core.geometry import cdiv
from ...._core.schedule import Config
from ...._core.symbolic import at_most, example
from ...common.space import Space, extent, leading
from ..shared.formula import Formula
from ..shared.layout import Layout


@dataclass(frozen=True)
class Row:
    pieces: Sequence[int]  # the lengths of its parts, each with tiles of its own
    least_cols: int

    @classmethod
    def of(cls, space: Space, formula: Formula, cols: int = 1) -> Row:
        """A symbolic length counts as the longest that has as many tiles of `cols` as its example."""
        step = formula.last_step
        return cls(step.pieces(max(1, at_most(extent(space.reduced), cols))), step.least_cols)

    @property
    def length(self) -> int:
        return sum(self.pieces)

    def chunks(self, cols: int) -> int:
        """The tiles of this width that cover it."""
        return sum(cdiv(piece, cols) for piece in self.pieces)

    def wasted(self, cols: int) -> float:
        """The share of their lanes that lie past its end."""
        return 1 - self.length / (self.chunks(cols) * cols)


def is_strided(space: Space) -> bool:
    """Whether neighbours in memory belong to different reductions, so that a vector spans several rows of a tile."""
    return bool(space.reduced) and not space.dims[0].reduced


def row_layout(space: Space, config: Config, chunks: int) -> Layout:
    kept = space.kept
    if not is_strided(space) and space.reduced and _gathers_parameters(space):
        # Rows of the same channels go into one tile, which then works out the parameters' addresses only once.
        kept = sorted(kept, key=lambda dim: any(dim.strides.get(role) for role in ("weight", "bias")))
    rows, batch = leading(kept, config["rows"])
    block_rows = config["rows"] if rows else 1
    return Layout(space.views, batch, rows, space.reduced, block_rows, config["cols"], chunks)


def _gathers_parameters(space: Space) -> bool:
    """Whether a vector of the input can straddle two channels, as in planes of 7 x 7."""
    inner, *outer = space.reduced
    return example(inner.size) % space.views["x"].vector != 0 and any(
        dim.strides.get(role) and not inner.strides[role] for dim in outer for role in ("weight", "bias")
    )
