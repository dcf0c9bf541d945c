"""The small networks match PyTorch."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("timm")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "small_networks.py"))


@pytest.mark.exhaustive
def test_both_networks_match_pytorch(example, capsys):
    assert example["main"]() == 0
    assert capsys.readouterr().out.count("probabilities differ") == 2
