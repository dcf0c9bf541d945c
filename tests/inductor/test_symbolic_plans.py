"""A plan for symbolic sizes is right at every size that it admits."""

from dataclasses import replace

import pytest
import sympy
import torch
from graph_support import N, graph_call, runner, variant_at
from support import assert_identical, assert_results, call, channels_last, poisoned, randn
from tuning_support import cache_dir, entry_for  # noqa: F401

import tritonops
from tritonops._compat.flat import Placement, SizeRange
from tritonops._configs import store
from tritonops._core.target import DEFAULT
from tritonops._inductor import samples
from tritonops._inductor.graph_call import GraphCall
from tritonops._inductor.planning import for_graph, for_package
from tritonops._integration.operator import OPERATORS

half = torch.half


def image(*shape):
    return channels_last(randn(*shape, dtype=half))


# A call as a function of its free size, and the example's size.
BATCHES = {
    "rows": (lambda n: call("layer_norm", randn(n, 96), (96,), randn(96), pre_add=randn(n, 96), return_sum=True), 8),
    "modulated rows": (lambda n: call("rms_norm", randn(2, n, 64), (64,), post_mul=randn(2, 1, 64)), 16),
    "quantized rows": (lambda n: call("quantized_rms_norm", randn(n, 64), block_size=32), 4),
    "rotated heads": (lambda n: call("rotary_rms_norm", randn(n, 2, 32), None, randn(n, 1, 32), randn(n, 1, 32)), 4),
    "split groups": (lambda n: call("group_norm", image(n, 8, 48, 48), 2, randn(8), activation="silu"), 2),
    "batch norm": (lambda n: call("batch_norm", image(n, 8, 4, 4), randn(8), randn(8).abs()), 4),
    "max pooling": (lambda n: call("max_pool2d", image(n, 8, 6, 6), 3, 2, 1), 4),
    "planar averages": (lambda n: call("avg_pool2d", randn(n, 3, 8, 8), 2), 4),
    "global pooling": (lambda n: call("adaptive_avg_pool2d", image(n, 16, 7, 7), 1), 4),
    "local response": (lambda n: call("local_response_norm", randn(n, 6, 4, 4), 3), 4),
    "linear": (lambda n: call("linear", randn(n, 32), randn(16, 32)), 8),
}
IMAGES = {
    "groups": (lambda n: call("group_norm", randn(2, 4, n, 8), 2, randn(4)), 8),
    "square groups": (lambda n: call("group_norm", randn(1, 4, n + 1, n + 1).double(), 2, randn(4)), 7),
    "channels-last groups": (lambda n: call("group_norm", image(2, 8, n, 8), 2, randn(8)), 8),
    "global response": (lambda n: call("global_response_norm", image(2, 8, n, 4)), 8),
    "over channels": (lambda n: call("channel_layer_norm", randn(2, 8, n, 8), randn(8)), 8),
    "batch norm": (lambda n: call("batch_norm", randn(2, 3, n, 8), randn(3), randn(3).abs()), 8),
    "softmax": (lambda n: call("softmax", randn(3, n), 1), 16),
    "max pooling": (lambda n: call("max_pool2d", randn(1, 2, n, n), 3, 2, 1, return_indices=True), 8),
    "ceiling": (lambda n: call("avg_pool2d", image(1, 8, n, 6), 2, ceil_mode=True, count_include_pad=False), 8),
    "padded averages": (lambda n: call("avg_pool2d", randn(1, 2, 4, n), 3, 1, 1), 8),
    "global pooling": (lambda n: call("adaptive_avg_pool2d", randn(2, 3, n, n), 1), 8),
    "strips": (lambda n: call("adaptive_avg_pool2d", randn(2, 3, 6, n), (3, 1)), 8),
    "one tall window": (lambda n: call("adaptive_avg_pool2d", randn(2, 3, n, 24), 1), 8),
    "bins": (lambda n: call("adaptive_avg_pool2d", image(1, 8, n, 9), 3), 9),
    "global maximum": (lambda n: call("adaptive_max_pool1d", randn(2, 3, n), 1, True), 16),
    "local response": (lambda n: call("local_response_norm", randn(1, 4, n, 4), 3, region="plane"), 8),
    "convolution": (lambda n: call("conv2d", image(1, 8, n, 4), image(8, 8, 3, 3), padding=1), 8),
    "depthwise": (lambda n: call("conv2d", image(1, 8, n, 4), image(8, 1, 3, 3), padding=1, groups=8), 8),
}


def check_at(sizes, make, plan, folder):
    run = runner(plan, folder)
    for n in sizes:
        subject = make(n).copy()
        request = subject.request()
        with poisoned():
            got = run(n, subject)
        assert_results(got, request.call.reference(torch.float64), request.arguments)


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLES", 12)


