"""A call whose sizes may be symbolic, and the launches that one configuration means for it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .._compat.flat import Placement, Size, SizeRange, Variant
from .._compat.symbols import Symbols, evaluator, expression_of
from .._core import symbolic
from .._core.geometry import VECTOR_BYTES, View, clamp
from .._core.schedule import Config, Schedule
from .._core.target import Target
from .._integration.definition import Definition
from .._runtime.planning import Arguments, Request
from .entry import kernel_call

Sizes = dict[sympy.Symbol, int]  # in the order of `GraphCall.example`
Translate = Callable[[Any], Size]  # from a request's number or condition to the graph's expression

_USUAL_SIZE = 1024  # stands for the example of a size that depends on data


@dataclass(frozen=True)
class Built:
    variant: Variant
    config: Config | None
    schedule: Schedule
    results: Mapping[str, Placement]
    written: Sequence[str]
    limits: Sequence[sympy.Basic]  # those of the variant's conditions that its configuration cannot do without
    declined: Sequence[sympy.Basic]  # conditions under which it could have been faster


class GraphCall:
    """Its tensors are `Placement`s, and its integers may be a graph's expressions."""

    def __init__(
        self, definition: Definition, arguments: Arguments, target: Target, range_of: Callable[[sympy.Expr], SizeRange]
    ) -> None:
        self._definition, self._arguments, self._target = definition, arguments, target
        self.op, self.range_of = definition.name, functools.cache(range_of)
        self._factors = functools.cache(self._factored)
        self.tensors = {name: value for name, value in arguments.items() if isinstance(value, Placement)}
        places = [pair for name, value in arguments.items() for pair in _sizes_in(name, value)]
        self.factors: dict[sympy.Expr, str] = {}  # the symbolic ones of all sizes, with their names for messages
        self.example: Sizes = {}
        self.strides: list[sympy.Symbol] = []  # the symbols that are part of no size
        for place, size in sorted(places, key=lambda pair: ".stride" in pair[0]):
            for factor in self._factors(size)[1]:
                self.factors.setdefault(factor, place if factor == size else f"({place} / {size / factor})")
                for symbol in sorted(factor.free_symbols - self.example.keys(), key=str):
                    example, least, most = self.range_of(symbol)
                    self.example[symbol] = example or clamp(_USUAL_SIZE, least, most or _USUAL_SIZE)
                    self.strides += [symbol] * (".stride" in place)
        self._evaluate = evaluator(list(self.example), list(self.factors))

    @functools.cached_property
    def model_sizes(self) -> set[sympy.Symbol]:
        """The symbols in those sizes that belong to the model, and not to a batch, a sequence or an image."""
        if not self.example or self.request(self.example).is_empty:
            return set()
        with self._symbolic(self.example) as (request, translate, conditions):
            problem, before = request.problem, len(conditions())
            sizes = [*map(translate, problem.sizes.fixed)]
            sizes += [each for each in conditions()[before:] if each.is_Equality]
        return {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}

    @property
    def free(self) -> list[sympy.Symbol]:
        return [symbol for symbol in self.example if symbol not in (*self.model_sizes, *self.strides)]

    @functools.cached_property
    def keeps_its_order(self) -> bool:
        """False where batch invariance promises an eager call's bits, and a symbolic size decides those."""
        if not self.example or not (usual := self.request(self.example)).target.batch_invariant or usual.is_empty:
            return True
        with self._symbolic(self.example) as (request, _, _):
            return not symbolic.is_symbolic(*getattr(request.problem, "summed", ()))

    @property
    def all_rounders(self) -> Sequence[Config]:
        with self._symbolic(self.example) as (request, _, _):
            return getattr(request.problem, "all_rounders", ())

    @property
    def is_empty_with_its_sizes(self) -> bool:
        """Whether each size that depends on data leaves nothing to compute when it is 0, which no variant takes."""
        open_ended = {symbol for symbol in self.example if self.range_of(symbol).example is None}
        if not open_ended:
            return True
        with self._symbolic(self.example) as (request, translate, _):
            return open_ended <= {*map(translate, request.results[0].shape)}

    def with_sizes(self, sizes: Sizes) -> GraphCall:
        def size(n: Size) -> Size:
            return _plain(n.subs(sizes)) if isinstance(n, sympy.Expr) else n

        arguments = {name: _with_sizes(value, size) for name, value in self._arguments.items()}
        return GraphCall(self._definition, arguments, self._target, self.range_of)

    def described(self, conditions: Iterable[sympy.Basic]) -> str:
        names = {factor: sympy.Symbol(name) for factor, name in self.factors.items()}
        return " and ".join(str(condition.xreplace(names)) for condition in conditions)

    def request(self, sizes: Sizes) -> Request:
        """An eager call at these sizes, on meta tensors."""
        return self._request(self._values(sizes))

    def build(self, sizes: Sizes, config: Config | None, assuming: bool = False) -> Built:
        """For symbolic sizes. If `assuming`, they are to be as aligned as these, and as far from 32 bits."""
        sizes = {symbol: max(n, min(2, self.example[symbol])) for symbol, n in sizes.items()}  # 1 is a special case
        with self._symbolic(sizes) as (request, translate, conditions):
            validated = conditions()
            shape = [translate(n) for n in request.results[0].shape if symbolic.is_symbolic(n) and n > 0]
            filled = conditions()[len(validated) :]
            with symbolic.asking(assuming) as asked:
                schedule = request.schedule(config)
            results = {
                view.slot: Placement(view.dtype, (*map(translate, view.shape),), (*map(translate, view.strides),))
                for view in request.fresh
            }
            scratch = {view.slot: translate(view.nbytes) for view, _ in schedule.scratch}
            written = [*request.written, *results, *scratch]
            calls = [kernel_call(launch, translate, written) for launch in schedule.launches]
            assumed, declined = ([*dict.fromkeys(map(sympy.expand, map(translate, each)))] for each in asked)
        # What validation found of these sizes, tracing has ensured if it is true of the example too.
        limits = [each for each in validated if not each.xreplace(self.example)]
        limits += conditions()[len(validated) + len(filled) :]
        filled += [sympy.Gt(n, 0, evaluate=False) for n in shape if self.range_of(n).example is None]
        variant = Variant([each for each in (*filled, *limits, *assumed) if each is not sympy.true], calls, scratch)
        return Built(variant, config, schedule, results, request.written, limits, declined)

    def _values(self, sizes: Sizes) -> dict[sympy.Expr, int]:
        return dict(zip(self.factors, self._evaluate(*sizes.values()), strict=True))

    @contextlib.contextmanager
    def _symbolic(self, sizes: Sizes) -> Iterator[tuple[Request, Translate, Callable[[], list[sympy.Basic]]]]:
        """A request with one symbol for each factor, and what gives the conditions that branches on those have set."""
        symbols = Symbols()
        values = {}
        for factor, n in self._values(sizes).items():
            _, least, most = self.range_of(factor)
            values[factor] = symbols.new(n, least, most)
        factors = {expression_of(value): factor for factor, value in values.items()}

        def translate(value: Any) -> Size:
            is_symbolic = isinstance(value, (torch.SymInt, torch.SymBool))
            return _plain(expression_of(value).xreplace(factors)) if is_symbolic else value

        def conditions() -> list[sympy.Basic]:
            return [condition.xreplace(factors) for condition in symbols.conditions()]

        with symbols.fake_tensors() if values else contextlib.nullcontext():
            yield self._request(values), translate, conditions

    def _request(self, values: Mapping[sympy.Expr, int | torch.SymInt]) -> Request:
        """On meta tensors, with `values` for the symbolic factors."""

        def size(n: Size) -> int:
            coefficient, factors = self._factors(n)
            return math.prod((values[factor] for factor in factors), start=coefficient)  # type: ignore[return-value]

        def described(name: str, item: Any) -> Any:
            if not isinstance(item, Placement):
                return _with_sizes(item, size)
            shape, strides = tuple(map(size, item.shape)), tuple(map(size, item.strides))
            return View(name, item.dtype, shape, strides, self._misalignment(item))

        arguments = {name: described(name, item) for name, item in self._arguments.items()}
        return self._definition.imagined(arguments, self._target)

    def _factored(self, size: Size) -> tuple[int, list[sympy.Expr]]:
        """An integer, and the positive expressions that it is multiplied by.

        Each of those becomes one symbol, so that a stride is plainly the product of the sizes inside it, whatever
        roundings those came from.
        """
        if isinstance(size, int) or size.is_Integer:
            return int(size), []
        coefficient, product = sympy.factor(size).as_coeff_Mul()
        factors = [base for base, power in product.as_powers_dict().items() for _ in range(int(power))]
        is_positive = coefficient.is_Integer and coefficient > 0
        is_plain = is_positive and all((self.range_of(f).example or 1) > 0 for f in factors)
        return (int(coefficient), factors) if is_plain else (1, [size])

    def _misalignment(self, tensor: Placement) -> int:
        """The least that there can be, where it is not known."""
        coefficient, factors = self._factors(tensor.offset)
        offset = coefficient * tensor.dtype.itemsize % VECTOR_BYTES
        return offset if tensor.is_aligned and not (offset and factors) else tensor.dtype.itemsize


def _plain(size: sympy.Basic) -> Size:
    return int(size) if size.is_Integer else size


def _sizes_in(name: str, value: object) -> list[tuple[str, Size]]:
    """Each with how a user would spell it."""
    if isinstance(value, Placement):
        strides = [(f"{name}.stride({i})", n) for i, n in enumerate(value.strides)]
        return _sizes_in(f"{name}.shape", value.shape) + strides
    if isinstance(value, (tuple, list)):
        return [pair for i, item in enumerate(value) for pair in _sizes_in(f"{name}[{i}]", item)]
    return [(name, value)] if isinstance(value, sympy.Expr) else []


def _with_sizes(value: Any, size: Callable[[Size], Size]) -> Any:
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))(_with_sizes(item, size) for item in value)
    return size(value) if isinstance(value, sympy.Expr) else value
