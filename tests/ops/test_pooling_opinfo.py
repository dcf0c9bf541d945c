"""PyTorch's own samples and error inputs for the pooling ops, with torch as the oracle."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, call, listed, opinfos, run

import tritonops

# OpInfo has no Lp pooling.
NAMES = [name for name in tritonops.__all__ if "pool" in name and hasattr(F, name) and "lp_" not in name]


@pytest.fixture(scope="module")
def infos():
    return {info.name.removeprefix("nn.functional."): info for info in opinfos()}


def samples(info, dtype, most):
    found = [call(info.name.split(".")[-1], s.input, *s.args, **s.kwargs) for s in info.sample_inputs("cpu", dtype)]
    return found if len(found) <= most else random.Random(0).sample(found, most)


def judge(subject, results):
    x, *args = subject.args
    wanted = listed(getattr(F, subject.op)(x.double(), *args, **subject.kwargs))
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("name", NAMES)
def test_samples_on_the_cpu_path(infos, name):
    for subject in samples(infos[name], torch.float32, 300):
        judge(subject, listed(subject.request().run_reference()))


@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.float32, 4), pytest.param(torch.float16, 40, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("name", NAMES)
def test_samples(infos, name, dtype, most):
    for subject in samples(infos[name], dtype, most):
        judge(subject, run(subject.copy()))


@pytest.mark.parametrize("name", [name for name in NAMES if "unpool" not in name])
def test_error_inputs(infos, name):
    errors = list(infos[name].error_inputs(DEVICE))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=name):
            getattr(tritonops, name)(sample.input, *sample.args, **sample.kwargs)
