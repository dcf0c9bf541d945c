"""Reads the steps that quantize a tensor by the largest magnitude of each row or block.

The reading goes backwards from the codes. Each step must be one that the quantized norms perform, with their
constants; any other is refused by name. Models order their products and divisions in many ways, so those are gathered
into a `_Product`, which is then compared with the op's own.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._core.quantized import BLOCK_SIZES, E4M3, E8M0, FLOAT4, LEAST_E8M0_SCALE, LEAST_NVFP4_SCALE, NVFP4_BLOCK, TOPS
from ..graph import calls
from ..graph.calls import argument, name_of
from ..graph.derived import aten, derive
from ..graph.effects import effects_of
from ..graph.metadata import (
    constant,
    equals,
    is_float_tensor,
    is_number,
    is_tensor,
    same_shape,
    same_sizes,
    unfit,
    value,
)
from . import bitwise
from .rules import Refused

_DEPTH = 6  # steps from a tensor to the `amax` of its blocks
_REACH = 200  # nodes from there to its codes
_REGROUPING = (*calls.RESHAPES, "unsqueeze", "squeeze", "contiguous", "getitem")
_ROUNDING = 2.0**-22  # of constants such as 1 / 448, in float32
_FACTORS = 2.0**20  # beyond this or its inverse, the order of a model's factors could decide what overflows


class Quantizer(NamedTuple):
    codes: Node  # float4 comes in bytes
    scales: Node  # float8_e8m0fnu may too
    members: frozenset[Node]
    keywords: dict[str, Any]  # of the quantized norms


class _Scales(NamedTuple):
    """The op's own: `max(amax, floor) / top`, rounded in some way."""

    floor: float = 0.0
    power_of_two: bool = False
    outer: tuple[tuple[Node, int], ...] | None = None  # of NVFP4's: any scale of the whole tensor, with its power


class _Product(NamedTuple):
    """A number times some of these, each to the power 1 or -1: the tensor, `_Scales`, and NVFP4's global scale."""

    factor: float
    powers: dict[Hashable, int]

    def inverse(self) -> _Product:
        return _Product(1 / (self.factor or math.nan), {base: -power for base, power in self.powers.items()})

    def equals(self, powers: dict[Hashable, int]) -> bool:
        return self.powers == powers and abs(self.factor - 1) <= _ROUNDING

    @property
    def scales(self) -> _Scales | None:
        return next((base for base in self.powers if isinstance(base, _Scales)), None)


def find(y: Node) -> Quantizer | None:
    """None where nothing quantizes `y`. Raises `Refused` where something does, but not as the ops do."""
    if not is_float_tensor(y) or value(y).dim() == 0 or (peak := _peak(y)) is None:
        return None
    if not (following := _up_to_codes(peak, y)):
        return None
    width, block = (constant(value(x).shape[-1]) for x in (y, peak.args[0]))
    if not width or not block or width % block != 0 or block not in (width, *BLOCK_SIZES):
        raise _refusal(peak, "it spans neither a row of fixed width nor a block that the op has")
    return _Reader(y, following, block).quantizer(is_by_row=block == width)


def _peak(y: Node) -> Node | None:
    latest = [y]
    for _ in range(_DEPTH):
        latest = [user for node in latest for user in node.users if argument(user, 0) is node]
        for node in latest:
            if name_of(node) == "amax" and calls.dims(node, 1) == [value(node.args[0]).dim() - 1]:
                return node
        latest = [node for node in latest if _keeps_values(node) or name_of(node) == "abs"]
    return None


def _up_to_codes(peak: Node, y: Node) -> set[Node]:
    """The nodes that follow from `peak`, up to the first that has eight bits or four for each element of `y`."""
    node, following = peak, {peak}
    for _ in range(_REACH):
        if (node := node.next).op == "output":
            break
        if operands := following.intersection(node.all_input_nodes):
            following.add(node)
            dtype = value(node).dtype if is_tensor(node) else None
            is_packed = dtype == torch.uint8 and len(operands) == 2 and _has_one_for(2, node, y)
            if is_packed or (dtype in TOPS and _has_one_for(1, node, y)):
                return following
    return set()


