"""Reads a row norm between two permutations as a norm over dim 1, so that the steps outside them can join it."""

from __future__ import annotations

from dataclasses import replace

import torch

from .._core.fused import PROLOGUE
from . import nodes
from .chains import Chain
from .epilogues import epilogues
from .values import accumulating, same_sizes, value


def over_channels(core: Chain) -> Chain | None:
    if core.op not in ("layer_norm", "rms_norm") or len(value(core.arguments["normalized_shape"])) != 1:
        return None
    rank, before = value(core.input).dim(), core.input
    if rank < 3 or nodes.permutation(before) != [0, *range(2, rank), 1]:
        return None
    *_, rows = epilogues(core)
    given, after = rows.arguments, nodes.sole_user(rows.last)
    if after is None or nodes.permutation(after) != [0, rank - 1, *range(1, rank - 1)] or given.get("weight_offset"):
        return None
    if any(given[name] is not None for name in (*PROLOGUE, "post_mul")):
        return None
    bias = given.get("bias")
    if (term := given["post_add"]) is not None:  # how an RMS norm has a bias
        if bias is not None or not same_sizes(value(term).shape, value(before).shape[-1:]):
            return None
        bias = term
    eps = torch.finfo(accumulating(before)).eps if given["eps"] is None else given["eps"]
    arguments = {"input": before.args[0], "weight": given["weight"], "bias": bias, "eps": eps}
    arguments |= {"activation": given["activation"], "uncentred": core.op == "rms_norm"}
    chain = Chain.of("channel_layer_norm", arguments, core.root, (*rows.members, before, after))
    return replace(chain, steps=(chain.op, *rows.steps[1:]))
