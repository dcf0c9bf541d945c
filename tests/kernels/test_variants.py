"""Each kernel stalls a request while it compiles, so a range of sizes may need only a few, and a number none."""

import random

import pytest
import torch
from support import call, channels_last

IMAGES = [(random.Random(i).randint(8, 256), random.Random(-i - 500).randint(8, 256)) for i in range(200)]


def empty(*shape, dtype=torch.half):
    return torch.empty(shape, dtype=dtype, device="meta")


def kernels(subjects):
    launches = [launch for subject in subjects for launch in subject.request().schedule().launches]
    return len({launch.specialization() for launch in launches})


RANGES = {
    "growing keys": lambda: (call("softmax", empty(1, 32, 1, n), -1) for n in range(1, 8193, 23)),
    "growing prompts": lambda: (call("softmax", empty(1, 32, n, n), -1) for n in range(1, 4097, 5)),
    "group norm": lambda: (call("group_norm", empty(2, 320, *size), 32, empty(320)) for size in IMAGES),
    "channels last": lambda: (call("group_norm", channels_last(empty(2, 320, *size)), 32) for size in IMAGES),
    "instance norm": lambda: (call("instance_norm", empty(8, 64, *size), weight=empty(64)) for size in IMAGES),
    "growing batches, quantized": lambda: (
        call("quantized_rms_norm", empty(n, 4096), block_size=128, scales_out=empty(32, n, dtype=torch.float).T)
        for n in range(1, 1025)
    ),
    "channel layer norm": lambda: (call("channel_layer_norm", empty(2, 96, *size)) for size in IMAGES),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RANGES)
def test_a_range_of_sizes_takes_at_most_32_kernels(name):
    assert 1 < kernels(RANGES[name]()) <= 32


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda x, n: call("mul", x, n),
        lambda x, n: call("add", x, n, activation=("clamp", -n, n)),
        lambda x, n: call("rms_norm", x, [8], x[0, 0], n, weight_offset=n, post_mul=x, post_mul_offset=n),
        lambda x, n: call("batch_norm", x, x[0, :, 0], x[1, :, 0], training=True, momentum=n),
        lambda x, n: call("gated_rms_norm", x, x, None, n, gate_activation=("leaky_relu", n)),
        lambda x, n: call("rotary_rms_norm", x, x, x, x, n, weight_offset=n),
        lambda x, n: call("quantized_rms_norm", x, x[0, 0], n, weight_offset=n, block_size=32),
        lambda x, n: call("normalize", x, 2 + n),
    ],
)
def test_no_value_of_a_number_takes_a_kernel(make, dtype):
    x = empty(4, 8, 8, dtype=dtype)
    assert kernels(make(x, n) for n in (1, 16, 0.3, 2.0**-30, 1e30)) == kernels([make(x, 0.7)])
