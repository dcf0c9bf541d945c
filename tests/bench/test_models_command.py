"""`tritonops-bench models`, without a GPU's help."""

import json
import math
from unittest import mock

import pytest
import torch

pytest.importorskip("rich")
pytest.importorskip("jinja2")
pytest.importorskip("matplotlib")

from tritonops.bench._cli import main
from tritonops.bench._models import command, forecast, subjects, variants

MINE = """
import torch

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.GroupNorm(4, 16)

    def forward(self, x, *, floor):
        return {"y": torch.nn.functional.silu(self.norm(x.add_(1))), "more": [x.clamp(min=floor), None]}

def build():
    return Block(), (torch.randn(2, 16, 8, 8),), {"floor": 0.5}
"""


@pytest.fixture
def models(tmp_path):
    def run(*options):
        assert main(["models", "--untimed", "--out", str(tmp_path / "out"), *options]) == 0
        return {row["variant"]: row for row in json.loads((tmp_path / "out/models.json").read_text())["results"]}

    return run


@pytest.mark.exhaustive
def test_a_small_version_runs_the_kernels_and_nothing_is_timed(models, capsys):
    rows = models("--model", "vae_decoder")
    assert not any("median_ms" in row for row in rows.values())
    assert rows["patched"]["swapped"] == {"group_norm": 10}
    assert sum(count for chain, count in rows["backend"]["swapped"].items() if "group_norm + silu" in chain) == 9
    taken = rows["backend, at full size"]["swapped"]
    assert sum(count for chain, count in taken.items() if "group_norm + silu" in chain) == 29
    assert "Nothing was timed" in capsys.readouterr().out


def test_nothing_starts_after_the_budget(models):
    assert {row["status"] for row in models("--budget", "1e-9").values()} == {"skipped"}


@pytest.mark.parametrize(
    ("name", "mode", "is_ours"),
    [
        (variants.COMPILED, None, False),
        (variants.BACKEND, None, True),
        (variants.AUTOTUNED, "max-autotune-no-cudagraphs", False),
        (variants.MEASURED, "max-autotune-no-cudagraphs", True),
    ],
)
def test_each_backend_has_a_rival_that_is_compiled_in_the_same_mode(monkeypatch, name, mode, is_ours):
    monkeypatch.setattr(torch, "compile", lambda model, **options: options)
    options, report = variants._variant(name, torch.nn.LayerNorm(4), timed=True)
    assert options["mode"] == mode
    assert ("backend" in options and options["backend"].report is report) == is_ours


def test_timings_survive_a_run_that_does_not_replace_them(tmp_path, monkeypatch, capsys):
    row = {"model": "vae_decoder", "variant": "eager", "status": "ok", "median_ms": 2.0}
    earlier = {"device": "A GPU", "layout": "channels_last", "started": "2030-01-07T09:00Z", "results": [row]}
    (path := tmp_path / "models.json").write_text(json.dumps(earlier))
    arguments = ["models", "vae_decoder", "--out", str(tmp_path), "--budget", "1e-9"]
    assert main([*arguments, "--untimed"]) == 2 and "A GPU" in capsys.readouterr().err
    assert json.loads(path.read_text()) == earlier
    run = command.this_run()
    monkeypatch.setattr(command, "this_run", lambda: run)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A GPU")
    assert main(arguments) == 0
    rows = json.loads(path.read_text())["results"]
    assert [found for found in rows if found["variant"] == "eager"] == [row | {"run": earlier["started"]}]


@pytest.mark.exhaustive
def test_a_users_model_in_the_current_folder(models, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/blocks.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    rows = models("mine.blocks:build")
    assert {(row["status"], row["input"]) for row in rows.values()} == {("ok", "[2, 16, 8, 8] float32")}
    assert (rows["eager"]["launches"], rows["patched"]["launches"]) == (0, 1)
    assert rows["patched"]["bytes_moved"] == 4 * (2 * 2 * 16 * 8 * 8 + 2 * 16)
    assert [reason.startswith("group_norm: Inductor") for reason in rows["backend"]["left"]] == [True]


def test_what_a_gpu_would_fuse_is_listed_without_one():
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 128, 1), torch.nn.GroupNorm(32, 128), torch.nn.SiLU())
    model.append(torch.nn.Conv2d(128, 1, 1))
    with torch.no_grad(), mock.patch("tritonops._fusion.settings.runs_kernels", return_value=False):
        backend = forecast.AsOnGpu()
        backend.compiler = lambda graph, inputs: lambda *inputs: [torch.empty(0)]  # nothing is run
        torch.compile(model, backend=backend)(torch.empty(16, 1, 32, 32))
    assert [entry.kind for entry in backend.report.swapped] == ["group_norm + silu"]


def test_a_function_that_returns_no_model_is_refused(tmp_path, capsys):
    assert main(["models", "--untimed", "--model", "os:getcwd", "--out", str(tmp_path)]) == 2
    assert "os:getcwd: TypeError: it must return a torch.nn.Module and its inputs" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["resnet51", "mine.py", "mine:", "a/b.py:build", "a:b:c"])
def test_a_name_that_is_neither_is_refused(name, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["models", name])
    assert "package.module:function" in capsys.readouterr().err


@pytest.mark.parametrize("layout", [None, "channels_last"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {"input": x}])
def test_inputs_in_any_form_keep_their_layout_unless_told(monkeypatch, wrap, layout):
    made = torch.nn.Conv2d(2, 2, 3), wrap(torch.ones(1, 2, 4, 4))
    monkeypatch.setattr(math, "made", lambda: made, raising=False)
    subject = subjects.load("math:made", layout, on_gpu=False)
    (result,) = subject.results()
    assert result.is_contiguous() == subject.model.weight.is_contiguous() == (layout is None)


@pytest.mark.parametrize(
    ("got", "error"), [([4, -math.inf], 0), ([5, -math.inf], 0.25), ([math.nan, -math.inf], math.inf), ([4], math.inf)]
)
def test_every_result_counts_in_the_error(got, error):
    wanted = [torch.zeros(2), torch.tensor([4, -math.inf])]
    assert variants._error([torch.zeros(2), torch.tensor(got).float()], wanted) == error
