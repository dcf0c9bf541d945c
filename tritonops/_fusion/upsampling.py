"""Has a planar image stored channels-last before it is enlarged for a channels-last convolution.

Inductor would transpose as it enlarges, by computed indices, and so read a 32-byte sector for each element of the
larger image. Transposing the small one first is a pass over a quarter of the elements or fewer, in whole cache lines.
Video VAEs have such a step wherever a 3-D convolution is followed by a 2-D one.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from .._core.report import Entry, Evidence
from . import reporting
from .decide.layouts import Layouts
from .graph import calls
from .graph.calls import argument, name_of
from .graph.derived import aten, cast, derive, emit
from .graph.memory import Memory
from .graph.metadata import example_bytes, example_numel, is_float_tensor, unfit, value
from .graph.strides import Strides
from .settings import UPSAMPLING

_RESIZING = ("interpolate", "upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d")
_LEAST_GROWTH = 4  # in elements
_LEAST_BYTES = 1 << 20  # of the small image, under which the launch costs more than the wide reads save


def transpose_before_upsampling(graph: Graph, strides: Strides, is_gpu: Callable[[torch.device], bool]) -> list[Entry]:
    """For a graph whose convolutions Inductor will run channels-last, which it does only for fixed sizes."""
    found = [node for node in graph.nodes if _enlarges(node) and _feeds_a_convolution(node)]
    found = [node for node in found if is_gpu(value(node).device) and node not in strides.pinned]
    if not found:
        return []
    layouts, done = Layouts(Memory(graph), converts_convolutions=True), list[Entry]()
    for node in found:
        given = argument(node, 0)
        is_widened = calls.widened(given) is not None and given.next is node  # so nothing writes in between
        x = argument(given, 0) if is_widened else given
        if layouts.innermost(given) in (2, 3) and example_bytes(x) >= _LEAST_BYTES:
            pixels = derive(aten.clone.default, x, memory_format=torch.channels_last)
            # Inductor picks the layout of a copy itself, unless its strides are seen.
            stored = derive(aten.as_strided.default, pixels, list(value(pixels).shape), list(value(pixels).stride()))
            with graph.inserting_before(node):
                node.update_arg(0, old := emit(derive(aten.alias.default, given), given, {}))
                strides.stands_for(given, old)
                strides.replace(old, emit(cast(stored, value(given).dtype), given, {}))
            graph.erase_node(old)
            done.append(reporting.entry(node, UPSAMPLING, "the same, of a channels-last copy", Evidence()))
    return done


def _enlarges(node: Node) -> bool:
    x = argument(node, 0)
    if name_of(node) not in _RESIZING or not is_float_tensor(x) or unfit(x) or unfit(node) or value(x).dim() != 4:
        return False
    is_fixed = all(isinstance(n, int) for n in value(x).shape)
    return is_fixed and example_numel(node) >= _LEAST_GROWTH * example_numel(x)


def _feeds_a_convolution(node: Node) -> bool:
    return any(name_of(x) == "conv2d" or (calls.converted(x) and _feeds_a_convolution(x)) for x in node.users)
