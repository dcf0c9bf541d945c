"""The steps in front of a norm or a pool that its op can do as it loads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from . import cores, nodes, operands
from .biases import is_bias
from .chains import Chain, Declined
from .channels import over_channels
from .nodes import name_of
from .values import (
    Derived,
    accumulating,
    aten,
    cast,
    derive,
    is_float_tensor,
    is_small,
    per_channel,
    permuted,
    same_shape,
    value,
)


def prologues(core: Chain, may_fold: Callable[[Node], bool]) -> Iterator[Chain]:
    """`core` with each run of steps that it could take, from none to all. `may_fold` is asked of a batch norm."""
    for name in ("weight", "bias"):
        if isinstance(core.arguments.get(name), Node) and core.op not in cores.LAYERS:
            offsets = not core.arguments.get(f"{name}_offset")
            core = (operands.given_with_offset if offsets else operands.given)(core, name, core.arguments[name])
    yield core
    if core.op in cores.LAYERS or core.arguments.get("return_indices"):  # rounding decides among tied maxima
        return
    yield (chain := _unconverted(core))
    if (across := over_channels(chain)) is not None:
        yield from prologues(across, may_fold)
    if chain.takes("pre_activation") and (activated := _activated(chain)):
        yield (chain := activated)
    yield from _folds(chain, may_fold) if core.op in nodes.POOLS else _sums(chain)


def _unconverted(chain: Chain) -> Chain:
    """The kernels read any layout, and widen as they load."""
    while source := nodes.widened(chain.input) or (name_of(chain.input) == "contiguous" and chain.input.args[0]):
        chain = chain.having(chain.input, input=source)
    return chain


def _splits(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The ways to read a sum or product of two tensors as one of its own shape and an operand."""
    pair = nodes.operands(node, name)
    if pair is None or not all(map(is_float_tensor, pair)) or not nodes.hides_no_write(node):
        return []
    return [(main, other) for main, other in (pair, pair[::-1]) if same_shape(main, node)]


def _sums(chain: Chain) -> Iterator[Chain]:
    """`(input + pre_bias) * pre_mul + pre_add`, which the kernels round as torch rounds the last of these steps."""
    total = chain.input
    start = chain.having(total, input=total.args[0]) if nodes.narrowed(total) else chain
    for added in (start, *_added(start)):
        for scaled in (added, *_scaled(added)):
            for biased in (scaled, *_biased(scaled)):
                if biased is not start and (typed := _summing_to(biased, value(total).dtype)):
                    yield typed
                    if total in typed.staying and typed.arguments.get("pre_add") is not None:
                        yield replace(typed, sum=total)


def _added(chain: Chain) -> Iterator[Chain]:
    total = chain.input
    if not chain.takes("pre_add"):
        return
    if not is_bias(total):
        for main, other in _splits(total, "add"):
            yield chain.before(total, "add", input=main, pre_add=other)
    if (triple := nodes.addcmul(total)) and chain.takes("pre_mul") and nodes.hides_no_write(total):
        term, *factors = triple
        for main, gate in (factors, factors[::-1]):
            if same_shape(main, total):
                yield operands.given(chain.before(total, "addcmul", input=main, pre_add=term), "pre_mul", gate)


def _scaled(chain: Chain) -> Iterator[Chain]:
    if chain.takes("pre_mul"):
        for main, gate in _splits(chain.input, "mul"):
            yield operands.given(chain.before(chain.input, "mul", input=main), "pre_mul", gate)


def _biased(chain: Chain) -> Iterator[Chain]:
    """Both terms of a residual sum may come from convolutions. With no `pre_mul` between them, their biases add up."""
    if not chain.takes("pre_bias"):
        return
    for name in ("input", "pre_add")[: 2 if chain.arguments.get("pre_mul") is None else 1]:
        if (unbiased := _without_bias(chain, name)) is not None:
            yield (chain := unbiased)


def _without_bias(chain: Chain, name: str) -> Chain | None:
    chain, total, alike = _behind_permutation(chain, chain.arguments.get(name))
    main, bias = next(((a, b) for a, b in _splits(total, "add") if is_small(b, a)), (None, None))
    if main is None or value(main).dtype != value(total).dtype:
        return None
    earlier = chain.arguments["pre_bias"]
    chain = operands.given(_with_add(chain, total), "pre_bias", bias)
    both = operands.combined(aten.add.Tensor, chain, earlier, alike(chain.arguments["pre_bias"]))
    return chain.having(pre_bias=both, **{name: alike(main)})


