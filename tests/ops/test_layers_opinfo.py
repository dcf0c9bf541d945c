"""PyTorch's own samples and error inputs for the layers, against torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Call, assert_close, opinfos, run

import tritonops

NAMES = {f"nn.functional.{op}": op for op in ("local_response_norm", "linear", "conv2d")} | {"matmul": "matmul"}


@pytest.fixture(scope="module")
def infos():
    return {NAMES[info.name]: info for info in opinfos() if info.name in NAMES}


def widened(value):
    return value.double() if isinstance(value, torch.Tensor) else value


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", NAMES.values())
def test_samples(infos, op, dtype):
    samples = list(infos[op].sample_inputs(DEVICE, dtype))
    assert samples
    for sample in samples:
        # The samples reach 9, so sums of their products cancel from hundreds. The tolerance is for terms of order one.
        args = [a / 8 if isinstance(a, torch.Tensor) else a for a in (sample.input, *sample.args)]
        wanted = getattr(torch if op == "matmul" else F, op)(*map(widened, args), **sample.kwargs)
        assert_close(run(Call(op, tuple(args), sample.kwargs))[0], wanted)


def test_error_inputs(infos):
    errors = [(op, bad) for op, info in infos.items() if info.error_inputs_func for bad in info.error_inputs(DEVICE)]
    assert errors
    for op, bad in errors:
        sample = bad.sample_input
        if "padding='same' is not supported for strided" in bad.error_regex:
            continue  # a deliberate difference: "same" padding with a stride is accepted
        tensors = [a for a in (sample.input, *sample.args) if isinstance(a, torch.Tensor)]
        if all(t.is_floating_point() for t in tensors) and len({t.dtype for t in tensors}) > 1:
            continue  # a deliberate difference: parameters of another float dtype are accepted
        with pytest.raises(bad.error_type):
            getattr(tritonops, op)(sample.input, *sample.args, **sample.kwargs)
