"""Recognizes a rotary embedding of a tensor's last dim.

Models take pairs apart with slices, `chunk`, `split`, `unbind` and reshapes. The strides of what comes out say which
elements it holds, whatever the spelling.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ..graph import calls
from ..graph.calls import argument, either_way, name_of
from ..graph.derived import aten, derive
from ..graph.metadata import Operand, constant, is_float_tensor, same_shape, same_sizes, unfit, value

_DEPTH = 9  # steps from a tensor to its rotation, in the longest spelling
_VIEWS = (*calls.RESHAPES, *calls.STRIDED_VIEWS, "contiguous")


class Rotation(NamedTuple):
    cos: Operand
    sin: Operand
    size: int  # of the part that is rotated
    interleaved: bool


class _Run(NamedTuple):
    """Elements of the last dim."""

    start: int
    step: int
    length: int


def find(x: Node) -> tuple[Rotation, list[Node]] | None:
    """The rotation of `x`, and the nodes that compute it, in order."""
    if not is_float_tensor(x) or value(x).dim() == 0 or (width := constant(value(x).shape[-1])) is None:
        return None
    reader, near = _Reader(x, width), _descendants(x)
    for last in near:
        if is_float_tensor(last) and same_shape(last, x) and (rotation := reader.rotation(last)):
            steps = {last}
            for node in reversed(near):
                if not steps.isdisjoint(node.users):
                    steps.add(node)
            return rotation, sorted(steps)
    return None


def _descendants(x: Node) -> list[Node]:
    found, latest = set[Node](), {x}
    for _ in range(_DEPTH):
        latest = {user for node in latest for user in node.users if name_of(user) not in calls.PRODUCTS} - found
        found |= latest
    return sorted(found)


def _pairs(size: int, interleaved: bool) -> tuple[_Run, _Run]:
    """The first element of each pair, and the second."""
    half = size // 2
    return (_Run(0, 2, half), _Run(1, 2, half)) if interleaved else (_Run(0, 1, half), _Run(half, 1, half))


def _share_memory(a: Node, b: Node) -> bool:
    """In the example, where it shows which elements a view holds. Those are the same in any other layout."""
    return not unfit(a) and not unfit(b) and value(a).untyped_storage() is value(b).untyped_storage()


def _two_along_last(node: Any, name: str) -> tuple[Any, ...] | None:
    pieces, dim = calls.pieces(node, name) or ((), None)
    return tuple(pieces) if len(pieces) == 2 and dim == value(node).dim() - 1 else None


class _Reader:
    def __init__(self, x: Node, width: int) -> None:
        self._x, self._width = x, width

    def rotation(self, node: Node) -> Rotation | None:
        if (whole := self._of_start(node)) is not None:
            return whole if whole.size == self._width else None
        rotated, rest = _two_along_last(node, "cat") or (None, None)
        part = self._of_start(self._unconverted(rotated))
        return part if part and self._run(rest) == _Run(part.size, 1, self._width - part.size) else None

    def _of_start(self, node: Any) -> Rotation | None:
        """A rotation of the first elements of each row, without the others."""
        if not is_float_tensor(node) or value(node).dim() == 0:
            return None
        if (size := constant(value(node).shape[-1])) is None or size % 2:
            return None
        return self._by_elements(node, size) or self._by_pairs(node, size) or self._as_complex(node, size)

    def _by_elements(self, node: Node, size: int) -> Rotation | None:
        """`x * cos + join(-b, a) * sin`."""
        for straight, crossed in either_way(node, "add"):
            cos = self._factor(straight, _Run(0, 1, size))
            for turned, sin in either_way(crossed, "mul"):
                if cos is not None and is_float_tensor(sin) and (joined := self._joined(self._unconverted(turned))):
                    negated, a, interleaved = joined
                    b = negated.args[0] if name_of(negated) == "neg" else None
                    if (self._run(a), self._run(b)) == _pairs(size, interleaved):
                        return Rotation(cos, sin, size, interleaved)
        return None

    def _by_pairs(self, node: Node, size: int) -> Rotation | None:
        """`join(a * cos - b * sin, b * cos + a * sin)`."""
        first, second, interleaved = self._joined(node) or (None, None, False)
        (a, b), (kept, taken) = _pairs(size, interleaved), calls.operands(first, "sub") or (None, None)
        cos, sin = self._factor(kept, a), self._factor(taken, b)
        if cos is None or sin is None:
            return None
        for straight, crossed in either_way(second, "add"):
            if (self._factor(straight, b), self._factor(crossed, a)) == (cos, sin):
                return Rotation(cos, sin, size, interleaved)
        return None

    def _as_complex(self, node: Node, size: int) -> Rotation | None:
        """`view_as_real(view_as_complex(pairs) * turns).flatten(-2)`."""
        real = self._merged(node)
        if real is None or name_of(real) != "view_as_real":
            return None
        for numbers, turns in either_way(argument(real, 0), "mul"):
            if name_of(numbers) != "view_as_complex" or not isinstance(value(turns), Tensor):
                continue
            pairs = argument(numbers, 0)
            is_split = name_of(pairs) in calls.RESHAPES and same_shape(pairs, real)
            is_plain = value(turns).dtype == value(numbers).dtype and not value(turns).is_conj()
            if is_split and is_plain and self._run(pairs.args[0]) == _Run(0, 1, size):
                table = derive(aten.view_as_real.default, turns)
                cos, sin = (derive(aten.select.int, table, -1, part) for part in (0, 1))
                return Rotation(cos, sin, size, interleaved=True)
        return None

    def _factor(self, product: Any, run: _Run) -> Node | None:
        """The table that these elements are multiplied by."""
        pairs = either_way(product, "mul")
        return next((table for x, table in pairs if is_float_tensor(table) and self._run(x) == run), None)

    def _joined(self, node: Any) -> tuple[Any, Any, bool] | None:
        """The two halves of a row, and whether they alternate."""
        if halves := _two_along_last(node, "cat"):
            return halves[0], halves[1], False
        halves = _two_along_last(self._merged(node), "stack")
        return (halves[0], halves[1], True) if halves else None

    def _merged(self, node: Any) -> Node | None:
        """The tensor whose last two dims this one merges."""
        if name_of(node) not in calls.RESHAPES or not is_float_tensor(node) or not is_float_tensor(node.args[0]):
            return None
        merged, source = value(node), value(node.args[0])
        is_merged = merged.dtype == source.dtype and same_sizes(merged.shape[:-1], source.shape[:-2])
        return node.args[0] if is_merged else None

    def _unconverted(self, node: Any) -> Any:
        """Less a conversion that loses nothing of the tensor's own precision."""
        is_back = calls.narrowed(node) and value(node).dtype == value(self._x).dtype
        return node.args[0] if is_back or calls.widened(node) else node

    def _run(self, node: Any) -> _Run | None:
        """If `node` holds the same elements of each row of the tensor."""
        if node is self._x:
            return _Run(0, 1, self._width)
        if source := calls.widened(node):
            return self._run(source)
        base = node
        while base is not self._x and name_of(base) in _VIEWS:
            base = base.args[0]
        if base is node or (outer := self._run(base)) is None or not _share_memory(node, base):
            return None
        view, whole = value(node), value(base)
        telling = [d for d, n in enumerate(whole.shape[:-1]) if constant(n) != 1]
        if view.dtype != whole.dtype or not view.dim() or not same_sizes(view.shape[:-1], whole.shape[:-1]):
            return None
        if constant(whole.stride(-1)) != 1 or not same_sizes(*([x.stride(d) for d in telling] for x in (view, whole))):
            return None
        found = (view.storage_offset() - whole.storage_offset(), view.stride(-1), view.shape[-1])
        start, step, length = map(constant, found)
        if start is None or step is None or length is None:
            return None
        return _Run(outer.start + start * outer.step, step * outer.step, length)
