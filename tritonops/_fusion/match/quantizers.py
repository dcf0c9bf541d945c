"""Recognizes the steps that quantize a tensor by the largest magnitude of each row or block.

There are too many spellings to list: float4 alone takes some forty steps on bits. So the graph has to show only that
each block is treated alike and on its own. What the steps do to a block is found by running them on samples.
"""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ..._core.quantized import E4M3, E8M0, FLOAT4, NVFP4_BLOCK, TOPS, Format
from ..._reference import quantization as reference
from ..graph import calls
from ..graph.calls import argument, name_of
from ..graph.effects import effects_of
from ..graph.metadata import constant, is_float_tensor, is_number, is_tensor, same_shape, same_sizes, unfit, value

_DEPTH = 6  # steps from a tensor to the `amax` of its blocks
_REACH = 200  # nodes from a tensor to its codes
_REGROUPING = (*calls.RESHAPES, "unsqueeze", "squeeze", "contiguous", "getitem")
_ELEMENTWISE = (*calls.CASTS, "where", "full_like", "lshift", "rshift", "view")  # though ATen does not tag them so

_SAMPLES = 512  # blocks
_LEAST_EXPONENT, _MOST_EXPONENT = -12, 40  # of their peaks. Below that, models differ in the floor that they put on it
_SAMPLED_SCALE = 0.046  # of the whole tensor: no power of two, so that it shows in the blocks' scales
_ROUNDING = 2.0**-7  # of the steps themselves, which may be in bfloat16


class _Kind(enum.Enum):
    """What a tensor has one value for."""

    ELEMENT = enum.auto()
    PAIR = enum.auto()
    BLOCK = enum.auto()


class Quantizer(NamedTuple):
    codes: Node  # float4 comes in bytes
    scales: Node  # float8_e8m0fnu may too
    members: frozenset[Node]
    keywords: dict[str, Any]  # of the quantized norms


def find(y: Node) -> Quantizer | None:
    if not is_float_tensor(y) or value(y).dim() == 0 or (peak := _peak(y)) is None:
        return None
    if value(y).dtype == torch.float64:  # the ops' scales have only float32's digits
        return None
    width, block = (constant(value(x).shape[-1]) for x in (y, peak.args[0]))
    if not width or not block or width % block != 0:
        return None
    steps = _Steps(y, peak, block)
    if (codes := steps.up_to_codes()) is None:
        return None
    members = steps.leading_to(codes)
    used = [node for node in members if steps.kinds[node] is _Kind.BLOCK and not members.issuperset(node.users)]
    if len(used) != 1:
        return None
    try:
        run = _Run(steps, members)
        format = run.format(codes, used[0])
    except (RuntimeError, ValueError, TypeError):  # a step needs more than the samples, or cannot run on the CPU
        return None
    if format is None or format.is_nvfp4 != (block == NVFP4_BLOCK):
        return None
    keywords = {
        "out_dtype": format.dtype,
        "block_size": None if block == width and not format.is_nvfp4 else block,
        "power_of_two": format.power_of_two,
        "global_scale": run.scale,
    }
    return Quantizer(codes, used[0], frozenset(run.values.keys() - {y, run.scale}), keywords)


def _peak(y: Node) -> Node | None:
    latest = [y]
    for _ in range(_DEPTH):
        latest = [user for node in latest for user in node.users if argument(user, 0) is node]
        for node in latest:
            if name_of(node) == "amax" and calls.dims(node, 1) == [value(node.args[0]).dim() - 1]:
                return node
        latest = [node for node in latest if name_of(node) in (*_REGROUPING, *calls.CASTS, "abs")]
    return None


def _is_scalar(node: Node) -> bool:
    return is_tensor(node) and all(constant(n) == 1 for n in value(node).shape)


def _regroups(node: Node) -> bool:
    """Whether it holds its operand's elements in the same order, whatever its shape."""
    source, name = argument(node, 0), name_of(node)
    if name not in _REGROUPING or not is_tensor(source) or (name == "getitem" and not effects_of(node).is_view):
        return False
    counts = [math.prod(value(x).shape) for x in (node, source)]
    return value(node).dtype == value(source).dtype and same_sizes(counts[:1], counts[1:])


def _is_elementwise(node: Node) -> bool:
    return effects_of(node).is_elementwise or name_of(node) in _ELEMENTWISE or calls.is_exponent_rounded_up(node)


