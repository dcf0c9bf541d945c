"""Pooling: each op, each walk and its variants, and the faults that pooling kernels are known for."""

import math

import torch
import torch.nn.functional as F
from support import Case, call, channels_last, randn, sliced

half, bfloat, double = torch.float16, torch.bfloat16, torch.float64


def ties(*shape, dtype=torch.float32):
    """Few distinct values, with NaNs and infinities among them."""
    values = torch.tensor([-1, 0, 1] * 8 + [-math.inf] * 6 + [math.inf, math.nan])
    return values[torch.randint(len(values), shape)].to(dtype)


def integers(*shape, dtype):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def unpool(x, rank, layout=lambda x: x):
    y, indices = getattr(F, f"max_pool{rank}d")(x.float(), 2, return_indices=True)
    return call(f"max_unpool{rank}d", layout(y.to(x.dtype)), indices, 2, output_size=x.shape[-rank:])


def normed(op, x, *args, residual=None, **options):
    """Batch norm, as a float32 mean, scale and shift for each channel or with a residual for the shift, then ReLU."""
    mean, scale, shift = randn(3, x.shape[1], *[1] * (x.dim() - 2))
    prologue = {"pre_bias": -mean, "pre_mul": scale, "pre_add": residual(x) if residual else shift}
    return call(op, x, *args, **prologue, pre_activation="relu", **options)


def batch_normed(op, x, *args, names=("pre_bias", "pre_mean", "pre_var", "pre_mul", "pre_add"), **options):
    """With a batch norm's own parameters, and the bias of the convolution before it."""
    operands = {name: randn(x.shape[1], *[1] * (x.dim() - 2), dtype=x.dtype) for name in names}
    if "pre_var" in names:
        operands |= {"pre_var": operands["pre_var"].abs(), "pre_eps": 0.25}
    return call(op, x, *args, **operands, **options)


def far_from_zero(op, x, *args):
    """Multiplied out, `(x + pre_bias) * pre_mul` would cancel."""
    return call(op, x + 1e5, *args, pre_bias=torch.tensor(-1e5), pre_mul=randn(x.shape[1], 1, 1))


def first_cases(rank):
    def x():
        return randn(2, 3, *(5, 6, 7)[-rank:])

    return [
        Case(f"max_pool{rank}d", lambda: call(f"max_pool{rank}d", x(), 2, 2, 1, return_indices=True)),
        Case(f"avg_pool{rank}d", lambda: call(f"avg_pool{rank}d", x(), 3, 2, "same", activation="silu")),
        Case(f"lp_pool{rank}d", lambda: call(f"lp_pool{rank}d", x(), 2, 2, ceil_mode=True)),
        Case(f"adaptive_max_pool{rank}d", lambda: call(f"adaptive_max_pool{rank}d", x(), 4, True)),
        Case(f"adaptive_avg_pool{rank}d", lambda: call(f"adaptive_avg_pool{rank}d", x(), (None, 2, 3)[-rank:])),
        Case(f"max_unpool{rank}d", lambda: unpool(x(), rank)),
    ]


def cases(table, **options):
    return [Case(f"pool {name}", make, **options) for name, make in table.items()]


WALKS = {
    "channels-last": lambda: call("max_pool2d", channels_last(ties(1, 16, 9, 7, dtype=half)), 3, 2, 1),
    "wide rows": lambda: call("avg_pool2d", randn(1, 2, 7, 16, dtype=bfloat), 3, 1, 1, count_include_pad=False),
    "odd rows": lambda: call("max_pool2d", ties(1, 3, 7, 37), 3, 2, ceil_mode=True),
    "patches with indices": lambda: call("max_pool1d", ties(3, 24, dtype=half), 3, 2, 1, return_indices=True),
    "rolled": lambda: call("avg_pool2d", randn(1, 1, 6, 4), (41, 3), 1, ((20, 20), (1, 1))),
    "uneven bins": lambda: call("adaptive_avg_pool2d", randn(1, 2, 13, 17, dtype=half), (2, 3)),
    "split bins": lambda: call("adaptive_max_pool2d", channels_last(ties(1, 8, 41, 30)), (2, 1), True),
    "runs": lambda: call("avg_pool3d", randn(1, 8, 3, 7, 7, dtype=half), (2, 7, 7), 1, activation="relu"),
    "prologue": lambda: normed("max_pool2d", channels_last(randn(2, 8, 7, 6, dtype=bfloat)), 3, 2, 1),
    "scatter": lambda: unpool(randn(2, 4, 7, 6, dtype=half), 2, channels_last),
}

