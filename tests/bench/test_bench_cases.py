"""What the benchmark runs: the rivals' formulas, shrunken cases, sweeps, their order, and the floor."""

import dataclasses
import math
import re

import pytest
import torch
from cases import FIRST_OF_OP
from support import assert_close, assert_results, call, delivered, listed, randn
from tritonops.bench._cases import implementations
from tritonops.bench._cases.eager import NotApplicable, formula
from tritonops.bench._cases.jobs import Job, most_telling_first, spelled, sweep_jobs
from tritonops.bench._cases.shrink import elements, in_miniature, shrink
from tritonops.bench._judging.accuracy import Judge
from tritonops.bench._judging.floor import floor_bytes

from tritonops._integration.operator import OPERATORS
from tritonops._tuning import workloads as _workloads

SHIPPED = {workload.name: workload for workload in _workloads.load()}
L2 = 50 << 20
UNTRACKED = {"running_mean": None, "running_var": None}
IMAGE = (2, 6, 7, 9)
SPELLINGS = {
    "lrn by width": lambda: call("local_response_norm", randn(*IMAGE), 3, 0.3, region="width"),
    "lrn by plane": lambda: call("local_response_norm", randn(*IMAGE), 3, 0.3, region="plane", scaled=False),
    "lrn of onnx": lambda: call("local_response_norm", randn(*IMAGE), 4, 0.3, before=1),
    "max same": lambda: call("max_pool2d", randn(*IMAGE), 2, 2, "same", activation=("clamp", 0.0, 1.0)),
    "max indices": lambda: call("max_pool2d", randn(*IMAGE), 3, return_indices=True, activation="relu"),
    "avg by side": lambda: call("avg_pool2d", randn(*IMAGE), 3, 2, ((0, 1), (2, 1)), count_include_pad=False),
    "avg same": lambda: call("avg_pool2d", randn(*IMAGE), 2, 1, "same_lower"),
    "conv same": lambda: call("conv2d", randn(*IMAGE), randn(4, 6, 2, 3), None, 2, "same"),
    "mean alone": lambda: call("mean_variance_norm", randn(*IMAGE), [2, 3], normalize_variance=False),
    "grn without weight": lambda: call("global_response_norm", randn(*IMAGE), None, randn(6)),
    "fold without biases": lambda: call("fold_batch_norm", randn(*IMAGE), None, randn(2), randn(2).abs()),
    "whole prologue": lambda: call(
        "layer_norm",
        randn(3, 8),
        [8],
        pre_bias=randn(8),
        pre_mul=randn(3, 1),
        pre_add=randn(3, 8),
        return_sum=True,
        sum_out=randn(3, 8),
        post_mul=randn(8),
        post_mul_offset=1.0,
    ),
    "pool's prologue": lambda: call(
        "avg_pool2d", randn(*IMAGE), 3, 2, "same", pre_mul=randn(6, 1, 1), pre_add=randn(6, 1, 1), pre_activation="silu"
    ),
    "out": lambda: call("rms_norm", randn(3, 8), [8], randn(8), weight_offset=1.0, out=randn(3, 8)),
}


def small(workload):
    return shrink(workload, workload.request().candidates()[0].algorithm)


def check_formula(op, arguments):
    """In float64, where no rounding hides a difference."""

    def widened():
        return {
            name: value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)
            if torch.is_tensor(value) and name != "scale"
            else value
            for name, value in arguments.items()
        }

    request = OPERATORS[op].definition.request((), given := widened())
    wanted = [value.clone() for value in request.call.reference(torch.float64)]
    results = delivered(request, listed(formula(op, arguments)(**given)))
    assert [got.shape for got in results] == [view.shape for view in request.results]
    assert_results(results, wanted, request.arguments)


def by_name(subject):
    return dict(zip(OPERATORS[subject.op].definition.positional, subject.args, strict=False)) | subject.kwargs


@pytest.mark.parametrize("op", FIRST_OF_OP)
def test_formula_of_each_op(op):
    try:
        check_formula(op, by_name(FIRST_OF_OP[op].build()))
    except NotApplicable as reason:
        assert str(reason) != f"PyTorch has no {op}"
        pytest.skip(str(reason))


@pytest.mark.parametrize("name", SPELLINGS)
def test_formula_of_what_torch_cannot_say_in_one_call(name):
    subject = SPELLINGS[name]()
    check_formula(subject.op, by_name(subject))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SHIPPED)
