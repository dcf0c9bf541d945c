"""Reads graph nodes. One call has many spellings: `a + b`, `a += b`, `torch.add`, `a.add_` and `aten.add.Tensor`."""

from __future__ import annotations

import functools
import inspect
import operator
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from .._compat.dispatch import schema_of
from .._compat.graphs import NN_BUILTINS, OpOverload
from .._core.activation import Activation
from .._integration.operator import OPERATORS
from .values import equals, is_float_tensor, is_number, value

_SYNONYMS = {
    "iadd": "add_", "imul": "mul_", "isub": "sub_", "itruediv": "div_", "truediv": "div", "concat": "cat",
    "linalg_vector_norm": "norm", "vector_norm": "norm", "constant_pad_nd": "pad",
}  # fmt: skip
_DYNAMOS_ROOT = re.compile(r"^L\['\w+'\](\[\d+\])?")
_CASTS = ("to", "float", "half", "bfloat16", "double", "type", "type_as", "_to_copy")
PLAIN_ACTIVATIONS = ("relu", "relu6", "silu", "sigmoid", "tanh", "hardswish")
NORMS = ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "local_response_norm", "normalize")
POOLS = tuple(
    f"{pool}_pool{rank}d" for pool in ("max", "avg", "adaptive_max", "adaptive_avg", "lp") for rank in (1, 2, 3)
)
CONVOLUTIONS = tuple(f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3))
PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")
RESHAPES = ("view", "reshape", "flatten", "unflatten")
VIEWS = (
    *RESHAPES, "contiguous", "permute", "movedim", "transpose", "squeeze", "unsqueeze", "expand", "getitem", "select",
    "slice", "narrow", "chunk", "split", "split_with_sizes", "unbind",
)  # fmt: skip
SIZE_QUERIES = ("size", "sym_size", "dim", "numel", "sym_numel")
# These return new memory, unless called in place, and their values do not depend on their operands' strides.
_ALLOCATING = frozenset({
    *PLAIN_ACTIVATIONS, *NORMS, *POOLS, *CONVOLUTIONS, *PRODUCTS,
    "leaky_relu", "gelu", "hardtanh", "hardsigmoid", "mish", "elu", "prelu", "softplus", "clamp", "clamp_min",
    "add", "sub", "mul", "div", "neg", "abs", "exp", "pow", "square", "sqrt", "rsqrt", "addcmul", "where",
    "mean", "sum", "var", "amax", "norm", "softmax", "cat", "stack", "pad", "roll", "repeat", "pixel_shuffle",
    "interpolate", "upsample_nearest2d", "upsample_nearest3d", "upsample_bilinear2d",
})  # fmt: skip


@functools.cache
def _functions() -> dict[int, str]:
    """By identity, so that a user's own function called `relu` is not taken for torch's."""
    known = {id(getattr): "getattr", id(torch.Size): "size", id(torch.linalg.vector_norm): "norm"}
    for namespace in (NN_BUILTINS, torch, F, operator):
        known |= {id(f): name for name, f in vars(namespace).items() if inspect.isroutine(f) and name[0] != "_"}
    return known


def _registered(node: Any, namespace: str) -> str:
    """The name of the operator that a node calls, if it is of this namespace."""
    target = getattr(node, "target", None)
    is_one = isinstance(node, Node) and isinstance(target, OpOverload) and target.namespace == namespace
    return schema_of(target).name.partition("::")[2] if is_one else ""


def _spelled(node: Node) -> str:
    if node.op == "call_method":
        name = str(node.target)
    else:
        name = _registered(node, "aten") or _functions().get(id(node.target), "")
    return _SYNONYMS.get(name, name)


def name_of(node: Any) -> str:
    """The name of the torch function that a node calls, whether in place or not. Empty for anything else."""
    return _spelled(node).removesuffix("_") if isinstance(node, Node) else ""


def own_op(node: Any) -> str | None:
    """The name of the tritonops op that a node calls."""
    name = _registered(node, "tritonops")
    return name if name in OPERATORS else None


def place(node: Node) -> str:
    """The path of the innermost module that made this call."""
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {"": ("", None)}).values()))
    path = _DYNAMOS_ROOT.sub("", path).replace("__dict__", "").replace("['_modules']", "")
    return re.sub(r"\['(\w+)'\]", r".\1", path).strip(".") or node.name


def argument(node: Node, index: int, *names: str, default: Any = None) -> Any:
    if index < len(node.args):
        return node.args[index]
    return next((node.kwargs[name] for name in names if name in node.kwargs), default)


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def in_place(node: Node) -> bool:
    """Whether a torch function overwrites its first argument."""
    if _spelled(node).endswith("_"):
        return True
    index = _inplace_flag(node.target) if inspect.isfunction(node.target) else None
    return index is not None and bool(argument(node, index, "inplace"))


@functools.cache
def _inplace_flag(function: Any) -> int | None:
    names = list(inspect.signature(function).parameters)
    return names.index("inplace") if "inplace" in names else None


