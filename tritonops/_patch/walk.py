"""`patch` and `unpatch`: decides for each module of a model whether the kernels can stand in for it."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._core.report import Entry, Report
from .._ops.forwards import FORWARDS
from ..nn import _OnKernels
from . import probe, swap
from .probe import Unverified
from .recipes import Stock, Variant

_LAYERS = (nn.Linear, nn.Conv2d)
_NORM_NAME = re.compile(r"Norm(?!al[A-Z]|al$)|GRN")
_POOL_NAME = re.compile(r"Pool(?!er)")
# With `forward`, the methods by which a subclass can change what torch's modules compute.
_METHODS = ("forward", "_apply_instance_norm", "_handle_no_batch_input", "_conv_forward")
_BYPASSING = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


def patch(model: nn.Module, *, keep_channels_last: bool = False, layers: bool = False) -> Report:
    """Moves the norm and pooling modules of `model` onto the kernels, in place. Reports what it swapped and left.

    Results keep the dtypes and strides that torch gave. `keep_channels_last` lets group and instance norm keep a
    channels-last layout instead, which saves a copy. `layers` also swaps `nn.Linear` and `nn.Conv2d`.
    """
    unpatch(model)
    report = Report()
    warned: set[str] = set()
    verdicts: dict[Any, Variant | Unverified] = {}
    bypassed = {
        child: parent for parent in model.modules() if isinstance(parent, _BYPASSING) for child in parent.children()
    }
    for name, module in model.named_modules():
        if not _concerns(module, layers):
            continue
        kind = type(module).__name__
        try:
            if module in bypassed:
                raise Unverified(f"{type(bypassed[module]).__name__} can use its weights without calling it")
            recipe = _recipe(module, keep_channels_last, verdicts)
        except Unverified as reason:
            report.left.append(Entry(name, kind, str(reason)))
        else:
            swap.install(module, swap.Patch(recipe, warned))
            report.swapped.append(Entry(name, kind, recipe.describe(module)))
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every module that `patch` swapped its own class back."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    for module in model.modules():
        swap.remove(module)


def _name(module: nn.Module) -> str:
    return module.original_name if isinstance(module, torch.jit.RecursiveScriptModule) else type(module).__name__


def _concerns(module: nn.Module, layers: bool) -> bool:
    if isinstance(module, _OnKernels):
        return False
    if isinstance(module, _LAYERS):
        return layers
    if isinstance(module, tuple(FORWARDS)):
        return True
    # A module that only holds others, such as Conv2dNormActivation, is dealt with through them.
    is_leaf = all(name in ("drop", "act") for name, _ in module.named_children())
    return is_leaf and bool(_NORM_NAME.search(_name(module)) or _POOL_NAME.search(_name(module)))


def _recipe(module: nn.Module, keep_channels_last: bool, verdicts: dict[Any, Variant | Unverified]) -> Stock | Variant:
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        raise Unverified("it is TorchScript")
    if isinstance(module, LazyModuleMixin):
        raise Unverified("it is lazy and has not run yet")
    if is_parametrized(module):
        raise Unverified("it is parametrized")
    if "forward" in vars(module):
        raise Unverified("its forward was replaced on the instance")
    if any(type(parameter) is not nn.Parameter for parameter in module.parameters()):
        raise Unverified("its parameters are tensor subclasses")
    if isinstance(module, nn.Conv2d) and module.padding_mode != "zeros":
        raise Unverified(f"its padding_mode is {module.padding_mode}")
    for base, (op, _) in FORWARDS.items():
        if isinstance(module, base) and all(getattr(cls, m, None) is getattr(base, m, None) for m in _METHODS):
            return Stock(op, keep_channels_last)
    if isinstance(module, _LAYERS) or _POOL_NAME.search(cls.__name__):
        raise Unverified("it has a forward of its own")
    key = (cls, probe.fingerprint(module))
    if key not in verdicts:
        try:
            verdicts[key] = probe.identify(module, keep_channels_last)
        except Unverified as reason:
            verdicts[key] = reason
    if isinstance(verdict := verdicts[key], Unverified):
        raise verdict
    return verdict
