"""`tritonops-tune`, as it is typed."""

# ruff: noqa: F811  (imported fixtures)

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tritonops.autotune._cli import main
from tuning_support import HERE, TARGET, Clock, cache_dir, case, clock, entry_for, workload  # noqa: F401

from tritonops._configs import store
from tritonops._configs.table import Table
from tritonops._runtime.planning import Request
from tritonops._tuning import search as _search
from tritonops._tuning import workloads

pytestmark = pytest.mark.usefixtures("cache_dir")


@pytest.fixture
def tune(capsys):
    def run(*argv, status=0):
        assert main([str(word) for word in argv]) == status
        captured = capsys.readouterr()
        return captured.err if status in (2, 130) else captured.out

    return run


@pytest.fixture
def calls(tmp_path, monkeypatch):
    every = Request.candidates
    monkeypatch.setattr(Request, "candidates", lambda request: every(request)[:3])
    path = tmp_path / "calls.json"
    path.write_text(json.dumps([case(shape=(8, 256 << i), name=name) for i, name in enumerate("abc")]))
    return path


def stored():
    return sorted(entry.name for entry in store.read(TARGET.name).entries.values())


def before_each_search(monkeypatch, action):
    measure = _search.Tuner.measure

    def hooked(tuner, search, *args, **kwargs):
        action(search)
        measure(tuner, search, *args, **kwargs)

    monkeypatch.setattr(_search.Tuner, "measure", hooked)


def test_run_compares_saves_logs_and_does_not_repeat_itself(clock, tune, calls, tmp_path):
    output = tune("run", "--workloads", calls, "--filter", "a|b", "--log", tmp_path / "log")
    assert "[2/2] b  heuristic    10.00 us, winner     5.00 us, 2.00x  resident(" in output
    assert stored() == ["a", "b"]
    first, _ = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (first["name"], first["bytes"], first["copy_us"]) == ("a", 2 * 8 * 256 * 4, 20.0)
    logged = [(candidate["verdict"], candidate["us"], candidate["registers"]) for candidate in first["candidates"]]
    assert logged == [("timed", 10.0, 32), ("timed", 5.0, 32), ("slow", 20.0, 32)]
    assert "Tuning 1 case on" in tune("run", "--workloads", calls)
    assert "Tuning 0 cases on" in tune("run", "--workloads", calls)
    assert "Tuning 1 case on" in tune("run", "--workloads", calls, "--filter", "c", "--retune")


def test_a_rerun_goes_on_after_ctrl_c(clock, tune, calls, tmp_path, monkeypatch):
    def interrupt(search):
        if search.workload.name == "b":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        before_each_search(patch, interrupt)
        assert "interrupted" in tune("run", "--workloads", calls, "--export", tmp_path / "export", status=130)
    assert stored() == [entry.name for entry in Table.read(tmp_path / "export").entries.values()] == ["a"]
    assert "Tuning 2 cases on" in tune("run", "--workloads", calls)
    assert stored() == ["a", "b", "c"]


def test_the_budget_ends_the_run_between_cases(clock, tune, calls, monkeypatch):
    hours = []
    monkeypatch.setattr(time, "monotonic", lambda: 3600.0 * len(hours))
    before_each_search(monkeypatch, hours.append)
    assert "The budget ran out with 1 case left" in tune("run", "--workloads", calls, "--budget", 4000)
    assert stored() == ["a", "b"]


def test_a_failed_case_is_reported_and_the_rest_go_on(clock, tune, calls, monkeypatch):
    made = []

    def short_of_memory(self, device, nbytes):
        made.append(nbytes)
        self.prepared = iter(range(100))
        if len(made) == 1:
            raise MemoryError("out of memory")

    monkeypatch.setattr(Clock, "__init__", short_of_memory)
    assert "a  FAILED: MemoryError: out of memory" in tune("run", "--workloads", calls, status=1)
    assert stored() == ["b", "c"]


def test_a_single_call_by_flags(clock, tune, calls):
    flags = "--op group_norm --shape 2,8,4,4 --channels-last --arg num_groups=2 --tensor weight=8"
    tune("run", *flags.split(), "--arg", "activation=leaky_relu,0.2", "--dtype", "float32")
    tune("run", *"--op rms_norm --shape 8,256 --arg normalized_shape=256".split())
    shown = tune("show")
    assert "group_norm(input=float32 order 2.3.1, num_groups=2, weight=float32, activation=leaky_relu)" in shown
    assert "rms_norm_8x256: heuristic    10.00 us, winner     5.00 us" in shown


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("run --filter ln_", "tuning needs a GPU"),
        ("run --filter (", "not a regular expression"),
        ("run --filter ^$", "no case's name matches"),
        ("run --filter ln_ --target a100", "--target needs --dry-run"),
        ("run --workloads missing.json", "missing.json: No such file"),
        ("run --shape 2,3", "needs --op"),
        ("run --op softmax --shape 2 --arg dim=0 --arg dim=-1", "'dim' is given twice"),
        ("run --op softmax", "needs --shape"),
        ("run --op nope --shape 2", "op must be the name of a tritonops op, got 'nope'"),
        ("run --op group_norm --shape 2,6", "args.num_groups is missing"),
        ("run --dry-run --filter ln_ --log missing/log", "missing/log: No such file"),
        ("export table.json", "holds no entries"),
        ("import missing.json", "missing.json: No such file"),
    ],
)
def test_refusals_are_one_line(tune, monkeypatch, tmp_path, argv, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_search, "can_measure", lambda device: False)
    (line,) = tune(*argv.split(), status=2).splitlines()
    assert message in line


