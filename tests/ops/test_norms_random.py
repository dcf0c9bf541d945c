"""Seeded random shapes, strides, dtypes, fusions and configurations."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, call, check

from tritonops._core.fused import ACTIVATIONS

SIZES = st.sampled_from([1, 2, 3, 4, 7, 8, 10, 16, 24])


@st.composite
def tensors(draw, shape, dtype=None):
    """Any order of dims, with or without gaps and an offset."""
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim] + draw(st.sampled_from([0, 0, 0, 1]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    values = torch.randn(offset + step, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    return values.to(dtype or draw(st.sampled_from(FLOATS))).as_strided(shape, strides, offset)


@st.composite
def calls(draw):
    shape = draw(
        st.lists(SIZES, min_size=3, max_size=5).filter(
            lambda s: 4 <= torch.Size(s[2:]).numel() and torch.Size(s).numel() <= 6000
        )
    )
    x, channels = draw(tensors(shape)), shape[1:2]

    def maybe(strategy):
        return draw(st.none() | strategy)

    def operand(dtype=None):
        return tensors([draw(st.sampled_from([n, 1])) for n in shape], dtype)

    fused = {
        "pre_add": maybe(operand(x.dtype)),
        "pre_bias": maybe(operand()),
        "pre_add_bias": maybe(operand()),
        "post_scale": maybe(st.just(-1.5)),
        "pre_mul": maybe(operand()),
        "post_mul": maybe(operand()),
        "post_add": maybe(operand()),
        "activation": maybe(st.sampled_from(ACTIVATIONS[:-1])),
        "out": maybe(st.just(x) | tensors(shape, x.dtype)),
    }
    fused["return_sum"] = fused["pre_add"] is not None and draw(st.booleans())
    fused["post_mul_offset"] = 0.0 if fused["post_mul"] is None else draw(st.sampled_from([0.0, 1.0]))
    affine = {"weight": maybe(tensors(channels)), "bias": maybe(tensors(channels))}
    running = draw(tensors(channels, torch.float32)), torch.rand(channels) + 0.5
    dims = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    trailing = shape[draw(st.integers(1, len(shape) - 1)) :]
    groups = draw(st.sampled_from([g for g in range(1, shape[1] + 1) if shape[1] % g == 0]))
    # eps is large, since a reduction over two or three random values can have a variance near zero.
    options = [
        call("layer_norm", x, trailing, maybe(tensors(trailing)), maybe(tensors(trailing)), 0.1, **fused),
        call("rms_norm", x, trailing, maybe(tensors(trailing)), 0.1, **fused),
        call("group_norm", x, groups, **affine, eps=0.1, **fused),
        call("instance_norm", x, *running, **affine, eps=0.1, **fused),
        call("batch_norm", x, *running, **affine, training=draw(st.booleans()), eps=0.1, **fused),
        call("channel_layer_norm", x, **affine, eps=0.1, **fused),
        call("mean_variance_norm", x, dims, 0.1, **fused),
        call("standardize", x, maybe(operand()), draw(operand()).abs(), maybe(operand()), eps=0.1, **fused),
        call("moments", x, dims, draw(st.booleans())),
        call("global_response_norm", x, **affine),
        call("normalize", x, draw(st.sampled_from([1, 2, 2.5, torch.inf])), dims),
        call("softmax", x, dims[0]),
    ]
    subject = draw(st.sampled_from(options))
    return subject, draw(st.none() | st.sampled_from(subject.copy().request().candidates()))


@pytest.mark.exhaustive
@settings(max_examples=100)
@given(calls())
def test_random_calls(drawn):
    subject, config = drawn
    check(subject, config)
