"""A `forward` that is a norm for the probe's inputs may be another function for a real call's."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from model_support import agree, calls, randomized
from patch_support import FlooredNorm, Llama, LlamaNorm, patched, randn
from support import DEVICE
from torch import nn

import tritonops
from tritonops._patch.proof import confirm

pytestmark = pytest.mark.filterwarnings("error:tritonops")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def norm_with(forward, **attributes):
    module = randomized(type("SomeNorm", (Llama,), {"forward": forward})(8))
    vars(module).update(attributes)
    return module


def eps_by_dtype(m, x):
    eps = 1e-5 if x.dtype == torch.float32 else 1e-3
    return F.rms_norm(x.float(), (8,), m.weight.float(), eps).to(x.dtype)


def scaled_by_length(m, x):
    return Llama.forward(m, x) * max(1, math.log(x.shape[1], 64))


def by_rows(m, x):
    batch, length, width = x.shape
    return Llama.forward(m, x.view(batch * length, width)).view(batch, length, -1) if batch > 0 else x


def check_left_to_torch(module, usual, unusual, reason):
    twin = patched(module)
    with calls() as seen:
        agree(twin(usual), module(usual))
        with pytest.warns(UserWarning, match=reason):
            assert torch.equal(twin(unusual), module(unusual))
        agree(twin(usual), module(usual))
    assert len(seen) == 2


def test_an_eps_by_dtype():
    x = randn(4, 8) * 0.01
    check_left_to_torch(norm_with(eps_by_dtype, variance_epsilon=None), x, x.half(), "something else")


def test_a_scale_by_length():
    check_left_to_torch(norm_with(scaled_by_length), randn(2, 16, 8), randn(2, 256, 8), "something else")


def test_an_attribute_that_only_a_long_input_reads():
    module = norm_with(lambda m, x: Llama.forward(m, x) * (m.gain if x.shape[0] > 16 else 1), gain=1.0)
    check_left_to_torch(module, randn(4, 8), randn(20, 8), "reads gain")


def test_a_rounding_that_only_a_long_input_gets():
    module = norm_with(lambda m, x: Llama.forward(m, x.to(torch.float16).float() if x.shape[0] > 16 else x))
    check_left_to_torch(module, randn(4, 8), randn(20, 8), "rounds to torch.float16")


def test_a_write_to_the_input_that_only_a_long_input_gets():
    module = norm_with(lambda m, x: Llama.forward(m, x.float().mul_(1) if x.shape[0] > 16 else x))
    check_left_to_torch(module, randn(4, 8), randn(20, 8), "writes to an operand")


def test_a_new_eps_under_a_floor():
    module = norm_with(lambda m, x: F.rms_norm(x, (8,), m.weight, max(m.variance_epsilon, 1e-3)))
    twin, x = patched(module), randn(4, 8) * 0.01
    agree(twin(x), module(x))
    module.variance_epsilon = twin.variance_epsilon = 1e-6
    with pytest.warns(UserWarning, match="something else"):
        agree(twin(x), module(x))


def test_a_factor_too_near_1_for_float32():
    module, x = norm_with(lambda m, x: F.rms_norm(x, (8,), m.weight, 1e-2) * 1.000001).double(), randn(4, 8).double()
    with pytest.warns(UserWarning, match="something else"):
        assert torch.equal(patched(module)(x), module(x))


def test_a_float64_input_is_rounded_where_the_forward_rounds_it():
    module = norm_with(lambda m, x: F.layer_norm(x.float(), (8,), m.weight.float(), None, 1e-2).to(x.dtype))
    x = randn(4, 8).double() * 1e-9 + 1  # a constant, in float32
    with calls() as seen:
        assert not patched(module)(x).any() and not module(x).any()
    assert seen == ["layer_norm"]


@pytest.mark.gpu
@pytest.mark.parametrize("condition", [lambda x: x.is_cuda, lambda x: torch.is_autocast_enabled()])
def test_a_branch_on_the_device_or_on_autocast(condition):
    module, x = norm_with(lambda m, x: Llama.forward(m, x) * (2 if condition(x) else 1)), randn(4, 8)
    twin = patched(module)
    with torch.autocast("cuda"), pytest.warns(UserWarning, match="something else"):
        agree(twin(x), module(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: Llama.forward(m, x) * (2 if torch.get_default_dtype() == torch.float64 else 1),
        lambda m, x: Llama.forward(m, x) * (1 if torch.backends.cudnn.enabled else 2),
        lambda m, x, draw=random.random: Llama.forward(m, x) * (2 if draw() < 1e-9 else 1),
        lambda m, x, gains=([1],): Llama.forward(m, x) * gains[0][0],
    ],
)
def test_state_that_no_signature_holds(forward):
    assert "cannot be checked" in tritonops.patch(norm_with(forward)).left[0].outcome


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("forward", [scaled_by_length, by_rows])
def test_exported_with_a_dynamic_length(forward, strict):
    module, x = norm_with(forward), randn(2, 256, 8)

    def export():
        shapes = ({1: torch.export.Dim.AUTO},)
        return torch.export.export(patched(module), (randn(2, 16, 8),), dynamic_shapes=shapes, strict=strict).module()

    if forward is by_rows:
        with calls() as seen:
            agree(export()(x), module(x))
        assert seen == ["rms_norm"]
    else:  # torch's own program then fixes the length, or else holds the factor
        with pytest.warns(UserWarning, match="dynamic"):
            assert "tritonops" not in export().code


def test_compiled_for_one_length_and_called_with_another():
    module = norm_with(scaled_by_length)
    run = torch.compile(patched(module), backend="eager", fullgraph=True)
    with calls() as seen:
        agree(run(x := randn(2, 16, 8)), module(x))
        with pytest.warns(UserWarning, match="dynamic"):
            agree(run(x := randn(2, 256, 8)), module(x))
    assert len(seen) == 1


@pytest.mark.parametrize("scale", [0, 1e-14, 3e-13, 1e-12, 1])
def test_a_floor_under_the_norm_is_no_eps(scale):
    module, x = randomized(FlooredNorm()), randn(2, 8, 3) * scale
    with calls() as seen:
        agree(patched(module)(x), module(x), strides=True)
    assert len(seen) == 1


@pytest.mark.parametrize(("forward", "recordings"), [(by_rows, 1), (scaled_by_length, 1 + 3)])
def test_a_forward_is_recorded_again_only_for_a_size_that_it_reads(forward, recordings, monkeypatch):
    made = []
    monkeypatch.setattr(confirm, "Recording", lambda *a, real=confirm.Recording: made.append(1) or real(*a))
    module = norm_with(forward)
    model = patched(nn.Sequential(module, randomized(type(module)(8))))
    for length in (2, 3, 4, 2):
        model(randn(2, length, 8))
    assert len(made) == recordings


def test_verdicts_are_bounded(monkeypatch):
    monkeypatch.setattr(confirm, "_SIGNATURES", 2)
    module, x = randomized(LlamaNorm(8)), torch.ones(2, 8, device=DEVICE)
    twin = patched(module)
    for eps in (0.1, 0.2, 0.3, 0.1):
        module.variance_epsilon = twin.variance_epsilon = eps
        agree(twin(x), module(x))
    assert len(twin._tritonops.recipe.confirmer._verdicts) == 2
