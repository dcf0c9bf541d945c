"""What the tests share: calls as data, and `check`, which judges one against float64."""

import dataclasses
import sys
import types
import unittest
from collections.abc import Callable
from typing import NamedTuple

import torch

import tritonops
from tritonops._integration.operator import OPERATORS
from tritonops._reference.quantization import widened
from tritonops._testing import interpreter
from tritonops._tuning.accuracy import Quantized, poisoned

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# Of |got - want| / (1 + |want|): two roundings in half precision, a few dozen in float32.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5, torch.float64: 1e-10}


class Call(NamedTuple):
    op: str
    args: tuple
    kwargs: dict

    def __call__(self):
        return getattr(tritonops, self.op)(*self.args, **self.kwargs)

    def request(self, target=None):
        return OPERATORS[self.op].definition.request(self.args, self.kwargs, target)

    def copy(self, device=DEVICE):
        """With new memory, but the same strides, offsets and aliasing."""
        storages, tensors = {}, {}

        def move(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in tensors:
                old = value.untyped_storage()
                if old.data_ptr() not in storages:
                    storages[old.data_ptr()] = torch.UntypedStorage(old.nbytes(), device=device).copy_(old)
                empty = torch.empty(0, dtype=value.dtype, device=device)
                tensors[id(value)] = empty.set_(
                    storages[old.data_ptr()], value.storage_offset(), value.shape, value.stride()
                )
            return tensors[id(value)]

        return Call(self.op, tuple(map(move, self.args)), {name: move(value) for name, value in self.kwargs.items()})


def call(op, /, *args, **kwargs):
    return Call(op, args, kwargs)


@dataclasses.dataclass(frozen=True)
class Case:
    """A row of the case table. `make` builds the call from CPU tensors, after the random seed is set.

    Every case is checked with the heuristic's configuration. One marked `sweep` is also run with every configuration
    that the tuner could try, and compiled for four GPUs. The first case of each op is also traced and opchecked, so
    keep that one small, with no size of 0 or 1.
    """

    name: str
    make: Callable[[], Call]
    sweep: bool = False
    tolerance: float | None = None
    wanted: Callable[..., list] | None = (
        None  # from the call's arguments, where torch refuses them or answers otherwise
    )

    def build(self):
        torch.manual_seed(0)
        return self.make()

    def __str__(self):
        return self.name.replace(" ", "_")


def opinfos():
    """PyTorch's descriptions of its ops, less their variants."""
    # The samples need nothing of expecttest, but their module derives a test class from its own.
    sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase, ACCEPT=False))
    with torch.backends.__allow_nonbracketed_mutation():  # or the import freezes torch's flags for later tests
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if not info.variant_test_name]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(x, before=1, after=2):
    """The same values inside a wider buffer: misaligned, and with gaps between rows."""
    wide = x.new_zeros(*x.shape[:-1], before + x.shape[-1] + after)
    return wide[..., before : before + x.shape[-1]].copy_(x)


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def assert_close(got, want, tolerance=None):
    """`want` may be wider than `got`, whose dtype sets the tolerance. That shrinks with a result that is all small."""
    tolerance = tolerance or TOLERANCE.get(got.dtype, 0)
    unit = 1.0
    if got.is_floating_point():
        largest = want.detach().double().abs().nan_to_num(0, 0, 0).max().item() if want.numel() else 0.0
        unit = min(max(largest, torch.finfo(got.dtype).tiny), 1.0)
        rounded = want.to(got.dtype).double()  # a value beyond the dtype's range is rightly infinite
        got, want = got.double(), torch.where(rounded.isinf(), rounded, want.double())
    torch.testing.assert_close(
        got, want.to(got.device, got.dtype), rtol=tolerance, atol=tolerance * unit, equal_nan=True
    )


def assert_results(results, wanted, arguments, tolerance=None):
    """All of a call's results, against unrounded ones. Quantized codes may be half a step from theirs."""
    pairs = list(zip(results, wanted, strict=True))
    if quantized := Quantized.of(arguments, wanted):
        assert quantized.error(results) <= (tolerance or TOLERANCE[torch.float32])
        pairs = pairs[quantized.results :]
    for got, want in pairs:
        assert_close(got, want, tolerance)


def assert_identical(got, want):
    """NaN equals NaN. torch compares no float8 or float4."""
    assert got.dtype == want.dtype
    if got.dtype.itemsize == 1:
        got, want = widened(got), widened(want)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def delivered(request, returned):
    """All of a call's results, with those that it only wrote."""
    slots = dict(zip(request.returned, returned, strict=True))
    assert all(slots[name] is tensor for name, tensor in request.tensors.items() if name in slots)
    return [(request.tensors | slots)[view.slot] for view in request.results]


def run(subject, config=None, backwards=False):
    """The results, through the public function unless a configuration is forced. Proves that the kernels ran."""
    request = subject.request()
    planned = [launch.name for launch in request.schedule(config).launches]
    assert planned or request.is_empty
    with poisoned(), interpreter.watch(backwards) as seen:
        results = listed(subject() if config is None else request.run(config))
    assert DEVICE == "cuda" or seen.kernels == planned
    return delivered(request, results)


def check(subject, config=None, tolerance=None, twice=False):
    """Values, dtypes and strides are right, and nothing else is written. `twice`: the programs' order is immaterial."""
    ours, oracle = subject.copy(), subject.copy().request()
    wanted = [value.clone() for value in oracle.call.reference(torch.float64)]
    results = run(ours, config)
    for got, view in zip(results, oracle.results, strict=True):
        assert (got.dtype, got.shape, got.stride()) == (view.dtype, view.shape, view.strides)
    assert_results(results, wanted, oracle.arguments, tolerance)
    written = [tensor for name, tensor in ours.request().tensors.items() if name in oracle.call.slots]
    for name, tensor in ours.request().tensors.items():
        if name in oracle.call.updates:
            assert_close(tensor, oracle.tensors[name], tolerance or 2 * TOLERANCE[tensor.dtype])
        elif not any(tensor is destination for destination in written):
            torch.testing.assert_close(tensor, oracle.tensors[name], rtol=0, atol=0, equal_nan=True)
    if twice:
        for got, again in zip(results, run(subject.copy(), config, backwards=True), strict=True):
            assert_identical(again, got)
    return results
