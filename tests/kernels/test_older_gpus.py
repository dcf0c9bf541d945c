"""GPUs before Hopper, which have less shared memory."""

from types import SimpleNamespace

import pytest
import torch
from support import call

from tritonops._core import target
from tritonops._tuning.compiler import Compiler


@pytest.fixture(scope="module")
def compiler():
    with Compiler(jobs=1) as pool:
        yield pool


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "dtype"), [("a10", torch.float32), ("a100", torch.float64), ("t4", torch.float32)])
def test_a_split_with_wide_operands_fits(compiler, gpu, dtype):
    x, wide = (torch.empty(16, 2**20, dtype=each, device="meta") for each in (torch.half, dtype))
    subject, gpu = call("rms_norm", x, (2**20,), pre_add=wide, pre_mul=wide, pre_bias=wide), target.TARGETS[gpu]
    first_pass = subject.request(gpu).schedule().launches[0]
    assert compiler.submit(first_pass, gpu).result().shared_memory <= gpu.shared_memory


def test_a_gpu_before_turing_is_refused(monkeypatch):
    monkeypatch.setattr(target, "INTERPRETING", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="V100", major=7, minor=0))
    with pytest.raises(NotImplementedError, match=r"7\.5 \(Turing\) or newer, but V100 has 7\.0"):
        target.target_of.__wrapped__(torch.device("cuda", 0))
