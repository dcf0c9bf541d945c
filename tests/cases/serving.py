"""The gated, rotary and quantized norms: each walk, each form of pair and of scale, and each known kind of fault."""

import math

import torch
from support import Case, call, randn, sliced

from .norms import BF16, DOUBLE, HALF, affine, fusions, in_place, spoiled

E4M3, E5M2, E8M0, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.int8
FLOAT4 = torch.float4_e2m1fn_x2
LONG = 33000  # elements: more than registers hold


def gated(*shape, dtype=torch.float32, **options):
    return call("gated_rms_norm", randn(*shape, dtype=dtype), randn(*shape, dtype=dtype), randn(shape[-1]), **options)


def angles(*shape, dtype=torch.float32):
    """Unrelated, and different within a pair, so that taking one for another shows."""
    return randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)


def rotary(x, per_token, **options):
    """Over [tokens, heads, width]."""
    return call("rotary_rms_norm", x, randn(x.shape[-1]), *angles(x.shape[0], 1, per_token), **options)


def heads(x, head_dim, cos, sin):
    return call("rotary_rms_norm", x, randn(x.shape[-1]), cos, sin, interleaved=True, head_dim=head_dim)


def packed_qkv():
    q_and_k = randn(5, 8, 64, dtype=BF16)[:, :6]
    return in_place("rotary_rms_norm", q_and_k, randn(6, 64), *angles(5, 1, 32, dtype=BF16), weight_offset=1.0)


