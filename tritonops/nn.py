"""torch.nn's norm and pooling modules on the kernels, and four that torch lacks.

Each takes its base class's arguments plus `activation=`, and has the same `state_dict`. Its `forward` takes the fused
operands of its op by keyword. While autograd is recording for a module it uses PyTorch, and warns once.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._core.fused import AFTER, BEFORE, Activation, parse_activation
from ._core.geometry import accumulator
from ._integration.operator import OPERATORS
from ._integration.schema import Ints
from ._ops.checks import dimensions
from ._ops.forwards import FORWARDS, OnKernels, kernel, own_copy
from ._patch.fallback import RECORDING, is_exporting_onnx, needs_derivatives, warn_once
from ._reference import norms as reference
from ._reference.fused import activate, epilogue, prologue
from ._reference.sequences import sequence_pool

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GlobalResponseNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "LayerNorm",
    "LayerNorm2d",
    "LocalResponseNorm",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
    "MeanVarianceNorm",
    "RMSNorm",
    "SequencePool",
]

# What `forward` takes by keyword, where the op does. Destinations are left out, since training could not honour them.
_OPERANDS = (*BEFORE, "pre_eps", "return_sum", *(name for name in AFTER if name != "activation"), "post_mul_offset")


class _OnKernels(OnKernels):
    _op: str
    _forward: Callable[..., Any]
    _fuses_activation: bool
    _operands: tuple[str, ...]

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        parse_activation(activation)
        super().__init__(*args, **kwargs)
        self.activation = activation
        self._warned: set[str] = set()

    def __init_subclass__(cls) -> None:
        base = cls.__bases__[-1]
        if cls.__module__ != __name__ or cls.__name__.startswith("_"):
            return
        if base in FORWARDS and base.__name__ == cls.__name__:
            cls._op, cls._forward = FORWARDS[base][0], staticmethod(functools.partial(FORWARDS[base][1], kernel))
            cls.__doc__ = f"`torch.nn.{base.__name__}` on the kernels, followed by `activation`."
            cls.__init__ = _constructor(cls, base)  # type: ignore[method-assign]
        parameters = OPERATORS[cls._op].definition.signature.parameters
        cls._fuses_activation = "activation" in parameters
        cls._operands = tuple(name for name in _OPERANDS if name in parameters)
        if "forward" not in vars(cls):
            cls.forward = _own_forward(cls, base, [parameters[name] for name in cls._operands])  # type: ignore[method-assign]

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_exporting_onnx():
            return self._unfused(input, args, kwargs)
        if needs_derivatives(self, input, *kwargs.values()):
            warn_once(self._warned, self, RECORDING)
            return self._unfused(input, args, kwargs)
        if self.activation is None:
            return self._forward(self, input, *args, **kwargs)
        if self._fuses_activation:
            return self._forward(self, input, *args, **kwargs, activation=self.activation)
        return kernel("activate")(self._forward(self, input, *args, **kwargs), self.activation)

    def _unfused(self, input: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        """The same steps in PyTorch, with the dtypes that the op gives."""
        given = {name: kwargs[name] for name in self._operands if kwargs.get(name) is not None}
        others = {name: value for name, value in kwargs.items() if name not in self._operands}
        is_summed = "return_sum" in self._operands and "pre_add" in given
        dtype = torch.result_type(input, given["pre_add"]) if is_summed else input.dtype
        s = activate(prologue(input, given, given.get("pre_eps", 0.0)), given.get("pre_activation")).to(dtype)
        result = self._with_torch(s, *args, **others)
        y, *indices = result if isinstance(result, tuple) else (result,)
        y = epilogue(y, given, given.get("post_mul_offset"), given.get("post_scale"), self.activation).to(y.dtype)
        return (y, s) if given.get("return_sum") else (y, *indices) if indices else y

    def _with_torch(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(input, *args, **kwargs)

    def extra_repr(self) -> str:
        activation = "" if self.activation is None else f"activation={self.activation!r}"
        return ", ".join(filter(None, [super().extra_repr(), activation]))


def _constructor(cls: type[_OnKernels], base: type[nn.Module]) -> Any:
    """One with the installed torch's own signature, which `help` and `torch.nn.utils.skip_init` read."""

    def __init__(self: _OnKernels, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)
        if base is nn.LayerNorm and self.activation is not None:
            self.register_forward_pre_hook(_keep_being_called)

    signature = inspect.signature(base.__init__)
    activation = inspect.Parameter("activation", inspect.Parameter.KEYWORD_ONLY, default=None)
    __init__.__signature__ = signature.replace(parameters=[*signature.parameters.values(), activation])  # type: ignore[attr-defined]
    return __init__


