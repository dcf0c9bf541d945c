"""The norms, the elementwise ops and softmax: each walk, each fusion, and each known kind of fault."""

import math

import torch
from support import Case, call, channels_last, randn, sliced

from tritonops._core.fused import ACTIVATIONS

HALF, BF16, DOUBLE = torch.float16, torch.bfloat16, torch.float64
INF, NAN = math.inf, math.nan


def affine(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)


def running(channels):
    return randn(channels), torch.rand(channels) + 0.5


def fusions(*shape, dtype=torch.float32):
    return {
        "pre_bias": randn(shape[-1], dtype=dtype),
        "pre_mul": randn(*shape[:-1], 1, dtype=dtype),
        "pre_add": randn(*shape, dtype=dtype),
        "post_mul_offset": 1.0,
        "return_sum": True,
        "post_mul": randn(shape[0], *[1] * (len(shape) - 2), shape[-1], dtype=dtype),
        "post_add": sliced(randn(*shape, dtype=dtype)),
        "activation": "silu",
    }


def in_place(op, x, *args, **kwargs):
    return call(op, x, *args, **kwargs, out=x)


def into_both(op, x, *args, **kwargs):
    """As a server calls it: the result over the input, and the sum over the residual."""
    stream = torch.randn_like(x)
    return call(op, x, *args, **kwargs, pre_add=stream, sum_out=stream, out=x)


def spoiled(x, **values):
    """Rows 0, 1, 2... get one of the values each, at different columns."""
    for row, value in enumerate(values.values()):
        x[row, (37 * row + 5) % x.shape[1]] = value
    return x


def mean_and_var(x, dim):
    """`torch.var_mean` makes an infinite mean NaN."""
    return [x.double().mean(dim), x.double().var(dim, correction=0)]


def masked_logits(length):
    x = randn(4, length) * 5
    x[0, : length - 3], x[1], x[2, 7], x[3, 9] = -INF, -INF, INF, NAN
    return x


def extremes(dtype):
    special = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1e-6, -1e-6, 30.0, -30.0, 200.0, -200.0, 1e30, -1e30])
    return torch.cat([special, torch.linspace(-8, 8, 243)]).to(dtype)


TYPICAL = [
    Case("layer norm", lambda: call("layer_norm", randn(3, 5, 24), [24], *affine(24), **fusions(3, 5, 24))),
    Case("rms norm", lambda: call("rms_norm", randn(3, 5, 24), (24,), randn(24), weight_offset=1.0)),
    Case("group norm", lambda: call("group_norm", channels_last(randn(3, 8, 5, 6)), 2, *affine(8), activation="relu")),
    Case("instance norm", lambda: call("instance_norm", randn(3, 4, 5, 6), None, None, *affine(4))),
    Case("batch norm", lambda: call("batch_norm", randn(3, 4, 5, 6), *running(4), activation=("clamp", -1, 1))),
    Case("channel layer norm", lambda: call("channel_layer_norm", randn(3, 4, 5, 6), *affine(4))),
    Case("channel rms norm", lambda: call("channel_layer_norm", randn(3, 4, 5, 6) + 1, *affine(4), uncentred=True)),
    Case("mvn", lambda: call("mean_variance_norm", randn(3, 4, 5, 6), [0, 2, 3], 0.1, eps_inside_sqrt=False)),
    Case("moments", lambda: call("moments", randn(3, 4, 5, 6, dtype=HALF), [1, -1])),
    Case("standardize", lambda: call("standardize", randn(3, 4, 5), randn(4, 1), torch.rand(3, 1, 5), *affine(5))),
    Case("grn", lambda: call("global_response_norm", randn(3, 4, 5, 6), *affine(4))),
    Case(
        "grn of an activation",
        lambda: call("global_response_norm", randn(3, 4, 5), *affine(4), pre_bias=randn(4, 1), pre_activation="gelu"),
    ),
    Case("normalize", lambda: call("normalize", randn(3, 4, 5))),
    Case(
        "normalize with fusions",
        lambda: call("normalize", randn(3, 4, 5), pre_bias=randn(4, 1), post_mul=randn(4, 1), activation="silu"),
    ),
    Case("normalize to a length", lambda: call("normalize", randn(3, 4, 5), post_scale=2.5, post_add=randn(4, 1))),
    Case("fold", lambda: call("fold_batch_norm", randn(6, 4, 3, 3), randn(6), *running(6), *affine(6))),
    Case("add", lambda: call("add", randn(3, 1, 5, dtype=HALF), randn(4, 5), activation="gelu")),
    Case("mul", lambda: call("mul", randn(3, 4, 5), -1.5)),
    Case("activate", lambda: call("activate", randn(3, 4, 5), ("leaky_relu", 0.2))),
    Case("softmax", lambda: call("softmax", randn(3, 4, 5), 1)),
]

