"""What the tests of `patch` share. The pickles in samples/ name these classes."""

import copy
import io

import torch
import torch.nn.functional as F
from support import DEVICE
from torch import nn

import tritonops


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def patched(module, replace="all", **options):
    """By default the kernels take every size, since the tests' inputs are small."""
    twin = copy.deepcopy(module)
    report = tritonops.patch(twin, replace=replace, **options)
    assert report.swapped and not report.left, report
    return twin


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


class Llama(nn.Module):
    """Written as language models write it, so that these tests need no other package."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), 1e-2

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)).to(
            x.dtype
        )


class LlamaNorm(Llama): ...


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class OptionalNorm(nn.Module):
    """As diffusers' RMSNorm: no parameters, until someone gives it one."""

    def __init__(self):
        super().__init__()
        self.eps, self.weight, self.bias = 1e-2, None, None

    def forward(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        y = y if self.weight is None else y * self.weight.to(x.dtype)
        return y if self.bias is None else y + self.bias.to(x.dtype)


class GemmaNorm(nn.Module):
    offset = 1.0

    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(width)), 1e-2

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return (self._norm(x.float()) * (self.offset + self.weight.float()) * getattr(self, "gain", 1)).type_as(x)


class BatchNormAct(nn.BatchNorm2d):
    """As timm's."""

    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Identity(), nn.ReLU()

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class WideLayerNorm(nn.LayerNorm):
    """As diffusers' FP32LayerNorm."""

    def forward(self, inputs):
        weight, bias = (None if p is None else p.float() for p in (self.weight, self.bias))
        return F.layer_norm(inputs.float(), self.normalized_shape, weight, bias, self.eps).to(inputs.dtype)


class FlooredNorm(nn.Module):
    """As Wan's."""

    def __init__(self):
        super().__init__()
        self.gamma, self.scale = nn.Parameter(torch.ones(8, 1)), 8**0.5

    def forward(self, x):
        return F.normalize(x, dim=1) * self.scale * self.gamma


ACTIVATIONS = {"silu": F.silu, "sigmoid": torch.sigmoid, "relu": F.relu}


class GatedNorm(nn.Module):
    def __init__(self, activation="silu", groups=1, first=False):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(24)), 1e-2
        self.activation, self.groups, self.first = activation, groups, first

    def forward(self, x, z=None):
        gate = 1 if z is None else ACTIVATIONS[self.activation](z.float())
        wide = x.float() * gate if self.first else x.float()
        wide = wide.view(*x.shape[:-1], self.groups, 24 // self.groups)
        y = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).view(x.shape)
        return self.weight * (y if self.first else y * gate).to(x.dtype)
