"""Autotuned Triton kernels for fused normalization and pooling. The names here are the public interface."""

from . import distributed, nn
from ._core import release as _release
from ._core.scopes import batch_invariant
from ._enable.switch import disable, enable
from ._fusion import Backend, backend, rewrite
from ._inductor.state import on_call as _on_call
from ._integration import functionalization as _functionalization
from ._integration.plans import plan
from ._integration.registration import trace_hooks as _trace_hooks
from ._ops.layers.elementwise import activate, add, mul, softmax
from ._ops.layers.products import conv2d, linear, matmul
from ._ops.norm.norms import (
    channel_layer_norm,
    group_norm,
    layer_norm,
    mean_variance_norm,
    moments,
    rms_norm,
    standardize,
)
from ._ops.norm.quantized import quantized_layer_norm, quantized_rms_norm
from ._ops.norm.response import global_response_norm, local_response_norm, normalize
from ._ops.norm.serving import gated_rms_norm, rotary_rms_norm
from ._ops.norm.tracked import batch_norm, fold_batch_norm, instance_norm
from ._ops.pool.adaptive import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from ._ops.pool.sequences import sequence_pool
from ._ops.pool.sliding import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from ._ops.pool.unpooling import max_unpool1d, max_unpool2d, max_unpool3d
from ._patch.walk import patch, unpatch
from ._tuning.blocks import record, tuning, warm_up

_functionalization.register()
_trace_hooks.append(_on_call)

__version__ = _release.VERSION

__all__ = [
    "Backend",
    "activate",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "add",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "backend",
    "batch_invariant",
    "batch_norm",
    "channel_layer_norm",
    "conv2d",
    "disable",
    "distributed",
    "enable",
    "fold_batch_norm",
    "gated_rms_norm",
    "global_response_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear",
    "local_response_norm",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "mean_variance_norm",
    "moments",
    "mul",
    "nn",
    "normalize",
    "patch",
    "plan",
    "quantized_layer_norm",
    "quantized_rms_norm",
    "record",
    "rewrite",
    "rms_norm",
    "rotary_rms_norm",
    "sequence_pool",
    "softmax",
    "standardize",
    "tuning",
    "unpatch",
    "warm_up",
]
