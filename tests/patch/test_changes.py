"""Whatever is done to a module before or after `patch`, it gives its unpatched twin's result."""

import contextlib
import copy
import functools
import pickle
import random
import sys
import types
import warnings

import patch_support
import pytest
import torch
import torch.nn.functional as F
from model_support import agree, calls, randomized
from patch_support import (
    BatchNormAct,
    ChannelNorm,
    GemmaNorm,
    LlamaNorm,
    OptionalNorm,
    WideLayerNorm,
    patched,
    randn,
    saved_and_loaded,
)
from support import DEVICE
from torch import nn
from torch.nn.utils import parametrize

import tritonops

pytestmark = pytest.mark.filterwarnings("error:tritonops")
SHAPE = (2, 8, 3, 8)
DOUBLED = False


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@contextlib.contextmanager
def our_warnings():
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(w.message) for w in caught if str(w.message).startswith("tritonops")]


def ramp(*shape):
    return torch.linspace(0.5, 2, 8, device=DEVICE).reshape(shape or -1)


def assign(**values):
    def change(module, monkeypatch):
        for name, value in values.items():
            setattr(module, name, copy.deepcopy(value))

    return change


def doubling(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def wrap(owner, name):
    """For the whole process. It is applied once for each twin, before either runs."""
    return lambda module, monkeypatch: monkeypatch.setattr(owner, name, doubling(getattr(owner, name)))


def replace(owner, name):
    """A wrapper would run twice in a compiled graph, which finds torch's functions by name."""
    return lambda module, monkeypatch: monkeypatch.setattr(owner, name, lambda x, *args, **kwargs: x * 0.5)


def to_float8(module, monkeypatch):
    module.to(torch.float8_e4m3fn)


class SwitchedNorm(LlamaNorm):
    def forward(self, x):
        return super().forward(x) * (2 if DOUBLED else 1)


class ScaledNorm(LlamaNorm):
    steps = 1

    @property
    def gain(self):
        return self.steps

    @staticmethod
    def _square(n):
        return n * n

    def forward(self, x):
        return super().forward(x) * self._square(self.gain)


def enclosing(factor):
    class EnclosedNorm(LlamaNorm):
        def forward(self, x):
            return LlamaNorm.forward(self, x) * factor

    return EnclosedNorm, EnclosedNorm.forward.__closure__[0]


EnclosedNorm, FACTOR = enclosing(1)


class DefaultedNorm(LlamaNorm):
    def _scaled(self, y, factor=1):
        return y * factor

    def forward(self, x):
        return self._scaled(super().forward(x))


class LiteralNorm(LlamaNorm):
    def forward(self, x):
        return F.rms_norm(x, (8,), self.weight, 1e-2)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if func is F.layer_norm else result


DOUBLING_F = types.SimpleNamespace(layer_norm=doubling(F.layer_norm))
GROUPS, LAYER, BATCH = (functools.partial(*each) for each in [(nn.GroupNorm, 2), (nn.LayerNorm,), (nn.BatchNorm2d,)])
# How to make a module of 8 channels, a change, and a word of the one warning that it then gives, if any.
CHANGES = {
    "a first weight": (lambda _: OptionalNorm(), assign(weight=nn.Parameter(ramp())), "weight has changed"),
    "a bias that is no parameter": (lambda _: OptionalNorm(), assign(bias=ramp()), "bias has changed"),
    "a weight of another shape": (LlamaNorm, assign(weight=nn.Parameter(ramp(8, 1, 1))), "weight has changed"),
    "a weight of one element": (LlamaNorm, assign(weight=nn.Parameter(ramp()[:1])), "weight has changed"),
    "a new weight": (LlamaNorm, assign(weight=nn.Parameter(ramp())), None),
    "a new eps": (LlamaNorm, assign(variance_epsilon=0.5), None),
    "an eps that is not read": (LiteralNorm, assign(variance_epsilon=0.5), None),
    "an eps for each channel": (LlamaNorm, assign(variance_epsilon=ramp()), "not a number"),
    "an attribute that is not read": (LlamaNorm, assign(note=[object]), None),
    "an attribute that was missing": (GemmaNorm, assign(gain=3.0), "gain has changed"),
    "a class's attribute": (GemmaNorm, lambda m, mp: mp.setattr(GemmaNorm, "offset", 0.0), "offset has changed"),
    "a global": (SwitchedNorm, lambda m, mp: mp.setitem(globals(), "DOUBLED", True), "DOUBLED has changed"),
    "a closure": (EnclosedNorm, lambda m, mp: mp.setattr(FACTOR, "cell_contents", 2), "has changed"),
    "a default": (DefaultedNorm, lambda m, mp: mp.setattr(DefaultedNorm._scaled, "__defaults__", (2,)), "has changed"),
    "a setting of torch's": (lambda _: nn.AvgPool2d(2), assign(stride=1), None),
    "a function of torch": (LlamaNorm, replace(torch, "rsqrt"), "rsqrt has changed"),
    "what torch's function calls": (LAYER, replace(torch, "layer_norm"), "layer_norm has changed"),
    "a module under another's name": (WideLayerNorm, lambda m, mp: mp.setattr(patch_support, "F", DOUBLING_F), "F has"),
    "torch's function": (GROUPS, replace(F, "group_norm"), "group_norm has changed"),
    "a variant's function": (WideLayerNorm, replace(F, "layer_norm"), "layer_norm has changed"),
    "a helper on the instance": (GemmaNorm, assign(_norm=torch.tanh), "_norm has changed"),
    "a helper on the class": (GemmaNorm, wrap(GemmaNorm, "_norm"), "_norm has changed"),
    "torch's forward": (GROUPS, wrap(nn.GroupNorm, "forward"), "forward has changed"),
    "a variant's forward": (LlamaNorm, wrap(LlamaNorm, "forward"), "forward has changed"),
    "a base's forward": (ChannelNorm, wrap(nn.LayerNorm, "forward"), "forward has changed"),
    "the activation's forward": (BatchNormAct, wrap(nn.ReLU, "forward"), None),
    "a property": (ScaledNorm, lambda m, mp: mp.setattr(ScaledNorm, "gain", property(lambda _: 2)), "gain has changed"),
    "what a property reads": (ScaledNorm, assign(steps=2), "gain has changed"),
    "no statistics": (BatchNormAct, assign(running_mean=None, running_var=None), "running_mean has changed"),
    "a float8 weight": (WideLayerNorm, assign(weight=nn.Parameter(ramp().to(torch.float8_e5m2))), "its parameters are"),
    "integers": (LlamaNorm, assign(weight=nn.Parameter(ramp().int(), False)), "its parameters are not"),
    "a padding mode": (lambda n: nn.Conv2d(n, n, 1, padding=1), assign(padding_mode="reflect"), "padding_mode"),
}
# Dynamo does not guard a graph against these, with or without `patch`, or cannot trace them.
EAGER_CHANGES = {
    "a method of tensors": (LlamaNorm, wrap(torch.Tensor, "mean"), "mean has changed"),
    "float8": (WideLayerNorm, to_float8, "its parameters are not"),
    "an eps in a tensor": (LAYER, assign(eps=torch.tensor(0.5)), "does not take its arguments"),
    "a subclass": (LAYER, lambda m, _: setattr(m, "weight", nn.Parameter(ramp().as_subclass(Doubling))), "not plain"),
    "a parametrization": (
        LlamaNorm,
        lambda m, _: parametrize.register_parametrization(m, "weight", nn.Tanh()),
        "parametrized",
    ),
}


def check_change(name, monkeypatch, compile=lambda module: module):
    make, change, reason = (CHANGES | EAGER_CHANGES)[name]
    module, x = randomized(make(8)), randn(*SHAPE)
    twin = patched(module, layers=True)
    run = compile(twin)
    for _ in range(2):  # the second call takes the shortcut that the first one left
        run(x)
    change(module, monkeypatch)
    change(twin, monkeypatch)
    with our_warnings() as said, calls() as seen:
        for _ in range(2):
            agree(run(x), module(x))
    assert (len(seen), len(said)) == ((0, 1) if reason else (2, 0)) and (not reason or reason in said[0])


@pytest.mark.parametrize("name", CHANGES | EAGER_CHANGES)
def test_a_change_after_patching(name, monkeypatch):
    check_change(name, monkeypatch)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_compiling(name, monkeypatch):
    check_change(name, monkeypatch, lambda twin: torch.compile(lambda x: twin(x), backend="eager", fullgraph=True))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_closure_is_checked_when_a_graph_is_compiled(factor, monkeypatch):
    module, x = randomized(EnclosedNorm(8)), randn(*SHAPE)
    twin = patched(module)
    monkeypatch.setattr(FACTOR, "cell_contents", factor)
    with our_warnings() as said, calls() as seen:
        agree(torch.compile(twin, backend="eager", fullgraph=True)(x), module(x))
    assert (len(seen), len(said)) == ((1, 0) if factor == 1 else (0, 1))


def test_the_kernels_are_back_once_a_change_is_undone_or_patched_again(monkeypatch):
    norm, x = patched(randomized(OptionalNorm())), randn(*SHAPE)
    with monkeypatch.context() as undone, pytest.warns(UserWarning, match="patch the model again"):
        wrap(OptionalNorm, "forward")(norm, undone)
        norm(x)
    with calls() as seen:
        plain = norm(x)
        norm.weight = nn.Parameter(ramp())
        tritonops.patch(norm)
        agree(norm(x), plain * ramp())
    assert seen == ["rms_norm"] * 2


@pytest.mark.parametrize(
    ("make", "owner", "name"),
    [
        (GROUPS, nn.GroupNorm, "forward"),
        (BATCH, nn.BatchNorm2d, "forward"),
        (nn.InstanceNorm2d, nn.InstanceNorm2d, "_apply_instance_norm"),
        (lambda _: nn.MaxPool2d(2), F, "max_pool2d"),
        (LlamaNorm, LlamaNorm, "forward"),
        (GemmaNorm, GemmaNorm, "_norm"),
        (ChannelNorm, nn.LayerNorm, "forward"),
        (WideLayerNorm, F, "layer_norm"),
        (SwitchedNorm, SwitchedNorm, "forward"),  # whose wrapper is from the class's own file
    ],
)
def test_a_wrapper_from_before_patching_still_runs(make, owner, name, monkeypatch):
    module, original, ran = randomized(make(8)), getattr(owner, name), []

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        ran.append(name)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    report = tritonops.patch(module)
    assert not ran and not report.swapped and any(word in report.left[0].outcome for word in ("wrapped", "a list"))
    module(randn(*SHAPE))
    assert ran == [name]


def test_a_hook_for_all_modules_sees_the_activation():
    twin, seen = patched(randomized(BatchNormAct(8))), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m).__name__)):
        with pytest.warns(UserWarning, match="hooks"):
            twin(randn(*SHAPE))
    assert seen == ["Identity", "ReLU", "BatchNormAct"]


