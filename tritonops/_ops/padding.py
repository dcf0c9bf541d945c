"""The ways to spell padding, for pooling and convolution alike. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._integration.schema import INTEGER, SPELLINGS, Ints, Spelling
from .checks import integers

Padding = int | str | Sequence[int | Sequence[int]]

_NAMES = ("valid", "same", "same_lower")
_MOST = 2**63 - 1  # that a schema can hold
_MOST_PADDING = 2**40  # keeps every coordinate far inside 64 bits


def _require_at_most(name: str, given: Any, values: Iterable[Any], most: int) -> None:
    """A symbolic size comes from a tensor and is small enough. Comparing it would only add a guard."""
    if any(isinstance(n, int) and n > most for n in values):
        raise RuntimeError(f"{name} must be at most {most}, got {given!r}")


def per_dimension(name: str, value: Ints, rank: int, least: int = 1) -> tuple[int, ...]:
    """One int for each dimension, from one for all or one for each."""
    values = integers(name, value)
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} must be one int{f' or {rank} of them' if rank > 1 else ''}, got {value!r}")
    if any(n < least for n in values):
        raise RuntimeError(f"{name} must be at least {least}, got {value!r}")
    _require_at_most(name, value, values, _MOST_PADDING if name == "padding" else _MOST)
    return values * (rank // len(values))


def is_symmetric(padding: Padding) -> bool:
    """Whether this is torch's own form: ints, each of which stands for both sides."""
    if isinstance(padding, (tuple, list)):
        return not any(isinstance(sides, (tuple, list)) for sides in padding)
    return not isinstance(padding, str)


def resolve_padding(
    padding: Padding, sizes: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """`(before, after)` for each spatial dimension. The other arguments hold one int for each."""
    rank = len(sizes)
    if is_symmetric(padding):
        return tuple((n, n) for n in per_dimension("padding", padding, rank, least=0))  # type: ignore[arg-type]
    if not isinstance(padding, str):
        pairs = _pairs(padding)
        if len(pairs) != rank:
            raise RuntimeError(f"padding must hold one (before, after) pair for each of {rank} dims, got {padding!r}")
        if any(n < 0 for pair in pairs for n in integers("padding", pair)):
            raise RuntimeError(f"padding must be at least 0, got {padding!r}")
        _require_at_most("padding", padding, (n for pair in pairs for n in pair), _MOST_PADDING)
        return tuple(integers("padding", pair) for pair in pairs)  # type: ignore[misc]
    _require_name(padding)
    if padding == "valid":
        return ((0, 0),) * rank
    sides: list[tuple[Any, Any]] = []
    for size, k, s, d in zip(sizes, kernel, stride, dilation, strict=True):
        total = torch.sym_max(d * (k - 1) - (size - 1) % s, 0)  # what ceil(size / s) windows need
        less, more = total // 2, total - total // 2
        sides.append((less, more) if padding == "same" else (more, less))
    _require_at_most(f"padding {padding!r}", sides, (n for pair in sides for n in pair), _MOST_PADDING)
    return tuple(sides)


def _require_name(padding: str) -> None:
    if padding not in _NAMES:
        raise ValueError(f"padding by name must be one of {', '.join(_NAMES)}, got {padding!r}")


def _pairs(padding: Any) -> list[Any]:
    pairs = [sides if isinstance(sides, (tuple, list)) else (sides, sides) for sides in padding]
    if any(len(pair) != 2 for pair in pairs):
        raise RuntimeError(f"padding by side must hold (before, after) pairs, got {padding!r}")
    return pairs


def _encode(padding: Any) -> tuple[Any, ...]:
    if isinstance(padding, str):
        _require_name(padding)
        return [], padding
    if is_symmetric(padding):
        return list(padding) if isinstance(padding, (tuple, list)) else [padding], "symmetric"
    return [n for pair in _pairs(padding) for n in pair], "sides"


def _decode(padding: list[int], mode: str) -> Any:
    if mode == "sides":
        return tuple(tuple(padding[i : i + 2]) for i in range(0, len(padding), 2))
    return padding if mode == "symmetric" else mode


SPELLINGS["Padding"] = Spelling(
    "an int, a sequence of ints or of (before, after) pairs, or a name",
    (*INTEGER, str, tuple, list),
    ("SymInt[] {}", "str {}_mode"),
    _encode,
    _decode,
)
