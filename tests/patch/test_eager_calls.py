"""A repeated eager call skips most checks, and a small one on a GPU is left to PyTorch."""

import copy
import gc
import json
import weakref

import pytest
import torch
from model_support import STOCK, agree, calls, randomized
from patch_support import BatchNormAct, ChannelNorm, GatedNorm, GemmaNorm, LlamaNorm, patched, randn, saved_and_loaded
from support import channels_last
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import tritonops
from tritonops._integration.operator import Operator
from tritonops._patch import shortcuts, swap, thresholds
from tritonops._tuning import blocks

pytestmark = pytest.mark.filterwarnings("error:tritonops")
SHAPE = (2, 8, 3, 8)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class ChannelRMSNorm(LlamaNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


@pytest.mark.parametrize(
    "make",
    [
        nn.LayerNorm,
        nn.BatchNorm2d,
        LlamaNorm,
        GemmaNorm,
        BatchNormAct,
        ChannelNorm,
        ChannelRMSNorm,
        lambda _: nn.MaxPool2d([2, 2]),
    ],
)
def test_a_repeated_call_is_neither_checked_in_full_nor_keyed_by_its_op(make, monkeypatch):
    module = randomized(make(8))
    twin = patched(module)
    for _ in range(2):
        twin(randn(*SHAPE))
    monkeypatch.delattr(swap, "_checked_call")
    monkeypatch.delattr(Operator, "_run")
    agree(twin(x := randn(*SHAPE)), module(x), strides=True)


def test_a_gate_takes_the_shortcut_by_position_and_by_name(monkeypatch):
    module = randomized(GatedNorm())
    twin, x, gate = patched(module), randn(5, 24), randn(5, 24)
    twin(x, z=x * 2)
    with pytest.raises(TypeError, match="other"), pytest.warns(UserWarning, match="no gate"):
        twin(x, other=gate)
    monkeypatch.delattr(swap, "_checked_call")
    agree([twin(x, gate), twin(x, z=gate)], [module(x, gate)] * 2)


@pytest.mark.parametrize("name", [name for name in STOCK if not name.endswith(("1d", "3d"))])
def test_repeated_calls_keep_values_and_strides(name):
    args, kwargs, shape = STOCK[name]
    module = randomized(getattr(nn, name)(*args, **kwargs))
    twin = patched(module)
    for _ in range(3):
        for x in (randn(*shape), channels_last(randn(*shape))):
            agree(twin(x), module(x), strides=True)


def in_place(name, change):
    return lambda module: setattr(getattr(module, name), "data", change(getattr(module, name).data))


CHANGES = {
    "a weight's values": (nn.LayerNorm, in_place("weight", lambda w: w * 2)),
    "a weight's strides": (nn.LayerNorm, in_place("weight", lambda w: torch.stack([w, -w], 1)[:, 0])),
    "a weight's alignment": (nn.LayerNorm, in_place("weight", lambda w: torch.cat([w, w])[1:9])),
    "a weight's dtype": (LlamaNorm, in_place("weight", lambda w: w.half())),
    "no bias": (nn.LayerNorm, lambda m: setattr(m, "bias", None)),
    "a list's item": (lambda _: nn.MaxPool2d([2, 2], 1), lambda m: m.kernel_size.__setitem__(1, 3)),
    "indices": (lambda _: nn.MaxPool2d(2), lambda m: setattr(m, "return_indices", True)),
    "training": (nn.BatchNorm2d, lambda m: m.train()),
    "tracking": (
        lambda n: nn.InstanceNorm2d(n, track_running_stats=True),
        lambda m: setattr(m, "track_running_stats", 0),
    ),
    "an activation": (BatchNormAct, lambda m: setattr(m, "act", nn.Tanh())),
    "an activation that is not fused": (BatchNormAct, lambda m: setattr(m, "act", nn.Mish(inplace=True))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_repeated_calls(name):
    make, change = CHANGES[name]
    module, x = randomized(make(8)), randn(*SHAPE)
    twin = patched(module)
    for step in range(6):
        if step == 3:
            change(module), change(twin)
        agree(twin(x), module(x))
    torch.testing.assert_close(twin.state_dict(), module.state_dict())


def test_a_weight_that_is_also_the_bias_at_first():
    module, x = randomized(nn.LayerNorm(8)), randn(4, 8)
    twin = patched(module)
    bias, twin.bias = twin.bias, twin.weight
    twin(x), twin(x)
    twin.bias = bias
    agree(twin(x), module(x))


def test_a_gradient_is_recorded_after_calls_without_one():
    twin, x = patched(randomized(nn.LayerNorm(8))).requires_grad_(False), randn(4, 8)
    with torch.enable_grad():
        twin(x), twin(x)
        with pytest.warns(UserWarning, match="autograd is recording"):
            twin.requires_grad_()(x).sum().backward()
    agree(twin.bias.grad, torch.full_like(twin.bias, 4))


def test_shortcuts_are_bounded_and_keep_no_tensor_alive(monkeypatch):
    monkeypatch.setattr(shortcuts, "_LIMIT", 2)
    twin = patched(randomized(LlamaNorm(8)))
    for rows in (2, 3, 4, 4):
        y = twin(x := randn(rows, 8))
    alive = [weakref.ref(tensor) for tensor in (x, y, twin.weight)]
    del x, y, twin.weight
    gc.collect()
    assert len(twin._tritonops.shortcuts._by_key) == 2 and all(tensor() is None for tensor in alive)


@pytest.fixture
def low_threshold(monkeypatch):
    monkeypatch.setattr(thresholds, "ELEMENTS", 64)


def mixed_model():
    return randomized(nn.Sequential(nn.LayerNorm(8), LlamaNorm(8), nn.GroupNorm(2, 8)))


def ops_run(function, x):
    with calls() as seen:
        function(x)
    return seen


EVERY_OP = ["layer_norm", "rms_norm", "group_norm"]


@pytest.mark.gpu
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_a_small_call_on_a_gpu_is_left_to_torch_where_that_is_faster(duplicate, low_threshold):
    model = mixed_model()
    twin = duplicate(patched(model, replace="gains"))
    for rows, ops in [(7, EVERY_OP[1:]), (8, EVERY_OP), (7, EVERY_OP[1:])]:
        x = randn(rows, 8)
        assert ops_run(twin, x) == ops
        agree(twin(x), model(x))


@pytest.mark.gpu
def test_tracing_invariance_and_all_give_our_op_at_any_size():
    twin, x = patched(mixed_model(), replace="gains"), randn(2, 8)
    assert ops_run(twin, x) == EVERY_OP[1:]
    assert ops_run(patched(mixed_model(), replace="all"), x) == EVERY_OP
    assert ops_run(torch.compile(twin, backend="eager", fullgraph=True), x) == EVERY_OP
    assert ops_run(torch.export.export(twin, (x,)).module(), x) == EVERY_OP
    assert ops_run(make_fx(twin)(x), x) == EVERY_OP
    with tritonops.batch_invariant():
        assert ops_run(twin, x) == EVERY_OP


@pytest.mark.gpu
def test_a_warm_up_sees_a_small_call_since_a_larger_one_would_compile(monkeypatch):
    monkeypatch.setattr(blocks, "_warm", (seen := []).append)
    twin, x = patched(nn.LayerNorm(8).cuda(), replace="gains"), randn(2, 8)
    with tritonops.warm_up():
        twin(x)
    assert [request.op for request in seen] == ["layer_norm"]


@pytest.mark.gpu
def test_a_recording_holds_the_calls_that_the_model_makes(tmp_path):
    twin = patched(mixed_model(), replace="gains")
    with tritonops.record(path := tmp_path / "calls.json"):
        twin(randn(2, 8))
    assert [workload["op"] for workload in json.loads(path.read_text())] == EVERY_OP[1:]


def test_a_call_on_a_cpu_has_no_threshold():
    with calls() as seen:
        patched(nn.LayerNorm(8), replace="gains")(torch.ones(2, 8))
    assert seen == ["layer_norm"]


def test_the_report_states_the_threshold(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    model = nn.Sequential(nn.LayerNorm(8), LlamaNorm(8), nn.GroupNorm(2, 8), ChannelNorm(8), nn.MaxPool2d(2))
    report = tritonops.patch(model)
    assert report.thresholds == dict.fromkeys("034", 4_000_000)
    assert str(report).splitlines()[1:3] == [
        "    1 x LayerNorm -> layer_norm, in eager GPU calls from a threshold of 4,000,000 elements  (0)",
        "    1 x LlamaNorm -> rms_norm  (1)",
    ]
    assert not tritonops.patch(model, replace="all").thresholds
    with pytest.raises(ValueError, match="replace must be 'gains' or 'all', got 'some'"):
        tritonops.patch(model, replace="some")
