"""The main job as a user runs it, without a GPU's help, and the contributors' GPU script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("rich")
pytest.importorskip("jinja2")
pytest.importorskip("matplotlib")

from tritonops.bench import _results, _run, _untimed
from tritonops.bench._cli import main
from tritonops.bench._results import Measurement

SCRIPT = Path(__file__).parents[2] / "bench/gpu.sh"
ROWS = {"name": "rows", "op": "rms_norm", "input": {"shape": [4096, 512], "dtype": "bfloat16"}}
ROWS["args"] = {"normalized_shape": [512], "activation": "silu"}


@pytest.fixture
def bench(tmp_path):
    def run(cases, *options):
        (tmp_path / "calls.json").write_text(json.dumps(cases))
        return main(
            ["--untimed", "--workloads", str(tmp_path / "calls.json"), "--out", str(tmp_path / "out"), *options]
        )

    return run


def test_an_untimed_run_needs_nothing_set(tmp_path):
    (tmp_path / "calls.json").write_text(json.dumps([ROWS]), encoding="utf-16")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tritonops.bench", "--workloads", "calls.json"],
        cwd=tmp_path,
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Nothing was timed" in done.stdout
    folder = tmp_path / "tritonops-results"
    assert sorted(path.name for path in folder.iterdir()) == ["report.html", "results.json", "summary.md"]
    results = _results.load(folder)
    (case,) = results.cases
    assert (results.timed, case.status, case.plan.bytes_moved) == (False, "ok", 4096 * 512 * 2 * 2)
    assert [(kernel.load_bits, kernel.spill_bytes) for kernel in case.plan.kernels] == [(128, 0)]
    assert 0 < case.measurements["tritonops"].error < 8e-3
    assert not any(taken.time or taken.wall_us for taken in case.measurements.values())


def test_a_wrong_result_fails_the_run_and_the_rest_go_on(bench, tmp_path, monkeypatch):
    def run(jobs, *_):
        for job, status in zip(jobs, ["wrong", "ok"], strict=True):
            yield job.case.concluded({"tritonops": Measurement(status)})

    monkeypatch.setattr(_untimed, "run", run)
    assert bench([ROWS, ROWS | {"name": "more"}]) == 1
    assert [case.status for case in _results.load(tmp_path / "out").cases] == ["wrong", "ok"]


def test_results_are_saved_after_every_case_and_survive_an_interrupt(bench, tmp_path, monkeypatch):
    seen = []

    def run(jobs, *_):
        yield jobs[0].case.concluded({"tritonops": Measurement("ok")})
        seen.extend(case.status for case in _results.load(tmp_path / "out").cases)
        raise KeyboardInterrupt

    monkeypatch.setattr(_untimed, "run", run)
    assert bench([ROWS, ROWS | {"name": "more"}]) == 130
    assert seen == ["ok", "pending"]
    assert "1 right, 1 not reached" in (tmp_path / "out/summary.md").read_text()


def test_no_case_starts_after_the_budget(bench, tmp_path):
    assert bench([ROWS], "--budget", "1e-9") == 0
    assert [case.status for case in _results.load(tmp_path / "out").cases] == ["skipped"]


def test_a_filter_may_pick_points_of_a_sweep_alone(bench, monkeypatch):
    def run(jobs, *_):
        raise LookupError([job.case.name for job in jobs])

    monkeypatch.setattr(_run, "run", run)
    with pytest.raises(LookupError, match=r"\['sweep_rows_64'\]"):
        bench([ROWS], "--sweeps", "--filter", "rows_64$")


@pytest.mark.parametrize(
    ("cases", "options", "said"),
    [
        ([ROWS | {"input": {"shape": [4, 512], "dtype": "half"}}], [], "case 'rows': input.dtype"),
        ([ROWS | {"input": {"shape": [0, 512], "dtype": "float16"}}], [], "case 'rows': input.shape"),
        ([ROWS], ["--filter", "columns"], "no case's name matches"),
        ([ROWS | {"name": str(i)} for i in range(2001)], [], "at most 2000 cases"),
    ],
)
def test_bad_workloads_are_refused_before_anything_is_written(bench, tmp_path, capsys, cases, options, said):
    assert bench(cases, *options) == 2
    assert said in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", ["--filter=(", "--budget=0", "--budget=nan", "--jobs=1.5", "--rivals=eager,jax"])
def test_bad_options_are_named(bench, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        bench([ROWS], option)
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


def test_a_file_in_place_of_the_folder_is_named(bench, tmp_path, capsys):
    (tmp_path / "out").touch()
    assert bench([ROWS]) == 2
    assert f"{tmp_path / 'out'}: File exists" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_gpu_script_merges_a_second_stage_into_the_first(tmp_path):
    for name in ("ln_gpt2_decode", "rms_qwen3_k_decode"):
        command = [SCRIPT, "--rehearse", "out", "bench", "--filter", name]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, check=True)
    assert [case.name for case in _results.load(tmp_path / "out").cases] == ["ln_gpt2_decode", "rms_qwen3_k_decode"]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "log.txt",
        "report.html",
        "results.json",
        "summary.md",
    }


def test_the_gpu_script_refuses_an_unknown_stage(tmp_path):
    done = subprocess.run([SCRIPT, tmp_path / "out", "benchmarks"], capture_output=True, text=True)
    assert done.returncode == 2 and "usage" in done.stderr
    assert not (tmp_path / "out").exists()
