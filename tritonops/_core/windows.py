"""Where pooling windows lie along one dimension. Pure integer logic, on sizes that may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from .geometry import cdiv
from .symbolic import is_symbolic, known, larger, smaller

Counted = Literal["none", "input", "padded"]  # the taps that an average divides by: in the input, or in its padding too


@dataclass(frozen=True)
class Windows:
    """`count` windows over `size` cells. Window `i` has `kernel` taps, from cell `i * stride - before` onwards.

    Adaptive windows are bins instead, from `floor(i * size / count)` up to `ceil((i + 1) * size / count)`, and
    `kernel` is the length of the longest.
    """

    size: int
    count: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    adaptive: bool = False
    ceil_mode: bool = False

    @classmethod
    def sliding(
        cls, size: int, kernel: int, stride: int, dilation: int, padding: tuple[int, int], ceil_mode: bool
    ) -> Windows:
        before, after = padding
        room: Any = size + before + after - dilation * (kernel - 1) - 1
        count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
        if ceil_mode:  # drops the last window if it starts past the input, with no branch on a symbolic size
            count = larger(count - 1, smaller(count, (size + before + stride - 1) // stride))
        return cls(size, count, kernel, stride, dilation, before, after, ceil_mode=ceil_mode)

    @classmethod
    def bins(cls, sizes: Sequence[int], counts: Sequence[int]) -> list[Windows]:
        """Of all the pooled dims.

        Bins that are all alike can be ordinary windows. Those are compiled for their length, which follows the image
        here, so only the ones that gain from it are: small ones, and rows of whole vectors.
        """
        pairs = list(zip(sizes, counts, strict=True))
        even = [cls(size, count, size // count, size // count) for size, count in pairs]
        if not is_symbolic(*sizes, *counts):
            gains = max(each.kernel for each in even) <= 8 or even[-1].kernel % 16 == 0
            if gains and not any(size % count for size, count in pairs):
                return even
        longest = [cdiv(n + count - (1 if is_symbolic(n, count) else math.gcd(n, count)), count) for n, count in pairs]
        return [
            plain if known(count == 1) or known(count == n) else cls(n, count, kernel, adaptive=True)
            for plain, (n, count), kernel in zip(even, pairs, longest, strict=True)
        ]

    def as_bins(self) -> Windows:
        """Adaptive if it is one window over a symbolic size, whose taps plain torch could not count."""
        return replace(self, adaptive=True) if is_symbolic(self.size) and self.is_global else self

    def clipped(self) -> Windows:
        """The same taps in the input, without those that are outside it in every window. `before` may be negative."""
        if self.adaptive or is_symbolic(self.size):
            return self
        first = max(0, cdiv(self.before - (self.count - 1) * self.stride, self.dilation))
        kernel = min(self.kernel, cdiv(self.size + self.before, self.dilation)) - first
        if kernel < 1:
            return Windows(self.size, self.count, before=self.count)
        dilation = self.dilation if kernel > 1 else 1
        stride = self.stride if self.count > 1 else min(self.stride, kernel * dilation)
        return Windows(self.size, self.count, kernel, stride, dilation, self.before - first * self.dilation)

    def plain(self) -> Windows:
        """Without a stride that is never taken or a dilation between no taps, either of which may be of any size."""
        stride, dilation = 1 if known(self.count <= 1) else self.stride, self.dilation if self.kernel > 1 else 1
        return replace(self, stride=stride, dilation=dilation)

    def divisors(self, counted: Counted) -> tuple[int, int]:
        """Of an average: the usual one and the last window's. Both are 1 where each window has to count its own."""
        if counted == "padded" and is_symbolic(self.size) and not self.ceil_mode:
            return self.kernel, self.kernel
        if counted == "padded":
            room = self.size + self.after + self.before - (self.count - 1) * self.stride
            last = min(self.kernel, cdiv(room, self.dilation))  # only ceil_mode cuts it short
            return self.kernel if self.count > 1 else last, last
        clipped = self.clipped()
        return (1, 1) if counted == "none" or clipped.is_ragged else (clipped.kernel, clipped.kernel)

    @property
    def span(self) -> int:
        """Cells from a window's first tap to its last."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def end(self) -> int:
        """Past the last window's last tap."""
        return self.size if self.adaptive else (self.count - 1) * self.stride - self.before + self.span

    @property
    def is_ragged(self) -> bool:
        """Whether some window may have fewer than `kernel` taps in the input."""
        return self.adaptive or self.before > 0 or not known(self.end <= self.size)

    @property
    def most_taps(self) -> int:
        """That one window can have in the input."""
        return self.kernel if is_symbolic(self.size) else min(self.kernel, cdiv(self.size, self.dilation))

    @property
    def is_elastic(self) -> bool:
        """Whether the windows' length follows from the input's. Each then has at least `kernel - 1` taps in it."""
        return self.adaptive or (self.is_global and not known(self.size <= 1))

    @property
    def is_identity(self) -> bool:
        return all(map(known, (self.kernel == 1, self.count == self.size, self.end == self.size, self.before == 0)))

    @property
    def is_global(self) -> bool:
        """One window that is exactly the input."""
        return all(map(known, (self.count == 1, self.kernel == self.size, self.end == self.size, self.before == 0)))

    @property
    def overlap(self) -> float:
        """Windows that a cell belongs to, on average."""
        return self.count * self.kernel / self.size
