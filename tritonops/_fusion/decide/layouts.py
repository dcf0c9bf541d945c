"""Foresees which dim of each tensor will be innermost once Inductor has chosen the layouts."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from ..graph import calls
from ..graph.calls import name_of
from ..graph.derived import is_view, parts
from ..graph.memory import Memory
from ..graph.metadata import Operand, example_numel, example_sizes, example_strides, is_tensor, unfit, value

_CONTIGUOUS = (*calls.PRODUCTS, "layer_norm", "rms_norm")
_RELAYING = ("pad", "contiguous")  # these lie as they were traced, unless they are images
_PLANAR = ("conv2d", "conv_transpose2d")
_NODES_PER_CONVOLUTION = 300  # from this many, Inductor leaves convolutions in the model's layout
# Inductor counts nodes once it has decomposed them. These become about so many, and the rest stay one.
_DECOMPOSED = {
    "layer_norm": 11, "rms_norm": 8, "group_norm": 19, "instance_norm": 12, "batch_norm": 20, "normalize": 6,
    "linear": 4, "matmul": 6, "scaled_dot_product_attention": 2, "softmax": 6, "gelu": 7, "silu": 5, "dropout": 0,
    "interpolate": 15,
}  # fmt: skip


def traced_innermost(item: object) -> int | None:
    pairs = enumerate(zip(example_sizes(item), example_strides(item), strict=True))
    return min(((stride, -d, d) for d, (n, stride) in pairs if n > 1), default=(None,))[-1]


def converts_convolutions(graph: Graph, inductor: Mapping[str, object]) -> bool:
    """Whether Inductor, with these settings, will run the convolutions channels-last whatever the model says.

    It does not under dynamic shapes, in a graph that is mostly something else, or where grouped convolutions do a
    third of the work.
    """
    if not inductor.get("layout_optimization") or inductor.get("force_layout_optimization"):
        return bool(inductor.get("layout_optimization"))
    convolutions = [node for node in graph.nodes if name_of(node) in calls.CONVOLUTIONS and is_tensor(node)]
    nodes = sum(_DECOMPOSED.get(calls.own_op(node) or name_of(node), 1) for node in graph.nodes)
    if nodes >= _NODES_PER_CONVOLUTION * len(convolutions):
        return False
    work = {True: 0, False: 0}
    for node in convolutions:
        if has_free_symbols(value(node)):
            return False
        filters = calls.argument(node, 1, "weight")
        is_grouped = calls.argument(node, 6, "groups", default=1) != 1 and example_sizes(filters)[1] > 1
        work[is_grouped] += example_numel(node) * example_numel(filters) // example_sizes(filters)[0]
    return 2 * work[True] <= work[False]


def relaid_weights(graph: Graph) -> dict[Node, Node]:
    """By convolution, the weights that Inductor will have to copy if it runs them channels-last."""
    weights = {node: calls.argument(node, 1, "weight") for node in graph.nodes if name_of(node) in _PLANAR}
    plain = {node: w for node, w in weights.items() if w.op in ("placeholder", "get_attr") and not unfit(w)}
    return {node: w for node, w in plain.items() if example_sizes(w)[1] > 1 and traced_innermost(w) in (2, 3)}


class Layouts:
    """All but convolutions and the ops that always give contiguous results follow their largest operand."""

    def __init__(self, memory: Memory, converts_convolutions: bool) -> None:
        self._effects, self._converts_convolutions = memory.effects, converts_convolutions
        self._innermost: dict[Operand, int | None] = {}
        for node in memory.effects:
            self.innermost(node)  # in order, so that it never recurses deeply

    def innermost(self, item: Operand) -> int | None:
        if item not in self._innermost:
            self._innermost[item] = None if not is_tensor(item) or unfit(item) else self._foresee(item)
        return self._innermost[item]

    def _foresee(self, item: Operand) -> int | None:
        name, rank = calls.own_op(item) or name_of(item), value(item).dim()
        if name in _PLANAR and self._converts_convolutions:
            return 1
        sources = [part for part in parts(item.args) if self.innermost(part) is not None]
        if sources and self._is_alias(item):
            return self._through_view(item, sources[0])
        sources = [source for source in sources if value(source).dim() == rank]
        if not sources or name in _CONTIGUOUS or (name in _RELAYING and rank != 4):
            return traced_innermost(item)
        if name in calls.CONVOLUTIONS:
            return 1 if rank > 3 and self.innermost(sources[0]) == 1 else traced_innermost(item)
        return self.innermost(max(sources, key=example_numel))

    def _is_alias(self, item: Operand) -> bool:
        if not isinstance(item, Node):
            return is_view(item)
        return self._effects[item].is_view or self._effects[item].returns is not None

    def _through_view(self, view: Operand, source: Operand) -> int | None:
        dim = self.innermost(source)
        if dim is not None and dim != traced_innermost(source):
            wanted = example_sizes(source)[dim], example_strides(source)[dim]
            steps = zip(example_sizes(view), example_strides(view), strict=True)
            return next((d for d, step in enumerate(steps) if step == wanted), traced_innermost(view))
        return traced_innermost(view)