def is_pure(node: Node) -> bool:
    """Whether other work can be moved past this node. What is not understood may write memory or switch a mode."""
    name = name_of(node)
    if node.op in ("placeholder", "get_attr") or name == "_assert_tensor_metadata":
        return True
    if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
        return False
    if name in ("batch_norm", "instance_norm"):  # they update their statistics without saying so
        own = argument(node, 5, "training", "use_input_stats", default=name == "instance_norm")
        first = 1 if node.target in (F.batch_norm, F.instance_norm) else 3
        return not own or argument(node, first, "running_mean") is None
    if not name or name.startswith(("_", "set", "embedding", "native_batch", "fused_")) or in_place(node):
        return own_op(node) is not None
    if getattr(node.target, "__module__", None) == "_operator" and name.startswith("i"):
        return False
    return node.kwargs.get("out") is None


def allocates(node: Any) -> bool:
    """Whether a node's result shares memory with none of its operands."""
    if name_of(node) == "getitem":
        return own_op(node.args[0]) is not None
    return (name_of(node) in _ALLOCATING or own_op(node) is not None or cast_source(node) is not None) and is_pure(node)


def is_private(tensor: Any, writer: Node) -> bool:
    """Whether nothing but `writer`'s own result can show that it wrote to `tensor`: not the caller, and no view."""
    if not isinstance(tensor, Node):
        return False
    if not all(user is writer or (user < writer and allocates(user)) for user in tensor.users):
        return False
    source = tensor.args[0] if name_of(tensor) == "contiguous" else overwrites(tensor)
    return allocates(tensor) or is_private(source, tensor)


def hides_no_write(node: Node) -> bool:
    """Whether a node can be replaced by one that returns the same values in new memory."""
    return not in_place(node) or is_private(node.args[0], node)


def overwrites(node: Node) -> Node | None:
    """The tensor that an in-place arithmetic op writes and returns."""
    first = node.args[0] if node.args else None
    if isinstance(first, Node) and isinstance(value(first), Tensor) and name_of(node) in _ALLOCATING:
        return first if in_place(node) else None
    return None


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


def widened(node: Any) -> Node | None:
    """The half-precision tensor that this node converts to float32, as the kernels do when they load it."""
    source = cast_source(node)
    is_exact = source is not None and value(node).dtype == torch.float32 and value(source).dtype.itemsize == 2
    return source if is_exact else None


def narrowed(node: Any) -> Node | None:
    """The float32 tensor that this node rounds to half precision."""
    source = cast_source(node)
    is_rounded = source is not None and value(source).dtype == torch.float32 and value(node).dtype.itemsize == 2
    return source if is_rounded else None


def operands(node: Any, name: str) -> tuple[Any, Any] | None:
    """Of a plain binary op: one with no `alpha`, `rounding_mode` or `out`."""
    return node.args if name_of(node) == name and len(node.args) == 2 and not node.kwargs else None


def addcmul(node: Any) -> tuple[Any, Any, Any] | None:
    """The term and the two factors."""
    return node.args if name_of(node) == "addcmul" and len(node.args) == 3 and not node.kwargs else None


def pieces(node: Any, name: str) -> tuple[list[Any], int] | None:
    """The tensors that a `cat` or a `stack` joins, and along which dim of its result."""
    if name_of(node) != name or "out" in node.kwargs or not is_float_tensor(node):
        return None
    tensors, dim = argument(node, 0, "tensors"), argument(node, 1, "dim", "axis", default=0)
    is_known = isinstance(tensors, (tuple, list)) and isinstance(dim, int)
    return (list(tensors), dim % value(node).dim()) if is_known else None


def dims(node: Node, index: int) -> list[int] | None:
    """The constant dims that an argument names, counted from the front."""
    given = argument(node, index, "dim", "axis")
    named = list(given) if isinstance(given, (tuple, list)) else [given]
    rank = value(node.args[0]).dim() if node.args and isinstance(value(node.args[0]), Tensor) else 0
    return sorted(d % rank for d in named) if rank and named and all(isinstance(d, int) for d in named) else None


def permutation(node: Any) -> list[int] | None:
    """The argument of the `permute` that equals this node."""
    name = name_of(node)
    if name not in ("permute", "transpose", "movedim") or in_place(node) or node.kwargs:
        return None
    source, *given = node.args
    given = list(given[0]) if name == "permute" and isinstance(given[0], (tuple, list)) else given
    if not is_float_tensor(source) or value(source).dim() == 0 or not all(isinstance(d, int) for d in given):
        return None
    order = list(range(value(source).dim()))
    given = [d % len(order) for d in given]
    if name == "transpose":
        order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
    elif name == "movedim":
        order.insert(given[1], order.pop(given[0]))
    return given if name == "permute" else order


def activation(node: Any) -> Activation:
    name = name_of(node)
    if not name or not node.args or node.kwargs.get("out") is not None:
        return None
    if name in PLAIN_ACTIVATIONS:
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


def plus_one(node: Any) -> Node | None:
    """The tensor to which this node adds 1."""
    pair = operands(node, "add")
    if pair is None or in_place(node):
        return None
    return next((a for a, b in (pair, pair[::-1]) if is_float_tensor(a) and equals(b, 1)), None)
