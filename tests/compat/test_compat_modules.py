"""Private names of `torch.nn` still do what the library needs."""

import pytest
import torch

from tritonops._compat import modules


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_is_seen(kind, everywhere):
    module = torch.nn.ReLU()
    owner, name = (torch.nn.modules.module, f"register_module_{kind}") if everywhere else (module, f"register_{kind}")
    with getattr(owner, name)(print):
        assert modules.has_forward_hooks(module)
    assert not modules.has_forward_hooks(module)


def test_a_module_shows_all_that_it_registered():
    norm = torch.nn.InstanceNorm2d(3, affine=True)
    norm.register_module("act", None)
    assert list(modules.submodules(norm)) == ["act"] and modules.own_tensors(norm)["running_mean"] is None
    found = [modules.attribute(norm, name) for name in ("weight", "running_var", "eps", "gamma")]
    assert found[0] is norm.weight and found[1:] == [None, norm.eps, modules.ABSENT]
    assert modules.unbatched_rank(norm) == 3
    with pytest.raises(ValueError, match="2D input"):
        modules.check_rank(norm, torch.ones(3, 3))


def test_a_submodule_and_a_parametrization_are_seen():
    model = torch.nn.Sequential(norm := torch.nn.LayerNorm(3))
    assert modules.submodule(model, "0") is norm and modules.submodule(model, "1") is None
    assert not modules.is_parametrized(norm)
    torch.nn.utils.parametrize.register_parametrization(norm, "weight", torch.nn.Tanh())
    assert modules.is_parametrized(norm)
