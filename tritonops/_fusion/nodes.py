"""Reads graph nodes. One call has many spellings: `a + b`, `a += b`, `torch.add`, `a.add_` and `aten.add.Tensor`."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from .._core.activation import Activation
from .._integration.operator import OPERATORS
from .._ops.checks import FLOATS

_SYNONYMS = {"iadd": "add_", "imul": "mul_", "isub": "sub_", "itruediv": "div_", "truediv": "div", "concat": "cat"}
_CASTS = ("to", "float", "half", "bfloat16", "double", "type", "type_as", "_to_copy")
_PLAIN_ACTIVATIONS = ("relu", "relu6", "silu", "sigmoid", "tanh", "hardswish")
# These return new memory, unless called in place, and their values do not depend on their operands' strides.
ALLOCATING = frozenset({
    *_PLAIN_ACTIVATIONS, "leaky_relu", "gelu", "hardtanh", "hardsigmoid", "mish", "elu", "prelu", "clamp",
    "add", "sub", "mul", "div", "neg", "pow", "addcmul", "mean", "sum", "cat", "pad", "linear", "matmul",
    "conv1d", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d",
    "interpolate", "upsample_nearest2d", "upsample_bilinear2d",
    "layer_norm", "rms_norm", "group_norm", "batch_norm",
})  # fmt: skip


@functools.cache
def _functions() -> dict[int, str]:
    """By identity, so that a user's own function called `relu` is not taken for torch's."""
    known = {id(getattr): "getattr"}
    for namespace in (torch._C._nn, torch, F, operator):
        known |= {id(f): name for name, f in vars(namespace).items() if inspect.isroutine(f) and name[0] != "_"}
    return known


def _spelled(node: Node) -> str:
    if node.op == "call_method":
        name = str(node.target)
    elif isinstance(node.target, torch._ops.OpOverload):
        name = node.target._opname if node.target.namespace == "aten" else ""
    else:
        name = _functions().get(id(node.target), "") if node.op == "call_function" else ""
    return _SYNONYMS.get(name, name)


def name_of(node: Any) -> str:
    """The name of the torch function that a node calls, whether in place or not. Empty for anything else."""
    return _spelled(node).removesuffix("_") if isinstance(node, Node) else ""


def own_op(node: Any) -> str | None:
    """The name of the tritonops op that a node calls."""
    target = getattr(node, "target", None)
    is_ours = isinstance(target, torch._ops.OpOverload) and target.namespace == "tritonops"
    return target._opname if is_ours and target._opname in OPERATORS else None  # type: ignore[union-attr]


def value(node: Any) -> Any:
    """The fake tensor or symbol that stands for a node's result. Anything but a node stands for itself."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def is_float_tensor(node: Any) -> bool:
    return isinstance(value(node), Tensor) and value(node).dtype in FLOATS


def unfit(operand: Any) -> str | None:
    """Why the rewrite cannot reason about this tensor, if so."""
    tensor = value(operand)
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_nested:
        return "an operand is not a plain dense tensor"
    if tensor.device.type not in ("cuda", "cpu"):
        return f"there are no kernels for {tensor.device.type} tensors"
    return "a size depends on data" if has_free_unbacked_symbols(tensor) else None


def is_number(node: Any) -> bool:
    return isinstance(value(node), (int, float, torch.SymFloat))


def number(node: Any) -> float:
    """Under `dynamic=True` a module's floats are graph inputs. Reading one guards the compiled code on its value."""
    return float(value(node))


def argument(node: Node, index: int, *names: str, default: Any = None) -> Any:
    if index < len(node.args):
        return node.args[index]
    return next((node.kwargs[name] for name in names if name in node.kwargs), default)


def in_place(node: Node) -> bool:
    """Whether a torch function overwrites its first argument."""
    if _spelled(node).endswith("_"):
        return True
    if node.op != "call_function" or not inspect.isfunction(node.target):
        return False
    names = list(inspect.signature(node.target).parameters)
    return "inplace" in names and bool(argument(node, names.index("inplace"), "inplace"))


def is_pure(node: Node) -> bool:
    """Whether other work can be moved past this node. What is not understood may write memory or switch a mode."""
    if node.op in ("placeholder", "get_attr") or name_of(node) == "_assert_tensor_metadata":
        return True
    if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
        return False
    name = name_of(node)
    if name in ("batch_norm", "instance_norm"):  # they update their statistics without saying so
        return not argument(node, 5, "training", "use_input_stats", default=name == "instance_norm")
    if not name or name.startswith(("_", "set", "embedding", "native_batch", "fused_")) or in_place(node):
        return own_op(node) is not None
    if getattr(node.target, "__module__", None) == "_operator" and name.startswith("i"):
        return False
    return node.kwargs.get("out") is None


def allocates(node: Any) -> bool:
    """Whether a node's result shares memory with none of its operands."""
    if name_of(node) == "getitem":
        return own_op(node.args[0]) is not None
    return (name_of(node) in ALLOCATING or own_op(node) is not None or cast_source(node) is not None) and is_pure(node)


def is_private(tensor: Any, writer: Node) -> bool:
    """Whether nothing but `writer`'s own result can show that it wrote to `tensor`: not the caller, and no view."""
    if not isinstance(tensor, Node):
        return False
    if not all(user is writer or (user < writer and allocates(user)) for user in tensor.users):
        return False
    return allocates(tensor) or (overwrites(tensor) is not None and is_private(overwrites(tensor), tensor))


def overwrites(node: Node) -> Node | None:
    """The tensor that an in-place arithmetic op writes and returns."""
    first = node.args[0] if node.args else None
    known = name_of(node) in ALLOCATING and isinstance(first, Node) and isinstance(value(first), Tensor)
    return first if known and in_place(node) else None  # type: ignore[return-value]


def converted(node: Any) -> Node | None:
    """The operand of a conversion that changes at most its float dtype."""
    if name_of(node) not in _CASTS or not node.args or not (is_float_tensor(node) and is_float_tensor(node.args[0])):
        return None
    options = [*node.args[1:], *(option for key, option in node.kwargs.items() if key != "non_blocking")]
    if any(option is True or isinstance(option, torch.memory_format) for option in options):  # asks for a copy
        return None
    return node.args[0] if value(node).device == value(node.args[0]).device else None


def cast_source(node: Any) -> Node | None:
    """The operand of a conversion from one float dtype to another."""
    source = converted(node)
    return source if source is not None and value(source).dtype != value(node).dtype else None


def operands(node: Any, name: str) -> tuple[Any, Any] | None:
    """Of a plain binary op: one with no `alpha`, `rounding_mode` or `out`."""
    return node.args if name_of(node) == name and len(node.args) == 2 and not node.kwargs else None


def activation(node: Node) -> Activation:
    name = name_of(node)
    if node.kwargs.get("out") is not None:
        return None
    if name in _PLAIN_ACTIVATIONS:
        return name
    if name == "gelu":
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(argument(node, 1, "approximate", default="none"))
    if name == "leaky_relu":
        parameters = [argument(node, 1, "negative_slope", default=0.01)]
    elif name == "hardtanh":
        parameters = [argument(node, 1, "min_val", default=-1.0), argument(node, 2, "max_val", default=1.0)]
    elif name == "clamp":
        parameters = [argument(node, 1, "min"), argument(node, 2, "max")]
    else:
        return None
    if not all(map(is_number, parameters)):
        return None
    return ("leaky_relu" if name == "leaky_relu" else "clamp", *parameters)