def uneven(*shape, dtype=torch.float32):
    """Magnitudes that differ from one run of 32 to the next, so that a block with another's scale shows."""
    return (randn(*shape) * 2.0 ** (torch.arange(shape[-1]) // 32 % 5)).to(dtype)


def quantized(x, **options):
    return call("quantized_rms_norm", x, randn(x.shape[-1]), **options)


def nvfp4(x, **options):
    return quantized(x, out_dtype=FLOAT4, block_size=16, **options)


def mx(x, dtype, **options):
    return quantized(x, out_dtype=dtype, block_size=32, swizzled=True, **options)


def column_major(rows, blocks, dtype=torch.float32):
    """Padded to four rows, as DeepGEMM wants its scales on Hopper."""
    return torch.ones(blocks, -(-rows // 4) * 4).to(dtype).T[:rows]


def into_all(x, **options):
    stream = torch.randn_like(x)
    return quantized(x, pre_add=stream, sum_out=stream, out=sliced(torch.zeros(x.shape).to(E5M2)), **options)


TYPICAL = [
    Case("gated", lambda: gated(3, 5, 24, group_size=8)),
    Case("rotary", lambda: rotary(randn(3, 5, 24), 8, rotary_dim=16)),
    # In int8, since opcheck cannot compare float8.
    Case("quantized rms norm", lambda: quantized(uneven(3, 5, 80), block_size=32, weight_offset=1.0, out_dtype=INT8)),
    Case(
        "quantized layer norm",
        lambda: call("quantized_layer_norm", randn(3, 5, 24), *affine(24), **fusions(3, 5, 24), out_dtype=INT8),
    ),
]

WALKS = [
    Case(name, make, sweep=True)
    for name, make in {
        "packed qkv": packed_qkv,
        "long rotation": lambda: rotary(randn(1, 2, 8400, dtype=HALF), 4100, rotary_dim=8200),
        "long quantized rows": lambda: quantized(uneven(2, 8300, dtype=HALF)),
        "transposed blocks": lambda: quantized(uneven(20, 200, dtype=HALF).T.contiguous().T, block_size=64),
        "swizzled NVFP4": lambda: nvfp4(uneven(3, 80, dtype=BF16), scale=torch.tensor(0.02), swizzled=True),
    }.items()
]

GATED = [
    Case("gate first", lambda: gated(3, 96, dtype=BF16, gate_first=True, group_size=24, out_dtype=torch.float32)),
    Case("sigmoid gate", lambda: gated(3, 96, dtype=DOUBLE, gate_activation="sigmoid")),
    Case("gate of long rows", lambda: gated(1, LONG, dtype=HALF, gate_first=True)),
    Case("groups of one", lambda: gated(3, 6, group_size=1, gate_activation=None)),
    Case("gated in place", lambda: in_place("gated_rms_norm", (zx := randn(4, 80))[:, 40:], zx[:, :40])),
    Case("gate of another layout", lambda: call("gated_rms_norm", randn(4, 40, dtype=HALF), randn(40, 4).T)),
    Case("gate of nothing", lambda: gated(3, 0, group_size=4)),
]

ROTARY = [
    *(
        Case(
            f"{per_token} angles for {size} of 80{', interleaved' * interleaved}",
            lambda n=per_token, size=size, interleaved=interleaved: rotary(
                randn(3, 2, 80, dtype=HALF), n, rotary_dim=size, interleaved=interleaved
            ),
        )
        for size, per_token in ((80, 80), (80, 40), (44, 44), (44, 22), (2, 1))
        for interleaved in (False, True)
    ),
    Case(
        "heads before tokens", lambda: call("rotary_rms_norm", randn(2, 5, 3, 16).transpose(1, 2), None, *angles(5, 16))
    ),
    Case("transposed heads", lambda: rotary(randn(2, 32, 20, dtype=DOUBLE).mT, 16, interleaved=True)),
    Case(
        "angles of any strides",
        lambda: call(
            "rotary_rms_norm", randn(4, 16), randn(), randn(4, 1).expand(4, 8), randn(16)[::2], interleaved=True
        ),
    ),
    Case("long interleaved rotation", lambda: rotary(randn(1, 1, LONG), LONG // 2, interleaved=True)),
    Case("heads by pairs", lambda: heads(randn(2, 3, 48, dtype=BF16), 16, *(t[:, ::2] for t in angles(3, 16)))),
    Case("heads by elements", lambda: heads(randn(18, 3).T, 6, *angles(3, 6))),
    Case("heads of one pair", lambda: heads(randn(3, 6), 2, *angles(1))),
    Case("heads of long rows", lambda: heads(randn(1, LONG), 24, *angles(12))),
    Case("long rotation in place", lambda: in_place("rotary_rms_norm", randn(LONG), None, *angles(LONG))),
    Case("rotation of nothing", lambda: rotary(randn(0, 2, 8), 4)),
]

QUANTIZED = [
    *(
        Case(
            f"blocks of {size} in {dtype}",
            lambda size=size, dtype=dtype: quantized(uneven(3, 300, dtype=BF16), block_size=size, out_dtype=dtype),
        )
        for size, dtype in ((32, INT8), (64, E5M2), (128, E4M3), (256, E4M3))
    ),
    *(
        Case(
            f"saturating {dtype}",
            lambda dtype=dtype: quantized(
                randn(3, 96), scale=torch.tensor([1e-5]), out_dtype=dtype, post_add=randn(96)
            ),
        )
        for dtype in (E4M3, E5M2, INT8)
    ),
    Case(
        "static scale with a sum",
        lambda: quantized(randn(3, 96, dtype=HALF), scale=torch.tensor(0.02), pre_add=randn(3, 96), return_sum=True),
    ),
    Case("block wider than the row", lambda: quantized(randn(3, 40, dtype=DOUBLE), block_size=128, power_of_two=True)),
    Case("column-major scales", lambda: into_all(uneven(5, 96), block_size=32, scales_out=column_major(5, 3))),
    Case("exponents as scales", lambda: quantized(uneven(5, 96), block_size=32, scales_out=column_major(5, 3, E8M0))),
    Case("an exponent for each row", lambda: quantized(uneven(5, 96), scales_out=column_major(5, 1, E8M0))),
    Case("blocks of long rows", lambda: quantized(uneven(1, LONG), block_size=128, power_of_two=True)),
    Case("long rows over their residual", lambda: into_all(uneven(1, LONG))),
    Case("static scale of long rows", lambda: quantized(randn(1, LONG), scale=torch.tensor([[0.01]]))),
    Case("zeros quantized", lambda: quantized(torch.zeros(2, 64), block_size=32)),
    Case("a floor of its own", lambda: quantized(uneven(3, 96), block_size=32, amax_floor=2.0)),
    Case(
        "a gate behind a residual, quantized",
        lambda: into_all(uneven(3, 96, dtype=BF16), gate=randn(96, 3).T, weight_offset=1.0, post_add=randn(96)),
    ),
    Case(
        "a gate first, quantized",
        lambda: quantized(randn(3, 96, dtype=BF16), gate=randn(3, 96), gate_first=True, block_size=32),
    ),
    Case(
        "a gate of long rows, quantized", lambda: quantized(randn(1, LONG), gate=randn(1, LONG), gate_activation="tanh")
    ),
    Case("one quantized row", lambda: call("quantized_layer_norm", randn(40))),
    Case("quantized rows of one", lambda: quantized(randn(3, 1))),
    Case("quantized empty batch", lambda: quantized(randn(0, 64), block_size=32)),
    Case(
        "NaN in one block",
        lambda: quantized(randn(3, 96), post_add=spoiled(randn(3, 96), nan=math.nan), block_size=32, power_of_two=True),
    ),
    Case("NaN in one row", lambda: quantized(spoiled(randn(3, 96), nan=math.nan), out_dtype=INT8)),
]

BLACKWELL = [
    Case("NVFP4 by row and block", lambda: nvfp4(uneven(2, 3, 96, dtype=HALF))),
    Case("NVFP4 whose scales saturate", lambda: nvfp4(uneven(3, 160), scale=torch.tensor([1e-3]))),
    Case("NVFP4 of zeros", lambda: nvfp4(torch.zeros(2, 32), swizzled=True)),
    Case("NVFP4 of one block", lambda: nvfp4(randn(3, 16, dtype=DOUBLE), swizzled=True)),
    Case("NVFP4 of transposed rows", lambda: nvfp4(uneven(9, 48, dtype=HALF).T.contiguous().T, swizzled=True)),
    Case("NVFP4 of long rows", lambda: nvfp4(uneven(1, LONG + 8), swizzled=True)),
    Case("NVFP4 of an empty batch", lambda: nvfp4(randn(0, 64), swizzled=True)),
    Case("NVFP4 with a NaN", lambda: nvfp4(randn(3, 96), post_add=spoiled(randn(3, 96), nan=math.nan))),
    Case(
        "NVFP4 into slices",
        lambda: quantized(
            uneven(5, 96),
            block_size=16,
            scale=torch.tensor(0.02),
            out=sliced(torch.zeros(5, 48, dtype=torch.uint8)).view(FLOAT4),
            scales_out=column_major(5, 6, E4M3),
        ),
    ),
    Case("MXFP4 past 128 rows", lambda: mx(uneven(2, 65, 64, dtype=BF16), FLOAT4)),
    Case("MXFP8 with every fusion", lambda: mx(uneven(3, 5, 160), E4M3, **fusions(3, 5, 160))),
    Case("MXFP8 into given scales", lambda: mx(uneven(3, 64), E5M2, scales_out=torch.ones(512).to(E8M0))),
    Case("float4 by row", lambda: call("quantized_layer_norm", randn(3, 22), out_dtype=FLOAT4)),
]

CASES = [*TYPICAL, *WALKS, *GATED, *ROTARY, *QUANTIZED, *BLACKWELL]
