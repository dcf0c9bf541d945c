"""PyTorch's own samples and error inputs, against torch.nn.functional in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Call, assert_close, opinfos, run

import tritonops

NAMES = {f"nn.functional.{op}": op for op in ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm")}
NAMES |= {"nn.functional.normalize": "normalize", "softmax": "softmax"}


@pytest.fixture(scope="module")
def infos():
    return {NAMES[info.name]: info for info in opinfos() if info.name in NAMES}


def as_call(op, sample):
    return Call(op, (sample.input, *sample.args), sample.kwargs)


def widened(value):
    return value.double() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", NAMES.values())
def test_samples(infos, op, dtype):
    samples = [as_call(op, sample) for sample in infos[op].sample_inputs(DEVICE, dtype)]
    assert samples
    for subject in samples:
        args, kwargs = [widened(a) for a in subject.args], {k: widened(v) for k, v in subject.kwargs.items()}
        default_eps = op == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None  # it depends on the dtype
        try:
            wanted = getattr(F, op)(*args, **kwargs | ({"eps": torch.finfo(torch.float32).eps} if default_eps else {}))
        except (ValueError, RuntimeError) as refusal:  # some samples are for the ATen op, which checks less
            with pytest.raises(type(refusal)):
                subject()
            continue
        assert_close(run(subject)[0], wanted)
        for ours, theirs in zip((*subject.args, *subject.kwargs.values()), (*args, *kwargs.values()), strict=True):
            if isinstance(ours, torch.Tensor):
                assert_close(ours, theirs)


def test_error_inputs(infos):
    errors = [(op, bad) for op, info in infos.items() if info.error_inputs_func for bad in info.error_inputs(DEVICE)]
    assert errors
    for op, bad in errors:
        sample = bad.sample_input
        with pytest.raises(bad.error_type):
            getattr(tritonops, op)(sample.input, *sample.args, **sample.kwargs)
