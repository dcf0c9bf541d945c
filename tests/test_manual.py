"""Runs the code of the README and the recipes, with small random models in place of the downloads."""

import re
from pathlib import Path

import pytest
import torch
from model_support import calls
from support import DEVICE

import tritonops
from tritonops._core.report import Report

ROOT = Path(__file__).parents[1]


def run(page, heading, **names):
    """The Python blocks under a heading, and what they define."""
    section = (ROOT / page).read_text().split(f"# {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert blocks
    exec("".join(blocks).replace('"cuda"', repr(DEVICE)), names)
    return names


@pytest.fixture(autouse=True)
def backend(monkeypatch, tmp_path):
    """Models this small would gain nothing, so it takes every match."""
    torch.compiler.reset()
    monkeypatch.chdir(tmp_path)
    for name, value in {"replace": "all", "compiler": "eager", "report": Report()}.items():
        monkeypatch.setattr(tritonops.backend, name, value)
    return tritonops.backend


@pytest.fixture
def classifier(monkeypatch):
    timm = pytest.importorskip("timm")
    small = {"patch_size": 56, "depths": (1, 0, 0, 0), "dims": (8,) * 4, "output_stride": 8, "num_classes": 10}
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name, **small))


def test_links_lead_to_pages_and_headings():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tools/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            headings = [re.sub(r"[^\w -]", "", line).lower().split() for line in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in map("-".join, headings), (page.name, path, anchor)


def test_the_readme(backend):
    shapes = {"h": (2, 4096), "residual": (2, 4096), "weight": (4096,), "x": (2, 32, 3, 3), "temb": (2, 32)}
    tensors = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
    model = torch.nn.GroupNorm(32, 32).to(DEVICE)
    with torch.no_grad():
        want = model(tensors["x"])
        with calls() as seen:
            names = run("README.md", "tritonops", model=model, gamma=model.weight, beta=model.bias, **tensors)
        torch.testing.assert_close(names["compiled"](tensors["x"]), want)
    assert seen == ["rms_norm", "group_norm", "quantized_rms_norm"] and backend.report.swapped


@pytest.fixture
def pipeline(monkeypatch):
    diffusers = pytest.importorskip("diffusers")

    class Pipeline(diffusers.StableDiffusionPipeline):
        def encode_prompt(self, *args, **kwargs):
            return tuple(torch.randn(2, 1, 3, 8).to(DEVICE))

        def __call__(self, prompt, num_inference_steps):
            torch.manual_seed(0)
            return super().__call__(prompt, num_inference_steps=1)

    small = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2, "sample_size": 8}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    unet = diffusers.UNet2DConditionModel(**small, **blocks, cross_attention_dim=8)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = Pipeline(diffusers.AutoencoderKL(**small), None, None, unet, scheduler, None, None, None, False)
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda name, torch_dtype: pipe)
    return pipe


@pytest.mark.exhaustive
def test_a_diffusers_pipeline(pipeline, backend):
    assert run("docs/recipes.md", "A diffusers pipeline")["result"].size == (8, 8)
    assert sum("group_norm" in entry.kind and "silu" in entry.kind for entry in backend.report.swapped) == 16


@pytest.mark.exhaustive
def test_a_pipeline_with_offloading(pipeline, monkeypatch):
    if DEVICE == "cpu":  # diffusers would name it "cpu:0", on which accelerate fails
        accelerate = pytest.importorskip("accelerate")
        offload = accelerate.cpu_offload
        monkeypatch.setattr(accelerate, "cpu_offload", lambda model, device, **more: offload(model, "cpu", **more))
    names = run("docs/recipes.md", "A pipeline with offloading")
    assert [entry.outcome for entry in names["enabled"].report.swapped] == ["group_norm"]
    plain = pipeline("", 1).images[0]
    assert max(abs(a - b) for a, b in zip(names["result"].tobytes(), plain.tobytes(), strict=True)) <= 1  # of 255


def test_an_application_that_you_do_not_own():
    class Offloaded(torch.nn.GroupNorm):
        def forward(self, x):
            return torch.nn.functional.group_norm(x, self.num_groups, self.weight.to(x), self.bias.to(x), self.eps)

    norm, x = Offloaded(2, 8).half(), torch.randn(1, 8, 4, 4, device=DEVICE)
    with torch.inference_mode():
        with run("docs/recipes.md", "An application that you do not own")["enabled"], calls() as seen:
            result = norm(x)
        torch.testing.assert_close(result, norm(x))
    assert seen == ["group_norm"]


@pytest.mark.exhaustive
def test_generate(monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, eos_token_id=None, **sizes)).eval()
    prompt = transformers.BatchEncoding({"input_ids": torch.tensor([[5, 6, 7]])})
    want = model.generate(**prompt, max_new_tokens=20)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda name, dtype: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: lambda *args, **kwargs: prompt)
    with calls() as seen:
        assert torch.equal(run("docs/recipes.md", "transformers' `generate`")["result"].cpu(), want)
    assert seen == ["rms_norm"] * 3 * 20


@pytest.mark.exhaustive
def test_a_timm_classifier(classifier, backend):
    names = run("docs/recipes.md", "A timm classifier")
    with torch.inference_mode():
        torch.testing.assert_close(names["result"], names["model"].forward(names["images"]), rtol=0.01, atol=0.01)
    assert any("global_response_norm" in entry.outcome for entry in backend.report.swapped)


@pytest.mark.exhaustive
def test_a_server(classifier, backend, monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "compiler", "inductor")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    names = run("docs/recipes.md", "A server that never compiles")
    assert names["result"].shape == (5, 10) and (tmp_path / "artifacts.bin").stat().st_size and backend.report.swapped
    with torch.inference_mode(), torch.compiler.set_stance("fail_on_recompile"):
        images = torch.randn(3, 3, 336, 280).to(DEVICE, torch.half)
        torch.testing.assert_close(names["model"](images), names["model"].forward(images), rtol=0.01, atol=0.01)


@pytest.mark.exhaustive
def test_sentence_transformers(monkeypatch, tmp_path):
    package, transformers = pytest.importorskip("sentence_transformers"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=6, **sizes)).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "norm"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    model = package.SentenceTransformer(str(tmp_path), device=DEVICE, local_files_only=True)
    want = model.encode(["A norm and a pool."])
    monkeypatch.setattr(package, "SentenceTransformer", lambda name, device: model)
    with calls() as seen:
        torch.testing.assert_close(run("docs/recipes.md", "sentence-transformers")["result"], want)
    assert "sequence_pool" in seen


@pytest.mark.exhaustive
def test_a_package(classifier):
    names = run("docs/recipes.md", "An AOTInductor package")
    with torch.no_grad():
        torch.testing.assert_close(names["result"], names["model"](names["images"][:8]), rtol=0.01, atol=0.01)
    assert names["report"].swapped or names["report"].left
