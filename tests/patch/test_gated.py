"""tritonops.patch on norms that take a gate: transformers' own, and others written as those are."""

import importlib

import pytest
import torch
from model_support import agree, calls, randomized
from patch_support import ACTIVATIONS, GatedNorm, patched, randn, saved_and_loaded

import tritonops

pytestmark = pytest.mark.filterwarnings("error:tritonops")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def theirs(model, name, *args, **kwargs):
    def make():
        pytest.importorskip("transformers")
        return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)(*args, **kwargs)

    return make


GATED = {
    "before its silu gate": GatedNorm,
    "after its sigmoid gate in groups of 8": lambda: GatedNorm("sigmoid", 3, first=True),
    "Nemotron-H: after its silu gate in groups of 6": theirs("nemotron_h", "NemotronHRMSNormGated", 24, 6),
    "Qwen3-Next: before its silu gate": theirs("qwen3_next", "Qwen3NextRMSNormGated", 24),
    "Kimi Linear: before its sigmoid gate": theirs("kimi_linear", "KimiLinearRMSNormGated", 24),
    "Falcon-H1: before its silu gate in groups of 12": theirs("falcon_h1", "FalconH1RMSNormGated", 24, n_groups=2),
}


@pytest.mark.parametrize("name", GATED)
def test_gated_norms_keep_values_strides_and_dtypes(name):
    module = randomized(GATED[name]())
    twin = patched(module)
    assert tritonops.patch(twin, replace="all").swapped[0].outcome == f"gated_rms_norm {name.rpartition(': ')[2]}"
    for x_dtype, gate_dtype in ((torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)):
        x, gate = randn(2, 3, 24, dtype=x_dtype), randn(2, 3, 40, dtype=gate_dtype)[..., :24]
        with calls() as seen:
            got = twin(x, gate)
        assert len(seen) == 1
        agree(got.to(x_dtype), module(x, gate).to(x_dtype), strides=True)
        assert got.dtype == module(x, gate).dtype


@pytest.mark.parametrize("name", ["before its silu gate", "Qwen3-Next: before its silu gate"])
def test_gated_norms_compile_whole_and_survive_a_pickle(name):
    module, x, gate = randomized(GATED[name]()), randn(5, 24), randn(5, 24)
    twin = saved_and_loaded(patched(module))
    with calls() as seen:
        agree(torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")(x, gate), module(x, gate))
    assert len(seen) == 1


def test_calls_that_the_op_cannot_take_go_to_torch():
    module, x = randomized(GatedNorm()), randn(5, 24)
    twin = patched(module)
    with calls() as seen:
        agree(twin(x, z=-x), module(x, -x))
    assert len(seen) == 1
    for gate, reason in ((None, "no gate"), (x[0], "another shape"), (randn(24, 5).T, "permuted")):
        with pytest.warns(UserWarning, match=reason):
            agree(twin(x, gate), module(x, gate), strides=True)
    with torch.enable_grad(), pytest.warns(UserWarning, match="autograd is recording"):
        twin.requires_grad_(False)(x, x.clone().requires_grad_()).sum().backward()


def test_a_change_to_the_activation_is_followed(monkeypatch):
    module, x = randomized(GatedNorm()), randn(5, 24)
    renamed, twin = patched(module), patched(module)
    renamed.activation = "sigmoid"
    monkeypatch.setitem(ACTIVATIONS, "silu", torch.sigmoid)
    for each in (renamed, twin):
        with pytest.warns(UserWarning, match="has changed since it was patched"):
            agree(each(x, -x), module(x, -x))


class ShiftedNorm(GatedNorm):
    def forward(self, x, shift):
        return super().forward(x) + shift


class CountingNorm(GatedNorm):
    def forward(self, x, z):
        return super().forward(x, z) * (len(ACTIVATIONS) / 3)


@pytest.mark.parametrize(("cls", "reason"), [(ShiftedNorm, "no known formula"), (CountingNorm, "ACTIVATIONS, a dict")])
def test_a_second_input_proves_nothing(cls, reason):
    assert reason in tritonops.patch(cls()).left[0].outcome


def test_a_gate_with_a_threshold_is_left_to_torch():
    module, x = randomized(GatedNorm("relu")), randn(5, 24)
    with pytest.warns(UserWarning, match="more arguments"):
        agree(patched(module)(x, -x), module(x, -x))