def _own_forward(cls: type[_OnKernels], base: type[nn.Module], operands: list[inspect.Parameter]) -> Any:
    """The shared one, under a signature that names what this class takes."""
    forward = own_copy(_OnKernels.forward, cls)
    fixed = list(inspect.signature(forward).parameters.values())[:2]
    further = list(inspect.signature(base.forward).parameters.values())[2:] if base in FORWARDS else []
    forward.__signature__ = inspect.Signature([*fixed, *further, *operands])
    return forward


def _keep_being_called(module: nn.Module, args: Any) -> None:
    """Unless it finds a hook, `nn.TransformerEncoderLayer` reads its norms' weights and skips their `forward`."""


class LayerNorm(_OnKernels, nn.LayerNorm): ...


class RMSNorm(_OnKernels, nn.RMSNorm): ...  # type: ignore[misc]  # torch calls this one's input `x`


class GroupNorm(_OnKernels, nn.GroupNorm): ...


class BatchNorm1d(_OnKernels, nn.BatchNorm1d): ...


class BatchNorm2d(_OnKernels, nn.BatchNorm2d): ...


class BatchNorm3d(_OnKernels, nn.BatchNorm3d): ...


class InstanceNorm1d(_OnKernels, nn.InstanceNorm1d): ...


class InstanceNorm2d(_OnKernels, nn.InstanceNorm2d): ...


class InstanceNorm3d(_OnKernels, nn.InstanceNorm3d): ...


class LocalResponseNorm(_OnKernels, nn.LocalResponseNorm): ...


class MaxPool1d(_OnKernels, nn.MaxPool1d): ...


class MaxPool2d(_OnKernels, nn.MaxPool2d): ...


class MaxPool3d(_OnKernels, nn.MaxPool3d): ...


class AvgPool1d(_OnKernels, nn.AvgPool1d): ...


class AvgPool2d(_OnKernels, nn.AvgPool2d): ...


class AvgPool3d(_OnKernels, nn.AvgPool3d): ...


class AdaptiveMaxPool1d(_OnKernels, nn.AdaptiveMaxPool1d): ...


class AdaptiveMaxPool2d(_OnKernels, nn.AdaptiveMaxPool2d): ...


class AdaptiveMaxPool3d(_OnKernels, nn.AdaptiveMaxPool3d): ...


class AdaptiveAvgPool1d(_OnKernels, nn.AdaptiveAvgPool1d): ...


class AdaptiveAvgPool2d(_OnKernels, nn.AdaptiveAvgPool2d): ...


class AdaptiveAvgPool3d(_OnKernels, nn.AdaptiveAvgPool3d): ...


class LPPool1d(_OnKernels, nn.LPPool1d): ...


class LPPool2d(_OnKernels, nn.LPPool2d): ...


class LPPool3d(_OnKernels, nn.LPPool3d): ...


class MaxUnpool1d(_OnKernels, nn.MaxUnpool1d): ...


class MaxUnpool2d(_OnKernels, nn.MaxUnpool2d): ...


class MaxUnpool3d(_OnKernels, nn.MaxUnpool3d): ...


class LayerNorm2d(_OnKernels, nn.LayerNorm):
    """Layer norm over dim 1 at each position. The result keeps the input's layout."""

    _op = "channel_layer_norm"

    def __init__(
        self, num_channels: int, eps: float = 1e-6, affine: bool = True, bias: bool = True, device: Any = None,
        dtype: torch.dtype | None = None, *, activation: Activation = None,
    ) -> None:  # fmt: skip
        super().__init__(num_channels, eps, affine, bias, device, dtype, activation=activation)

    @staticmethod
    def _forward(m: LayerNorm2d, input: Tensor, **fused: Any) -> Tensor:
        if input.shape[1:2] != m.normalized_shape:
            raise RuntimeError(f"input must have shape (N, {m.normalized_shape[0]}, ...), got {tuple(input.shape)}")
        return kernel("channel_layer_norm")(input, m.weight, m.bias, m.eps, **fused)

    def _with_torch(self, input: Tensor) -> Tensor:
        result = F.layer_norm(input.movedim(1, -1), self.normalized_shape, self.weight, self.bias, self.eps)
        return result.movedim(-1, 1).contiguous() if input.is_contiguous() else result.movedim(-1, 1)