def _has_one_for(count: int, node: Node, other: Node) -> bool:
    """Whether `node` has one element for each `count` of the other's."""
    return same_sizes([count * math.prod(value(node).shape)], [math.prod(value(other).shape)])


def _is_scalar(node: object) -> bool:
    return is_tensor(node) and all(constant(n) == 1 for n in value(node).shape)


def _keeps_values(node: object) -> bool:
    """Whether it holds its operand's numbers in the same order, whatever its shape."""
    source, name = argument(node, 0), name_of(node)
    if not isinstance(node, Node) or not is_tensor(node) or not is_tensor(source):
        return False
    before, after = value(source), value(node)
    if name in calls.CASTS:
        is_widened = after.dtype == torch.float32 and before.is_floating_point() and before.dtype.itemsize < 4
        return before.device == after.device and (is_widened or before.dtype == after.dtype)
    is_regrouped = name in _REGROUPING and (name != "getitem" or effects_of(node).is_view)
    return is_regrouped and before.dtype == after.dtype and _has_one_for(1, node, source)


def _refusal(node: Node, why: str = "the op has no such step, or not with these constants") -> Refused:
    numbers = [str(item) for item in (*node.args, *node.kwargs.values()) if isinstance(item, (int, float, torch.dtype))]
    return Refused(node, "quantization", f"{name_of(node) or node.name}({', '.join(numbers)}): {why}")


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def _spelled(node: Node) -> tuple[Any, ...]:
    """A call's name and its operands, in one spelling. Empty if it has any other argument."""
    name, x, dtype = name_of(node).strip("_"), argument(node, 0), value(node).dtype
    if calls.is_exponent_rounded_up(node):
        return "rounded_up_exponent", x
    if not is_tensor(x):
        return () if node.kwargs else (name, *node.args)
    if name_of(node) in calls.CASTS:
        return ("to", x, dtype) if value(x).device == value(node).device else ()
    if name == "full_like":
        return name, x, argument(node, 1, "fill_value"), dtype
    if (start := calls.every_other(node)) is not None and same_sizes([2 * value(node).shape[-1]], value(x).shape[-1:]):
        return "every_other", x, start
    if pair := calls.operands(node, "maximum"):
        return "clamp", *sorted(pair, key=lambda item: name_of(item) == "tensor"), None
    if name in ("clamp", "clip", "clamp_min") and "out" not in node.kwargs:
        return "clamp", x, argument(node, 1, "min"), argument(node, 2, "max")
    if node.kwargs:
        return ()
    return ("sub", *node.args[1::-1], *node.args[2:]) if name == "rsub" else (name, *node.args)