def _with_add(chain: Chain, add: Node) -> Chain:
    return chain.having(add) if is_bias(add) else chain.before(add, "add")


def _behind_permutation(chain: Chain, x: Any) -> tuple[Chain, Any, Callable[[Any], Any]]:
    """If `x` permutes a tensor, as from a convolution to a layer norm: that tensor, and how to permute others alike."""
    if isinstance(x, Derived) and x.target is aten.permute.default:
        order = x.args[1]
    elif order := nodes.permutation(x):
        chain = chain.having(x)
    else:
        return chain, x, lambda item: item

    return chain, x.args[0], lambda item: permuted(item, order)


def _summing_to(chain: Chain, dtype: torch.dtype) -> Chain | None:
    """Only `input` and `pre_add` decide the dtype of the kernels' sum."""
    terms = [name for name in ("input", "pre_add") if chain.arguments.get(name) is not None]
    narrow = chain
    for name in terms:
        if source := nodes.widened(chain.arguments[name]):
            narrow = narrow.having(chain.arguments[name], **{name: source})
    for option in (narrow, chain):
        first, last = (value(option.arguments[terms[index]]) for index in (0, -1))
        if torch.result_type(first, last) == dtype:
            return option
    return None


def _folds(chain: Chain, may_fold: Callable[[Node], bool]) -> Iterator[Chain]:
    """A pool's `input * pre_mul + pre_add`. Any run of small affine steps folds into the two operands."""
    while "pre_mul" in chain.arguments and (folded := _folded(_unrounded(chain), may_fold)):
        yield (chain := _unconverted(folded))


def _unrounded(chain: Chain) -> Chain:
    return chain.having(chain.input, input=chain.input.args[0]) if nodes.narrowed(chain.input) else chain


def _activated(chain: Chain) -> Chain | None:
    chain = _unrounded(chain)
    chain, node, alike = _behind_permutation(chain, chain.input)
    if (activation := nodes.activation(node)) is None or not nodes.hides_no_write(node):
        return None
    return _unconverted(chain.before(node, name_of(node), input=alike(node.args[0]), pre_activation=activation))


def _folded(chain: Chain, may_fold: Callable[[Node], bool]) -> Chain | None:
    node, scale, shift = (chain.arguments[name] for name in ("input", "pre_mul", "pre_add"))

    def shifted(term: Any) -> Any:
        scaled = operands.combined(aten.mul.Tensor, chain, term, scale)
        return operands.combined(aten.add.Tensor, chain, scaled, shift)

    for main, factor in _splits(node, "mul"):
        if scale is None or (is_small(factor, node) and is_small(scale, node)):
            return chain.before(
                node, "mul", input=main, pre_mul=operands.combined(aten.mul.Tensor, chain, factor, scale)
            )
    if shift is not None and not is_small(shift, node):
        return None
    for main, term in _splits(node, "add"):
        if (is_small(term, node) and (scale is None or is_small(scale, node))) or scale is shift is None:
            return _with_add(chain, node).having(input=main, pre_add=shifted(term))
    norm = _inference_batch_norm(node)
    if norm is None or not may_fold(node) or not (scale is None or is_small(scale, node)):
        return None
    factor, term = _as_affine(norm)
    pre_mul = operands.combined(aten.mul.Tensor, chain, factor, scale)
    return chain.before(node, "batch_norm", input=norm.input, pre_mul=pre_mul, pre_add=shifted(term))


def _inference_batch_norm(node: Any) -> Chain | None:
    try:
        norm = cores.find(node) if name_of(node) == "batch_norm" else None
    except Declined:
        return None
    return norm if norm is not None and not norm.arguments["training"] else None


def _as_affine(norm: Chain) -> tuple[Any, Any]:
    """The scale and shift of each channel."""
    dtype, names = accumulating(norm.input), ("running_mean", "running_var", "weight", "bias")
    mean, var, weight, bias = (None if x is None else cast(x, dtype) for x in map(norm.arguments.get, names))
    scale = derive(aten.rsqrt.default, derive(aten.add.Tensor, var, norm.arguments["eps"]))
    scale = operands.combined(aten.mul.Tensor, norm, scale, weight)
    shift = derive(aten.neg.default, derive(aten.mul.Tensor, mean, scale))
    shift = operands.combined(aten.add.Tensor, norm, shift, bias)
    return per_channel(scale, value(norm.input).dim()), per_channel(shift, value(norm.input).dim())
