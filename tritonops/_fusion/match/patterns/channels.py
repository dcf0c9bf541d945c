"""Reads a row norm between two permutations as a norm over dim 1, so that the steps outside them can join it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...._ops.norm.fusions import rms_eps
from ...graph import calls
from ...graph.metadata import same_sizes, value
from ..match import Match
from ..rules import Stage, grows
from .epilogue import epilogues
from .prologue import as_loaded


@grows(Stage.AXES)
def over_channels(norm: Match) -> Iterator[Match]:
    if norm.op not in ("layer_norm", "rms_norm") or len(value(norm.arguments["normalized_shape"])) != 1:
        return
    rank, before = value(norm.input).dim(), norm.input
    if rank < 3 or calls.permutation(before) != [0, *range(2, rank), 1] or norm.has_prologue:
        return
    *_, rows = norm, *epilogues(norm)
    given, after = rows.arguments, calls.sole_user(rows.last)
    if after is None or calls.permutation(after) != [0, rank - 1, *range(1, rank - 1)]:
        return
    if given.get("weight_offset") or given["post_mul"] is not None:
        return
    bias = given.get("bias")
    if (term := given["post_add"]) is not None:  # how an RMS norm has a bias
        if bias is not None or not same_sizes(value(term).shape, value(before).shape[-1:]):
            return
        bias = term
    eps = rms_eps(given["eps"], value(before).dtype)
    match = rows.having(before).after(after, None)
    match = match.becoming(
        "channel_layer_norm", input=before.args[0], weight=given["weight"], bias=bias, eps=eps,
        activation=given["activation"], uncentred=norm.op == "rms_norm",
    )  # fmt: skip
    yield from as_loaded(replace(match, steps=(match.op, *rows.steps[1:])))