def source(variant):
    return "".join(call.kernel.preamble + call.kernel.body for call in variant.calls[:1])


@pytest.mark.parametrize("name", BATCHES)
def test_a_graph_takes_any_batch(name, tmp_path):
    make, example = BATCHES[name]
    plan = for_graph(graph_call(make, example))
    assert not plan.guards and "tl.int64" not in source(variant_at(plan, example))
    assert "tl.int32" not in source(variant_at(plan, 2**31))
    check_at((1, 2 * example + 1), make, plan, tmp_path)


@pytest.mark.parametrize("name", IMAGES)
def test_a_package_takes_any_image(name, tmp_path):
    make, example = IMAGES[name]
    plan = for_package(graph_call(make, example))
    assert not plan.guards and "tl.int32" not in source(variant_at(plan, 2**31))
    check_at((1, 16, 37), make, plan, tmp_path)
    check_at((5,), make, replace(plan, variants=plan.variants[-1:]), tmp_path)


def test_a_declared_bound_gives_a_package_one_launch_and_narrow_offsets(tmp_path):
    make, example = IMAGES["softmax"]
    plan = for_package(graph_call(make, example, most=300))
    assert all(len(each.calls) == 1 and "tl.int64" not in source(each) for each in plan.variants)
    check_at((1, 17, 300), make, plan, tmp_path)


def test_the_variant_follows_the_size():
    def launches(n):
        return [call.kernel.name.removeprefix("tritonops_") for call in variant_at(plan, n).calls]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "_SAMPLES", 64)
        plan = for_graph(graph_call(lambda n: call("sequence_pool", randn(2, n, 384, dtype=half)), 16))
    assert (launches(16), launches(40000)) == (["pool_sequences"], ["pool_sequences", "merge_sequences"])


def test_a_graph_follows_the_tuned_table(cache_dir):  # noqa: F811
    def make(n):
        return call("layer_norm", randn(n, 2048), (2048,))

    request = make(2).request()
    split = next(config for config in request.candidates() if config.algorithm == "split")
    store.add(request.target.name, [entry_for(request, split)])
    plan = for_graph(graph_call(make, 2))
    first = [variant_at(plan, n).calls[0].kernel.name for n in (2, 5000)]
    assert first == ["tritonops_partial_moments", "tritonops_norm_resident"]


def test_under_batch_invariance_every_batch_has_the_eager_calls_bits(tmp_path):
    make, example = BATCHES["split groups"]
    with tritonops.batch_invariant():
        run = runner(for_graph(graph_call(make, example)), tmp_path)
        for n in (1, 3):
            subject = make(n).copy()
            assert_identical(*run(n, subject), subject())
        assert for_graph(graph_call(*IMAGES["softmax"])) is None, "only the op has the bits of each length"


def test_a_split_takes_any_height_and_width():
    height, width = sympy.symbols("height width", integer=True, positive=True)
    x = Placement(half, (2, 32, height, width), (32 * height * width, 1, 32 * width, 32))
    definition = OPERATORS["group_norm"].definition
    call = GraphCall(definition, definition.bind((x, 2), {}), DEFAULT, lambda size: SizeRange(48, 1, None))
    assert for_graph(call).variants[-1].calls[0].kernel.name == "tritonops_partial_moments"


def test_a_window_may_be_all_of_the_example(tmp_path):
    def make(n):
        return call("max_pool1d", randn(2, 3, n + 34), 35, 35)

    check_at((1, 40), make, for_graph(graph_call(make, 1)), tmp_path)


def test_a_width_that_a_kernel_is_compiled_for_is_guarded():
    plan = for_graph(graph_call(lambda n: call("sequence_pool", randn(2, 3, n)), 64))
    assert [(guard.lhs, guard.rhs) for guard in plan.guards] == [(N, 64)]


def test_packed_sequences_may_be_none(tmp_path):
    def make(n):
        return call("sequence_pool", randn(40, 64), offsets=torch.arange(n))

    plan = for_package(graph_call(make, 4))
    assert not any(all(each.subs(N, 1) for each in variant.conditions) for variant in plan.variants)
    check_at((2, 9), make, plan, tmp_path)


def test_a_package_that_cannot_serve_its_range_names_what_to_declare():
    def make(n):
        return call("rotary_rms_norm", randn(2, 2 * n), None, randn(2 * n), randn(2 * n))

    with pytest.raises(RuntimeError, match=r"rotary_rms_norm .* needs .*input.shape\[1\].*torch.export.Dim"):
        for_package(graph_call(make, 8))
