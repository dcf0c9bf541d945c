"""In-place calls on tiles so small that several warps hold copies of an element. Only compiled kernels have warps."""

import pytest
import torch
from support import call, channels_last, check, randn, sliced

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "transposed": lambda: randn(33, 5).T,
    "narrow and transposed": lambda: randn(6, 3).T,
    "one row": lambda: randn(1, 12),
    "sliced": lambda: sliced(randn(3, 34, dtype=torch.half)),
}
ROWS = {
    "sum in the input": lambda x, r: call("rms_norm", x, x.shape[-1:], pre_add=r, sum_out=x),
    "sum in the residual": lambda x, r: call("layer_norm", r, x.shape[-1:], pre_add=x, sum_out=x, post_add=x),
    "both": lambda x, r: call("layer_norm", x, x.shape[-1:], pre_add=r, sum_out=r, out=x),
    "quantized": lambda x, r: call("quantized_rms_norm", x, pre_add=r, sum_out=x),
    "gated": lambda x, r: call("gated_rms_norm", x, r, out=x),
    "rotary": lambda x, r: call("rotary_rms_norm", x, None, r[:, :2], r[:, 2:4], rotary_dim=4, out=x),
    "given statistics": lambda x, r: call("standardize", x, r[0], pre_add=r, sum_out=x),
    "elementwise": lambda x, r: call("add", x, r, out=x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ROWS)
def test_rows(form, layout):
    x = LAYOUTS[layout]()
    check(ROWS[form](x, randn(*x.shape, dtype=x.dtype)))


@pytest.mark.parametrize("op", ["group_norm", "instance_norm", "batch_norm"])
def test_images_with_each_algorithm(op):
    x, statistics = channels_last(randn(2, 4, 9, 9)), (randn(4), randn(4).abs())
    args = {"group_norm": (2,), "instance_norm": statistics, "batch_norm": (*statistics, None, None, True)}[op]
    subject = call(op, x, *args, pre_add=randn(2, 4, 9, 9), sum_out=x)
    for config in {config.algorithm: config for config in subject.copy().request().candidates()}.values():
        check(subject, config)
