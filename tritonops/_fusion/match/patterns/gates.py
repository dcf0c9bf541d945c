"""Extends an RMS norm over a gate: `act(gate)` as a factor of its input or of its result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ...graph import calls
from ...graph.metadata import is_float_tensor, same_shape, value
from .. import operands
from ..match import Match
from ..rules import Stage, grows
from .epilogue import epilogues


@grows(Stage.TAIL)
def gated(norm: Match) -> Iterator[Match]:
    if not norm.is_plain("rms_norm") or norm.arguments["weight_offset"]:
        return
    kept = {name: norm.arguments[name] for name in ("input", "weight", "eps")}
    start = norm.becoming("gated_rms_norm", gate=None, **kept)
    yield from _before(start)
    yield from _after(start)
    if (grouped := _in_groups(start)) is not None:
        yield from _before(grouped)
        for weighted in (grouped, *epilogues(grouped)):
            yield from _after(weighted)


def _in_groups(match: Match) -> Match | None:
    """If the norm lies between a reshape that splits the last dim and one that joins it again."""
    split, merged = match.input, calls.sole_user(match.last)
    if match.arguments["weight"] is not None or merged is None:
        return None
    rows, size = calls.argument(split, 0), calls.group_size(split)
    if size is None or calls.name_of(merged) not in calls.RESHAPES or merged.args[0] is not match.last:
        return None
    if value(merged).dtype != value(match.last).dtype or not same_shape(merged, rows):
        return None
    return operands.widening(match.having(split, group_size=size), "input", rows).after(merged, None)


def _before(match: Match) -> Iterator[Match]:
    product = calls.narrowed(match.input) or match.input
    for x, factor in calls.either_way(product, "mul"):
        if is_float_tensor(x) and same_shape(x, product):
            start = operands.widening(match.having(match.input).before(product, "gate", gate_first=True), "input", x)
            whole = _with_gate(start, factor, product)
            if whole is not None and {value(match.input).dtype, value(product).dtype} <= set(whole.working):
                yield whole


def _after(match: Match) -> Iterator[Match]:
    y, product = match.last, calls.sole_user(match.last)
    factor = calls.other_operand(product, "mul", y)
    if product is not None and factor is not None and same_shape(product, y):
        whole = _with_gate(match.after(product, "gate"), factor, product)
        if whole is not None and {value(y).dtype, value(product).dtype} <= set(match.working):
            yield whole


def _with_gate(match: Match, factor: Any, product: Node) -> Match | None:
    activated = factor.args[0] if calls.narrowed(factor) and value(factor).dtype in match.working else factor
    activation = calls.activation(activated)
    if activation is None or not same_shape(activated, product):
        return None
    return operands.widening(match.having(factor, activated, gate_activation=activation), "gate", activated.args[0])