VARIANTS = {
    "5x5 at stride 1": lambda: call("max_pool2d", ties(2, 4, 20, 20, dtype=half), 5, 1, 2),
    "3x3x3 at stride 1": lambda: call("max_pool3d", ties(1, 2, 5, 4, 12, dtype=bfloat), 3, 1, 1),
    "rolled with indices": lambda: call(
        "max_pool2d", channels_last(ties(1, 2, 9, 8)), (13, 9), (1, 2), "same", (2, 1), return_indices=True
    ),
    "global average": lambda: call("adaptive_avg_pool2d", channels_last(randn(2, 16, 9, 8)), 1, activation="sigmoid"),
    "global max": lambda: call("adaptive_max_pool2d", ties(2, 9, 2, 4, dtype=half), 1),
    "global max of runs": lambda: call("adaptive_max_pool2d", ties(2, 4, 7, 7, dtype=half), 1, True),
    "bins of whole vectors": lambda: call("adaptive_max_pool2d", ties(1, 2, 16, 32), 2, True),
    "split run": lambda: call("adaptive_avg_pool1d", randn(1, 20004), 5),
    "runs in padding": lambda: call("max_pool1d", randn(2, 42), 19, 19, ((25, 30),), return_indices=True),
    "more bins than cells": lambda: call("adaptive_avg_pool2d", randn(2, 3, 2), (7, 4)),
    "prologue of rows": lambda: normed("avg_pool2d", randn(2, 3, 6, 16, dtype=half), 3, 1, 1),
    "prologue of runs": lambda: normed("adaptive_max_pool2d", randn(2, 4, 7, 7, dtype=half), 1, True),
    "residual of runs": lambda: normed("avg_pool1d", randn(2, 4, 49, dtype=half), 35, 7, residual=torch.randn_like),
    "residual in another layout": lambda: normed(
        "adaptive_avg_pool2d", channels_last(randn(2, 8, 7, 5)), 1, residual=lambda x: randn(*x.shape, dtype=half)
    ),
    "prologue of split bins": lambda: normed("adaptive_avg_pool2d", channels_last(randn(1, 8, 41, 30)), (2, 1)),
    "one tap": lambda: call("max_pool2d", randn(2, 3, 4, 4), 1, return_indices=True),
    "float64": lambda: call("avg_pool2d", randn(1, 2, 9, 8, dtype=double), 3, 2, 1, True, activation="gelu"),
    "misaligned": lambda: call("max_pool2d", sliced(randn(2, 2, 8, 16, dtype=half)), 2),
    "transposed": lambda: call("max_pool2d", ties(2, 3, 8, 6).mT, 3, 2, 1, return_indices=True),
    "broadcast": lambda: call("avg_pool2d", randn(1, 3, 1, 8).expand(2, 3, 6, 8), 2),
    "unbatched, channels innermost": lambda: call("max_pool2d", randn(6, 7, 8).movedim(-1, 0), 2),
    "into a slice": lambda: call(
        "max_pool2d", randn(2, 4, 8, 8), 2, return_indices=True, out=sliced(randn(2, 4, 4, 4))
    ),
    "into a wider dtype": lambda: call("avg_pool1d", randn(2, 16, dtype=half), 2, out=randn(2, 8, dtype=double)),
    "empty batch": lambda: call("max_pool2d", randn(0, 2, 4, 4), 2, return_indices=True),
    "no bins": lambda: call("adaptive_avg_pool2d", randn(2, 2, 4, 4), (0, 2)),
    "average of nothing": lambda: call("adaptive_avg_pool2d", randn(2, 2, 0, 4), 1),
    "int64": lambda: call("max_pool1d", integers(2, 9, dtype=torch.int64), 3, 1, 1, return_indices=True),
    "uint8 bins": lambda: call("adaptive_max_pool2d", channels_last(integers(1, 16, 7, 9, dtype=torch.uint8)), 2),
    "int16 with relu": lambda: call("max_pool1d", integers(2, 16, dtype=torch.int16), 2, activation="relu"),
    **{
        f"L{p}": lambda p=p: call("lp_pool1d", randn(2, 3, 9) + 1, p, 2, ceil_mode=True)
        for p in (1, 3, 1.5, 0.5, -2, 17, math.inf, -math.inf)
    },
}

