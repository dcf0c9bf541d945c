"""Whether a stored configuration suits a call. It may be older than the kernel, for other sizes, or edited by hand."""

from __future__ import annotations

from collections.abc import Iterable

from .._core.schedule import Config

_SWITCHES = ("prefetch", "fuse")  # either setting suits every call
_APPLY_PREFIXES = {"apply": "", "split": "apply_"}


def is_fit(config: Config, candidates: Iterable[Config]) -> bool:
    """Also one that the search no longer offers, if it differs from one that it does in nothing that could fail."""
    return _outline(config) in map(_outline, candidates)


def _outline(config: Config) -> Config:
    knobs = {knob: 0 if knob in _SWITCHES and value == 1 else value for knob, value in config.knobs}
    prefix = _APPLY_PREFIXES.get(config.algorithm)
    if prefix is not None and knobs.get(f"{prefix}sheet") == 0:  # any shape of such a tile is right
        rows, cols = (knobs.get(prefix + side, 0) for side in ("rows", "cols"))
        if rows > 0 and cols > 0:
            knobs |= {f"{prefix}rows": 1, f"{prefix}cols": rows * cols}
    return Config.of(config.algorithm, **knobs)