WALKS = [
    Case(name, make, sweep=True)
    for name, make in {
        "narrow rows": lambda: call("rms_norm", randn(2, 9, 3, 96, dtype=BF16)[:, :, :2], [96], randn(96)),
        "fused rows": lambda: call("layer_norm", randn(2, 3, 1000), [1000], *affine(1000), **fusions(2, 3, 1000)),
        "wide rows": lambda: call(
            "layer_norm", randn(2, 20011, dtype=HALF), [20011], *affine(20011), activation=("clamp", -1, 2)
        ),
        "transposed rows": lambda: call("layer_norm", randn(2, 96, 40, dtype=HALF).mT, [96], *affine(96)),
        "planar groups": lambda: in_place("group_norm", randn(1, 6, 48, 64), 2, *affine(6), activation="silu"),
        "groups of small planes": lambda: call("group_norm", randn(4, 16, 7, 7, dtype=HALF), 2, *affine(16)),
        "channels-last groups": lambda: call(
            "group_norm", channels_last(randn(2, 40, 12, 12, dtype=HALF)), 4, *affine(40), pre_add=randn(2, 40, 1, 1)
        ),
        "three channels last": lambda: call("mean_variance_norm", channels_last(randn(2, 3, 24, 24)), [2, 3]),
        "batch statistics": lambda: call("batch_norm", randn(5, 3, 20, 20) + 2, *running(3), *affine(3), True),
        "tracked instances": lambda: call("instance_norm", channels_last(randn(2, 8, 10, 10)), *running(8)),
        "stored statistics of small planes": lambda: call(
            "batch_norm", randn(5, 16, 7, 7, dtype=HALF), *running(16), post_add=randn(5, 16, 7, 7), activation="relu"
        ),
        "stored statistics channels last": lambda: call(
            "batch_norm", channels_last(randn(2, 24, 6, 8, dtype=BF16)), *running(24), *affine(24)
        ),
        "long moments": lambda: call("moments", randn(2, 9001, dtype=DOUBLE) + 5, 1, True),
        "grn channels last": lambda: call("global_response_norm", channels_last(randn(2, 24, 9, 9)), *affine(24)),
        "long softmax": lambda: call("softmax", torch.cat([masked_logits(8300), randn(1, 8300)])[[0, 1, 4]], -1),
        "long maximum norm": lambda: call("normalize", spoiled(randn(2, 8300), nan=NAN), INF),
        "transposing add": lambda: call("add", randn(2, 40, 24).mT, randn(2, 24, 40)),
    }.items()
]

