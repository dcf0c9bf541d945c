"""Pooling on generated shapes, strides, dtypes and geometry.

The kernels are judged by the reference, and the reference by an oracle that visits one tap at a time.
"""

import itertools
import math
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import FLOATS, assert_close, call, channels_last, check, sliced

from tritonops._kernels.pool import window_axes

LAYOUTS = (lambda x: x, lambda x: x, channels_last, channels_last, sliced, lambda x: x.mT.contiguous().mT)


@st.composite
def inputs(draw, rank, dtypes, longest):
    sizes = [draw(st.integers(1, longest // 2**rank + 2)) for _ in range(rank - 1)]
    sizes.append(draw(st.integers(1, longest // rank) | st.sampled_from([4, 8, 16, 24])))
    shape = (*draw(st.sampled_from([(), (1,), (2,)])), draw(st.sampled_from([1, 2, 3, 8, 12])), *sizes)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    x, dtype = torch.randn(shape, generator=generator), draw(st.sampled_from(dtypes))
    if not dtype.is_floating_point or draw(st.booleans()):
        x = (x * 2).round()
    if dtype.is_floating_point and draw(st.booleans()):
        luck = torch.rand(shape, generator=generator)
        x = x.masked_fill(luck < 0.02, math.nan).masked_fill(luck > draw(st.sampled_from([0.2, 0.98])), -math.inf)
    return draw(st.sampled_from(LAYOUTS))(x.to(dtype))


@st.composite
def prologues(draw, x):
    """Small whole numbers and activations that keep them so, or ties would hang on how a product is rounded."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    options = {"pre_activation": draw(st.sampled_from([None, "relu", ("leaky_relu", 0.5)]))}
    factors, terms = [-2.0, -1.0, 1.0, 2.0], [0.0, -1.0, 1.0, 0.0]
    for name, values in (("pre_bias", terms), ("pre_mul", factors), ("pre_add", terms)):
        if draw(st.booleans()):
            shape = [n if draw(st.booleans()) else 1 for n in x.shape]
            operand = torch.tensor(values)[torch.randint(4, shape, generator=generator)]
            options[name] = draw(st.sampled_from(LAYOUTS))(operand.to(draw(st.sampled_from(FLOATS))))
    return options


@st.composite
def calls(draw, longest=40):
    rank = draw(st.sampled_from([1, 2, 2, 3]))
    kind = draw(st.sampled_from(["max", "max", "avg", "avg", "adaptive_max", "adaptive_avg"]))
    x = draw(inputs(rank, FLOATS + (torch.int8, torch.int64) * ("max" in kind), longest))

    def each(strategy):
        return tuple(draw(strategy) for _ in range(rank))

    options = {"return_indices": draw(st.booleans())} if "max" in kind else {}
    if x.is_floating_point() and draw(st.booleans()):
        options |= draw(prologues(x))
    if kind.startswith("adaptive"):
        return call(f"{kind}_pool{rank}d", x, each(st.sampled_from([1, 1, 2, 3, 5, None])), **options)
    sides = each(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    options |= {
        "kernel_size": each(st.integers(1, 3) | st.integers(1, longest // rank**2)),
        "stride": each(st.integers(1, 4)),
        "padding": draw(st.sampled_from(["valid", "same", "same_lower", sides])),
        "dilation": each(st.sampled_from([1, 1, 2, 3])),
        "ceil_mode": draw(st.booleans()),
    }
    if kind == "avg":
        options["count_include_pad"] = draw(st.booleans())
    assume(all(windows(x.shape[-rank:], **options)))
    return call(f"{kind}_pool{rank}d", x, **options)


def windows(sizes, kernel_size, stride, padding, dilation, ceil_mode, **_):
    """For each dim and output: its taps that are in the input, and the number that are in that or the padding."""
    for dim, (size, k, s, d) in enumerate(zip(sizes, kernel_size, stride, dilation, strict=True)):
        span = d * (k - 1) + 1
        missing = max(0, (math.ceil(size / s) - 1) * s + span - size)
        halves = missing // 2, missing - missing // 2
        before, after = {"valid": (0, 0), "same": halves, "same_lower": halves[::-1]}.get(padding) or padding[dim]
        starts = list(range(-before, size + after - span + (s if ceil_mode else 1), s))
        if ceil_mode and starts and starts[-1] >= size:
            starts.pop()
        taps = [range(start, start + span, d) for start in starts]
        yield [([t for t in window if 0 <= t < size], sum(t < size + after for t in window)) for window in taps]


def bins(sizes, counts):
    for size, count in zip(sizes, counts, strict=True):
        count = count or size
        cells = [range(math.floor(i * size / count), math.ceil((i + 1) * size / count)) for i in range(count)]
        yield [(taps, len(taps)) for taps in cells]


def tap_by_tap(subject):
    x, options, rank = subject.args[0], subject.kwargs, int(subject.op[-2])
    sizes = x.shape[-rank:]
    axes = list(bins(sizes, subject.args[1]) if "adaptive" in subject.op else windows(sizes, **options))
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    if x.is_floating_point():
        x = (x.double() + options.get("pre_bias", 0)) * options.get("pre_mul", 1) + options.get("pre_add", 0)
        slope = {None: 1, "relu": 0, ("leaky_relu", 0.5): 0.5}[options.get("pre_activation")]
        x = torch.where(x < 0, x * slope if slope else 0, x)
    flat = x.flatten(-rank)
    values, indices = [], []
    for window in itertools.product(*axes):
        points = itertools.product(*(taps for taps, _ in window))
        taps = [sum(n * math.prod(sizes[dim + 1 :]) for dim, n in enumerate(point)) for point in points]
        if "avg" in subject.op:
            divisor = math.prod(n for _, n in window) if options.get("count_include_pad") else len(taps)
            values.append(flat[..., taps].sum(-1) / max(divisor, 1))
            continue
        best = flat.new_full(flat.shape[:-1], lowest)
        index = torch.full(best.shape, taps[0] if taps else -1)
        for tap in taps:
            wins = (flat[..., tap] > best) | flat[..., tap].isnan()
            best, index = flat[..., tap].where(wins, best), index.masked_fill(wins, tap)
        values.append(best)
        indices.append(index)
    results = [values, indices][: 1 + options.get("return_indices", False)]
    return [torch.stack(result, -1).unflatten(-1, [len(axis) for axis in axes]) for result in results]


@settings(max_examples=200)
@given(calls(longest=20))
def test_reference(subject):
    for got, want in zip(subject.request().call.reference(torch.float64), tap_by_tap(subject), strict=True):
        assert_close(got, want)


def check_any_configuration(subject, pick):
    """Half of the calls are compiled as large ones are: for their very size, and with no needless mask."""
    with mock.patch.object(window_axes, "_SMALL_BYTES", pick % 2 << 20):
        candidates = subject.copy().request().candidates()
        check(subject, candidates[pick // 2 % len(candidates)])


@settings(max_examples=50)
@given(calls(longest=24), st.integers(0, 61))
def test_kernels(subject, pick):
    check_any_configuration(subject, pick)


@pytest.mark.exhaustive
@settings(max_examples=400)
@given(calls(), st.integers(0, 61))
def test_kernels_at_length(subject, pick):
    check_any_configuration(subject, pick)
