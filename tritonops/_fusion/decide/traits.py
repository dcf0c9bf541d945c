"""What the rule asks about a match."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_aggregate

from ..._compat.symbols import example_of
from ..._integration.operator import facts_of
from ..graph.derived import parts
from ..graph.metadata import example_bytes, example_numel, example_sizes, is_tensor, results, value
from ..match.match import Match
from .neighbours import Neighbours, repeated

_LARGE_IMAGE = 16 << 20  # bytes at which an image is judged whose size varies, whatever it is in the first call


class Traits:
    def __init__(self, match: Match, neighbours: Neighbours, stored: Collection[Node]) -> None:
        self.match, self.op, self._neighbours, self._stored = match, match.op, neighbours, stored
        x, facts = match.input, facts_of(match.op)
        self.is_pool, self.by_rows, self._statistic = bool(facts.pooled_dims), facts.by_rows, facts.statistic
        self.varies = has_free_symbols(value(x).shape)
        self._shape, self._innermost = example_sizes(x), neighbours.layouts.innermost(x)
        self._given: Any = map_aggregate(map_aggregate(match.arguments, value), example_of)
        self._spanned = list(facts.sharding.spans(self._given, len(self._shape))) if facts.sharding else []
        self._may_grow = not self.by_rows and any(has_free_symbols(value(x).shape[d]) for d in self._spanned)
        self.repeated = repeated(match)
        self.bytes = sum(example_bytes(each.input) for each in match.launches)
        self.bytes = max(self.bytes, _LARGE_IMAGE * self._may_grow)

    def has(self, *names: str) -> bool:
        return any(self._given.get(name) is not None for name in names)

    @property
    def length(self) -> float:
        """Of each reduction. An image whose size varies may become large."""
        elements = math.prod(self._shape[d] for d in self._spanned) // self._given.get("num_groups", 1)
        return math.inf if self._may_grow else elements

    @property
    def takes_a_variance(self) -> bool:
        return self._statistic == "variance" and bool(self._spanned) and not self._given.get("uncentred")

    @property
    def is_norm(self) -> bool:
        """With statistics of its own, and over whole dims."""
        return bool(self._spanned) and not self.is_pool and self._statistic != "response"

    @property
    def is_across_memory(self) -> bool:
        """Whether its reductions leave out the innermost dim."""
        return self._innermost not in (*self._spanned, None)

    @property
    def splits_pixels(self) -> bool:
        """Whether each group is a few of a channels-last pixel's channels."""
        return self._innermost == 1 and len(self._shape) > 2 and 1 < self._given.get("num_groups", 0) < self._shape[1]

    @property
    def is_global(self) -> bool:
        return self.is_pool and all(self._pooled[d] == 1 for d in self._spanned)

    @property
    def taps(self) -> float:
        """Of each window of a pool that is not global."""
        if not self.is_pool or self.is_global:
            return 0
        if (kernel := self._given.get("kernel_size")) is None:
            return math.prod(self._shape) / math.prod(self._pooled)
        sides: list[Any] = list(kernel) if isinstance(kernel, (tuple, list)) else [kernel]
        return math.prod(sides) ** (len(self._spanned) // len(sides))

    @property
    def rereads(self) -> float:
        """How often the windows of a planar image read each element."""
        return self.taps and (self._innermost != 1) * self.taps * math.prod(self._pooled) / math.prod(self._shape)

    @property
    def spares_a_store(self) -> bool:
        """Whether the other users of the steps that it repeats are all fused, so that those are never stored."""
        return not any(self._neighbours.is_stored(member, self._stored) for member in self.repeated)

    @property
    def has_unstored_angles(self) -> bool:
        tables = [part for part in parts(self.match.arguments.get("cos")) if isinstance(part, Node) and is_tensor(part)]
        is_shared = any(example_numel(table) < example_numel(self.match.input) for table in tables)
        return is_shared and not any(self._neighbours.is_stored(table, self._stored) for table in tables)

    @property
    def _pooled(self) -> list[int]:
        """The result's shape, which a mean without `keepdim` has cut short."""
        shape = example_sizes(results(self.match.anchor)[0])
        return shape + [1] * (len(self._shape) - len(shape))
