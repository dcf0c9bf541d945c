"""Inside `batch_invariant`, a sample's bits do not depend on its batch."""

import subprocess
import sys

import pytest
import torch
from support import DEVICE, assert_close, call, channels_last, check, listed

import tritonops
from tritonops._configs import store
from tritonops._configs.keys import Key
from tritonops._configs.table import Entry


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


# A call, its input, and how many samples of that to run alone.
CALLS = {
    "rows": (lambda x: tritonops.rms_norm(x, (4096,)), lambda: randn(272, 4096), 8),
    "rows with gaps": (lambda x: tritonops.layer_norm(x, (96,), activation="silu"), lambda: randn(9, 97)[:, :96], 1),
    "transposed rows": (lambda x: tritonops.layer_norm(x, (200,)), lambda: randn(200, 40).T, 1),
    "long rows": (lambda x: tritonops.softmax(x, -1), lambda: randn(2, 33000), 1),
    "gated rows": (lambda x: tritonops.gated_rms_norm(x, x, group_size=48), lambda: randn(9, 96), 1),
    "rotated rows": (lambda x: tritonops.rotary_rms_norm(x, None, x[:, :64], x[:, 64:]), lambda: randn(128, 40).T, 1),
    "scales of rows": (lambda x: tritonops.quantized_rms_norm(x)[1], lambda: randn(33000, 3).T, 1),
    "scales of blocks": (lambda x: tritonops.quantized_layer_norm(x, block_size=32)[1], lambda: randn(9, 1100), 1),
    "groups": (lambda x: tritonops.group_norm(x, 1), lambda: randn(2, 2, 130, 130), 1),
    "channels-last groups": (lambda x: tritonops.group_norm(x, 4), lambda: channels_last(randn(2, 40, 9, 9)), 1),
    "batch inside positions": (tritonops.instance_norm, lambda: randn(300, 4, 8).permute(1, 2, 0), 1),
    "channels": (tritonops.channel_layer_norm, lambda: randn(6, 96, 1, 3), 1),
    "response": (tritonops.global_response_norm, lambda: channels_last(randn(5, 24, 9, 9)), 2),
    "moments": (lambda x: tritonops.moments(x, (2, 3)), lambda: channels_last(randn(4, 3, 30, 30)), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_sample_has_the_same_bits_alone(name):
    function, make, count = CALLS[name]
    x = make()
    usual = listed(function(x[-count:]))
    with tritonops.batch_invariant():
        among, alone = listed(function(x)), listed(function(x[-count:].clone()))
    for together, apart, want in zip(among, alone, usual, strict=True):
        assert torch.equal(together[-count:], apart)
        assert_close(apart, want)


def test_outside_the_block_the_batch_chooses_the_configuration():
    alone, among = (call("rms_norm", torch.empty(n, 8192), (8192,)).request().choice().config for n in (8, 272))
    assert alone["cols"] != among["cols"]


def test_reductions_over_the_batch_are_still_right():
    with tritonops.batch_invariant():
        check(call("batch_norm", channels_last(torch.randn(5, 6, 9, 9)), None, None, training=True))


def test_tuned_tables_are_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    subject = call("rms_norm", torch.empty(8, 4096), (4096,))
    request = subject.request()
    tuned = request.candidates()[-1]
    store.add(request.target.name, [Entry(Key.of(request), tuned, 1.0, 2.0, "rows", "3.6")])
    assert subject.request().choice().config == tuned
    with tritonops.batch_invariant():
        assert subject.request().choice().source == "heuristic"


def test_plans_and_compiled_graphs_follow():
    x = randn(3, 8192)
    compiled = torch.compile(lambda x: tritonops.layer_norm(x, (8192,)), backend="aot_eager", fullgraph=True)
    usual, earlier = compiled(x), tritonops.plan(tritonops.layer_norm, x, (8192,))
    with tritonops.batch_invariant():
        wanted, plan = tritonops.layer_norm(x, (8192,)), tritonops.plan(tritonops.layer_norm, x, (8192,))
        assert torch.equal(compiled(x), wanted) and torch.equal(earlier(x, (8192,)), wanted)
    assert torch.equal(plan(x, (8192,)), wanted) and "batch invariant" in str(plan)
    assert torch.equal(compiled(x), usual) and not torch.equal(usual, wanted)


def test_the_environment_turns_it_on(monkeypatch):
    monkeypatch.setenv("TRITONOPS_BATCH_INVARIANT", "1")
    script = "import torch, tritonops; print(tritonops.plan(tritonops.softmax, torch.empty(2, 2, device='meta'), 1))"
    assert "batch invariant" in subprocess.check_output([sys.executable, "-c", script], text=True)
