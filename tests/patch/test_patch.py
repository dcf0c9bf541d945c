"""tritonops.patch: the same results, dtypes and strides, or the layer is left alone and the report says why."""

import copy
import importlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from model_support import STOCK, agree, calls, exact_convolutions, randomized
from patch_support import ChannelNorm, Llama, LlamaNorm, patched, randn, saved_and_loaded
from support import channels_last
from torch import nn

import tritonops

pytestmark = pytest.mark.filterwarnings("error:tritonops")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad(), exact_convolutions():
        yield


def layouts(x):
    """The same shape: contiguous, channels-last, and slices of both."""
    wide = torch.cat([x, x], 1)
    return [x, channels_last(x), wide[:, : x.shape[1]], channels_last(wide)[:, : x.shape[1]]]


@pytest.mark.parametrize("name", STOCK)
def test_torch_modules_keep_values_and_strides(name):
    args, kwargs, shape = STOCK[name]
    module = randomized(getattr(nn, name)(*args, **kwargs))
    twin, x = patched(module), randn(*shape)
    with calls() as seen:
        warnings.filterwarnings("ignore", "tritonops: BatchNorm.*permuted")
        for view in (*layouts(x), x.transpose(0, -1).contiguous().transpose(0, -1)):
            agree(twin(view), module(view), strides=True)
    assert len(seen) >= (2 if "BatchNorm" in name else 5)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_indices_and_unpooling_keep_their_strides(rank):
    pool, unpool = getattr(nn, f"MaxPool{rank}d")(2, return_indices=True), getattr(nn, f"MaxUnpool{rank}d")(2)
    for x in layouts(randn(2, 3, *[4] * rank))[:2]:
        agree(patched(pool)(x), pool(x), strides=True)
        agree(patched(unpool)(*pool(x), output_size=x.shape), unpool(*pool(x), output_size=x.shape), strides=True)


@pytest.mark.parametrize("width_stride", [8, 128], ids=["channels-last", "ambiguous"])
def test_the_stride_of_a_dim_of_size_1_decides_a_layout_as_in_torch(width_stride):
    x = randn(3 * 128).as_strided((3, 8, 16, 1), (128, 1, 8, width_stride))
    for module in (nn.AvgPool2d((2, 1)), randomized(nn.GroupNorm(2, 8))):
        agree(patched(module)(x), module(x), strides=True)


def test_view_after_a_norm_of_channels_last_input():
    norm, x = nn.InstanceNorm2d(4), channels_last(randn(2, 4, 3, 5))
    agree(patched(norm)(x).view(2, -1), norm(x).view(2, -1))
    for module in (norm, randomized(nn.GroupNorm(2, 4))):
        kept = patched(module, keep_channels_last=True)(x)
        assert kept.is_contiguous(memory_format=torch.channels_last)
        agree(kept, module(x))


FIRST, LAST = (2, 8, 3, 8), (2, 3, 5, 8)  # width equals channels, so a norm over the wrong dim would not raise
WAN = "diffusers.models.autoencoders.autoencoder_kl_wan"
VARIANTS = {
    "timm.layers:BatchNormAct2d": ((8,), {}, FIRST, "batch_norm + relu"),
    "timm.layers:BatchNormAct2d:": ((8,), {"act_layer": nn.Mish}, FIRST, "batch_norm"),
    "timm.layers:FrozenBatchNormAct2d": ((8,), {}, FIRST, "batch_norm + relu"),
    "timm.layers:GroupNormAct": ((8, 2), {"act_layer": nn.SiLU}, FIRST, "group_norm + silu"),
    "timm.layers:LayerNorm": ((8,), {}, LAST, "layer_norm"),
    "timm.layers:LayerNorm2d": ((8,), {}, FIRST, "layer_norm over dim 1"),
    "timm.layers:RmsNorm2d": ((8,), {}, FIRST, "rms_norm over dim 1"),
    "timm.layers.grn:GlobalResponseNorm": ((8,), {}, LAST, "global_response_norm"),
    "timm.layers.grn:GlobalResponseNorm:": ((8,), {"channels_last": False}, FIRST, "global_response_norm"),
    "torchvision.ops:FrozenBatchNorm2d": ((8,), {}, FIRST, "batch_norm"),
    "torchvision.models.convnext:LayerNorm2d": ((8,), {}, FIRST, "layer_norm over dim 1"),
    "transformers.models.llama.modeling_llama:LlamaRMSNorm": ((8,), {}, LAST, "rms_norm"),
    "transformers.models.gemma.modeling_gemma:GemmaRMSNorm": ((8,), {}, LAST, "rms_norm with 1 + weight"),
    "transformers.models.t5.modeling_t5:T5LayerNorm": ((8,), {}, LAST, "rms_norm"),
    "transformers.models.convnextv2.modeling_convnextv2:ConvNextV2GRN": ((8,), {}, LAST, "global_response_norm"),
    "diffusers.models.normalization:RMSNorm": ((8, 1e-6), {"bias": True}, LAST, "rms_norm"),
    "diffusers.models.normalization:FP32LayerNorm": ((8,), {}, LAST, "layer_norm"),
    "diffusers.models.normalization:GlobalResponseNorm": ((8,), {}, LAST, "global_response_norm"),
    f"{WAN}:WanRMS_norm": ((8,), {"images": False}, (2, 8, 3, 2, 8), "normalize over dim 1"),
    f"{WAN}:WanRMS_norm:": ((8,), {"channel_first": False, "bias": True}, LAST, "normalize"),
}


