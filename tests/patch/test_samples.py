"""Files that version 0.1.0 wrote, with torch 2.11, still load and run on the kernels. Never write them anew."""

from pathlib import Path

import pytest
import torch
from model_support import agree, calls
from support import DEVICE

import tritonops

pytestmark = pytest.mark.filterwarnings("error:tritonops")
SAMPLES = Path(__file__).parent / "samples"
MODEL = ["group_norm", "batch_norm", "layer_norm", "max_pool2d", "rms_norm", "layer_norm", "avg_pool2d"]


@pytest.fixture
def saved():
    with torch.no_grad():
        yield torch.load(SAMPLES / "patched-0.1.0.pt", map_location=DEVICE, weights_only=False)


def test_a_pickled_model(saved):
    model = saved["model"]
    with calls() as seen:
        agree(model(saved["input"]), saved["result"])
    assert seen == MODEL
    tritonops.unpatch(model)
    assert type(model[0]) is torch.nn.GroupNorm


def test_an_exported_program(saved):
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(torch.export.load(SAMPLES / "exported-0.1.0.pt2"), DEVICE)
    with calls() as seen:
        agree(program.module()(saved["input"]), saved["program's results"])
    assert seen == ["rms_norm", "layer_norm", *MODEL, "max_pool2d", "adaptive_avg_pool2d"]
