"""Sizes that notice what a `forward` does with them.

A forward is recorded on tensors whose free dims, such as the batch and the length, are distinct primes. Any
size that it meets is then a constant times some of those primes, and so is known for every other input too. It may
multiply such sizes and reshape by them. Any other use, as in `log(length)`, reads the real size, and the recording then
holds for that size alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_PRIMES = (257, 263, 269, 271, 277, 281)  # one for each of five dims, and a spare for a width that one divides
_SAMPLES = (2, 3, 4, 5, 7, 9)


class FreeDims:
    """The free dims of one input. `sizes` has None where one is unknown, and `fixed` has the dims that are not free."""

    def __init__(self, sizes: Sequence[int | None], fixed: Mapping[int, int]) -> None:
        free = [d for d in range(len(sizes)) if d not in fixed]
        primes = [prime for prime in _PRIMES if all(n % prime for n in fixed.values())]
        # No two sizes of the sample are equal, so that a formula over the wrong dim fails on it.
        samples = [n for n in _SAMPLES if n not in fixed.values()]
        by_dim = dict(zip(free, primes, strict=False))
        self.shape = tuple(fixed[d] if d in fixed else by_dim[d] for d in range(len(sizes)))
        self._real = {prime: sizes[d] for d, prime in by_dim.items()}
        self._samples = dict(zip(by_dim.values(), samples, strict=False))
        self.missed_a_size = False  # whether the forward has read a size that is unknown

    def shown(self, n: int) -> int | FreeSize:
        """What the forward gets when it asks for a size."""
        return FreeSize(n, self) if n and any(n % prime == 0 for prime in self._real) else n

    def real(self, n: int) -> int:
        unknown = [prime for prime, size in self._real.items() if size is None and n % prime == 0]
        self.missed_a_size |= bool(unknown)
        return _substituted(n, {prime: size for prime, size in self._real.items() if size is not None})

    def sample(self, n: int) -> int:
        """For a small input of the same rank."""
        return _substituted(n, self._samples)


def _substituted(n: int, values: Mapping[int, int]) -> int:
    factor = 1
    for prime, value in values.items():
        while n and n % prime == 0:
            n, factor = n // prime, factor * value
    return n * factor


def _by_value(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        values = [each.read() if type(each) is FreeSize else each for each in operands]
        return function(*(reversed(values) if reflected else values))

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[FreeSize, Any], Any]:
    def method(size: FreeSize, other: Any) -> Any:
        if type(other) is FreeSize and other.recorded == size.recorded:
            return compare(0, 0)
        if type(other) is int and other <= 1:  # a dim of size 0 or 1 is never free
            return compare(2, other)
        return _by_value(compare)(size, other)

    return method


class FreeSize:
    """Passes for an int. It is no subclass of one, since C code would then read its value unnoticed."""

    def __init__(self, recorded: int, dims: FreeDims) -> None:
        self.recorded, self._dims = recorded, dims

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def read(self) -> int:
        return self._dims.real(self.recorded)

    def __mul__(self, other: Any) -> Any:
        if type(other) is FreeSize:
            return FreeSize(self.recorded * other.recorded, self._dims)
        if type(other) is int and other > 0 and type(self._dims.shown(other)) is int:
            return FreeSize(self.recorded * other, self._dims)
        return self.read() * other

    def __floordiv__(self, other: Any) -> Any:
        if type(other) is FreeSize and self.recorded % other.recorded == 0:
            return self._dims.shown(self.recorded // other.recorded)
        if type(other) is int and other > 0 and type(self._dims.shown(other)) is int and self.recorded % other == 0:
            return FreeSize(self.recorded // other, self._dims)
        return _by_value(operator.floordiv)(self, other)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.read() if hasattr(int, name) else 0, name)

    __rmul__ = __mul__


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(FreeSize, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(FreeSize, f"__r{_name}__", _by_value(getattr(operator, f"__{_name}__"), reflected=True))
    if _name != "floordiv":
        setattr(FreeSize, f"__{_name}__", _by_value(getattr(operator, f"__{_name}__")))
for _name in ("index", "int", "float", "neg", "pos", "abs", "round", "hash", "repr", "format"):
    setattr(FreeSize, f"__{_name}__", _by_value(getattr(int, f"__{_name}__")))
