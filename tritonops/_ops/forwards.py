"""The forward of each torch.nn norm and pooling module, on the kernels. Shared by `tritonops.nn` and `patch`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from .._integration.operator import OPERATORS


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


def layer_norm(m: Any, input: Tensor, **fused: Any) -> Tensor:
    return kernel("layer_norm")(input, m.normalized_shape, m.weight, m.bias, m.eps, **fused)


def rms_norm(m: Any, input: Tensor, **fused: Any) -> Tensor:
    return kernel("rms_norm")(input, m.normalized_shape, m.weight, m.eps, **fused)


def group_norm(m: Any, input: Tensor, **fused: Any) -> Tensor:
    return kernel("group_norm")(input, m.num_groups, m.weight, m.bias, m.eps, **fused)


def batch_norm(m: Any, input: Tensor, **fused: Any) -> Tensor:
    m._check_input_dim(input)
    mean, var, momentum = m.running_mean, m.running_var, m.momentum or 0.0
    batches = m.num_batches_tracked if m.training and m.track_running_stats else None
    if m.training and not m.track_running_stats:
        mean = var = None
    elif batches is not None and m.momentum is None:  # a plain average over all batches so far
        momentum = 1 / (float(batches) + 1)
    training = m.training or (mean is None and var is None)
    result = kernel("batch_norm")(input, mean, var, m.weight, m.bias, training, momentum, m.eps, **fused)
    if batches is not None:  # only now: if the op refuses, PyTorch takes the call and counts it
        batches.add_(1)
    return result


def instance_norm(m: Any, input: Tensor, **fused: Any) -> Tensor:
    m._check_input_dim(input)
    if input.dim() == m._get_no_batch_dim():
        return instance_norm(m, input.unsqueeze(0), **fused).squeeze(0)
    if m.affine and input.shape[1] != m.num_features:
        raise ValueError(f"input must have num_features={m.num_features} channels, got shape {tuple(input.shape)}")
    own = m.training or not m.track_running_stats
    statistics = (m.running_mean, m.running_var)
    return kernel("instance_norm")(input, *statistics, m.weight, m.bias, own, m.momentum or 0.0, m.eps, **fused)


def local_response_norm(m: Any, input: Tensor) -> Tensor:
    return kernel("local_response_norm")(input, m.size, m.alpha, m.beta, m.k)


def max_pool(op: str, m: Any, input: Tensor, **fused: Any) -> Any:
    flags = {"ceil_mode": m.ceil_mode, "return_indices": m.return_indices}
    return kernel(op)(input, m.kernel_size, m.stride, m.padding, m.dilation, **flags, **fused)


def avg_pool(op: str, m: Any, input: Tensor, **fused: Any) -> Tensor:
    divisor = () if op == "avg_pool1d" else (m.divisor_override,)
    return kernel(op)(input, m.kernel_size, m.stride, m.padding, m.ceil_mode, m.count_include_pad, *divisor, **fused)


def adaptive_max_pool(op: str, m: Any, input: Tensor, **fused: Any) -> Any:
    return kernel(op)(input, m.output_size, m.return_indices, **fused)


def adaptive_avg_pool(op: str, m: Any, input: Tensor, **fused: Any) -> Tensor:
    return kernel(op)(input, m.output_size, **fused)


def lp_pool(op: str, m: Any, input: Tensor) -> Tensor:
    return kernel(op)(input, float(m.norm_type), m.kernel_size, m.stride, m.ceil_mode)


def max_unpool(op: str, m: Any, input: Tensor, indices: Tensor, output_size: Any = None) -> Tensor:
    return kernel(op)(input, indices, m.kernel_size, m.stride, m.padding, output_size)


def linear(m: Any, input: Tensor) -> Tensor:
    return kernel("linear")(input, m.weight, m.bias)


def conv2d(m: Any, input: Tensor) -> Tensor:
    return kernel("conv2d")(input, m.weight, m.bias, m.stride, m.padding, m.dilation, m.groups)


# By class: the op's name, and the forward.
FORWARDS: dict[type[nn.Module], tuple[str, Callable[..., Any]]] = {
    nn.LayerNorm: ("layer_norm", layer_norm),
    nn.RMSNorm: ("rms_norm", rms_norm),
    nn.GroupNorm: ("group_norm", group_norm),
    nn.LocalResponseNorm: ("local_response_norm", local_response_norm),
    nn.Linear: ("linear", linear),
    nn.Conv2d: ("conv2d", conv2d),
}
_POOLS: dict[str, Callable[..., Any]] = {
    "MaxPool": max_pool,
    "AvgPool": avg_pool,
    "AdaptiveMaxPool": adaptive_max_pool,
    "AdaptiveAvgPool": adaptive_avg_pool,
    "LPPool": lp_pool,
    "MaxUnpool": max_unpool,
}
for _rank in ("1d", "2d", "3d"):
    FORWARDS[getattr(nn, f"BatchNorm{_rank}")] = ("batch_norm", batch_norm)
    FORWARDS[getattr(nn, f"InstanceNorm{_rank}")] = ("instance_norm", instance_norm)
    for _name, _forward in _POOLS.items():
        _op = _forward.__name__ + _rank
        FORWARDS[getattr(nn, _name + _rank)] = (_op, functools.partial(_forward, _op))
