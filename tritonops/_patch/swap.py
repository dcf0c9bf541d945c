"""Swaps a module's class for a subclass whose `forward` follows a recipe.

The module stays the same object, so its parameters, hooks, keys and every reference to it stay as they were.
Pickles of patched models name `Patch` and `_new`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._compat.dispatch import in_functorch_transform, is_jit_tracing
from .._compat.modules import attribute, submodules
from .._ops.checks import FLOATS, surely
from .._ops.forwards import own_copy
from . import layouts
from .choice import Chooser
from .code import has_own_forward
from .fallback import RECORDING, is_exporting_onnx, needs_derivatives, warn_once
from .premises import Premises, Unverified
from .recipes import Recipe, Stock

_ATTRIBUTE = "_tritonops"
_SIMPLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # those that the probe tries
_PLAIN_TENSORS = (nn.Parameter, Tensor)
_REFUSALS = (TypeError, ValueError, IndexError, RuntimeError, ZeroDivisionError)
_for_loaded_modules = Chooser()


@dataclass
class Patch:
    recipe: Recipe
    warned: set[str]  # shared by a model's modules, so that each reason is given once
    dtypes: dict[Any, torch.dtype] = field(default_factory=dict)


def install(module: nn.Module, patch: Patch) -> None:
    _drop_bound_forward(module)
    vars(module)[_ATTRIBUTE] = patch
    module.__class__ = _subclass(type(module))


def remove(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)
    # A class that was put on top since, as `parametrize` does, stays. Without a recipe, ours passes calls on.
    if original := vars(type(module)).get("_unpatched"):
        _drop_bound_forward(module)
        module.__class__ = original


def _drop_bound_forward(module: nn.Module) -> None:
    """It would hide the `forward` of the module's next class."""
    if not has_own_forward(module):
        vars(module).pop("forward", None)


def _make_subclass(original: Any) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch = getattr(self, _ATTRIBUTE, None)
        traced = is_compiling()
        if patch is None or (traced and is_exporting_onnx()):
            return original.forward(self, *args, **kwargs)
        recipe, x = patch.recipe, args[0] if args else None
        if "parametrizations" in submodules(self):  # reading such a weight can have side effects
            reason: str | None = "it is parametrized"
        else:
            operands = [tensor for name in recipe.tensors if (tensor := attribute(self, name)) is not None]
            gates = [] if isinstance(recipe, Stock) else recipe.gates(args, kwargs)
            reason = (
                _obstacle(self, x, operands, traced)
                or _changed(self, recipe.premises)
                or _unfit(operands, traced)
                or recipe.obstacle(self, x, len(args) + len(kwargs) > 1 + len(gates), traced)
                or (_gate_obstacle(self, args[0], gates[0], traced) if gates else None)
            )
        if reason is None:
            try:
                if isinstance(recipe, Stock):
                    return recipe.run(self, *args, **kwargs)
                inputs = [args[0], *gates]
                return recipe.run(self, inputs, _result_dtype(self, inputs, operands, original, patch))
            except _REFUSALS as error:
                # An op's checks name the op, and come before it writes anything. A kernel's failure is not hidden.
                if not str(error).startswith(f"{recipe.op}: "):
                    raise
                reason = f"{recipe.op} does not take its arguments"
        warn_once(patch.warned, self, reason)
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not subclass:
            return original.__reduce_ex__(self, protocol)
        return _new, (original,), self.__getstate__()

    def restore(self: nn.Module, state: Any) -> None:
        original.__setstate__(self, state)
        patch = vars(self).get(_ATTRIBUTE)
        if patch is not None and patch.recipe.premises is None:
            with contextlib.suppress(Unverified):  # then its first call warns
                patch.recipe = _for_loaded_modules.recipe(self, original, patch.recipe.keep_channels_last)

    def prepare_for_script(self: nn.Module) -> nn.Module:
        if patch := vars(self).get(_ATTRIBUTE):
            warn_once(patch.warned, self, "TorchScript cannot compile a patched module; it has been unpatched")
        remove(self)
        return self

    ours = functools.wraps(original.forward)(own_copy(forward, original))
    vars(ours).update(__signature__=inspect.signature(original.forward), stands_in_for=original.forward)
    ours.__doc__ = inspect.getdoc(original.forward)
    ours.__name__ = "forward"  # by which a bound method is pickled
    # Libraries look layers up by their class's name, for instance to keep them in float32.
    members = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    members |= {"forward": ours, "__reduce_ex__": reduce, "__setstate__": restore, "_unpatched": original}
    subclass = type(original)(original.__name__, (original,), members | {"__prepare_scriptable__": prepare_for_script})
    return subclass


