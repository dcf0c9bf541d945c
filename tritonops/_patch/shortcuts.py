"""The hot path of a patched module: an eager call like an earlier one skips every check whose answer is known.

A call's key has all that the earlier checks saw of its tensors and of torch's modes. What can change under one key is
checked each time: the module's settings and the premises. A shortcut holds no tensor, so it keeps no weight alive.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn import Parameter

from .._compat.dispatch import any_autocast_enabled, any_requires_grad
from .._compat.modules import attribute, is_parametrized
from .._core.bounded import remember
from .._core.scopes import is_batch_invariant
from .._integration.operator import OPERATORS
from .._ops.forwards import Find, kernel
from . import tails
from .recipes import Recipe, Run, Variant

_LIMIT = 128  # for each module


class _Shortcut(NamedTuple):
    settings: Any
    run: Run  # the recipe, which works the op's arguments out anew
    launch: Callable[..., Any] | None  # in its place, where the whole call is one op on the key's own tensors


class _OpCall(NamedTuple):
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Shortcuts:
    """For one module. Its callers have made sure that nothing traces or intercepts the call."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.premises is not None
        self._recipe, self._names, self._premises_hold = recipe, recipe.tensors, recipe.premises.quick_check()
        settings = operator.attrgetter("training", *recipe.settings)
        has_tail = isinstance(recipe, Variant) and recipe.tail
        self._settings = (lambda module: (settings(module), tails.state(module))) if has_tail else settings
        gating = recipe.formula.gating if isinstance(recipe, Variant) else None
        self._gate_keyword = {gating.argument} if gating else set()
        self._by_key: dict[Hashable, _Shortcut] = {}

    def take(self, module: nn.Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's result, or None if it has to be checked in full."""
        if kwargs:
            if len(inputs) > 1 or kwargs.keys() != self._gate_keyword:
                return None
            inputs += tuple(kwargs.values())
        try:
            key, tensors = self._key(module, inputs)
            settings, run, launch = self._by_key[key]
            if self._settings(module) != settings or not self._premises_hold(module):
                return None
        except (KeyError, AttributeError, RuntimeError, ValueError):  # a new key, or a fault that the checks will name
            return None
        return run(kernel, module, *inputs) if launch is None else launch(*tensors)

    def add(self, module: nn.Module, inputs: Sequence[Tensor], run: Run) -> Any:
        """Makes a call that has passed every check, and remembers the way for the next like it."""
        calls: list[_OpCall] = []
        key, tensors = self._key(module, inputs)
        result = run(_noting(calls), module, *inputs)
        if key is not None:
            launch = _launcher(calls[0], tensors, result) if self._recipe.does_nothing_else(module) else None
            remember(self._by_key, key, _Shortcut(copy.deepcopy(self._settings(module)), run, launch), _LIMIT)
        return result

    def _key(self, module: nn.Module, inputs: Sequence[Any]) -> tuple[Hashable, list[Tensor]]:
        """It is None for a call that no shortcut may take."""
        if is_parametrized(module):  # reading such a weight can have side effects
            return None, []
        grad = is_grad_enabled()
        key: list[Any] = [grad, is_batch_invariant(), any_autocast_enabled() and _autocast()]
        tensors = [*inputs]
        for name in self._names:
            if (tensor := attribute(module, name)) is None:
                key.append(name)
            else:
                tensors.append(tensor)
        for tensor in tensors:
            if (type(tensor) is not Parameter and type(tensor) is not Tensor) or tensor.is_neg():
                return None, []
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        return None if grad and any_requires_grad(*tensors) else tuple(key), tensors


def _autocast() -> tuple[Any, ...]:
    return tuple([torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")])


def _noting(calls: list[_OpCall]) -> Find:
    def find(op: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            calls.append(_OpCall(op, args, kwargs, kernel(op)(*args, **kwargs)))
            return calls[-1].result

        return call

    return find


def _launcher(call: _OpCall, tensors: Sequence[Tensor], result: Any) -> Callable[..., Any] | None:
    """None unless the op was given only those tensors, a new `out` or views of them, and its result was not copied."""
    op, out = OPERATORS[call.op], call.kwargs.get("out")
    sources = [*tensors] if out is None else [*tensors, out]
    places = {tensor.data_ptr(): place for place, tensor in enumerate(sources)}
    given = [each for each in (*call.args, *call.kwargs.values()) if isinstance(each, Tensor)]
    if op.definition.facts.settings:  # it depends on global state, which a bound call does not read
        return None
    if len(places) < len(sources) or not all(each.data_ptr() in places for each in given):
        return None
    is_reshaped_pair = type(result) is tuple and any(map(_view, result, call.result))
    if _addresses(result) != _addresses(call.result) or is_reshaped_pair:
        return None
    # A list among the arguments is the module's own, and may be changed later.
    bound = op.bound([each if isinstance(each, Tensor) else copy.deepcopy(each) for each in call.args], call.kwargs)
    operands = [(place := places[each.data_ptr()], _view(each, sources[place])) for each in given]
    result_view = None if type(result) is tuple else _view(result, call.result)
    if bound is None or (operands == [(place, None) for place in range(len(tensors))] and not result_view):
        return bound
    layout = None if out is None else (out.shape, out.stride(), out.dtype)

    def launch(*tensors: Tensor) -> Any:
        if layout:
            tensors += (tensors[0].new_empty_strided(layout[0], layout[1], dtype=layout[2]),)
        result = bound(*[tensors[place].as_strided(*view) if view else tensors[place] for place, view in operands])
        return result.as_strided(*result_view) if result_view else result

    return launch


def _addresses(result: Tensor | tuple[Tensor, ...]) -> list[int]:
    return [each.data_ptr() for each in (result if isinstance(result, tuple) else (result,))]


def _view(view: Tensor, base: Tensor) -> tuple[torch.Size, tuple[int, ...]] | None:
    """The arguments of `as_strided` that make one of the other, or None if there is nothing to do."""
    return None if (view.shape, view.stride()) == (base.shape, base.stride()) else (view.shape, view.stride())
