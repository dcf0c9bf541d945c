"""Registers an op under `torch.ops.tritonops`.

Each way to deliver an op's results is an overload. The default returns them. `.sum` and `.indices` return the optional
one too. `.into`, `.sum_out` and `.scales_out` take a destination first, and write it. `.static` takes a scale there,
and returns none. They combine, as in `.sum_into`. All arguments are positional, as `register_autograd` requires.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._compat.dispatch import any_requires_grad, is_next_the_device, without_autocast
from .._runtime.planning import Arguments, as_returned
from .definition import Definition
from .schema import SPELLINGS

_library = torch.library.Library("tritonops", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)  # the kernels read operands as they lie
trace_hooks: list[Callable[[Definition, Arguments], None]] = []  # called whenever an op is traced
# The ways in which an overload delivers an output.
_ABSENT, _RETURNED, _WRITTEN, _GIVEN = "absent", "returned", "written", "given"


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
        self, definition: Definition, run: Callable[[Sequence[Any], Arguments, Dispatched, bool], Any]
    ) -> None:
        self.definition, self._run = definition, run
        spellings, defaults = dict(definition.spellings), dict(definition.defaults)
        if definition.facts.autocast:  # a traced graph runs with autocast off, so it has to carry the dtype
            spellings["out_dtype"], defaults["out_dtype"] = SPELLINGS["torch.dtype | None"], None
        chosen_by_overload = [name for output in definition.outputs for name in output]
        self._spellings = {
            name: spelling
            for name, spelling in spellings.items()
            if name not in chosen_by_overload and not name.startswith("_")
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
        choices = [
            [_ABSENT] * bool(output.flag) + [_RETURNED] + [_WRITTEN] * bool(output.into) + [_GIVEN] * bool(output.given)
            for output in definition.outputs
        ]
        self._overloads = {ways: self._register(declarations, ways) for ways in itertools.product(*choices)}
        self.overloads = list(self._overloads.values())

    def overload(self, arguments: Arguments) -> tuple[Any, list[Any]]:
        """The overload that serves a call of the public function, and its arguments."""
        ways, fields = [], []
        for output in self.definition.outputs:
            if own := output.destination(arguments) or output.stand_in(arguments):
                fields.append(arguments[own])
                ways.append(_WRITTEN if own == output.into else _GIVEN)
            else:
                ways.append(_RETURNED if output.is_returned(arguments) else _ABSENT)
        for name, spelling in self._spellings.items():
            fields.extend(spelling.encode(arguments.get(name)))
        return self._overloads[tuple(ways)], fields

    def __call__(self, arguments: Arguments) -> Any:
        overload, fields = self.overload(arguments)
        made = overload(*fields)
        made, results = list(made) if isinstance(made, (tuple, list)) else [made], []
        for output in self.definition.outputs:
            if output.is_returned(arguments):
                own = output.destination(arguments) or output.stand_in(arguments)
                results.append(arguments[own] if own else made.pop(0))
        return as_returned(results)

    def arguments(self, overload: Any, fields: Sequence[Any]) -> Arguments:
        """The inverse of `overload`."""
        return self._decode(next(ways for ways, known in self._overloads.items() if known is overload), fields)

    def _leading(self, ways: Sequence[str]) -> list[str | None]:
        """The tensors that an overload takes before the op's other arguments."""
        pairs = zip(self.definition.outputs, ways, strict=True)
        return [output.into if way == _WRITTEN else output.given for output, way in pairs if way in (_WRITTEN, _GIVEN)]

    def _decode(self, ways: Sequence[str], fields: Sequence[Any]) -> Arguments:
        leading = self._leading(ways)
        arguments: dict[Any, Any] = dict.fromkeys(self.definition.names) | self._defaults
        arguments |= zip(leading, fields, strict=False)
        for output, way in zip(self.definition.outputs, ways, strict=True):
            if output.flag:
                arguments[output.flag] = way == _RETURNED
        # The dispatcher leaves out trailing arguments that have their defaults.
        values = iter((*fields[len(leading) :], *self._default_fields[len(fields) - len(leading) :]))
        for name, spelling in self._spellings.items():
            if spelling.decode is None:
                arguments[name] = next(values)
            else:
                arguments[name] = spelling.decode(*[next(values) for _ in spelling.fields])
        return arguments

    def _register(self, declarations: list[str], ways: Sequence[str]) -> Any:
        op, outputs = self.definition.name, list(zip(self.definition.outputs, ways, strict=True))
        written = [output.into for output, way in outputs if way == _WRITTEN]
        words = ["static"] * (_GIVEN in ways)
        words += [output.flag.removeprefix("return_") for output, way in outputs if output.flag and way == _RETURNED]
        suffix = "_".join(words + ["into" if into == "out" else str(into) for into in reversed(written)])
        name, count = f"{op}.{suffix}" if suffix else op, ways.count(_RETURNED)
        kinds = {into: f"Tensor({alias}!)" for alias, into in zip("abc", written, strict=False)}
        leading = [f"{kinds.get(tensor, 'Tensor')} {tensor}" for tensor in self._leading(ways)]
        returns = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
        _library.define(f"{name}({', '.join(leading + declarations)}) -> {returns}", tags=_TAGS)
        overload = getattr(getattr(torch.ops.tritonops, op), suffix or "default")
        run, dispatched = self._run, Dispatched(functools.partial(self._decode, ways))

        def real(*fields: Any) -> Any:
            return run(fields, {}, dispatched, False)

        def fake(*fields: Any) -> Any:
            arguments = self._decode(ways, fields)
            like, call = arguments[self.definition.names[0]], self.definition.validate(arguments)
            for hook in trace_hooks:
                hook(self.definition, arguments)
            made = [
                like.new_empty_strided(shape, strides, dtype=dtype)
                for slot, (shape, strides, dtype) in zip(call.slots, call.results, strict=True)
                if slot not in written
            ]
            return as_returned(made)

        def autocast(*fields: Any) -> Any:
            arguments = self._decode(ways, fields)
            self.definition.apply_autocast(arguments)
            with without_autocast():
                return overload(*self.overload(arguments)[1])

        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(overload, fake, lib=_library)
        if self.definition.facts.autocast:
            _library.impl(name, autocast, "AutocastCUDA")
        if not written:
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