def test_run_refuses_a_damaged_cache_before_measuring(clock, tune, calls, cache_dir, monkeypatch):
    cache_dir.mkdir()
    store.path_of(TARGET.name).write_text("{")
    before_each_search(monkeypatch, pytest.fail)
    assert "not valid JSON" in tune("run", "--workloads", calls, status=2)
    assert store.path_of(TARGET.name).read_text() == "{"


def test_export_clear_and_import(tune, cache_dir, tmp_path):
    request = workload().request(target=TARGET)
    entry = entry_for(request)
    for device in (TARGET.name, "Other GPU"):
        store.add(device, [entry])
    (cache_dir / "calls.json").write_text("[]")
    assert "choose with --device" in tune("export", tmp_path / "table.json", status=2)
    assert "Exported 1 entry" in tune("export", tmp_path / "table.json", "--device", TARGET.name)
    tune("clear", "--device", "other")
    assert store.paths() == [store.path_of(TARGET.name)]
    tune("clear")
    assert (request.choice().source, (cache_dir / "calls.json").exists()) == ("heuristic", True)
    assert "holds no entries" in tune("show")

    store.add(TARGET.name, [entry_for(workload(shape=(8, 512)).request(), name="mine")])
    assert "Imported 1 entry" in tune("import", tmp_path / "table.json")
    assert (request.choice().config, stored()) == (entry.config, ["made up", "mine"])


def test_clear_deletes_only_the_model_that_is_named(tune):
    models = ["NVIDIA A10", "NVIDIA A10G", "NVIDIA A100-PCIE-40GB", "NVIDIA A100-SXM4-80GB"]
    for model in models:
        store.add(model, [entry_for(workload().request())])
    assert "nvidia-a100-pcie-40gb, nvidia-a100-sxm4-80gb" in tune("clear", "--device", "A100", status=2)
    for nameless in ("?", ""):
        with pytest.raises(SystemExit, match="2"):
            tune("clear", "--device", nameless)
    for _ in range(2):
        tune("clear", "--device", "A10")
    assert store.paths() == sorted(map(store.path_of, models[1:]))


def test_run_adds_to_an_export_and_overwrites_nothing_else(clock, tune, calls, tmp_path):
    Table(TARGET.name, [entry_for(workload(shape=(8, 64)).request(), name="mine")]).write(path := tmp_path / "export")
    tune("run", "--workloads", calls, "--filter", "a", "--export", path)
    assert {entry.name for entry in Table.read(path).entries.values()} == {"a", "mine"}
    assert "not a tuning table" in tune("run", "--workloads", calls, "--export", calls, status=2)


def test_a_case_that_cannot_be_checked_is_not_tuned(clock, tune):
    flags = "--op rms_norm --shape 8,256 --arg normalized_shape=256 --arg eps=-100"
    assert "every right value NaN" in tune("run", *flags.split(), status=1)


def test_import_refuses_a_workload_file(tune):
    assert "not a tuning table" in tune("import", workloads.SHIPPED, status=2)
    assert not store.paths()


@pytest.mark.exhaustive
def test_a_dry_run_compiles_for_real_and_stores_nothing(tune, calls, cache_dir):
    output = tune("run", "--dry-run", "--target", "a100", "--jobs", 1, "--workloads", calls, "--filter", "a")
    assert "for NVIDIA A100" in output and "3 candidates (kept: 3)" in output and "nothing was timed" in output
    assert output.count(" registers  resident(") == 3
    assert not cache_dir.exists()


SCRIPT = """
import torch, tritonops, tuning_support
from tritonops._runtime import planning as _planning
from tritonops._tuning import search as _search

_search.can_measure, _search.Stopwatch = lambda device: True, tuning_support.Clock
every = _planning.Request.candidates
_planning.Request.candidates = lambda request: every(request)[:2]
print("started")
with tritonops.tuning():
    tritonops.layer_norm(torch.randn(8, 256, device=tuning_support.HERE), (256,))
"""


@pytest.mark.exhaustive
def test_a_winner_found_by_an_unguarded_script_changes_another_processs_plan(tmp_path):
    """With real compiling and measuring processes, which must not run the script again."""
    request = workload().request(target=TARGET)
    assert request.choice().source == "heuristic"
    (tmp_path / "script.py").write_text(SCRIPT)
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
    assert request.choice() == (request.candidates()[1], "tuning cache (measured on layer_norm_8x256)"), done.stderr


@pytest.mark.gpu
def test_tuning_on_a_gpu(tune, calls, tmp_path):
    tune("run", "--workloads", calls, "--filter", "a", "--jobs", 2, "--log", tmp_path / "log")
    logged = json.loads((tmp_path / "log").read_text())
    assert logged["copy_us"] > 0 and all(candidate["us"] > 0 for candidate in logged["candidates"])
    assert workload().request(HERE).choice().source.startswith("tuning cache")
