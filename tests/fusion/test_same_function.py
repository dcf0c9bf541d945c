"""Programs in which a careless rewrite would give another function: by a write, by an alias, by taking the example for
a constant, or by algebra that floating point does not allow. Each also states what is still fused."""

import io

import pytest
import torch
import torch.nn.functional as F
from fusion_support import Function, checker, randn, through_backend, through_export
from model_support import agree, calls
from support import DEVICE, channels_last, listed

import tritonops

IMAGE = (2, 4, 4, 6)
Dim = torch.export.Dim


def ln(x):
    return F.layer_norm(x, x.shape[-1:])


def rewritten(function, *args, dynamic=None):
    shapes = dynamic and (dynamic,)
    program, report = tritonops.rewrite(torch.export.export(Function(function), args, dynamic_shapes=shapes))
    return program.module(), [entry.kind for entry in report.swapped]


# Writes and aliases


def test_the_input_of_our_own_prologue_is_not_its_sum(fused):
    def function(x, w, b, t):
        h = F.conv2d(x, w, b)
        return tritonops.group_norm(h, 2, pre_add=t), h

    assert fused(function, randn(*IMAGE), randn(4, 4, 1, 1), randn(4), randn(*IMAGE)) == ["group_norm"]


ALIASES = {
    "contiguous": lambda h: h.contiguous(),
    "reshape": lambda h: h.reshape(h.shape),
    "einsum": lambda h: torch.einsum("abcd->abcd", h),
    "broadcast_tensors": lambda h: torch.broadcast_tensors(h, h[0])[0],
    "dropout": lambda h: F.dropout(h, 0.0),
}


@pytest.mark.parametrize("alias", ALIASES)
def test_a_write_through_an_alias_keeps_the_norm_in_front_of_it(fused, alias):
    def function(x):
        h = x * 2
        return ln(h) * ALIASES[alias](h).relu_()

    assert fused(function, randn(*IMAGE)) == ["layer_norm"]


def test_inputs_may_share_their_memory():
    def function(x, r):
        y = ln(x)
        r.neg_()
        return y.relu()

    run, kinds = rewritten(function, randn(*IMAGE), randn(*IMAGE))
    x = randn(*IMAGE)
    agree(run(ours := x.clone(), ours), function(x, x))
    assert kinds == ["layer_norm"]


def test_a_loaded_program_has_lost_its_aliasing_but_not_its_meaning():
    def function(x):
        h = x * 2
        return ln(h) * h.flatten().relu_().view(IMAGE)

    torch.export.save(torch.export.export(Function(function), (x := randn(*IMAGE),)), buffer := io.BytesIO())
    program, report = tritonops.rewrite(torch.export.load(io.BytesIO(buffer.getvalue())))
    agree(program.module()(x), function(x))
    assert [entry.kind for entry in report.swapped] == ["layer_norm"]


def test_a_step_with_out_is_still_written(fused):
    def function(x, buffer):
        return x * torch.rsqrt(torch.mean(x.pow(2), -1, keepdim=True, out=buffer) + 1e-3)

    assert fused(function, randn(*IMAGE), randn(2, 4, 4, 1)) == []
    assert [entry[1:] for entry in fused.report.left] == [("rms_norm", "it writes to a tensor that is used elsewhere")]


def test_operands_given_by_keyword(fused):
    def function(x, r):
        return F.relu(input=torch.add(input=ln(x), other=r), inplace=True)

    assert fused(function, randn(*IMAGE), randn(*IMAGE)) == ["layer_norm + add + relu"]


def test_a_view_as_a_dtype(fused):
    assert fused(lambda x: F.instance_norm(x).view(x.dtype) * 2, channels_last(randn(*IMAGE))) == ["instance_norm"]


def test_a_rotation_by_numbers(fused):
    def function(x):
        y = F.rms_norm(x, (6,)).transpose(1, 2)
        return y * 0.6 + torch.cat((-y[..., 3:], y[..., :3]), -1) * 0.8

    assert fused(function, randn(*IMAGE)) == ["rms_norm"]


def test_a_skipped_pool_with_indices_behind_a_norm(fused):
    def function(x):
        return F.max_pool2d(F.instance_norm(x), 2, return_indices=True)

    assert fused(function, channels_last(randn(*IMAGE)), skip=("max_pool2d",)) == ["instance_norm"]


# What only holds for the example


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: ln(x) * (x.shape[1] / 16), ["layer_norm"]),
        (lambda x: ln(x) * (x[0, 0] + x.shape[1] / 16), ["layer_norm"]),
        (lambda x: ln(x).clamp(-1.0, x.shape[1] / 16), ["layer_norm"]),
        (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1 / x.shape[1]), []),
    ],
)
def test_a_number_that_follows_a_size_is_no_constant(function, kinds):
    run, found = rewritten(function, randn(2, 16, 6), dynamic=({1: Dim("length", max=64)},))
    for length in (16, 4, 40):
        agree(run(x := randn(2, length, 6)), function(x))
    assert found == kinds


