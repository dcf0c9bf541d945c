"""How each kind of parameter is checked, and spelled in an op's schema.

Schemas end up in users' exported programs. They are derived from the public signatures by this table, and
tests/integration/schemas.txt pins the outcome.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.fused import parse_activation

Shape = Sequence[int]
Ints = int | Sequence[int]

INTEGER = (int, torch.SymInt, numbers.Integral)
REAL = (float, int, torch.SymFloat, torch.SymInt, numbers.Real)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NONE = type(None)


@dataclass(frozen=True)
class Spelling:
    expected: str  # completes "<argument> must be ..."
    types: tuple[type, ...]
    fields: tuple[str, ...]  # schema declarations, with {} for the parameter's name
    encode: Callable[[Any], tuple[Any, ...]] = lambda value: (value,)
    decode: Callable[..., Any] | None = None  # from the fields; None where the one field is the value


def _encode_ints(value: Any) -> tuple[Any, ...]:
    """None becomes the empty list, as in torch's own schemas."""
    return ([] if value is None else list(value) if isinstance(value, (tuple, list)) else [value],)


def _encode_activation(value: Any) -> tuple[Any, ...]:
    if value is None:
        return None, None
    name, parameters = parse_activation(value)
    return name, list(parameters) or None


def _decode_activation(name: str | None, parameters: list[float] | None) -> Any:
    return (name, *parameters) if parameters else name


def _encode_operand(value: Any) -> tuple[Any, ...]:
    return (value, None) if isinstance(value, Tensor) else (None, value)


# By a parameter's annotation, as written.
SPELLINGS = {
    "Tensor": Spelling("a tensor", (Tensor,), ("Tensor {}",)),
    "Tensor | None": Spelling("a tensor or None", (Tensor, _NONE), ("Tensor? {}",)),
    "Tensor | float": Spelling(
        "a tensor or a number",
        (Tensor, *REAL),
        ("Tensor? {}", "Scalar? {}_number"),
        _encode_operand,
        lambda tensor, number: number if tensor is None else tensor,
    ),
    "bool": Spelling("a bool", (bool, int), ("bool {}",), lambda value: (bool(value),)),
    "int": Spelling("an int", INTEGER, ("SymInt {}",)),
    "int | None": Spelling("an int or None", (*INTEGER, _NONE), ("SymInt? {}",)),
    "float": Spelling("a number", REAL, ("float {}",)),
    "float | None": Spelling("a number or None", (*REAL, _NONE), ("float? {}",)),
    "str": Spelling("a string", (str,), ("str {}",)),
    "str | None": Spelling("a string or None", (str, _NONE), ("str? {}",)),
    "torch.dtype | None": Spelling("a dtype or None", (torch.dtype, _NONE), ("ScalarType? {}",)),
    "Shape": Spelling("a sequence of ints", (tuple, list), ("SymInt[] {}",), _encode_ints),
    "Ints": Spelling("an int or a sequence of ints", (*INTEGER, tuple, list), ("SymInt[] {}",), _encode_ints),
    "Ints | None": Spelling(
        "an int, a sequence of ints or None", (*INTEGER, tuple, list, _NONE), ("SymInt[] {}",), _encode_ints
    ),
    "Activation": Spelling(
        "a name, a tuple of a name and its parameters, or None",
        (str, tuple, list, _NONE),
        ("str? {}", "float[]? {}_args"),
        _encode_activation,
        _decode_activation,
    ),
}
