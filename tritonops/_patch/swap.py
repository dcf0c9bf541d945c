"""Swaps a module's class for a subclass whose `forward` follows a recipe.

The module stays the same object, so its parameters, hooks, keys and every reference to it stay as they were.
Pickles of patched models name `Patch` and `_new`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._compat.dispatch import (
    dispatch_modes,
    has_dual_level,
    in_functorch_transform,
    is_function_mode_enabled,
    is_jit_tracing,
)
from .._core.scopes import is_batch_invariant
from .._integration.definition import REFUSALS
from .._ops.forwards import kernel, own_copy
from .._runtime.planning import plans
from . import calls
from .choice import Chooser
from .fallback import is_exporting_onnx, warn_once
from .proof.code import has_own_forward
from .proof.premises import Unverified
from .recipes import Recipe
from .sentences import Sentences
from .shortcuts import Shortcuts

_ATTRIBUTE = "_tritonops"
_NO_INPUT = object()  # it was passed by keyword, if at all
_for_loaded_modules = Chooser()


@dataclass
class Patch:
    recipe: Recipe | Sentences
    warned: set[str]  # shared by a model's modules, so that each reason is given once
    threshold: int = 0  # an eager call on a GPU is left to PyTorch if its input has fewer elements
    shortcuts: Shortcuts | None = None  # from the first call that the kernels take

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"shortcuts": None}


def _is_intercepted() -> bool:
    """Whether a tracer, a mode or a transform sees an eager call."""
    is_traced = dispatch_modes() or is_function_mode_enabled() or is_jit_tracing()
    return bool(is_traced or in_functorch_transform() or has_dual_level())


def _checked_call(
    module: nn.Module, original: type[nn.Module], patch: Patch | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if patch is None or is_exporting_onnx():
        return original.forward(module, *args, **kwargs)
    recipe, traced = patch.recipe, is_compiling()
    prepared = calls.prepare(recipe, module, args, kwargs, traced)
    if not isinstance(prepared, str):
        run, inputs, keywords = prepared
        try:
            if traced or keywords or isinstance(recipe, Sentences) or _is_intercepted():
                return run(kernel, module, *inputs, **keywords)
            patch.shortcuts = patch.shortcuts or Shortcuts(recipe)
            return patch.shortcuts.add(module, inputs, run)
        except REFUSALS as error:
            # An op's checks name the op, and come before it writes anything. A kernel's failure is not hidden.
            if not str(error).startswith(f"{recipe.op}: "):
                raise
            prepared = f"{recipe.op} does not take its arguments"
    warn_once(patch.warned, module, prepared)
    return original.forward(module, *args, **kwargs)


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
    def forward(self: Any, x: Any = _NO_INPUT, /, *args: Any, **kwargs: Any) -> Any:
        """The hot path. A call that is left to PyTorch for its size has to cost next to nothing here."""
        patch = self._tritonops
        # Tracers other than Dynamo pass a tensor subclass or set a dispatch mode.
        if not is_dynamo_compiling() and type(x) is Tensor and patch is not None and not dispatch_modes():
            if x.numel() < patch.threshold and x.is_cuda and not (is_batch_invariant() or plans.warming):
                return original.forward(self, x, *args, **kwargs) if args or kwargs else original.forward(self, x)
            if patch.shortcuts and not _is_intercepted():
                if (result := patch.shortcuts.take(self, (x, *args), kwargs)) is not None:
                    return result
        return _checked_call(self, original, patch, () if x is _NO_INPUT else (x, *args), kwargs)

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
    members |= {"__prepare_scriptable__": prepare_for_script, _ATTRIBUTE: None}
    subclass = type(original)(original.__name__, (original,), members)
    return subclass


_subclass: Callable[[Any], type[nn.Module]] = functools.cache(_make_subclass)


def _new(original: type[nn.Module]) -> nn.Module:
    return object.__new__(_subclass(original))
