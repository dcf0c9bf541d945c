"""What the backend takes from Inductor and what it leaves. Tensors have real models' sizes, so nothing is run."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusion_support import Function
from support import DEVICE
from torch import nn
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tritonops
from tritonops._fusion.decide.choice import AS_FAST, LIBRARY, NEIGHBOURS
from tritonops._fusion.decide.layouts import converts_convolutions
from tritonops._fusion.pipeline import rewrite_module
from tritonops._fusion.settings import Settings

HALF = torch.bfloat16


class Decided(BaseException):
    pass


def decide(function, *args, dynamic=False, **inductor):
    """The chains that are taken, and the reasons for which other ops are left."""

    def backend(graph, _):
        raise Decided(rewrite_module(graph, Settings("gains", inductor={"layout_optimization": True} | inductor)))

    torch.compiler.reset()
    with pytest.raises(Decided) as decided:
        torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    report = decided.value.args[0]
    return [entry.kind for entry in report.swapped], [entry.outcome for entry in report.left]


def empty(*shape):
    return torch.empty(shape, dtype=HALF, device=DEVICE)


def image(*shape):
    return torch.empty(shape, dtype=HALF, device=DEVICE, memory_format=torch.channels_last)


def layers(*modules):
    return nn.Sequential(*modules).to(DEVICE, HALF).eval()


def stem(*pool):
    return layers(nn.Conv2d(8, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(), *pool)


def rms(x):
    return F.rms_norm(x, x.shape[-1:])


def modulated(x, scale):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale)


def test_batch_norm_is_taken_only_with_a_pool_or_a_product():
    x = image(16, 8, 112, 112)
    assert decide(stem(), x) == (["conv2d + batch_norm + relu"], [])
    assert decide(stem()[1:], image(16, 64, 112, 112)) == ([], [AS_FAST])
    assert decide(stem(nn.MaxPool2d(3, 2, 1)), x) == (["batch_norm + relu + max_pool2d"], [LIBRARY])


def test_a_step_in_place_is_repeated_for_a_pool():
    """As in a squeeze-and-excitation block. The write goes to the norm's result, which the pool does not read."""
    front = layers(nn.Conv2d(96, 96, 3, bias=False), nn.BatchNorm2d(96))
    back = layers(nn.Conv2d(96, 96, 3, padding=1))

    def excited(x):
        y = F.silu(front(x), inplace=True)
        return back(y * back(y.mean((2, 3), keepdim=True)).sigmoid())

    assert decide(excited, image(16, 96, 56, 56))[0] == ["batch_norm + silu + adaptive_avg_pool2d"]


def test_what_freezing_folds_is_left():
    model, x = stem(nn.MaxPool2d(3, 2, 1)), image(16, 8, 112, 112)
    with torch._inductor.config.patch(freezing=True):
        taken, left = decide(model, x, freezing=True)
    assert "freezing folds it into the convolution" in left and not any("batch_norm" in chain for chain in taken)


def test_freezing_as_an_option_folds_nothing():
    """Dynamo does not see it, so the weights stay inputs of the graph."""
    taken, left = decide(stem(nn.MaxPool2d(3, 2, 1)), image(16, 8, 112, 112), freezing=True)
    assert (taken, left) == (["batch_norm + relu + max_pool2d"], [LIBRARY])


def test_a_small_call_is_taken_only_where_it_spares_a_launch():
    model = layers(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 8, 1))
    assert decide(model, image(1, 128, 192, 192)) == (["group_norm + silu"], [])
    assert decide(model, image(1, 128, 8, 8)) == (["group_norm + silu"], [])
    assert decide(layers(nn.LayerNorm(4096), nn.SiLU()), empty(8, 4096)) == ([], [AS_FAST])


def test_an_image_of_varying_size_is_judged_as_a_large_one():
    model = layers(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 8, 1))
    assert decide(model, image(2, 128, 48, 40), dynamic=True)[0] == ["group_norm + silu"]


