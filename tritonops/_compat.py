"""Every private name of torch or Triton that the library uses, and why. tests/test_compat.py tries each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch._subclasses import functional_tensor
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from triton.runtime import driver

T = TypeVar("T")
ABSENT = "<no such attribute>"

# Every eager call asks these. Their public forms, where there are any, are Python wrappers at several times the cost.
any_autocast_enabled = torch._C._is_any_autocast_enabled
any_requires_grad = torch._C._any_requires_grad
dispatch_modes = torch._C._len_torch_dispatch_stack
in_functorch_transform = torch._C._are_functorch_transforms_active
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing

is_fx_tracing = _symbolic_trace.is_fx_symbolic_tracing  # torch.compiler.is_compiling() does not cover it

# `register_torch_dispatch` is public, but takes the class of the mode that the rule is for.
FunctionalTensorMode = functional_tensor.FunctionalTensorMode


def has_dual_level() -> bool:
    """Whether forward-mode AD is on. The public way is to unpack every tensor."""
    return forward_ad._current_level >= 0


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those for all modules. Hooks can be registered in public, but not listed."""
    everywhere = torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks
    return bool(everywhere or module._forward_hooks or module._forward_pre_hooks)


def attribute(module: Any, name: str) -> Any:
    """`getattr`, which reaches a parameter only after a failed lookup and so takes several times as long."""
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else getattr(module, name, ABSENT)


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Parameters and buffers. The public lists leave out those that are None, and second names."""
    return {**module._parameters, **module._buffers}


def submodules(module: torch.nn.Module) -> Collection[str]:
    """Their names, likewise."""
    return module._modules


def check_rank(norm: Any, input: torch.Tensor) -> None:
    """As torch's batch and instance norm modules do, with their own message."""
    norm._check_input_dim(input)


def unbatched_rank(instance_norm: Any) -> int:
    """Nothing public tells the 1d, 2d and 3d modules' subclasses apart."""
    return instance_norm._get_no_batch_dim()


def current_trace() -> Any:
    """An object that lives as long as Dynamo or export works on one graph, or None. Nothing public tells them apart."""
    return torch._guards.TracingContext.try_get()


def autocast_covers(op: str) -> bool:
    """Which of ATen's ops CUDA autocast treats specially depends on torch's version."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op, "AutocastCUDA"))


def without_autocast() -> AbstractContextManager[Any]:
    """For an autocast kernel to call its own op. `torch.autocast(enabled=False)` would be recorded by tracers."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA))


@functools.cache
def is_next_the_device(raw_keys: int) -> bool:
    """Whether nothing lies between autograd and an op's real kernel: no mode, subclass, tracer or lazy negation."""
    below = torch._C.DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_autograd_keyset
    return below.highestPriorityTypeId() in (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def runs_at_trace_time(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.assume_constant_result`, which imports all of Dynamo to set this one attribute."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def schema_of(overload: Any) -> torch.FunctionSchema:
    """An overload has no public way to name its arguments."""
    return overload._schema


# The rewrite reads graphs, whose targets and values are of types that torch does not export.
OpOverload = torch._ops.OpOverload
FakeTensor = torch._subclasses.FakeTensor
NN_BUILTINS = torch._C._nn  # what Dynamo records for `F.linear`, `F.gelu` and others
tree_leaves = torch.utils._pytree.tree_leaves


def example_of(number: Any) -> Any:
    """The value that a symbol had when it was traced, or None. Reading it in any public way adds a guard."""
    return number if isinstance(number, (int, float)) else number.node.hint


def as_dynamo_traces() -> AbstractContextManager[Any]:
    """For calls on fake tensors. Without it, some of ATen's ops ask the device, or fix symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher  # too slow to import up front

    return enable_python_dispatcher()


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def program_with(program: Any, module: torch.fx.GraphModule, signature: Any) -> Any:
    """An exported program with another graph. The constructor's arguments are private too, and change."""
    return program._update(module, signature)


def compiler_named(compiler: Any, mode: str | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """What `torch.compile` would call for this backend, mode and options, and its settings if it is Inductor."""
    if compiler != "inductor":
        return torch._TorchCompileWrapper(compiler, mode, options, None), {}
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    config = inductor.get_compiler_config()
    for hook in ("post_grad_custom_post_pass", "post_grad_custom_pre_pass"):
        if config.get(hook) is None:  # the user's own passes come first
            inductor.config[hook] = _any_layout_pass()
            break
    return inductor, config


@functools.cache
def _any_layout_pass() -> Any:
    """An Inductor pass after which our functional ops get their operands as they lie.

    Inductor copies an operand into the strides that it was traced with, unless the call has no record of them.
    """
    from torch._inductor.custom_graph_pass import CustomGraphPass  # too slow to import up front

    def forget_strides(self: Any, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if getattr(node.target, "namespace", None) == "tritonops" and not schema_of(node.target).is_mutable:
                node.meta.pop("eager_input_vals", None)

    return type("AnyLayout", (CustomGraphPass,), {"__call__": forget_strides, "uuid": lambda self: "tritonops-1"})()


def register_sharding(overload: Any, placements: Callable[..., Iterable[tuple[list[Any], list[Any]]]]) -> None:
    """DTensor's public decorator, with two faults mended.

    It leaves arguments such as `dims` out of the key of its cached decisions. And it gathers a dim that is shorter than
    the mesh, where torch's own norms leave each shard where it is.
    """
    from torch.distributed.tensor import DTensor, _dtensor_spec, _op_schema, experimental  # too slow to import up front
    from torch.distributed.tensor._ops.utils import generate_redistribute_costs

    experimental.register_sharding(overload)(lambda *fields: list(placements(*fields)))
    propagator = DTensor._op_dispatcher.sharding_propagator
    usual = propagator.op_strategy_funcs[overload]
    at = [argument.name for argument in schema_of(overload).arguments].index("input")

    def strategy(call: Any) -> Any:
        found: Any = usual(call)
        tensors = call.args_strategy
        fields = [a.strategies[0].output_spec if isinstance(a, _op_schema.OpStrategy) else a for a in call.args_schema]
        rules = {inputs[at]: (*results, *filter(None, inputs)) for results, inputs in placements(*fields)}
        if all(placement in rules for placement in fields[at].placements):
            columns = zip(*map(rules.get, fields[at].placements), strict=True)
            specs = [_dtensor_spec.DTensorSpec(fields[at].mesh, column) for column in columns]
            results, inputs = specs[: -len(tensors)], specs[-len(tensors) :]
            for spec, tensor in zip(inputs, tensors, strict=True):
                spec.tensor_meta = tensor.strategies[0].output_spec.tensor_meta
            costs = list(map(generate_redistribute_costs, tensors, inputs))
            found.strategies.append(_op_schema.OpSpec(tuple(results) if results[1:] else results[0], inputs, costs))
        return found

    propagator.register_op_strategy(overload, strategy, _op_schema.RuntimeSchemaInfo(static_argnum=1))


def inductor_benchmarker() -> Any:
    """What Inductor's autotuner measures with. The benchmark makes it take turns, for which there is no setting."""
    from torch._inductor.runtime.benchmarking import benchmarker  # too slow to import up front

    return benchmarker


def chosen_driver() -> Any:
    """Triton's active driver, or None. `driver.active` would start a GPU's, or raise where there is no GPU."""
    return driver._active


@functools.cache
def mend_interpreted_loops() -> None:
    """Triton 3.6 takes a loop's bound as `int` of an array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
