"""The norms beside a convolution or a linear layer, and the steps by which models join them to it.

In front, a batch norm, an excitation or the second half of a global response norm becomes the prologue. Behind, a batch
norm joins the epilogue, and a global pool or the first half of that norm becomes the op's statistics.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from ...._core.fused import AFTER
from ...._core.geometry import accumulator
from ...graph import calls
from ...graph.biases import is_bias, parted_bias
from ...graph.calls import name_of, sole_user
from ...graph.derived import aten, cast, derive, per_channel, permuted, unpermuted
from ...graph.metadata import Operand, is_float_tensor, same_shape, same_sizes, value
from ..match import Match
from ..rules import Stage, grows
from .destinations import padding_of
from .direct import inference_batch_norm
from .epilogue import epilogues
from .prologue import as_prologue
from .spelled_out import by_vector_norm, is_global_mean

_NORM = {"running_mean": "norm_mean", "running_var": "norm_var", "weight": "norm_weight", "bias": "norm_bias"}


def _channel_dim(layer: Match) -> int | None:
    """None for another op, and for a layer with no batch or no output channels."""
    rank = value(layer.input).dim()
    if layer.op not in calls.LAYERS or value(layer.anchor).dim() != rank:
        return None
    return (1 if rank == 4 else None) if layer.op == "conv2d" else (rank - 1 or None)


def _pixel_dims(layer: Match) -> list[int]:
    return [d for d in range(1, value(layer.input).dim()) if d != _channel_dim(layer)]


@grows(Stage.OPERANDS)
def padded(layer: Match) -> Iterator[Match]:
    """`F.pad` with zeros, by which models ported from TensorFlow get "same" padding at a stride."""
    if layer.op != "conv2d" or not _channel_dim(layer) or layer.has_prologue:
        return
    pad, own = layer.input, layer.arguments["padding"]
    source = calls.argument(pad, 0)
    margins, fill = padding_of(pad, source) or ({}, 0)
    if margins and margins.keys() <= {2, 3} and fill == 0 and own in (0, (0,), (0, 0), [0], [0, 0], "valid"):
        yield layer.before(pad, "pad", input=source, padding=tuple(margins.get(d, (0, 0)) for d in (2, 3)))


@grows(Stage.PROLOGUE)
def prologues(layer: Match) -> Iterator[Match]:
    """Only of an input in the layer's own dtype: autocast would round any other before the prologue."""
    if layer.op not in calls.LAYERS or not _channel_dim(layer) or layer.has_prologue:
        return
    if (function := calls.activation(node := layer.input)) is not None:
        layer = layer.before(node, name_of(node), input=node.args[0], pre_activation=function)
    for read in (_batch_norm, _excitation, _response):
        if (match := read(layer)) is not None and value(match.input).dtype == layer.stream_dtype:
            yield match


def _batch_norm(layer: Match) -> Match | None:
    return as_prologue(layer) if _channel_dim(layer) == 1 else None


def _excitation(layer: Match) -> Match | None:
    """`x * gate`, where the model also pools `x`, and the gate is the same at every pixel."""
    for x, gate in calls.either_way(layer.input, "mul"):
        if is_float_tensor(x) and is_float_tensor(gate) and same_shape(x, layer.input) and _pixel_dims(layer):
            shape = [1] * (value(x).dim() - value(gate).dim()) + list(value(gate).shape)
            is_by_sample = all(same_sizes([shape[d]], [1]) for d in _pixel_dims(layer))
            if is_by_sample and any(is_global_mean(user, _pixel_dims(layer)) for user in x.users):
                return layer.before(layer.input, "excitation", input=x, pre_mul=gate)
    return None


