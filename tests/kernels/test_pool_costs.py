"""What pooling and its neighbours cost follows the job: compiles, taps visited and memory. And batch invariance."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, call, channels_last, check, randn
from torch.utils._python_dispatch import TorchDispatchMode
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend

import tritonops
from tritonops._core.target import target_of
from tritonops._kernels.pool import window_axes

layouts = pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous], ids=["channels-last", "planar"])


def compiles(subjects):
    """How many distinct kernels Triton would compile for these calls."""

    def specialization(value):
        return native_specialize_impl(BaseBackend, value, False, True, True) if isinstance(value, tuple) else value

    launches = [launch for subject in subjects for launch in subject.request().schedule().launches]
    return len({repr([launch.name, launch.options, *map(specialization, launch.args)]) for launch in launches})


@layouts
@pytest.mark.parametrize(
    ("op", "channels", "args"),
    [
        ("adaptive_avg_pool2d", 512, (7,)),
        ("adaptive_avg_pool2d", 512, (2,)),
        ("adaptive_max_pool2d", 512, (1,)),
        ("max_pool2d", 64, (3, 2, "same")),
        ("avg_pool2d", 64, (3, 1, 1)),
    ],
)
def test_new_image_sizes_need_few_compiles(op, channels, args, layout):
    rng = random.Random(0)
    shapes = [(1, channels, rng.randint(8, 256), rng.randint(8, 256)) for _ in range(200)]
    images = (layout(torch.empty(shape, dtype=torch.half, device="meta")) for shape in shapes)
    assert compiles(call(op, x, *args) for x in images) <= 32


@pytest.mark.parametrize(("activation", "launches"), [(None, 1), ("relu", 1), ("silu", 2)])
def test_global_pooling_spreads_a_costly_prologue_over_more_programs(activation, launches):
    x = channels_last(torch.empty(32, 96, 56, 56, dtype=torch.half, device="meta"))
    assert len(call("adaptive_avg_pool2d", x, 1, pre_activation=activation).request().schedule().launches) == launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "make",
    [
        lambda x, n: call("lp_pool2d", x, 4.5 + n / 2, 2),
        lambda x, n: call("avg_pool2d", x, 2, divisor_override=n, pre_activation=("leaky_relu", 1 / n)),
        lambda x, n: call("local_response_norm", x, 3, 1 / n, 1 + n / 2, n),
    ],
)
def test_no_number_compiles_anything(make, dtype):
    x = torch.empty(2, 4, 8, 8, dtype=dtype, device="meta")
    assert compiles(make(x, n) for n in range(1, 33)) == 1


@pytest.mark.parametrize("huge", [10**6, 2**63 - 1])
def test_a_window_far_larger_than_the_input(huge):
    x = randn(1, 2, 4, 4)
    for subject, want in [
        (call("max_pool2d", x, huge, ceil_mode=True), x.amax((2, 3), keepdim=True)),
        (call("avg_pool2d", x, huge, ceil_mode=True), x.mean((2, 3), keepdim=True)),
        (call("max_pool2d", x, 2, huge), F.max_pool2d(x, 2, 4)),
        (call("max_pool2d", x, 1, 1, dilation=huge), x),
        (call("local_response_norm", x, huge, scaled=False), x / (1 + 1e-4 * x.square().sum(1, keepdim=True)) ** 0.75),
    ]:
        assert_close(check(subject)[0], want)


def test_windows_that_lie_mostly_in_padding():
    x, far = randn(2, 4), 10**9
    subject = call("avg_pool1d", x, far + 2, far, ((far, far),), count_include_pad=False)
    assert_close(check(subject)[0], torch.stack([x[:, :2].mean(1), x.mean(1)], 1))
    (y,) = check(call("avg_pool1d", x * far, 2 * far + 1, 1, far))
    assert_close(y, x.sum(1, keepdim=True).expand(2, 4) / 2)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_with_a_stride_that_is_never_taken(groups):
    x, weight = randn(1, 2, 4, 4).to(DEVICE), randn(2, 2 // groups, 1, 3).to(DEVICE)
    y = tritonops.conv2d(x, weight, None, 2**62, 0, (2**62, 1), groups)
    assert_close(y, F.conv2d(x.double(), weight.double(), None, 4, 0, 1, groups))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("stride", {"stride": 2**70}),
        ("dilation", {"dilation": 2**70}),
        ("padding", {"padding": ((2**70, 0), (0, 0))}),
        ("padding 'same'", {"padding": "same", "dilation": 2**60}),
    ],
)
def test_numbers_beyond_64_bits_are_refused(words, options):
    x = torch.ones(1, 1, 4, 4, device=DEVICE)
    for op, window in ((tritonops.max_pool2d, 2), (tritonops.conv2d, x[..., :2, :2])):
        with pytest.raises(RuntimeError, match=f"{words} must be at most"):
            op(x, window, **options)


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.nbytes = max(self.nbytes, result.untyped_storage().nbytes() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(("op", "options"), [("avg_pool1d", {}), ("max_pool1d", {"return_indices": True})])
def test_the_cpu_path_holds_few_taps_at_once(op, options):
    subject = call(op, randn(1, 1, 10000), 801, 1, 400, **options)
    with LargestTensor() as largest:
        got = subject.request().run_reference()
    torch.testing.assert_close(got, getattr(F, op)(*subject.args, **options))
    assert largest.nbytes <= 8 << 20


@layouts
@pytest.mark.parametrize(
    ("op", "sample", "args"),
    [
        ("avg_pool2d", (8, 12, 12), (3, 1, 1)),
        ("avg_pool2d", (8, 12, 12), (6,)),
        ("adaptive_avg_pool2d", (8, 21, 19), (2,)),
        ("adaptive_avg_pool2d", (8, 15, 15), (1,)),
        ("adaptive_avg_pool1d", (3, 199), (1,)),
        ("local_response_norm", (7, 5, 3), (5, 0.5)),
    ],
)
def test_a_samples_bits_do_not_depend_on_its_batch(op, sample, args, layout, monkeypatch):
    """On a GPU of one multiprocessor, for which a batch of six is large and one sample small."""
    x = layout(randn(6, *sample)).to(DEVICE)
    monkeypatch.setattr(window_axes, "_SMALL_BYTES", x[:2].nbytes)
    target = replace(target_of(x.device), multiprocessors=1, batch_invariant=True)
    together, alone = (call(op, batch, *args).request(target).run() for batch in (x, x[3:4]))
    assert torch.equal(together[3:4], alone)
    assert_close(together, getattr(F, op)(x.double(), *args))