def variant(name):
    path, cls = name.split(":")[:2]
    pytest.importorskip(path.partition(".")[0])
    args, kwargs, shape, _ = VARIANTS[name]
    return randomized(getattr(importlib.import_module(path), cls)(*args, **kwargs)), randn(*shape)


def same_or_refused(twin, module, x):
    try:
        want = module(x)
    except RuntimeError:  # torch itself has no kernel for this mix of dtypes
        return
    got = twin(x)
    assert got.dtype == want.dtype
    agree(got.bfloat16(), want.bfloat16())


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_keep_values_strides_and_dtypes(name):
    module, x = variant(name)
    twin = copy.deepcopy(module)
    assert [entry.outcome for entry in tritonops.patch(twin, replace="all").swapped] == [VARIANTS[name][-1]]
    assert isinstance(twin, type(module)) and type(twin).__name__ == type(module).__name__
    with calls() as seen:
        for view in layouts(x):
            agree(twin(view), module(view), strides=True)
    assert len(seen) == 4
    same_or_refused(twin, module, x.bfloat16())
    for dtype in (torch.bfloat16, torch.float32):
        same_or_refused(twin.bfloat16(), module.bfloat16(), x.to(dtype))


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_compile_whole_with_dynamic_shapes(name):
    module, x = variant(name)
    with calls() as seen:
        agree(torch.compile(patched(module), backend="eager", fullgraph=True, dynamic=True)(x), module(x), strides=True)
    assert len(seen) == 1


def test_a_norm_over_dim_1_writes_its_result_where_torch_would():
    module, x = variant("timm.layers:RmsNorm2d")
    twin, written = patched(module), []
    with calls(lambda request: written.append(request.arguments["out"])):
        assert twin(x).data_ptr() == written[0].data_ptr()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*VARIANTS, *STOCK])
def test_dtypes_under_autocast(name):
    if name in STOCK:
        module, x = randomized(getattr(nn, name)(*STOCK[name][0], **STOCK[name][1])), randn(*STOCK[name][2])
    else:
        module, x = variant(name)
    twin = patched(module)
    with torch.autocast("cuda", torch.float16):
        for weights in (torch.float32, torch.float16):
            for dtype in (torch.float32, torch.float16):
                same_or_refused(twin.to(weights), module.to(weights), x.to(dtype))


def test_transposed_input_to_a_spelled_out_norm_keeps_its_strides():
    norm, x = randomized(LlamaNorm(8)), randn(2, 5, 3, 8).transpose(1, 2)
    agree(patched(norm)(x), norm(x), strides=True)


def impostor(forward, **attributes):
    module = randomized(type("LlamaRMSNorm", (Llama,), {"forward": forward})(8))
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def root_mean_square(x):
    return x.pow(2).mean(-1, keepdim=True).sqrt()


def remembering(m, x):
    m.calls += 1
    return Llama.forward(m, x)


def guessing(m, x):
    return Llama.forward(m, x.movedim(1, -1)).movedim(-1, 1) if x.shape[1] == 8 else Llama.forward(m, x)


