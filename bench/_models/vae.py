"""Stable Diffusion's VAE decoder in plain PyTorch: thirty group norms over large images, between convolutions."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

_EPS = 1e-6


def decoder(widths: Sequence[int], blocks: int, groups: int) -> nn.Module:
    """From 4 latent channels to an image. Each width after the first doubles its sides."""
    width = widths[0]
    layers = [_conv(4, width), _Resnet(width, width, groups), _Attention(width, groups), _Resnet(width, width, groups)]
    for level, narrower in enumerate(widths):
        if level:
            layers += [nn.Upsample(scale_factor=2), _conv(width, width)]
        layers += [_Resnet(narrower if i else width, narrower, groups) for i in range(blocks)]
        width = narrower
    return nn.Sequential(*layers, nn.GroupNorm(groups, width, _EPS), nn.SiLU(), _conv(width, 3))


def _conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class _Resnet(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs, _EPS), _conv(inputs, outputs)
        self.norm2, self.conv2 = nn.GroupNorm(groups, outputs, _EPS), _conv(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        return self.shortcut(x) + self.conv2(F.silu(self.norm2(h)))


class _Attention(nn.Module):
    """One head, over all positions."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, _EPS)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x).flatten(2).transpose(1, 2)[:, None]
        h = self.out(F.scaled_dot_product_attention(self.query(h), self.key(h), self.value(h)))
        return x + h[:, 0].transpose(1, 2).reshape(x.shape)
