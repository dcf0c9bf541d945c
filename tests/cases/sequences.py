"""`sequence_pool`: each mode, padded and packed, in one launch and in two."""

import math

import torch
from support import Case, call, randn, sliced

MODES = ("mean", "mean_sqrt_len", "weighted_mean", "max", "first", "last")
HALF, BF16 = torch.float16, torch.bfloat16


def padded(x, mode, mask_dtype=torch.int64, **options):
    """In turn: padding on the right, on the left, gaps, and no token at all. What does not count is NaN."""
    token, tokens = torch.arange(x.shape[1]), x.shape[1]
    masks = [token < tokens * 2 // 3, token >= tokens // 3, token % 3 == 1, token < 0]
    mask = torch.stack([masks[i % 4] for i in range(len(x))])
    return call("sequence_pool", x.masked_fill_(~mask[..., None], math.nan), mode, mask=mask.to(mask_dtype), **options)


def packed(x, mode, *offsets, dtype=torch.int32, **options):
    return call("sequence_pool", x, mode, offsets=torch.tensor(offsets, dtype=dtype), **options)


def with_a_nan(x):
    x[0, 1, 2] = math.nan
    return x


CASES = [
    Case(
        "embeddings",
        lambda: call("sequence_pool", randn(3, 5, 24), mask=torch.rand(3, 5) < 0.7, dimensions=16, normalize=True),
    ),
    Case("long padded sequences", lambda: padded(randn(2, 150, 40, dtype=HALF), "mean", normalize=True), sweep=True),
    Case("long packed sequences", lambda: packed(randn(200, 24, dtype=BF16), "max", 0, 170, 170, 200), sweep=True),
    *(Case(f"{mode} of padded", lambda mode=mode: padded(randn(4, 11, 20), mode, torch.bool)) for mode in MODES),
    *(Case(f"{mode} of packed", lambda mode=mode: packed(randn(12, 20), mode, 1, 5, 5, 6, 11)) for mode in MODES),
    *(Case(f"{mode} of all", lambda mode=mode: call("sequence_pool", randn(2, 7, 9), mode)) for mode in MODES),
    Case("a mask of floats", lambda: padded(randn(4, 9, 8, dtype=torch.float64), "mean", HALF, normalize=True)),
    Case(
        "a mask weights nothing", lambda: call("sequence_pool", randn(1, 3, 8), mask=torch.tensor([[2.0, 0.0, -0.5]]))
    ),
    Case("offsets of 64 bits", lambda: packed(randn(6, 8), "mean", 0, 2, 6, dtype=torch.int64)),
    Case("weights after left padding", lambda: padded(randn(4, 11, 8), "weighted_mean", prompt_length=0)),
    Case("the first after a prompt", lambda: padded(randn(4, 11, 8), "first", prompt_length=2)),
    Case("split weights", lambda: padded(randn(2, 1100, 64), "weighted_mean", prompt_length=5)),
    Case("packed prompts", lambda: packed(randn(2300, 64), "weighted_mean", 1, 3, 2300, prompt_length=3)),
    Case("split sequences", lambda: padded(randn(1, 1100, 64), "mean", dimensions=50)),
    Case("wide embeddings", lambda: call("sequence_pool", randn(1, 2, 9000), normalize=True)),
    Case("tokens before the batch", lambda: padded(randn(9, 4, 16, dtype=BF16).transpose(0, 1), "max")),
    Case("tokens innermost", lambda: padded(randn(4, 16, 9).mT, "mean")),
    Case(
        "embeddings into a slice", lambda: padded(sliced(randn(4, 5, 8, dtype=HALF)), "last", out=sliced(randn(4, 8)))
    ),
    Case("a NaN that counts", lambda: call("sequence_pool", with_a_nan(randn(2, 40, 8)), "max")),
    Case("a sum beyond half", lambda: call("sequence_pool", torch.full((1, 9, 8), 60000, dtype=HALF), normalize=True)),
    Case("normalized zeros", lambda: call("sequence_pool", torch.zeros(2, 3, 8), normalize=True)),
    Case("no sequences", lambda: packed(randn(4, 8), "mean", 0)),
    Case("no tokens", lambda: call("sequence_pool", randn(2, 0, 8), "max"), wanted=lambda *_: [torch.zeros(2, 8)]),
]
