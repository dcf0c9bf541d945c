"""Turns an op's definition into its public function.

A plain eager call goes straight to a cached runner. Tracing, tensor subclasses, modes and recorded gradients go
through the dispatcher, which comes back to the same cache.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import Any, ParamSpec, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .._compat.dispatch import (
    any_autocast_enabled,
    dispatch_modes,
    has_dual_level,
    is_function_mode_enabled,
    is_jit_tracing,
    runs_at_trace_time,
)
from .._core import target
from .._core.bounded import remember
from .._core.geometry import VECTOR_BYTES
from .._core.scopes import is_batch_invariant, scoped
from .._runtime.observers import listeners, observers, open_blocks
from .._runtime.planning import Arguments, Call, Runner, plans
from . import sharding
from .definition import Definition, Facts
from .registration import CustomOp, Dispatched

P = ParamSpec("P")

OPERATORS: dict[str, Operator] = {}

_PLAIN = frozenset((bool, str, torch.dtype, torch.Size))
_address = Tensor.data_ptr
_cached = plans.entries.get


def operator(facts: Facts) -> Callable[[Callable[P, Call]], Callable[P, Any]]:
    """Defines an op by a function that has its public signature, validates a call and returns its `Call`.

    `out`, `out_dtype` and the other destinations are handled here, not in that function.
    """

    def define(body: Callable[P, Call]) -> Callable[P, Any]:
        op = OPERATORS[body.__name__] = Operator(Definition(body, facts))
        return op.function

    return define


def facts_of(op: str) -> Facts:
    return OPERATORS[op].definition.facts


def ops_with(is_wanted: Callable[[Facts], object]) -> tuple[str, ...]:
    """Of those that are defined so far."""
    return tuple(op for op in OPERATORS if is_wanted(facts_of(op)))


class Operator:
    def __init__(self, definition: Definition) -> None:
        self.definition, self._settings = definition, definition.facts.settings
        self.custom_op = CustomOp(definition, self._run)

        run = self._run

        def function(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or dispatch_modes() or is_function_mode_enabled() or is_jit_tracing():
                return self._dispatch(args, kwargs)
            if has_dual_level():
                self._refuse_tangents((*args, *kwargs.values()))
            return run(args, kwargs, any_autocast_enabled() and _autocast_dtype(), is_grad_enabled())

        # Dynamo counts recompiles by code object, so each op gets its own.
        function.__code__ = function.__code__.replace(co_name=definition.name)
        self.function = cast(Any, functools.update_wrapper(function, definition.body))
        self.function.__module__ = "tritonops"
        self.function.__signature__ = definition.signature

    def bound(self, args: Sequence[Any], kwargs: Arguments) -> Callable[..., Any] | None:
        """A plain eager call as a function of its tensors alone, which builds no key. None where no kernel runs.

        The caller vouches that all else stays as it is now: shapes, strides, dtypes and devices, autocast and batch
        invariance, and that nothing traces, intercepts or records a gradient.
        """
        first = args[0] if args else kwargs[self.definition.names[0]]
        if not target.runs_kernels(first.device):
            return None
        count, names = len(args), list(kwargs)
        template = [... if isinstance(value, Tensor) else value for value in (*args, *kwargs.values())]
        runner: Runner | None = None
        generation = None

        def call(*tensors: Tensor) -> Any:
            nonlocal runner, generation
            addresses = [*map(_address, tensors)]
            is_aligned = gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
            if runner and is_aligned and generation == plans.generation and not open_blocks:
                return runner(tensors, addresses)
            given = iter(tensors)
            values = [next(given) if value is ... else value for value in template]
            positional, keywords = values[:count], dict(zip(names, values[count:], strict=True))
            mode, planned = any_autocast_enabled() and _autocast_dtype(), plans.generation
            result = self._run(positional, keywords, mode, False)
            if is_aligned:
                runner, generation = self._run(positional, keywords, mode, False, look_up=True), planned
            return result

        return call

    def _run(
        self, args: Sequence[Any], kwargs: Arguments, mode: Hashable, recording: bool, look_up: bool = False
    ) -> Any:
        """The hot path: every line costs about as much as a hundredth of the call.

        `mode` is the autocast state, or `Dispatched` where the dispatcher has dealt with that and with gradients.
        With `look_up` nothing runs, and the result is the cached runner or None.
        """
        key: list[Any] = [self, mode, is_batch_invariant(), self._settings and self._settings()]
        tensors, addresses, values = [], [], args
        if kwargs:
            key += kwargs
            values = (*args, *kwargs.values())
        try:
            for value in values:
                kind = type(value)
                if kind is int or value is None:
                    key.append(value)
                elif kind is Tensor or kind is Parameter:
                    if (recording and value.requires_grad) or value.is_neg():
                        runner = None
                        break
                    address = value.data_ptr()
                    # An index is quicker to hash than a device. It is -1 for meta tensors too, which have no address.
                    place = value.get_device() if address else value.device
                    key += (value.shape, value.stride(), value.dtype, place, address & 15)
                    tensors.append(value)
                    addresses.append(address)
                elif (kind is tuple or kind is list) and len(value) == 1 and type(value[0]) is int:
                    key += (tuple, value[0])
                elif kind in _PLAIN or (kind is float and value == value != 0):
                    key += (kind, value)  # 2 and 2.0 are equal keys, but not equally valid arguments
                else:
                    key.append(_frozen(value))
            else:
                runner = _cached(tuple(key))
        except (RuntimeError, TypeError):  # no storage, or no hash: the slow path can name the cause
            runner, key = None, []
        if look_up:
            return runner
        if runner is None or (open_blocks and listeners()):
            return self._run_slowly(args, kwargs, mode, tuple(key), tensors, addresses)
        return runner(tensors, addresses)

    def _run_slowly(
        self, args: Sequence[Any], kwargs: Arguments, mode: Hashable, key: tuple[Any, ...], tensors: list[Tensor],
        addresses: list[int],
    ) -> Any:  # fmt: skip
        definition = self.definition
        if isinstance(mode, Dispatched):
            kwargs = mode.decode(args)
            leading = (name for output in definition.outputs for name in (output.into, output.given) if name)
            given = dict.fromkeys(leading) | kwargs  # in the order of the fields, and so of `tensors`
        else:
            given = dict(zip(definition.positional, args, strict=False)) | kwargs
        given = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        if isinstance(mode, Dispatched):
            request = definition.bound_request(kwargs)
            request.returned = [view.slot for view in request.fresh]  # a custom op returns none of its arguments
            if request.call.updates:
                raise RuntimeError(
                    f"torch.ops.tritonops.{definition.name} is functional and cannot update "
                    f"{' and '.join(request.call.updates)}: call tritonops.{definition.name}"
                )
        elif len(tensors) < len(given) or any(tensor.is_meta for tensor in tensors):
            return self._dispatch(args, kwargs)
        else:
            request = definition.request(args, kwargs)
        for observer in listeners():
            observer.observe(request)
        if not target.runs_kernels(request.device):
            if request.device.type != "cpu":
                raise NotImplementedError(f"{definition.name}: there are no kernels for {request.device.type} tensors")
            return request.run_reference()
        for warm in [] if target.INTERPRETING else plans.warming[:1]:
            warm(request)
        if not key or len(tensors) < len(given):
            return request.run()
        runner = _cached(key)
        if runner is None:
            runner = request.runner(order=list(given))
            converted = {i: name for i, name in enumerate(given) if request.tensors[name] is not given[name]}
            if converted:
                runner = _casting(runner, {i: request.given[name].dtype for i, name in converted.items()})
            remember(plans.entries, key, runner, plans.limit)
        return runner(tensors, addresses)

    def _dispatch(self, args: Sequence[Any], kwargs: Arguments) -> Any:
        arguments = self.definition.bind(args, kwargs)
        if type(arguments[self.definition.names[0]]).__name__ == "DTensor":
            _register_sharding()
        self.definition.apply_autocast(arguments)
        if not is_dynamo_compiling() and not is_jit_tracing():
            self.definition.validate(arguments)  # the schema's own type errors would name neither cause nor value
        written = self.definition.destinations(arguments)
        if written and is_grad_enabled():
            for name, value in arguments.items():
                if isinstance(value, Tensor) and value.requires_grad:
                    raise RuntimeError(
                        f"{self.definition.name}: {written[0]}= cannot record a gradient, but {name} requires one. "
                        "Call it under torch.no_grad() or torch.inference_mode()."
                    )
        traced = self.definition.facts.traced
        op = functools.partial(traced, op=self.custom_op) if traced else self.custom_op
        # torch.jit.trace hides itself from the op that it records, so observers are shut out here.
        if torch.jit.is_tracing():
            with scoped(observers, None):
                return op(arguments)
        return op(arguments)

    def _refuse_tangents(self, values: Sequence[Any]) -> None:
        if any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values):
            raise NotImplementedError(f"tritonops.{self.definition.name} has no forward-mode derivative")


def _autocast_dtype() -> torch.dtype | bool:
    return torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")


@functools.cache
def _shard_all() -> None:
    for op in OPERATORS.values():
        sharding.register(op.custom_op)


@runs_at_trace_time
def _register_sharding() -> None:
    """At the first DTensor, since its module is slow to import. Dynamo runs this, and does not trace it."""
    _shard_all()


def _casting(runner: Runner, dtypes: dict[int, torch.dtype]) -> Runner:
    """For a call of which autocast converts some tensors first."""

    def run(tensors: Sequence[Tensor], addresses: list[Any]) -> Any:
        tensors = [tensor.to(dtypes[i]) if i in dtypes else tensor for i, tensor in enumerate(tensors)]
        return runner(tensors, [tensor.data_ptr() for tensor in tensors])

    return run


def _frozen(value: Any) -> Any:
    """Equal only for arguments that mean the same: NaN equals itself, and 0.0 is not -0.0."""
    if isinstance(value, (list, tuple)):
        return tuple([n if type(n) is int else _frozen(n) for n in value])
    return type(value), repr(value) if isinstance(value, numbers.Real) else value
