"""Embeds sentences with all-MiniLM-L6-v2, its layer norms and its pool on tritonops, and compares with PyTorch.

    pip install ".[models]"
    python examples/minilm.py

With no GPU, the same kernels run under Triton's interpreter.
"""

import os
import sys

import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from transformers import AutoModel, AutoTokenizer  # noqa: E402

import tritonops  # noqa: E402

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I make my model run faster?",
    "Fused kernels read each tensor from memory only once.",
    "Tips for speeding up neural network inference.",
    "The soup needs more salt.",
]
TOLERANCE = 1e-5


def pool_in_torch(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """What sentence-transformers does for this model: the mean of each sentence's tokens, at unit length."""
    return F.normalize((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


@torch.inference_mode()
def main() -> int:
    model = AutoModel.from_pretrained(MODEL).to(DEVICE).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt").to(DEVICE)
    expected = pool_in_torch(model(**tokens).last_hidden_state, tokens.attention_mask)

    print(tritonops.patch(model, replace="all"))  # by default, PyTorch would keep norms as small as these
    pool = tritonops.nn.SequencePool("mean", normalize=True)
    embeddings = pool(model(**tokens).last_hidden_state, tokens.attention_mask)

    print(f"\nSimilarity to {SENTENCES[0]!r}")
    for sentence, similarity in zip(SENTENCES[1:], embeddings[1:] @ embeddings[0], strict=True):
        print(f"{similarity:7.3f}  {sentence}")
    difference = (embeddings - expected).abs().max()
    print(f"\nLargest difference from PyTorch's embeddings: {difference:.1e}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
