"""A timed run from end to end. Without a GPU the kernels are interpreted, and the readings are made up here."""

import contextlib
import io
import math
import os
import types
from typing import ClassVar

import filelock
import pytest
import torch
import triton

pytest.importorskip("rich")
pytest.importorskip("jinja2")
pytest.importorskip("matplotlib")

from rich.console import Console
from tritonops.bench._cases import implementations
from tritonops.bench._cases.eager import NotApplicable
from tritonops.bench._cases.jobs import OUT_OF_BUDGET, OUT_OF_MEMORY, Job
from tritonops.bench._cli import main
from tritonops.bench._results import storage
from tritonops.bench._results.records import Case, Device, Measurement, Plan, Results, Time
from tritonops.bench._running import benchmark, station, timed
from tritonops.bench._running.meter import Meter
from tritonops.bench._running.turns import Turns

import tritonops
from tritonops._testing import interpreter
from tritonops._tuning.workloads import parse


def job(name, rows=4, eps=1e-5):
    args = {"normalized_shape": [64], "weight": {"shape": [64]}, "eps": eps, "activation": "silu"}
    case = {"name": name, "op": "layer_norm", "input": {"shape": [rows, 64], "dtype": "float32"}, "args": args}
    return Job.of(parse(case))


def misbehaving(name, workload, build=implementations.build):
    """A case's name says which implementation goes wrong, and how."""
    function = build(name, workload)
    culprit, _, fault = workload.name.partition(" ")

    def call(**arguments):
        if fault == "dies":
            os._exit(3)
        if fault == "raises":
            raise ValueError("no luck")
        if fault == "is too large":
            raise torch.OutOfMemoryError
        return function(**arguments) + {"is wrong": 0.1, "rounds": 5e-5}[fault]

    return call if culprit == name else function


def uncompiled_plan(request, l2_bytes):
    config = str(request.candidates()[0])
    return Plan(config, "cache", "another", [], 1, *[request.bytes_moved()] * 3, 0)


class PretendMeter(Meter):
    device = torch.device("cpu")
    environment: ClassVar = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

    def __reduce__(self):
        return arrive, ()

    def describe(self):
        return Device("Pretend GPU", 1, 1 << 20, 1 << 40)

    def synchronize(self):
        pass

    def device_time(self, function, arguments, nbytes):
        return Time(2.0 if function is tritonops.layer_norm else 6.0, 0.1)

    def copy_time(self, nbytes):
        return Time(1.0, 0.1)

    def wall_time(self, function, arguments, device_us):
        return super().wall_time(dict, arguments, device_us)  # the interpreter is too slow for so many calls

    def extra_memory(self, function, arguments):
        return 0


def arrive():
    """Runs in each station, as it unpickles its meter."""
    interpreter.mend()
    implementations.build, station.plan_of = misbehaving, uncompiled_plan
    return PretendMeter()


def run(folder, jobs, rivals=("eager",), budget=math.inf):
    jobs = [job._replace(rivals=rivals) for job in jobs]
    benchmark.run(jobs, benchmark.Settings(folder, PretendMeter(), 1, budget), Console(file=io.StringIO()))
    return {case.name: case for case in storage.load(folder).cases}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("timed")


@pytest.fixture(scope="module")
def cases(folder):
    faults = ["tritonops is wrong", "tritonops rounds", "untuned is wrong", "tritonops dies", "tritonops is too large"]
    jobs = [job(name) for name in ("fine", *faults, "eager is wrong", "eager rounds", "eager raises")]
    return run(folder, [*jobs, job("all NaN", eps=-100)])


@pytest.mark.exhaustive
def test_a_right_case_has_every_figure_although_its_station_died_meanwhile(cases):
    case = cases["fine"]
    assert case.status == "ok"
    times = {name: taken.time.median for name, taken in case.measurements.items()}
    assert times == {"tritonops": 2, "untuned": 6, "eager": 6, "copy": 1}
    for name in ("tritonops", "eager"):
        taken = case.measurements[name]
        assert taken.error < taken.tolerance == 1e-5
        assert taken.wall_us > 0 and taken.first_call_s > 0 and taken.run


@pytest.mark.parametrize("name", ["tritonops is wrong", "tritonops rounds", "untuned is wrong"])
def test_a_wrong_result_gets_no_time(cases, name):
    assert cases[name].status == "wrong"
    assert "tolerance is 1e-05" in cases[name].reason
    assert not any(taken.time or taken.wall_us for taken in cases[name].measurements.values())


def test_a_crash_fails_its_own_case(cases):
    assert cases["tritonops dies"].status == "failed"
    assert "status 3" in cases["tritonops dies"].reason


def test_a_case_that_cannot_be_checked_is_not_right(cases):
    assert cases["all NaN"].status == "failed" and "every right value NaN" in cases["all NaN"].reason


def test_a_case_too_large_is_skipped(cases):
    assert (cases["tritonops is too large"].status, cases["tritonops is too large"].reason) == (
        "skipped",
        OUT_OF_MEMORY,
    )


@pytest.mark.parametrize(
    ("name", "status", "timed"),
    [("eager is wrong", "wrong", False), ("eager rounds", "rounded", True), ("eager raises", "failed", False)],
)
def test_a_rivals_fault_is_its_own(cases, name, status, timed):
    assert cases[name].status == "ok" and cases[name].time("tritonops")
    assert (cases[name].measurements["eager"].status, bool(cases[name].time("eager"))) == (status, timed)


def test_tracebacks_are_kept(cases, folder):
    assert "ValueError: no luck" in (folder / "errors.log").read_text()


