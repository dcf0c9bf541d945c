"""tritonops.patch on sentence-transformers' own `Pooling`."""

import json

import pytest
import torch
from model_support import calls
from patch_support import patched, randn, saved_and_loaded
from support import DEVICE, assert_close

import tritonops

pytestmark = pytest.mark.filterwarnings("error:tritonops")
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture
def modules():
    with torch.no_grad():
        yield pytest.importorskip("sentence_transformers.sentence_transformer.modules")


def padded(dtype=torch.float32, **more):
    """Padding on the right and on the left, a prompt with nothing behind it, and no token at all."""
    mask = torch.tensor([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1], [0, 0, 0, 1, 1], [0] * 5], device=DEVICE)
    return {"token_embeddings": randn(4, 5, 8, dtype=dtype), "attention_mask": mask, "prompt_length": 2} | more


def packed():
    offsets = torch.tensor([0, 5, 5, 7, 12], dtype=torch.int32, device=DEVICE)
    return {"token_embeddings": randn(1, 12, 8), "cu_seq_lens_q": offsets, "prompt_length": torch.tensor([2])}


def check(ours, theirs, features):
    """How often the op ran."""
    with calls() as seen:
        got = ours(given := dict(features))
    want = theirs(dict(features))["sentence_embedding"]
    assert got is given and got["sentence_embedding"].dtype == want.dtype
    assert_close(got["sentence_embedding"], want)
    return seen.count("sequence_pool")


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("make", [padded, packed])
def test_all_modes_at_once(modules, make, include_prompt):
    pooling = modules.Pooling(8, MODES, include_prompt)
    assert check(patched(pooling), pooling, make()) >= len(MODES)


def test_the_commonest_call_is_one_launch_and_follows_a_changed_mode(modules):
    pooling = modules.Pooling(8)
    ours = saved_and_loaded(patched(pooling, replace="gains"))
    assert check(ours, pooling, padded(torch.half)) == 1
    ours.pooling_mode = pooling.pooling_mode = ("weightedmean", "cls")
    assert check(ours, pooling, padded(cls_token_embeddings=randn(4, 8))) == 1


@pytest.mark.parametrize("name", ["token_weights_sum", "attention_mask"])
def test_weighted_tokens_are_left(modules, name):
    pooling, weights = modules.Pooling(8), randn(4, 5).abs()
    with pytest.warns(UserWarning, match="weights"):
        features = padded(**{name: weights if name == "attention_mask" else weights.sum(1)})
        assert check(patched(pooling), pooling, features) == 0


def test_training_is_left(modules):
    features = padded()
    with torch.enable_grad(), pytest.warns(UserWarning, match="autograd"):
        tokens = features["token_embeddings"].requires_grad_()
        patched(modules.Pooling(8))(features)["sentence_embedding"].sum().backward()
    assert tokens.grad.any()


def test_other_code_is_left(modules, monkeypatch):
    class Doubled(modules.Pooling):
        def _forward_padded(self, *args, **kwargs):
            return [2 * y for y in super()._forward_padded(*args, **kwargs)]

    assert "overridden" in tritonops.patch(Doubled(8)).left[0].outcome
    pooling = modules.Pooling(8)
    ours = patched(pooling)
    monkeypatch.setattr(modules.Pooling, "_forward_padded", lambda self, x, *args, **kwargs: [x[:, 1]])
    with pytest.warns(UserWarning, match="_forward_padded has changed"):
        assert check(ours, pooling, padded()) == 0


def test_it_compiles_whole(modules):
    pooling = modules.Pooling(8, ("mean", "max"))
    compiled = torch.compile(patched(pooling), backend="aot_eager", fullgraph=True)
    assert check(compiled, pooling, padded()) == 3


def test_a_whole_model_encodes_alike_and_saves_as_a_plain_one(modules, tmp_path):
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "red", "green", "blue"]
    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    BertModel(config).save_pretrained(tmp_path / "bert")
    BertTokenizer({word: i for i, word in enumerate(words)}, padding_side="left").save_pretrained(tmp_path / "bert")
    parts = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(8, ("mean", "weightedmean"), False)]
    model = SentenceTransformer(modules=parts, device=DEVICE)

    def encode(model):
        return model.encode(["red", "green blue red"], prompt="query ", convert_to_tensor=True)

    want = encode(model)
    assert ("1", "Pooling", "sequence_pool by mean and weighted_mean") in tritonops.patch(model).swapped
    with calls() as seen:
        assert_close(encode(model), want)
    assert seen.count("sequence_pool") == 2
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert "tritonops" not in json.dumps([path.read_text() for path in (tmp_path / "saved").rglob("*.json")])
    loaded = SentenceTransformer(str(tmp_path / "saved"), device=DEVICE, local_files_only=True)
    assert type(loaded[1]) is modules.Pooling
    assert_close(encode(loaded), want)