def test_a_weight_that_broadcasts_the_input():
    norm, x = randomized(LlamaNorm(8)), randn(4, 1)
    with pytest.warns(UserWarning, match="width"):
        agree(patched(norm)(x), norm(x))


def test_a_plain_tensor_in_place_of_a_buffer_gets_its_gradient():
    class FrozenNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma = nn.Buffer(ramp())

        def forward(self, x):
            return F.rms_norm(x, (8,), self.gamma, 1e-5)

    norm, x = patched(FrozenNorm()), randn(4, 8)
    del norm.gamma
    norm.gamma = ramp().requires_grad_()
    with torch.enable_grad(), pytest.warns(UserWarning, match="autograd is recording"):
        norm(x).sum().backward()
    agree(norm.gamma.grad, F.rms_norm(x, (8,), eps=1e-5).sum(0))


def test_a_refused_batch_is_counted_once():
    norm = randomized(nn.BatchNorm2d(8)).train()
    norm.eps = torch.tensor(0.5)
    twin, x = patched(norm), randn(*SHAPE)
    with pytest.warns(UserWarning, match="does not take"):
        agree(twin(x), norm(x))
    torch.testing.assert_close(twin.state_dict(), norm.state_dict())


@pytest.mark.parametrize("steps", ["+-p", "p+-", "p+-p", "p+u-p", "p+-up", "p+"])
def test_accelerates_hooks_come_and_go(steps):
    hooks = pytest.importorskip("accelerate.hooks")
    act = {
        "+": lambda model: [hooks.add_hook_to_module(module, hooks.ModelHook()) for module in model.modules()],
        "-": lambda model: hooks.remove_hook_from_module(model, recurse=True),
        "p": functools.partial(tritonops.patch, replace="all"),
        "u": tritonops.unpatch,
    }
    layers = [nn.GroupNorm(2, 8), LlamaNorm(8), *[BatchNormAct(8)] * ("-" in steps)]
    model, x = randomized(nn.Sequential(*layers)), randn(*SHAPE)
    want = model(x)
    for step in steps:
        act[step](model)
    with calls() as seen:
        agree(model(x), want)
        agree(copy.deepcopy(model)(x), want)
    assert len(seen) == 2 * len(layers)


