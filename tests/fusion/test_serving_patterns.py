"""An RMS norm with the rotation or the gate beside it becomes one op, in each way that models spell them."""

import pytest
import torch
import torch.nn.functional as F
from fusion_support import checker, randn, through_backend
from model_support import agree, calls

import tritonops

HEADS = (2, 3, 4, 8)  # samples, tokens, heads and their width
compiled = checker(through_backend)


def rms(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-3)


def halves(y, cos, sin):
    half = y.shape[-1] // 2
    return y * cos + torch.cat((-y[..., half:], y[..., :half]), dim=-1) * sin


def chunks(y, cos, sin):
    a, b = y.chunk(2, -1)
    return sin * torch.cat([b.neg(), a], 3) + cos * y


def alternating(y, cos, sin):
    a, b = y.reshape(*y.shape[:-1], -1, 2).unbind(-1)
    return (y.float() * cos + torch.stack([-b, a], dim=-1).flatten(3).float() * sin).to(y.dtype)


def by_pairs(y, cos, sin):
    (a, b), cos, sin = y.split(4, -1), cos[..., :4], sin[..., :4]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def by_alternating_pairs(y, cos, sin):
    a, b, cos, sin = y[..., ::2], y[..., 1::2], cos[..., :4], sin[..., :4]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).view(y.shape)


def as_complex(y, cos, sin):
    numbers = torch.view_as_complex(y.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * torch.complex(cos[..., :4], sin[..., :4])).flatten(3).type_as(y)


def assigned(y, cos, sin):
    (a, b), cos, sin = y.unflatten(-1, (-1, 2)).unbind(-1), cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(y)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out.type_as(y)


def partly(y, cos, sin):
    return torch.cat([halves(y[..., :4], cos[..., :4], sin[..., :4]), y[..., 4:]], -1)


def transposed(y, cos, sin):
    return halves(y.transpose(1, 2), cos[:, 0], sin[:, 0])


def rotation_arguments(dtype=torch.float32, tokens=3):
    return randn(*HEADS, dtype=dtype), randn(8, dtype=dtype), randn(tokens, 1, 8), randn(tokens, 1, 8)


@pytest.mark.parametrize(
    "rotate", [halves, chunks, alternating, by_pairs, by_alternating_pairs, as_complex, assigned, partly, transposed]
)
def test_rotations(fused, rotate):
    assert fused(lambda x, w, *tables: rotate(rms(x, w), *tables), *rotation_arguments()) == ["rms_norm + rotation"]


def test_rotation_of_transposed_half_precision_heads_with_an_offset(fused):
    def function(x, w, cos, sin):
        y = (rms(x.transpose(1, 2).float()) * (1 + w.float())).type_as(x)
        return alternating(y, cos[:, 0], sin[:, 0])

    assert fused(function, *rotation_arguments(torch.bfloat16)) == ["rms_norm + rotation"]


def across_heads(x, w):
    return rms(x.flatten(2), w.repeat(4)).unflatten(2, (4, -1))


def test_a_norm_across_heads_that_are_then_rotated(fused):
    def function(x, w, cos, sin):
        first = assigned(across_heads(x, w), cos, sin)
        return first, alternating(across_heads(x, w).transpose(1, 2), cos[:, 0], sin[:, 0])

    assert fused(function, *rotation_arguments(torch.bfloat16)) == ["rms_norm + rotation"] * 2


def test_heads_that_the_op_cannot_rotate():
    def function(x, w, cos, sin):
        return halves(across_heads(x, w), cos, sin), alternating(across_heads(x, w), x.cos(), sin)

    assert compiled(function, *rotation_arguments()) == ["rms_norm"] * 2


def test_interleaved_writes_that_are_no_stack(fused):
    def function(x):
        seen, changed, half = torch.empty_like(x), torch.empty_like(x), x[..., :4].cos()
        seen[..., 0::2] = half
        seen[..., 1::2] = seen[..., 0::2] * 2
        changed[..., 0::2] = half
        changed[..., 1::2] = half.mul_(2)
        return seen, changed

    assert fused(function, randn(2, 8)) == []


