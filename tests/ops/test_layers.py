"""Matrix products and convolution, beyond the case table: refusals, TF32, large offsets and full-size plans."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from cases.layers import conv, depthwise, image, linear, weights
from support import DEVICE, assert_close, call, channels_last, check, randn, run

import tritonops
from tritonops._core.target import target_of


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def convolve(x=(1, 4, 5, 5), weight=(6, 4, 3, 3), **options):
    return tritonops.conv2d(ones(*x), ones(*weight), **options)


BAD = [
    (lambda: tritonops.matmul(ones(), ones(3)), RuntimeError, "at least one dimension"),
    (lambda: tritonops.matmul(ones(2, 3), ones(4, 5)), RuntimeError, r"inner sizes.*\(2, 3\).*\(4, 5\)"),
    (lambda: tritonops.matmul(ones(2, 1, 3), ones(3, 3, 5)), RuntimeError, "do not broadcast"),
    (lambda: tritonops.matmul(ones(2, 3), ones(3, dtype=torch.half)), RuntimeError, "other.*float16"),
    (lambda: tritonops.matmul(*[ones(3, dtype=torch.int32)] * 2), NotImplementedError, "input.*int32"),
    (lambda: tritonops.matmul(x := ones(3, 3), ones(3, 3), out=x), RuntimeError, "shares memory with input"),
    (lambda: tritonops.linear(ones(), ones(2, 1)), RuntimeError, "input.*scalar"),
    (lambda: tritonops.linear(ones(2, 3), ones(3, 4)), RuntimeError, r"weight.*\(3, 4\)"),
    (lambda: tritonops.linear(ones(2, 3), ones(4, 3), ones(3)), RuntimeError, r"bias.*\(3,\)"),
    (lambda: tritonops.linear(ones(2, 3), ones(4, 3), post_add=ones(2, 3)), RuntimeError, r"post_add.*\(2, 3\)"),
    (lambda: tritonops.linear(ones(2, 3), ones(4, 3), activation="softmax"), ValueError, "activation.*'softmax'"),
    (lambda: convolve(x=(5, 5)), RuntimeError, r"input.*\(5, 5\)"),
    (lambda: convolve(weight=(6, 4, 3)), RuntimeError, r"weight.*\(6, 4, 3\)"),
    (lambda: convolve(weight=(6, 4, 0, 3)), RuntimeError, r"weight.*\(6, 4, 0, 3\)"),
    (lambda: convolve(weight=(6, 3, 3, 3)), RuntimeError, "needs 3 channels"),
    (lambda: convolve(weight=(6, 1, 3, 3), groups=4), RuntimeError, "groups.*6 filters.*4"),
    (lambda: convolve(groups=0), RuntimeError, "groups.*0"),
    (lambda: convolve(bias=ones(4)), RuntimeError, r"bias.*\(4,\)"),
    (lambda: convolve(stride=(1, 0)), RuntimeError, r"stride.*\(1, 0\)"),
    (lambda: convolve(dilation=3), RuntimeError, "dilation 3 is larger"),
    (lambda: convolve(padding=-1), RuntimeError, "padding.*-1"),
    (lambda: convolve(padding="full"), ValueError, "padding.*'full'"),
    (lambda: convolve(post_add=ones(1, 6, 5, 5)), RuntimeError, r"post_add.*\(1, 6, 5, 5\)"),
    (lambda: convolve(norm_var=ones(4)), RuntimeError, r"norm_var.*\(6,\).*\(4,\)"),
    (lambda: convolve(norm_mean=ones(6, dtype=torch.int32)), NotImplementedError, "norm_mean.*int32"),
    (lambda: convolve(norm_eps=0.1), ValueError, "norm_eps=0.1 needs a norm_var"),
    (lambda: convolve(pre_eps=0.1), ValueError, "pre_eps=0.1 needs a pre_var"),
    (lambda: convolve(pre_mul=ones(1, 4, 5, 5)), RuntimeError, r"pre_mul.*\(1, 4, 1, 1\).*\(1, 4, 5, 5\)"),
    (lambda: convolve(pre_activation="softmax"), ValueError, "pre_activation.*'softmax'"),
    (lambda: convolve(return_statistics=True, statistic="max"), ValueError, "statistic.*'max'"),
    (lambda: convolve(statistic="norm"), ValueError, "needs return_statistics"),
    (lambda: tritonops.linear(ones(2, 3), ones(4, 3), return_statistics=True), RuntimeError, r"pixels.*\(2, 4\)"),
    (lambda: tritonops.linear(ones(2, 0, 3), ones(4, 3), return_statistics=True), RuntimeError, r"\(2, 0, 4\)"),
]


@pytest.mark.parametrize(("attempt", "error", "message"), BAD, ids=[message for _, _, message in BAD])
def test_refusals(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize(
    ("padding", "sides"),
    [("valid", (0, 0, 0, 0)), ("same", (0, 1, 1, 1)), ("same_lower", (1, 0, 1, 1)), (((3, 0), (1, 2)), (1, 2, 3, 0))],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_padding_lies_on_the_named_sides(padding, sides, groups):
    x, weight = randn(1, 2, 7, 6), randn(2, 2 // groups, 3, 3)
    (got,) = run(call("conv2d", x, weight, None, 2, padding, 1, groups).copy())
    assert_close(got, F.conv2d(F.pad(x.double(), sides), weight.double(), None, 2, 0, 1, groups))


@pytest.fixture
def precision():
    """Sets torch's float32 precision for matrix products and for convolutions."""
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [setting.fp32_precision for setting in settings]

    def choose(*values):
        for setting, value in zip(settings, values, strict=True):
            setting.fp32_precision = value

    yield choose
    choose(*before)


