"""Inside `batch_invariant`, a sample's bits do not depend on its batch."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import DEVICE, assert_close, call, channels_last, check, listed

import tritonops
from tritonops._configs import store
from tritonops._configs.keys import Key
from tritonops._configs.table import Entry
from tritonops._core.target import TARGETS
from tritonops._tuning.compiler import Compiler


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
    "sequences": (lambda x: tritonops.sequence_pool(x, normalize=True), lambda: randn(3, 600, 72), 1),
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


@pytest.mark.exhaustive
@pytest.mark.parametrize("width", [768, 8192])
def test_a_layer_norm_takes_under_three_times_the_instructions(width):
    subject = call("layer_norm", torch.empty(4096, width, dtype=torch.half, device="meta"), (width,))
    counts = []
    with Compiler(jobs=1) as compiler:
        for target in (TARGETS["h100"], replace(TARGETS["h100"], batch_invariant=True)):
            [launch] = subject.request(target).schedule().launches
            code = compiler.submit(launch, target).result()
            counts.append(code.instructions * code.threads * launch.programs)
    assert counts[1] < 3 * counts[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_keep_their_digits_at_any_magnitude_and_pass_on_what_is_not_finite(dtype):
    limits = torch.finfo(dtype)
    x = (
        randn(8, 1, 64).to(dtype)
        * torch.tensor([1, limits.tiny * 64, limits.max / 256, 0, 1, 1, 1, 1], dtype=dtype, device=DEVICE)[
            :, None, None
        ]
    )
    x[4:7, 0, 3], x[6, 0, 40], x[7, 0, 9] = math.inf, -math.inf, math.nan
    x[5] *= -1
    with tritonops.batch_invariant():
        means = tritonops.moments(x, 2)[0]
    for got, row in zip(means, x.double(), strict=True):
        torch.testing.assert_close(got.double(), row.mean(-1), rtol=1e3 * limits.eps, atol=0, equal_nan=True)
