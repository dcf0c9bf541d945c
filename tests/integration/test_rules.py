"""The rules that hold for every op: errors, `out=`, version counters and plans."""

import inspect
import pickle
import weakref

import pytest
import torch
from support import DEVICE, assert_close, call

import tritonops
from tritonops._integration.operator import OPERATORS
from tritonops._testing import interpreter


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


X = (2, 4, 6)
BAD = [
    (lambda: call("layer_norm", randn(*X), 6), TypeError, "normalized_shape.*6"),
    (lambda: call("layer_norm", randn(*X), [6.5]), TypeError, "normalized_shape.*6.5"),
    (lambda: call("layer_norm", randn(*X), []), RuntimeError, "normalized_shape"),
    (lambda: call("layer_norm", randn(*X), [5]), RuntimeError, r"\(5,\).*\(2, 4, 6\)"),
    (lambda: call("layer_norm", randn(*X), [6], randn(1, 6)), RuntimeError, r"weight.*\(1, 6\)"),
    (lambda: call("layer_norm", randn(*X), [6], [1.0] * 6), TypeError, "weight must be a tensor"),
    (lambda: call("layer_norm", randn(*X), [6], torch.ones(6, device="meta")), RuntimeError, "weight is on meta"),
    (lambda: call("layer_norm", randn(*X).long(), [6]), NotImplementedError, "input.*int64"),
    (lambda: call("layer_norm", randn(*X).to_sparse(), [6]), NotImplementedError, "input.*sparse"),
    (lambda: call("layer_norm", randn(*X), [6], eps="small"), TypeError, "eps.*'small'"),
    (lambda: call("layer_norm", randn(*X), [6], epsilon=1), TypeError, "epsilon"),
    (lambda: call("layer_norm", randn(*X)), TypeError, "normalized_shape"),
    (lambda: call("layer_norm", randn(*X), [6], pre_add=randn(3, *X)), RuntimeError, r"pre_add.*\(3, 2, 4, 6\)"),
    (lambda: call("layer_norm", randn(*X), [6], post_mul=randn(4)), RuntimeError, r"post_mul.*\(4,\)"),
    (lambda: call("layer_norm", randn(*X), [6], return_sum=True), ValueError, "return_sum.*pre_add"),
    (lambda: call("layer_norm", randn(*X), [6], sum_out=randn(*X)), ValueError, "sum_out.*pre_add"),
    (lambda: call("avg_pool1d", randn(2, 3, 4), 2, pre_eps=0.1), ValueError, "pre_eps=0.1 needs a pre_var"),
    (lambda: call("layer_norm", randn(*X), [6], pre_bias=randn(4)), RuntimeError, r"pre_bias.*\(4,\)"),
    (lambda: call("layer_norm", randn(*X), [6], post_mul_offset=1.0), ValueError, "post_mul_offset.*post_mul"),
    (lambda: call("layer_norm", randn(*X), [6], pre_mul=randn(6), sum_out=randn(6)), RuntimeError, "sum_out.*shape"),
    (lambda: call("standardize", randn(6), pre_mul=randn(6), sum_out=randn(6).half()), RuntimeError, "sum_out.*dtype"),
    (lambda: call("standardize", randn(6), pre_mul=(t := randn(6)), sum_out=t), RuntimeError, "memory with pre_mul"),
    (lambda: call("standardize", x := randn(6), pre_mul=randn(6), out=x, sum_out=x), RuntimeError, "with sum_out"),
    (lambda: call("layer_norm", randn(*X), [6], activation="swish"), ValueError, "activation.*'swish'"),
    (lambda: call("layer_norm", randn(*X), [6], activation=()), ValueError, "activation"),
    (lambda: call("layer_norm", randn(*X), [6], activation=("relu", 1)), ValueError, "activation relu"),
    (lambda: call("layer_norm", randn(*X), [6], activation=("clamp", 2, 1)), ValueError, "low <= high"),
    (lambda: call("layer_norm", randn(*X), [6], out=randn(8, 6)), RuntimeError, r"out.*\(8, 6\)"),
    (lambda: call("layer_norm", randn(*X), [6], out=randn(*X).int()), RuntimeError, "out.*int32"),
    (lambda: call("layer_norm", randn(*X), [6], out=randn(*X), out_dtype=torch.half), RuntimeError, "out_dtype"),
    (lambda: call("layer_norm", randn(*X), [6], out=randn(6).expand(X)), RuntimeError, "out.*share memory"),
    (lambda: call("layer_norm", randn(*X).requires_grad_(), [6], out=randn(*X)), RuntimeError, "out=.*input"),
    (lambda: call("rms_norm", randn(6), [1, 6]), ValueError, "normalized_shape"),
    (lambda: call("rms_norm", randn(*X), [6], weight_offset=1.0), ValueError, "weight_offset"),
    (lambda: call("group_norm", randn(*X), 3), RuntimeError, "num_groups.*3"),
    (lambda: call("group_norm", randn(*X), 2.0), TypeError, "num_groups.*2.0"),
    (lambda: call("group_norm", randn(*X), 0), ZeroDivisionError, "num_groups"),
    (lambda: call("group_norm", randn(1, 4, 1), 4), ValueError, "more than 1 value"),
    (lambda: call("group_norm", randn(2, 4, 0), 2), RuntimeError, "empty"),
    (lambda: call("instance_norm", randn(2, 4, 1)), ValueError, "more than 1 value"),
    (lambda: call("instance_norm", randn(*X), use_input_stats=False), RuntimeError, "running_mean"),
    (lambda: call("batch_norm", randn(*X), randn(4), None, training=True), ValueError, "running_var"),
    (lambda: call("batch_norm", randn(*X), randn(4), randn(5), training=True), RuntimeError, r"running_var.*\(5,\)"),
    (lambda: call("batch_norm", randn(*X), randn(4), randn(4), training=True, eps=0), ValueError, "eps"),
    (lambda: call("batch_norm", randn(*X), randn(4), randn(4), momentum=None), TypeError, "momentum"),
    (lambda: call("batch_norm", randn(*X), *[randn(4)] * 2, training=True), RuntimeError, "shares memory"),
    (lambda: call("moments", randn(*X), [3]), IndexError, r"dims.*\[3\]"),
    (lambda: call("moments", randn(*X), [2, -1]), RuntimeError, "twice"),
    (lambda: call("normalize", randn(6)), IndexError, "dim"),
    (lambda: call("global_response_norm", randn(2, 4)), RuntimeError, "3 dimensions"),
    (lambda: call("add", randn(*X), randn(5)), RuntimeError, "broadcast"),
]


