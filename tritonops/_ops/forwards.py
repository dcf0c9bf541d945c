"""The forward of each torch.nn norm and pooling module, on the kernels. Shared by `tritonops.nn` and `patch`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from .._compat.modules import attribute, check_rank, unbatched_rank
from .._integration.definition import Definition
from .._integration.operator import OPERATORS
from .layers import products  # noqa: F401  # importing these defines the ops that modules call
from .norm import norms, response, tracked  # noqa: F401
from .pool import adaptive, sliding, unpooling  # noqa: F401

TENSORS = ("running_mean", "running_var", "weight", "bias")  # all that torch's modules hand to an op
SWITCHES = ("affine", "num_features", "padding_mode", "track_running_stats")  # that decide a call, but are no argument

# Gives an op's function by its name, as `kernel` does. Each forward takes one, so that a caller can see its call.
Find = Callable[[str], Callable[..., Any]]


class OnKernels(nn.Module):
    """The base of `tritonops.nn`'s modules, which `patch` passes over."""


def kernel(name: str) -> Callable[..., Any]:
    return OPERATORS[name].function


def own_copy(forward: Any, cls: type) -> Any:
    """Dynamo counts recompiles by code object and notes sizes by its name, so classes must not share a `forward`."""
    code = forward.__code__.replace(co_name=f"{cls.__name__}_forward")
    copy = FunctionType(code, forward.__globals__, "forward", forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__, copy.__annotations__ = forward.__kwdefaults__, forward.__annotations__
    return copy


def by_signature(op: str, names: Sequence[str], find: Find, m: Any, input: Tensor, **fused: Any) -> Any:
    """Most of torch's modules keep each argument of their function in an attribute of the same name."""
    return find(op)(input, *[attribute(m, name) for name in names], **fused)


def batch_norm(find: Find, m: Any, input: Tensor, **fused: Any) -> Any:
    check_rank(m, input)
    mean, var, weight, bias = [attribute(m, name) for name in TENSORS]
    momentum = m.momentum or 0.0
    batches = m.num_batches_tracked if m.training and m.track_running_stats else None
    if m.training and not m.track_running_stats:
        mean = var = None
    elif batches is not None and m.momentum is None:  # a plain average over all batches so far
        momentum = 1 / (float(batches) + 1)
    training = m.training or (mean is None and var is None)
    result = find("batch_norm")(input, mean, var, weight, bias, training, momentum, m.eps, **fused)
    if batches is not None:  # only now: if the op refuses, PyTorch takes the call and counts it
        batches.add_(1)
    return result


def instance_norm(find: Find, m: Any, input: Tensor, **fused: Any) -> Any:
    check_rank(m, input)
    if input.dim() == unbatched_rank(m):
        result = instance_norm(find, m, input.unsqueeze(0), **fused)
        return tuple(part.squeeze(0) for part in result) if isinstance(result, tuple) else result.squeeze(0)
    if m.affine and input.shape[1] != m.num_features:
        raise ValueError(f"input must have num_features={m.num_features} channels, got shape {tuple(input.shape)}")
    own = m.training or not m.track_running_stats
    tensors = [attribute(m, name) for name in TENSORS]
    return find("instance_norm")(input, *tensors, own, m.momentum or 0.0, m.eps, **fused)


def max_unpool(op: str, find: Find, m: Any, input: Tensor, indices: Tensor, output_size: Any = None) -> Tensor:
    return find(op)(input, indices, m.kernel_size, m.stride, m.padding, output_size)


def _forward_of(definition: Definition) -> Callable[..., Any]:
    if "indices" in definition.names:
        return functools.partial(max_unpool, definition.name)
    return functools.partial(by_signature, definition.name, tuple(definition.positional[1:]))


_DEFINITIONS = [op.definition for op in OPERATORS.values()]
# By class: the op's name, and the forward.
FORWARDS: dict[type[nn.Module], tuple[str, Callable[..., Any]]] = {
    **{each.facts.module: (each.name, _forward_of(each)) for each in _DEFINITIONS if each.facts.module},
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), ("batch_norm", batch_norm)),
    **dict.fromkeys((nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), ("instance_norm", instance_norm)),
}