def test_rows_that_may_become_few_have_to_gain_more():
    assert decide(modulated, empty(2, 1024, 3072), empty(2, 1, 3072))[0] == ["layer_norm + mul"]
    assert decide(modulated, empty(2, 300, 3072), empty(2, 1, 3072), dynamic=True)[0] == []


def test_the_layout_that_inductor_will_choose_counts():
    model, x = layers(nn.Conv2d(8, 256, 1), nn.GroupNorm(32, 256), nn.Conv2d(256, 8, 1)), empty(16, 8, 32, 32)
    assert decide(model, x)[0] == ["group_norm"]
    assert decide(layers(nn.GroupNorm(32, 256), nn.Conv2d(256, 8, 1)), empty(64, 256, 8, 8))[0] == []


@pytest.mark.parametrize(("steps", "converts"), [(250, True), (300, False)])
def test_the_layout_forecast_is_inductors_own(steps, converts):
    """From 300 nodes for each convolution, it leaves them in the model's layout."""

    def function(x, weight):
        for _ in range(steps):
            x = x + x
        return F.conv2d(x, weight)

    graph = make_fx(function, tracing_mode="fake")(empty(2, 128, 8, 8), empty(128, 128, 1, 1))
    with mock.patch("torch.backends.mkldnn.is_available", return_value=False), V.set_fake_mode(FakeTensorMode()):
        assert GraphLowering.decide_layout_opt(graph, is_inference=True) == converts
    graph = torch.export.export(Function(function), (empty(2, 128, 8, 8), empty(128, 128, 1, 1))).graph
    assert converts_convolutions(graph, {"layout_optimization": True}) == converts


def test_an_exported_program_can_be_judged_as_for_inductor():
    model = layers(nn.Conv2d(8, 128, 1), nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 8, 1), nn.BatchNorm2d(8))
    program = torch.export.export(model, (empty(1, 8, 192, 192),))
    everything, _ = tritonops.rewrite(program)
    for original, chain, layers_left in ((program, "group_norm + silu", ["conv2d"]), (everything, "group_norm", [])):
        report = tritonops.rewrite(original, replace="gains")[1]
        assert [entry.kind for entry in report.swapped] == [chain]
        assert [entry.kind for entry in report.left] == [*layers_left, "batch_norm"]


def test_a_norm_is_left_where_it_would_split_a_pass():
    x, scale = empty(4096, 3072), empty(1, 3072)
    assert decide(modulated, x, scale)[0] == ["layer_norm + mul"]
    assert decide(lambda x: modulated(x.clamp(min=0).abs(), scale), x) == ([], [NEIGHBOURS])
    assert decide(lambda x: modulated(x, scale).abs(), x) == ([], [NEIGHBOURS])
    ids = torch.zeros(4096, dtype=torch.long, device=DEVICE)
    assert decide(lambda ids, table: modulated(F.embedding(ids, table), scale), ids, x) == ([], [NEIGHBOURS])


@pytest.mark.parametrize(
    "one_of_two",
    [
        lambda x: torch.var_mean(x, 0)[1],
        lambda x: x.max(0)[0],
        lambda x: tritonops.rms_norm(x, x.shape[-1:], pre_add=x, return_sum=True)[0][0],
    ],
)
def test_one_result_of_several_costs_a_pass_as_any_other_does(one_of_two):
    def model(before):
        return lambda x, w: F.layer_norm(before(x), (48,)) @ w

    w = empty(48, 48)
    assert decide(model(lambda x: x), empty(1 << 18, 48), w)[0] == ["layer_norm"]
    assert decide(model(one_of_two), empty(2, 1 << 18, 48), w)[0] == []


def test_a_plain_row_norm_is_a_close_call_at_any_size():
    for norm in (rms, nn.LayerNorm(3072).to(DEVICE, HALF)):
        assert decide(Function(norm), empty(16384, 3072)) == ([], [AS_FAST])


