"""The rule: the kinds of match that beat Inductor by their structure, and what each saves.

A match is taken if it saves more than it adds around itself, even with our kernel 15% slower than a copy. Close calls
go to Inductor, or to the race. docs/models.md has the same table for users.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch.fx import Node

from ..match.match import Match
from .neighbours import LAUNCH, Neighbours
from .traits import Traits

SLOWER = 0.15
_WITHOUT_LOOP = 1024  # elements of a reduction that Inductor holds in registers
_NARROW = {n for n in range(97) if n.bit_count() > 1}  # widths at which Inductor's shuffles outlast its loads
_UNROLLED = 25  # taps of a window, beyond which Inductor has no fast kernel


class Row(NamedTuple):
    passes: float  # that it saves, each a read and a write of the input
    launches: int
    condition: Callable[[Traits], bool]


RULE = (
    # Inductor reads a few channels of each pixel for a group, and so most of each sector in vain.
    Row(2.0, 1, lambda m: m.splits_pixels),
    # Inductor takes a long variance in a loop, at a division for each element. Plain rows are too close to call.
    Row(0.3, 0, lambda m: m.takes_a_variance and m.length > _WITHOUT_LOOP and not m.by_rows),
    Row(0.3, 0, lambda m: m.takes_a_variance and m.length > _WITHOUT_LOOP and m.has("post_mul") and not m.varies),
    # Inductor gives a short row a power of two of lanes, and the idle ones shuffle too.
    Row(0.25, 0, lambda m: m.takes_a_variance and m.length in _NARROW and not m.is_across_memory and not m.varies),
    # Inductor stores the statistics, and reads the input again. If it pads as well, its indexing outlasts its loads.
    Row(0.5, 1, lambda m: m.is_norm and m.is_across_memory and m.length <= _WITHOUT_LOOP),
    Row(1.5, 2, lambda m: m.is_norm and "pad" in m.match.steps),
    # Inductor stores what a pool reads, if that has several operands or another user.
    Row(1.0, 1, lambda m: m.taps > 0 and m.has("pre_mul", "pre_add", "pre_var") and not m.repeated),
    Row(1.0, 1, lambda m: m.is_global and m.has("pre_var") and bool(m.repeated) and m.spares_a_store),
    # Inductor loads each tap on its own.
    Row(1.0, 0, lambda m: m.taps > _UNROLLED or m.rereads > 6 or m.op == "local_response_norm"),
    # Inductor computes the exact activation twice, for the statistics and for the result.
    Row(0.5, 1, lambda m: m.op == "global_response_norm" and m.has("pre_activation")),
    # Inductor stores the norm, and rotates it in a second kernel: after a loop over the heads, or after a `cat`.
    Row(1.0, 1, lambda m: m.has("head_dim") or len(m.match.launches) > 1),
    # Inductor computes cosines and sines again for each head, until one op has had them stored.
    Row(1.0, 0, lambda m: m.has_unstored_angles),
    # Inductor finds the blocks' scales in one kernel, and divides by them in another.
    Row(0.5, 1, lambda m: m.has("block_size")),
)


class Balance(NamedTuple):
    """In bytes."""

    saved: float  # by the op itself, less the margin
    added: int  # around it

    @property
    def gain(self) -> float:
        return self.saved - self.added


def balance(match: Match, neighbours: Neighbours, stored: Collection[Node]) -> Balance:
    traits = Traits(match, neighbours, stored)
    savings = [2 * traits.bytes * row.passes + LAUNCH * row.launches for row in RULE if row.condition(traits)]
    if not savings:
        return Balance(0, 0)
    added = neighbours.cost(match, stored)
    if match.inner is not None:  # the tensor around the result is written first, with its hole
        added += LAUNCH + traits.bytes
    if not traits.is_global:
        added += 2 * traits.bytes * bool(traits.repeated)
    return Balance(max(savings) - SLOWER * (2 * traits.bytes + LAUNCH), added)
