"""Workload files, and the arguments made from them."""

import json
import math

import pytest
import torch
from cases import CASES
from support import delivered, listed
from tuning_support import case, workload

from tritonops._configs.keys import Key
from tritonops._core import files
from tritonops._tuning import workloads
from tritonops._tuning.accuracy import Expected
from tritonops._tuning.workloads import Workload, WorkloadError


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, pattern=""):
        path = tmp_path / "cases.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return workloads.load(path, pattern)

    return write_and_load


def test_the_shipped_workloads_are_valid_and_survive_being_written(tmp_path):
    shipped = workloads.load()
    workloads.save(tmp_path / "again.json", shipped)
    assert workloads.load(tmp_path / "again.json") == shipped
    for subject in shipped:
        assert Workload.of(subject.request()).request().given == subject.request().given


def with_input(**fields):
    return case() | {"input": case()["input"] | fields}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "must hold a list of cases"),
        ([], "has no cases"),
        (b"[{]", "not valid JSON .* line 1"),
        (b'[{"name": "a"},\n]', "line [12], .*no comma after the last"),
        (b'[{"name": "a", }]', "no comma after the last"),
        (b'[\n// mine\n{"name": "a"}]', "line 2, .*no comments"),
        (b'[{"name": "a", /* mine */ "op": "b"}]', "no comments"),
        (b"[] # mine", "no comments"),
        (b"[{'name': 'a'}]", "straight double quotes"),
        (b'[{"args": {"return_sum": True}}]', "true, false and null"),
        (b'[{"shape": (2, 3)}]', "no tuples"),
        (b'[{"args": {"eps": 1, "eps": 2}}]', "'eps' is given twice, as 1 and as 2"),
        ([case(eps=math.nan)], "'norm': args.eps must be a number other than NaN"),
        ([case(activation=["clamp", 0, math.nan])], "'norm': args.activation must be a number other than NaN"),
        (b"", "not valid JSON.*ends before"),
        (b"```json\n[]\n```", "Markdown fence"),
        (b'["\xe9"]', "not UTF-8"),
        ([case(), 3], "case 2 must be an object"),
        ([case(name="\x1b[31m")], r"case 1: name must be printable .*\\x1b"),
        ([case(), case()], "case 2: name 'norm' is that of an earlier case"),
        ([case() | {"op": ["x"]}], "'norm': op must be"),
        ([case() | {"arg": {}}], "'norm': a case has no field 'arg'"),
        ([case() | {"args": []}], "'norm': args must be an object"),
        ([case() | {"args": {}}], "'norm': args.normalized_shape is missing"),
        ([case() | {"input": {"shape": [2]}}], "'norm': input.dtype is missing"),
        ([case(wieght={"shape": [256]})], "'norm': args has no field 'wieght': its fields are .*weight"),
        ([case(weight={"shape": [3]})], r"'norm': layer_norm: weight must have shape \(256,\)"),
        ([case(weight={"shape": "3"})], "'norm': args.weight.shape must be a list"),
        ([case(out_dtype="half")], "'norm': args.out_dtype must be one of float16"),
        ([case(eps="small")], "'norm': layer_norm: eps must be a number"),
        ([case(eps=json.loads("[" * 600 + "]" * 600))], "'norm': args.eps"),
        ([with_input(shape=[-1, 256])], "'norm': input.shape must be"),
        ([with_input(shape=[2.0, 256])], "'norm': input.shape must be"),
        ([with_input(shape=[10**30, 256])], "'norm': input.shape .* limit"),
        ([with_input(strides=[1])], "'norm': input.strides must be 2 numbers"),
        ([with_input(strides=[10**30, 1])], "'norm': input.strides .* limit"),
        ([with_input(layout="nhwc")], "'norm': input.layout must be"),
        ([with_input(layout="channels_last")], "'norm': input.shape must be at least 3"),
        ([with_input(offset=-1)], "'norm': input.offset must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_message_with_the_case_and_the_field(load, content, message):
    with pytest.raises(WorkloadError, match=f"cases.json: .*{message}"):
        load(content)


def test_limits(load):
    with pytest.raises(WorkloadError, match="limit of 16 MiB"):
        load(b" " * (files.MAX_BYTES + 1))
    with pytest.raises(WorkloadError, match="limit is 10,000"):
        load([0] * 10_001)
    with pytest.raises(WorkloadError, match="not a regular expression"):
        load([case()], "a{99999999999}")


def test_a_file_that_is_written_again_keeps_its_permissions(tmp_path):
    (path := tmp_path / "cases.json").touch(0o600)
    workloads.save(path, [workload()])
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_by_an_editor_reads_the_same(load, encoding):
    cases = [case(name="größe")]
    assert load(json.dumps(cases, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)) == load(cases)


def test_the_filter_searches_names(load):
    assert [subject.name for subject in load([case(name=name) for name in ("ab", "ba", "c")], "a")] == ["ab", "ba"]


def test_arguments_are_seeded_and_lie_as_described():
    subject = workloads.parse(with_input(strides=[0, 2], offset=1))
    x, again, other = (subject.arguments("cpu", seed)["input"] for seed in (1, 1, 2))
    assert (x.shape, x.stride(), x.data_ptr() % 16) == ((8, 256), (0, 2), 4)
    assert torch.equal(x, again) and not torch.equal(x, other)


@pytest.mark.parametrize(
    ("op", "shape", "args"),
    [
        ("batch_norm", (4, 64, 3), {"running_mean": {"shape": [64]}, "running_var": {"shape": [64]}}),
        ("standardize", (4, 64), {"var": {"shape": [64]}}),
        ("lp_pool1d", (4, 64), {"norm_type": 1.5, "kernel_size": 2}),
        ("linear", (8, 4096), {"weight": {"shape": [32, 4096]}}),
        ("matmul", (8, 4096), {"other": {"shape": [4096, 32]}}),
        ("conv2d", (1, 256, 5, 5), {"weight": {"shape": [32, 256, 3, 3]}}),
    ],
)
def test_results_are_of_the_order_of_one(op, shape, args):
    (result,) = workload(op, shape, **args).request("cpu").call.reference(torch.float64)
    assert 0.3 < result.square().mean().sqrt() < 3


def test_unpooling_indices_are_distinct_and_in_range():
    subject = workload("max_unpool2d", (2, 3, 4, 5), indices={"shape": [2, 3, 4, 5]}, kernel_size=2)
    indices = subject.arguments("cpu")["indices"].flatten(2)
    assert indices.min() >= 0 and indices.max() < 80 and (indices.diff() > 0).all()


def test_every_kind_of_call_can_be_written_down_rebuilt_and_checked():
    for row in CASES:
        original = row.build().request()
        written = json.loads(json.dumps(Workload.of(original, "case").to_json()))
        request = workloads.parse(written).request("cpu")
        assert (request.given, request.results) == (original.given, original.results), row.name
        if not request.is_empty:
            assert Key.of(request) == Key.of(original), row.name
            expected = Expected(request)
            assert expected.check(delivered(request, listed(request.run_reference()))).error < 0.01, row.name
