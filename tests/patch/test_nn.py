"""tritonops.nn: torch's modules with the same arguments, state and results, plus an activation."""

import copy
import inspect
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from model_support import STOCK, agree, calls, randomized
from support import DEVICE

import tritonops


def pair(name, activation=None):
    args, kwargs, shape = STOCK[name]
    theirs = randomized(getattr(torch.nn, name)(*args, **kwargs))
    ours = getattr(tritonops.nn, name)(*args, **kwargs, activation=activation).to(DEVICE).eval()
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours, torch.randn(shape, device=DEVICE)


def test_every_module_is_tested():
    unpools = {f"MaxUnpool{rank}d" for rank in (1, 2, 3)}
    without_counterpart = {"LayerNorm2d", "GlobalResponseNorm", "MeanVarianceNorm", "SequencePool"}
    assert set(tritonops.nn.__all__) == {*STOCK, *unpools, *without_counterpart}


@pytest.mark.parametrize("name", STOCK)
def test_matches_torch(name):
    theirs, ours, x = pair(name, activation="silu")
    assert isinstance(ours, type(theirs)) and list(ours.state_dict()) == list(theirs.state_dict())
    assert list(inspect.signature(type(ours)).parameters) == [*inspect.signature(type(theirs)).parameters, "activation"]
    assert "activation='silu'" in repr(ours)
    with torch.no_grad(), calls() as seen:
        agree(ours(x), F.silu(theirs(x)))
    assert seen


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_indices_and_unpooling(rank):
    x = torch.randn(2, 3, *[5] * rank, device=DEVICE)

    def round_trip(package):
        values, indices = getattr(package, f"MaxPool{rank}d")(2, return_indices=True)(x)
        return getattr(package, f"MaxUnpool{rank}d")(2)(values, indices, output_size=x.shape)

    with calls() as seen:
        agree(round_trip(tritonops.nn), round_trip(torch.nn))
    assert seen == [f"max_pool{rank}d", f"max_unpool{rank}d"]