def _response(layer: Match) -> Match | None:
    """`x * (1 + weight * gain) + bias`. The gain is small, and stays the graph's to compute."""
    sums = (layer.input, *calls.operands(layer.input, "add"))
    terms = [term for total in sums for term in (*calls.operands(total, "add"), *calls.addcmul(total))]
    norms = (_response_norm(user, layer) for x in terms if isinstance(x, Node) for user in x.users)
    norm = next((norm for norm in norms if norm is not None and norm.last is layer.input), None)
    if norm is None:
        return None
    x = calls.argument(norm.anchor, 0)
    gain = next(member for member in norm.members if name_of(member) == "div")
    weight, bias = (norm.arguments[name] for name in ("weight", "bias"))
    if _channel_dim(layer) == 1:
        weight, bias = (per_channel(vector, value(x).dim()) for vector in (weight, bias))
    factor = derive(aten.mul.Tensor, *(cast(each, accumulator(value(x).dtype)) for each in (gain, weight)))
    match = layer.having(*(member for member in norm.members if member > gain))
    return match.before(norm.last, norm.op, input=x, pre_mul=derive(aten.add.Tensor, factor, 1), pre_add=bias)


def _response_norm(node: Node, layer: Match) -> Match | None:
    """The global response norm that starts at this node, if its channels are the layer's."""
    norm = by_vector_norm(node) if name_of(node) == "norm" and calls.dims(node, 2) == _pixel_dims(layer) else None
    return norm if norm is not None and norm.op == "global_response_norm" else None


@grows(Stage.EPILOGUE)
def batch_norm_behind(layer: Match) -> Iterator[Match]:
    if layer.op not in calls.LAYERS or _channel_dim(layer) != 1:
        return
    if any(layer.arguments.get(name) is not None for name in (*_NORM.values(), *AFTER)):
        return
    if (add := sole_user(layer.last)) is not None and is_bias(add):
        layer = layer.after(add, None, bias=parted_bias(add))
    norm = inference_batch_norm(sole_user(layer.last))
    if norm is None or norm.input is not layer.last:
        return
    # A call of our own batch norm may have steps behind it already.
    behind = {name: norm.arguments[name] for name in AFTER if norm.arguments[name] is not None}
    if behind.keys() <= layer.arguments.keys():
        vectors = {role: norm.arguments[name] for name, role in _NORM.items()}
        yield (match := layer.after(norm.anchor, "batch_norm", norm_eps=norm.arguments["eps"], **vectors, **behind))
        yield from epilogues(match)


@grows(Stage.TAIL)
def statistics(layer: Match) -> Iterator[Match]:
    if layer.op not in calls.LAYERS or not _channel_dim(layer) or not _pixel_dims(layer):
        return
    for user in layer.last.users:
        if calls.argument(user, 0) is not layer.last:
            continue
        if is_global_mean(user, _pixel_dims(layer)) and value(user).dtype == layer.stream_dtype:
            yield _with_statistic(layer, user, "mean")
        elif _response_norm(user, layer) is not None:
            yield _with_statistic(layer, user, "norm")


def _with_statistic(layer: Match, node: Node, statistic: str) -> Match:
    dtype: torch.dtype = value(node).dtype

    def view(result: Operand) -> Operand:
        is_kept = value(node).dim() == value(result).dim()
        return cast(result if is_kept else derive(aten.flatten.using_ints, result, 1), dtype)

    match = layer.having(node, return_statistics=True, statistic=statistic)
    return replace(match, steps=(*layer.steps, statistic), extras=(node,), extra_view=view)


@grows(Stage.TAIL)
def residual_behind_permutation(layer: Match) -> Iterator[Match]:
    """ConvNeXt runs its linear layers on a permuted image, and permutes back before it adds the shortcut."""
    image = sole_user(layer.last)
    if layer.op != "linear" or image is None or not layer.takes("post_add") or not (order := calls.permutation(image)):
        return
    total = sole_user(image)
    shortcut = calls.other_operand(total, "add", image)
    if total is not None and is_float_tensor(shortcut) and same_shape(shortcut, image):
        match = layer.having(image).after(total, "add", post_add=unpermuted(shortcut, order))
        yield replace(match, view=lambda y: permuted(y, order))
