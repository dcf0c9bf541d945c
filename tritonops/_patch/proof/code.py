"""Reads the code behind a class's `forward`: whose it is, and which names outside the module it depends on.

Running it cannot show that. An adapter loader's wrapper does nothing to a module that it has not heard of yet.
"""

from __future__ import annotations

import copy
import dis
import enum
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .premises import PLAIN, Binding, Premises, Unverified, cell_reader

_TAKEN_AS_GIVEN = ("torch", "math", "typing", "warnings")  # but for torch.nn's classes and functions
_IMMUTABLE = (*PLAIN, torch.dtype, torch.device, torch.memory_format, enum.Enum)
_PURE_BUILTINS = (*_TAKEN_AS_GIVEN, "builtins", "_operator")  # `time.time` and `random.random` are built in too
_CODE = (type, FunctionType, BuiltinFunctionType)
_BUILT_IN = (type, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_EXPORTS_OWN = (math, "pow")  # torch.export puts an equal function in its place while it traces
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR")
_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r", "i")]
# How torch spells its global state. Autocast and the gradient mode are part of a call's signature, and so may be read.
_TORCH_STATE = re.compile(r"(?!.*(autocast|grad))(backends|get_.*|(is|are)_.*_enabled)")


def premises_of(cls: type[nn.Module], settings: Mapping[str, Any] | None = None) -> Premises:
    """Raises `Unverified` if the code has been tampered with, or has state that no premise could follow.

    `settings` are a module's attributes, by which its code may pick a function from a table.
    """
    reader = _Reader(cls, settings or {})
    reader.method(cls, "forward")
    bindings, methods = tuple(reader.bindings.values()), tuple(reader.methods.items())
    return Premises(bindings=bindings, cells=tuple(reader.cells), entries=tuple(reader.entries), methods=methods)


def has_own_forward(module: nn.Module) -> bool:
    """On the instance. Hooks that have been removed leave the class's own there, bound, which does not count."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return True
    return type(module).forward not in (forward.__func__, getattr(forward.__func__, "stands_in_for", None))


class _Globals:
    """A function's globals as attributes. Not every function's are those of a module."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


def _is_given(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _TAKEN_AS_GIVEN


def _is_pure_builtin(value: Any) -> bool:
    return isinstance(value, BuiltinFunctionType) and (value.__module__ or "").partition(".")[0] in _PURE_BUILTINS


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _key_attributes(instructions: Sequence[dis.Instruction], table: str) -> list[str] | None:
    """Each `name` in `table[self.name]`. None if the code does anything else with that global."""
    names = []
    for i, each in enumerate(instructions):
        if (each.opname, each.argval) == ("LOAD_GLOBAL", table):
            owner, name, use = [*instructions[i + 1 : i + 4], each, each][:3]
            is_subscript = use.opname == "BINARY_SUBSCR" or (use.opname, use.argrepr) == ("BINARY_OP", "[]")
            if not (owner.opname.startswith("LOAD_FAST") and owner.argval == "self" and is_subscript):
                return None
            names.append(name.argval if name.opname == "LOAD_ATTR" else "")
    return names


def _is_method(cls: type, name: str) -> bool:
    found = inspect.getattr_static(cls, name, None)
    return callable(found) and not isinstance(found, type)


class _Reader:
    """Follows every name that a function mentions, on all branches. It may follow too many, and never too few."""

    def __init__(self, cls: type[nn.Module], settings: Mapping[str, Any]) -> None:
        self.cls, self.settings = cls, settings
        self.entries: list[tuple[dict[Any, Any], Any, Any]] = []
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.cells: list[tuple[Callable[[], Any], Any]] = []
        self.methods: dict[str, Any] = {}
        self._read: set[FunctionType] = set()

    def method(self, cls: type, name: str) -> None:
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "__func__", member)
        home = [base for base in cls.__mro__ if vars(base).get(name) is member][-1]
        if type(function) is not FunctionType or not (
            function.__globals__.get("__name__") == home.__module__
            or function.__code__.co_qualname == f"{home.__qualname__}.{name}"
        ):
            raise Unverified(f"{home.__name__}.{name} has been wrapped or replaced")
        if cls is self.cls and name != "forward":
            self.methods[name] = function
        else:
            self.bindings[id(cls), name] = (cls, name, function)
        self._function(function)

    def _function(self, function: FunctionType) -> None:
        if function in self._read:
            return
        self._read.add(function)
        code, instructions = function.__code__, list(_instructions(function.__code__))
        for op, name in ((each.opname, each.argval) for each in instructions):
            if op in _STORES or (op == "STORE_DEREF" and name in code.co_freevars):
                raise Unverified("its forward changes its own state, or another object's")
        names = sorted({each.argval for each in instructions if each.opcode in dis.hasname})
        for name in names:
            if not hasattr(nn.Module, name) and _is_method(self.cls, name):
                self.method(self.cls, name)
        if "type" in names or "__class__" in names:  # past the instance, where the probe would not see it
            self._members(self.cls, names)
        self._defaults(function, names)
        self._tensor_methods(names + _OPERATORS * any(each.opname == "BINARY_OP" for each in instructions))
        for name in sorted({each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}):
            if self._table(function, name, instructions):
                self.bindings[id(function.__globals__), name] = (_Globals(function), name, function.__globals__[name])
            elif name in function.__globals__:
                self._value(_Globals(function), name, names)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell == CellType():
                raise Unverified(f"its forward uses {name}, which has no value yet")
            if name != "__class__":
                self._follow(cell.cell_contents, name, names)
                self.cells.append((cell_reader(cell), cell.cell_contents))
        if "super" in names:
            for base in self.cls.__mro__[1:]:
                self._members(base, [name for name in names if _is_method(base, name)])

    def _defaults(self, function: FunctionType, names: list[str]) -> None:
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self._follow(tuple(defaults.values()) if type(defaults) is dict else defaults, "a default", names)
                self.bindings[id(function), name] = (function, name, copy.copy(defaults))

    def _tensor_methods(self, names: list[str]) -> None:
        for name in names:
            if callable(inspect.getattr_static(Tensor, name, None)):
                self._library_function(Tensor, name, "torch.Tensor")

    def _library_function(self, owner: Any, name: str, where: str) -> None:
        function = getattr(owner, name)
        home = function.__globals__.get("__name__") if type(function) is FunctionType else None
        if not _is_given(home) and not isinstance(function, _BUILT_IN):
            raise Unverified(f"{where}.{name} has been wrapped or replaced")
        self.bindings[id(owner), name] = (owner, name, function)

    def _table(self, function: FunctionType, name: str, instructions: Sequence[dis.Instruction]) -> bool:
        """Whether a global is only a table of activations, as in transformers' `ACT2FN[self.activation](gate)`."""
        table = function.__globals__.get(name)
        if not isinstance(table, dict) or not self._is_own(function):
            return False
        keys = [self.settings.get(attribute) for attribute in _key_attributes(instructions, name) or [""]]
        if not all(isinstance(key, str) and isinstance(dict.get(table, key), _CODE) for key in keys):
            return False
        if type(type(table).__getitem__) is FunctionType:
            self.method(type(table), "__getitem__")
        for key in keys:
            self._follow(entry := dict.__getitem__(table, key), f"{name}[{key!r}]", ["forward"])
            self.entries.append((table, key, entry))
        return True

    def _is_own(self, function: FunctionType) -> bool:
        """Whether its `self` is the module."""
        return any(member is function for base in self.cls.__mro__ for member in vars(base).values())

    def _value(self, owner: Any, name: str, names: list[str]) -> None:
        self._follow(value := getattr(owner, name), name, names)
        self.bindings[id(vars(owner) if isinstance(owner, _Globals) else owner), name] = (owner, name, value)

    def _follow(self, value: Any, name: str, names: list[str]) -> None:
        """To what can change while the value stays the same object: of a module or class, the members in `names`."""
        if isinstance(value, ModuleType):
            self._module(value, names, set())
        elif isinstance(value, type):
            if issubclass(value, nn.Module) or not _is_given(value.__module__):
                self._members(value, names)
        elif type(value) is FunctionType:
            if not _is_given(value.__globals__.get("__name__")):
                self._function(value)
        elif isinstance(value, (tuple, frozenset)):
            for item in value:
                self._follow(item, name, names)
        elif not isinstance(value, _IMMUTABLE) and not _is_pure_builtin(value) and not hasattr(value, "cache_info"):
            raise Unverified(f"its forward uses {name}, a {type(value).__name__}, whose effect cannot be checked")

    def _members(self, cls: type, names: list[str]) -> None:
        for name in names:
            inherited = getattr(nn.Module, name, None)
            if name.startswith("__") or getattr(cls, name, inherited) is inherited:
                continue
            if _is_method(cls, name):
                self.method(cls, name)
            elif not isinstance(getattr(cls, name), (type, property)):  # the probe follows a property's value
                self._value(cls, name, [])

    def _module(self, module: ModuleType, names: list[str], seen: set[ModuleType]) -> None:
        seen.add(module)
        for name in filter(vars(module).__contains__, names):
            value = vars(module)[name]
            if module is torch and _TORCH_STATE.fullmatch(name):
                raise Unverified(f"its forward uses torch.{name}, whose effect cannot be checked")
            if isinstance(value, ModuleType):
                if value not in seen:
                    self._module(value, names, seen)
            elif module is nn or not _is_given(module.__name__):
                self._value(module, name, names)
            elif module in (F, torch, torch.linalg, math) and callable(value) and (module, name) != _EXPORTS_OWN:
                self._library_function(module, name, module.__name__)
                if module is F and hasattr(torch, name):  # most of them only pass the call on
                    self._library_function(torch, name, "torch")
