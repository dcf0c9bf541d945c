"""Roundings that torch has no op for, in the steps that torchao takes for them.

A pattern is a call's name and its operands. `OPERAND` stands for the one float32 tensor that all of it starts from.
"""

from __future__ import annotations

from typing import Any

from torch import float32, int32, uint8

Pattern = tuple[Any, ...]
OPERAND = object()

# Scales that are rounded up to a power of two, as floats.
_LOGARITHM = ("ceil", ("log2", OPERAND))
POWERS_OF_TWO = (("exp2", _LOGARITHM), ("pow", 2, _LOGARITHM))

# The same as bytes of float8_e8m0fnu, which end at 2^-127 and 2^127. Blackwell has an instruction for it.
_FINITE = ("to", ("add", ("clamp", _LOGARITHM, -127, 127), 127), uint8)
EXPONENTS = (
    ("where", ("isnan", OPERAND), 255, ("where", ("isinf", OPERAND), 254, _FINITE)),
    ("to", ("rounded_up_exponent", OPERAND), uint8),
)


def _inverse(exponent: Pattern) -> Pattern:
    """What a block is multiplied by. At the least exponent that is 1, which leaves it zeros."""
    normal = ("where", ("eq", exponent, 0), 1, ("exp2", ("sub", 127, ("to", exponent, float32))))
    return ("where", ("eq", exponent, 255), OPERAND, ("where", ("eq", exponent, 254), 2.0**-127, normal))


INVERSES = tuple(map(_inverse, EXPONENTS))


def _float4() -> Pattern:
    """To the nearest code, ties to even, and saturating."""
    bits = ("view", OPERAND, int32)
    sign = ("and", bits, 1 << 31)
    magnitude = ("view", ("xor", bits, sign), float32)
    is_large = ("ge", magnitude, 6)
    is_small = ("logical_and", ("logical_not", is_large), ("lt", magnitude, 1))
    # Below 1 the codes are 0.5 apart, which is what the last bit of 2^22 is worth.
    rounder = 127 + 22 << 23
    small = ("sub", ("view", ("add", magnitude, ("view", rounder, float32)), int32), rounder)
    # Above, the exponent gets float4's bias, and 22 bits of the fraction are rounded away.
    wide = ("view", magnitude, int32)
    rebiased = ("add", wide, (1 - 127 << 23) + (1 << 21) - 1)
    normal = ("rshift", ("add", rebiased, ("and", ("rshift", wide, 22), 1)), 22)
    others = ("where", is_small, ("to", small, uint8), ("full_like", magnitude, 7, uint8))
    code = ("where", ("logical_not", ("logical_or", is_large, is_small)), ("to", normal, uint8), others)
    return ("or", code, ("and", ("to", ("rshift", sign, 28), uint8), 8))


PACKED_FLOAT4 = (("or", ("every_other", _float4(), 0), ("lshift", ("every_other", _float4(), 1), 4)),)