ACCURACY = [
    Case("large mean in rows", lambda: call("layer_norm", randn(3, 200) + 3000, [200]), tolerance=1e-3),
    Case(
        "large mean in groups", lambda: call("group_norm", channels_last(randn(2, 8, 70, 70) + 3000), 1), tolerance=1e-3
    ),
    Case(
        "large mean in a batch",
        lambda: call("batch_norm", randn(3, 4, 5, 5) - 3000, None, None, training=True),
        tolerance=1e-3,
    ),
    Case("long sum", lambda: call("instance_norm", torch.rand(1, 1, 400, 400) + 8)),
    Case("outlier first", lambda: call("layer_norm", randn(1, 50000).index_fill(1, torch.tensor(0), 3000), [50000])),
    Case("half squares in rms norm", lambda: call("rms_norm", randn(3, 64, dtype=HALF) * 500, [64])),
    Case("grn of single pixels", lambda: call("global_response_norm", randn(2, 192, 1, 1), *affine(192))),
    Case("half squares in grn", lambda: call("global_response_norm", torch.full((1, 3, 40, 40), 3000.0, dtype=HALF))),
    Case("half squares in normalize", lambda: call("normalize", torch.full((2, 64), 30000.0, dtype=HALF))),
    Case("eps below half precision", lambda: call("normalize", torch.zeros(2, 8, dtype=HALF))),
    Case("denormal eps", lambda: call("normalize", torch.zeros(2, 8), eps=1e-40)),
    Case("denormal eps under a root", lambda: call("rms_norm", torch.zeros(2, 8), [8], eps=1e-40)),
    Case(
        "denormal eps beside a root",
        lambda: call("mean_variance_norm", torch.ones(2, 8), 1, 1e-40, eps_inside_sqrt=False),
    ),
    Case("numbers in float64", lambda: call("mul", randn(2, 8, dtype=DOUBLE) * 1e-200, -math.pi * 1e200)),
    Case("eps below single precision", lambda: call("rms_norm", randn(2, 8, dtype=DOUBLE) * 1e-30, [8], eps=1e-60)),
    Case("default rms eps", lambda: call("rms_norm", randn(3, 64, dtype=HALF) * 1e-3, [64])),
    Case("default rms eps in float64", lambda: call("rms_norm", randn(3, 64, dtype=DOUBLE) * 1e-8, [64])),
    Case("non-finite rows", lambda: call("layer_norm", spoiled(randn(4, 96), nan=NAN, up=INF, down=-INF), [96])),
    Case("non-finite rms rows", lambda: call("rms_norm", spoiled(randn(3, 96), nan=NAN, up=INF), [96])),
    Case("infinite mean", lambda: call("moments", spoiled(randn(3, 96), up=INF, down=-INF), 1), wanted=mean_and_var),
    Case(
        "infinite mean of long rows",
        lambda: call("moments", spoiled(randn(2, 40000), up=INF, down=-INF), 1),
        wanted=mean_and_var,
    ),
    Case("masked logits", lambda: call("softmax", masked_logits(40), -1)),
    Case("masked logits of long rows", lambda: call("softmax", masked_logits(33000), -1)),
    Case("softmax cast first", lambda: call("softmax", randn(3, 40) * 20, -1, dtype=HALF)),
    *(
        Case(f"norm of order {p}", lambda p=p: call("normalize", randn(3, 5, 20).round(decimals=1), p, (0, 2)))
        for p in (0, 0.5, 1, 3, -2, INF, -INF)
    ),
    *(
        Case(f"{name} in {dtype}", lambda name=name, dtype=dtype: call("activate", extremes(dtype), name))
        for name in (*ACTIVATIONS[:-1], ("clamp", -0.3, 1.1))
        for dtype in (torch.float32, DOUBLE)
    ),
]