def test_a_loaded_module_is_verified_against_the_code_that_loads_it(monkeypatch):
    module, x = randomized(GemmaNorm(8)), randn(*SHAPE)
    saved = pickle.dumps(patched(module))
    monkeypatch.setattr(GemmaNorm, "offset", 0.0)
    with calls() as seen:
        agree(pickle.loads(saved)(x), module(x))
    assert seen == ["rms_norm"]
    monkeypatch.setattr(GemmaNorm, "offset", 2.0)
    with pytest.warns(UserWarning, match="when it was loaded"):
        agree(pickle.loads(saved)(x), module(x))


MAKERS = [GROUPS, LAYER, BATCH, nn.RMSNorm, lambda n: nn.InstanceNorm2d(n, affine=True), lambda _: nn.AvgPool2d(2)]
MAKERS += [LlamaNorm, GemmaNorm, lambda _: OptionalNorm(), BatchNormAct, ChannelNorm, WideLayerNorm]
TENSORS = ("weight", "bias", "running_mean", "running_var")


def random_step(rng, monkeypatch, cls):
    """A function that does the same to either twin, and returns it."""

    def setting(name, value):
        def step(module):
            module._parameters.pop(name, None)
            module._buffers.pop(name, None)
            vars(module).pop(name, None)
            setattr(module, name, copy.deepcopy(value))
            return module

        return step

    def wrapping(module):
        monkeypatch.setattr(cls, "forward", doubling(cls.forward))
        return module

    def hooking(module):
        module.register_forward_hook(doubled_output)
        return module

    tensor = rng.choice([ramp(), ramp(), ramp(8, 1, 1), ramp()[:1], ramp().double(), ramp().to(torch.float8_e5m2)])
    value = rng.choice([None, tensor, nn.Parameter(tensor)])
    name, number = rng.choice(["eps", "variance_epsilon", "offset", "gain", "momentum"]), rng.choice([0.25, 1, None])
    act, training = rng.choice([nn.Tanh(), nn.Softplus(), nn.ReLU6()]), rng.random() < 0.5
    return rng.choice(
        [
            *[setting(rng.choice(TENSORS), value)] * 3,
            *[setting(name, number)] * 2,
            setting("act", act),
            setting("num_groups", 4),
            lambda module: module.train(training),
            lambda module: module.double(),
            copy.deepcopy,
            saved_and_loaded,
            wrapping,
            hooking,
        ]
    )


