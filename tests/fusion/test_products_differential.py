"""Generated programs around convolutions and linear layers give eager's results, strides, aliasing and side effects.

`TRITONOPS_TEST_PRODUCTS=0:2000` runs those seeds in the exhaustive test.
"""

import os
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from fusion_support import Function
from support import DEVICE, channels_last
from test_differential import agrees

import tritonops

# {x} is the value so far, and {y} an earlier one of its shape. Every dim but the batch has 4 elements, so that a
# pattern which mistakes one for another still runs.
BEFORE = [
    "F.batch_norm({x}, v, p, p, v)", "F.batch_norm({x}, v, p).relu_()", "F.silu(F.batch_norm({x}, v, p, v), True)",
    "{x} * {x}.mean((2, 3), keepdim=True).sigmoid()", "F.adaptive_avg_pool2d({x}, 1).tanh() * {x}",
    "{x}.mul_({x}.mean((2, 3), keepdim=True))", "{x} * {x}.mean((1, 2), keepdim=True)", "{x} * {y}",
    "response({x}, (2, 3), 1)", "response({x}, (1, 2), 3)", "tritonops.batch_norm({x}, v, p, activation='relu')",
]  # fmt: skip
PRODUCTS = [
    "F.conv2d({x}, k[:, :, :1, :1])", "F.conv2d({x}, k, v, padding=1)", "F.conv2d({x}, k, padding='same')",
    "F.conv2d({x}, k[:, :2], v, 1, 1, 1, 2)", "F.conv2d({x}, k[:, :1], None, 1, 1, 1, 4)",
    "F.conv2d(F.pad({x}, (2, 3, 3, 2)), k, v, 2)", "F.conv2d(F.pad({x}, (1, 1, 1, 1), value=0.5), k)",
    "F.conv2d(F.pad({x}, (0, 2, 0, 0)), k, padding=(1, 0))", "F.linear({x}, k[:, :, 0, 0], v)",
    "F.linear({x}, k[:, :, 0, 0]).permute(0, 3, 1, 2)", "tritonops.conv2d({x}, k, padding=1, norm_weight=p)",
    "tritonops.conv2d(F.pad({x}, (1, 1, 1, 1)), k, pre_add=v[:, None, None])",
]  # fmt: skip
NORMS = [
    *["F.batch_norm({x}, v, p, p, v)"] * 3, "F.batch_norm({x}, v, p, eps=0.5)", "F.gelu({x})",
    "tritonops.batch_norm({x}, v, p, post_add={y})", "tritonops.batch_norm({x}, v, p, post_mul={y})",
]  # fmt: skip
AFTER = ["{x} + {y}", "{x}.add_({y})", "{y}.add_({x})", "F.relu({x}, inplace=True)", "F.hardswish({x})", "{x} * 2"]
USES = [
    "{x}.mean((2, 3))", "F.adaptive_avg_pool2d({x}, (1, 1))", "F.adaptive_avg_pool2d({x}, (1, 2))", "{x}.mean((1, 2))",
    "{x}", "{x}[0]", "{y}.mul_(0.5)", "{x}.add_(1)", "v.mul_(0.5)", "{x}.to(wide).mean((2, 3), keepdim=True)",
]  # fmt: skip
HEADER = """
def function(x, r, k, p, v):
    def response(x, pixels, channels):
        g, shape = x.norm(p=2, dim=pixels, keepdim=True), [4 if d == channels else 1 for d in range(4)]
        return x + torch.addcmul(p.view(shape), p.view(shape), x * (g / (g.mean(channels, keepdim=True) + 1e-3)))

    kept = []
"""


@dataclass
class Program:
    source: str
    dtype: torch.dtype
    is_channels_last: bool

    def function(self, dtype=None):
        scope = {"torch": torch, "F": F, "tritonops": tritonops}
        scope["wide"] = torch.promote_types(dtype or self.dtype, torch.float32)
        exec(self.source, scope)
        return scope["function"]

    def inputs(self, draw, batch=2):
        generator = torch.Generator().manual_seed(draw)
        x, r, k, p, v = (torch.randn(s, generator=generator) for s in [*[(batch, 4, 4, 4)] * 2, (4, 4, 3, 3), 4, 4])
        x = channels_last(x) if self.is_channels_last else x
        return [each.to(DEVICE, self.dtype) for each in (x, r, k / 4, p.abs() + 0.5, v)]


def generate(seed):
    rng, lines, names = random.Random(seed), [], ["r", "x"]
    for before in ([BEFORE[seed % len(BEFORE)]], BEFORE):  # so that few seeds meet every prologue
        for steps, chance in ((before, 0.9), (PRODUCTS, 1), (NORMS, 0.8), (AFTER, 0.5), (AFTER, 0.5)):
            if rng.random() < chance:
                lines.append(f"x{len(names)} = " + rng.choice(steps).format(x=names[-1], y=rng.choice(names[:-1])))
                names.append(f"x{len(names)}")
            if rng.random() < 0.15:
                lines.append(f"kept.append({rng.choice(USES).format(x=names[-1], y=rng.choice(names))})")
    source = HEADER + "".join(f"    {line}\n" for line in (*lines, f"return {names[-1]}, *kept"))
    return Program(source, rng.choice([torch.float32, torch.float32, torch.float16]), rng.random() < 0.5)


def check(seed):
    """The chains that were fused, by one route or the other."""
    program, is_dynamic = generate(seed), seed % 8 >= 6
    eager = program.function()
    try:
        if seed % 2:
            shapes = ({0: torch.export.Dim.AUTO},) * 2 + (None,) * 3 if is_dynamic else (None,) * 5
            exported = torch.export.export(Function(eager), tuple(program.inputs(0)), dynamic_shapes=(shapes,))
            rewritten, report = tritonops.rewrite(exported, layers=True)
            run = rewritten.module()
        else:
            backend = tritonops.Backend(compiler="eager", layers=True)
            run, report = torch.compile(program.function(), backend=backend, dynamic=is_dynamic), backend.report
        agrees(program, run, eager, batch=3 if is_dynamic else 2)
    except Exception as error:
        error.add_note(f"seed {seed}, {program.dtype}, {program.is_channels_last=}, {is_dynamic=}{program.source}")
        raise
    return [entry.kind for entry in report.swapped]


def test_a_few_programs():
    chains = [chain for seed in range(len(BEFORE)) for chain in check(seed)]
    for part in ("conv2d + batch_norm", "batch_norm + conv2d", "excitation", "global_response_norm +", "+ mean"):
        assert any(part in chain for chain in chains), part


@pytest.mark.exhaustive
def test_many_programs():
    seeds = range(*map(int, os.environ.get("TRITONOPS_TEST_PRODUCTS", "11:51").split(":")))
    assert sum(any("conv2d + batch_norm" in chain for chain in check(seed)) for seed in seeds) >= len(seeds) // 4
