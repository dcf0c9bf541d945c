"""Extends an RMS norm over a gate: `act(gate)` as a factor of its input or of its result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any

from torch.fx import Node

from . import nodes, operands
from .chains import Chain
from .epilogues import epilogues
from .nodes import name_of
from .values import constant, is_float_tensor, same_shape, same_sizes, value


def gated(norm: Chain) -> Iterator[Chain]:
    if not norm.is_plain("rms_norm") or norm.arguments["weight_offset"]:
        return
    arguments = {name: norm.arguments[name] for name in ("input", "weight", "eps")} | {"gate": None}
    start = replace(Chain.of("gated_rms_norm", arguments, norm.root, norm.members), last=norm.last, steps=norm.steps)
    yield from _before(start)
    yield from _after(start)
    if (grouped := _in_groups(start)) is not None:
        yield from _before(grouped)
        for weighted in epilogues(grouped):
            yield from _after(weighted)


def _in_groups(chain: Chain) -> Chain | None:
    """If the norm lies between a reshape that splits the last dim and one that joins it again."""
    split, merged = chain.input, nodes.sole_user(chain.last)
    if chain.arguments["weight"] is not None or merged is None:
        return None
    if not all(name_of(node) in nodes.RESHAPES and is_float_tensor(node.args[0]) for node in (split, merged)):
        return None
    rows, size = split.args[0], constant(value(split).shape[-1])
    if size is None or any(value(node).dtype != value(node.args[0]).dtype for node in (split, merged)):
        return None
    if not same_shape(merged, rows) or not same_sizes(value(rows).shape[:-1], value(split).shape[:-2]):
        return None
    return operands.widening(chain.having(split, group_size=size), "input", rows).after(merged, None)


def _before(chain: Chain) -> Iterator[Chain]:
    product = nodes.narrowed(chain.input) or chain.input
    for x, factor in permutations(nodes.operands(product, "mul") or (), 2):
        if is_float_tensor(x) and same_shape(x, product) and nodes.hides_no_write(product):
            start = operands.widening(chain.having(chain.input).before(product, "gate", gate_first=True), "input", x)
            whole = _with_gate(start, factor, product)
            if whole is not None and {value(chain.input).dtype, value(product).dtype} <= set(whole.working):
                yield whole


def _after(chain: Chain) -> Iterator[Chain]:
    product = nodes.sole_user(chain.last)
    for y, factor in permutations(nodes.operands(product, "mul") or (), 2):
        if product is not None and y is chain.last and same_shape(product, y) and nodes.hides_no_write(product):
            whole = _with_gate(chain.after(product, "gate"), factor, product)
            if whole is not None and {value(y).dtype, value(product).dtype} <= set(chain.working):
                yield whole


def _with_gate(chain: Chain, factor: Any, product: Node) -> Chain | None:
    activated = factor.args[0] if nodes.narrowed(factor) and value(factor).dtype in chain.working else factor
    activation = nodes.activation(activated)
    if activation is None or not same_shape(activated, product):
        return None
    if not is_float_tensor(activated.args[0]) or not nodes.hides_no_write(activated):
        return None
    return operands.widening(chain.having(factor, activated, gate_activation=activation), "gate", activated.args[0])