@pytest.mark.parametrize(("make", "error", "message"), BAD, ids=[message for _, _, message in BAD])
def test_bad_calls_are_named_before_any_launch(make, error, message):
    tritonops.group_norm(randn(*X), 2)  # valid neighbours in the cache must not let a bad call through
    tritonops.layer_norm(randn(*X), [6])
    subject = make()
    with interpreter.watch() as seen, pytest.raises(error, match=message):
        subject()
    assert not seen.kernels


def test_overlap_is_judged_on_every_call():
    buffer = randn(5, 16)
    tritonops.layer_norm(buffer[:4], (16,), out=randn(4, 16))
    before = buffer.clone()
    with pytest.raises(RuntimeError, match="out is written, but shares memory with input"):
        tritonops.layer_norm(buffer[:4], (16,), out=buffer[1:])
    with pytest.raises(RuntimeError, match="shares memory with weight"):
        tritonops.layer_norm(buffer, (16,), buffer[0], out=buffer)
    with pytest.raises(RuntimeError, match="shares memory with pre_add"):
        tritonops.layer_norm(before, (16,), pre_add=buffer, out=buffer)
    with pytest.raises(RuntimeError, match="shares memory with input"):
        tritonops.normalize(buffer, out=buffer)
    assert torch.equal(buffer, before)