class _WithoutCounterpart(_OnKernels):
    """torch has no such op, so training uses the op's own plain-torch reference."""

    _arguments: Callable[..., dict[str, Any]]  # of the op, for an input
    _reference: Callable[..., Tensor]

    @staticmethod
    def _forward(m: _WithoutCounterpart, input: Tensor, **fused: Any) -> Tensor:
        return kernel(m._op)(**m._arguments(input), **fused)

    def _with_torch(self, input: Tensor) -> Tensor:
        definition = OPERATORS[self._op].definition
        arguments = definition.bind((), self._arguments(input))
        definition.apply_autocast(arguments)
        return self._reference(input.to(accumulator(input.dtype))).to(arguments["out_dtype"] or input.dtype)


class GlobalResponseNorm(_WithoutCounterpart):
    """ConvNeXt-V2's response norm, with timm's arguments and `state_dict`. It starts as the identity.

    `channels_last=True` takes `(N, ..., C)` input, and `False` takes `(N, C, ...)`.
    """

    _op = "global_response_norm"

    def __init__(
        self, dim: int, eps: float = 1e-6, channels_last: bool = True, device: Any = None,
        dtype: torch.dtype | None = None, *, activation: Activation = None,
    ) -> None:  # fmt: skip
        super().__init__(activation=activation)
        self.eps, self.channels_last = eps, channels_last
        self.weight = nn.Parameter(torch.zeros(dim, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(dim, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if self.channels_last:
            return super().forward(input.movedim(-1, 1)).movedim(1, -1)
        return super().forward(input)

    def _arguments(self, input: Tensor) -> dict[str, Any]:
        return {"input": input, "weight": self.weight, "bias": self.bias, "eps": self.eps}

    def _reference(self, x: Tensor) -> Tensor:
        return reference.global_response_norm(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, channels_last={self.channels_last}, activation={self.activation!r}"


class MeanVarianceNorm(_WithoutCounterpart):
    """`tritonops.mean_variance_norm` over `dims`. It has no parameters."""

    _op = "mean_variance_norm"

    def __init__(
        self, dims: Ints, eps: float = 1e-9, *, normalize_variance: bool = True, eps_inside_sqrt: bool = True,
        activation: Activation = None,
    ) -> None:  # fmt: skip
        super().__init__(activation=activation)
        self.dims, self.eps = dims, eps
        self.normalize_variance, self.eps_inside_sqrt = normalize_variance, eps_inside_sqrt

    def _arguments(self, input: Tensor) -> dict[str, Any]:
        flags = {"normalize_variance": self.normalize_variance, "eps_inside_sqrt": self.eps_inside_sqrt}
        return {"input": input, "dims": self.dims, "eps": self.eps, **flags}

    def _reference(self, x: Tensor) -> Tensor:
        dims = dimensions("dims", self.dims, x.dim())
        return reference.mean_variance_norm(x, dims, self.eps, self.normalize_variance, self.eps_inside_sqrt)

    def extra_repr(self) -> str:
        flags = f"normalize_variance={self.normalize_variance}, eps_inside_sqrt={self.eps_inside_sqrt}"
        return f"{self.dims}, eps={self.eps}, {flags}, activation={self.activation!r}"


class SequencePool(nn.Module):
    """`tritonops.sequence_pool`: from tokens to one embedding for each sequence. It has no parameters."""

    def __init__(
        self, mode: str = "mean", *, dimensions: int | None = None, normalize: bool = False, eps: float = 1e-12
    ) -> None:
        super().__init__()
        self.mode, self.dimensions, self.normalize, self.eps = mode, dimensions, normalize, eps
        self._warned: set[str] = set()

    def forward(self, input: Tensor, mask: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        options = {"dimensions": self.dimensions, "normalize": self.normalize, "eps": self.eps}
        if not needs_derivatives(self, input):
            return kernel("sequence_pool")(input, self.mode, mask=mask, offsets=offsets, **options)
        warn_once(self._warned, self, RECORDING)
        wide = input[..., : self.dimensions].to(accumulator(input.dtype))
        return sequence_pool(wide, self.mode, mask, offsets, self.normalize, self.eps).to(input.dtype)

    def extra_repr(self) -> str:
        return f"{self.mode!r}, dimensions={self.dimensions}, normalize={self.normalize}, eps={self.eps}"
