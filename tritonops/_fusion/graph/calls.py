"""Reads what a node computes. One call has many spellings: `a + b`, `a += b`, `torch.add` and `aten.add_.Tensor`.

A name says nothing here about writes or aliasing, which `effects` finds out. So `add` may be in place, or have `out=`.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..._compat.dispatch import schema_of
from ..._compat.graphs import NN_BUILTINS, OpOverload
from ..._core.fused import Activation
from ..._integration.operator import OPERATORS, ops_with
from ..._runtime.planning import Arguments
from .metadata import constant, equals, is_float_tensor, is_number, is_tensor, same_sizes, value

_SYNONYMS = {
    "iadd": "add", "imul": "mul", "isub": "sub", "itruediv": "div", "truediv": "div", "concat": "cat",
    "linalg_vector_norm": "norm", "vector_norm": "norm", "constant_pad_nd": "pad",
}  # fmt: skip
_DYNAMOS_ROOT = re.compile(r"^L\['\w+'\](\[\d+\])?")
_ENDLESS = 2**62  # export spells a slice's missing end as the largest integer
CASTS = ("to", "float", "half", "bfloat16", "double", "type", "type_as", "_to_copy")
PLAIN_ACTIVATIONS = ("relu", "relu6", "silu", "sigmoid", "tanh", "hardswish")
NORMS = ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "local_response_norm", "normalize")
POOLS = ops_with(lambda facts: facts.pooled_dims and facts.sharding)  # unpooling has no sharding rule, nor a pattern
LAYERS = ops_with(lambda facts: facts.is_layer)
CONVOLUTIONS = tuple(f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3))
PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")
RESHAPES = ("view", "reshape", "flatten", "unflatten")
STRIDED_VIEWS = (  # these give a view of a tensor in any layout
    "permute", "movedim", "transpose", "t", "squeeze", "unsqueeze", "expand", "expand_as", "unflatten", "getitem",
    "select", "slice", "narrow", "chunk", "split", "split_with_sizes", "unbind", "alias", "detach",
)  # fmt: skip
SIZE_QUERIES = ("size", "sym_size", "dim", "numel", "sym_numel")


_PARAMETERS: dict[str, dict[str, float | None]] = {  # of activations, with their defaults
    "leaky_relu": {"negative_slope": 0.01},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "clamp": {"min": None, "max": None},
}


@functools.cache
def _functions() -> dict[int, str]:
    """By identity, so that a user's own function called `relu` is not taken for torch's."""
    known = {id(getattr): "getattr", id(torch.Size): "size"}
    for namespace in (math, torch.special, torch.fft, torch.linalg, NN_BUILTINS, torch, F, operator):
        prefix = {math: "math_", torch.special: "special_", torch.fft: "fft_", torch.linalg: "linalg_"}.get(namespace)
        functions = {name: f for name, f in vars(namespace).items() if inspect.isroutine(f) and name[0] != "_"}
        known |= {id(f): (prefix or "") + name for name, f in functions.items()}
    return known


@functools.cache
def _registered(overload: OpOverload) -> tuple[str, str]:
    namespace, _, name = schema_of(overload).name.partition("::")
    return namespace, name


def name_of(node: object) -> str:
    """The name of the torch function that a node calls, whether in place or not. Empty for anything else."""
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method":
        return _canonical(str(node.target))
    if isinstance(node.target, OpOverload):
        namespace, name = _registered(node.target)
        return _canonical(name) if namespace == "aten" else ""
    return _canonical(_functions().get(id(node.target), ""))


@functools.cache
def _canonical(name: str) -> str:
    return _SYNONYMS.get(name, name).removesuffix("_").removesuffix("_with_indices")


def own_op(node: object) -> str | None:
    """The name of the tritonops op that a node calls."""
    if not isinstance(node, Node) or not isinstance(node.target, OpOverload):
        return None
    namespace, name = _registered(node.target)
    return name if namespace == "tritonops" and name in OPERATORS else None


def own_arguments(node: Node) -> Arguments | None:
    """Of the public function, for a call of one of our ops that writes to nothing."""
    op = own_op(node)
    if op is None or node.kwargs or schema_of(node.target).is_mutable:
        return None
    return OPERATORS[op].custom_op.arguments(node.target, node.args)


def place(node: Node) -> str:
    """The path of the innermost module that made this call."""
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {"": ("", None)}).values()))
    path = _DYNAMOS_ROOT.sub("", path).replace("__dict__", "").replace("['_modules']", "")
    return re.sub(r"\['(\w+)'\]", r".\1", path).strip(".") or node.name


def argument(node: object, index: int, *names: str, default: Any = None) -> Any:
    if not isinstance(node, Node):
        return default
    if index < len(node.args):
        return node.args[index]
    return next((node.kwargs[name] for name in names if name in node.kwargs), default)


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def converted(node: object) -> Node | None:
    """The operand of a conversion that changes at most its float dtype."""
    source = argument(node, 0)
    if not isinstance(node, Node) or name_of(node) not in CASTS:
        return None
    if not (is_float_tensor(node) and is_float_tensor(source)) or value(node).device != value(source).device:
        return None
    options = [*node.args[1:], *(option for key, option in node.kwargs.items() if key != "non_blocking")]
    asks_for_a_copy = any(option is True or isinstance(option, torch.memory_format) for option in options)
    return None if asks_for_a_copy else source


def _cast_from(node: object, source_size: int, size: int) -> Node | None:
    source = converted(node)
    is_one = source is not None and (value(source).dtype.itemsize, value(node).dtype.itemsize) == (source_size, size)
    return source if is_one else None


def widened(node: object) -> Node | None:
    """The half-precision tensor that this node converts to float32, as the kernels do when they load it."""
    return _cast_from(node, 2, 4)


def narrowed(node: object) -> Node | None:
    """The float32 tensor that this node rounds to half precision."""
    return _cast_from(node, 4, 2)


def _plain_arguments(node: object, name: str, count: int) -> tuple[Any, ...]:
    is_one = isinstance(node, Node) and len(node.args) == count and not node.kwargs and name_of(node) == name
    return node.args if is_one else ()  # type: ignore[attr-defined]


def operands(node: object, name: str) -> tuple[Any, ...]:
    """The two of a binary op that has no `alpha`, `rounding_mode` or `out`. Empty for any other node."""
    return _plain_arguments(node, name, 2)


def either_way(node: object, name: str) -> list[tuple[Any, ...]]:
    """The operands of a sum or a product, in both orders."""
    pair = operands(node, name)
    return [pair, pair[::-1]] if pair else []


def other_operand(node: object, name: str, known: object) -> Any:
    """What `known` is added to or multiplied by, or None."""
    return next((other for first, other in either_way(node, name) if first is known), None)


def addcmul(node: object) -> tuple[Any, ...]:
    """The term and the two factors."""
    return _plain_arguments(node, "addcmul", 3)


def pieces(node: object, name: str) -> tuple[list[Node], int] | None:
    """The tensors that a `cat` or a `stack` joins, and along which dim of its result."""
    if name_of(node) != name or not is_float_tensor(node):
        return None
    tensors, dim = argument(node, 0, "tensors"), argument(node, 1, "dim", "axis", default=0)
    is_known = isinstance(tensors, (tuple, list)) and isinstance(dim, int)
    return (list(tensors), dim % value(node).dim()) if is_known else None


def dims(node: Node, index: int) -> list[int] | None:
    """The constant dims that an argument names, counted from the front."""
    given, source = argument(node, index, "dim", "axis"), argument(node, 0)
    named = list(given) if isinstance(given, (tuple, list)) else [given]
    rank = value(source).dim() if is_tensor(source) else 0
    return sorted(d % rank for d in named) if rank and named and all(isinstance(d, int) for d in named) else None


def kept_mean(node: object) -> list[int] | None:
    """The dims of a mean with `keepdim=True`."""
    if not isinstance(node, Node) or name_of(node) != "mean" or argument(node, 2, "keepdim") is not True:
        return None
    return None if "dtype" in node.kwargs else dims(node, 1)


def permutation(node: object) -> list[int] | None:
    """The argument of the `permute` that equals this node."""
    name = name_of(node)
    if not isinstance(node, Node) or name not in ("permute", "transpose", "movedim") or node.kwargs:
        return None
    source, *rest = node.args
    given: list[Any] = list(rest[0]) if name == "permute" and isinstance(rest[0], (tuple, list)) else rest
    if not is_float_tensor(source) or value(source).dim() == 0 or not all(isinstance(d, int) for d in given):
        return None
    order = list(range(value(source).dim()))
    given = [d % len(order) for d in given]
    if name == "transpose":
        order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
    elif name == "movedim":
        order.insert(given[1], order.pop(given[0]))
    return given if name == "permute" else order


def group_size(node: object) -> int | None:
    """Of a reshape that cuts the last dim into groups, and changes nothing else."""
    source = argument(node, 0)
    if name_of(node) not in RESHAPES or not is_float_tensor(node) or not is_float_tensor(source):
        return None
    split, rows = value(node), value(source)
    is_one = split.dtype == rows.dtype and split.dim() == rows.dim() + 1 > 1
    return constant(split.shape[-1]) if is_one and same_sizes(rows.shape[:-1], split.shape[:-2]) else None


def every_other(node: object) -> int | None:
    """Where an index such as `x[..., 1::2]` starts, if it reads or writes every other element of the last dim."""
    x, name = argument(node, 0), name_of(node)
    if not isinstance(node, Node) or name not in ("getitem", "setitem", "slice") or not is_tensor(x) or node.kwargs:
        return None
    rank, index = value(x).dim(), argument(node, 1)
    if name == "slice":
        is_last, (start, stop, step) = index in (-1, rank - 1), (argument(node, i) for i in (2, 3, 4))
    else:
        *before, last = index if isinstance(index, tuple) and index else (index,)
        is_last = isinstance(last, slice) and (before == [...] or before == [slice(None)] * (rank - 1))
        start, stop, step = (last.start, last.stop, last.step) if is_last else (None, None, None)
    is_endless = stop is None or (isinstance(stop, int) and stop >= _ENDLESS)
    return start or 0 if is_last and is_endless and step == 2 and start in (None, 0, 1) else None


def is_exponent_rounded_up(node: object) -> bool:
    """Whether it is Blackwell's conversion to float8_e8m0fnu, which torchao calls there as inline assembly."""
    is_assembly = isinstance(node, Node) and getattr(node.target, "__name__", "") == "inline_asm_elementwise"
    return is_assembly and argument(node, 1, "asm_str") == "cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;"


def activation(node: object) -> Activation:
    """Of a float tensor, as the ops spell it."""
    name = name_of(node)
    if not name or not is_float_tensor(argument(node, 0)):
        return None
    if name in PLAIN_ACTIVATIONS:
        return name
    if name == "gelu":
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(argument(node, 1, "approximate", default="none"))
    given = enumerate(_PARAMETERS.get(name, {}).items(), 1)
    parameters = [argument(node, index, keyword, default=default) for index, (keyword, default) in given]
    if not parameters or not all(map(is_number, parameters)):
        return None
    return ("leaky_relu" if name == "leaky_relu" else "clamp", *parameters)


def plus_one(node: object) -> Node | None:
    """The tensor to which this node adds 1."""
    return next((a for a, b in either_way(node, "add") if is_float_tensor(a) and equals(b, 1)), None)
