"""The models that `tritonops-bench models` runs, at full size and shrunken for the interpreter. Weights are random."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import vae

Built = tuple[nn.Module, Tensor]


class Model(NamedTuple):
    package: str
    dtype: torch.dtype  # on a GPU
    build: Callable[[bool], Built]  # from whether it is the small one


def _resnet50(small: bool) -> Built:
    timm = import_module("timm")
    if small:
        model = timm.create_model("resnet50", layers=(1, 1, 1, 1), channels=(4, 8, 8, 16), stem_width=8, num_classes=10)
        return model, torch.randn(2, 3, 32, 32)
    return timm.create_model("resnet50"), torch.randn(64, 3, 224, 224)


def _convnext_v2(small: bool) -> Built:
    timm = import_module("timm")
    if small:
        model = timm.create_model("convnextv2_tiny", depths=(1, 1, 1, 1), dims=(8, 16, 16, 24), num_classes=10)
        return model, torch.randn(2, 3, 64, 64)
    return timm.create_model("convnextv2_tiny"), torch.randn(64, 3, 224, 224)


def _plain_vae_decoder(small: bool) -> Built:
    """From a latent to one 1024 x 1024 image, as for SDXL."""
    if small:
        return vae.decoder((16, 8), blocks=1, groups=4), torch.randn(1, 4, 6, 6)
    return vae.decoder((512, 512, 256, 128), blocks=3, groups=32), torch.randn(1, 4, 128, 128)


def _vae_decoder(small: bool) -> Built:
    """Stable Diffusion's, from a latent to one 512 x 512 image."""
    widths = (8, 16) if small else (128, 256, 512, 512)
    decoder = import_module("diffusers.models.autoencoders.vae").Decoder(
        in_channels=4,
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=1 if small else 2,
        norm_num_groups=4 if small else 32,
    )
    return decoder, torch.randn(1, 4, 6, 6) if small else torch.randn(1, 4, 64, 64)


class _Block(nn.Module):
    """Calls the layer itself: when traced, the whole model builds a mask that costs it the fast attention kernel."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.rotary, self.layer, self.norm = model.rotary_emb, model.layers[0], model.norm

    def forward(self, x: Tensor) -> Tensor:
        rotation = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        y = self.layer(x, attention_mask=None, position_embeddings=rotation)
        return self.norm(y[0] if isinstance(y, tuple) else y)  # a tuple before transformers 4.54


def _llama_block(small: bool) -> Built:
    """One of Llama 3 8B, and the final norm."""
    transformers = import_module("transformers")
    width, hidden, heads, tokens = (32, 64, 4, (2, 7)) if small else (4096, 14336, 32, (4, 2048))
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    return _Block(transformers.LlamaModel(config)), torch.randn(*tokens, width)


MODELS = {
    "vae_decoder": Model("torch", torch.bfloat16, _plain_vae_decoder),
    "resnet50": Model("timm", torch.float16, _resnet50),
    "convnextv2_tiny": Model("timm", torch.float16, _convnext_v2),
    "sd_vae_decoder": Model("diffusers", torch.bfloat16, _vae_decoder),
    "llama_block": Model("transformers", torch.bfloat16, _llama_block),
}


@torch.no_grad()
def randomize_norms(model: nn.Module) -> nn.Module:
    """Norms start with weights of 1 or 0 and biases of 0, which would hide most mistakes."""
    for module in model.modules():
        if "Norm" in type(module).__name__ or "GRN" in type(module).__name__:
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.uniform_(*((0.5, 1.0) if name in ("weight", "gamma", "running_var") else (-0.2, 0.2)))
    return model
