"""The main job as a user runs it, without a GPU's help, and the contributors' GPU script."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

pytest.importorskip("rich")
pytest.importorskip("jinja2")
pytest.importorskip("matplotlib")

from tritonops.bench._cli import main
from tritonops.bench._results import storage
from tritonops.bench._results.records import Measurement, Plan
from tritonops.bench._running import benchmark, provenance, untimed

from tritonops._tuning.workloads import parse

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


@pytest.mark.exhaustive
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
    results = storage.load(folder)
    (case,) = results.cases
    assert (results.timed, case.status, case.plan.bytes_moved) == (False, "ok", 4096 * 512 * 2 * 2)
    assert [(kernel.load_bits, kernel.spill_bytes) for kernel in case.plan.kernels] == [(128, 0)]
    assert 0 < case.measurements["tritonops"].error < 8e-3
    assert not any(taken.time or taken.wall_us for taken in case.measurements.values())


def test_a_wrong_result_fails_the_run_and_the_rest_go_on(bench, tmp_path, monkeypatch):
    def run(jobs, *_):
        for job, status in zip(jobs, ["wrong", "ok"], strict=True):
            yield job.case.concluded({"tritonops": Measurement(status)})

    monkeypatch.setattr(untimed, "run", run)
    assert bench([ROWS, ROWS | {"name": "more"}]) == 1
    assert [case.status for case in storage.load(tmp_path / "out").cases] == ["wrong", "ok"]


def test_results_are_saved_after_every_case_and_survive_an_interrupt(bench, tmp_path, monkeypatch):
    seen = []

    def run(jobs, *_):
        yield jobs[0].case.concluded({"tritonops": Measurement("ok")})
        seen.extend(case.status for case in storage.load(tmp_path / "out").cases)
        raise KeyboardInterrupt

    monkeypatch.setattr(untimed, "run", run)
    assert bench([ROWS, ROWS | {"name": "more"}]) == 130
    assert seen == ["ok", "pending"]
    assert "1 right, 1 not reached" in (tmp_path / "out/summary.md").read_text()


def test_no_case_starts_after_the_budget(bench, tmp_path):
    assert bench([ROWS], "--budget", "1e-9") == 0
    assert [case.status for case in storage.load(tmp_path / "out").cases] == ["skipped"]


def test_a_filter_may_pick_points_of_a_sweep_alone(bench, monkeypatch):
    def run(jobs, *_):
        raise LookupError([job.case.name for job in jobs])

    monkeypatch.setattr(benchmark, "run", run)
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


@pytest.fixture
def two_at_a_time(monkeypatch):
    """Finishes two cases, and is then interrupted. Lists the names of those finished."""
    finished = []

    def run(jobs, *_):
        for job in jobs[:2]:
            finished.append(job.case.name)
            config = str(parse(ROWS).request(target=untimed.TARGET).candidates()[0])
            plan = Plan(config, "heuristic", config, [], 1, 1, 1, 1, 0)
            yield replace(job.case, plan=plan).concluded({"tritonops": Measurement("ok")})
        if jobs[2:]:
            raise KeyboardInterrupt

    monkeypatch.setattr(untimed, "run", run)
    return finished


def test_resuming_runs_each_case_once_although_the_folder_is_emptied(bench, two_at_a_time, tmp_path):
    cases = [ROWS | {"name": name} for name in "abcde"]
    assert bench(cases) == 130
    (tmp_path / "out").rename(tmp_path / "kept")
    assert [bench(cases, "--resume", str(tmp_path / "kept")) for _ in range(3)] == [130, 0, 0]
    assert two_at_a_time == list("abcde")
    assert [case.status for case in storage.load(tmp_path / "out").cases] == ["ok"] * 5


def test_resuming_leaves_out_the_results_of_another_device(bench, two_at_a_time, tmp_path, capsys):
    assert bench([ROWS]) == 0
    (tmp_path / "other.json").write_text((tmp_path / "out/results.json").read_text().replace("H100", "H900"))
    (tmp_path / "out/results.json").unlink()
    assert bench([ROWS], "--resume", str(tmp_path / "other.json")) == 0
    assert two_at_a_time == ["rows", "rows"]
    assert "left out: runs on different devices" in capsys.readouterr().out


def test_a_long_run_saves_a_bounded_number_of_times_and_loses_nothing(bench, tmp_path, monkeypatch):
    def run(jobs, *_):
        yield from (job.case.concluded({"tritonops": Measurement("ok")}) for job in jobs[:-1])
        raise KeyboardInterrupt

    saves = []
    monkeypatch.setattr(untimed, "run", run)
    monkeypatch.setattr(benchmark, "_MAX_SAVES", 3)
    monkeypatch.setattr(benchmark, "save", lambda *args: saves.append(storage.save(*args)))
    assert bench([ROWS | {"name": str(i)} for i in range(30)]) == 130
    assert len(saves) <= 3 + 2
    assert sum(case.status == "ok" for case in storage.load(tmp_path / "out").cases) == 29


def test_an_installed_copy_names_the_commit_of_its_clone_until_that_moves_on(tmp_path, monkeypatch):
    clone, site = tmp_path / "a clone", tmp_path / "site"
    for library in (clone / "tritonops", site / "tritonops", site / "tritonops/bench"):
        library.mkdir(parents=True)
        (library / "__init__.py").write_text("one = 1")
    (site / "tritonops-1.dist-info").mkdir()
    (site / "tritonops-1.dist-info/direct_url.json").write_text(json.dumps({"url": clone.as_uri(), "dir_info": {}}))
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(provenance, "LIBRARY", site / "tritonops")
    monkeypatch.delenv("TRITONOPS_COMMIT", raising=False)
    git = ["git", "-C", clone, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "One"], ["rev-parse", "HEAD"]):
        head = subprocess.run([*git, *command], check=True, capture_output=True, text=True).stdout
    assert provenance.commit() == head[:12]
    (clone / "tritonops/__init__.py").write_text("one = 2")
    assert provenance.commit() is None