_subclass: Callable[[Any], type[nn.Module]] = functools.cache(_make_subclass)


def _new(original: type[nn.Module]) -> nn.Module:
    return object.__new__(_subclass(original))


def _obstacle(module: nn.Module, x: Any, operands: list[Any], traced: bool) -> str | None:
    """Why the kernels cannot stand in for this one call, whatever the recipe."""
    if not isinstance(x, Tensor):
        return "its input is not a tensor passed by position"
    if needs_derivatives(module, x, *operands):
        return RECORDING
    if x.dtype not in FLOATS or x.is_nested or x.layout != torch.strided:
        return "its input is not a dense floating-point tensor"
    if surely(x.numel() == 0) if traced else x.numel() == 0:
        return "its input is empty"
    if not x.is_cuda and not x.is_meta:
        if not x.is_cpu:
            return "there are no kernels for its device"
        if torch.is_autocast_enabled("cpu"):
            return "the kernels follow only CUDA's autocast"
    if not traced and (type(x) is not Tensor or is_jit_tracing()):
        return "it is being traced, or its input is a tensor subclass"
    return "it runs inside a torch.func transform" if in_functorch_transform() else None


def _gate_obstacle(module: nn.Module, x: Tensor, gate: Any, traced: bool) -> str | None:
    if not isinstance(gate, Tensor):
        return "it was given no gate"
    if reason := _obstacle(module, gate, [], traced):
        return reason
    if gate.dim() != x.dim() or not all(surely(gate.shape[d] == x.shape[d]) for d in range(x.dim())):
        return "its gate has another shape than its input"
    if not layouts.is_row_major(x) or not layouts.is_row_major(gate):
        return "the strides of its own result cannot be foreseen for a permuted input or gate"
    return None


def _changed(module: nn.Module, premises: Premises | None) -> str | None:
    if premises is None:
        return "it could not be verified again when it was loaded"
    name = premises.broken(module)
    return None if name is None else f"{name} has changed since it was patched; patch the model again"


def _unfit(operands: list[Any], traced: bool) -> str | None:
    """The op would refuse most of these itself, but under Dynamo that could not be caught."""
    for tensor in operands:
        # Export stands fake tensors in for the parameters, where Dynamo answers for the real ones.
        plain = type(tensor) in _PLAIN_TENSORS or (traced and not is_dynamo_compiling())
        if not plain or tensor.dtype not in FLOATS or tensor.layout != torch.strided:
            return "its parameters are not plain, dense tensors of float16, bfloat16, float32 or float64"
    return None


def _result_dtype(
    module: nn.Module, inputs: list[Tensor], operands: list[Tensor], original: type[nn.Module], patch: Patch
) -> torch.dtype:
    """Variants disagree on how mixed dtypes promote, so the original forward is asked, with an empty batch."""
    x, dtypes = inputs[0], [tensor.dtype for tensor in (*inputs[1:], *operands)]
    autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    if not autocast and x.dtype in _SIMPLE_DTYPES and dtypes == [x.dtype] * len(dtypes):
        return x.dtype

    def ask() -> torch.dtype:
        empty = [torch.empty((0, *x.shape[1:]), dtype=each.dtype, device=x.device) for each in inputs]
        return original.forward(module, *empty).dtype

    if is_compiling():  # the empty call is dead code, which the compiler drops
        return ask()
    key = (x.dtype, x.is_cuda, autocast and torch.get_autocast_dtype("cuda"), *dtypes)
    if key not in patch.dtypes:
        patch.dtypes[key] = ask()
    return patch.dtypes[key]
