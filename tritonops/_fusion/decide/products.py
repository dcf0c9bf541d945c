"""The rule for norms inside convolutions and linear layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch.fx import Node

from ..._core.target import Target
from ..graph import calls
from ..match.match import Match
from .neighbours import Neighbours


def is_with_a_norm(match: Match) -> bool:
    """Only such a product is taken unasked."""
    return any(calls.name_of(member) in (*calls.NORMS, *calls.POOLS) for member in match.members)


def by_rule(choices: Mapping[Node, Sequence[Match]], neighbours: Neighbours, target: Target) -> dict[Node, Match]:
    """For each product that is taken, the match."""
    return {}
