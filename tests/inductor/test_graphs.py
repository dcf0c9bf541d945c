"""Compiled graphs launch the kernels themselves, and follow whatever chooses those."""

import json
import os
import re
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import triton
from cases import FIRST_OF_OP
from support import DEVICE, assert_close, assert_identical, call, channels_last, listed
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from tuning_support import cache_dir, entry_for  # noqa: F401

import tritonops
from tritonops._configs import store
from tritonops._runtime.planning import plans

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def compiled(function, *inputs, **options):
    """The results, and the names of the kernels and ops that the generated code calls."""
    results, sources = run_and_get_code(torch.compile(function, fullgraph=True, **options), *inputs)
    pattern = r"^ +(?:\w+ = )?(tritonops_\w+(?=_\d+\.run)|torch\.ops\.tritonops|triton_(?=\w+\.run))"
    return results, re.findall(pattern, "".join(sources), re.MULTILINE)


@gpu
@pytest.mark.parametrize("op", sorted(FIRST_OF_OP))
def test_each_op_is_the_eager_calls_launches_and_bits(op):
    subject = FIRST_OF_OP[op].build().copy()
    function = getattr(tritonops, op)
    got, called = compiled(lambda: function(*subject.args, **subject.kwargs))
    assert called == [launch.name for launch in subject.request().schedule().launches]
    for ours, eager in zip(listed(got), listed(subject()), strict=True):
        assert_identical(ours, eager)


@gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_float4_with_swizzled_scales(dynamic):
    def nvfp4(x, scale):
        options = {"out_dtype": torch.float4_e2m1fn_x2, "block_size": 16, "swizzled": True}
        return tritonops.quantized_rms_norm(x, scale=scale, **options)

    for rows in (3, 130):
        x, scale = randn(rows, 80), torch.full((1,), 0.01, device=DEVICE)
        for got, want in zip(torch.compile(nvfp4, dynamic=dynamic)(x, scale), nvfp4(x, scale), strict=True):
            assert_identical(got, want)


@gpu
def test_a_split_has_its_scratch_from_inductor_and_is_replayed():
    x = channels_last(randn(2, 16, 64, 64, dtype=torch.half))
    fast = torch.compile(lambda x: tritonops.group_norm(tritonops.group_norm(x, 2), 4), mode="reduce-overhead")
    assert call("group_norm", x, 2).request().schedule().scratch
    for scale in (1, 2, 3):
        assert_identical(fast(x * scale), tritonops.group_norm(tritonops.group_norm(x * scale, 2), 4))


@gpu
def test_operands_are_read_where_they_lie():
    buffer = randn(9, 200, dtype=torch.half)

    def function(buffer):
        return tritonops.layer_norm(buffer[:, 3:67], (64,), buffer[0, 72:200:2], post_add=buffer[1:2, 128:192])

    got, called = compiled(function, buffer)
    assert called == ["tritonops_norm_resident"]
    assert_identical(got, function(buffer))


IN_PLACE = {
    "out": lambda x, r: tritonops.rms_norm(x, (64,), out=x),
    "both": lambda x, r: tritonops.rms_norm(x, (64,), pre_add=r, sum_out=r, out=x),
    "a slice": lambda x, r: tritonops.rms_norm(x[:, :32], (32,), out=x[:, :32]),
    "another slice": lambda x, r: tritonops.rms_norm(x[:, :32], (32,), out=x[:, 32:]),
}
CLONED = {
    "the residual": lambda x, r: tritonops.rms_norm(x, (64,), pre_add=x.clone(), out=x),
    "the residual alone": lambda x, r: tritonops.rms_norm(r, (64,), pre_add=x.clone(), out=x),
    "the input": lambda x, r: tritonops.rms_norm(x.clone(), (64,), pre_add=r, sum_out=x),
    "a weight": lambda x, r: tritonops.rms_norm(x, (64,), x[0].clone(), out=x),
    "a pool's input": lambda x, r: tritonops.max_pool1d(x.clone(), 3, 1, 1, out=x),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[gpu] * (name != "the residual alone")) for name in IN_PLACE | CLONED]
)
def test_in_place_forms(name):
    function, inputs = (IN_PLACE | CLONED)[name], [randn(300, 64), randn(300, 64)]
    wanted = [tensor.clone() for tensor in inputs]
    got, called = compiled(function, *inputs)
    assert_identical(got, function(*wanted))
    for ours, eager in zip(inputs, wanted, strict=True):
        assert_identical(ours, eager)
    assert name in CLONED or called == ["tritonops_norm_resident"]


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=gpu)])
def test_a_destination_at_a_dynamic_offset(device):
    def appended(x, cache):
        frames = torch.nn.functional.pad(cache, (1, 1, 0, x.shape[2]))
        tritonops.normalize(x, out=frames[:, :, cache.shape[2] :, 1:-1])
        return frames

    inputs = torch.randn(2, 4, 3, 6, device=device), torch.randn(2, 4, 8, 6, device=device)
    assert_close(torch.compile(appended, dynamic=True)(*inputs), appended(*inputs))


