"""A row norm with the steps that quantize its result becomes one op, whichever way they are spelled."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusion_support import randn, through_backend, through_export
from model_support import calls
from support import DEVICE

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


GATED = {
    "rms_norm + gate": lambda x, w, z: F.rms_norm(x, (64,), w, 1e-3) * F.silu(z),
    "gate + rms_norm": lambda x, w, z: F.rms_norm(x * z.sigmoid(), (64,), eps=1e-3) * w,
    "gated_rms_norm": lambda x, w, z: tritonops.gated_rms_norm(x, z, w, gate_first=True),
}


@pytest.mark.parametrize("name", GATED)
def test_a_gated_norm(name):
    def function(*arguments):
        return by_rows(GATED[name](*arguments))

    torch.manual_seed(0)
    arguments = randn(3, 64), randn(64), randn(3, 64)
    run, report = through_backend(function, arguments)
    torch.testing.assert_close(stands_for(*run(*arguments)), stands_for(*function(*arguments)), rtol=1e-4, atol=0)
    assert [(entry.kind, entry.outcome) for entry in report.swapped] == [
        (f"{name} + quantization", "quantized_rms_norm")
    ]


def test_under_dynamic_shapes():
    assert check(by_rows, dynamic=True) == ["quantized_rms_norm"]


def peaks(y):
    return y.abs().amax(-1, keepdim=True)


def over(y, scales, dtype=E4M3):
    return (y / scales).clamp(-448, 448).to(dtype), scales


def by_inverse(y):
    blocks = y.unflatten(-1, (-1, 32))
    scales = torch.maximum(torch.tensor(1e-3), peaks(blocks)) * (1 / 57344)
    return (blocks * scales.reciprocal()).to(torch.float8_e5m2), scales


def check_extremes(quantize, route=through_backend):
    """The report. Rows are ordinary, zero, NaN and ever smaller, and one block has an infinity."""
    sizes = torch.tensor([1, 0, math.nan, 1e-3, 1e-6, 1e-13, 1e-30, 2e-37, 1], device=DEVICE)[:, None]
    shift = torch.zeros(9, 64, device=DEVICE)
    shift[-1, 3] = math.inf

    def function(x, sizes, shift):
        return quantize(F.rms_norm(x, (64,), eps=1e-6) * sizes + shift)

    torch.manual_seed(0)
    arguments = randn(9, 64), sizes, shift
    run, report = route(function, arguments)
    got, want = run(*arguments), function(*arguments)
    torch.testing.assert_close(got[1].double(), want[1].double(), rtol=1e-4, atol=0, equal_nan=True)
    ours, theirs = stands_for(*got), stands_for(*want)
    assert torch.isclose(ours, theirs, rtol=1e-4, atol=0, equal_nan=True).all()
    return report


READ = {
    "a floor on the peak": lambda y: over(y, peaks(y).clamp(min=1e-4) / 448),
    "a floor on the scale": lambda y: over(y, (peaks(y) / 448).clamp_min(1e-7)),
    "two floors": lambda y: over(y, (peaks(y).clip(1e-2) / 448).clamp_(min=1e-12)),
    "no floor": lambda y: over(y, peaks(y) / 448),
    "powers of two": lambda y: over(y, (peaks(y).clamp(min=1e-4) / 448).log2().ceil().exp2()),
    "powers of two with no floor": lambda y: over(y, torch.pow(2, (peaks(y) / 448).log2().ceil())),
}


@pytest.mark.parametrize("route", [through_backend, through_export])
@pytest.mark.parametrize("name", READ)
def test_the_models_constants_are_kept(name, route):
    assert [entry.outcome for entry in check_extremes(READ[name], route).swapped] == ["quantized_rms_norm"]


def test_a_floor_that_is_a_tensor_and_a_product_with_the_inverse():
    assert [entry.outcome for entry in check_extremes(by_inverse).swapped] == ["quantized_rms_norm"]


REFUSED = {
    "nan_to_num(0.0)": lambda y: ((y / (s := peaks(y).clamp(min=1e-10) / 448)).nan_to_num(0.0).to(E4M3), s),
    "where(1.0)": lambda y: over(y, torch.where((s := peaks(y)) == 0, 1.0, s / 448)),
    "add(1e-12)": lambda y: over(y, peaks(y) / 448 + 1e-12),
    "clamp(1e+20)": lambda y: over(y, peaks(y).clamp(max=1e20) / 448),
    "clamp(-447, 447)": lambda y: ((y / (s := peaks(y) / 448)).clamp(-447, 447).to(E4M3), s),
    "div(): the op's quotient": lambda y: over(y, peaks(y) / 447),
    "mul(nan)": lambda y: over(y, peaks(y) * math.nan),
    "round()": lambda y: ((y / (s := peaks(y) / 448)).round().to(E4M3), s),
    "to(torch.int8): it truncates": lambda y: by_rows(y, torch.int8, 127),
    "to(torch.bfloat16)": lambda y: over(y, (peaks(y) / 448).to(BF16)),
    "amax(-1, True)": lambda y: over(y, y.amax(-1, True) / 448),
    "flip(0)": lambda y: over(y, (peaks(y) / 448).flip(0)),
    "amax(-1, True): the graph needs": lambda y: (over(y, (s := peaks(y)).clamp(min=1e-4) / 448)[0], s),
}


@pytest.mark.parametrize("step", REFUSED)
def test_any_other_step_is_left_and_named(step):
    report = check_extremes(REFUSED[step])
    assert [entry.outcome for entry in report.swapped] == ["rms_norm"]
    assert [(entry.kind, entry.outcome[: len(step)]) for entry in report.left] == [("quantization", step)]


def test_a_floor_that_is_changed_through_a_view_is_left():
    def quantize(y):
        floor = torch.tensor(1e-8, device=y.device)
        floor.view(1).mul_(1e4)
        return over(y, torch.maximum(peaks(y), floor) / 448)

    assert [entry.outcome for entry in check_extremes(quantize).swapped] == ["rms_norm"]


def test_scales_in_float16_are_left_since_small_ones_lose_digits():
    def function(x):
        return over(y := F.rms_norm(x, (64,)), peaks(y) / 448)

    run, report = through_backend(function, ())
    run(randn(2, 64, dtype=torch.half))
    assert "in float16" in report.left[0].outcome and report.swapped[0].outcome == "rms_norm"


def test_a_scale_from_another_row_is_left():
    assert check(lambda y: over(y.view(-1, 6), (peaks(y) / 448).view(6))) == ["rms_norm"]


@pytest.mark.parametrize("dtype", [E4M3, FLOAT4])
def test_torchaos_scales_at_the_ends_of_their_range(dtype):
    assert [entry.outcome for entry in check_extremes(mx(dtype)).swapped] == ["quantized_rms_norm"]


@pytest.mark.parametrize("dtype", [E4M3, FLOAT4])
def test_torchaos_scales_that_are_rounded_up(dtype):
    assert check(mx(dtype), step=0.34) == ["quantized_rms_norm"]


@pytest.mark.parametrize("mode", ["FLOOR", "CEIL"])
def test_torchaos_other_modes_are_left(mode):
    assert check(mx(E4M3, mode)) == ["rms_norm"]


@pytest.mark.parametrize("has_scale", [False, True])
def test_torchaos_nvfp4(has_scale):
    assert check(nvfp4(randn(1).abs()[0] / 100 + 0.01 if has_scale else None), step=0.4) == ["quantized_rms_norm"]


def test_nvfp4_with_the_inverse_of_a_scale():
    inverse = randn(1).abs()[0] + 50
    quantize = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor").nvfp4_quantize
    assert check(lambda y: quantize(y, 16, 1 / inverse)[::-1], step=0.4) == ["quantized_rms_norm"]


def test_torchaos_mxfp8_in_an_exported_program():
    assert check(mx(E4M3), through_export, step=0.34) == ["quantized_rms_norm"]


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
