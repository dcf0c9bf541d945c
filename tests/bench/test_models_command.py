"""`tritonops-bench models`, without a GPU's help."""

import json

import pytest

pytest.importorskip("rich")
pytest.importorskip("jinja2")
pytest.importorskip("matplotlib")

from tritonops.bench._cli import main


@pytest.fixture
def models(tmp_path):
    def run(*options):
        assert main(["models", "--untimed", "--out", str(tmp_path / "out"), *options]) == 0
        return {row["variant"]: row for row in json.loads((tmp_path / "out/models.json").read_text())["results"]}

    return run


def test_a_small_version_runs_the_kernels_and_nothing_is_timed(models, capsys):
    rows = models("--model", "vae_decoder")
    assert not any("median_ms" in row for row in rows.values())
    assert rows["patched"]["swapped"] == {"group_norm": 10}
    assert sum(count for chain, count in rows["backend"]["swapped"].items() if "group_norm + silu" in chain) == 9
    assert "Nothing was timed" in capsys.readouterr().out


def test_nothing_starts_after_the_budget(models):
    assert {row["status"] for row in models("--budget", "1e-9").values()} == {"skipped"}