@gpu
def test_a_range_of_batches_is_one_graph():
    weight = randn(256)

    def function(x):
        return tritonops.layer_norm(x, (256,), weight)

    assert compiled(function, randn(3, 7, 256), dynamic=True)[1][0] == "tritonops_norm_resident"
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((2, 2), (16, 5), (7, 301)):
            x = randn(*shape, 256)
            assert_close(torch.compile(function, fullgraph=True, dynamic=True)(x), function(x))


@gpu
@pytest.mark.parametrize("options", [{}, {"triton.autotune_at_compile_time": True}], ids=["branches", "empty grids"])
def test_a_dynamic_graph_compiles_nothing_later(options, monkeypatch):
    def function(x):
        return tritonops.sequence_pool(tritonops.group_norm(x, 2).mT.contiguous(), normalize=True)

    x, fast, kernels = randn(2, 8, 40), torch.compile(function, fullgraph=True, options=options), []
    torch._dynamo.mark_dynamic(x, (0, 2))
    fast(x)
    inputs = [randn(batch, 8, length) + 1 for batch, length in ((2, 3), (300, 16), (3, 1001), (2, 40000))]
    with torch.compiler.set_stance("fail_on_recompile"), monkeypatch.context() as patch:
        patch.setattr(triton.knobs.compilation, "listener", lambda **facts: kernels.append(facts["src"].name))
        results = [fast(x) for x in inputs]
    assert not kernels
    for x, got in zip(inputs, results, strict=True):
        torch.testing.assert_close(got, function(x), atol=2e-3, rtol=0)


@gpu
def test_rows_that_depend_on_data_may_be_none():
    def function(x, keep):
        return tritonops.rms_norm(x[keep], (64,))

    x, fast = randn(9, 64), torch.compile(function, fullgraph=True)
    assert set(compiled(function, x, x[:, 0] > 0)[1]) - {"triton_"} == {"tritonops_norm_resident"}
    for keep in (x[:, 0] > 0, x[:, 0] > 9):
        assert_close(fast(x, keep), function(x, keep))


REPLICA = """
import pathlib, sys, torch, triton, tritonops
saved, kernels = pathlib.Path(sys.argv[1]), []
triton.knobs.compilation.listener = lambda src, cache_hit, **_: kernels.extend([src.name] * (not cache_hit))
if saved.exists():
    torch.compiler.load_cache_artifacts(saved.read_bytes())
model = torch.compile(lambda x: tritonops.softmax(x, -1), dynamic=True)
for length in (100, 7, 4096, 70001):
    x = torch.randn(3, length, device="cuda")
    torch.testing.assert_close(model(x), x.softmax(-1))
saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
print(len(kernels))
"""


