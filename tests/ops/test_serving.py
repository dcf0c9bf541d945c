"""What the case table cannot say of the gated, rotary and quantized norms: exact bits, refusals and whole calls."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, assert_identical, call, listed, run

import tritonops
from tritonops._core.target import TARGETS, target_of
from tritonops._integration.operator import OPERATORS
from tritonops._testing import interpreter
from tritonops._tuning.accuracy import Expected
from tritonops._tuning.compiler import Compiler

E4M3, E5M2, E8M0, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.int8
FLOAT4 = torch.float4_e2m1fn_x2
TOPS = {E4M3: 448, E5M2: 57344, INT8: 127}


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def exactly(y, **options):
    """A call that quantizes just these values: the norm of zeros, plus `y`."""
    y = y.to(DEVICE)
    return call("quantized_rms_norm", torch.zeros_like(y), post_add=y, **options)


def on_kernels(subject):
    return run(subject)


def with_integer_arithmetic(subject):
    """As on a GPU with no conversion to float8."""
    target = target_of(torch.device(DEVICE))
    return listed(subject.request(replace(target, arch=80) if target.backend == "cuda" else target).run())


def on_the_cpu_path(subject):
    return listed(subject.copy("cpu").request().run_reference())


@pytest.mark.parametrize("route", [on_kernels, with_integer_arithmetic, on_the_cpu_path])
@pytest.mark.parametrize("dtype", TOPS, ids=str)
def test_codes_round_to_nearest_even_and_saturate(dtype, route):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()].unique()
    ties, beyond = (values[1:] + values[:-1]) / 2, torch.tensor([1.04, 1.2, 3, 1e30, math.inf]) * TOPS[dtype]
    near = [ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    y = torch.cat([values, ties, *near, beyond, -beyond, torch.tensor([1e-30, math.nan])])
    want = y.clamp(-TOPS[dtype], TOPS[dtype])
    want = (want.nan_to_num(0).round() if dtype == INT8 else want).to(dtype)
    assert_identical(route(exactly(y, scale=torch.ones(1, device=DEVICE), out_dtype=dtype))[0].cpu(), want)


@pytest.mark.parametrize("route", [on_kernels, with_integer_arithmetic, on_the_cpu_path])
def test_float4_rounds_to_nearest_even_and_packs_the_first_code_low(route):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    y = torch.cat([ties * (1 - 2**-23), ties, ties * (1 + 2**-23), torch.tensor([0.0, 7.0, math.inf])])
    codes = torch.tensor([*range(7), 0, 2, 2, 4, 4, 6, 6, *range(1, 8), 0, 7, 7], dtype=torch.uint8)
    y, codes = torch.cat([y, -y[:14]]), torch.cat([codes, codes[:14] + 8])
    q = route(exactly(y, scale=torch.ones(1, device=DEVICE), out_dtype=FLOAT4))[0]
    assert torch.equal(q.view(torch.uint8).cpu(), codes[::2] + 16 * codes[1::2])


@pytest.mark.parametrize("route", [on_kernels, on_the_cpu_path])
def test_swizzled_scales_lie_where_the_product_reads_them_and_the_rest_is_zero(route):
    exponents = torch.randint(100, 150, (131, 5))
    y = (448 * 2.0 ** (exponents - 127)).repeat_interleave(32, 1)
    stale = torch.full((256 * 8,), 9, dtype=torch.uint8, device=DEVICE).view(E8M0)
    scales = route(exactly(y, block_size=32, swizzled=True, scales_out=stale))[1]
    r, b, want = torch.arange(131)[:, None], torch.arange(5), torch.zeros(256 * 8, dtype=torch.int64)
    want[(r // 128 * 2 + b // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + b % 4] = exponents
    assert torch.equal(scales.view(torch.uint8).cpu().long(), want)


@pytest.mark.parametrize("format", ["NVFP4", "MXFP4", "MXFP8"])
def test_codes_and_scales_are_torchaos(format):
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils

    torch.manual_seed(0)
    y, scale = torch.randn(5, 192) * torch.rand(5, 1) * 30, torch.tensor(0.04)
    if format == "NVFP4":
        scales, q = nvfp4_tensor.nvfp4_quantize(y, 16, scale)
        options = {"out_dtype": FLOAT4, "block_size": 16, "scale": scale.to(DEVICE)}
    else:
        options = {"out_dtype": FLOAT4 if format == "MXFP4" else E4M3, "block_size": 32}
        scales, q = mx_tensor.to_mx(y, options["out_dtype"], 32, mx_tensor.ScaleCalculationMode.RCEIL)
    for got, want in zip(run(exactly(y, swizzled=True, **options)), (q, utils.to_blocked(scales)), strict=True):
        assert torch.equal(got.view(torch.uint8).cpu(), want.view(torch.uint8))


@pytest.mark.parametrize("route", [on_kernels, on_the_cpu_path])
@pytest.mark.parametrize("dtype", TOPS, ids=str)
def test_scales_that_are_powers_of_two(dtype, route):
    peaks = torch.tensor([1, 1.0001, 0.9999, 2.0**-20, 3 * 2.0**40, math.nan]) * TOPS[dtype]
    want = torch.tensor([[1, 2, 1, 2.0**-20, 2.0**42, math.nan]])
    y = F.pad(-peaks[:, None], (5, 26)).reshape(1, -1)
    for options in ({"power_of_two": True}, {"scales_out": torch.ones(1, 6, device=DEVICE).to(E8M0)}):
        assert_identical(route(exactly(y, block_size=32, out_dtype=dtype, **options))[1].cpu().float(), want)


@pytest.mark.parametrize("route", [on_kernels, on_the_cpu_path])
@pytest.mark.parametrize("shape", [(2, 40), (2, 0)])
def test_rows_without_a_magnitude_have_the_least_scale(shape, route):
    q, scales = route(exactly(torch.zeros(shape)))
    assert not q.float().any()
    torch.testing.assert_close(scales.cpu(), torch.full((2, 1), 1e-10 / 448), rtol=1e-6, atol=0)


@pytest.mark.exhaustive
def test_only_a_gpu_that_rounds_to_float8_in_one_step_uses_its_instruction():
    subject = call("quantized_rms_norm", torch.empty(4, 256, device="meta"), out_dtype=E5M2)
    with Compiler(jobs=1) as compiler:
        for gpu, native in (("h100", True), ("l4", False), ("a100", False)):
            (launch,) = subject.request(TARGETS[gpu]).schedule().launches
            opcodes = compiler.submit(launch, TARGETS[gpu]).result().opcodes
            assert any(opcode.startswith("F2FP") for opcode in opcodes) == native


def test_a_scaled_product_takes_the_results_as_they_are():
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no product in float8_e4m3fn")
    x, weight = randn(16, 64), randn(32, 64).to(E4M3)
    q, scale = tritonops.quantized_rms_norm(x, scale=torch.tensor(0.01, device=DEVICE))
    got = torch._scaled_mm(q, weight.T, scale, torch.ones_like(scale), out_dtype=torch.float32)
    want = F.rms_norm(x, (64,)) @ weight.float().T
    assert (got - want).norm() < 0.04 * want.norm()


def test_q_and_k_are_rotated_where_they_lie_and_v_is_left():
    qkv, weights, angles = randn(3, 4 + 2 + 2, 16), randn(2, 16), randn(3, 1, 8)
    want, q_and_k = qkv.clone(), qkv[:, :6]
    for heads, weight in ((want[:, :4], weights[0]), (want[:, 4:6], weights[1])):
        turned = torch.complex(*F.rms_norm(heads, (16,), weight).chunk(2, -1)) * (1j * angles).exp()
        heads.copy_(torch.cat([turned.real, turned.imag], -1))
    by_head = weights[[0, 0, 0, 0, 1, 1]]
    assert tritonops.rotary_rms_norm(q_and_k, by_head, angles.cos(), angles.sin(), out=q_and_k) is q_and_k
    assert_close(qkv, want)


@pytest.mark.parametrize("op", ["quantized_rms_norm", "quantized_layer_norm"])
@pytest.mark.parametrize("block_size", [None, 32, 256])
@pytest.mark.parametrize("shape", [(1, 16384), (4096, 16384), (4096, 5000)])
def test_rows_up_to_16k_are_read_once(op, shape, block_size):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    schedule = call(op, x, x[0], block_size=block_size, pre_add=x).request().schedule()
    assert len(schedule.launches) == 1 and schedule.reread_bytes == schedule.scratch_bytes == 0


def deliveries():
    """Each way to deliver a quantized norm's three results, and so each overload."""
    codes = [{}, {"out": torch.zeros(3, 64, dtype=INT8, device=DEVICE)}]
    scales = [{"block_size": 32}, {"block_size": 32, "scales_out": randn(2, 3).T}, {"scale": randn(1).abs() / 30}]
    sums = [{}, {"return_sum": True}, {"return_sum": True, "sum_out": randn(3, 64)}]
    return [a | b | c | {"out_dtype": INT8} for a, b, c in itertools.product(codes, scales, sums)]