def doubled_output(module, args, y):
    return 2 * y


@pytest.mark.parametrize("seed", range(48))
def test_random_changes_leave_twins_alike(seed, monkeypatch):
    rng = random.Random(seed)
    module = randomized(MAKERS[seed % len(MAKERS)](8))
    twin, when = copy.deepcopy(module), rng.randrange(2)
    for turn in range(5):
        if turn == when or rng.random() < 0.2:
            swapped = tritonops.patch(twin, replace="all").swapped
        elif turn < when:
            swapped = []
        step = random_step(rng, monkeypatch, type(module))
        module, twin = step(module), step(twin)
        dtypes = [t.dtype for t in module.state_dict().values() if t.dtype == torch.float64]
        x, before = randn(*SHAPE, dtype=rng.choice([torch.float32, *dtypes])), copy.deepcopy(module)
        try:
            want = module(x)
        except (AttributeError, RuntimeError, TypeError, ValueError):  # there is nothing to be like
            module = before
            continue
        warned = bool(swapped and vars(twin)["_tritonops"].warned)
        with our_warnings() as said, calls() as seen:
            got = twin(x)
        agree(got, want)
        assert len(said) <= 1 and not (seen and said) and (seen or said or warned or not swapped)
        torch.testing.assert_close(dict(twin.named_buffers()), dict(module.named_buffers()))
