"""A call of one of our ops is judged as it stands, and one that is left is computed by its reference."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from cases import CASES
from fusion_support import Function, randn, through_backend, through_export
from model_support import agree
from support import assert_close, listed
from test_rule import decide, empty, image, layers
from torch import nn

import tritonops
from tritonops._fusion.decide import rule
from tritonops._fusion.decide.choice import LIBRARY

HANDED_BACK = ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "normalize", "gated_rms_norm")
HANDED_BACK += ("channel_layer_norm", "global_response_norm", "lp_pool2d", "adaptive_avg_pool2d")


@pytest.fixture
def nothing_gains(monkeypatch):
    monkeypatch.setattr(rule, "RULE", ())


def check(case, route, **options):
    """Whether the call was handed back."""
    subject = case.build().copy()
    given = subject.request().arguments
    names = [name for name, item in given.items() if torch.is_tensor(item)]
    tensors = [given[name] for name in names]

    def function(*tensors):
        return getattr(tritonops, subject.op)(**given | dict(zip(names, tensors, strict=True)))

    run, report = route(function, tensors, replace="gains", **options)
    for got, want in zip(listed(run(*tensors)), listed(function(*tensors)), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert_close(got, want, case.tolerance)
    return len(report.left) == 1 and not report.swapped


@pytest.mark.parametrize(("op", "route"), list(zip(HANDED_BACK, itertools.cycle([through_backend, through_export]))))
def test_a_call_that_is_left_gives_the_ops_result(op, route, nothing_gains):
    assert check(next(case for case in CASES if case.build().op == op), route)


@pytest.mark.parametrize("pool", ["max_pool2d", "avg_pool2d"])
def test_a_pool_is_left_as_torchs_own_and_stays_ours_where_torch_has_none(pool, nothing_gains):
    def function(x):
        return getattr(tritonops, pool)(x, 3, 2, 1, activation="relu"), getattr(tritonops, pool)(x, 2, 1, "same")

    x = randn(1, 2, 8, 8)
    program, _ = tritonops.rewrite(torch.export.export(Function(function), (x,)), replace="gains")
    agree(program.module()(x), function(x))
    pools = [str(node.target) for node in program.graph.nodes if "pool" in str(node.target)]
    assert pools == [f"aten.{pool}.default", f"tritonops.{pool}.default"]


def test_our_batch_norm_joins_the_pool_behind_it():
    def function(x, weight, mean):
        return F.max_pool2d(tritonops.batch_norm(F.conv2d(x, weight), mean, mean, activation="relu"), 3, 2, 1)

    chains, left = decide(function, image(16, 8, 112, 112), image(64, 8, 1, 1), empty(64))
    assert (chains, left) == (["batch_norm + max_pool2d"], [LIBRARY])


def test_a_call_that_returns_its_sum_takes_the_quantizer_behind_it():
    def function(x, stream):
        y, stream = tritonops.rms_norm(x, (1024,), pre_add=stream, return_sum=True)
        blocks = y.unflatten(-1, (-1, 128)).float()
        scales = blocks.abs().amax(-1, keepdim=True) / 448
        return (blocks / scales).to(torch.float8_e4m3fn), scales, stream

    assert decide(function, empty(4096, 1024), empty(4096, 1024)) == (["rms_norm + quantization"], [])


def test_a_patched_block_keeps_its_fusions():
    model = layers(nn.Conv2d(8, 128, 1), nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 64, 1), nn.BatchNorm2d(64))
    model.extend([nn.ReLU(), nn.MaxPool2d(3, 2, 1)])
    x = image(16, 8, 112, 112)
    plain = decide(model, x)
    assert plain[0] == ["group_norm + silu", "batch_norm + relu + max_pool2d"]
    assert len(tritonops.patch(model).swapped) == 3 and decide(model, x) == plain
