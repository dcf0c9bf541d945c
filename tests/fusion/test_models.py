"""Small configurations of real architectures give the untouched model's results through both routes."""

import copy

import pytest
import torch
from model_support import agree, calls
from support import DEVICE
from torch.utils._pytree import tree_map_only
from tritonops.bench._models.zoo import MODELS, randomize_norms

import tritonops


def benchmarked(name):
    pytest.importorskip(MODELS[name].package)
    model, x = MODELS[name].build(True)
    return model, (x,), {}


def torchvision_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    return resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=10), (torch.randn(1, 3, 16, 16),), {}


def vit():
    options = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 10}
    return pytest.importorskip("timm").create_model("vit_tiny_patch16_224", **options), (torch.randn(2, 3, 16, 16),), {}


def language_model(family, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, num_attention_heads=2, use_cache=False, **options)
    return getattr(transformers, f"{family}Model")(config), (torch.randint(32, (2, 5)),), {"return_dict": False}


def unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model, (torch.randn(1, 4, 4, 4), torch.tensor([10]), torch.randn(1, 3, 8)), {"return_dict": False}


def vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = pytest.importorskip("diffusers").AutoencoderKL(**blocks, block_out_channels=(8, 16), norm_num_groups=2)
    return model, (torch.randn(1, 3, 8, 8),), {"return_dict": False}


def wan_vae():
    module = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")
    return module.WanResidualBlock(4, 8), (torch.randn(1, 4, 2, 3, 4),), {}


def flux():
    module = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    image, text, time, angles = torch.randn(1, 4, 16), torch.randn(1, 3, 16), torch.randn(1, 16), torch.randn(7, 8)
    return module.FluxTransformerBlock(16, 2, 8), (image, text, time, (angles.cos(), angles.sin())), {}


def wan():
    module = pytest.importorskip("diffusers.models.transformers.transformer_wan")
    video, text, time, angles = (
        torch.randn(1, 5, 16),
        torch.randn(1, 3, 16),
        torch.randn(1, 6, 16),
        torch.randn(5, 1, 8),
    )
    return (
        module.WanTransformerBlock(16, 32, 2, cross_attn_norm=True),
        (video, text, time, (angles.cos(), angles.sin())),
        {},
    )


ARCHITECTURES = {
    "resnet": lambda: benchmarked("resnet50"),
    "torchvision_resnet": torchvision_resnet,
    "convnext_v2": lambda: benchmarked("convnextv2_tiny"),
    "vit": vit,
    "bert": lambda: language_model("Bert"),
    "llama": lambda: language_model("Llama"),
    "gemma3": lambda: language_model("Gemma3Text", num_key_value_heads=1, head_dim=8),
    "qwen3": lambda: language_model("Qwen3", num_key_value_heads=1, head_dim=8),
    "flux": flux,
    "wan": wan,
    "wan_vae": wan_vae,
    "unet": unet,
    "vae": vae,
}
MAIN = ["resnet", "convnext_v2", "llama", "gemma3", "qwen3", "flux", "wan_vae", "vae"]
ROTATED = {"gemma3": 2, "qwen3": 2, "flux": 4, "wan": 2}  # norms of queries and keys
SLOW = pytest.mark.exhaustive
EVERY = [pytest.param(name, marks=[SLOW] * (name not in ("resnet", "llama"))) for name in ARCHITECTURES]


def built(name, memory_format=torch.channels_last):
    """The model, a function that runs it or a stand-in, and its result."""
    model, args, kwargs = ARCHITECTURES[name]()
    model = randomize_norms(model).eval().to(DEVICE)
    if all(parameter.dim() < 5 for parameter in model.parameters()):
        model = model.to(memory_format=memory_format)
    args = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), args)
    args = [x.contiguous(memory_format=memory_format) if torch.is_tensor(x) and x.dim() == 4 else x for x in args]
    return model, lambda m: m(*args, **kwargs), model(*args, **kwargs)


def norms(model, kind="norm"):
    return [name for name, m in model.named_modules() if kind in type(m).__name__.lower() and not list(m.children())]