@pytest.mark.parametrize("index", range(18))
def test_every_overload_delivers_what_the_plain_call_does(index):
    options = deliveries()[index]
    subject, op = (
        call("quantized_rms_norm", randn(3, 64), pre_add=randn(64), **options),
        OPERATORS["quantized_rms_norm"],
    )
    wanted = subject.copy()()
    compiled = torch.compile(lambda: subject(), fullgraph=True, backend="aot_eager")
    torch._dynamo.reset()
    for route in (subject, lambda: op.custom_op(subject.request().arguments), *[compiled] * (index % 4 == 1)):
        results = route()
        for got, want in zip(results, wanted, strict=True):
            assert_identical(got, want)
        for place, name in ((0, "out"), (1, "scale"), (1, "scales_out"), (2, "sum_out")):
            assert name not in options or results[place] is options[name]


def test_the_tuners_check_allows_half_a_step_and_no_more():
    request = call("quantized_rms_norm", torch.randn(4, 64), block_size=32, power_of_two=True).request()
    expected, (q, scales) = Expected(request), request.run_reference()
    stepped = q.clone()
    stepped.view(torch.uint8)[2, 7] ^= 1
    assert expected.check([q, scales]).ok
    assert not expected.check([stepped, scales]).ok
    assert not expected.check([q, scales * math.nan]).ok
    y = F.rms_norm(request.tensors["input"], (64,))
    for factor in (2, 1.0001):  # the same values, by scales that are not the right ones
        other = scales * factor
        assert not expected.check([(y / other.repeat_interleave(32, 1)).to(E4M3), other]).ok