def written_through_flatten(norm):
    def function(x):
        y = norm(x)
        y.flatten().add_(1)
        return y * 2

    return function


@pytest.mark.parametrize("norm", [F.instance_norm, lambda x: F.group_norm(x, 2), lambda x: F.rms_norm(x, (6,))])
def test_a_layout_does_not_show_through_aliasing(norm):
    assert len(checker(through_backend)(written_through_flatten(norm), channels_last(randn(*IMAGE)))) == 1


@pytest.mark.parametrize("example", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: F.instance_norm(x).view(2, -1), ["instance_norm"]),
        (lambda x: F.instance_norm(x).relu(), ["instance_norm + relu"]),
        (lambda x: F.max_pool2d(x, 2).relu(), ["max_pool2d + relu"]),
        (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1), ["rms_norm"]),
        (lambda x: F.max_pool2d(F.rms_norm(x, (6,)), 2), ["rms_norm", "max_pool2d"]),
        (lambda x: F.pad(F.adaptive_avg_pool2d(F.max_pool2d(x, 1), 1), (1, 1)), ["max_pool2d", "adaptive_avg_pool2d"]),
        (lambda x: F.normalize(x, dim=1)[:, :, -2:].clone(), ["normalize"]),
        (lambda x: F.rms_norm(x, (6,)), ["rms_norm"]),
        (lambda x: F.adaptive_avg_pool2d(x, 1).clamp(-1, 1), ["adaptive_avg_pool2d + clamp"]),
        (written_through_flatten(F.instance_norm), ["instance_norm"]),
        (written_through_flatten(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)), []),
    ],
)
def test_an_exported_program_takes_another_layout(function, kinds, example):
    run, found = rewritten(function, example(randn(*IMAGE)))
    for x in (randn(*IMAGE), channels_last(randn(*IMAGE)), randn(*IMAGE).mT.contiguous().mT):
        agree(got := run(x), want := function(x))
        assert [y.stride() for y in listed(got)] == [y.stride() for y in listed(want)]
    assert found == kinds


def test_the_strides_of_single_cells_decide_a_later_layout():
    def function(x):
        pooled = x.mean((2, 3), keepdim=True)
        return F.interpolate(pooled, size=(6, 6)), pooled

    x = channels_last(randn(*IMAGE))
    assert checker(through_backend)(function, x) == ["adaptive_avg_pool2d"]
    run, _ = through_export(function, [x])
    for image in (x, x.contiguous()):
        assert [y.stride() for y in run(image)] == [y.stride() for y in function(image)]


@pytest.mark.parametrize("norm", [lambda y: F.rms_norm(y, (1,)), lambda y: F.local_response_norm(y, 2)])
def test_a_norm_of_single_cells_has_the_strides_of_the_real_kernel(norm):
    """On the CPU, its fake kernel gives others."""

    def function(x):
        return norm(F.adaptive_avg_pool2d(x, 1))

    x, backend = channels_last(randn(*IMAGE)), tritonops.Backend(compiler="eager")
    assert torch.compile(function, backend=backend)(x).stride() == function(x).stride()
    assert len(backend.report.swapped) == 2


def test_the_stride_of_a_batch_of_one_decides_a_group_norms_layout(fused):
    """An attention block leaves such a view."""

    def function(x):
        return F.group_norm(x.mT.reshape(1, 4, 3, 2), 2).cos()

    assert fused(function, randn(1, 6, 4)) == ["group_norm"]


def test_a_pool_follows_the_format_that_torch_sees_in_its_input():
    """Behind such a view, a batch of one is channels-last by `is_contiguous` but not by its strides."""

    def function(x):
        return F.pad(F.adaptive_avg_pool2d(x.flatten(2).view(x.shape), 1), (1, 1)), F.max_pool2d(x.view_as(x), 2)

    run, kinds = rewritten(function, x := randn(1, 4, 4, 6))
    for image in (x, channels_last(x)):
        assert [y.stride() for y in run(image)] == [y.stride() for y in function(image)]
    assert len(kinds) == 2


def test_inputs_may_change_their_layout_together():
    def function(x, r, k):
        return F.conv2d(torch.cat([F.group_norm(F.instance_norm(x), 2), x, r]), k)

    images, k = [randn(*IMAGE), randn(*IMAGE)], randn(4, 4, 1, 1)
    run, report = through_export(function, [*images, k])
    agree(run(*map(channels_last, images), k), function(*map(channels_last, images), k), strides=True)
    assert len(report.swapped) == 2


def test_eagers_layout_counts_where_tracing_gives_another(fused):
    def function(x):
        rows = ln(x.mean((2, 3))[..., None, None].permute(0, 2, 3, 1))
        return F.interpolate(rows.permute(0, 3, 1, 2), size=(6, 6)), F.group_norm(x, 2)

    assert len(fused(function, channels_last(randn(*IMAGE)))) == 3


