"""The rule for norms inside convolutions and linear layers.

cuDNN and cuBLAS count as perfect here, and our kernels as slow: they get 80% of a copy's bandwidth and half the
libraries' rate of arithmetic. A product is taken only if the passes that it saves pay even for that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_aggregate

from ..._core.geometry import View, cdiv
from ..._core.target import Target
from ..._integration.operator import OPERATORS
from ..._kernels.gemm import tiles
from ..._kernels.gemm.depthwise import Depthwise
from ..._kernels.gemm.product import Product
from ..._runtime.planning import Request
from ..graph import calls
from ..graph.derived import parts
from ..graph.metadata import example_bytes, example_numel, example_sizes, example_strides, is_tensor, value
from ..match.match import Match
from .neighbours import Neighbours

_OF_COPY, _OF_ARITHMETIC = 0.8, 0.5
_LAUNCH = 1.75  # us, between two kernels of a CUDA graph and until the second one's first load returns
_WAIT, _STEP = 0.35, 64  # us that a program waits for memory, once in so many elements of a product's depth
_EPILOGUE = 20  # instructions for each result: a batch norm, a smooth activation, a sum and the store
_TWO_TILES = 256  # columns. Each tile of them applies the prologue anew
_LEAST_GROUP = 32  # channels. A narrower group uses too little of each cache line that it loads
_REDUCTIONS = ("mean", "norm", "adaptive_avg_pool2d")
_NORMS = ("batch_norm", "excitation", "global_response_norm", "mean", "norm")  # as a match's steps name them


class _Rates(NamedTuple):
    """In a microsecond, from data sheets. L2 delivers about twice as many bytes as a copy moves."""

    copied: float
    flops: float  # that the libraries sustain in half precision
    instructions: float


# By name, or else by compute capability, for the card of that kind whose arithmetic is weakest beside its memory.
# On those that are missing, such as a T4, our kernel has no tensor cores or nothing is known, and only a race decides.
_RATES: dict[object, _Rates] = {
    80: _Rates(1.8e6, 250e6, 9.7e6),
    86: _Rates(0.85e6, 65e6, 17e6),
    89: _Rates(0.9e6, 150e6, 41e6),
    90: _Rates(3.0e6, 650e6, 30e6),
    100: _Rates(7.0e6, 1400e6, 36e6),
    120: _Rates(1.6e6, 190e6, 52e6),
    "NVIDIA H200": _Rates(4.3e6, 650e6, 30e6),
    "NVIDIA H20": _Rates(3.6e6, 135e6, 19e6),
}


class _Time(NamedTuple):
    """Microseconds."""

    fixed: float  # whatever the batch and the image
    growing: float
    hidden: float = 0.0  # fixed too, but it passes while the growing part runs

    @property
    def total(self) -> float:
        return self.fixed + max(self.growing, self.hidden)


def is_with_a_norm(match: Match) -> bool:
    """Only such a product is taken unasked."""
    return any(step in _NORMS for step in match.steps)


def by_rule(choices: Mapping[Node, Sequence[Match]], neighbours: Neighbours, target: Target) -> dict[Node, Match]:
    """For each product that is taken, the match.

    Where one match stores what another loads, and Inductor would have stored nothing, the two share that cost and may
    win only together. So all such pairs are assumed to be taken, and then parted until those that are left do win.
    """
    rates = _RATES.get(target.name.removesuffix(" NVL"), _RATES.get(target.arch))
    if rates is None:
        return {}
    suited = (match for matches in choices.values() for match in matches if _suits(match, neighbours))
    ours = {match: time for match in suited if (time := _our_time(match, target, rates))}
    handed_on = {match.last for match in ours} & {node for match in ours for node in match.operands}
    shared = {node for node in handed_on if not neighbours.is_stored(node)}

    def gain(match: Match, share: float) -> float:
        """Where sizes vary, it must win both for the smallest input and for the largest."""
        time, theirs = ours[match], _their_time(match, neighbours, dict.fromkeys(shared, share), rates)
        if has_free_symbols(value(match.anchor)):
            return theirs.growing - time.growing if time.fixed + time.hidden <= theirs.fixed else -math.inf
        return theirs.total - time.total

    while True:
        plan: dict[Node, Match] = {}
        claimed = set[Node]()
        for anchor, matches in choices.items():
            gains = {match: gain(match, 0) for match in matches if match in ours and claimed.isdisjoint(match.members)}
            # The longest epilogue comes first: where two branches meet, one of them has to take their sum.
            if winners := [match for match in gains if gains[match] > 0]:
                plan[anchor] = max(winners, key=lambda match: (match.last, gains[match]))
                claimed |= plan[anchor].members
        stores = {match.last: match for match in plan.values()}
        pairs = [(stores[node], match) for match in plan.values() for node in match.operands if node in stores]
        winning = {first.last for first, second in pairs if gain(first, 0.5) + gain(second, 0.5) > 0}
        if shared <= winning:
            return plan
        shared &= winning


def _suits(match: Match, neighbours: Neighbours) -> bool:
    """Whether it is in half precision and channels-last, and leaves no step to be done twice."""
    if match.stream_dtype not in (torch.float16, torch.bfloat16) or match.repeats_a_pass:
        return False
    images = [x for x in (match.input, match.arguments["post_add"]) if x is not None]
    channels = 1 if match.op == "conv2d" else value(match.input).dim() - 1
    return all(
        value(x).dim() == value(match.anchor).dim()
        and example_strides(x)[channels] == 1
        and neighbours.layouts.innermost(x) == channels
        for x in images
    )


def _request(match: Match, target: Target) -> Request:
    """The op's call at the example's sizes. Under autocast, its factors are cast before it runs."""

    def example(item: Any) -> Any:
        if not is_tensor(item):
            return item
        dtype = match.stream_dtype if item in (match.input, match.arguments["weight"]) else value(item).dtype
        return View("", dtype, tuple(example_sizes(item)), tuple(example_strides(item)))

    call, op = match.call(), OPERATORS[match.op]
    return op.definition.imagined(op.custom_op.arguments(call.target, map_aggregate(call.args, example)), target)


def _our_time(match: Match, target: Target, rates: _Rates) -> _Time | None:
    """None unless whole vectors can be loaded and stored, and a prologue meets each input only once or twice."""
    if any(not isinstance(n, int) for n in value(match.arguments["weight"]).shape):
        return None
    request = _request(match, target)
    result, taps = request.results[0], math.prod(request.given["weight"].shape[2:])
    if request.is_empty or (match.has_prologue and (taps > 1 or request.given["weight"].shape[0] > _TWO_TILES)):
        return None
    problem, limits = request.problem, [request.bytes_moved() / rates.copied / _OF_COPY]
    fixed = _LAUNCH * len(request.schedule(problem.heuristic(target)).launches)
    if isinstance(problem, Depthwise):
        limits.append(result.numel * (taps / _OF_ARITHMETIC + _EPILOGUE) / rates.instructions)
        return _Time(fixed, max(limits)) if problem.vector == result.vector and problem.shares_inputs else None
    assert isinstance(problem, Product)
    shape = problem.shape(target)
    is_in_slivers = match.arguments.get("groups", 1) != 1 and request.given["weight"].shape[1] < _LEAST_GROUP
    # A dense window reads each input again for every tap, which makes it a close call at best.
    if not shape.vectorized or shape.cols % result.vector or is_in_slivers or taps > 1:
        return None
    tile = tiles.heuristic(shape, target)
    # Each tile reads both factors through L2. Larger tiles than 128 x 64 read less, but run alone and hide no latency.
    row_tiles, col_tiles = cdiv(shape.rows, tile.rows), cdiv(shape.cols, min(tile.cols, 128 * 64 // tile.rows))
    loaded = shape.batch * (shape.rows * col_tiles + shape.cols * row_tiles) * shape.depth * shape.itemsize
    streamed = result.nbytes * (1 + ("post_add" in request.given))
    limits.append((loaded + streamed) / (2 * rates.copied))
    limits.append(problem.flops / rates.flops / _OF_ARITHMETIC)
    limits.append(result.numel * _EPILOGUE / rates.instructions)
    # A prologue's operands are too small for the pipeline, so each step waits for them as well.
    hidden = _WAIT * max(tile.steps(shape), shape.depth / _STEP) * match.has_prologue
    return _Time(fixed + _WAIT * shape.depth / tile.splits / _STEP, max(limits), hidden)


def _their_time(match: Match, neighbours: Neighbours, shares: Mapping[Node, float], rates: _Rates) -> _Time:
    """Of the library's call and Inductor's passes, less the passes that stay even if the match is taken.

    Those store a tensor and read it back. `shares` has the part of that which this match bears, if not all.
    """
    x, y, weight, post_add = match.input, match.anchor, match.arguments["weight"], match.arguments["post_add"]
    flops = 2 * example_numel(y) * math.prod(example_sizes(weight)[1:])
    library = max(sum(map(example_bytes, (x, y, weight))) / rates.copied, flops / rates.flops)
    launches, moved, ends = 1.0, 0.0, []
    if min(match.members) < y:
        launches, moved = launches + 1, moved + 2 * example_bytes(x)
        ends.append(x)
    if match.last is not y:
        launches, moved = launches + 1, moved + 2 * example_bytes(y) + (example_bytes(post_add) if post_add else 0)
        ends += [match.last, *_nodes(match, "post_add")]
    if match.extras:
        launches, moved = launches + 1, moved + example_bytes(y)
    for end in (end for end in ends if not neighbours.is_stored(end)):
        # A reduction that has to read it anyway can store it too.
        is_reduced = any(calls.name_of(user) in _REDUCTIONS for user in end.users)
        share = shares.get(end, 0.5 if is_reduced and end is x else 1.0)
        launches, moved = launches - share, moved - share * 2 * example_bytes(end)
    launches -= not all(map(neighbours.is_stored, _nodes(match, "pre_mul")))  # a gate needs a launch of its own
    return _Time(_LAUNCH * launches, library + moved / rates.copied)


def _nodes(match: Match, name: str) -> list[Node]:
    return [part for part in parts(match.arguments[name]) if isinstance(part, Node)]
