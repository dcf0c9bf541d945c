"""Runs SmolLM2's norm + linear pairs in float8, and prints how far its logits move.

    pip install ".[models]"
    python examples/fp8_language_model.py

In each layer, one norm feeds the q, k and v projections and another the gate and up projections. Here each norm writes
float8 with a scale for each token, and its projections multiply that by float8 weights with a scale for each channel.
With no GPU the norms run in plain torch. TRITON_INTERPRET=1 runs the kernels themselves, which takes minutes.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "A graphics processor spends most of its time waiting for memory. When a language model stores each number in "
    "eight bits instead of sixteen, it moves half as many bytes, and so it can answer more people at the same time."
)
FLOAT8 = torch.float8_e4m3fn
# torch._scaled_mm takes a scale for each row from NVIDIA's Hopper on.
HAS_FLOAT8_PRODUCT = DEVICE == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() >= (9, 0)
MOST_DIVERGENCE = 0.05  # nats a token


class QuantizedNorm(nn.Module):
    """Returns the codes, as the layer expects one tensor, and keeps their scales for the projections that follow."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.weight, self.eps = norm.weight, norm.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        q, self.scales = tritonops.quantized_rms_norm(x, self.weight, self.eps)
        return q


class Float8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, norm: QuantizedNorm) -> None:
        super().__init__()
        self.norm, self.dtype = norm, linear.weight.dtype
        self.scales = linear.weight.float().abs().amax(1, keepdim=True) / torch.finfo(FLOAT8).max
        self.weight = (linear.weight / self.scales).to(FLOAT8)

    def forward(self, q: Tensor) -> Tensor:
        rows, scales = q.flatten(0, -2), self.norm.scales.flatten(0, -2)
        if HAS_FLOAT8_PRODUCT:
            y = torch._scaled_mm(rows, self.weight.T, scales, self.scales.T, out_dtype=torch.bfloat16)
        else:
            y = rows.float() @ self.weight.float().T * scales * self.scales.T
        return y.to(self.dtype).unflatten(0, q.shape[:-1])


def quantize(model: nn.Module) -> int:
    """In place. Returns the number of projections."""
    count = 0
    for layer in model.model.layers:
        for name, block, projections in (
            ("input_layernorm", layer.self_attn, ("q_proj", "k_proj", "v_proj")),
            ("post_attention_layernorm", layer.mlp, ("gate_proj", "up_proj")),
        ):
            setattr(layer, name, norm := QuantizedNorm(getattr(layer, name)))
            for projection in projections:
                setattr(block, projection, Float8Linear(getattr(block, projection), norm))
            count += len(projections)
    return count


@torch.inference_mode()
def main() -> int:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    before = model(tokens).logits[0]
    count = quantize(model)
    after = model(tokens).logits[0]

    divergence = F.kl_div(after.log_softmax(-1), before.log_softmax(-1), log_target=True, reduction="batchmean")
    perplexities = [F.cross_entropy(logits[:-1], tokens[0, 1:]).exp() for logits in (before, after)]
    moved = (after - before).abs()
    print(f"{MODEL}: {count} projections in float8, {len(before)} tokens")
    print(f"Logits move by {moved.mean():.3f} in the mean and {moved.max():.2f} at most")
    print(f"Their standard deviation is {before.std():.2f}")
    print(f"The likeliest next token is the same at {(after.argmax(-1) == before.argmax(-1)).sum()} positions")
    print(f"KL divergence: {divergence:.4f} nats a token")
    print("Perplexity: {:.2f} in float32, {:.2f} in float8".format(*perplexities))
    return 0 if divergence <= MOST_DIVERGENCE else 1


if __name__ == "__main__":
    sys.exit(main())
