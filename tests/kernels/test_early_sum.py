"""A split whose first pass stores the sum, which its second then reads in place of the input and the residual."""

import pytest
import torch
from support import call, channels_last, check, randn

HALF = torch.float16


def summed(op, x, *args, **kwargs):
    return call(op, x, *args, **{"pre_add": torch.randn_like(x), "return_sum": True} | kwargs)


def image():
    return channels_last(randn(2, 24, 19, 21, dtype=HALF))


# With how many tensors of the input's size are read twice.
CALLS = {
    "channels-last": (1, lambda: summed("group_norm", image(), 4, pre_bias=randn(24, 1, 1), activation="silu")),
    "odd planes": (1, lambda: summed("instance_norm", randn(1, 3, 67, 69), pre_mul=randn(3, 1, 1))),
    "running statistics": (1, lambda: summed("batch_norm", image(), randn(24), torch.ones(24), training=True)),
    "both in place": (1, lambda: summed("group_norm", x := image(), 4, pre_add=(r := image()), sum_out=r, out=x)),
    "sum over the input": (1, lambda: summed("group_norm", x := image(), 4, sum_out=x)),
    "sum over a later operand": (2, lambda: summed("group_norm", x := image(), 4, sum_out=x, post_add=x)),
    "wider sum": (3, lambda: summed("group_norm", image(), 4, pre_add=image().float())),
    "sum of another layout": (2, lambda: summed("group_norm", image(), 4, sum_out=image().contiguous())),
}


def split(request):
    return next(config for config in request.candidates() if config.algorithm == "split")


@pytest.mark.parametrize("fuse", [0, 1])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_reads(name, fuse):
    rereads, make = CALLS[name]
    subject = make()
    request = subject.copy().request()
    config = split(request).but(fuse=fuse)
    check(subject, config, twice=True)
    assert request.schedule(config).reread_bytes // subject.args[0].nbytes == rereads
