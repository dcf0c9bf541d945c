"""Sizes that stand for all those which a call may meet: near its example and far from it, aligned and odd."""

from __future__ import annotations

import bisect
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy

from .._compat.symbols import evaluator
from .._core.schedule import Config
from .._runtime.planning import Request
from .graph_call import GraphCall, Sizes

_SAMPLES = 256
_MOST_ELEMENTS = 1 << 29  # of a tensor: beyond, no choice changes any more
_OCTAVES = 20  # that one size may span
_NEAR = 2.0  # octaves, by which a size of every second sample typically differs from the example's
# From a power of two. They leave whole vectors even when halved, whole vectors, and none.
_SHORTFALLS = (0, 8, 1)


class Sample(NamedTuple):
    sizes: Sizes
    request: Request
    config: Config  # an eager call's
    is_tuned: bool

    @property
    def alignment(self) -> int:
        """The elements of its input that one access can take."""
        first = next(iter(self.request.given.values()))
        return math.gcd(first.vector, *(n for n in (*first.strides, first.span) if n != 1))

    def configs(self) -> Iterator[Config]:
        """Its own, and then one of each other algorithm, the most general first."""
        yield self.config
        others = {config.algorithm: config for config in reversed(self.request.candidates())}
        yield from (config for config in others.values() if config.algorithm != self.config.algorithm)


def samples(call: GraphCall) -> list[Sample]:
    """The example comes first, and then the declared bounds. Every process draws the same."""
    found: dict[tuple[int, ...], Sample | None] = {}
    for sizes in _drawn(call):
        if (key := tuple(sizes.values())) not in found:
            found[key] = _sample(call, sizes, _MOST_ELEMENTS if found else math.inf)
        if sum(map(bool, found.values())) == _SAMPLES:
            break
    return [sample for sample in found.values() if sample]


def leading_sizes(call: GraphCall) -> list[sympy.Expr]:
    """For each free symbol, the first size that it is a part of, such as a height after some strided layers."""
    return list(dict.fromkeys(_lead(call, symbol) for symbol in call.free))


def _lead(call: GraphCall, symbol: sympy.Symbol) -> sympy.Expr:
    return next(factor for factor in call.factors if factor.has(symbol))


def _sample(call: GraphCall, sizes: Sizes, most_elements: float) -> Sample | None:
    try:
        request = call.request(sizes)
    except (RuntimeError, ValueError):  # such as an image that is smaller than its window
        return None
    if request.is_empty or max(view.numel for view in (*request.given.values(), *request.results)) > most_elements:
        return None
    config, source = request.choice()
    return Sample(sizes, request, config, source != "heuristic")


def _drawn(call: GraphCall) -> Iterator[Sizes]:
    symbols = list(call.example)
    leads = {symbol: evaluator(symbols, _lead(call, symbol)) for symbol in call.free}

    def reaching(sizes: Sizes, symbol: sympy.Symbol, target: int) -> int:
        _, least, most = call.range_of(symbol)
        values = range(least, most or 1 << 31)
        return least + bisect.bisect_left(values, target, key=lambda n: leads[symbol](*(sizes | {symbol: n}).values()))

    yield call.example
    yield call.example | {symbol: most for symbol in leads if (most := call.range_of(symbol).most)}
    for targets in _targets([lead(*call.example.values()) for lead in leads.values()]) if leads else ():
        sizes = dict(call.example)
        for symbol, target in zip(leads, targets, strict=True):
            sizes[symbol] = reaching(sizes, symbol, target)
        # A stride that is a symbol of its own grows with whatever may lie inside it.
        growth = max(math.ceil(sizes[symbol] / call.example[symbol]) for symbol in leads)
        yield sizes | {symbol: sizes[symbol] * growth for symbol in call.strides}


def _targets(example: Sequence[int]) -> Iterator[list[int]]:
    """First each size alone is very long, which shows the algorithms that take any length."""
    yield from ([(1 << 17) - 1 if i == j else min(n, 3) for j, n in enumerate(example)] for i in range(len(example)))
    draw = random.Random(0)
    for turn in range(8 * _SAMPLES):
        octaves = [draw.gauss(math.log2(max(n, 1)), _NEAR) if turn % 2 else draw.uniform(0, _OCTAVES) for n in example]
        powers = [1 << max(round(each), 0) for each in octaves]
        rounded = [power - draw.choice((0, 0, power // 4)) for power in powers]
        shortfall = _SHORTFALLS[turn % len(_SHORTFALLS)]
        if math.prod(powers) <= _MOST_ELEMENTS:
            yield [n - shortfall * (n > 2 * shortfall) for n in rounded]