def test_interleaved_slices_do_not_overlap():
    buffer = randn(4, 32)
    wanted = tritonops.layer_norm(buffer[:, :16], (16,))
    tritonops.layer_norm(buffer[:, :16], (16,), out=buffer[:, 16:])
    assert_close(buffer[:, 16:], wanted)


def test_written_tensors_have_their_versions_raised():
    x, out, mean, var = randn(*X), randn(*X), randn(4), randn(4)
    for count in (1, 2):  # the second call is a cached one
        tritonops.batch_norm(x, mean, var, training=True, out=out)
        assert [tensor._version for tensor in (x, out, mean, var)] == [0, count, count, count]


@pytest.mark.parametrize("width", [25, 768, 40000])
def test_constant_rows_give_exactly_the_bias(width):
    bias = randn(width)
    result = tritonops.layer_norm(torch.full((2, width), 1234.567, device=DEVICE), (width,), randn(width), bias, 1e-12)
    assert torch.equal(result, bias.expand(2, width))


def test_the_cache_keeps_no_tensor_alive():
    x = randn(3, 11)
    tritonops.rms_norm(x, (11,))
    gone = weakref.ref(x)
    del x
    assert gone() is None


def test_keywords_in_any_order():
    x, weight, bias = randn(3, 8), randn(8), randn(8)
    wanted = tritonops.layer_norm(x, (8,), weight=weight, bias=bias)
    assert torch.equal(tritonops.layer_norm(bias=bias, weight=weight, normalized_shape=[8], input=x), wanted)


@pytest.mark.parametrize("op", sorted(OPERATORS))
def test_public_functions(op):
    function = getattr(tritonops, op)
    assert op in tritonops.__all__
    assert pickle.loads(pickle.dumps(function)) is function
    theirs = getattr(torch.nn.functional, op, None)
    if inspect.isfunction(theirs) and "args" not in inspect.signature(theirs).parameters:
        pairs = zip(
            inspect.signature(function).parameters.values(), inspect.signature(theirs).parameters.values(), strict=False
        )
        for ours, wanted in pairs:
            assert (ours.name, ours.default) == (wanted.name, wanted.default)


def test_a_plan_explains_runs_and_refuses():
    shape = (2, 320, 4, 4)
    with interpreter.watch() as seen:
        plan = tritonops.plan(tritonops.group_norm, torch.empty(shape, device="meta"), 32, activation="silu")
    assert not seen.kernels
    for part in (
        "group_norm",
        "heuristic",
        "launch 1: tritonops_norm_resident",
        "grid",
        f"bytes moved: {2 * 4 * 2 * 320 * 16:,}",
    ):
        assert part in str(plan)
    x = randn(*shape)
    assert torch.equal(plan(x, num_groups=32, activation="silu"), tritonops.group_norm(x, 32, activation="silu"))
    for args, kwargs in (
        ((x[:1], 32), {"activation": "silu"}),
        ((x.half(), 32), {"activation": "silu"}),
        ((x, 32), {}),
    ):
        with pytest.raises(ValueError, match="this plan was made for"):
            plan(*args, **kwargs)


def test_a_plan_validates():
    with pytest.raises(RuntimeError, match="num_groups"):
        tritonops.plan(tritonops.group_norm, torch.empty(2, 10, 4, device="meta"), 3)
    with pytest.raises(TypeError, match="tritonops function"):
        tritonops.plan(torch.nn.functional.group_norm, randn(*X), 2)


def test_offsets_beyond_int32():
    """Pages that are never touched cost no memory."""
    far = torch.empty(2**31 + 128, dtype=torch.half, device=DEVICE)
    for shape, strides in (((3, 64), (2**30, 1)), ((64, 3), (1, 2**30))):
        x = far.as_strided(shape, strides).copy_(randn(*shape))
        assert_close(tritonops.layer_norm(x, shape[1:]), torch.layer_norm(x.double(), shape[1:]))
        assert_close(tritonops.mul(x, 2.0), x.double() * 2)