@gpu
def test_a_replica_compiles_no_kernel_of_a_saved_graph(tmp_path):
    def kernels_compiled(name):
        caches = {f"{tool}_CACHE_DIR": str(tmp_path / name / tool) for tool in ("TRITON", "TORCHINDUCTOR")}
        command = [sys.executable, "-c", REPLICA, tmp_path / "artifacts"]
        run = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return int(run.stdout)

    assert kernels_compiled("first") > 1 and kernels_compiled("replica") == 0


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_a_graph_is_compiled_again_for_batch_invariance(backend):
    x, counter = randn(3, 2048), CompileCounterWithBackend(backend)
    fast = torch.compile(lambda x: tritonops.rms_norm(x, (2048,)), backend=counter)
    for _ in range(2):
        assert_identical(fast(x), tritonops.rms_norm(x, (2048,)))
        with tritonops.batch_invariant():
            assert_identical(fast(x), tritonops.rms_norm(x, (2048,)))
    assert counter.frame_count == 2


def test_the_backend_chooses_again_for_batch_invariance_where_it_had_taken_nothing():
    backend, x = tritonops.Backend(compiler="eager", replace="gains"), torch.randn(4, 8, device=DEVICE)
    compiled = torch.compile(lambda x: torch.nn.functional.layer_norm(x, (8,)) * x.cos(), backend=backend)
    compiled(x)
    assert not backend.report.swapped
    with tritonops.batch_invariant():
        compiled(x)
    assert backend.report.swapped


@pytest.mark.exhaustive
def test_a_model_on_the_cpu_records_what_a_gpu_would_run(tmp_path, monkeypatch):
    monkeypatch.setattr("tritonops._core.target.INTERPRETING", False)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 128, 1), torch.nn.GroupNorm(32, 128), torch.nn.SiLU())
    model.append(torch.nn.Conv2d(128, 1, 1))
    with torch.no_grad(), tritonops.record(tmp_path / "calls.json"):
        torch.compile(model, backend="tritonops")(torch.zeros(16, 1, 32, 32))
    assert "silu" in (tmp_path / "calls.json").read_text()


@gpu
def test_no_graph_outlives_its_table_in_memory_or_on_disk(cache_dir):  # noqa: F811
    x = randn(2, 2048)
    request = call("layer_norm", x, (2048,)).request()
    split = next(config for config in request.candidates() if config.algorithm == "split")

    def function(x):
        return tritonops.layer_norm(x, (2048,))

    assert compiled(function, x)[1] == ["tritonops_norm_resident"]
    fast = torch.compile(function)
    fast(x)
    store.add(request.target.name, [entry_for(request, split)])
    plans.clear()
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="Detected recompile"):
        fast(x)
    assert compiled(function, x)[1][0] == "tritonops_partial_moments"


def test_inductors_caches_are_keyed_by_the_release(monkeypatch):
    def key():
        torch.compiler.reset()
        torch.compile(lambda x: tritonops.softmax(x, 0), backend="eager")(randn(4))
        return torch._inductor.config.save_config_portable()

    first = key()
    assert key() == first
    monkeypatch.setattr("tritonops._core.release.identity", lambda: "the next one")
    assert key() != first


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=gpu)])
def test_recording_hears_a_graph_from_before_the_block_each_time(mode, tmp_path):
    x, fast = randn(4, 32), torch.compile(lambda x: tritonops.layer_norm(x, (32,)), mode=mode)
    for path in (tmp_path / "first.json", tmp_path / "second.json"):
        for _ in range(3):
            fast(x)
        with tritonops.record(path):
            for _ in range(3):
                fast(x)
        assert [case["op"] for case in json.loads(path.read_text())] == ["layer_norm"]


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile], ids=["eager", "compiled"])
def test_recording_warns_of_calls_on_another_thread(wrap, tmp_path):
    x, function = randn(4, 32), wrap(lambda x: tritonops.layer_norm(x, (32,)))

    def elsewhere():
        thread = threading.Thread(target=function, args=(x,))
        thread.start()
        thread.join()

    elsewhere()
    with pytest.warns(RuntimeWarning, match="missed calls that ran on another thread"):
        with tritonops.record(tmp_path / "calls.json"):
            tritonops.softmax(x, 0)
            elsewhere()


