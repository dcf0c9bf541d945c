"""A row norm with the steps that quantize its result becomes one op, whichever way they are spelled."""

import pytest
import torch
import torch.nn.functional as F
from fusion_support import randn, through_backend, through_export
from model_support import calls

import tritonops
from tritonops._reference.quantization import widened

E4M3, FLOAT4, BF16 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.bfloat16


def by_rows(y, dtype=E4M3, top=448, floor=1e-12):
    scales = y.abs().amax(-1, keepdim=True).float().clamp(min=floor) / top
    return (y / scales).clamp(-top, top).to(dtype), scales


def by_blocks(y):
    blocks = y.float().view(-1, 2, 32)
    scales = blocks.abs().amax(dim=2).clamp(1e-4) / 448.0
    return (blocks * (1 / scales[..., None])).to(E4M3).view(y.shape), scales


def to_int8(y):
    scales = y.abs().amax(-1, keepdim=True) / 127
    return (y.float() / scales).round().clamp(-128, 127).to(torch.int8), scales


def mx(dtype, mode="RCEIL"):
    formats = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    mode = formats.ScaleCalculationMode[mode]
    return lambda y: formats.to_mx(y, dtype, 32, mode)[::-1]


def nvfp4(scale):
    quantize = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor").nvfp4_quantize
    return lambda y: quantize(y, 16, scale)[::-1]


def stands_for(q, scales):
    values = widened((q.view(FLOAT4) if q.dtype == torch.uint8 else q).cpu())
    return values.reshape(scales.numel(), -1) * scales.cpu().double().reshape(-1, 1)


def check(quantize, route=through_backend, step=2**-3, **options):
    """The ops that ran. `step` is the distance of the largest codes, as a share of the largest."""

    def function(x, stream, weight):
        total = x + stream
        return *quantize(F.rms_norm(total, (64,), weight, 1e-3)), total

    arguments = randn(3, 2, 64, dtype=BF16), randn(3, 2, 64, dtype=BF16), randn(64, dtype=BF16)
    run, _ = route(function, arguments, **options)
    with calls() as seen:
        got = run(*arguments)
    want = function(*arguments)
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want] and torch.equal(got[2], want[2])
    ours, theirs = stands_for(*got[:2]), stands_for(*want[:2])
    assert ((ours - theirs).abs() <= step * theirs.abs().amax(-1, keepdim=True)).all()
    return seen


@pytest.mark.parametrize("route", [through_backend, through_export])
@pytest.mark.parametrize("quantize", [by_rows, by_blocks, to_int8])
def test_eight_bits(quantize, route):
    assert check(quantize, route) == ["quantized_rms_norm"]


def test_under_dynamic_shapes():
    assert check(by_rows, dynamic=True) == ["quantized_rms_norm"]


OTHERS = {
    "another top": lambda y: by_rows(y, top=240),
    "a high floor": lambda y: by_rows(y, floor=0.1),
    "a ceiling": lambda y: ((y / (scales := y.abs().amax(-1, True).clamp(max=1200) / 448)).to(E4M3), scales),
    "truncated": lambda y: by_rows(y, torch.int8, 127),
    "signed peaks": lambda y: ((y / (scales := y.amax(-1, True) / 448)).clamp(-448, 448).to(E4M3), scales),
    "another row's scale": lambda y: (
        (y / (scales := y.abs().amax(-1, True) / 44).view(2, 3, 1).transpose(0, 1)).to(E4M3),
        scales,
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_quantizers_are_left(name):
    assert check(OTHERS[name]) == ["rms_norm"]


@pytest.mark.parametrize("dtype", [E4M3, FLOAT4])
def test_torchaos_scales_that_are_rounded_up(dtype):
    assert check(mx(dtype), step=0.34) == ["quantized_rms_norm"]


@pytest.mark.parametrize("mode", ["FLOOR", "CEIL"])
def test_torchaos_other_modes_are_left(mode):
    assert check(mx(E4M3, mode)) == ["rms_norm"]


@pytest.mark.parametrize("has_scale", [False, True])
def test_torchaos_nvfp4(has_scale):
    assert check(nvfp4(randn(1).abs()[0] / 100 + 0.01 if has_scale else None), step=0.4) == ["quantized_rms_norm"]


@pytest.mark.gpu
def test_through_inductor():
    def route(function, arguments):
        backend = tritonops.Backend(replace="all")
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        results = compiled(*arguments)  # before any listener, which would make the graph call the op
        assert [entry.kind for entry in backend.report.swapped] == ["add + rms_norm + quantization"]
        return lambda *_: results, backend.report

    for quantize in (nvfp4(randn(1).abs()[0] + 0.1), mx(FLOAT4)):
        check(quantize, route, step=0.4)
