"""Seeded random products, convolutions and LRNs: shapes, strides, dtypes and configurations."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, call, check
from test_norms_random import tensors

SIZES = st.sampled_from([1, 2, 3, 8, 16, 17, 40])
ACTIVATIONS = st.sampled_from([None, "relu", "gelu", ("clamp", -1, 1)])


@st.composite
def broadcast_to(draw, shape, dtype=None):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return draw(tensors([draw(st.sampled_from([n, n, 1])) for n in kept], dtype))


@st.composite
def epilogues(draw, shape, dtype):
    return {
        "post_add": draw(st.none() | broadcast_to(shape)),
        "activation": draw(ACTIVATIONS),
        "out": draw(st.none() | tensors(shape, dtype)),
    }


@st.composite
def matmuls(draw):
    dtype, batch = draw(st.sampled_from(FLOATS)), draw(st.lists(st.integers(1, 3), max_size=2))
    rows, depth, cols = draw(SIZES), draw(SIZES), draw(SIZES)

    def operand(*matrix):
        leading = [draw(st.sampled_from([n, 1])) for n in batch[draw(st.integers(0, len(batch))) :]]
        return draw(tensors(draw(st.sampled_from([[*leading, *matrix]] * 3 + [[depth]])), dtype))

    return call("matmul", operand(rows, depth), operand(depth, cols))


@st.composite
def linears(draw):
    leading, depth, cols = draw(st.lists(st.integers(1, 6), max_size=3)), draw(SIZES), draw(SIZES)
    x = draw(tensors([*leading, depth]))
    weight = draw(tensors([cols, depth], x.dtype) | tensors([cols, depth]))
    return call(
        "linear", x, weight, draw(st.none() | broadcast_to([cols])), **draw(epilogues([*leading, cols], x.dtype))
    )


@st.composite
def convolutions(draw):
    groups, channels = draw(st.sampled_from([(1, 1), (1, 3), (1, 8), (1, 32), (2, 8), (3, 2), (3, 1), (8, 1), (8, 1)]))
    filters = groups * draw(st.sampled_from([1, 1, 2, 8]))
    sizes, outputs, window = [], [], []
    for _ in "hw":
        taps, stride, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2]))
        sides = draw(st.just((0, 0)) | st.tuples(st.integers(0, 2), st.integers(0, 2)))
        needed = dilation * (taps - 1) + 1 - sum(sides)
        sizes.append(max(1, needed) + draw(st.integers(0, 6)))
        outputs.append((sizes[-1] - needed) // stride + 1)
        window.append((taps, stride, sides, dilation))
    taps, stride, padding, dilation = zip(*window, strict=True)
    batch = draw(st.sampled_from([[], [1], [2], [2]]))
    x = draw(tensors([*batch, groups * channels, *sizes]))
    if batch and draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
    weight = draw(tensors([filters, channels, *taps], x.dtype)).div_(math.sqrt(channels * math.prod(taps)))
    epilogue = draw(epilogues([*batch, filters, *outputs], x.dtype))
    return call(
        "conv2d", x, weight, draw(st.none() | tensors([filters])), stride, padding, dilation, groups, **epilogue
    )


@st.composite
def lrns(draw):
    shape = [
        draw(st.integers(1, 2)),
        draw(SIZES),
        *draw(st.lists(st.sampled_from([1, 3, 4, 8]), min_size=1, max_size=2)),
    ]
    x, size = draw(tensors(shape)), draw(st.integers(1, 6))
    if x.dim() == 4 and draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
    options = {
        "region": draw(st.sampled_from(["channels", "width", "plane"])),
        "before": draw(st.none() | st.integers(0, size - 1)),
        "scaled": draw(st.booleans()),
        "out": draw(st.none() | tensors(shape)),
    }
    return call("local_response_norm", x, size, 0.4, draw(st.sampled_from([0.5, 0.75, 0.9])), 2.0, **options)


def check_random(calls, examples):
    @settings(max_examples=examples)
    @given(calls(), st.data())
    def check_one(subject, data):
        check(subject, data.draw(st.sampled_from(subject.copy().request().candidates())))

    check_one()


@pytest.mark.parametrize("calls", [matmuls, linears, convolutions, lrns])
def test_random_calls(calls):
    check_random(calls, 25)


@pytest.mark.exhaustive
@pytest.mark.parametrize("calls", [matmuls, linears, convolutions, lrns])
def test_many_random_calls(calls):
    check_random(calls, 200)
