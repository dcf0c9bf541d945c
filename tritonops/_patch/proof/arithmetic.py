"""The calls that a `forward` may make, by kind. None of them has a threshold, a side effect or a view of the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .premises import Unverified

ARITHMETIC = frozenset({
    "add", "addcmul", "div", "mul", "pow", "reciprocal", "rsqrt", "sqrt", "square", "sub", "rsub", "truediv", "rdiv",
    "mean", "sum", "var", "var_mean", "norm", "linalg_vector_norm",
    "batch_norm", "group_norm", "layer_norm", "rms_norm",
})  # fmt: skip
RESHAPES = frozenset({"expand", "reshape", "view"})  # the views that take sizes
VIEWS = RESHAPES | {"expand_as", "flatten", "getitem", "movedim", "permute", "squeeze", "transpose", "unsqueeze"}
CONVERSIONS = frozenset({"contiguous", "float", "to", "type", "type_as"})
SIZE_QUERIES = frozenset({"shape", "size", "numel"})
QUERIES = SIZE_QUERIES | {
    "assert", "device", "dim", "dtype", "is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "is_meta",
    "is_nested", "layout", "ndim",
}  # fmt: skip
_ALLOWED = ARITHMETIC | VIEWS | CONVERSIONS | QUERIES


def allowed_name(function: Callable[..., Any], further: frozenset[str]) -> str:
    """The name of a function that reached a `TorchFunctionMode`. Raises `Unverified` unless a forward may call it."""
    name = function.__name__
    name = function.__self__.__name__ if name == "__get__" else name.strip("_")  # type: ignore[attr-defined]
    if name not in _ALLOWED and name not in further:
        raise Unverified(f"its forward calls {name}")
    return name


def is_in_place(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = function.__name__
    return (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))
