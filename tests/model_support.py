"""What the tests of whole models share."""

import contextlib

import torch
from support import DEVICE
from torch.utils._pytree import tree_leaves

from tritonops._runtime.observers import observing
from tritonops._testing import interpreter

# For each of torch's modules: arguments, keywords, and an input's shape.
STOCK = {
    "LayerNorm": (((4, 6),), {"eps": 1e-2}, (2, 3, 4, 6)),
    "RMSNorm": ((6,), {}, (2, 3, 4, 6)),
    "GroupNorm": ((2, 6), {"eps": 1e-2}, (2, 6, 4, 3)),
    "LocalResponseNorm": ((3, 0.5, 0.6, 2.0), {}, (2, 6, 4, 3)),
}
for rank in (1, 2, 3):
    shape = (2, 3, *(7, 4, 5)[:rank])
    STOCK |= {
        f"BatchNorm{rank}d": ((3,), {"eps": 1e-2}, shape),
        f"InstanceNorm{rank}d": ((3,), {"affine": True}, shape),
        f"MaxPool{rank}d": ((3, 2, 1), {"ceil_mode": True}, shape),
        f"AvgPool{rank}d": ((3, 2, 1), {"count_include_pad": False}, shape),
        f"AdaptiveMaxPool{rank}d": ((2,), {}, shape),
        f"AdaptiveAvgPool{rank}d": ((3,), {}, shape),
        f"LPPool{rank}d": ((2, 2), {}, shape),
    }


@torch.no_grad()
def randomized(module):
    """In eval mode on the device, with no parameter or statistic left at 0 or 1."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and (tensor.dim() == 1 or tensor.min() == tensor.max()):
            tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "running_var")) else tensor.uniform_(-0.5, 0.5)
    return module.to(DEVICE).eval()


@contextlib.contextmanager
def calls(*listeners):
    """The names of the ops that really run in a block. Under the interpreter, it proves that they launched kernels."""
    seen = []
    with contextlib.ExitStack() as stack, interpreter.watch() as watch:
        for listener in (*listeners, lambda request: seen.append(request.op)):
            stack.enter_context(observing(listener))
        yield seen
    assert DEVICE == "cuda" or len(watch.kernels) >= len(seen)


@contextlib.contextmanager
def exact_convolutions():
    """cuDNN's TF32 would make the same float32 model differ from layout to layout."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def telling_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def agree(got, want, strides=False):
    """Same dtypes, and values within a few roundings of the largest one."""
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        step = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}.get(theirs.dtype, 2e-5) * theirs.is_floating_point()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=step * float(theirs.detach().abs().max()))
        assert not strides or telling_strides(ours) == telling_strides(theirs)