NOT_ROTATIONS = {
    "the other sign": lambda y, c, s: y * c + torch.cat((y[..., 4:], -y[..., :4]), -1) * s,
    "halves in place": lambda y, c, s: y * c + torch.cat((-y[..., :4], y[..., 4:]), -1) * s,
    "unequal halves": lambda y, c, s: y * c + torch.cat((-y[..., 2:], y[..., :2]), -1) * s,
    "pairs joined as halves": lambda y, c, s: y * c + torch.cat((-y[..., 1::2], y[..., ::2]), -1) * s,
    "halves joined as pairs": lambda y, c, s: y * c + torch.stack((-y[..., 4:], y[..., :4]), -1).flatten(3) * s,
    "another dim": lambda y, c, s: y * c + torch.cat((-y[:, :, 2:], y[:, :, :2]), 2) * s,
    "another row": lambda y, c, s: y * c + torch.cat((-y[:1, ..., 4:].expand(2, -1, -1, -1), y[..., :4]), -1) * s,
    "three tables": lambda y, c, s: torch.cat(
        [y[..., :4] * c[..., :4] - y[..., 4:] * s[..., :4], y[..., 4:] * c[..., 4:] + y[..., :4] * s[..., :4]], -1
    ),
    "the rest repeated": lambda y, c, s: torch.cat([halves(y[..., :4], c[..., :4], s[..., :4]), y[..., :4]], -1),
    "a table from the result": lambda y, c, s: halves(y, y.cos(), s),
    "the result needed too": lambda y, c, s: (halves(y, c, s), y),
    "a half without NaN": lambda y, c, s: y * c + torch.cat((-y[..., 4:], y[..., :4].nan_to_num()), -1) * s,
    "a far bound": lambda y, c, s: y * c + (torch.cat((-y[..., 4:], y[..., :4]), -1) * s).clamp(max=1e9),
    "a half written over": lambda y, c, s: torch.cat((y[..., 4:].neg_(), y[..., :4]), -1) * s + y * c,
    "rounded first": lambda y, c, s: halves(y.bfloat16(), c, s).bfloat16(),
    "wider tables": lambda y, c, s: halves(y, c.double(), s.double()).float(),
}


@pytest.mark.parametrize("name", NOT_ROTATIONS)
def test_what_only_looks_like_a_rotation(name):
    function = NOT_ROTATIONS[name]
    assert compiled(lambda x, w, *tables: function(rms(x, w), *tables), *rotation_arguments()) == ["rms_norm"]


def joint(x, w, cos, sin, text):
    return alternating(torch.cat([rms(text, w * 2), rms(x, w)], 1), cos, sin)


def test_norms_that_are_joined_and_then_rotated(fused):
    arguments = *rotation_arguments(torch.bfloat16, tokens=8), randn(2, 5, 4, 8, dtype=torch.bfloat16)
    assert fused(joint, *arguments) == ["rms_norm + rotation"] * 2
    torch.compiler.reset()
    fused(joint, *arguments, skip=("rotary_rms_norm",))
    assert [entry.outcome for entry in fused.report.swapped] == ["rms_norm"] * 2


def test_joined_norms_under_dynamic_shapes():
    backend, weight = tritonops.Backend(compiler="aot_eager"), torch.nn.Parameter(randn(8))
    run = torch.compile(lambda x, *others: joint(x, weight, *others), backend=backend, dynamic=True, fullgraph=True)
    for image, text in [(3, 6), (7, 5)]:
        x, others = randn(2, image, 4, 8), (*randn(2, image + text, 1, 8), randn(2, text, 4, 8))
        with calls() as seen:
            agree(run(x, *others), joint(x, weight, *others))
        assert seen == ["rotary_rms_norm"] * 2
    assert len(backend.report.swapped) == 2  # one graph served both


def spelled_out(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)


def in_groups(x):
    return spelled_out(x.view(*x.shape[:-1], 2, 4)).view(x.shape)


GATES = {
    "rms_norm + gate": lambda x, w, z: (w * spelled_out(x.float()).to(x.dtype) * F.silu(z.float())).to(x.dtype),
    "rms_norm + gate ": lambda x, w, z: z.sigmoid() * rms(x, w),
    "rms_norm + gate  ": lambda x, w, z: in_groups(x.float()).to(x.dtype) * w * F.silu(z),
    "gate + rms_norm": lambda x, w, z: w * spelled_out(x.float() * F.silu(z.float())).to(x.dtype),
    "gate + rms_norm ": lambda x, w, z: w * in_groups(x.float() * F.silu(z.float())).to(x.dtype),
}


def gate_arguments():
    return [randn(*shape, dtype=torch.bfloat16) for shape in (HEADS, (8,), HEADS)]


@pytest.mark.parametrize("name", GATES)
def test_gates(fused, name):
    assert fused(GATES[name], *gate_arguments()) == [name.strip()]
    assert fused.report.swapped[0].outcome == "gated_rms_norm"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, z: rms(x, w) * F.silu(z[:1]),
        lambda x, w, z: (rms(x, w) * (gate := F.silu(z)), gate),
        lambda x, w, z: rms(x, w) * F.silu(z, inplace=True),
        lambda x, w, z: rms(x.view(2, 3, 8, 4)).view(x.shape) * F.silu(z),
    ],
)
def test_what_only_looks_like_a_gate(function):
    compiled(function, *gate_arguments())
    assert [entry.outcome for entry in compiled.report.swapped] == ["rms_norm"]


@pytest.mark.parametrize("group_size", [None, 4])
@pytest.mark.parametrize("gate_first", [False, True])
def test_a_gated_call_is_handed_back_where_it_does_not_gain(gate_first, group_size):
    def function(x, w, z):
        return tritonops.gated_rms_norm(
            x, z, w, 1e-3, gate_activation="tanh", gate_first=gate_first, group_size=group_size
        )

    assert compiled(function, *gate_arguments(), replace="gains") == [] and len(compiled.report.left) == 1