@pytest.mark.exhaustive
def test_no_case_starts_after_the_budget(tmp_path):
    (case,) = run(tmp_path, [job("late")], budget=1e-9).values()
    assert (case.status, case.reason, case.measurements) == ("skipped", OUT_OF_BUDGET, {})


@pytest.mark.exhaustive
def test_a_run_that_is_cut_off_keeps_its_earlier_rounds_and_goes_on(tmp_path, monkeypatch):
    prepared, make_first_calls, clock = [], timed._make_first_calls, [0.0]

    def for_a_whole_round(case, limits):
        prepared.append((case.job.case.name, case.job.rivals))
        if len(prepared) == 2:
            raise KeyboardInterrupt
        clock[0] += timed._ROUND
        make_first_calls(case, limits)

    monkeypatch.setattr(timed, "_make_first_calls", for_a_whole_round)
    monkeypatch.setattr(timed, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    jobs = [job(name)._replace(rivals=("eager",)) for name in "ab"]
    settings, console = benchmark.Settings(tmp_path, PretendMeter(), 1, warm=True), Console(file=io.StringIO())
    with pytest.raises(KeyboardInterrupt):
        benchmark.run(jobs, settings, console)
    assert [case.status for case in storage.load(tmp_path).cases] == ["ok", "pending"]
    benchmark.run(jobs, settings, console, [storage.load(tmp_path)])
    # The pretended plan is a tuned one, which this process would not choose: so that case is timed again, alone.
    assert prepared[2:] == [("b", ("eager",)), ("a", ())]
    for case in storage.load(tmp_path).cases:
        assert case.time("eager") and case.time("tritonops") and case.measurements["tritonops"].first_call_s is None


@pytest.mark.exhaustive
def test_both_compile_modes_run(tmp_path):
    (case,) = run(tmp_path, [job("fine")], rivals=("compile", "max-autotune")).values()
    assert case.time("compile") and case.time("max-autotune"), case.measurements


def test_freezing_makes_constants_of_a_layers_parameters(monkeypatch):
    inputs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile(f, backend=lambda graph, given: inputs.append(len(given)) or graph)
    )
    args = {"weight": {"shape": [8, 4, 1, 1]}, "norm_mean": {"shape": [8]}, "norm_var": {"shape": [8]}, "norm_eps": 0.1}
    image = {"shape": [2, 4, 3, 3], "dtype": "float32"}
    workload = parse({"name": "a", "op": "conv2d", "input": image, "args": args})
    frozen, arguments = implementations.build("freezing", workload), workload.arguments(torch.device("cpu"))
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(frozen(**arguments), implementations.build("eager", workload)(**arguments))
    assert inputs == [1]
    with pytest.raises(NotApplicable, match="layers with a norm"):
        implementations.build("freezing", job("a").workload)


def test_compiling_afresh_never_meets_the_recompile_limit(monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, mode, **options: compile(f, backend=lambda g, _: graphs.append(g) or g, **options)
    )
    sizes = range(2, torch._dynamo.config.recompile_limit + 5)
    functions = [implementations.compiled(torch.neg, "default") for _ in sizes]
    for _ in range(2):
        for function, size in zip(functions, sizes, strict=True):
            function(input=torch.ones(size))
    assert len(graphs) == len(sizes)


def test_inductor_measures_only_while_it_holds_the_lock(tmp_path, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    def is_locked(*_, **__):
        try:
            with filelock.FileLock(tmp_path / "lock", timeout=0):
                return False
        except filelock.Timeout:
            return True

    for method in ("benchmark", "benchmark_gpu"):
        monkeypatch.setattr(benchmarker, method, is_locked)
    Turns(tmp_path / "lock").include_inductor()
    assert [benchmarker.benchmark(), benchmarker.benchmark_gpu(), benchmarker.benchmark()] == [True] * 3
    assert not is_locked()


@pytest.mark.parametrize("launcher", ["flag_gems.ops.batch_norm", "torch.nn.functional", None])
def test_a_rival_counts_only_if_its_own_package_launched_a_kernel(launcher):
    hook = triton.knobs.runtime.launch_enter_hook
    outcome = contextlib.nullcontext() if "gems" in str(launcher) else pytest.raises(NotApplicable, match="FlagGems")
    with outcome, implementations.requiring_own_kernels("flaggems"):
        if launcher:
            eval("hook(None)", {"__name__": launcher, "hook": hook})
    assert not hook.calls


def test_torch_compile_has_no_time_where_it_is_switched_off():
    function = implementations.compiled(torch.neg, "default")
    with torch.compiler.set_stance("force_eager"), pytest.raises(NotApplicable, match="switched off"):
        function(input=torch.ones(2))


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_on_a_real_gpu(tmp_path):
    assert main(["--filter", "^gn_sd15_cpg10$", "--rivals", "eager,compile", "--out", str(tmp_path)]) == 0
    (case,) = storage.load(tmp_path).cases
    assert all(case.time(name) for name in ("tritonops", "untuned", "eager", "compile", "copy"))


def test_a_run_keeps_the_timings_that_it_does_not_replace(tmp_path):
    timed = Measurement("ok", time=Time(1.0, 0.0))
    held = Case("held", "add", "elementwise", "add(...)", status="ok", measurements={"tritonops": timed})
    storage.save(Results(True, PretendMeter().describe(), "", {}, None, [held]), tmp_path / "results.json")
    run(tmp_path, [job("new")], budget=0)
    assert {case.name: case.time("tritonops") for case in storage.load(tmp_path).cases} == {
        "held": timed.time,
        "new": None,
    }
