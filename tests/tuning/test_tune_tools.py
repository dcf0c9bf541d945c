"""What the tuner shares with the benchmark: accuracy, timing, workers and offline compilation."""

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import time
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import call, sliced
from tuning_support import tf32, workload

from tritonops._core.target import TARGETS
from tritonops._runtime.launch import compile_launch
from tritonops._testing.driver import StandInDriver
from tritonops._tuning import accuracy, timing, workloads
from tritonops._tuning.accuracy import Expected, error
from tritonops._tuning.compiler import Compiler
from tritonops._tuning.worker import Worker, WorkerError

INF, NAN = math.inf, math.nan
COMPILING = {"TRITON_INTERPRET": "0"}


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [(1.5, 1, 0.25), (NAN, NAN, 0), (INF, INF, 0), (INF, 1e6, 0), (INF, -INF, INF), (NAN, 1, INF), (1, NAN, INF),
     (1, INF, INF), (INF, 1, INF)],
)  # fmt: skip
def test_error_in_any_chunk_counts(monkeypatch, got, want, expected):
    monkeypatch.setattr(accuracy, "_CHUNK", 4)
    a, b = torch.zeros(3, 7, dtype=torch.float16), torch.zeros(7, 3, dtype=torch.float64).T
    a[2, 5], b[2, 5] = got, want
    assert error(a, b) == expected
    a[0, 0] = 0.125
    assert error(a, b) == max(expected, 0.125)


def test_every_result_is_judged_by_its_own_dtype():
    request = workload("max_pool1d", (2, 64), dtype="float16", kernel_size=2, return_indices=True).request("cpu")
    expected, (values, indices) = Expected(request), request.run_reference()
    assert expected.check((values + 2e-4, indices)).ok
    assert not expected.check((values + 1e-2, indices)).ok
    assert not expected.check((values, indices + 1)).ok
    assert not expected.check((values[:1], indices)).ok


def test_only_a_product_that_may_use_tf32_gets_its_tolerance():
    def tolerance(subject):
        request = subject.request("cpu")
        return Expected(request).check(request.run_reference()).tolerance

    product = workload("matmul", (16, 16), other={"shape": [16, 16]})
    assert tolerance(product) == 1e-5
    with tf32():
        assert (tolerance(product), tolerance(workload())) == (accuracy.TF32_TOLERANCE, 1e-5)


def test_a_duplicate_lies_as_its_original_does():
    x = sliced(torch.randn(3, 5)).expand(2, 3, 5)
    copy = timing.duplicate(x)
    assert (copy.stride(), copy.data_ptr() % 16) == (x.stride(), 4)
    assert torch.equal(copy, x) and copy.data_ptr() != x.data_ptr()


@pytest.fixture
def mock_gpu(monkeypatch):
    """Every replay takes 1.28 ms."""
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: None, elapsed_time=lambda end: 1.28)
    for name in ("CUDAGraph", "current_stream", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=40 << 20))
    monkeypatch.setattr(timing, "_side_stream", mock.MagicMock())


@pytest.mark.parametrize(("nbytes", "calls", "copies"), [(1 << 10, 128, 128), (16 << 20, 64, 10), (1 << 29, 2, 2)])
def test_timing_rotates_inputs_and_results(mock_gpu, nbytes, calls, copies):
    x, inputs, results, alive = torch.zeros(4), set(), [], []

    def function(input):
        inputs.add(input.data_ptr())
        alive.append(sum(result() is not None for result in results))
        results.append(weakref.ref(result := input.add_(1).clone()))
        return result

    assert timing.measure(function, {"input": x}, nbytes, samples=5) == (1280 / calls, 0, 5)
    assert (len(inputs), alive[1:]) == (copies, list(range(calls)))
    assert not x.any()


@pytest.mark.gpu
def test_timing_on_a_gpu_grows_with_the_work():
    device = torch.device("cuda", 0)
    small, large = (torch.randn(n, device=device) for n in (1 << 16, 1 << 26))
    assert (
        0
        < timing.measure(torch.neg, {"input": small}, 2 * small.nbytes).median
        < timing.measure(torch.neg, {"input": large}, 2 * large.nbytes).median
    )


