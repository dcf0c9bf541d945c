"""Extends a row norm over the steps that quantize its result to four or eight bits."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from ...._core.quantized import E8M0, FLOAT4
from ...graph import calls
from ...graph.derived import aten, cast, derive, size
from ...graph.memo import recalled
from ...graph.metadata import Operand, constant, same_sizes, value
from .. import quantizers
from ..match import Declined, Match
from ..rules import Stage, grows

_MANTISSA = 23  # bits of a float32
_OPS = {"layer_norm": "quantized_layer_norm", "rms_norm": "quantized_rms_norm", "gated_rms_norm": "quantized_rms_norm"}


@dataclass(frozen=True, eq=False)
class Quantized(Match):
    """`last` holds the codes, and the first of `extras` the scales."""

    def results(self, follows_autocast: bool = False) -> list[Operand]:
        call = self.call()
        made: list[Operand] = [derive(operator.getitem, call, i) for i in range(len(self.replaced))]
        (codes, scales, *total), wanted = made, value(self.extras[0]).dtype
        if value(codes).dtype == FLOAT4:
            codes = derive(aten.view.dtype, codes, torch.uint8)
        if wanted in (torch.uint8, E8M0):
            words = derive(aten.view.dtype, scales, torch.int32)
            bits = derive(aten.bitwise_right_shift.Tensor_Scalar, words, _MANTISSA)
            scales = derive(aten.view.dtype, cast(bits, torch.uint8), wanted)
        return [self._shaped(codes, self.last), self._shaped(cast(scales, wanted), self.extras[0]), *total]

    def _shaped(self, result: Operand, like: Node) -> Operand:
        rows = value(self.input).shape[:-1]
        shape = [
            size(self.input, d) if same_sizes([n], rows[d : d + 1]) else constant(n) or -1
            for d, n in enumerate(value(like).shape)
        ]
        if shape.count(-1) > 1:
            raise Declined("it regroups sizes that vary")
        return derive(aten.reshape.default, result, shape)


@grows(Stage.QUANTIZATION)
def quantized(norm: Match) -> Iterator[Match]:
    kept = dict(norm.arguments)
    shape, group_size = kept.pop("normalized_shape", [None]), kept.pop("group_size", None)
    if norm.op not in _OPS or len(value(shape)) != 1 or group_size is not None:
        return
    if calls.widened(norm.last):  # the match that ends before the cast reads it as one of the quantizer's steps
        return
    if found := recalled((quantized, norm.last, *norm.last.users), lambda: quantizers.find(norm.last)):
        match = norm.becoming(_OPS[norm.op], **kept | found.keywords).having(*found.members)
        yield match.after(found.codes, "quantization").as_a(Quantized, extras=(found.scales, *norm.extras))