def test_a_global_pool_is_left_where_its_input_is_stored_anyway():
    front, back = layers(nn.Conv2d(96, 96, 1, bias=False), nn.BatchNorm2d(96), nn.ReLU()), layers(nn.Conv2d(96, 96, 3))
    x = image(16, 96, 56, 56)
    for function in (lambda x: (back(y := front(x)), y.mean((2, 3))), lambda x: (front(x) + x).relu().mean((2, 3))):
        assert not any("pool" in chain for chain in decide(function, x)[0])


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_output_is_written_in_torchs_layout_with_no_copy(dynamic):
    """As on a GPU, where torch's result is contiguous."""
    graphs = []
    backend = tritonops.Backend(compiler=lambda graph, _: graphs.append(graph.code) or graph, replace="gains")

    def function(x):
        return F.group_norm(x, 2).relu().contiguous()

    x = torch.randn(2, 8, 3, 5).to(DEVICE, memory_format=torch.channels_last)
    result = torch.compile(function, backend=backend, dynamic=dynamic)(x)
    torch.testing.assert_close(result, function(x), check_stride=True)
    assert "group_norm.into" in graphs[0] and "copy" not in graphs[0]


def test_large_windows_are_taken_and_small_ones_left():
    x = image(16, 256, 40, 40)
    assert decide(lambda x: F.max_pool2d(x, 13, 1, 6), x)[0] == ["max_pool2d"]
    assert decide(lambda x: F.local_response_norm(x, 5), x)[0] == ["local_response_norm"]
    assert decide(lambda x: F.max_pool2d(x, 3, 2, 1), x) == ([], [AS_FAST])


def test_a_patched_model_is_judged_as_the_plain_one():
    for model, x in [(stem(), image(16, 8, 112, 112)), (stem(nn.MaxPool2d(3, 2, 1)), image(16, 8, 112, 112))]:
        plain = decide(model, x)
        assert tritonops.patch(model).swapped and decide(model, x) == plain


def rotated(y, cos, sin):
    return y * cos + torch.cat((-y[..., 64:], y[..., :64]), -1) * sin


def attention_layers(x, weight, angles, count):
    cos, sin = angles.cos().to(HALF), angles.sin().to(HALF)
    for _ in range(count):
        x = rotated(rms(F.linear(x, weight).unflatten(-1, (-1, 128))), cos, sin).flatten(-2)
    return x


@pytest.mark.parametrize(("tokens", "count", "taken"), [(1024, 2, 1), (1024, 24, 1), (8, 2, 0)])
def test_one_rotation_is_taken_to_have_the_angles_stored(tokens, count, taken):
    """Inductor would compute cosines and sines again for each head of each layer. From a table it is as fast."""
    chains, left = decide(
        attention_layers, empty(tokens, 4096), empty(4096, 4096), empty(tokens, 1, 128).float(), count
    )
    assert chains == ["rms_norm + rotation"] * taken and len(left) == count - taken


def test_a_rotation_is_taken_where_it_spares_a_concatenation():
    image, text, tables = empty(1, 1024, 24, 128), empty(1, 256, 24, 128), empty(2, 1280, 1, 128)
    assert decide(lambda x, t: rotated(rms(x), *t[:, :1024]), image, tables) == ([], [AS_FAST])

    def joint(x, y, tables, w, v):
        return rotated(torch.cat([rms(y) * w, rms(x) * v], 1), *tables)

    assert decide(joint, image, text, tables, empty(128), empty(128)) == (["rms_norm + rotation"] * 2, [])


def test_a_rotation_is_taken_behind_a_norm_across_heads():
    """Inductor loops over so long a row, and rotates in a second kernel."""

    def function(x, tables):
        heads = rms(x).unflatten(-1, (-1, 128))
        a, b = heads.unflatten(-1, (-1, 2)).unbind(-1)
        return heads * tables[0] + torch.stack([-b, a], -1).flatten(-2) * tables[1]

    assert decide(function, empty(4096, 1536), empty(2, 4096, 1, 128)) == (["rms_norm + rotation"], [])


