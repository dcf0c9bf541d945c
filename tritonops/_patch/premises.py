"""What was true of a module when it was patched, and has to be true of it for the kernels to stand in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._compat.dispatch import runs_at_trace_time
from .._compat.modules import ABSENT, attribute

PLAIN = (bool, int, float, str, type(None))


class Unverified(Exception):
    """Says why a module is left alone."""


@runs_at_trace_time
def _encloses(function: Any, place: int, value: Any) -> bool:
    """Dynamo cannot trace a look into a cell, so a compiled graph checks this once and is not guarded by it."""
    return function.__closure__[place].cell_contents == value


@dataclass(frozen=True, eq=False)
class Premises:
    """Checked at every call, in code that Dynamo can trace, so that a compiled graph is guarded by them too."""

    bindings: tuple[tuple[Any, str, Any], ...] = ()  # outside the module: an owner, a name in it, and its value
    cells: tuple[tuple[Any, int, Any], ...] = ()  # a function, a place in its closure, and the value there
    methods: tuple[tuple[str, Any], ...] = ()  # that `forward` calls on the module
    settings: tuple[tuple[str, Any], ...] = ()  # attributes and properties that are plain values, or absent
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # attributes that are tensors
    entries: tuple[tuple[dict[Any, Any], Any, Any], ...] = ()  # a table, a key in it, and the code found there

    def broken(self, module: nn.Module) -> str | None:
        """The name of something that has changed."""
        for owner, name, value in self.bindings:
            if (now := getattr(owner, name, ABSENT)) is not value and now != value:
                return name
        for table, key, value in self.entries:
            if dict.get(table, key) is not value:  # past a subclass's own look-up, which may make a new object
                return f"the entry {key!r} of a table"
        for function, place, value in self.cells:
            if not _encloses(function, place, value):
                return "a variable of its closure"
        for name, method in self.methods:
            getattr(module, name)  # only this makes Dynamo guard against a later replacement on the instance
            if name in module.__dict__ or getattr(type(module), name) != method:
                return name
        for name, value in self.settings:
            now = attribute(module, name)
            if isinstance(now, Tensor) or now != value:
                return name
        for name, shape in self.shapes:
            now = attribute(module, name)
            if not isinstance(now, Tensor) or now.shape != shape:
                return name
        return None

    def __deepcopy__(self, memo: Any) -> Premises:
        return self

    def __reduce__(self) -> Any:
        """Pickles as None: the process that loads a model may have other code under the same names."""
        return type(None), ()
