"""Files that earlier releases wrote, with torch 2.11, still load and run on the kernels. Never write them anew."""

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


def test_a_pickle_and_a_program_with_premises_gates_and_a_floor():
    """The second form of a pickle. The floored norm was an RMS norm then, and is verified anew."""
    from torch.export.passes import move_to_device_pass

    saved = torch.load(SAMPLES / "patched-gated.pt", map_location=DEVICE, weights_only=False)
    program = move_to_device_pass(torch.export.load(SAMPLES / "exported-gated.pt2"), DEVICE)
    with torch.no_grad(), calls() as seen:
        y = saved["model"](saved["input"])
        agree([y, saved["gated"](y, saved["gate"])], saved["results"])
        agree(program.module()(y, saved["gate"]), saved["results"][1])
    assert seen == ["group_norm", "batch_norm", "normalize", "avg_pool1d", "rms_norm", *["gated_rms_norm"] * 2]
