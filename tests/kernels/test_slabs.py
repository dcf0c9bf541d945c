"""Two passes in few launches: merges inside the second pass, and slabs, on a GPU with an L2 of a few kilobytes."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, assert_close, call, channels_last, listed, poisoned, randn

from tritonops._core.target import TARGETS, target_of
from tritonops._testing import interpreter

HALF = torch.float16

CALLS = {
    "planes": lambda: call("instance_norm", randn(1, 7, 64, 64), weight=randn(7), post_add=randn(1, 7, 64, 64)),
    "groups in place": lambda: call("group_norm", x := randn(2, 6, 64, 64) + 9, 3, randn(6), out=x),
    "permuted groups": lambda: call("group_norm", randn(1, 2, 10, 64, 64, dtype=HALF).transpose(1, 2), 5),
    "rows": lambda: call("rms_norm", randn(5, 9000), [9000], randn(9000), pre_add=randn(5, 9000), return_sum=True),
    "softmax": lambda: call("softmax", randn(5, 9000) * 4, 1),
    "channels-last groups": lambda: call("group_norm", channels_last(randn(5, 40, 16, 16, dtype=HALF)), 4, randn(40)),
    "three channels": lambda: call("mean_variance_norm", channels_last(randn(5, 3, 32, 32)), [2, 3]),
    "response": lambda: call("global_response_norm", channels_last(randn(5, 24, 16, 16)), randn(24)),
    "planar response": lambda: call("global_response_norm", randn(5, 2, 64, 64), randn(2)),
}


def with_small_cache(subject):
    """Of a size that makes slabs of about two fifths of the call, so that the last one is short."""
    request = subject.request()
    passing = sum(view.nbytes for view in request.problem.space.views.values())
    return subject.request(replace(target_of(torch.device(DEVICE)), l2_bytes=passing, multiprocessors=4))


@pytest.mark.parametrize("tickets", [0, 1])
@pytest.mark.parametrize("name", CALLS)
def test_slabs_are_right_in_any_order(name, tickets):
    subject = CALLS[name]()
    wanted = [value.clone() for value in subject.copy().request().call.reference(torch.float64)]
    found = with_small_cache(subject.copy()).candidates()
    config = [config for config in found if config.algorithm == "slabs" and not config["tickets"]][-1]
    results = []
    for backwards in (False, True):
        request = with_small_cache(subject.copy())
        launches = request.schedule(config.but(tickets=tickets)).launches
        assert len(launches) == 2 if tickets else len(launches) > 2
        with poisoned(), interpreter.watch(backwards):
            results.append(listed(request.run(config.but(tickets=tickets))))
    for got, again, want in zip(*results, wanted, strict=True):
        assert_close(got, want)
        assert torch.equal(got, again)


def meta(*shape, last=False):
    x = torch.empty(shape, dtype=HALF, device="meta")
    return channels_last(x) if last else x


def test_programs_wait_for_each_other_only_on_request():
    subject = call("instance_norm", meta(2, 32, 128, 128, 128))
    usual, asked = (subject.request(replace(TARGETS["h100"], single_pass=on)).candidates() for on in (False, True))
    assert (usual[0].algorithm, usual[0]["tickets"], asked[0]["tickets"]) == ("slabs", 0, 1)
    assert asked[0] in usual


@pytest.mark.parametrize(
    "subject",
    [
        call("group_norm", meta(2, 1280, 32, 32, last=True), 32),
        call("group_norm", meta(2, 320, 64, 64, last=True), 32),
        call("instance_norm", meta(16, 3, 224, 224, last=True)),
        call("global_response_norm", meta(32, 3072, 7, 7, last=True)),
    ],
)
def test_small_channels_last_norms_take_two_launches(subject):
    assert len(subject.request(TARGETS["h100"]).schedule().launches) == 2


@pytest.mark.gpu
def test_tickets_across_streams_and_replays():
    x = torch.randn(8, 64, 256, 256, device="cuda", dtype=HALF)
    request = call("group_norm", x, 32).request()
    config = next(config for config in request.candidates() if config.algorithm == "slabs" and config["tickets"])
    wanted, run, graph = request.run(config.but(tickets=0)), request.runner(config), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run([x], [x.data_ptr()])
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for stream in streams * 10:
        graph.replay()
        with torch.cuda.stream(stream):
            results.append(run([x], [x.data_ptr()]))
    torch.cuda.synchronize()
    assert all(torch.equal(result, wanted) for result in (captured, *results))


@pytest.mark.parametrize(
    "subject",
    [
        call("group_norm", meta(100_000, 32, 2, 2, last=True), 8),
        call("group_norm", meta(1000, 256, 7, 7, last=True), 32),
        call("instance_norm", meta(50_000, 3, 8, 8, last=True)),
    ],
)
def test_many_tiny_samples_are_not_split(subject):
    assert subject.request(TARGETS["h100"]).choice().config.algorithm == "resident"


@pytest.mark.parametrize("shape", [(32, 80, 112, 112), (64, 64, 112, 112), (128, 160, 56, 56)])
def test_a_response_norm_of_few_channels_reads_memory_once(shape):
    def algorithm(**steps):
        request = call("global_response_norm", meta(*shape, last=True), **steps).request(TARGETS["h100"])
        return request.candidates()[0].algorithm

    assert (algorithm(), algorithm(pre_activation="gelu")) == ("slabs", "split")
