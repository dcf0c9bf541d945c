"""tools/gpu.sh, in a copy of the checkout."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("rich")

from tritonops.bench._results import storage
from tritonops.bench._results.records import Case, Device, Results
from tuning_support import entry_for, workload

from tritonops._configs.table import Table

ROOT = Path(__file__).parents[2]
keep = runpy.run_path(str(ROOT / "tools/keep.py"))["keep"]


def script(*arguments, root=ROOT, **environment):
    environment = os.environ | {"PYTHON": sys.executable} | environment
    return subprocess.run([root / "tools/gpu.sh", *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [["benchmarks"], ["part1", "--filter", "a"]])
def test_what_it_does_not_know_is_refused(tmp_path, arguments):
    done = script(tmp_path / "out", *arguments)
    assert done.returncode == 2 and "usage" in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_sanitizer_that_refuses_the_device_is_a_skip_with_its_reason(tmp_path):
    for tool in ("nvidia-smi", "compute-sanitizer"):
        (tmp_path / tool).write_text("#!/bin/sh\necho '========= Error: Device not supported'\nexit 1\n")
        (tmp_path / tool).chmod(0o755)
    done = script(tmp_path / "out", "sanitize", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.returncode == 0
    assert "skipped" in done.stdout and "Device not supported" in done.stdout


def test_keeping_adds_to_what_the_checkout_has(tmp_path):
    for width in (256, 512):
        case = Case(str(width), "add", "elementwise", "add(...)")
        storage.save(
            Results(True, Device("A GPU", 1, 1), "2030-01-07T09:00Z", {}, None, [case]), tmp_path / "results.json"
        )
        entry = replace(entry_for(workload(shape=(8, width)).request()), name=str(width))
        Table("A GPU", [entry]).write(tmp_path / "tuned.json")
        rows = [{"model": f"m{width}", "median_ms": 1}, {"model": "m256", "status": "skipped"}][: width // 256]
        (tmp_path / "models.json").write_text(json.dumps({"device": "A GPU", "layout": "contiguous", "results": rows}))
        results, table, model = keep(tmp_path, tmp_path / "checkout")
    assert results == tmp_path / "checkout/bench/results/a-gpu/results.json"
    assert table == tmp_path / "checkout/tritonops/_configs/tables/a-gpu.json"
    assert [case.name for case in storage.load(results).cases] == ["256", "512"]
    assert [entry.name for entry in Table.read(table).entries.values()] == ["256", "512"]
    assert "median_ms" in model.with_name("m256-contiguous.json").read_text()


@pytest.mark.exhaustive
def test_a_second_command_goes_on_from_what_was_kept_of_the_first(tmp_path):
    root = tmp_path / "checkout"
    for folder in ("tritonops", "bench", "autotune", "tools"):
        shutil.copytree(ROOT / folder, root / folder)
    shutil.copy(ROOT / "pyproject.toml", root)
    for out, names in (("first", "ln_gpt2_decode"), ("second", "ln_gpt2_decode|rms_qwen3_k_decode")):
        done = script("--rehearse", tmp_path / out, "bench", "--filter", names, root=root)
        assert done.returncode == script(tmp_path / out, "keep", root=root).returncode == 0, done.stdout
    assert "1 of 2 cases are left to run" in done.stdout
    assert [case.status for case in storage.load(root / "bench/results/untimed").cases] == ["ok", "ok"]
