"""`patch` and `unpatch`: decides for each module of a model whether the kernels can stand in for it."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Literal

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._core.report import Entry, Report
from .._integration.operator import OPERATORS
from .._ops.forwards import FORWARDS, OnKernels
from . import swap
from .choice import LAYERS, POOL_NAME, Chooser
from .proof.code import has_own_forward
from .proof.premises import Unverified
from .sentences import Sentences, pooling_class
from .thresholds import threshold

_NORM_NAME = re.compile(r"Norm(?!al[A-Z]|al$)|_norm$|GRN")
_BYPASSING = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


def patch(
    model: nn.Module, *, keep_channels_last: bool = False, layers: bool = False, skip: Collection[str] = (),
    replace: Literal["gains", "all"] = "gains",
) -> Report:  # fmt: skip
    """Moves the norm and pooling modules of `model` onto the kernels, in place. Reports what it swapped and left.

    Results keep the dtypes and strides that torch gave. `keep_channels_last` lets group and instance norm keep a
    channels-last layout instead, which saves a copy. `layers` also swaps `nn.Linear` and `nn.Conv2d`. `skip` names
    ops, such as "batch_norm", whose modules are left alone.

    With `replace="gains"`, an eager call on a GPU runs PyTorch's own `forward` at sizes where that is the faster. The
    report has the thresholds. With "all" the kernels take every size.
    """
    if replace not in ("gains", "all"):
        raise ValueError(f"replace must be 'gains' or 'all', got {replace!r}")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped - OPERATORS.keys():
        raise ValueError(f"skip must name ops of tritonops, such as 'batch_norm', got {min(map(repr, unknown))}")
    unpatch(model)
    report, chooser = Report(), Chooser()
    warned: set[str] = set()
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
            _require_ordinary(module)
            recipe = chooser.recipe(module, type(module), keep_channels_last)
            if recipe.op in skipped:
                raise Unverified(f"skip names {recipe.op}")
        except Unverified as reason:
            report.left.append(Entry(name, kind, str(reason)))
        else:
            least = threshold(recipe) if replace == "gains" and not isinstance(recipe, Sentences) else 0
            swap.install(module, swap.Patch(recipe, warned, least))
            if least and torch.cuda.is_available():
                report.thresholds[name] = least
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
    if isinstance(module, OnKernels):
        return False
    if isinstance(module, LAYERS):
        return layers
    if isinstance(module, tuple(FORWARDS)) or pooling_class(type(module)):
        return True
    # A module that only holds others, such as Conv2dNormActivation, is dealt with through them.
    is_leaf = all(name in ("drop", "act") for name, _ in module.named_children())
    return is_leaf and bool(_NORM_NAME.search(_name(module)) or POOL_NAME.search(_name(module)))


def _require_ordinary(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise Unverified("it is TorchScript")
    if isinstance(module, LazyModuleMixin):
        raise Unverified("it is lazy and has not run yet")
    if is_parametrized(module):
        raise Unverified("it is parametrized")
    if has_own_forward(module):
        raise Unverified("its forward was replaced on the instance")
    if any(type(parameter) is not nn.Parameter for parameter in module.parameters()):
        raise Unverified("its parameters are tensor subclasses")
    if isinstance(module, nn.Conv2d) and module.padding_mode != "zeros":
        raise Unverified(f"its padding_mode is {module.padding_mode}")