OPERANDS = [
    Case("sliced input", lambda: call("rms_norm", sliced(randn(4, 96), 96, 96), [96], randn(96))),
    Case("misaligned input", lambda: call("layer_norm", sliced(randn(4, 64, dtype=HALF), 1, 7), [64])),
    Case("expanded input", lambda: call("group_norm", randn(1, 6, 1, 5).expand(3, 6, 4, 5), 2, *affine(6))),
    Case("permuted video", lambda: call("group_norm", randn(1, 3, 8, 4, 6).transpose(1, 2), 2, *affine(8))),
    Case("two normalized dims", lambda: call("layer_norm", randn(3, 6, 4).mT, [4, 6], randn(6, 4).T, randn(4, 6))),
    Case("odd parameters", lambda: call("layer_norm", randn(4, 48), [48], randn(96)[::2], randn(1).expand(48))),
    Case(
        "parameters of other dtypes",
        lambda: call("layer_norm", randn(4, 48), [48], randn(48, dtype=BF16), randn(48, dtype=DOUBLE)),
    ),
    Case("interleaved statistics", lambda: call("batch_norm", randn(3, 4, 5) + 2, *torch.ones(4, 2).T, training=True)),
    Case("one tracked instance", lambda: call("instance_norm", randn(1, 4, 9), *running(4), momentum=0.3)),
    Case("one tracked channel", lambda: call("instance_norm", randn(19, 1, 9), *running(1))),
    Case(
        "stored instance statistics", lambda: call("instance_norm", randn(2, 4, 9), *running(4), use_input_stats=False)
    ),
    Case("bias alone", lambda: call("group_norm", randn(2, 6, 5), 2, None, randn(6))),
    Case("one pixel", lambda: call("group_norm", randn(2, 8, 1, 1), 2, *affine(8))),
    Case("rows of one", lambda: call("layer_norm", randn(5, 1), [1], *affine(1))),
    Case("one element", lambda: call("standardize", randn(), randn(), bias=randn())),
    Case("mean only", lambda: call("mean_variance_norm", randn(2, 3, 4), [1, 2], normalize_variance=False)),
    Case("empty batch", lambda: call("instance_norm", randn(0, 4, 5), *running(4), *affine(4))),
    Case("empty rows", lambda: call("layer_norm", randn(3, 0), [0])),
    Case("moments of nothing", lambda: call("moments", randn(3, 0), 1)),
    Case(
        "float32 residual",
        lambda: call("rms_norm", randn(4, 96, dtype=HALF), [96], pre_add=randn(4, 96), return_sum=True),
    ),
    Case(
        "rounded residual",
        lambda: call(
            "layer_norm", randn(4, 96, dtype=BF16), [96], pre_add=randn(96, dtype=BF16), out_dtype=torch.float32
        ),
    ),
    Case(
        "scalar residual", lambda: call("layer_norm", randn(4, 96, dtype=HALF), [96], pre_add=randn(), return_sum=True)
    ),
    Case(
        "out of another layout",
        lambda: call("group_norm", channels_last(randn(2, 8, 6, 6)), 2, out=randn(2, 8, 6, 6, dtype=HALF)),
    ),
    Case("both in place", lambda: into_both("rms_norm", randn(4, 96, dtype=BF16), [96], return_sum=True)),
    Case("both in place, split", lambda: into_both("group_norm", randn(1, 2, 200, 200), 1, pre_bias=randn(2, 1, 1))),
    Case("moments of everything", lambda: call("moments", randn(70000), 0)),
    Case("sum over the input", lambda: call("layer_norm", x := randn(4, 20), [20], pre_mul=randn(20), sum_out=x)),
    Case("sliced sum", lambda: call("standardize", randn(4, 20), pre_bias=randn(20), sum_out=sliced(randn(4, 20)))),
    Case(
        "wider bias",
        lambda: call("instance_norm", randn(2, 4, 9, dtype=HALF), *running(4), pre_bias=randn(4, 1), return_sum=True),
    ),
    Case("sliced out", lambda: call("layer_norm", randn(4, 20), [20], out=sliced(randn(4, 20)))),
    Case(
        "in place with a sum", lambda: in_place("rms_norm", randn(4, 96), [96], pre_add=randn(4, 96), return_sum=True)
    ),
    Case(
        "fold with no bias",
        lambda: call("fold_batch_norm", channels_last(randn(6, 2, 3, 3, dtype=HALF)), None, *running(6)),
    ),
    Case("add to a broadcast input", lambda: call("add", randn(6, 1, 1), channels_last(randn(2, 6, 3, 4)))),
]

CASES = [*TYPICAL, *WALKS, *ACCURACY, *OPERANDS]