def test_tf32_is_used_only_where_torchs_settings_allow(precision):
    def uses():
        subjects = linear((4,), 8, 8), conv(randn(1, 4, 5, 5), 4, (3, 3)), linear((4,), 8, 8, torch.half)
        return [subject.request().problem.tf32 for subject in subjects]

    assert uses() == [False, False, False]
    precision("tf32", "ieee")
    assert uses() == [True, False, False]
    precision("tf32", "tf32")
    assert uses() == [True, True, False]


@pytest.mark.gpu
def test_a_cached_plan_follows_the_tf32_setting(precision):
    x, identity = ones(64, 64) + 2**-20, torch.eye(64, device=DEVICE)
    assert torch.equal(tritonops.matmul(x, identity), x)
    precision("tf32", "tf32")
    assert torch.equal(tritonops.matmul(x, identity), ones(64, 64))
    precision("ieee", "tf32")
    assert torch.equal(tritonops.matmul(x, identity), x)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [lambda: linear((5,), 24, 8), lambda: conv(randn(2, 4, 5, 6), 8, (3, 3))])
def test_autocast_multiplies_in_half_precision(make):
    subject = make().copy()
    subject()
    with torch.autocast("cuda", torch.bfloat16):
        got = subject()
    x, weight, bias = subject.args
    assert got.dtype == torch.bfloat16
    assert_close(got, getattr(F, subject.op)(x.bfloat16().double(), weight.bfloat16().double(), bias.double()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: linear((400,), 136, 256, torch.half, activation="relu"),
        lambda: conv(image(3, 64, 11, 12), 128, (2, 1), padding=1),
    ],
)
def test_persistent_programs_cover_every_tile(make):
    """Planned for a GPU so small that each program takes several tiles."""
    subject = make().copy()
    request = subject.request(dataclasses.replace(target_of(torch.device(DEVICE)), multiprocessors=1))
    configs = [config for config in request.candidates() if config["persistent"]]
    assert configs
    for config in configs:
        assert_close(request.run(config), *request.call.reference(torch.float64))


@pytest.mark.parametrize(
    "make", [lambda: linear((3,), 1000, 20), lambda: conv(image(1, 128, 3, 3), 16, (3, 3), padding=1)]
)
def test_split_depth(make):
    subject = make()
    config = next(config for config in subject.copy().request().candidates() if config["splits"] > 1)
    check(subject, config, twice=True)


@pytest.mark.parametrize("stride", [2**30 + 8, 2**31 + 8])
def test_offsets_beyond_32_bits(stride):
    """Untouched pages take no memory on the host, and this much fits on a GPU."""
    count = 3 if stride < 2**31 else 2
    buffer = torch.empty((count - 1) * stride + 128, dtype=torch.half, device=DEVICE)
    x = buffer.as_strided((count, 8, 4, 4), (stride, 1, 32, 8)).copy_(randn(count, 8, 4, 4))
    dense, separate, matrix = (weights(*s, dtype=torch.half).to(DEVICE) for s in ((8, 8, 3, 3), (8, 1, 3, 3), (5, 8)))
    for subject in (
        call("conv2d", x, dense, padding=1),
        call("conv2d", x, separate, padding=1, groups=8),
        call("linear", x[:, :, 0, 0], matrix),
        call("matmul", x[0, :count, :, 0].T, x[:, :, 0, 0]),
        call("local_response_norm", x, 3, 0.5),
        call("local_response_norm", x.transpose(0, 1), 3, 0.5),
    ):
        assert_close(subject(), *subject.request().call.reference(torch.float64))


@pytest.mark.gpu
def test_more_than_2_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GB of free GPU memory")
    x = torch.randn(2**15 + 1, 32, 32, 64, dtype=torch.half, device=DEVICE).permute(0, 3, 1, 2)
    small = image(1, 64, 3, 3)
    for subject in (
        conv(small, 64, (3, 3), padding=1),
        conv(small, 64, (1, 1)),
        depthwise(small, (3, 3), padding=1),
        call("local_response_norm", small, 5, 0.5),
    ):
        op, (_, *args), kwargs = subject.copy()
        ends = call(op, x[[0, 2**14, -1]], *args, **kwargs).request().call.reference(torch.float64)
        assert_close(getattr(tritonops, op)(x, *args, **kwargs)[[0, 2**14, -1]], *ends)


def test_flops_count_a_multiply_and_an_add():
    assert linear((2, 5), 24, 7).request().problem.flops == 2 * 10 * 24 * 7
    assert conv(randn(2, 6, 5, 7), 4, (3, 2), 2).request().problem.flops == 2 * (2 * 4 * 3 * 6) * (3 * 3 * 2)
    assert depthwise(randn(2, 6, 5, 7), (3, 2)).request().problem.flops == 2 * (2 * 6 * 3 * 6) * (3 * 2)


def test_convolution_makes_no_unfolded_copy():
    x = channels_last(torch.empty(64, 64, 56, 56, dtype=torch.half, device="meta"))
    request = call("conv2d", x, channels_last(x.new_empty(64, 64, 3, 3)), padding=1).request()
    for schedule in map(request.schedule, request.candidates()):
        assert (len(schedule.launches), schedule.scratch_bytes) == (1, 0)
