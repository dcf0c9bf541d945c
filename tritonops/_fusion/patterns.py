"""Finds a norm or a pool in a graph, and the chains of steps around it that one op could do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._integration.operator import OPERATORS
from .._runtime.planning import Arguments
from . import nodes
from .nodes import argument, name_of, value

_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "lp_pool")
_NORMS = ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "local_response_norm", "normalize")
NORMS_AND_POOLS = frozenset({*_NORMS, *(f"{pool}{rank}d" for pool in _POOLS for rank in (1, 2, 3))})
LAYERS = frozenset({"linear", "conv2d"})
_DECOMPOSED = ("native_layer_norm", "native_group_norm", "_native_batch_norm_legit_no_training")
_EPILOGUE = ("post_mul", "post_add", "activation")  # in the order in which the kernels apply them


class Declined(Exception):
    """Says why a call is left to PyTorch."""


@dataclass(frozen=True)
class Chain:
    op: str
    arguments: Arguments  # of the public function, with nodes for tensors
    members: tuple[Node, ...]  # what the op replaces, in the graph's order
    steps: tuple[str, ...]  # for the report
    sum: Node | None = None  # the member that `pre_add` stands for

    @property
    def last(self) -> Node:
        return self.members[-1]

    def takes(self, keyword: str) -> bool:
        """Whether the op has this fusion, and has not yet been given it or a later one."""
        later = _EPILOGUE[_EPILOGUE.index(keyword) :] if keyword in _EPILOGUE else (keyword,)
        return keyword in self.arguments and all(self.arguments.get(name) is None for name in later)

    def after(self, node: Node, step: str | None, **arguments: Any) -> Chain:
        steps = self.steps if step is None else (*self.steps, step)
        return replace(self, arguments=self.arguments | arguments, members=(*self.members, node), steps=steps)

    def before(self, node: Node, step: str | None, **arguments: Any) -> Chain:
        steps = self.steps if step is None else (step, *self.steps)
        return replace(self, arguments=self.arguments | arguments, members=(node, *self.members), steps=steps)


def find(node: Node, ops: frozenset[str]) -> Chain | None:
    """The call of one of `ops` that this node makes, with nothing fused yet."""
    if (op := nodes.own_op(node)) is not None:  # from a patched module
        if node.target._overloadname != "default" or node.kwargs or not nodes.is_float_tensor(node):  # type: ignore[union-attr]
            return None
        arguments = OPERATORS[op].custom_op.arguments(node.target, node.args)
        return Chain(op, arguments, (node,), (op,)) if "input" in arguments and op not in ("add", "mul") else None
    name = name_of(node)
    if name == "rsqrt":
        return _spelled_out_rms_norm(node)
    if name in _DECOMPOSED:
        raise Declined("it is already decomposed")
    op = name.removesuffix("_with_indices")
    if op not in ops or node.op != "call_function":
        return None
    arguments = _bind(node, op)
    if "return_indices" in arguments:
        arguments["return_indices"] = isinstance(value(node), (tuple, list))
    if arguments.get("stride") == []:
        arguments["stride"] = None
    if arguments.get("out") is not None:
        raise Declined("it writes to out=")
    if arguments.get("running_mean") is not None and (arguments.get("training") or arguments.get("use_input_stats")):
        raise Declined("it updates running statistics")
    return Chain(op, arguments, (node,), (op,))


def _bind(node: Node, op: str) -> Arguments:
    definition, name = OPERATORS[op].definition, name_of(node)
    if node.target is getattr(F, name, None):  # these have the ops' own signatures
        names = definition.positional
    else:
        target: Any = node.target
        overload = target if isinstance(target, torch._ops.OpOverload) else getattr(torch.ops.aten, name).default
        names = [parameter.name for parameter in overload._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    given = {"input" if key == "self" else key: item for key, item in given.items() if not key.startswith("cudnn")}
    try:
        return definition.bind((), given)
    except TypeError as error:
        raise Declined(str(error)) from None


def _sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _spelled_out_rms_norm(root: Node) -> Chain | None:
    """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, as language models write it."""
    shifted, product = argument(root, 0), _sole_user(root)
    terms, factors = nodes.operands(shifted, "add"), nodes.operands(product, "mul")
    if (
        not terms
        or not factors
        or product is None
        or name_of(mean := terms[0]) != "mean"
        or not nodes.is_number(terms[1])
    ):
        return None
    square, dim = argument(mean, 0), argument(mean, 1, "dim")
    if name_of(square) != "square" and (nodes.operands(square, "pow") or (0, 0))[1] != 2:
        return None
    wide, x = argument(square, 0), factors[factors[0] is root]
    if not nodes.is_float_tensor(x) or value(x).dim() == 0 or (wide is not x and _widened(wide) is not x):
        return None
    last = value(x).dim() - 1
    if dim not in (-1, last, [-1], [last], (-1,), (last,)) or argument(mean, 2, "keepdim") is not True:
        return None
    members = (square, mean, shifted, root, product)
    if (
        any(map(nodes.in_place, members))
        or any(len(member.users) > 1 for member in members[:-1])
        or "dtype" in mean.kwargs
    ):
        return None
    if wide is not x:
        if len(wide.users) > 1:
            return None
        members = (wide, *members)  # type: ignore[assignment]
    width = value(x).shape[-1]
    if "val" in root.meta and not isinstance(width, int):  # the op would fix it, and an exported program cannot retrace
        return None
    given = {"input": x, "normalized_shape": [width], "eps": terms[1]}
    return Chain("rms_norm", OPERATORS["rms_norm"].definition.bind((), given), members, ("rms_norm",))


def _widened(node: Any) -> Node | None:
    """The half-precision tensor that this node converts to float32, as the kernels do when they load it."""
    source = nodes.cast_source(node)
    is_exact = source is not None and value(node).dtype == torch.float32 and value(source).dtype.itemsize == 2
    return source if is_exact else None


def _same_shape(a: Any, b: Any) -> bool:
    return value(a).dim() == value(b).dim() and statically_known_true(sym_eq(value(a).shape, value(b).shape))


def variations(core: Chain) -> list[Chain]:
    """Every chain around `core` that keeps the graph's meaning, the longest first."""
    chains = [chain for start in _prologues(core) for chain in _epilogues(start) if _can_move(chain)]
    return sorted(chains, key=lambda chain: -len(chain.members))