IMPOSTORS = {
    "eps outside the root": (
        lambda m, x: m.weight * x / (root_mean_square(x) + m.variance_epsilon),
        "no known formula",
    ),
    "another eps": (lambda m, x: F.rms_norm(x, (8,), m.weight, 2 * m.variance_epsilon), "no known formula"),
    "weight unused": (lambda m, x: F.rms_norm(x, (8,), None, m.variance_epsilon), "no known formula"),
    "slightly scaled": (lambda m, x: Llama.forward(m, x) * 1.001, "no known formula"),
    "normalizes with a high floor": (lambda m, x: F.normalize(x, dim=-1, eps=1e-4) * 8**0.5 * m.weight, "normalize"),
    "normalizes to another length": (lambda m, x: F.normalize(x, dim=-1) * 3 * m.weight, "normalize"),
    "clamps far out": (lambda m, x: Llama.forward(m, x.clamp(-1e4, 1e4)), "calls clamp"),
    "branches on data": (lambda m, x: x if x.sum() > 1e9 else Llama.forward(m, x), "calls"),
    "in place": (lambda m, x: x.mul_(0).add_(x), "changes its input"),
    "keeps state": (remembering, "its own state"),
    "guesses the layout": (guessing, "guesses the channel dim"),
    "widens": (lambda m, x: Llama.forward(m, x).float(), "dtype"),
    "gated with no activation": (lambda m, x, gate: Llama.forward(m, x) * gate, "no known formula"),
    "takes three inputs": (lambda m, x, gate, shift: Llama.forward(m, x), "more than an input and a gate"),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_a_familiar_name_proves_nothing(name):
    forward, reason = IMPOSTORS[name]
    module = impostor(forward, calls=0, variance_epsilon=1e-6)
    before, random_state = type(module), torch.get_rng_state()
    report = tritonops.patch(module)
    assert not report.swapped and reason in report.left[0].outcome
    assert type(module) is before and module.calls == 0 and torch.equal(torch.get_rng_state(), random_state)


def test_calls_that_the_probe_did_not_cover_go_to_torch():
    def forward(m, x, gate=None):
        y = Llama.forward(m, x) * (2 if x.dim() == 3 else 1) * (3 if m.training else 1)
        return y if gate is None else y * gate

    module = impostor(forward)
    twin, x = patched(module), randn(4, 8)
    for args, training, reason in [
        ((x, x), False, "more arguments"),
        ((x[None],), False, "rank"),
        ((x,), True, "training"),
    ]:
        with pytest.warns(UserWarning, match=reason):
            agree(twin.train(training)(*args), module.train(training)(*args))


def test_a_subclass_is_not_taken_for_its_base():
    class Activated(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    class Shifted(nn.InstanceNorm2d):
        def _apply_instance_norm(self, x):
            return super()._apply_instance_norm(x) + 1

    class Padded(nn.MaxPool2d):
        def forward(self, x):
            return super().forward(F.pad(x, (0, 1, 0, 1)))

    class Renamed(nn.LayerNorm): ...

    model = randomized(nn.Sequential(Activated(6), Shifted(6), Padded(2, 1), ChannelNorm(6), Renamed(6)))
    twin, x = copy.deepcopy(model), randn(2, 6, 3, 6)
    report = tritonops.patch(twin)
    assert [e.name for e in report.left] == ["0", "1", "2"] and [e.name for e in report.swapped] == ["3", "4"]
    agree(twin(x), model(x))


def test_a_tail_changed_or_hooked_after_patching():
    module, x = variant("timm.layers:BatchNormAct2d")
    twin = patched(module)
    module.act, twin.act = nn.GELU("tanh"), nn.GELU("tanh")
    agree(twin(x), module(x))
    seen = []
    twin.act.register_forward_hook(lambda *_: seen.append("act"))
    with pytest.warns(UserWarning, match="hooks"):
        agree(twin(x), module(x))
    assert seen == ["act"]


def test_modules_that_cannot_be_vouched_for():
    wrapped, parametrized = nn.LayerNorm(4), nn.LayerNorm(4)
    wrapped.forward = lambda x: x
    nn.utils.parametrize.register_parametrization(parametrized, "weight", nn.Tanh())
    encoder = nn.TransformerEncoderLayer(4, 2, 8)
    scripted = torch.jit.script(nn.LayerNorm(4))
    report = tritonops.patch(nn.ModuleList([wrapped, parametrized, nn.LazyBatchNorm1d(), scripted, encoder]))
    reasons = ["replaced on the instance", "parametrized", "lazy", "TorchScript", *["without calling it"] * 2]
    assert not report.swapped and all(why in entry.outcome for why, entry in zip(reasons, report.left, strict=True))


def small_model():
    layers = [nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), ChannelNorm(6), nn.MaxPool2d(2), nn.Linear(3, 8), LlamaNorm(8)]
    return randomized(nn.Sequential(*layers)), randn(2, 3, 4, 6)


OPS = ["batch_norm", "layer_norm", "max_pool2d", "rms_norm"]


def test_idempotent_and_reversible_with_keys_and_hooks_kept():
    model, x = small_model()
    model[1].register_forward_hook(lambda module, args, y: y * 2 + 1)
    classes, state, want = [type(m) for m in model], model.state_dict(keep_vars=True), model(x)
    assert tritonops.patch(model, replace="all") == tritonops.patch(model, replace="all")
    assert type(model[1]).__mro__[1] is nn.BatchNorm2d
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [(k, id(v)) for k, v in state.items()]
    with calls() as seen:
        agree(model(x), want)
        tritonops.unpatch(model)
        assert torch.equal(model(x), want)
    assert seen == OPS and [type(m) for m in model] == classes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_reads_its_own_parameters(duplicate):
    model, x = small_model()
    tritonops.patch(model, replace="all")
    twin = randomized(duplicate(model)).double()
    twin[5].variance_epsilon = 0.5
    with calls() as seen:
        got = twin(x.double())
    tritonops.unpatch(twin)
    assert seen == OPS and type(twin[5]) is LlamaNorm
    agree(got, twin(x.double()))


def test_patching_on_the_meta_device():
    model, x = small_model()
    with torch.device("meta"):
        empty = copy.deepcopy(model).to("meta")
        assert len(tritonops.patch(empty).swapped) == 4
    empty.load_state_dict(model.state_dict(), assign=True)
    agree(empty(x), model(x))


def test_training_stays_right_and_warns_once():
    model, x = small_model()
    twin = patched(model)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught, calls() as seen:
        warnings.simplefilter("always")
        for each in (model, twin):
            each.train()(x).square().sum().backward()
    assert not seen and [("autograd is recording" in str(w.message)) for w in caught].count(True) == 1
    torch.testing.assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_vmap_and_tracing_use_torch():
    norm, x = randomized(nn.LayerNorm(8)), randn(3, 4, 8)
    with pytest.warns(UserWarning, match="torch.func"):
        agree(torch.vmap(patched(norm))(x), norm(x))
    agree(torch.fx.symbolic_trace(nn.Sequential(patched(norm)))(x), norm(x))
    with pytest.warns(UserWarning, match="not a tensor"):
        agree(torch.fx.symbolic_trace(patched(norm))(x), norm(x))


def test_skip_leaves_the_ops_that_it_names():
    model, x = small_model()
    want = model(x)
    report = tritonops.patch(model, skip=("batch_norm", "rms_norm"), replace="all")
    assert [(e.name, e.outcome) for e in report.left] == [("1", "skip names batch_norm"), ("5", "skip names rms_norm")]
    with pytest.raises(ValueError, match=r"skip must name ops .* got 'BatchNorm2d'"):
        tritonops.patch(model, skip=["BatchNorm2d"])
    with calls() as seen:
        agree(model(x), want)
    assert seen == ["layer_norm", "max_pool2d"]


def test_layers_only_when_asked():
    model, x = small_model()
    with calls() as seen:
        agree(patched(model, layers=True)(x), model(x), strides=True)
    assert seen == ["conv2d", *OPS[:3], "linear", OPS[3]]
    conv = model[0].to(memory_format=torch.channels_last)
    agree(patched(conv, layers=True)(channels_last(x)), conv(channels_last(x)), strides=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_patched_model_compiles_whole(dtype):
    model, x = small_model()
    model[:5].to(dtype)  # the last norm then has mixed dtypes
    with calls() as seen:
        got = torch.compile(patched(model), backend="aot_eager", fullgraph=True)(x.to(dtype))
    assert seen == OPS and torch.equal(got, patched(model)(x.to(dtype)))


def test_the_report_reads_well():
    model = nn.ModuleDict({f"n{i}": nn.LayerNorm(4) for i in range(3)} | {"a\x1b[2J": nn.FractionalMaxPool2d(2, 2)})
    assert str(tritonops.patch(model, replace="all")).splitlines() == [
        "3 swapped",
        "    3 x LayerNorm -> layer_norm  (n0, n1, ...)",
        "1 left to PyTorch",
        r"    1 x FractionalMaxPool2d: it has a forward of its own  (a\x1b[2J)",
    ]
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got a dict"):
        tritonops.patch({})