FAULTS = {
    "large mean in windows": lambda: far_from_zero("avg_pool2d", randn(2, 3, 4, 6), 2),
    "large mean in a plane": lambda: far_from_zero("adaptive_avg_pool2d", channels_last(randn(2, 3, 4, 6)), 1),
    "batch norm in windows": lambda: batch_normed("max_pool2d", channels_last(randn(2, 8, 5, 6, dtype=half)), 3, 2, 1),
    "batch norm in bins": lambda: batch_normed("adaptive_avg_pool2d", randn(2, 3, 20, 23), 2, pre_activation="silu"),
    "batch norm in a plane": lambda: batch_normed("adaptive_avg_pool2d", randn(2, 3, 7, 7, dtype=half), 1),
    "float64 batch norm": lambda: batch_normed("avg_pool1d", randn(2, 3, 9, dtype=torch.float64), 2),
    **{
        f"{name} alone in {op}": lambda name=name, op=op: batch_normed(op, randn(2, 3, 7, 7), 1, names=[name])
        for name in ("pre_mean", "pre_var")
        for op in ("avg_pool2d", "adaptive_max_pool2d")
    },
    "bias alone": lambda: call("max_pool2d", randn(2, 3, 4, 6, dtype=half), 2, pre_bias=randn(4, 6)),
    "infinite average": lambda: call("adaptive_avg_pool2d", ties(1, 9, 2, 2), 1),
    "negative integers beside padding": lambda: call("max_pool2d", torch.randint(-99, -1, (2, 5, 5)).char(), 3, 2, 1),
    "divisor_override": lambda: call("avg_pool2d", randn(1, 2, 7, 7), 3, 2, 1, divisor_override=-5),
    "only -inf": lambda: call("max_pool2d", torch.full((1, 1, 4, 4), -math.inf), 3, 2, 1, return_indices=True),
    "window wholly in padding": lambda: call("max_pool1d", randn(2, 3), 2, 2, ((2, 3),), return_indices=True),
    "average wholly in padding": lambda: call("avg_pool1d", randn(2, 3), 2, 2, ((2, 3),), count_include_pad=False),
    "ceil_mode drops a window": lambda: call("max_pool2d", randn(1, 2, 5, 5), 2, 2, 1, ceil_mode=True),
    "ceil_mode overhang": lambda: call("avg_pool2d", torch.ones(1, 1, 8, 8), 3, 3, ceil_mode=True),
    "half-precision sum": lambda: call("avg_pool1d", torch.full((1, 16), 60000, dtype=half), 8),
    "half-precision power": lambda: call("lp_pool1d", torch.full((1, 8), 300, dtype=half), 2, 2),
}

CASES = [case for rank in (1, 2, 3) for case in first_cases(rank)]
CASES += cases(WALKS, sweep=True) + cases(VARIANTS) + cases(FAULTS)
CASES.append(
    Case(
        "unpool index -1",
        lambda: call("max_unpool1d", randn(2, 3), torch.tensor([[0, -1, -1], [-1, 5, -1]]), 2),
        wanted=lambda x, *_: [torch.tensor([[x[0, 0], 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, x[1, 1]]])],
    )
)
