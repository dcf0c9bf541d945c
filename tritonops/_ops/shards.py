"""The ways to shard that several ops have in common."""

from __future__ import annotations

from .._integration.definition import Sharding
from .checks import dimensions

ANYWHERE = Sharding(lambda _, rank: ())
BY_ROWS = Sharding(lambda _, rank: [rank - 1])
BY_SAMPLES = Sharding(lambda _, rank: range(1, rank), by_channel=True)


def over(name: str) -> Sharding:
    """For an op that reduces the dims that this argument names."""
    return Sharding(lambda arguments, rank: dimensions(name, arguments[name], rank))
