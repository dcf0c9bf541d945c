"""LRN, matrix products and convolution: each walk, each operand layout, and each known kind of fault."""

import math

import torch
from support import Case, call, channels_last, randn, sliced

HALF, BF16, DOUBLE = torch.float16, torch.bfloat16, torch.float64


def lrn(x, size, beta=0.75, **options):
    return call("local_response_norm", x, size, 0.7, beta, 1.5, **options)


def weights(*shape, dtype=torch.float32):
    """Scaled so that results are of order one."""
    return (randn(*shape) / math.sqrt(max(1, math.prod(shape[1:])))).to(dtype)


def linear(rows, depth, cols, dtype=torch.float32, **options):
    x, bias = randn(*rows, depth, dtype=dtype), randn(cols, dtype=dtype)
    return call("linear", x, weights(cols, depth, dtype=dtype), bias, **options)


def conv(x, filters, taps, groups=1, **options):
    """With weights in the input's dtype and memory format."""
    weight = weights(filters, x.shape[-3] // groups, *taps, dtype=x.dtype)
    weight = channels_last(weight) if x.dim() == 4 and x.stride(1) == 1 else weight
    return call("conv2d", x, weight, randn(filters, dtype=x.dtype), groups=groups, **options)


def depthwise(x, taps, multiplier=1, **options):
    return conv(x, x.shape[-3] * multiplier, taps, x.shape[-3], **options)


def image(*shape, dtype=HALF):
    return channels_last(randn(*shape, dtype=dtype))


def norm(channels, dtype=HALF):
    """A batch norm behind a product."""
    mean, weight, bias = randn(3, channels, dtype=dtype)
    var = (torch.rand(channels) + 0.5).to(dtype)
    return {"norm_mean": mean, "norm_var": var, "norm_weight": weight, "norm_bias": bias, "norm_eps": 0.01}


def pre_norm(*shape, dtype=torch.float32):
    """A batch norm and its activation in front of one. Its eps is 0, so that lanes out of range hold NaN."""
    bias, mean, factor, term = randn(4, *shape, dtype=dtype) / 2
    steps = {"pre_bias": bias, "pre_mean": mean, "pre_mul": factor, "pre_add": term, "pre_activation": "silu"}
    return steps | {"pre_var": (torch.rand(shape) + 0.5).to(dtype)}


def gate(*shape, dtype=HALF):
    """Powers of two, so that the product's operand is exact in half precision too."""
    return (2.0 ** torch.randint(-2, 2, shape)).to(dtype)


def with_value(x, index, value):
    x[index] = value
    return x


LRN = [
    Case("lrn", lambda: lrn(randn(3, 7, 5, 6), 5)),
    Case("lrn planes", lambda: lrn(randn(1, 37, 5, 5, dtype=HALF), 5), sweep=True),
    Case("lrn aligned planes", lambda: lrn(randn(2, 9, 4, 6, dtype=BF16), 3, 0.5)),
    Case("lrn channels last", lambda: lrn(image(2, 24, 3, 5), 5), sweep=True),
    Case("lrn two vectors away", lambda: lrn(image(2, 16, 3, 2, dtype=torch.float32), 11, 0.9, before=9)),
    Case("lrn odd channels last", lambda: lrn(image(2, 7, 3, 5), 4, 1.0)),
    Case("lrn misaligned", lambda: lrn(sliced(randn(2, 3, 5, 16, dtype=HALF)).movedim(-1, 1), 5)),
    Case("lrn width", lambda: lrn(randn(2, 3, 4, 12, dtype=HALF), 4, region="width", before=1)),
    Case("lrn width channels last", lambda: lrn(image(2, 8, 3, 9), 3, region="width", scaled=False)),
    Case("lrn plane", lambda: lrn(randn(1, 2, 9, 8), 3, region="plane"), sweep=True),
    Case("lrn plane channels last", lambda: lrn(image(2, 8, 5, 6, dtype=DOUBLE), 4, 0.6, region="plane")),
    Case("lrn plane of one row", lambda: lrn(randn(2, 3, 1, 7), 3, region="plane")),
    Case("lrn wide window", lambda: lrn(randn(2, 30, 5), 41), sweep=True),
    Case("lrn wide plane", lambda: lrn(randn(1, 2, 3, 12), 19, region="plane", before=8)),
    Case("lrn window beyond the channels", lambda: lrn(randn(2, 3, 5), 1001)),
    Case("lrn of one element", lambda: lrn(randn(1, 1, 1), 3)),
    Case("lrn five dims", lambda: lrn(image(2, 8, 2, 3, 4, dtype=BF16), 3, out_dtype=torch.float32)),
    Case("lrn broadcast input", lambda: lrn(randn(2, 1, 6).expand(2, 5, 6), 3)),
    Case("lrn out in another layout", lambda: lrn(image(2, 8, 3, 4), 3, out=torch.empty(2, 8, 3, 4))),
    Case("lrn half squares overflow", lambda: lrn(torch.full((1, 6, 2, 2), 300.0, dtype=HALF), 3)),
    Case("lrn infinity stays in its window", lambda: lrn(with_value(randn(1, 12, 3), (0, 2), math.inf), 3)),
    Case("lrn small after large", lambda: lrn(with_value(randn(1, 12, 3), (0, 2), 1e6), 3)),
    Case("lrn empty", lambda: lrn(randn(0, 4, 3), 3)),
]

PRODUCTS = [
    Case("matmul", lambda: call("matmul", randn(3, 5, 7), randn(3, 7, 6))),
    Case("matmul broadcast", lambda: call("matmul", randn(2, 1, 5, 7), randn(3, 7, 6))),
    Case("matmul vector left", lambda: call("matmul", randn(7), randn(2, 7, 6))),
    Case("matmul vector right", lambda: call("matmul", randn(2, 5, 7), randn(7))),
    Case("matmul two vectors", lambda: call("matmul", randn(7), randn(7))),
    Case(
        "matmul heads",
        lambda: call(
            "matmul",
            randn(2, 40, 2, 16, dtype=BF16).transpose(1, 2),
            randn(2, 24, 2, 16, dtype=BF16).permute(0, 2, 3, 1),
        ),
    ),
    Case("matmul transposed out", lambda: call("matmul", randn(9, 20).T, randn(9, 5), out=torch.empty(5, 20).T)),
    Case(
        "matmul float64", lambda: call("matmul", randn(40, 35, dtype=DOUBLE), randn(35, 33, dtype=DOUBLE)), sweep=True
    ),
    Case("matmul of no depth", lambda: call("matmul", randn(5, 0), randn(0, 3))),
    Case("matmul empty", lambda: call("matmul", randn(0, 5, 4), randn(4, 3))),
    Case(
        "matmul infinity stays in its row",
        lambda: call("matmul", with_value(torch.rand(5, 19), (2, 18), math.inf), torch.rand(19, 3) + 0.1),
    ),
    Case("linear", lambda: linear((3, 5), 24, 7, post_add=randn(3, 5, 7), activation="gelu")),
    Case("linear half", lambda: linear((2, 70), 136, 264, HALF, post_add=randn(70, 264, dtype=HALF)), sweep=True),
    Case("linear float32", lambda: linear((70,), 40, 72, activation="silu"), sweep=True),
    Case("linear few rows", lambda: linear((3,), 2056, 40, BF16, post_add=randn(1), activation="relu"), sweep=True),
    Case("linear odd sizes", lambda: linear((67,), 37, 70, HALF), sweep=True),
    Case("linear more than a band of tiles", lambda: linear((1300,), 16, 24, HALF)),
    Case(
        "linear sliced", lambda: call("linear", sliced(randn(2, 5, 24))[:, 1:], sliced(weights(6, 24)), randn(12)[::2])
    ),
    Case("linear float32 parameters", lambda: call("linear", randn(5, 32, dtype=HALF), weights(16, 32), randn(16))),
    Case("linear both halves", lambda: call("linear", randn(5, 32, dtype=HALF), weights(16, 32, dtype=BF16))),
    Case("linear half parameters", lambda: call("linear", randn(5, 32, dtype=DOUBLE), weights(16, 32, dtype=HALF))),
    Case("linear float64 bias", lambda: call("linear", randn(5, 32), weights(16, 32), randn(16, dtype=DOUBLE))),
    Case("linear float64 out", lambda: linear((5,), 32, 16, BF16, out=torch.empty(5, 16, dtype=DOUBLE))),
    Case("linear vector input", lambda: linear((), 24, 7, post_add=randn(7))),
    Case("linear vector weight", lambda: call("linear", randn(2, 5, 24), weights(1, 24)[0], randn(1)[0])),
    Case("linear of no depth gives the bias", lambda: linear((5,), 0, 7, activation="relu")),
]

CONVOLUTIONS = [
    Case("conv", lambda: conv(randn(3, 4, 7, 6), 5, (3, 3), padding=1, post_add=randn(3, 5, 7, 6), activation="relu")),
    Case("conv channels last", lambda: conv(image(2, 64, 7, 6), 72, (3, 3), padding=1), sweep=True),
    Case("conv taps within a step", lambda: conv(image(2, 24, 7, 6), 16, (3, 2), padding="same", stride=2)),
    Case("conv stem", lambda: conv(image(1, 3, 17, 18), 16, (7, 7), stride=2, padding=3, activation="relu")),
    Case("conv planes", lambda: conv(randn(1, 32, 9, 8, dtype=BF16), 24, (3, 3), padding=2, dilation=2), sweep=True),
    Case(
        "conv pointwise", lambda: conv(image(2, 16, 5, 6), 24, (1, 1), post_add=randn(2, 24, 1, 1), activation="silu")
    ),
    Case("conv pointwise planes", lambda: conv(randn(3, 16, 4, 6, dtype=HALF), 24, (1, 1))),
    Case("conv pointwise padded", lambda: conv(image(2, 16, 5, 6), 8, (1, 1), padding=(1, 2), stride=(1, 2))),
    Case("conv patches", lambda: conv(image(2, 3, 12, 16), 16, (4, 4), stride=4)),
    Case("conv grouped", lambda: conv(image(2, 24, 5, 6), 48, (3, 3), 3, padding=((0, 2), (1, 0)))),
    Case("conv grouped planes", lambda: conv(randn(2, 6, 5, 6), 4, (2, 3), 2, padding="same_lower")),
    Case("conv one channel", lambda: conv(randn(2, 1, 6, 32), 16, (3, 16), padding=(1, 4))),
    Case("conv float64", lambda: conv(image(2, 6, 5, 6, dtype=DOUBLE), 4, (3, 3), padding=1)),
    Case("conv unbatched", lambda: conv(randn(3, 5, 6), 4, (3, 3), padding=1, post_add=randn(4, 5, 6))),
    Case("conv sliced", lambda: conv(sliced(randn(2, 3, 5, 6)), 4, (3, 3), padding=1)),
    Case("conv mixed layouts", lambda: call("conv2d", image(2, 8, 5, 6), weights(8, 8, 3, 3), None, 1, 1)),
    Case("conv out in another layout", lambda: conv(image(2, 8, 5, 6), 4, (3, 3), padding=1, out=randn(2, 4, 5, 6))),
    Case("conv window wholly in padding", lambda: conv(randn(1, 2, 1, 1), 3, (2, 2), padding=3)),
    Case(
        "conv NaN stays in its windows",
        lambda: conv(with_value(randn(2, 3, 6, 6), (1, 0, 0, 0), math.nan), 4, (3, 3), padding=1),
    ),
    Case(
        "conv of no channels gives the bias",
        lambda: conv(randn(2, 0, 5, 6), 4, (3, 3), padding=1),
        wanted=lambda x, weight, bias: [bias.view(4, 1, 1).expand(2, 4, 5, 6)],
    ),
    Case("conv empty batch", lambda: conv(randn(0, 3, 5, 6), 4, (3, 3))),
]

DEPTHWISE = [
    Case("depthwise", lambda: depthwise(image(2, 24, 9, 7), (3, 3), padding=1, activation="relu6"), sweep=True),
    Case("depthwise planes", lambda: depthwise(randn(1, 3, 15, 9), (3, 3), padding="same", stride=2), sweep=True),
    Case(
        "depthwise 7x7",
        lambda: depthwise(image(1, 8, 6, 15, dtype=BF16), (7, 7), padding=3, post_add=image(1, 8, 6, 15)),
    ),
    Case("depthwise dilated", lambda: depthwise(image(2, 8, 9, 7), (3, 2), padding=(2, 3), dilation=(2, 3))),
    Case("depthwise multiplier", lambda: depthwise(image(2, 4, 5, 6, dtype=torch.float32), (3, 3), 3, padding=1)),
    Case("depthwise large window", lambda: depthwise(randn(1, 2, 9, 10, dtype=DOUBLE), (11, 9), padding="same")),
    Case("depthwise window too wide to unroll", lambda: depthwise(randn(1, 2, 2, 80), (1, 70), padding=(0, 3))),
    Case("depthwise stride beyond the window", lambda: depthwise(randn(2, 3, 11, 9), (2, 1), stride=(3, 2))),
    Case("depthwise misaligned", lambda: depthwise(sliced(randn(2, 5, 6, 8, dtype=HALF)).movedim(-1, 1), (3, 3))),
    Case("depthwise of one row", lambda: depthwise(image(2, 8, 1, 19), (1, 5), padding="same")),
    Case("depthwise unbatched", lambda: depthwise(randn(3, 5, 6), (3, 3), padding=((0, 1), (2, 0)))),
]

MEAN, L2 = {"return_statistics": True}, {"return_statistics": True, "statistic": "norm"}
FUSED = [
    Case(
        "conv batch norm",
        lambda: conv(image(2, 16, 5, 6), 24, (1, 1), **norm(24), post_add=image(2, 24, 5, 6), activation="relu"),
    ),
    Case("conv batch norm grouped planes", lambda: conv(randn(2, 6, 5, 6), 4, (3, 3), 2, **norm(4, DOUBLE))),
    Case("conv scale alone", lambda: conv(randn(3, 5, 6), 4, (3, 3), norm_weight=randn(8)[::2])),
    Case(
        "conv large mean",
        lambda: call(
            "conv2d",
            torch.full((1, 1, 2, 2), 4097.0),
            torch.ones(16, 1, 1, 1),
            norm_mean=torch.full((16,), 4096.0),
            norm_var=torch.full((16,), 3.0),
        ),
    ),
    Case("conv excited", lambda: conv(image(3, 40, 5, 7), 24, (1, 1), pre_mul=gate(3, 40, 1, 1), **norm(24))),
    Case(
        "conv padding stays zero",
        lambda: conv(image(2, 6, 5, 6, dtype=torch.float32), 4, (3, 3), 2, padding=1, **pre_norm(6, 1, 1)),
    ),
    Case(
        "conv prologue planes",
        lambda: conv(randn(2, 5, 4, 6), 4, (2, 3), stride=2, padding="same", **pre_norm(2, 5, 1, 1)),
    ),
    Case("conv activation first", lambda: conv(randn(3, 4, 6), 4, (1, 1), pre_activation="sigmoid")),
    Case(
        "conv mean",
        lambda: conv(image(2, 16, 13, 11), 24, (1, 1), pre_mul=gate(2, 16, 1, 1), activation="silu", **MEAN),
        sweep=True,
    ),
    Case("conv mean of one tile", lambda: conv(image(3, 16, 3, 4), 32, (3, 3), 2, padding=1, **norm(32), **MEAN)),
    Case("conv L2 norm planes", lambda: conv(randn(2, 3, 12, 13), 5, (3, 3), activation="gelu", **L2)),
    Case(
        "conv L2 norm beyond half",
        lambda: call("conv2d", torch.full((1, 16, 4, 4), 2048.0).half(), torch.ones(16, 16, 1, 1).half(), **L2),
    ),
    Case("conv mean unbatched", lambda: conv(randn(3, 5, 6, dtype=DOUBLE), 4, (3, 3), **MEAN)),
    Case("conv mean empty batch", lambda: conv(randn(0, 3, 5, 6), 4, (3, 3), **MEAN)),
    Case("linear batch norm split", lambda: linear((3,), 2056, 40, BF16, **norm(40, BF16), activation="relu")),
    Case("linear prologue", lambda: linear((2, 3, 5), 20, 7, **pre_norm(2, 1, 1, 20), **norm(7))),
    Case("linear prologue by rows", lambda: linear((3,), 20, 7, **pre_norm(3, 20))),
    Case("linear prologue of a vector", lambda: linear((), 20, 7, **pre_norm(20), **norm(7))),
    Case("linear L2 norm", lambda: linear((2, 12, 13), 24, 40, BF16, activation="gelu", **L2)),
    Case(
        "depthwise batch norm", lambda: depthwise(image(2, 16, 9, 7), (5, 5), padding=2, **norm(16), activation="silu")
    ),
    Case("depthwise mean", lambda: depthwise(image(2, 24, 15, 9), (3, 3), padding=1, **norm(24), **MEAN), sweep=True),
    Case("depthwise L2 norm planes", lambda: depthwise(randn(2, 3, 40, 19), (3, 3), 2, stride=2, **L2)),
    Case(
        "depthwise padding stays zero",
        lambda: depthwise(image(2, 4, 5, 6), (5, 3), 2, padding=2, **pre_norm(2, 4, 1, 1)),
    ),
]

CASES = LRN + PRODUCTS + CONVOLUTIONS + DEPTHWISE + FUSED