def test_a_worker_reports_errors_and_its_own_death():
    with Worker({"GREETING": "hello"}) as worker:
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            worker.call(int, "x", timeout=300)
        assert worker.call(os.getenv, "GREETING", timeout=300) == "hello"
        with pytest.raises(WorkerError, match="ended with status -9"):
            worker.call(signal.raise_signal, signal.SIGKILL, timeout=300)
        assert worker.call(os.getenv, "GREETING", timeout=300) == "hello"  # in a new child
    with pytest.raises(WorkerError, match="has ended"):
        worker.call(int, timeout=300)
    with Worker() as worker:
        with pytest.raises(WorkerError, match="took more than 0 s"):
            worker.call(time.sleep, 1000, timeout=0)
        assert not worker.alive


@pytest.fixture(scope="module")
def compiler():
    with Compiler(jobs=1) as pool:
        yield pool


def first_launch(subject, target="h100"):
    request = subject.request(target=TARGETS[target])
    return request.schedule(request.candidates()[0]).launches[0], request.target


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_machine_code_shows_load_widths_and_tensor_cores(compiler, target):
    aligned = workload("activate", (1 << 22,), dtype="float16", activation="relu")
    misaligned = replace(aligned, input=replace(aligned.input, offset=1))
    product = workload("matmul", (256, 256), dtype="float16", other={"shape": [256, 256]})
    wide, narrow, gemm = (
        compiler.submit(*first_launch(one, target)).result() for one in (aligned, misaligned, product)
    )
    assert (list(wide.loads), list(narrow.loads)) == ([128], [16])
    assert wide.tensor_core_instructions == 0 < gemm.tensor_core_instructions < gemm.instructions
    assert (wide.spilled, wide.shared_memory) == (0, 0) and 0 < wide.registers < gemm.registers


def test_a_launch_that_does_not_compile_says_why_and_leaves_the_pool_working(compiler):
    launch, target = first_launch(workload())
    with pytest.raises(WorkerError, match="num_warps"):
        compiler.submit(replace(launch, options={"num_warps": 3}), target).result()
    assert compiler.submit(launch, target).result().registers


def every_launch():
    requests = [subject.request(target=TARGETS["h100"]) for subject in workloads.load()]
    return [one for request in requests for c in request.candidates() for one in request.schedule(c).launches]


def triton_keys():
    """Runs in a worker: what Triton's JIT would look each launch up by."""
    import triton

    keys = []
    triton.runtime.driver.set_active(StandInDriver(TARGETS["h100"]))
    triton.JITFunction._do_compile = lambda kernel, key, *_: keys.append((repr(kernel), key))
    for launch in every_launch():
        compile_launch(launch)
    return keys


@pytest.mark.exhaustive
def test_launches_share_a_compile_only_where_triton_would(monkeypatch):
    with Worker(COMPILING) as worker:
        keys = worker.call(triton_keys, timeout=600)
    monkeypatch.setattr("tritonops._tuning.compiler._compile", lambda *args: None)
    with Compiler(jobs=1) as pool:
        futures = [pool.submit(launch, TARGETS["h100"]) for launch in every_launch()]
    assert len(set(zip(futures, keys, strict=True))) == len(set(futures)) < len(futures)


def is_cached(subject):
    """Runs in a worker."""
    import triton

    hits = []
    triton.runtime.driver.set_active(StandInDriver(TARGETS["h100"]))
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    compile_launch(first_launch(subject)[0])
    return hits


@pytest.mark.exhaustive
def test_another_process_finds_what_the_pool_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with Compiler(jobs=1) as pool, Worker(COMPILING) as worker:
        pool.submit(*first_launch(workload())).result()
        assert worker.call(is_cached, workload(), timeout=600) == [True]


def test_zeros_do_not_pass_for_a_long_softmax():
    request = call("softmax", torch.randn(2, 100_000).half(), -1).request()
    expected = Expected(request)
    assert expected.check(request.run_reference()).ok
    assert not expected.check(torch.zeros(2, 100_000).half()).ok


def test_a_busy_worker_and_its_children_end_with_the_parent(tmp_path):
    """The worker waits for a child that holds a named pipe open, so the pipe's end shows that the child has ended."""
    os.mkfifo(pipe := tmp_path / "pipe")
    script = f"""
import os
from tritonops._tuning.worker import Worker
Worker().call(os.system, "sleep 100 >{pipe}", timeout=100)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent, open(pipe) as held:
        parent.terminate()
        assert select.select([held], [], [], 30)[0]
