"""With dependent launch on, a kernel touches no memory before it has waited for the one before it."""

import re
from dataclasses import replace

import pytest
import torch
from support import call, channels_last

from tritonops._core.target import TARGETS
from tritonops._tuning.compiler import Compiler

TARGET = replace(TARGETS["h100"], dependent_launch=True)


def empty(*shape):
    return torch.empty(shape, dtype=torch.half, device="meta")


CALLS = {
    "merged in the second pass": call("group_norm", empty(1, 64, 128, 128), 4),
    "merged in a launch": call("batch_norm", channels_last(empty(8, 64, 64, 64)), None, None, training=True),
    "the sum handed on": call("group_norm", empty(1, 64, 128, 128), 4, pre_add=empty(1, 64, 128, 128), return_sum=True),
}


@pytest.fixture(scope="module")
def compiler():
    with Compiler(jobs=1) as pool:
        yield pool


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
def test_every_launch_of_a_split_waits_first(compiler, name):
    launches = CALLS[name].request(TARGET).schedule().launches
    assert len(launches) > 1
    for launch in launches:
        listing = compiler.submit(launch, TARGET).result().listing
        assert re.search(r"ACQBULK|LDG|STG", listing)[0] == "ACQBULK", launch.name  # which is `griddepcontrol.wait`