def test_a_shrunken_workload_is_the_same_kind_of_call(name):
    full = SHIPPED[name]
    shrunk = small(full)
    assert elements(shrunk) <= 1 << 20
    assert shrunk.args.keys() == full.args.keys()
    assert (shrunk.input.dtype, shrunk.input.channels_last) == (full.input.dtype, full.input.channels_last)
    before, after = (workload.arguments()["input"] for workload in (full, shrunk))
    assert (after.is_contiguous(), after.stride(-1) == 1) == (before.is_contiguous(), before.stride(-1) == 1)
    assert full.request().candidates()[0].algorithm in {
        config.algorithm for config in in_miniature(shrunk).candidates()
    }
    check_formula(shrunk.op, shrunk.arguments("cpu"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SHIPPED)
def test_a_workloads_formula_compiles_to_one_graph(name, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, mode, **options: compile(f, backend="eager", **options))
    workload = SHIPPED[name]
    results = listed(implementations.build("compile", workload)(**workload.arguments()))
    request = workload.request()
    shapes = {view.slot: view.shape for view in (*request.given.values(), *request.results)}
    assert [result.shape for result in results] == [shapes[slot] for slot in request.returned]


@pytest.mark.parametrize("name", ["ln_vit_b16", "rms_llama_prefill_add", "rms_gemma3_sandwich", "gn_sd15_cpg10"])
@pytest.mark.parametrize("rival", implementations.PACKAGES)
@pytest.mark.gpu
def test_optional_rivals(rival, name):
    pytest.importorskip(implementations.PACKAGES[rival])
    workload = SHIPPED[name]
    arguments = workload.arguments("cuda")
    with implementations.active(rival, workload):
        results = listed(implementations.build(rival, workload)(**arguments))
    for got, want in zip(results, workload.request("cuda").call.reference(torch.float64), strict=True):
        assert_close(got, want, 0.05)


@pytest.mark.parametrize(
    ("op", "shape", "layout", "args", "reads"),
    [
        ("rms_norm", [4096, 131072], None, {"normalized_shape": [131072]}, 1),
        ("layer_norm", [2, 5 << 20], None, {"normalized_shape": [5 << 20]}, 2),
        ("layer_norm", [2, (5 << 20) - 1], None, {"normalized_shape": [(5 << 20) - 1]}, 1),
        ("group_norm", [1, 128, 512, 512], None, {"num_groups": 32}, 1),
        ("group_norm", [1, 128, 512, 512], "channels_last", {"num_groups": 32}, 2),
        ("group_norm", [64, 128, 64, 64], "channels_last", {"num_groups": 32}, 1),
        ("instance_norm", [2, 32, 128, 128, 128], None, {}, 1),
        ("instance_norm", [2, 64, 64, 64, 64], "channels_last", {}, 2),
        ("batch_norm", [64, 128, 64, 64], "channels_last", {"training": True} | UNTRACKED, 2),
        ("batch_norm", [64, 128, 64, 64], None, {"training": True} | UNTRACKED, 1),
        ("batch_norm", [64, 128, 64, 64], "channels_last", {name: {"shape": [128]} for name in UNTRACKED}, 1),
        ("global_response_norm", [1, 128, 512, 512], None, {}, 2),
        ("mean_variance_norm", [64, 2, 512, 512], None, {"dims": [0, -2, -1]}, 2),
        ("softmax", [2, 1 << 23], None, {"dim": -1}, 2),
        ("normalize", [1 << 23, 2], None, {}, 1),
        ("moments", [2, 1 << 23], None, {"dims": [1]}, 1),
        ("local_response_norm", [1, 1, 4096, 4096], None, {"size": 3, "region": "plane"}, 1),
        ("max_pool2d", [1, 1, 4096, 4096], None, {"kernel_size": 1}, 1),
        ("adaptive_avg_pool2d", [1, 1, 4096, 4096], None, {"output_size": 1}, 1),
    ],
)
def test_the_floor_counts_a_second_read_from_a_fifth_of_l2_whatever_the_plan(op, shape, layout, args, reads):
    input = {"shape": shape, "dtype": "float16", "layout": layout}
    request = _workloads.parse({"name": "a", "op": op, "input": input, "args": args}).request()
    request.problem = None
    assert floor_bytes(request, L2) - request.bytes_moved() == (reads - 1) * 2 * math.prod(shape)


def test_a_destination_is_checked_although_it_is_not_returned():
    args = {"normalized_shape": [8], "pre_add": {"shape": [2, 8]}, "sum_out": {"shape": [2, 8]}}
    case = {"name": "a", "op": "rms_norm", "input": {"shape": [2, 8], "dtype": "float32"}, "args": args}
    arguments = _workloads.parse(case).arguments("cpu")
    judge, eager = Judge(OPERATORS["rms_norm"].definition.request((), arguments)), formula("rms_norm", arguments)
    assert judge.check(lambda: eager(**arguments), rival=True).status == "ok"
    assert judge.check(lambda: eager(**arguments | {"sum_out": None}), rival=True).status == "wrong"


def test_sweeps_span_the_sizes():
    spans = {}
    for job in sweep_jobs(re.compile("")):
        spans.setdefault((job.case.op, job.workload.input.channels_last), []).append(job.case.position)
    assert {key: (min(sizes), max(sizes)) for key, sizes in spans.items()} == {
        ("layer_norm", False): (64, 262144),
        ("group_norm", False): (8, 1024),
        ("group_norm", True): (8, 1024),
    }


def test_every_op_gets_a_turn_before_any_gets_two_and_sweeps_come_last():
    workloads = [Job.of(workload) for workload in SHIPPED.values()]
    order = most_telling_first([*sweep_jobs(re.compile("")), *workloads])
    ops = {job.case.op for job in workloads}
    assert {job.case.op for job in order[: len(ops)]} == ops
    assert {job.case.name for job in order[: len(workloads)]} == SHIPPED.keys()


def test_calls_that_differ_are_spelled_differently():
    base = SHIPPED["gn_sd15_cpg10"]
    inputs = [{}, {"channels_last": True}, {"offset": 1}, {"dtype": torch.bfloat16}, {"strides": (0, 4096, 64, 1)}]
    variants = [dataclasses.replace(base, input=dataclasses.replace(base.input, **change)) for change in inputs]
    assert len({spelled(workload) for workload in variants}) == len(inputs)
