"""Records what a `forward` does to fake tensors, as a list of steps that can be replayed on a small real input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from ..._ops.checks import holds
from .. import layouts
from . import arithmetic
from .premises import Unverified
from .sizes import FreeDims, FreeSize

_WHOLE = (None, Ellipsis, slice(None))  # the indices that keep every element at any size


@dataclass(frozen=True)
class _Value:
    """A tensor, by its place among the recording's operands and the results of its steps."""

    index: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {name: _mapped(item, function) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(_mapped(item, function) for item in value)
    return function(value)


class Recording(TorchFunctionMode):
    """Casts and copies are not steps, so the replay is the forward's arithmetic alone. Casts are noted apart."""

    def __init__(self, operands: Sequence[Tensor], dims: FreeDims, further: frozenset[str]) -> None:
        """`further` names calls that are allowed beside plain arithmetic."""
        super().__init__()
        self._dims, self._further = dims, further
        self._steps: list[_Step] = []
        self._values: dict[Tensor, _Value] = {}
        self._count = 0
        self._shared = set(operands)  # a write to any of these could show through another tensor
        self._sources = {x: x for x in operands}  # the operand that a tensor is an uncast view or copy of
        self.used_uncast: set[Tensor] = set()  # the operands that arithmetic reads in their own dtype
        self.roundings: set[torch.dtype] = set()  # the targets of casts that lose precision or range
        self.refusal: str | None = None  # kept here, since the forward may catch the exception
        for tensor in operands:
            self._define(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record(func, args, kwargs or {})
        except Exception as error:
            self.refusal = str(error) if isinstance(error, Unverified) else "its forward fails on a stand-in"
            raise

    def replay(self, operands: Sequence[Tensor], result: Tensor) -> Tensor:
        """What the forward's `result` would have been, given other operands with the sizes of `FreeDims.sample`."""
        values = list(operands)

        def resolve(item: Any) -> Any:
            if type(item) is FreeSize:
                return self._dims.sample(item.recorded)
            return values[item.index] if type(item) is _Value else item

        for function, args, kwargs in self._steps:
            args, kwargs = _mapped((args, kwargs), resolve)
            if arithmetic.is_in_place(function, kwargs):  # with casts and copies left out, others may share the memory
                args = (args[0].clone(), *args[1:])
            made = function(*args, **kwargs)
            values += made if isinstance(made, tuple) else [made]
        return values[self._value(result).index]

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = arithmetic.allowed_name(function, self._further)
        if name not in arithmetic.RESHAPES:  # a size that is not part of a shape is a number like any other
            args = tuple(each.read() if type(each) is FreeSize else each for each in args)
            kwargs = {key: each.read() if type(each) is FreeSize else each for key, each in kwargs.items()}
        plain_args, plain_kwargs = _mapped((args, kwargs), lambda n: n.recorded if type(n) is FreeSize else n)
        if name in layouts.OF_TORCH:
            result = _fused_norm(name, function, plain_args, plain_kwargs)
        else:
            result = function(*plain_args, **plain_kwargs)
        if name in arithmetic.SIZE_QUERIES:
            return _mapped(result, self._dims.shown)
        if name in arithmetic.QUERIES or isinstance(result, str):  # `x.type()` is a query too
            return result
        if name in arithmetic.CONVERSIONS:
            self._note_cast(args[0].dtype, result.dtype)
            self._bind(result, self._value(args[0]))
            self._inherit_source(result, args[0])
        else:
            self._add_step(name, function, args, kwargs, result)
        return result

    def _add_step(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if kwargs.get("out") is not None or kwargs.get("rounding_mode") is not None:
            raise Unverified(f"its forward calls {name} with out= or a rounding mode")
        if name == "getitem" and any(index not in _WHOLE for index in _as_tuple(args[1])):
            raise Unverified("its forward takes a part of a tensor")
        if arithmetic.is_in_place(function, kwargs) and (name in arithmetic.VIEWS or result in self._shared):
            raise Unverified("its forward writes to an operand or through a view")
        if name in arithmetic.VIEWS:
            source = args[0] if args else kwargs["input"]
            if result.dtype != source.dtype:
                raise Unverified("its forward reads a tensor's bits as another dtype")
            self._shared |= {source, result}
            self._inherit_source(result, source)
        else:
            _mapped((args, kwargs), self._note_use)
        if kwargs.get("dtype") is not None:
            self._note_cast(args[0].dtype, kwargs["dtype"])
        kwargs = {key: value for key, value in kwargs.items() if key != "dtype"}
        # The replay's tensors have other strides, for which `view` might fail.
        function = Tensor.reshape if name == "view" else function
        self._steps.append(_Step(function, *_mapped((args, kwargs), self._argument)))
        for tensor in _as_tuple(result):
            self._define(tensor)

    def _note_cast(self, source: torch.dtype, target: torch.dtype) -> None:
        if not holds(target, source):
            self.roundings.add(target)

    def _inherit_source(self, result: Tensor, tensor: Tensor) -> None:
        if tensor in self._sources and result.dtype == tensor.dtype:
            self._sources[result] = self._sources[tensor]

    def _note_use(self, item: Any) -> None:
        if isinstance(item, Tensor) and item in self._sources:
            self.used_uncast.add(self._sources[item])

    def _argument(self, item: Any) -> Any:
        return self._value(item) if isinstance(item, Tensor) else item

    def _value(self, tensor: Tensor) -> _Value:
        if tensor not in self._values:
            raise Unverified("its forward uses a tensor that is not its own")
        return self._values[tensor]

    def _define(self, tensor: Tensor) -> None:
        self._bind(tensor, _Value(self._count))
        self._count += 1

    def _bind(self, tensor: Tensor, value: _Value) -> None:
        self._values[tensor] = value
        # torch's own methods would read each size while they parse it, before any mode is asked.
        for name in arithmetic.RESHAPES:
            setattr(tensor, name, functools.partial(_reshape, getattr(Tensor, name), tensor))


def _fused_norm(name: str, function: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """One of torch's norms. On fake tensors it runs as its decomposition, whose strides are not always the kernel's."""
    x = args[0] if args else kwargs["input"]
    if name == "batch_norm" and layouts.is_permuted(x):
        raise Unverified(layouts.PERMUTED)
    if name != "rms_norm":  # the others give their input's dtype, and as for a stock module we take any parameters
        args, kwargs = _mapped((args, kwargs), lambda each: each.to(x.dtype) if isinstance(each, Tensor) else each)
    return layouts.OF_TORCH[name](function(*args, **kwargs).contiguous(), x)


def _reshape(method: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if has_torch_function_unary(tensor):  # the forward's call, and not one from inside torch
        return handle_torch_function(method, (tensor,), tensor, *args, **kwargs)
    return method(tensor, *args, **kwargs)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