def _prologues(chain: Chain) -> Iterator[Chain]:
    yield chain
    if not chain.takes("pre_add"):
        return
    x = chain.arguments["input"]
    if (narrow := _widened(x)) is not None and all(user in chain.members for user in x.users):
        yield (chain := chain.before(x, None, input=narrow))
        x = narrow
    terms = nodes.operands(x, "add")
    if terms and all(map(nodes.is_float_tensor, terms)) and _hides_no_write(x):
        first, second = terms if _same_shape(terms[0], x) else reversed(terms)
        if torch.result_type(value(first), value(second)) == value(x).dtype:  # `+=` does not promote
            used_again = any(user not in chain.members for user in x.users)
            yield replace(chain.before(x, "add", input=first, pre_add=second, return_sum=used_again), sum=x)


def _hides_no_write(node: Node) -> bool:
    return not nodes.in_place(node) or nodes.is_private(node.args[0], node)


def _epilogues(start: Chain) -> Iterator[Chain]:
    chain: Chain | None = start
    source = value(start.sum or start.arguments["input"]).dtype
    # Rounding to any other dtype is part of the model's meaning, so it has to come last.
    working = (source,) if source == torch.float64 else (source, torch.float32)
    while chain is not None:
        yield chain
        if not nodes.is_float_tensor(chain.last) or value(chain.last).dtype not in working:
            return
        user = _sole_user(chain.last)
        if user is None or not nodes.is_float_tensor(user) or not _same_shape(user, chain.last):
            return
        if value(user).dtype == torch.float64 != source:
            return
        chain = _extended(chain, user)


def _extended(chain: Chain, user: Node) -> Chain | None:
    y = chain.last
    if argument(user, 0) is y:
        if name_of(user) == "contiguous" or (nodes.cast_source(user) and "out_dtype" in chain.arguments):
            return chain.after(user, None)
        if chain.takes("activation") and (activation := nodes.activation(user)) is not None:
            return chain.after(user, name_of(user), activation=activation)
    if name_of(user) == "addcmul" and len(user.args) == 3 and not user.kwargs and y in user.args[1:]:
        shift, factor = user.args[0], user.args[2 if user.args[1] is y else 1]
        fits = chain.takes("post_mul") and _hides_no_write(user)
        return chain.after(user, "addcmul", post_mul=factor, post_add=shift) if fits else None
    for step, keyword in (("mul", "post_mul"), ("add", "post_add")):
        pair = nodes.operands(user, step)
        other = pair and pair[pair[0] is y]
        if pair and nodes.is_float_tensor(other) and chain.takes(keyword):
            if pair[0] is not y and not _hides_no_write(user):
                return None
            if step == "mul" and _is_weight(chain, other):
                return chain.after(user, None, weight=other)
            return chain.after(user, step, **{keyword: other})
    return None


def _is_weight(chain: Chain, factor: Any) -> bool:
    """Whether this factor is the weight of a norm that was spelled out."""
    bare = (
        chain.op == "rms_norm" and chain.arguments["weight"] is None and len(chain.arguments["normalized_shape"]) == 1
    )
    return (
        bare
        and value(factor).dim() == 1
        and statically_known_true(value(factor).shape[0] == value(chain.last).shape[-1])
    )


def _can_move(chain: Chain) -> bool:
    """The op runs where the last member did, since operands such as a shortcut may be computed only just before."""
    members = set(chain.members)
    if any(isinstance(operand, Node) and operand in members for operand in chain.arguments.values()):
        return False
    if chain.sum is not None and any(user not in members and user < chain.last for user in chain.sum.users):
        return False
    node = chain.members[0]
    while node is not chain.last:
        if node not in members and not nodes.is_pure(node):
            return False
        node = node.next
    return True
