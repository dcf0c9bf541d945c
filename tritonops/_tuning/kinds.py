"""From one eager call to its kind: the same call with a symbol for each batch, length and image size.

No op says which dims of its operands go together. They are found by trying: a dim is free if the op takes the call with
that dim longer, along with some that equal it, and the model's own sizes stay the same.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from .._compat.flat import Placement, Size, SizeRange
from .._compat.symbols import Symbols, expression_of
from .._core.geometry import View
from .._inductor.graph_call import GraphCall
from .._integration.operator import OPERATORS
from .._runtime.planning import Arguments, Request

Place = tuple[str, int]  # an operand, and one of its dims

_MOST_TRIALS = 64  # for one dim
_LONGER = 1008  # keeps a size aligned, and is unlikely to make it equal another


def kinds(request: Request) -> Iterator[GraphCall]:
    """Two, if an operand has a dim of 1 where the input has too: it may grow with the input, or be broadcast."""
    resizer = _Resizer(request)
    for groups in dict.fromkeys(resizer.free_dims(broadcasts) for broadcasts in (False, True)):
        if groups:
            yield resizer.symbolic(groups)


class _Resizer:
    def __init__(self, request: Request) -> None:
        self._request, self._definition = request, OPERATORS[request.op].definition
        self._first, made = next(iter(request.given.values())), request.results[0].shape
        # By the result whose shape they have: destinations, and such operands as a convolution's residual.
        self._followers = {slot: i for i, slot in enumerate(request.call.slots) if slot in request.given}
        self._optional = [
            name
            for name, view in request.given.items()
            if view.shape == made != self._first.shape and len(made) == len(self._first.shape)
            if name not in (*self._followers, *self._definition.positional)
        ]
        self._followers |= dict.fromkeys(self._optional, 0)
        self._shapes = {name: view.shape for name, view in request.given.items() if name not in self._followers}

    def free_dims(self, broadcasts: bool) -> tuple[tuple[Place, ...], ...]:
        """In groups that have one size."""
        groups: list[tuple[Place, ...]] = []
        for name, shape in self._shapes.items():
            for dim, size in enumerate(shape):
                taken = {place for group in groups for place in group}
                if (name, dim) in taken:
                    continue
                others = (self._partners(x, (name, dim), taken, broadcasts) for x in self._shapes if x != name)
                trials = (((name, dim), *filter(None, partners)) for partners in itertools.product(*others))
                fitting = (each for each in itertools.islice(trials, _MOST_TRIALS) if self._takes(each, size + _LONGER))
                groups += itertools.islice(fitting, 1)
        return tuple(groups)

    def symbolic(self, groups: Sequence[Sequence[Place]]) -> GraphCall:
        symbols, examples = Symbols(), {}

        def new(example: int) -> torch.SymInt:
            size = symbols.new(max(example, 2), 1, None)
            examples[expression_of(size)] = max(example, 2)
            return size

        with symbols.fake_tensors():
            sizes = [new(self._shapes[name][dim]) for (name, dim), *_ in groups]
            places = {place: size for group, size in zip(groups, sizes, strict=True) for place in group}
            arguments = self._resized(places)
        for name, view in self._request.given.items():
            shape = [expression_of(n) if isinstance(n, torch.SymInt) else n for n in arguments[name].shape]
            strides = _strides(view, shape, lambda example: expression_of(new(example)))
            arguments[name] = Placement(view.dtype, tuple(shape), strides, is_aligned=not view.misalignment)

        def range_of(size: sympy.Expr) -> SizeRange:
            return SizeRange(int(size.xreplace(examples)), 1, None)

        return GraphCall(self._definition, arguments, self._request.target, range_of)

    def _partners(self, name: str, place: Place, taken: set[Place], broadcasts: bool) -> list[Place | None]:
        """The dims of one operand that may go with `place`, the likeliest first. None is for none."""
        shape, (owner, dim) = self._shapes[name], place
        size, aligned = self._shapes[owner][dim], dim + len(shape) - len(self._shapes[owner])
        dims = sorted((d for d, n in enumerate(shape) if n == size), key=lambda d: (d != aligned, d != dim))
        places = [(name, d) for d in dims if (name, d) not in taken and (size > 1 or d in (aligned, dim))]
        return [None, *places] if broadcasts and size == 1 and shape != self._first.shape else [*places, None]

    def _takes(self, group: Sequence[Place], size: int) -> bool:
        with contextlib.suppress(RuntimeError, ValueError):
            longer = self._definition.bound_request(self._resized(dict.fromkeys(group, size)), self._request.target)
            return longer.problem.sizes.fixed == self._request.problem.sizes.fixed
        return False

    def _resized(self, sizes: Mapping[Place, Any]) -> Arguments:
        """On meta tensors, of which only the shapes and dtypes mean anything."""

        def meta(name: str, shape: Sequence[int]) -> torch.Tensor:
            return torch.empty(shape, dtype=self._request.given[name].dtype, device="meta")

        arguments = self._request.arguments | {
            name: meta(name, [sizes.get((name, d), n) for d, n in enumerate(view.shape)])
            for name, view in self._request.given.items()
        }
        own = {name: None if name in self._optional else arguments[name] for name in self._definition.names}
        results = self._definition.body(**own).results
        return arguments | {name: meta(name, results[i].shape) for name, i in self._followers.items()}


def _strides(view: View, shape: Sequence[Size], new: Any) -> tuple[Size, ...]:
    """Those of `view` at another shape. A gap stays as it is, unless what lies inside it can grow."""
    strides: list[Size] = [0] * len(shape)
    reach, grown = 1, sympy.S.One
    is_outermost = view.shape[:1] == (1,)  # a batch of one may have any stride
    for d in sorted(range(len(shape)), key=lambda d: (is_outermost and d == 0, view.strides[d], -d)):
        size, stride = view.shape[d], view.strides[d]
        if shape[d] != 1 and (stride or size == 1):
            stride = max(stride, reach) if size == 1 else stride
            own = grown if stride == reach else sympy.Integer(stride) if grown.is_Integer else new(stride)
            strides[d], reach, grown = int(own) if own.is_Integer else own, stride * size, own * shape[d]
    return tuple(strides)