def gated(**options):
    return call("gated_rms_norm", **{"input": randn(2, 8), "gate": randn(2, 8)} | options)


def rotary(**options):
    return call("rotary_rms_norm", **{"input": randn(2, 8), "weight": None, "cos": randn(4), "sin": randn(4)} | options)


def quantized(**options):
    return call("quantized_rms_norm", **{"input": randn(2, 64)} | options)


BAD = [
    (lambda: gated(gate=randn(8)), RuntimeError, r"gate must have shape \(2, 8\), got \(8,\)"),
    (lambda: gated(weight=randn(4), group_size=4), RuntimeError, r"weight must have shape \(8,\)"),
    (lambda: gated(group_size=3), ValueError, "group_size.*8, got 3"),
    (lambda: gated(group_size=0), ValueError, "group_size.*got 0"),
    (lambda: gated(gate_activation="swish"), ValueError, "gate_activation.*'swish'"),
    (lambda: gated(input=randn(), gate=randn()), RuntimeError, "at least 1 dimension"),
    (lambda: gated(gate=(z := randn(2, 8)), out=z), RuntimeError, "shares memory with gate"),
    (lambda: rotary(rotary_dim=3), ValueError, "rotary_dim.*got 3"),
    (lambda: rotary(rotary_dim=10), ValueError, "rotary_dim.*8, got 10"),
    (lambda: rotary(rotary_dim=0), ValueError, "rotary_dim.*got 0"),
    (lambda: rotary(input=randn(2, 9)), ValueError, r"even.*\(2, 9\)"),
    (lambda: rotary(head_dim=6, interleaved=True), ValueError, "head_dim.*8, got 6"),
    (lambda: rotary(head_dim=4), ValueError, "head_dim needs interleaved=True"),
    (lambda: rotary(cos=randn(2)), RuntimeError, r"cos.*8.*4.*\(2,\)"),
    (lambda: rotary(sin=randn(8)), RuntimeError, "one last size"),
    (lambda: rotary(sin=randn(3, 4)), RuntimeError, r"sin must broadcast.*\(3, 4\)"),
    (lambda: rotary(cos=randn(4).long()), NotImplementedError, "cos.*int64"),
    (lambda: rotary(weight=randn(4)), RuntimeError, "weight must broadcast"),
    (lambda: rotary(weight_offset=1.0), ValueError, "weight_offset"),
    (lambda: rotary(cos=(t := randn(2, 8)), sin=t, out=t), RuntimeError, "shares memory with cos"),
    (lambda: quantized(out_dtype=torch.half), RuntimeError, "out_dtype must be float8.*float16"),
    (lambda: quantized(out=randn(2, 64)), RuntimeError, "out must be float8.*float32"),
    (lambda: quantized(out=randn(2, 64).to(E5M2), out_dtype=INT8), RuntimeError, "out_dtype is torch.int8"),
    (lambda: quantized(input=randn(2, 64).to(E4M3)), NotImplementedError, "input.*float8"),
    (lambda: quantized(block_size=48), ValueError, "block_size.*48"),
    (lambda: quantized(block_size=16), ValueError, "NVFP4, and needs out_dtype"),
    (lambda: quantized(block_size=16, out_dtype=FLOAT4, power_of_two=True), ValueError, "NVFP4.*power_of_two"),
    (lambda: quantized(block_size=64, swizzled=True), ValueError, "swizzled=True needs.*block_size=64"),
    (lambda: quantized(block_size=32, swizzled=True, out_dtype=INT8), ValueError, "swizzled=True needs.*int8"),
    (lambda: quantized(input=randn(2, 48), block_size=32, swizzled=True), ValueError, "multiple of block_size=32.*48"),
    (lambda: quantized(input=randn(2, 24), block_size=16, out_dtype=FLOAT4), ValueError, "multiple of block_size=16"),
    (lambda: quantized(input=randn(2, 7), out_dtype=FLOAT4), ValueError, "multiple of 2, got 7"),
    (lambda: quantized(block_size=32, swizzled=True, scales_out=randn(512)), RuntimeError, "must be torch.float8_e8m0"),
    (lambda: quantized(amax_floor=-1.0), ValueError, "amax_floor must be finite.*-1.0"),
    (lambda: quantized(amax_floor=0.1, scale=randn(1)), ValueError, "amax_floor=0.1 needs computed scales"),
    (lambda: quantized(gate=randn(64)), RuntimeError, r"gate must have shape \(2, 64\)"),
    (lambda: quantized(gate=randn(2, 64), post_mul=randn(64)), ValueError, "gate_first=False excludes post_mul"),
    (lambda: quantized(gate=randn(2, 64), gate_first=True, pre_add=randn(64)), ValueError, "=True excludes pre_add"),
    (lambda: quantized(scale=0.1), TypeError, "scale must be a tensor"),
    (lambda: quantized(scale=randn(2)), RuntimeError, r"scale must be one.*\(2,\)"),
    (lambda: quantized(scale=randn(1).half()), RuntimeError, "scale must be one.*float16"),
    (lambda: quantized(scale=randn(1), block_size=32), ValueError, "excludes block_size=32"),
    (lambda: quantized(scale=randn(1), power_of_two=True), ValueError, "excludes power_of_two"),
    (lambda: quantized(scale=randn(1), scales_out=randn(2, 1)), ValueError, "excludes scales_out"),
    (lambda: quantized(scales_out=randn(2)), RuntimeError, r"scales_out must have shape \(2, 1\)"),
    (lambda: quantized(scales_out=randn(2, 1).half()), RuntimeError, "scales_out.*float16"),
    (lambda: quantized(scales_out=randn(1, 1).expand(2, 1)), RuntimeError, "scales_out is written"),
    (lambda: quantized(input=(x := randn(2, 64)), scales_out=x[:, :1]), RuntimeError, "shares memory with input"),
    (lambda: call("rms_norm", randn(8), (8,), out_dtype=E4M3), RuntimeError, "cannot hold"),
]


@pytest.mark.parametrize(("make", "error", "message"), BAD, ids=[message for _, _, message in BAD])
def test_bad_calls_are_named_before_any_launch(make, error, message):
    subject = make()
    with interpreter.watch() as seen, pytest.raises(error, match=message):
        subject()
    assert not seen.kernels
