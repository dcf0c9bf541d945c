"""What tells two states of the library's code apart, where a version number does not."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

VERSION = "0.3.0"
LIBRARY = Path(__file__).parents[1]
_COMMANDS = ("bench", "autotune")  # inside the library's folder once installed, and beside it in a checkout


def digest(library: Path) -> str:
    """Of the library's Python files."""
    names = sorted(path.relative_to(library) for path in library.rglob("*.py"))
    files = (bytes(name) + (library / name).read_bytes() for name in names if name.parts[0] not in _COMMANDS)
    return hashlib.sha256(b"\0".join(files)).hexdigest()[:12]


@functools.cache
def identity() -> str:
    """Of the code that is running."""
    return digest(LIBRARY)
