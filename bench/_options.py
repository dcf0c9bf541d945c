"""Types of the options that several subcommands have."""

from __future__ import annotations

import argparse
from collections.abc import Callable


def positive(kind: type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"must be greater than 0, got {text!r}")
        return kind(text)

    return number
