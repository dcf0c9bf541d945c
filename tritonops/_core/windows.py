"""Where pooling windows lie along one dimension. Pure integer logic; the constructors take symbolic sizes too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from .geometry import cdiv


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

    @classmethod
    def sliding(
        cls, size: int, kernel: int, stride: int, dilation: int, padding: tuple[int, int], ceil_mode: bool
    ) -> Windows:
        before, after = padding
        room: Any = size + before + after - dilation * (kernel - 1) - 1
        count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
        if ceil_mode:  # drops the last window if it starts past the input, with no branch on a symbolic size
            count = torch.sym_max(count - 1, torch.sym_min(count, (size + before + stride - 1) // stride))
        return cls(size, count, kernel, stride, dilation, before, after)

    @classmethod
    def bins(cls, size: int, count: int) -> Windows:
        """For concrete sizes. Bins that are all alike are ordinary windows."""
        if size % count == 0:
            return cls(size, count, size // count, size // count)
        return cls(size, count, cdiv(size + count - math.gcd(size, count), count), adaptive=True)

    @property
    def span(self) -> int:
        """Cells from a window's first tap to its last."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def end(self) -> int:
        """Past the last window's last tap."""
        return self.size if self.adaptive else (self.count - 1) * self.stride - self.before + self.span

    @property
    def sure_taps(self) -> int:
        """How many of every window's first taps are certain to lie in the input."""
        if self.adaptive:
            return cdiv(self.size, self.count)
        return self.kernel if not self.before and self.end <= self.size else 0

    @property
    def is_identity(self) -> bool:
        return self.kernel == 1 and self.count == self.end == self.size and not self.before

    @property
    def is_whole(self) -> bool:
        """One window that is exactly the input."""
        return self.count == 1 and self.kernel == self.end == self.size and not self.before

    @property
    def overlap(self) -> float:
        """Windows that a cell belongs to, on average."""
        return self.count * self.kernel / self.size