@pytest.mark.parametrize("name", ["BatchNorm2d", "InstanceNorm2d"])
@pytest.mark.parametrize("options", [{"momentum": 0.3}, {"momentum": None}, {"track_running_stats": False}], ids=str)
def test_running_statistics_follow_torch(name, options):
    options = {"track_running_stats": True} | options
    theirs, ours = (getattr(package, name)(4, **options).to(DEVICE) for package in (torch.nn, tritonops.nn))
    with torch.no_grad():
        for training in (True, True, False):
            x = torch.randn(3, 4, 5, 2, device=DEVICE) + 1
            agree(ours.train(training)(x), theirs.train(training)(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_unbatched_instance_norm():
    x = torch.randn(4, 5, 3, device=DEVICE)
    agree(tritonops.nn.InstanceNorm2d(4)(x), torch.nn.InstanceNorm2d(4)(x))


@pytest.mark.parametrize("name", ["GroupNorm", "BatchNorm2d", "MaxPool2d", "LPPool2d"])
def test_training_uses_torch_and_warns_once(name):
    theirs, ours, x = pair(name, activation=("leaky_relu", 0.2))
    x.requires_grad_()
    with warnings.catch_warnings(record=True) as caught, calls() as seen:
        warnings.simplefilter("always")
        results = [ours.train()(x), ours(x)]
    assert not seen and len(caught) == 1 and "autograd is recording" in str(caught[0].message)
    got = torch.autograd.grad(results[0].nansum(), [x, *ours.parameters()])
    want = torch.autograd.grad(F.leaky_relu(theirs.train()(x), 0.2).nansum(), [x, *theirs.parameters()])
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.filterwarnings("ignore:tritonops")
@pytest.mark.parametrize("name", ["RMSNorm", "GroupNorm", "BatchNorm2d", "InstanceNorm1d"])
def test_a_norm_takes_fused_operands_in_inference_and_training(name):
    theirs, ours, x = pair(name, activation="silu")
    x = x[0] if name == "InstanceNorm1d" else x  # unbatched
    operands = {key: torch.randn_like(x) for key in ("pre_bias", "pre_mul", "pre_add", "post_mul", "post_add")}
    a, b, c, d, e = (operand.requires_grad_() for operand in operands.values())
    want = F.silu(theirs(s := (x + a) * b + c + x) * 0.5 * (1 + d) + e), s
    options = operands | {"pre_add_bias": x, "post_scale": 0.5, "post_mul_offset": 1.0, "return_sum": True}
    assert set(inspect.signature(ours.forward).parameters) == {"input", *options}
    with torch.no_grad(), calls() as seen:
        agree(ours(x, **options), want)
    assert len(seen) == 1
    got = ours.requires_grad_(False)(x, **options)  # the operands alone ask for gradients
    agree(got, want)
    agree(*(torch.autograd.grad(y.sum() + s.sum(), (a, b, c, d, e)) for y, s in (got, want)))


@pytest.mark.filterwarnings("ignore:tritonops")
@pytest.mark.parametrize("recording", [False, True])
def test_a_pool_takes_fused_operands(recording):
    x, scale = torch.randn(2, 3, 4, 6, device=DEVICE), torch.randn(3, 1, 1, device=DEVICE, requires_grad=True)
    pool = tritonops.nn.MaxPool2d(2, return_indices=True, activation="sigmoid")
    with torch.set_grad_enabled(recording), calls() as seen:
        got = pool(x, pre_mean=x / 2, pre_var=x.abs(), pre_eps=1.0, pre_mul=scale, pre_add=x, pre_activation="tanh")
    values, indices = F.max_pool2d((x / 2 / (x.abs() + 1).sqrt() * scale + x).tanh(), 2, return_indices=True)
    agree(got, (values.sigmoid(), indices))
    assert got[0].requires_grad == recording and len(seen) == (not recording)


def test_classes_do_not_share_dynamos_recompile_limit():
    torch.compiler.reset()
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=1):
        for name in ("LayerNorm", "RMSNorm"):
            theirs, ours, x = pair(name)
            agree(torch.compile(ours, backend="eager", fullgraph=True)(x), theirs(x))
    torch.compiler.reset()


def test_frozen_module_uses_the_kernels_with_grad_enabled():
    _, ours, x = pair("LayerNorm")
    with calls() as seen:
        ours.requires_grad_(False)(x)
    assert seen == ["layer_norm"]


def response_norm(m, x):
    energy = x.norm(dim=(1, 2), keepdim=True)
    return x + m.weight * x * energy / (energy.mean(-1, keepdim=True) + 1e-6) + m.bias


OWN = {
    "LayerNorm2d": (
        lambda: tritonops.nn.LayerNorm2d(6, activation="tanh"),
        lambda m, x: F.layer_norm(x.movedim(1, -1), (6,), m.weight, m.bias, 1e-6).movedim(-1, 1).tanh(),
    ),
    "GlobalResponseNorm": (lambda: tritonops.nn.GlobalResponseNorm(6), response_norm),
    "GlobalResponseNorm_first": (
        lambda: tritonops.nn.GlobalResponseNorm(6, channels_last=False, activation="relu"),
        lambda m, x: response_norm(m, x.movedim(1, -1)).movedim(-1, 1).relu(),
    ),
    "MeanVarianceNorm": (
        lambda: tritonops.nn.MeanVarianceNorm((2, -1), eps=1e-3),
        lambda m, x: F.instance_norm(x, eps=1e-3),
    ),
}


@pytest.mark.filterwarnings("ignore:tritonops")
@pytest.mark.parametrize("name", OWN)
def test_own_modules_infer_and_train(name):
    make, formula = OWN[name]
    module, x = randomized(make()), torch.randn(2, 6, 3, 6, device=DEVICE, requires_grad=True)
    want, upstream = formula(module, x), torch.randn_like(x)
    with torch.no_grad(), calls() as seen:
        agree(module(x), want)
    assert seen
    leaves = [x, *module.parameters()]
    for got, wanted in zip(*(torch.autograd.grad(y, leaves, upstream) for y in (module(x), want)), strict=True):
        agree(got, wanted)


def test_copies_pickles_and_skip_init():
    theirs, ours, x = pair("LayerNorm", activation="relu")
    with torch.no_grad():
        for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
            agree(twin(x), theirs(x).relu())
    assert torch.nn.utils.skip_init(tritonops.nn.GroupNorm, 2, 4, activation="silu").activation == "silu"


def test_transformer_fast_path_does_not_drop_the_activation():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    layer.norm2 = tritonops.nn.LayerNorm(8, activation="relu")
    with torch.no_grad():
        assert layer.to(DEVICE).eval()(torch.randn(2, 5, 8, device=DEVICE)).min() == 0


def test_compiles_whole():
    theirs, ours, x = pair("BatchNorm2d", activation="relu")
    with torch.no_grad(), calls() as seen:
        agree(torch.compile(ours, backend="aot_eager", fullgraph=True)(x), theirs(x).relu())
    assert seen == ["batch_norm"]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"activation must be one of .* 'swish'"):
        tritonops.nn.GroupNorm(2, 4, activation="swish")
    with torch.no_grad(), pytest.raises(ValueError, match="expected 4D input"):
        tritonops.nn.BatchNorm2d(4)(torch.randn(2, 4, 3))
    with pytest.raises(RuntimeError, match=r"input must have shape \(N, 4, ...\), got \(2, 3, 4\)"):
        tritonops.nn.LayerNorm2d(4, affine=False)(torch.randn(2, 3, 4))


def test_import_and_patch_stay_light():
    heavy = "{'torch._dynamo', 'torch.distributed.tensor', 'timm', 'transformers', 'diffusers', 'torchvision'}"
    script = f"import sys, tritonops; tritonops.patch(tritonops.nn.nn.LayerNorm(4)); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
