"""Norm classes written by a seeded generator: a formula in one of its spellings, often with a quirk.

A quirk makes the forward another function, but only for some dtype, size, layout, mode or eps.
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

# Each takes `h`, whose channels lie along the last dim, and leaves `y`.
SPELLINGS = {
    "rms": [
        "y = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)",
        "y = h / ((h * h).sum(-1, keepdim=True) / h.shape[-1] + eps).sqrt()",
        "y = F.rms_norm(h, h.shape[-1:], None, eps)",
        "r = h.reshape(-1, h.size(-1)); y = (r * r.square().mean(1, True).add_(eps).rsqrt_()).reshape(h.shape)",
        "n = h.shape[0]; y = F.rms_norm(h.reshape(n, h.numel() // n // C, C), (C,), eps=eps).reshape(*h.shape)",
    ],
    "layer": [
        "y = F.layer_norm(h, (C,), None, None, eps)",
        "d = h - h.mean(-1, keepdim=True); y = d / torch.sqrt(d.pow(2).mean(-1, keepdim=True) + eps)",
        "v, m = torch.var_mean(h, -1, correction=0, keepdim=True); y = (h - m) * (v + eps) ** -0.5",
    ],
    "floored": ["y = F.normalize(h, dim=-1, eps=eps) * C**0.5"],
    "grouped": ["y = F.group_norm(h.movedim(-1, 1), self.num_groups, None, None, eps).movedim(1, -1)"],
}
CONDITIONS = [
    "x.dtype == torch.float16",
    "x.dtype != torch.float32",
    "x.dtype == torch.float64",
    "self.weight.dtype != x.dtype",
    "x.shape[0] == 1",
    "x.shape[0] > 8",
    "x.shape[FREE] % 16 == 0",
    "x.numel() // C > 130",
    "x.shape[0] == x.shape[FREE]",
    "not x.is_contiguous()",
    "x.is_cuda",
    "self.eps < 1e-3",
    "self.training",
    "torch.is_grad_enabled()",
]
# By the place of the statement in the forward.
QUIRKS = {
    "before": ["eps = eps * 30", "h = h + 0.25", "h = h.to(torch.bfloat16).to(h.dtype)", "eps = self.other_eps"],
    "after": [
        "y = y * 1.25",
        "y = y.to(torch.bfloat16).to(y.dtype)",
        "y = y.clamp(-1, 1)",
        "y = y - y.mean(0, keepdim=True)",
    ],
    "last": ["y = y.float()", "y = y.contiguous()", "y = y.transpose(0, -1).contiguous().transpose(0, -1)"],
}
# These need no condition: they do nothing at the small sizes and the eps that a probe would try.
DORMANT = {
    "before": ["eps = max(eps, 1e-3)", "eps = eps * (1 + x.shape[0] // 9)"],
    "after": [
        "y = y * max(1, math.log(x.shape[FREE], 8))",
        "y = y * (1 + x.size(0) // 9)",
        "y = y + y.mean(0, keepdim=True) - y[:8].mean(0, keepdim=True)",
    ],
    "last": [],
}


@dataclass
class Generated:
    module: nn.Module
    source: str
    axis: int
    channels: int
    has_quirk: bool

    def input(self, rng: random.Random, dtype, device):
        """Of any rank and layout, and at times so faint that eps matters."""
        shape = [rng.choice([1, 2, 3, 9]), rng.choice([1, 2, 3, 9, 16]), *rng.choice([(), (), (1,), (2,)])]
        shape.insert(self.axis % (len(shape) + 1), self.channels)
        order = rng.choice([range(len(shape))] * 3 + [rng.sample(range(len(shape)), len(shape))])
        stored = [shape[d] for d in order]
        x = torch.randn(*stored[:-1], stored[-1] + rng.choice([0, 0, 0, 3]), device=device) + 0.3
        x = (x * rng.choice([1, 1, 0.05])).to(dtype)[..., : stored[-1]]
        return x.permute([list(order).index(d) for d in range(len(shape))])


def generate(rng: random.Random) -> Generated:
    family = rng.choice(["rms", "rms", "rms", "layer", "layer", "floored", "grouped"])
    axis, channels = 1 if family == "grouped" else rng.choice([-1, -1, 1]), rng.choice([8, 12, 16])
    has_bias, quirks = rng.random() < 0.4, dict.fromkeys(QUIRKS, "pass")
    if has_quirk := rng.random() < 0.6:
        place = rng.choice(list(QUIRKS))
        conditional = [f"if {rng.choice(CONDITIONS)}: {quirk}" for quirk in QUIRKS[place]]
        quirks[place] = rng.choice(conditional * 2 + DORMANT[place])
    scale = rng.choice(["self.weight", "(1 + self.weight.to(y.dtype))"][: 1 + (family == "rms")])
    rounds_early = rng.random() < 0.5
    lines = [
        f"h, eps = x.movedim({axis}, -1), self.eps",
        "h = h if h.dtype == torch.float64 else h.float()" if rng.random() < 0.2 else "h = h.float()",
        quirks["before"],
        rng.choice(SPELLINGS[family]),
        quirks["after"],
        "y = y.type_as(x)" if rounds_early else "pass",
        f"y = y * {scale}" + " + self.bias" * has_bias,
        "pass" if rounds_early and rng.random() < 0.5 else "y = y.to(x.dtype)",
        f"y = y.movedim(-1, {axis})",
        quirks["last"],
        "return y",
    ]
    source = "class Norm(nn.Module):\n    def forward(self, x):\n" + "".join(f"        {line}\n" for line in lines)
    scope = {"__name__": __name__, "torch": torch, "nn": nn, "F": F, "math": math, "C": channels}
    scope["FREE"] = 1 if axis == -1 else 2  # a dim that is neither the batch nor the channels
    exec(source, scope)
    module = scope["Norm"]()
    module.weight, module.eps, module.other_eps = nn.Parameter(torch.ones(channels)), 1e-2, 0.5
    if has_bias:
        module.bias = nn.Parameter(torch.zeros(channels))
    if family == "grouped":
        module.num_groups = 2
    return Generated(module, source, axis, channels, has_quirk)
