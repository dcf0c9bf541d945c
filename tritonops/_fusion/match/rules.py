"""How a pattern makes itself known: as a function that finds a match, grows one, or joins several."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from torch.fx import Node

from .match import Match

Finder = Callable[[Node], Match | None]
Grower = Callable[[Match], Iterable[Match]]
Joiner = Callable[[Sequence[Match]], Iterable[Match]]


class Stage(enum.Enum):
    """A match grows outwards in this order. A rule is given every match of the earlier stages."""

    OPERANDS = enum.auto()  # conversions that the kernels make as they load
    AXES = enum.auto()  # permutations that make it another op
    PRE_ACTIVATION = enum.auto()
    PROLOGUE = enum.auto()
    EPILOGUE = enum.auto()
    TAIL = enum.auto()  # what makes it another op after that, such as a gate or a rotation
    STORE = enum.auto()  # what that op, or a joined one, can still do before it stores
    QUANTIZATION = enum.auto()
    DESTINATION = enum.auto()  # a larger tensor that it can store into


class Refused(Exception):
    """Raised by a rule that finds steps which look like its own, and are not. The report then names the node."""

    def __init__(self, node: Node, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.node, self.kind = node, kind


FINDERS: dict[str, list[Finder]] = defaultdict(list)
GROWERS: dict[Stage, list[Grower]] = defaultdict(list)
JOINERS: list[Joiner] = []
OWN_CALL = "tritonops"  # in place of a function's name, for a call of any of our ops


def finds(*names: str) -> Callable[[Finder], Finder]:
    """Tried at each call of these functions. It returns the bare op that is anchored there, or raises `Declined`."""

    def register(finder: Finder) -> Finder:
        for name in names:
            FINDERS[name].append(finder)
        return finder

    return register


def grows(stage: Stage) -> Callable[[Grower], Grower]:
    """It yields each longer match that it can make of one. The shorter ones stay candidates too."""

    def register(grower: Grower) -> Grower:
        GROWERS[stage].append(grower)
        return grower

    return register


def joins(joiner: Joiner) -> Joiner:
    """Given all legal matches of a graph, it yields those that span several anchors. Each goes by one of them."""
    JOINERS.append(joiner)
    return joiner