class _Reader:
    def __init__(self, y: Node, following: set[Node], block: int) -> None:
        self._y, self._following, self._block = y, following, block
        self._peak, self._codes = min(following), max(following)
        self._dtype = FLOAT4 if value(self._codes).dtype == torch.uint8 else value(self._codes).dtype
        self._top = TOPS[self._dtype]
        self._members: set[Node] = set()

    def quantizer(self, is_by_row: bool) -> Quantizer:
        divided = self._product(quotient := self._quotient())
        own = divided.scales or _Scales()
        if not divided.equals({self._y: 1, own: -1, **dict(own.outer or ())}):
            raise _refusal(quotient, f"the op's quotient is y / scales, with amax / {self._top:g} for the scales")
        is_nvfp4 = own.outer is not None
        if is_nvfp4 != (self._block == NVFP4_BLOCK) and (is_nvfp4 or not is_by_row):
            raise _refusal(self._peak, f"blocks of {NVFP4_BLOCK} are NVFP4's, and it has no others")
        keywords = {"out_dtype": self._dtype, "block_size": None if is_by_row and not is_nvfp4 else self._block}
        for scale, power in own.outer or ():
            keywords["global_scale"] = scale if power < 0 else derive(aten.reciprocal.default, scale)
        if not is_nvfp4:
            keywords |= {"power_of_two": own.power_of_two, "amax_floor": own.floor}
        return Quantizer(self._codes, self._returned(own), frozenset(self._members), keywords)

    def _returned(self, own: _Scales) -> Node:
        """The one step with a value for each block that the rest of the graph uses."""
        used = [node for node in sorted(self._members & self._following) if not self._members.issuperset(node.users)]
        used = [node for node in used if node is not self._codes]
        for node in used:
            is_exponent = value(node).dtype == torch.uint8
            found = self._saturated(node, bitwise.EXPONENTS) if is_exponent else self._product(node)
            if node is not used[0] or not found.equals({own: 1}):
                raise _refusal(node, "the graph needs its value, and the op returns only the scales that it divides by")
        if not used:
            raise _refusal(self._codes, "nothing uses its scales")
        return used[0]

    def _quotient(self) -> Node:
        """What the codes are rounded from."""
        if self._dtype == FLOAT4:
            node = self._operand_in(self._codes, bitwise.PACKED_FLOAT4)
        elif (cast := self._step(self._codes))[:1] == ("to",):
            node = cast[1]
        else:
            raise _refusal(self._codes)
        must_round = self._dtype == torch.int8
        while True:
            match self._step(node := self._source(node)):
                case ("round", x) if must_round:
                    node, must_round = x, False
                # No quotient lies beyond `top` but by a rounding, or is stored so. Wider bounds change nothing.
                case ("clamp", x, low, high) if self._is_beyond_top(low, -1) and self._is_beyond_top(high, 1):
                    node = x
                case ("mul" | "div", _, _) if must_round:
                    raise _refusal(self._codes, "it truncates, and the op rounds to the nearest")
                case ("mul" | "div", _, _):
                    return node
                case _:
                    raise _refusal(node)

    def _is_beyond_top(self, bound: Any, sign: int) -> bool:
        return bound is None or sign * self._number(bound) >= self._top

    def _product(self, item: Any) -> _Product:
        """Of a step's operand."""
        node = self._source(item)
        if not math.isnan(number := self._number(node)) or not isinstance(node, Node):
            return _Product(number, {})
        if node is self._y:
            return _Product(1, {node: 1})
        if node is self._peak:
            self._members.add(node)
            match self._step(self._source(node.args[0])):
                case ("abs", x) if self._source(x) is self._y:
                    return _Product(self._top, {_Scales(): 1})
            raise _refusal(node, "the op takes it of magnitudes")
        if _is_scalar(node) and node not in self._following and not _is_reciprocal(node):
            return _Product(1, {node: 1})
        match self._step(node):
            case ("mul", a, b):
                return self._times(node, self._product(a), self._product(b))
            case ("div", a, b):
                return self._times(node, self._product(a), self._product(b).inverse())
            case ("reciprocal", a):
                return self._times(node, _Product(1, {}), self._product(a).inverse())
            case ("clamp", a, floor, None):
                return self._floored(node, self._product(a), self._number(floor))
            case ("exp2" | "pow", *_):
                return self._rounded_up(node)
            case ("where", *_):
                return self._saturated(node, bitwise.INVERSES).inverse()
            case ("to", a, dtype) if dtype == E4M3:
                return self._nvfp4(node, self._source(a))
            case ("to", a, dtype) if dtype == E8M0:  # which holds any power of two that has a floor
                own = (found := self._product(a)).scales
                if own and own.power_of_two and own.floor and found.equals({own: 1}):
                    return found
        raise _refusal(node)

    def _times(self, node: Node, a: _Product, b: _Product) -> _Product:
        found = _Product(a.factor * b.factor, a.powers | b.powers)
        if len(found.powers) < len(a.powers) + len(b.powers) or not 1 / _FACTORS <= found.factor <= _FACTORS:
            raise _refusal(node)
        if value(node).dtype == torch.float16 and self._y not in found.powers:
            raise _refusal(node, "in float16 a small scale loses digits, which the op's does not")
        return found

    def _floored(self, node: Node, product: _Product, floor: float) -> _Product:
        own = product.scales
        if own is None or product.powers != {_Scales(own.floor): 1} or not 0 <= floor < math.inf:
            raise _refusal(node)
        floor = _rounded(floor, value(node).dtype) * (self._top / product.factor)
        return _Product(product.factor, {_Scales(max(floor, own.floor)): 1})

    def _rounded_up(self, node: Node) -> _Product:
        product = self._product(self._operand_in(node, bitwise.POWERS_OF_TWO))
        floor = (product.scales or _Scales()).floor
        if not product.equals({_Scales(floor): 1}) or 0 < floor <= LEAST_E8M0_SCALE * self._top:
            raise _refusal(node)
        return _Product(1, {_Scales(floor, power_of_two=True): 1})

    def _saturated(self, node: Node, patterns: Sequence[bitwise.Pattern]) -> _Product:
        """Scales that are rounded up within float8_e8m0fnu's range."""
        if not self._product(self._operand_in(node, patterns)).equals({_Scales(): 1}):
            raise _refusal(node)
        return _Product(1, {_Scales(LEAST_E8M0_SCALE * self._top, power_of_two=True): 1})

    def _nvfp4(self, node: Node, clamped: Node) -> _Product:
        match self._step(clamped):
            case ("clamp", x, low, high) if (self._number(low), self._number(high)) == (LEAST_NVFP4_SCALE, TOPS[E4M3]):
                product = self._product(x)
                outer: dict[Any, int] = {base: n for base, n in product.powers.items() if isinstance(base, Node)}
                if len(outer) < 2 and self._y not in outer and product.equals({_Scales(): 1, **outer}):
                    return _Product(1, {_Scales(outer=tuple(outer.items())): 1})
        raise _refusal(clamped)

    def _operand_in(self, node: Node, patterns: Sequence[bitwise.Pattern]) -> Node:
        for pattern in patterns:
            members, operand = set(self._members), list[Node]()
            if self._fits(node, pattern, operand):
                return operand[0]
            self._members = members
        raise _refusal(node)

    def _fits(self, item: Any, pattern: Any, operand: list[Node]) -> bool:
        """`operand` collects what stands in each place of the pattern's."""
        if pattern is bitwise.OPERAND:
            operand.append(self._source(item))
            return operand[-1] is operand[0] and is_tensor(item) and value(item).dtype == torch.float32
        if not isinstance(pattern, tuple):
            return item is pattern or self._number(item) == pattern
        if not is_tensor(item):
            return False
        name, *operands = self._step(self._source(item)) or (None,)
        is_alike = name == pattern[0] and len(operands) == len(pattern) - 1
        return is_alike and all(self._fits(x, part, operand) for x, part in zip(operands, pattern[1:], strict=True))

    def _number(self, item: Any) -> float:
        """A constant, or a tensor that the graph makes of one. NaN for anything else."""
        if name_of(item := self._source(item)) == "tensor" and _is_scalar(item) and is_number(item.args[0]):
            self._members.add(item)  # so that a write to it counts against the match
            return _rounded(float(value(item.args[0])), value(item).dtype)
        return float(value(item)) if is_number(item) else math.nan

    def _source(self, item: Any) -> Any:
        """Before any steps that keep its values."""
        while item is not self._y and _keeps_values(item):
            self._members.add(item)
            item = item.args[0]
        return item

    def _step(self, node: Node) -> tuple[Any, ...]:
        """Its tensors must have its own shape, or one value for all of it, or one for each of its blocks."""
        if not is_tensor(node) or unfit(node):
            raise _refusal(node)
        self._members.add(node)
        step, shape = _spelled(node), value(node).shape
        for x in step[1:] if step[:1] != ("every_other",) else ():
            if is_tensor(x) and not same_shape(x, node) and not _is_scalar(x):
                if not same_sizes(value(x).shape, [*shape[:-1], 1]) or constant(shape[-1]) != self._block:
                    raise _refusal(node, "it does not give each block its own scale")
        return step


def _is_reciprocal(node: Node) -> bool:
    """`1 / x`, which export writes as `reciprocal(x) * 1`."""
    numerator, factor = (calls.operands(node, "div") or [None])[0], (calls.operands(node, "mul") or [None])[-1]
    return name_of(node) == "reciprocal" or equals(numerator, 1) or equals(factor, 1)