def test_a_row_chosen_by_data_compiles_with_no_warning():
    def function(x, index):
        return tritonops.rms_norm(x[index.item()], (64,))

    x, index = randn(4, 3, 64), torch.tensor(2, device=DEVICE)
    with warnings.catch_warnings(record=True) as caught, torch._dynamo.config.patch(capture_scalar_outputs=True):
        warnings.simplefilter("always")
        assert_close(compiled(function, x, index)[0], function(x, index))
    assert not [each for each in caught if "tritonops" in each.filename or "var_to_val" in str(each.message)]


@gpu
def test_inductor_is_told_what_a_launch_writes():
    function = torch.compile(lambda x, r: tritonops.rms_norm(x, (64,), pre_add=r, sum_out=r))
    _, [source] = run_and_get_code(function, randn(4, 64), randn(4, 64))
    assert "'mutated_arg_names': ['y_ptr', 'sum_ptr']" in source


@pytest.mark.exhaustive
def test_a_package_for_the_cpu_takes_numbers_that_are_not_finite(tmp_path):
    class Unbounded(torch.nn.Module):
        def forward(self, x):
            clamped = tritonops.rms_norm(x, (8,), activation=("clamp", 0, torch.inf))
            return clamped, tritonops.normalize(x, torch.inf), tritonops.add(x, torch.nan)

    x, path = torch.randn(4, 8), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.export(Unbounded(), (x,)), package_path=path)
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), Unbounded()(x), equal_nan=True)


class Served(torch.nn.Module):
    """With each kind of number that a kernel can be given."""

    def forward(self, image, rows, counts):
        image = tritonops.group_norm(image, 2, eps=1e-45, activation=("clamp", -float("inf"), 1.5))
        pooled = tritonops.max_pool2d(image, 3, 2, 1), tritonops.adaptive_avg_pool2d(image, 1)
        wide = tritonops.layer_norm(rows, (48,), eps=1e-300, activation=("leaky_relu", -0.0))
        numbers = [tritonops.mul(rows.float(), number) for number in (float("nan"), 2**40, rows.shape[0])]
        return *pooled, wide, torch.stack(numbers), tritonops.max_pool1d(counts, 2, activation=("clamp", -(2.0**40), 1))


SERVE = """
import sys, torch
sys.modules["tritonops"] = None
model = torch._inductor.aoti_load_package(sys.argv[1] + "/model.pt2")
for inputs, wanted in torch.load(sys.argv[1] + "/calls.pt"):
    torch.testing.assert_close([result.cpu() for result in model(*inputs)], wanted, equal_nan=True)
"""


@gpu
def test_a_package_runs_without_tritonops_at_any_size(tmp_path):
    def inputs(batch, height):
        counts = torch.randint(-(2**41), 9, (batch, 3, 8), device=DEVICE)
        return channels_last(randn(batch, 8, height, 12)), randn(batch, 48, dtype=torch.double), counts

    model, batch = Served(), torch.export.Dim("batch", min=1)
    shapes = [{0: batch, 2: torch.export.Dim.DYNAMIC}, {0: batch}, {0: batch}]
    program = torch.export.export(model, inputs(3, 10), dynamic_shapes=shapes)
    assert "torch.ops.tritonops.group_norm.default" in str(program)
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    calls = [inputs(1, 5), inputs(3, 10), inputs(5, 201)]
    torch.save([(each, [result.cpu() for result in model(*each)]) for each in calls], tmp_path / "calls.pt")
    served = subprocess.run([sys.executable, "-c", SERVE, tmp_path], capture_output=True, text=True)
    assert served.returncode == 0, served.stderr


@gpu
def test_a_package_pools_any_number_of_packed_sequences(tmp_path):
    class Packed(torch.nn.Module):
        def forward(self, tokens, offsets):
            return tritonops.sequence_pool(tokens, offsets=offsets)

    def inputs(*offsets):
        return randn(offsets[-1], 64), torch.tensor(offsets, device=DEVICE)

    program = torch.export.export(Packed(), inputs(0, 3, 10, 12), dynamic_shapes=[{0: torch.export.Dim.AUTO}] * 2)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    for each in (inputs(0, 4, 4, 5, 9), inputs(0, 1, 5000), (randn(3, 64), inputs(0)[1])):
        assert_close(torch._inductor.aoti_load_package(path)(*each), Packed()(*each))
