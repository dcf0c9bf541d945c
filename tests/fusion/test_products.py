"""Norms inside convolutions and linear layers: what is found, how precise it is, and what the rule takes."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusion_support import randn, through_backend
from model_support import agree, calls, randomized
from support import DEVICE, channels_last
from test_rule import HALF, decide, image
from torch import nn

import tritonops
from tritonops._core.target import TARGETS
from tritonops._fusion.decide import choice

CBR, CB = "conv2d + batch_norm + relu", "conv2d + batch_norm"


def module(path):
    return pytest.importorskip(path)


def bottleneck(width=8, stride=2):
    resnet = module("torchvision.models.resnet")
    shortcut = nn.Sequential(nn.Conv2d(width, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width))
    return resnet.Bottleneck(width, width, stride, shortcut)


def inverted_residual(width=8, **options):
    blocks = module("timm.models._efficientnet_blocks")
    steps = {"exp_ratio": 3, "act_layer": nn.SiLU, "se_layer": blocks.SqueezeExcite}
    return blocks.InvertedResidual(width, width, **steps | options)


def mobile_block():
    efficientnet = module("torchvision.models.efficientnet")
    return efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1), 0.1, nn.BatchNorm2d)


def convnext(width=8, **options):
    return module("timm.models.convnext").ConvNeXtBlock(width, use_grn=True, ls_init_value=None, **options)


SQUEEZED = ["conv2d + batch_norm + silu", "conv2d + batch_norm + silu + mean", "conv2d + silu", "conv2d + sigmoid"]
NETWORKS = {
    "torchvision's bottleneck": (bottleneck, [CBR, CBR, CB, f"{CB} + add + relu"]),
    "torchvision's MBConv": (mobile_block, [*SQUEEZED, f"excitation + {CB} + add"]),
    "timm's, with same padding": (
        lambda: inverted_residual(dw_kernel_size=5, stride=2, pad_type="same"),
        [SQUEEZED[0], f"pad + {SQUEEZED[1]}", *SQUEEZED[2:], f"excitation + {CB}"],
    ),
    "ConvNeXt-V2": (
        lambda: convnext(kernel_size=3, conv_mlp=True),
        ["conv2d", "conv2d + gelu + norm", "global_response_norm + conv2d + add", "channel_layer_norm"],
    ),
    "ConvNeXt-V2, by linear layers": (
        lambda: convnext(kernel_size=3),
        ["conv2d", "linear + gelu + norm", "global_response_norm + linear + add", "layer_norm"],
    ),
    "DenseNet": (
        lambda: module("torchvision.models.densenet")._DenseLayer(8, 8, 2, 0.0),
        [f"batch_norm + relu + {CBR}", "conv2d"],
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_are_fused_and_as_precise_as_eager(name):
    build, chains = NETWORKS[name]
    model = randomized(build()).to(HALF, memory_format=torch.channels_last)
    x = channels_last(randn(2, 8, 6, 6, dtype=HALF))
    run, report = through_backend(model, (x,), layers=True)
    with calls() as seen:
        got = run(x)
    assert [entry.kind for entry in report.swapped] == chains
    assert len(seen) == len(chains)
    exact = copy.deepcopy(model).double()(x.double())
    assert (got - exact).abs().max() <= 3 * (model(x) - exact).abs().max()
    assert (got - exact).norm() <= (model(x) - exact).norm()


def test_a_later_write_to_a_parameter_shows():
    model, x = randomized(nn.Sequential(nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6))), randn(2, 4, 3, 3)
    run, report = through_backend(model, (x,), layers=True)
    run(x)
    for tensor in (*model.parameters(), model[1].running_mean, model[1].running_var):
        tensor.data.mul_(1.5)
        agree(run(x), model(x))
    assert [entry.kind for entry in report.swapped] == [CB]


def normed(y, v):
    return F.batch_norm(y, v, v.abs(), v, v)


@pytest.mark.parametrize(
    ("function", "chains"),
    [
        (lambda x, k, v: normed(y := F.conv2d(x, k), v) + y, ["conv2d", "batch_norm + add"]),
        (lambda x, k, v: F.batch_norm(F.conv2d(x, k), None, None, training=True), ["conv2d", "batch_norm"]),
        (lambda x, k, v: normed(F.conv2d(x, k).relu(), v), ["conv2d + relu", "batch_norm"]),
        (lambda x, k, v: normed(F.linear(x, k[:, :, 0, 0]), v), ["linear", "batch_norm"]),  # other channels
        (lambda x, k, v: normed(F.linear(x[:, 0, 0], k[:, :, 0, 0]), v), ["linear + batch_norm"]),
        (lambda x, k, v: normed(F.conv2d(x[0], k), v), ["conv2d", "batch_norm"]),  # likewise
        (lambda x, k, v: F.conv2d(F.pad(x, (1, 0, 0, 1), value=1.0), k), ["conv2d"]),
        (lambda x, k, v: F.conv2d(normed(F.pad(x, (1, 0, 0, 1)), v), k), ["batch_norm + conv2d"]),
        (lambda x, k, v: F.conv2d(x * x.mean(3, keepdim=True), k), ["conv2d"]),
        (lambda x, k, v: F.conv2d(x, k).mean((1, 2)), ["conv2d"]),
        (lambda x, k, v: F.conv2d(x, k).mean((2, 3)), ["conv2d + mean"]),
    ],
)
def test_look_alikes(fused, function, chains):
    assert fused(function, randn(2, 4, 4, 4), randn(4, 4, 1, 1), randn(4), layers=True) == chains


def test_a_patched_model_is_fused_alike():
    model = randomized(nn.Sequential(nn.Conv2d(4, 6, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1)))
    x, plain = randn(2, 4, 3, 3), copy.deepcopy(model)
    tritonops.patch(model, replace="all")
    run, report = through_backend(model, (x,), layers=True)
    agree(run(x), plain(x))
    assert [entry.kind for entry in report.swapped] == [f"{CBR} + mean"]


def test_a_response_norm_in_float32_is_fused(fused):
    """As autocast runs it."""

    def function(x, k, w):
        y = F.conv2d(x, k)
        g = torch.linalg.vector_norm(y, 2, (2, 3), True, dtype=torch.float32)
        return (y + w * (y * (g / (g.mean(1, keepdim=True) + 1e-6))) + w).to(HALF)

    args = randn(2, 4, 3, 3, dtype=HALF), randn(4, 4, 1, 1, dtype=HALF), randn(4, 1, 1)
    assert fused(function, *args) == ["global_response_norm"]
    assert fused(function, *args, layers=True) == ["conv2d + norm"]


def test_replacing_all_takes_no_product(fused):
    function = lambda x, k, v: normed(F.conv2d(x, k), v)  # noqa: E731
    assert fused(function, randn(2, 4, 4, 4), randn(4, 4, 1, 1), randn(4), replace="all") == ["batch_norm"]


# From here on tensors have real models' sizes, and nothing is run.


def taken(*modules, shape, dtype=HALF, layout=torch.channels_last, **options):
    """The products among the chains that the rule takes."""
    model = nn.Sequential(*modules).to(DEVICE, dtype, memory_format=layout).eval()
    chains, _ = decide(model, image(*shape).to(dtype, memory_format=layout), **options)
    return [chain for chain in chains if "conv2d" in chain or "linear" in chain]


def unit(inputs, outputs, taps=1, **options):
    return nn.Conv2d(inputs, outputs, taps, padding=taps // 2, **options), nn.BatchNorm2d(outputs), nn.ReLU()


@pytest.mark.parametrize(
    ("layer", "shape", "is_taken"),
    [
        ((64, 256), (32, 64, 56, 56), True),
        ((64, 256), (1, 64, 56, 56), True),  # a launch fewer
        ((2048, 512), (32, 2048, 7, 7), False),
        ((2048, 512), (1, 2048, 7, 7), False),
        ((64, 64, 3), (32, 64, 56, 56), False),
        ((32, 32, 3), (1, 32, 28, 28), False),
        ((3, 32), (32, 3, 56, 56), False),  # narrow loads
        ((32, 20), (32, 32, 56, 56), False),  # narrow stores
    ],
)
def test_only_what_memory_limits_is_taken(layer, shape, is_taken):
    assert taken(*unit(*layer), shape=shape) == [CBR] * is_taken


def test_depthwise_layers_are_taken():
    assert taken(*unit(240, 240, 5, groups=240), shape=(32, 240, 28, 28)) == [CBR]
    assert taken(*unit(240, 240, 13, groups=240), shape=(32, 240, 28, 28)) == []
    assert taken(*unit(240, 240, 3, groups=240, dilation=2), shape=(32, 240, 28, 28)) == []


def test_groups_must_be_wide():
    assert taken(*unit(128, 128, groups=2), shape=(32, 128, 28, 28)) == [CBR]
    assert taken(*unit(128, 128, groups=16), shape=(32, 128, 28, 28)) == []


def test_a_pass_must_be_saved():
    shape = (32, 64, 56, 56)
    assert taken(nn.Conv2d(64, 64, 1), nn.ReLU(), shape=shape) == []  # no norm
    assert taken(*unit(64, 64), nn.Softplus(), shape=shape) == []


def test_neighbours_that_win_together():
    assert taken(bottleneck(64, 1), shape=(32, 64, 56, 56)) == [CBR, CB, f"batch_norm + relu + {CB} + add + relu"]
    assert taken(inverted_residual(32), shape=(32, 32, 56, 56)) == [*SQUEEZED[:2], f"excitation + {CB} + add"]
    response = ["linear + gelu + norm", "global_response_norm + linear + add"]
    assert taken(convnext(96), shape=(32, 96, 56, 56)) == response


def test_a_deep_prologue_is_left_where_nothing_hides_its_loads():
    assert taken(inverted_residual(80), shape=(1, 80, 14, 14)) == [*SQUEEZED[:2], f"{CB} + add"]


def test_varying_sizes_must_win_when_they_are_small_too():
    assert taken(*unit(64, 256), shape=(32, 64, 56, 56), dynamic=True) == [CBR]
    assert taken(*unit(512, 128), shape=(256, 512, 28, 28)) == [CBR]
    assert taken(*unit(512, 128), shape=(256, 512, 28, 28), dynamic=True) == []


def test_other_dtypes_layouts_and_cards_are_left():
    def is_taken(**options):
        return bool(taken(*unit(64, 256), shape=(32, 64, 56, 56), **options))

    assert is_taken(dtype=torch.float16)
    assert not is_taken(dtype=torch.float32)
    assert not is_taken(layout=torch.contiguous_format)
    with tritonops.batch_invariant():
        assert not is_taken()
    for name, target in TARGETS.items():
        with mock.patch.object(choice, "target_of", return_value=target):
            assert is_taken() == (name not in ("t4", "mi300x")), name
