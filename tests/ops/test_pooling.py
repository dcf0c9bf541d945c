"""What the case table cannot say of pooling: known values, errors, other systems' padding, and very large tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases.pooling import WALKS
from support import DEVICE, assert_close, call, check, listed, randn

import tritonops
from tritonops._kernels.common import axes
from tritonops._kernels.pool import window_axes

inf, nan = math.inf, math.nan


def row(*values):
    return torch.tensor([values], dtype=torch.float32, device=DEVICE)


@pytest.mark.parametrize(
    ("op", "values", "options", "wanted"),
    [
        ("max_pool1d", (2, 2, nan, nan, -0.0, 0.0), {"return_indices": True}, [(2, nan, 0), (0, 3, 4)]),
        ("max_pool1d", (-inf, -inf), {"padding": ((3, 1),), "return_indices": True}, [(-inf,) * 3, (-1, 0, 1)]),
        ("avg_pool1d", (2, 4), {"padding": ((3, 1),)}, [(0, 1, 2)]),
        ("avg_pool1d", (2, 4), {"padding": ((3, 1),), "count_include_pad": False}, [(0, 2, 4)]),
        ("avg_pool1d", (1,) * 4, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}, [(2 / 3, 1, 0.5)]),
        ("avg_pool1d", (1, 2, 3, 5), {"stride": 1, "dilation": 2}, [(2, 3.5)]),
        ("max_pool1d", (-3, -2), {"padding": ((2, 1),), "pre_activation": "relu"}, [(-inf, 0)]),
        ("avg_pool1d", (0, 0), {"padding": 1, "pre_activation": "sigmoid"}, [(0.25, 0.25)]),
        ("lp_pool1d", (1, 2, 3), {"norm_type": 1, "ceil_mode": True}, [(3, 6)]),
        ("lp_pool1d", (-1, -2), {"norm_type": 3}, [(nan,)]),
        ("lp_pool1d", (-3, 2), {"norm_type": inf}, [(3,)]),
        ("lp_pool1d", (-3, 2, 5), {"norm_type": -inf, "ceil_mode": True}, [(2, 5)]),
    ],
)
def test_known_values(op, values, options, wanted):
    results = listed(getattr(tritonops, op)(row(*values), **{"kernel_size": 2} | options))
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, row(*want))


@pytest.mark.parametrize("norm", [1, 2, 2.5, -1])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_lp_pooling_agrees_with_torch(rank, norm):
    x, name = torch.rand(2, *(4, 5, 7)[-rank:], device=DEVICE) + 0.5, f"lp_pool{rank}d"
    assert_close(getattr(tritonops, name)(x, norm, 3, 2, True), getattr(F, name)(x.double(), norm, 3, 2, True))


def test_unpooling_ignores_the_index_of_a_window_in_the_padding():
    indices = torch.tensor([[1, -1, 7, -1]], device=DEVICE)
    assert tritonops.max_unpool1d(row(5, 6, 7, 8), indices, 2).tolist() == [[0, 5, 0, 0, 0, 0, 0, 7]]


@pytest.mark.parametrize("index", [-2, 4, 2**32 + 2])
def test_unpooling_refuses_an_index_outside_the_result(index):
    """On the CPU: by the interpreted kernel if the tests run that, and by plain torch."""
    subject = call("max_unpool1d", torch.ones(1, 2), torch.tensor([[1, index]]), 2)
    for run in (subject, subject.request().run_reference):
        with pytest.raises(RuntimeError, match="outside the result's plane"):
            run()


@pytest.mark.parametrize(
    ("error", "words", "op", "args", "options"),
    [
        (RuntimeError, "kernel_size .* got 0", "max_pool2d", (0,), {}),
        (RuntimeError, r"kernel_size .* \(2, 2, 2\)", "max_pool2d", ((2, 2, 2),), {}),
        (TypeError, "kernel_size .* 2.0", "max_pool2d", (2.0,), {}),
        (RuntimeError, "stride .* got 0", "avg_pool2d", (2, 0), {}),
        (RuntimeError, "dilation .* got 0", "avg_pool2d", (2,), {"dilation": 0}),
        (RuntimeError, "too small for kernel_size=7", "max_pool2d", (7,), {}),
        (RuntimeError, "padding must be at most half", "max_pool2d", (3, 1, 2, 2), {}),
        (RuntimeError, "padding must be at least 0", "max_pool2d", (3, 1, ((0, -1), (0, 0))), {}),
        (RuntimeError, "pair for each of 2", "max_pool2d", (3, 1, ((0, 1),)), {}),
        (RuntimeError, r"pairs, got \(\(0, 1, 2\)", "max_pool2d", (3, 1, ((0, 1, 2), (0, 1))), {}),
        (ValueError, "padding .* 'SAME'", "max_pool2d", (3, 1, "SAME"), {}),
        (RuntimeError, "kernel_size=5 is larger", "avg_pool3d", (5, 1, 2), {}),
        (RuntimeError, "divisor_override", "avg_pool2d", (2,), {"divisor_override": 0}),
        (ValueError, "activation .* 'swish'", "avg_pool2d", (2,), {"activation": "swish"}),
        (RuntimeError, r"2 or 3 dimensions, got shape \(2, 3, 4, 6\)", "max_pool1d", (2,), {}),
        (RuntimeError, r"output_size .* \(-1, 2\)", "adaptive_avg_pool2d", ((-1, 2),), {}),
        (TypeError, "output_size must hold ints", "adaptive_max_pool2d", ((1.5, 2),), {}),
        (ValueError, "norm_type", "lp_pool2d", (0, 2), {}),
    ],
)
def test_bad_arguments(error, words, op, args, options):
    with pytest.raises(error, match=f"{op}: .*{words}"):
        getattr(tritonops, op)(torch.ones(2, 3, 4, 6, device=DEVICE), *args, **options)


def test_bad_tensors():
    x = torch.ones(2, 4, device=DEVICE)
    for error, words, subject in [
        (NotImplementedError, "input .*int64", call("avg_pool1d", x.long(), 2)),
        (NotImplementedError, "input .*bool", call("max_pool1d", x.bool(), 2)),
        (NotImplementedError, "activation .*'silu'", call("max_pool1d", x.int(), 2, activation="silu")),
        (RuntimeError, "indices .*int32", call("max_unpool1d", x, x.int(), 2)),
        (RuntimeError, r"indices .*\(1, 4\)", call("max_unpool1d", x, x[:1].long(), 2)),
        (ValueError, r"output_size .*\[10\]", call("max_unpool1d", x, x.long(), 2, output_size=[10])),
        (NotImplementedError, "pre_add .*int32", call("max_pool1d", x.int(), 2, pre_add=x)),
        (NotImplementedError, "pre_activation .*int32", call("max_pool1d", x.int(), 2, pre_activation="relu")),
        (NotImplementedError, "pre_mul .*int64", call("max_pool1d", x, 2, pre_mul=x.long())),
        (RuntimeError, r"pre_mul .*\(2, 4\), got \(2, 2\)", call("avg_pool1d", x, 2, pre_mul=x[:, :2])),
        (ValueError, "pre_activation .* 'swish'", call("adaptive_avg_pool1d", x, 2, pre_activation="swish")),
        (RuntimeError, "out", call("max_pool1d", x.clone(), 1, pre_add=x, out=x)),
        (RuntimeError, "out", call("max_pool1d", x, 3, 1, 1, out=x)),
    ]:
        with pytest.raises(error, match=words):
            subject()


@pytest.mark.parametrize(
    ("attributes", "options"),
    [
        ({"auto_pad": "VALID"}, {"padding": "valid"}),
        ({"auto_pad": "SAME_UPPER"}, {"padding": "same"}),
        ({"auto_pad": "SAME_LOWER"}, {"padding": "same_lower"}),
        ({"pads": [0, 1, 2, 0]}, {"padding": ((0, 2), (1, 0))}),
        ({"pads": [1, 0, 1, 0], "ceil_mode": 1}, {"padding": (1, 0), "ceil_mode": True}),
    ],
)
def test_onnx_padding_modes(attributes, options):
    helper, evaluators = pytest.importorskip("onnx.helper"), pytest.importorskip("onnx.reference")
    x, include = randn(1, 2, 8, 7), int("ceil_mode" not in options)
    node = helper.make_node(
        "AveragePool", ["x"], ["y"], kernel_shape=[3, 2], strides=[2, 2], count_include_pad=include, **attributes
    )
    (want,) = evaluators.ReferenceEvaluator(node).run(None, {"x": x.numpy()})
    got = tritonops.avg_pool2d(x.to(DEVICE), (3, 2), 2, count_include_pad=bool(include), **options)
    assert_close(got, torch.from_numpy(want))


@pytest.mark.parametrize("name", WALKS)
def test_64_bit_offsets(name, monkeypatch):
    monkeypatch.setattr(axes, "_INT32_REACH", 0)
    check(WALKS[name]())


@pytest.mark.parametrize(("op", "options"), [("avg", {}), ("max", {"return_indices": True})])
def test_several_planes_per_team(op, options):
    """The planner asks for these only when there are far more outputs than a test could afford."""
    subject = call(f"adaptive_{op}_pool2d", randn(7, 10, 13), (3, 4), **options)
    check(subject, subject.copy().request().candidates()[0].but(planes=4))


def test_a_window_of_whole_rows_counts_each_tap_once():
    check(call("avg_pool2d", randn(1, 2, 12, 40), (5, 40), (4, 1), (2, 0), count_include_pad=False))


def test_division_by_multiplication_is_exact():
    for n in [*range(1, 300), 65535, 65536, 65537, 2**30 + 1, 2**31 - 1]:
        magic, shift = window_axes.divisor(n)
        last = (2**31 - 1) // n * n
        assert magic < 2**32
        assert all(2 * i * magic >> 32 + shift == i // n for i in (0, n - 1, n, last - 1, last, 2**31 - 1))


def test_one_graph_serves_every_size():
    def pools(x):
        y = tritonops.avg_pool2d(tritonops.max_pool2d(x, 3, 2, "same"), 3, 2, ((0, 1), (2, 1)), ceil_mode=True)
        return tritonops.adaptive_avg_pool2d(y, (None, 2))

    compiled = torch.compile(pools, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.randn(2, 3, 17, 20, device=DEVICE))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (18, 19, 20):
            x = torch.randn(2, 3, size, size + 3, device=DEVICE)
            assert torch.equal(compiled(x), pools(x))


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
def test_more_than_2_31_elements(last):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.empty(33, 64, 1024, 1024, dtype=torch.half, device=DEVICE).normal_()
    x = x.view(33, 1024, 1024, 64).movedim(-1, 1) if last else x
    for op, args in [("max_pool2d", (3, 2, 1)), ("adaptive_avg_pool2d", (7,))]:
        assert_close(getattr(tritonops, op)(x, *args)[-1:], getattr(F, op)(x[-1:].float(), *args))
    signal = x.as_strided((1, x.numel()), (0, 1))
    signal[0, -3] = 100
    assert tritonops.adaptive_max_pool1d(signal, 1, True)[1].item() == x.numel() - 3
