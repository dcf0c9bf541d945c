"""Registers an op under `torch.ops.tritonops`.

The default overload returns the result. `.sum` or `.indices` returns the second one too. `.into` (and `.sum_into`,
`.indices_into`) takes `out` first and writes it. All arguments are positional, as `register_autograd` requires.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._compat import any_requires_grad, is_next_the_device, without_autocast
from .._runtime.planning import Arguments
from .definition import Definition
from .schema import SPELLINGS

_library = torch.library.Library("tritonops", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_SECOND_RESULTS = ("return_sum", "return_indices")


def _refuse_backward(grad: Tensor, shape: list[int], dtype: torch.dtype, op: str) -> Tensor:
    raise RuntimeError(
        f"tritonops.{op} is forward only and has no backward. Use torch's own op where gradients are needed."
    )


# An op of its own, so that torch.compile can trace a backward graph, and only running that graph fails.
_library.define("_no_backward(Tensor grad, SymInt[] shape, ScalarType dtype, str op) -> Tensor")
_library.impl("_no_backward", _refuse_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tritonops::_no_backward", lambda grad, shape, dtype, op: grad.new_empty(shape, dtype=dtype), lib=_library
)


@dataclass(frozen=True, eq=False)
class Dispatched:
    """Marks a call that came through one overload, as its schema's fields. Only a first call needs them decoded."""

    decode: Callable[[Sequence[Any]], Arguments]


class CustomOp:
    def __init__(
        self, definition: Definition, results: int, run: Callable[[Sequence[Any], Arguments, Dispatched, bool], Any]
    ) -> None:
        self.definition, self._run = definition, run
        self._flag = next((name for name in _SECOND_RESULTS if name in definition.names), None)
        spellings, defaults = dict(definition.spellings), dict(definition.defaults)
        if definition.autocast:  # a traced graph runs with autocast off, so it has to carry the dtype
            spellings["out_dtype"], defaults["out_dtype"] = SPELLINGS["torch.dtype | None"], None
        self._spellings = {
            name: spelling
            for name, spelling in spellings.items()
            if name not in ("out", self._flag) and not name.startswith("_")
        }
        self._defaults = defaults
        self._default_fields: list[Any] = []
        declarations = []
        for name, spelling in self._spellings.items():
            values = spelling.encode(defaults[name]) if name in defaults else [...] * len(spelling.fields)
            self._default_fields += values
            for field, value in zip(spelling.fields, values, strict=True):
                literal = json.dumps(value) if isinstance(value, str) else repr(value)
                declarations.append(field.format(name) + ("" if value is ... else f"={literal}"))
        self._overloads = {
            (second, into): self._register(declarations, results, second, into)
            for second in (False, True)[: 1 + (self._flag is not None)]
            for into in (False, True)[: 1 + ("out" in definition.names)]
        }

    def overload(self, arguments: Arguments) -> tuple[Any, list[Any]]:
        """The overload that serves a call of the public function, and its arguments."""
        out = arguments.get("out")
        fields = [] if out is None else [out]
        for name, spelling in self._spellings.items():
            fields.extend(spelling.encode(arguments.get(name)))
        return self._overloads[self._flag is not None and bool(arguments[self._flag]), out is not None], fields

    def __call__(self, arguments: Arguments) -> Any:
        overload, fields = self.overload(arguments)
        results, out = overload(*fields), arguments.get("out")
        return results if out is None else out if results is None else (out, results)

    def arguments(self, overload: Any, fields: Sequence[Any]) -> Arguments:
        """The inverse of `overload`."""
        second, into = next(key for key, known in self._overloads.items() if known is overload)
        return self._decode(fields, second, into)

    def _decode(self, fields: Sequence[Any], second: bool, into: bool) -> Arguments:
        arguments = dict.fromkeys(self.definition.names) | self._defaults
        if into:
            arguments["out"], *fields = fields
        if self._flag:
            arguments[self._flag] = second
        # The dispatcher leaves out trailing arguments that have their defaults.
        values = iter((*fields, *self._default_fields[len(fields) :]))
        for name, spelling in self._spellings.items():
            if spelling.decode is None:
                arguments[name] = next(values)
            else:
                arguments[name] = spelling.decode(*[next(values) for _ in spelling.fields])
        return arguments

    def _register(self, declarations: list[str], results: int, second: bool, into: bool) -> Any:
        op = self.definition.name
        suffix = "_".join([str(self._flag).removeprefix("return_")] * second + ["into"] * into)
        name = f"{op}.{suffix}" if suffix else op
        count = results + second - into
        returns = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
        _library.define(f"{name}({', '.join(['Tensor(a!) out'] * into + declarations)}) -> {returns}", tags=_TAGS)
        overload = getattr(getattr(torch.ops.tritonops, op), suffix or "default")
        run, dispatched = self._run, Dispatched(functools.partial(self._decode, second=second, into=into))

        def real(*fields: Any) -> Any:
            results = run(fields, {}, dispatched, False)
            return results if not into else results[1] if second else None

        def fake(*fields: Any) -> Any:
            arguments = self._decode(fields, second, into)
            like = arguments[self.definition.names[0]]
            made = [
                like.new_empty_strided(shape, strides, dtype=dtype)
                for shape, strides, dtype in self.definition.validate(arguments).results[into:]
            ]
            return tuple(made) if len(made) > 1 else made[0] if made else None

        def autocast(*fields: Any) -> Any:
            arguments = self._decode(fields, second, into)
            self.definition.apply_autocast(arguments)
            with without_autocast():
                return overload(*self.overload(arguments)[1])

        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(overload, fake, lib=_library)
        if self.definition.autocast:
            _library.impl(name, autocast, "AutocastCUDA")
        if not into:
            backward = functools.partial(_backward, op)
            torch.library.register_autograd(overload, backward, setup_context=_remember_inputs, lib=_library)
            for key in ("AutogradCUDA", "AutogradCPU"):
                _library.impl(name, _shortcut(real, torch.library.get_kernel(overload, key)), key, with_keyset=True)
        return overload


def _shortcut(real: Callable[..., Any], recording: Any) -> Callable[..., Any]:
    """An autograd kernel that spares plain calls a second trip through the dispatcher, which doubles their cost."""

    def kernel(keys: Any, *fields: Any) -> Any:
        if is_next_the_device(keys.raw_repr()) and not (is_grad_enabled() and any_requires_grad(*fields)):
            return real(*fields)
        return recording.call_boxed(keys, *fields)

    return kernel


def _remember_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.inputs = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]


def _backward(op: str, ctx: Any, grad: Tensor, *other_grads: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.ops.tritonops._no_backward(grad, *like, op) if needed else None
        for needed, like in zip(ctx.needs_input_grad, ctx.inputs, strict=False)
    )
