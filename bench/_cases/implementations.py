"""The implementations that run a workload. Each is a function of the workload's arguments, by name."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from triton import knobs

import tritonops
from tritonops._compat.inductor import freezing
from tritonops._integration.operator import OPERATORS
from tritonops._runtime.planning import Arguments
from tritonops._tuning.workloads import TensorSpec, Workload

from .._results.records import COMPILE, EAGER, FLAGGEMS, FREEZING, LABELS, LIGER, MAX_AUTOTUNE, OURS, RIVALS, UNTUNED
from . import servers
from .eager import Formula, NotApplicable, formula

# Without Inductor's own CUDA graphs, because everything here is replayed from one.
COMPILE_MODES = {COMPILE: "default", **dict.fromkeys((MAX_AUTOTUNE, FREEZING), "max-autotune-no-cudagraphs")}
PACKAGES = {LIGER: "liger_kernel", FLAGGEMS: "flag_gems"}
_PARAMETERS = ("weight", "bias", "norm_mean", "norm_var", "norm_weight", "norm_bias")

# FlagGems' name for what it puts in place of each op.
_GEMS = {op: op for op in ("layer_norm", "rms_norm", "group_norm", "batch_norm", "avg_pool2d", "softmax")}
_GEMS |= {"max_pool2d": "max_pool2d_with_indices", "channel_layer_norm": "layer_norm"}


def installed() -> list[str]:
    packages = PACKAGES | servers.PACKAGES
    return [name for name in RIVALS if name not in packages or importlib.util.find_spec(packages[name])]


def has_a_norm(workload: Workload) -> bool:
    """Whether it is a layer that takes in a norm or a pool."""
    is_layer = workload.op in ("linear", "conv2d")
    return is_layer and any(name.startswith(("norm_", "pre_", "return_")) for name in workload.args)


def build(name: str, workload: Workload) -> Formula:
    """To be called inside `active`. Raises `NotApplicable` for an op that the rival does not have."""
    if name == OURS:
        return getattr(tritonops, workload.op)
    if name == UNTUNED:
        return _untuned(workload)
    if name == LIGER:
        return _liger(workload)
    if name == FREEZING:
        return _frozen(workload)
    if name in servers.PACKAGES:
        return servers.build(name, workload)
    if name == FLAGGEMS and workload.op not in _GEMS:
        raise NotApplicable(f"FlagGems has no {workload.op}")
    eager = formula(workload.op, workload.args)
    return eager if name in (EAGER, FLAGGEMS) else compiled(eager, COMPILE_MODES[name])


def arguments_for(name: str, workload: Workload, arguments: Arguments) -> Arguments:
    """What the function from `build` takes: `arguments` themselves, or others with at least their names."""
    return servers.own_arguments(workload, arguments) if name in servers.PACKAGES else arguments


@contextlib.contextmanager
def active(name: str, workload: Workload) -> Iterator[None]:
    """FlagGems works by replacing ATen's kernels, which it must do only while it is the one being run."""
    if name != FLAGGEMS:
        yield
        return
    gems = importlib.import_module(PACKAGES[FLAGGEMS])
    with gems.use_gems(include=[_GEMS[workload.op]]):
        if not gems.all_registered_ops():
            raise NotApplicable(f"this version of FlagGems has no {workload.op}")
        yield


@contextlib.contextmanager
def requiring_own_kernels(name: str) -> Iterator[None]:
    """Raises `NotApplicable` unless the rival's package launches a Triton kernel in the block.

    PyTorch sends some calls past the op that a rival replaces, such as a float32 batch norm to cuDNN.
    """
    if name not in PACKAGES:
        yield
        return
    launchers: set[str] = set()

    def note(_: object) -> None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        launchers.update(module.partition(".")[0] for module in modules)

    knobs.runtime.launch_enter_hook.add(note)
    try:
        yield
    finally:
        knobs.runtime.launch_enter_hook.remove(note)
    if PACKAGES[name] not in launchers:
        raise NotApplicable(f"none of {LABELS[name]}'s kernels ran: the call went to PyTorch's own")


