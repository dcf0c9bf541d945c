"""What happens to a norm's result between the epilogue and memory, as the host needs to know it.

By default it is only stored. rotation.py and quantization.py each have a subclass, with its device functions, and
finish.py chooses among those. Only `resident` and `streamed` take a last step, since only they hold whole rows.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LastStep:
    @property
    def least_cols(self) -> int:
        """The narrowest tile that holds all the elements which the step needs together."""
        return 1

    def pieces(self, length: int) -> list[int]:
        """The lengths of the parts of a row that have tiles of their own."""
        return [length]


PLAIN = LastStep()
