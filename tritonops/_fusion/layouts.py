"""Foresees which dim of each tensor will be innermost once Inductor has chosen the layouts."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from .._compat.graphs import example_of
from . import nodes
from .nodes import name_of
from .values import Derived, aliases, dim_order, numel, parts, sizes, unfit, value

_CONTIGUOUS = (*nodes.PRODUCTS, "layer_norm", "rms_norm")
_PLANAR = ("conv2d", "conv_transpose2d")


def traced_innermost(item: Any) -> int | None:
    telling = [d for d in dim_order(item) if sizes(item)[d] > 1]
    return telling[-1] if telling else None


class Layouts:
    """Inductor may run convolutions channels-last, whatever the model says. All else follows its input."""

    def __init__(self, graph: Graph, optimized: bool) -> None:
        self._convolves_channels_last = optimized and _pays_to_convert(graph)
        self._innermost: dict[Any, int | None] = {}
        for node in graph.nodes:
            self.innermost(node)  # in order, so that it never recurses deeply

    def innermost(self, item: Any) -> int | None:
        if item not in self._innermost:
            self._innermost[item] = None if not isinstance(value(item), Tensor) or unfit(item) else self._foresee(item)
        return self._innermost[item]

    def _foresee(self, item: Node | Derived) -> int | None:
        name, rank = name_of(item), value(item).dim()
        if name in _PLANAR and self._convolves_channels_last:
            return 1
        sources = [part for part in parts(item.args) if self.innermost(part) is not None]
        if sources and aliases(item, sources[0]):
            return self._through_view(item, sources[0])
        sources = [source for source in sources if value(source).dim() == rank]
        if not sources or name in _CONTIGUOUS:
            return traced_innermost(item)
        if name in nodes.CONVOLUTIONS:
            return 1 if rank > 3 and self.innermost(sources[0]) == 1 else traced_innermost(item)
        return self.innermost(max(sources, key=numel))

    def _through_view(self, view: Any, source: Any) -> int | None:
        dim = self.innermost(source)
        if dim is not None and dim != traced_innermost(source):
            wanted = sizes(source)[dim], example_of(value(source).stride(dim))
            steps = zip(sizes(view), map(example_of, value(view).stride()), strict=True)
            return next((d for d, step in enumerate(steps) if step == wanted), traced_innermost(view))
        return traced_innermost(view)


def _pays_to_convert(graph: Graph) -> bool:
    """As Inductor judges it: not under dynamic shapes, nor where grouped convolutions do a third of the work."""
    work = {True: 0, False: 0}
    for node in graph.nodes:
        if name_of(node) in nodes.CONVOLUTIONS and isinstance(value(node), Tensor):
            if has_free_symbols(value(node)):
                return False
            filters = nodes.argument(node, 1, "weight")
            is_grouped = nodes.argument(node, 6, "groups", default=1) != 1 and sizes(filters)[1] > 1
            work[is_grouped] += numel(node) * numel(filters) // sizes(filters)[0]
    return 2 * work[True] <= work[False]