def test_an_exported_program_follows_the_autocast_around_it():
    def function(x, w):
        return F.max_pool2d(F.conv2d(x, w), 2).relu()

    run, kinds = rewritten(function, *(args := (randn(*IMAGE), randn(4, 4, 1, 1))))
    with torch.autocast(DEVICE, torch.bfloat16):
        agree(run(*args), function(*args))
    assert kinds == ["max_pool2d + relu"]


def test_an_exported_program_still_refuses_another_dtype():
    run, kinds = rewritten(lambda x, w: ln(F.linear(x, w).float()), *(args := (randn(*IMAGE), randn(6, 6))))
    with torch.autocast(DEVICE, torch.bfloat16), pytest.raises(RuntimeError, match="dtype"):
        run(*args)
    assert kinds == ["layer_norm"]


# Floating point


def far_from_zero():
    return randn(*IMAGE) + 1e5, torch.full((4, 1, 1), -1e5, device=DEVICE), randn(4, 1, 1)


def test_a_shift_comes_before_a_scale(fused):
    assert fused(lambda x, shift, scale: F.avg_pool2d((x + shift) * scale, 2), *far_from_zero()) == [
        "add + mul + avg_pool2d"
    ]


@pytest.mark.parametrize("pool", [lambda x: F.max_pool2d(x, 2), lambda x: x.mean((2, 3))])
def test_a_batch_norm_before_a_pool_subtracts_first(pool):
    def function(x, shift, scale):
        return pool(F.batch_norm(x, -shift.flatten(), scale.flatten().exp(), scale.flatten()).relu())

    run, report = through_backend(function, args := far_from_zero())
    agree(run(*args), function(*(x.double() for x in args)).float())  # torch's CPU kernel multiplies out itself
    assert [entry.kind.startswith("batch_norm + relu + ") for entry in report.swapped] == [True]


def test_terms_of_a_sum_keep_their_places(fused):
    def function(x, shift, small):
        return ln((x + shift) + (x * 0 + small))

    assert fused(function, *far_from_zero()) == ["add + add + layer_norm"]


def test_two_factors_are_not_multiplied_first(fused):
    def function(x, tiny):
        return F.avg_pool2d(x * tiny * tiny, 2)

    assert fused(function, randn(*IMAGE) * 1e30, randn(4, 1, 1) * 1e-25) == ["mul + avg_pool2d"]


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: F.max_pool2d(x.relu().bfloat16().float(), 2), ["max_pool2d"]),
        (lambda x: F.avg_pool2d((x * x[:1, :, :1, :1]).half().float(), 2), ["avg_pool2d"]),
        (lambda x: ln(x.bfloat16().float()).bfloat16().float(), ["layer_norm"]),
        (lambda x: ln(x) * (1 + x[0, 0, 0].bfloat16()), ["layer_norm"]),
        (lambda x: ln(x.double() + 1e9).float(), ["layer_norm"]),
    ],
)
def test_a_precision_that_was_asked_for_stays(fused, function, kinds):
    assert fused(function, randn(*IMAGE)) == kinds


@pytest.mark.parametrize("replace", ["all", "gains"])
def test_an_upcast_in_front_of_our_own_sum_stays(fused, replace):
    x = torch.full(IMAGE, 40000, dtype=torch.half, device=DEVICE)
    kinds = fused(lambda x, r: tritonops.rms_norm(x.float(), (6,), pre_add=r), x, x, replace=replace)
    assert kinds == ["rms_norm"] * (replace == "all")


def test_a_call_that_is_handed_back_still_works_in_float32(fused):
    def function(x, two):
        return tritonops.avg_pool2d(x, 2, pre_mul=two, pre_add=-x)

    x = torch.full(IMAGE, 40000, dtype=torch.half, device=DEVICE)
    assert fused(function, x, torch.full_like(x, 2), replace="gains") == []


def test_a_call_that_is_handed_back_keeps_its_eps(fused):
    def function(x):
        return tritonops.rms_norm(x, (6,), out_dtype=torch.float64).float()

    assert fused(function, randn(*IMAGE) * 1e-4, replace="gains") == [] and len(fused.report.left) == 1


def test_adding_zero_changes_a_sign(fused):
    def function(x):
        return torch.cat([1 / (-x.relu() + 0.0), 1 / (ln(x) * (x * 0) + 0.0)]).clamp(-9, 9)

    assert fused(function, randn(*IMAGE)) == ["layer_norm + mul"]


def test_integers_do_not_pass_through_float32():
    def function(x):
        return tritonops.max_pool2d(x, 2, activation=("clamp", 0, 2**30))

    x = torch.randint(2**25, 2**29, IMAGE, dtype=torch.int32, device=DEVICE)
    with calls() as seen:
        got = through_backend(function, [x], replace="gains")[0](x)
    assert torch.equal(got, function(x)) and seen == ["max_pool2d"]
