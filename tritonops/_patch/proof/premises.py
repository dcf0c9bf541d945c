"""What was true of a module when it was patched, and has to be true of it for the kernels to stand in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any, Self

from torch import Tensor, nn

from ..._compat.modules import ABSENT, attribute

PLAIN = (bool, int, float, str, type(None))

Binding = tuple[Any, str, Any]  # an owner, a name in it, and its value


class Unverified(Exception):
    """Says why a module is left alone."""


def cell_reader(cell: CellType) -> Callable[[], Any]:
    """A function that shares the cell. Dynamo cannot trace a look into a cell, but guards what a closure reads."""
    value = None
    return FunctionType((lambda: value).__code__, globals(), "read", None, (cell,))


def _differs(now: Any, value: Any) -> bool:
    return now is not value and (isinstance(now, Tensor) or isinstance(value, ModuleType) or now != value)


def _rebound(bindings: tuple[Binding, ...]) -> str | None:
    for owner, name, value in bindings:
        if _differs(getattr(owner, name, ABSENT), value):
            return name
    return None


class OfThisProcess:
    """Copies of a model share it. It pickles as None: whoever loads the model may have other code under its names."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return type(None), ()


@dataclass(frozen=True, eq=False)
class Premises(OfThisProcess):
    """Checked at every call, in code that Dynamo can trace, so that a compiled graph is guarded by them too."""

    bindings: tuple[Binding, ...] = ()  # outside the module
    cells: tuple[tuple[Callable[[], Any], Any], ...] = ()  # a `cell_reader` for a closure's variable, and its value
    entries: tuple[tuple[dict[Any, Any], Any, Any], ...] = ()  # a table, a key in it, and the code found there
    methods: tuple[tuple[str, Any], ...] = ()  # that `forward` calls on the module
    settings: tuple[tuple[str, Any], ...] = ()  # attributes and properties that are plain values, or absent
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # attributes that are tensors

    def broken(self, module: nn.Module) -> str | None:
        """The name of something that has changed."""
        return _rebound(self.bindings) or self._broken_beside_bindings(module) or self._reshaped(module)

    def quick_check(self) -> Callable[[nn.Module], bool]:
        """Whether all but the shapes still hold, for eager calls. It may raise where something has changed."""
        owners, names, values = map(list, zip(*self.bindings, strict=True))
        others = self._broken_beside_bindings if self.entries or self.cells or self.methods or self.settings else None
        return lambda module: [*map(getattr, owners, names)] == values and not (others and others(module))

    def _broken_beside_bindings(self, module: nn.Module) -> str | None:
        for table, key, value in self.entries:
            if dict.get(table, key) is not value:  # past a subclass's own look-up, which may make a new object
                return f"the entry {key!r} of a table"
        for read, value in self.cells:
            if _differs(read(), value):
                return "a variable of its closure"
        for name, method in self.methods:
            getattr(module, name)  # only this makes Dynamo guard against a later replacement on the instance
            if name in module.__dict__ or getattr(type(module), name) != method:
                return name
        for name, value in self.settings:
            if _differs(attribute(module, name), value):
                return name
        return None

    def _reshaped(self, module: nn.Module) -> str | None:
        for name, shape in self.shapes:
            now = attribute(module, name)
            if not isinstance(now, Tensor) or now.shape != shape:
                return name
        return None