def test_a_norm_before_a_causal_convolution_is_taken_only_with_the_joins():
    def causal(x, cache, weight, mode):
        frames = torch.cat([cache, F.silu(F.normalize(x))], 2)
        return F.conv3d(F.pad(frames, (1, 1, 1, 1, 0, 0), mode), weight)

    arguments = empty(1, 96, 4, 80, 128), empty(1, 96, 2, 80, 128), empty(96, 96, 3, 3, 3)
    assert decide(causal, *arguments, "constant") == (["normalize + silu + cat + pad"], [])
    assert ["normalize + silu"] not in decide(causal, *arguments, "replicate")


def test_weights_that_inductor_lays_out_at_every_call_are_named():
    model, x = layers(nn.Conv2d(256, 256, 3), nn.Conv2d(256, 8, 1)), empty(1, 256, 8, 8)
    (reason,) = decide(model, x)[1]
    assert "1.2 MB of weights" in reason and "model.to(memory_format=torch.channels_last)" in reason
    assert decide(model, x, layout_optimization=False) == ([], [])
    assert decide(model.to(memory_format=torch.channels_last), x) == ([], [])


def test_quantization_is_taken_where_inductor_needs_a_second_kernel():
    def quantized(x, block):
        blocks = rms(x).unflatten(-1, (-1, block)).float()
        scales = blocks.abs().amax(-1, keepdim=True) / 448
        return (blocks / scales).to(torch.float8_e4m3fn), scales

    assert decide(quantized, empty(4096, 1024), 128) == (["rms_norm + quantization"], [])


def test_a_norm_is_left_before_a_layer_that_quantizes_its_input():
    quantization = pytest.importorskip("torchao.quantization")
    model, x = layers(nn.LayerNorm(80), nn.Linear(80, 16)), empty(100000, 80)
    assert decide(model, x)[0] == ["layer_norm"]
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    assert decide(model, x) == ([], [NEIGHBOURS])


@pytest.mark.gpu
def test_torchaos_rounding_instruction_for_blackwell_is_read(monkeypatch):
    formats = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    monkeypatch.setattr(formats, "is_sm_at_least_100", lambda: True)
    mode = formats.ScaleCalculationMode.RCEIL
    chains, _ = decide(lambda x: formats.to_mx(rms(x), torch.float8_e4m3fn, 32, mode), empty(4096, 4096))
    assert chains == ["rms_norm + quantization"]


def test_a_gate_is_left_whether_written_out_or_called():
    x, gate = empty(1024, 4096), empty(1024, 4096)
    assert decide(lambda x, gate: rms(x) * F.silu(gate), x, gate) == ([], [AS_FAST])
    assert decide(Function(tritonops.gated_rms_norm), x, gate) == ([], [AS_FAST])


def test_all_is_taken_where_nothing_fuses_afterwards_or_bits_must_not_vary():
    assert [tritonops.Backend(compiler=name).replace for name in ("inductor", "eager")] == ["gains", "all"]
    backend = tritonops.Backend(compiler="eager", replace="gains")
    with tritonops.batch_invariant():
        torch.compile(rms, backend=backend)(torch.ones(2, 8, device=DEVICE))
    assert [entry.kind for entry in backend.report.swapped] == ["rms_norm"]


def test_short_rows_are_taken_and_usual_ones_left():
    def norm(x):
        return F.layer_norm(x, x.shape[-1:])

    assert decide(norm, empty(100000, 80)) == (["layer_norm"], [])
    assert decide(norm, empty(25000, 160)) == decide(norm, empty(100000, 64)) == ([], [AS_FAST])


def test_a_gated_sum_joins_the_modulated_norm_behind_it():
    def block(x, attended, table, weight):
        shift, scale, gate = table.chunk(3, 1)
        x = x + attended * gate
        return x, F.linear(modulated(x, scale) + shift, weight)

    rows = [empty(1, 4680, 1536) for _ in "xy"]
    assert decide(block, *rows, empty(1, 3, 1536), empty(8, 1536))[0] == ["mul + add + layer_norm + mul + add"]