def compiled(model, run, want):
    backend = tritonops.Backend(compiler="eager")
    with calls() as seen:
        agree(run(torch.compile(model, backend=backend)), want, strides=True)
    assert len(seen) == len(backend.report.swapped) and not backend.report.left
    return [entry.kind for entry in backend.report.swapped]


@pytest.mark.filterwarnings("error:tritonops")
@pytest.mark.parametrize("name", EVERY)
def test_patched(name):
    model, run, want = built(name)
    report = tritonops.patch(model, replace="all")
    assert not report.left and set(norms(model)) <= {entry.name for entry in report.swapped}
    with calls() as seen:
        agree(run(model), want, strides=True)
    assert len(seen) == len(report.swapped)


@pytest.mark.parametrize("name", EVERY)
def test_compiled(name):
    model, run, want = built(name)
    chains = compiled(model, run, want)
    assert sum("norm" in chain for chain in chains) == len(norms(model))
    if "resnet" in name:
        assert chains.count("batch_norm + add + relu") == 4  # one a block
        assert chains.count("batch_norm") == sum("downsample" in norm for norm in norms(model))
    if name in ("vae", "unet"):
        activated = [norm for norm in norms(model, "groupnorm") if "attentions" not in norm]
        assert sum(chain.endswith("group_norm + silu") for chain in chains) == len(activated)
    if name in ("vit", "bert", "llama"):
        assert sum(chain.startswith("add + ") for chain in chains) >= len(chains) - 1
    assert chains.count("rms_norm + rotation") == ROTATED.get(name, 0)
    if name == "flux":
        assert chains.count("mul + add + layer_norm + mul + add") == 2
    if name == "wan_vae":
        assert chains == ["normalize + mul + mul + silu + pad"] * 2
    if name == "convnext_v2":
        assert chains.count("gelu + global_response_norm") == 4


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(n, marks=SLOW) for n in (*ROTATED, "wan_vae", "convnext_v2"))]
)
def test_patched_then_compiled(name):
    model, run, want = built(name, torch.contiguous_format)
    report = tritonops.patch(model)
    chains = compiled(model, run, want)
    assert len(chains) == len(report.swapped) and chains.count("rms_norm + rotation") == ROTATED.get(name, 0)
    assert name != "llama" or chains.count("add + rms_norm") == 2


@pytest.mark.parametrize("name", [pytest.param(n, marks=[SLOW] * (n not in ("llama", "wan_vae"))) for n in MAIN])
def test_by_the_rule(name, cheap_ops):
    """Patched, so that its ops are first handed back, and then taken again where they gain."""
    model, run, want = built(name)
    tritonops.patch(model)
    backend = tritonops.Backend(compiler="eager", replace="gains")
    with calls() as seen:
        agree(run(torch.compile(model, backend=backend)), want, strides=True)
    assert len(seen) == len(backend.report.swapped) > 0


def test_patch_serves_the_norms_outside_of_compiled_blocks():
    model, run, want = built("unet")
    backend = tritonops.Backend(compiler="eager")
    tritonops.patch(model, keep_channels_last=True, replace="all")
    model.compile_repeated_blocks(backend=backend, fullgraph=True)
    with calls() as seen:
        agree(run(model), want)
    assert seen.count("group_norm") == len(norms(model, "groupnorm"))
    assert sum(entry.kind == "add + layer_norm" for entry in backend.report.swapped) == 2


@SLOW
@pytest.mark.parametrize("replace", ["all", None])
@pytest.mark.parametrize("name", MAIN)
def test_through_inductor(name, replace, cheap_ops):
    model, run, want = built(name, torch.contiguous_format)
    backend = tritonops.Backend(replace=replace)
    with calls() as seen:
        agree(run(torch.compile(model, backend=backend)), want, strides=True)
    assert len(seen) == len(backend.report.swapped) > 0
    assert replace != "all" or not backend.report.left


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet", "convnext_v2", "llama"])
def test_under_autocast(name):
    model, run, _ = built(name)
    tritonops.patch(twin := copy.deepcopy(model), replace="all")
    with torch.autocast("cuda", torch.float16):
        want = run(model)
        for variant in (
            twin,
            *(torch.compile(m, backend=tritonops.Backend(compiler="aot_eager")) for m in (model, twin)),
        ):
            got = run(variant)
            torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