class _Steps:
    """The nodes that follow from `y`, and in which each value depends on one block alone."""

    def __init__(self, y: Node, peak: Node, block: int) -> None:
        self.y, self.peak, self._block = y, peak, block
        self.kinds = {y: _Kind.ELEMENT}

    def up_to_codes(self) -> Node | None:
        node = self.y
        for _ in range(_REACH):
            if (node := node.next).op == "output":
                break
            if any(x in self.kinds for x in node.all_input_nodes) and (kind := self._kind_of(node)):
                self.kinds[node] = kind
                operands = [self.kinds.get(x) for x in node.all_input_nodes]
                if operands == [_Kind.PAIR] * 2 or (kind is _Kind.ELEMENT and value(node).dtype in TOPS):
                    return node
        return None

    def leading_to(self, last: Node) -> set[Node]:
        found = {last}
        for node in reversed(self.kinds):
            if not found.isdisjoint(node.users):
                found.add(node)
        return found - {self.y}

    def _kind_of(self, node: Node) -> _Kind | None:
        if not is_tensor(node) or unfit(node):
            return None
        first = self.kinds.get(node.all_input_nodes[0])
        if node is self.peak:
            return _Kind.BLOCK if first is _Kind.ELEMENT else None
        if _regroups(node):
            return first
        if calls.every_other(node) is not None:
            is_half = same_sizes([2 * value(node).shape[-1]], value(node.args[0]).shape[-1:])
            return _Kind.PAIR if first is _Kind.ELEMENT and is_half else None
        operands = [x for x in node.all_input_nodes if x in self.kinds or (is_tensor(x) and not _is_scalar(x))]
        kinds = {self.kinds.get(x) for x in operands if same_shape(x, node)}
        if not _is_elementwise(node) or len(kinds) != 1:
            return None
        kind, shape = kinds.pop(), value(node).shape
        for x in operands:
            if not same_shape(x, node):
                is_spread = same_sizes(value(x).shape, [*shape[:-1], 1]) and constant(shape[-1]) == self._block
                if not is_spread or (kind, self.kinds.get(x)) != (_Kind.ELEMENT, _Kind.BLOCK):
                    return None
        return kind


class _Run:
    """The steps' values for a matrix whose rows are blocks."""

    def __init__(self, steps: _Steps, members: set[Node]) -> None:
        dtype = value(steps.y).dtype
        most = min(_MOST_EXPONENT, math.floor(math.log2(torch.finfo(dtype).max)))
        noise = torch.randn(_SAMPLES, NVFP4_BLOCK, generator=torch.Generator().manual_seed(0), device="cpu").float()
        peaks = torch.logspace(_LEAST_EXPONENT, most, _SAMPLES, 2, dtype=torch.float32, device="cpu")[:, None]
        self._y = (noise / noise.abs().amax(-1, keepdim=True) * peaks).to(dtype)
        self.scale: Node | None = None  # the one operand that comes from elsewhere
        self.values: dict[Node, Any] = {steps.y: self._y.clone()}
        for node in sorted(members):
            if node is steps.peak:
                self.values[node] = self._of(argument(node, 0)).amax(-1, keepdim=True)
            elif (start := calls.every_other(node)) is not None:
                self.values[node] = self._of(argument(node, 0))[:, start::2]
            else:
                self.values[node] = self._called(node)

    def _of(self, node: Node) -> Any:
        if is_number(node):
            return float(value(node))
        if node not in self.values:
            is_constant = name_of(node) == "tensor" and not node.all_input_nodes
            if not _is_scalar(node):
                raise ValueError("an operand varies")
            if is_constant:
                self.values[node] = torch.tensor(node.args[0], dtype=value(node).dtype, device="cpu")
            elif self.scale is None and not any(name_of(x) == "tensor" for x in node.all_input_nodes):
                self.scale = node
                self.values[node] = torch.tensor(_SAMPLED_SCALE, dtype=value(node).dtype, device="cpu")
            elif _regroups(node) or _is_elementwise(node):
                self.values[node] = self._called(node)
            else:
                raise ValueError("there is a second scale")
        return self.values[node]

    def _called(self, node: Node) -> Any:
        if _regroups(node):
            return self._of(argument(node, 0))
        if calls.is_exponent_rounded_up(node):
            return (self._of(argument(node, 0)).double().log2().ceil() + 127).to(value(node).dtype)
        if name_of(node) in calls.CASTS and value(node).device == value(node.args[0]).device:
            return self._of(argument(node, 0)).to(value(node).dtype)
        args: Any = map_arg(node.args, self._of)
        kwargs = map_arg(node.kwargs, self._of)
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def format(self, codes: Node, scales: Node) -> Format | None:
        """That in which the ops give the same scales and codes."""
        y, q, found = self._y.float(), self.values[codes], self.values[scales]
        q = q.view(FLOAT4) if q.dtype == torch.uint8 else q
        found = found.view(E8M0) if found.dtype == torch.uint8 else found
        scale = None if self.scale is None else self.values[self.scale]
        if q.dtype not in TOPS or not found.is_floating_point() or (scale is not None and found.dtype != E4M3):
            return None
        block = NVFP4_BLOCK if found.dtype == E4M3 else None
        for power_of_two in (False, True):
            format = Format(q.dtype, block, found.dtype, power_of_two, swizzled=False)
            if torch.allclose(found.float(), reference.scales_of(y, format, scale), rtol=_ROUNDING, atol=0):
                return format if _are_rounded(q, y / reference.divisors(y, format, found.float(), scale)) else None
        return None


def _are_rounded(q: Tensor, exact: Tensor) -> bool:
    """To the nearest code, but for values that are almost halfway."""
    bounds = (reference.rounded(exact + side * _ROUNDING * exact.abs(), q.dtype).to(q.dtype) for side in (-1, 1))
    low, codes, high = map(reference.widened, (next(bounds), q, next(bounds)))
    return bool(((low <= codes) & (codes <= high)).all())
