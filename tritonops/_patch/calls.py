"""Checks in full whether the kernels can take one call of a patched module. Dynamo traces this."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._compat.dispatch import in_functorch_transform, is_jit_tracing
from .._compat.modules import attribute, is_parametrized
from .._integration.schema import FLOATS
from .._ops.checks import surely
from . import layouts
from .fallback import RECORDING, needs_derivatives
from .proof.premises import Premises
from .recipes import Recipe, Run, Stock
from .sentences import Sentences

_PLAIN_TENSORS = (nn.Parameter, Tensor)


def prepare(
    recipe: Recipe | Sentences, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], traced: bool
) -> tuple[Run, tuple[Any, ...], dict[str, Any]] | str:
    """The function that makes the call and its arguments, or else why PyTorch has to."""
    if is_parametrized(module):  # reading such a weight can have side effects
        return "it is parametrized"
    if isinstance(recipe, Sentences):
        if len(args) != 1 or not isinstance(args[0], Mapping):
            return "its features are not passed by position"
        reason = _obstacle(module, args[0].get("token_embeddings"), [], traced) or _changed(module, recipe.premises)
        return reason or recipe.obstacle(module, args[0]) or (recipe.run, args, kwargs)
    x, gates = args[0] if args else None, [] if isinstance(recipe, Stock) else recipe.gates(args, kwargs)
    operands = [tensor for name in recipe.tensors if (tensor := attribute(module, name)) is not None]
    reason = (
        _obstacle(module, x, operands, traced)
        or _changed(module, recipe.premises)
        or _unfit(operands, traced)
        or recipe.obstacle(module, args[0], len(args) + len(kwargs) > 1 + len(gates), traced)
        or (_gate_obstacle(module, args[0], gates[0], traced) if gates else None)
    )
    if reason is not None:
        return reason
    if isinstance(recipe, Stock):
        return recipe.run, args, kwargs
    inputs = (args[0], *gates)
    verdict = recipe.verdict(module, inputs, traced)
    return verdict.refusal or (functools.partial(recipe.run, verdict), inputs, {})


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