def compiled(function: Formula, mode: str) -> Formula:
    """Static shapes, one graph or an error, and a code object of its own, which is what Dynamo counts recompiles by."""

    def call(**arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise NotApplicable("torch.compile is switched off, and would run eager PyTorch")
        return function(**arguments)

    fresh = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(fresh, mode=mode, fullgraph=True, dynamic=False)


class _Layer(torch.nn.Module):
    """Holds a layer's parameters, since Inductor freezes only those of a module."""

    def __init__(self, function: Formula, parameters: dict[str, Tensor]) -> None:
        super().__init__()
        self.function, self.held = function, torch.nn.ParameterDict(parameters).requires_grad_(False)

    def forward(self, **arguments: Any) -> Any:
        return self.function(**arguments, **dict(self.held.items()))


def _frozen(workload: Workload) -> Formula:
    """It keeps the first call's parameters. Later calls bring copies of them."""
    if not has_a_norm(workload):
        raise NotApplicable("freezing concerns only layers with a norm")
    names = [name for name in workload.args if name in _PARAMETERS]
    function: Formula | None = None

    def call(**arguments: Any) -> Any:
        nonlocal function
        parameters = {name: arguments.pop(name) for name in names}
        if function is not None:
            return function(**arguments)
        function = compiled(_Layer(formula(workload.op, workload.args), parameters), COMPILE_MODES[FREEZING])
        with freezing():
            return function(**arguments)

    return call


def _untuned(workload: Workload) -> Formula:
    runner: Callable[..., Any] | None = None

    def call(**arguments: Any) -> Any:
        nonlocal runner
        if runner is None:
            request = OPERATORS[workload.op].definition.request((), arguments)
            runner = request.runner(request.candidates()[0], order=names)
        tensors = [arguments[name] for name in names]
        return runner(tensors, [tensor.data_ptr() for tensor in tensors])

    names = list(workload.request().given)
    return call


def _liger(workload: Workload) -> Formula:
    op, args, input = workload.op, workload.args, workload.input
    rows = len(args.get("normalized_shape", ())) == 1
    affine = args.get("weight") and args.get("bias")

    def kernel(module: str, function: str) -> Formula:
        return getattr(importlib.import_module(f"{PACKAGES[LIGER]}.ops.{module}"), function).apply

    if op == "layer_norm" and rows and affine:
        layer = kernel("layer_norm", "LigerLayerNormFunction")
        return formula(op, args, lambda input, weight, bias, eps=1e-5, **_: layer(input, weight, bias, eps))
    if op == "group_norm" and affine:
        group = kernel("group_norm", "LigerGroupNormFunction")

        def group_norm(input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
            return group(input, weight, bias, input.shape[1], num_groups, eps)

        return formula(op, args, group_norm)
    if op == "softmax" and args.keys() == {"dim"} and args["dim"] in (-1, len(input.shape) - 1):
        softmax = kernel("softmax", "LigerSoftmaxFunction")
        return lambda input, dim: softmax(input)
    if op != "rms_norm" or not rows or not args.get("weight"):
        raise NotApplicable(f"Liger has no {op} with these arguments")
    # "gemma" scales in float32 and rounds once, as PyTorch does.
    options = (args.get("eps") or torch.finfo(torch.float32).eps, args.get("weight_offset", 0.0), "gemma", False)
    residual = args.get("pre_add")
    only_adds = args.keys() <= {"normalized_shape", "weight", "eps", "weight_offset", "pre_add", "return_sum"}
    if (
        only_adds
        and isinstance(residual, TensorSpec)
        and (residual.shape, residual.dtype) == (input.shape, input.dtype)
    ):
        fused = kernel("fused_add_rms_norm", "LigerFusedAddRMSNormFunction")
        wanted = slice(None) if args.get("return_sum") else 0
        return lambda input, pre_add, weight, **_: fused(input, pre_add, weight, *options)[wanted]
    rms = kernel("rms_norm", "LigerRMSNormFunction")
    return formula(op, args, lambda input, weight, **_: rms(input, weight, *options))
