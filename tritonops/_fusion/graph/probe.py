"""Runs one call on fresh fake tensors, and watches the ATen ops that it makes.

The fake values that tracing left in the graph cannot say what a call does. They show only their final state, and a
program that was loaded from a file has lost their aliasing. Nor can a name: `F.relu` may be told to work in place, and
`contiguous` may return its operand. The schemas of the ops behind a call, and the storages that they return, can.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._compat.graphs import FakeTensor, OpOverload, TorchDispatchMode, tree_leaves, untraced, without_data, written_by
from ..._compat.symbols import example_of
from .metadata import value

aten = torch.ops.aten
_UNKNOWN_SIZE = 2  # stands for one that depends on data
_CONSTANTS = (type(None), type(Ellipsis), bool, int, float, complex, str)
_OPTIONS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Observation:
    """What a call did. An operand goes by its index in the node's `all_input_nodes`."""

    ops: tuple[OpOverload, ...]
    reshapes: bool  # it changed the sizes or strides of an operand
    succeeded: bool = False
    written: tuple[int, ...] = ()
    viewed: tuple[int, ...] = ()  # whose memory the result shares
    copied: tuple[int, ...] = ()  # of which the result is a plain copy
    returned: int | None = None  # the one that is the result itself
    result: Hashable = None  # as `describe` gives it


class _Input(NamedTuple):
    place: int


class _Constant(NamedTuple):
    """With its type, since 1, 1.0 and True are equal keys but different arguments."""

    kind: type
    constant: Hashable


class _Collection(NamedTuple):
    kind: type
    items: tuple[Hashable, ...]


_UNKNOWN = object()


def describe(item: object, inputs: Mapping[Node, int] | None = None) -> Hashable:
    """A hashable form of an argument or a result, with the sizes of the example."""
    if inputs and isinstance(item, Node):
        return _Input(inputs[item])
    if type(item) is FakeTensor and item.layout == torch.strided and not item.is_nested:
        return Spec(_concrete(item.shape), _concrete(item.stride()), item.dtype, item.fake_device)
    if isinstance(item, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        (item,) = _concrete([item])
    if isinstance(item, (*_CONSTANTS, *_OPTIONS)):
        return _Constant(type(item), item)
    if isinstance(item, slice):
        return _Collection(slice, tuple(describe(end, inputs) for end in (item.start, item.stop, item.step)))
    if isinstance(item, (tuple, list)):
        return _Collection(list if isinstance(item, list) else tuple, tuple(describe(x, inputs) for x in item))
    return _UNKNOWN


def _concrete(numbers: Sequence[Any]) -> tuple[Any, ...]:
    if all(type(n) is int for n in numbers):
        return tuple(numbers)
    return tuple(_UNKNOWN_SIZE if (example := example_of(n)) is None else example for n in numbers)


def _build(described: Hashable, inputs: Sequence[object] = ()) -> Any:
    """The inverse of `describe`."""
    match described:
        case _Input(place):
            return inputs[place]
        case Spec(shape, strides, dtype, device):
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        case _Constant(_, constant):
            return constant
        case _Collection(kind, items):
            built = [_build(item, inputs) for item in items]
            return slice(*built) if kind is slice else kind(built)
    raise TypeError("an argument is neither a plain tensor nor a constant")


class _Call(NamedTuple):
    """A node's call, apart from its graph."""

    target: str | Callable[..., Any]
    args: Hashable
    kwargs: tuple[tuple[str, Hashable], ...]
    operands: tuple[Hashable, ...]

    @classmethod
    def of(cls, node: Node, operands: Mapping[Node, Hashable] | None) -> _Call:
        places = {x: place for place, x in enumerate(node.all_input_nodes)}
        described = tuple(describe(value(x)) if operands is None else operands[x] for x in places)
        kwargs = tuple((name, describe(item, places)) for name, item in node.kwargs.items())
        return cls(node.target, describe(node.args, places), kwargs, described)

    def run(self, inputs: Sequence[object]) -> Any:
        given, named = _build(self.args, inputs), {name: _build(item, inputs) for name, item in self.kwargs}
        if isinstance(self.target, str):
            return getattr(given[0], self.target)(*given[1:], **named)
        return self.target(*given, **named)


def real_strides(node: Node, operands: Mapping[Node, Hashable]) -> tuple[int, ...] | None:
    """Of the node's result for real tensors like these, which had better be tiny or on the meta device."""
    return _real_strides(_Call.of(node, operands))


@functools.lru_cache(maxsize=1 << 12)
def _real_strides(call: _Call) -> tuple[int, ...] | None:
    try:
        with untraced(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            return call.run([_build(operand) for operand in call.operands]).stride()
    except Exception:  # the CPU lacks this call, or it minds its operands' values
        return None


def observe(node: Node, operands: Mapping[Node, Hashable] | None = None) -> Observation:
    """`operands` describes the node's inputs, where they are to differ from those that it was traced with."""
    return _observe(_Call.of(node, operands))


@functools.lru_cache(maxsize=1 << 14)
def _observe(call: _Call) -> Observation:
    def attempt() -> Observation:
        watch = _Watch()
        try:
            with without_data():
                watch.inputs = [_build(operand) for operand in call.operands]
                with watch:
                    result = call.run(watch.inputs)
                return watch.conclude(result)
        except Exception:  # the call needs data or a device, so its effects stay unknown
            return Observation(tuple(watch.ops), watch.reshapes)

    with torch.inference_mode(False), torch.no_grad():  # in inference mode the watch would not see inside composite ops
        observation = attempt()
        tensors = [x for x in call.operands if isinstance(x, Spec) and x.dtype.is_floating_point]
        half = next((x for x in tensors if x.dtype.itemsize == 2), None)
        if not observation.succeeded and half is not None:  # it may stand in an autocast region, and mix dtypes
            with contextlib.suppress(RuntimeError), torch.autocast(half.device.type, half.dtype):
                observation = attempt()
    return observation


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: Sequence[object] = ()
        self.ops: list[OpOverload] = []
        self.reshapes = False
        self._written: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # each with its source

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace != "prim":  # a fake tensor reports its device through an op
            self.ops.append(op)
            self._written += written_by(op, args, kwargs or {})
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            self.reshapes |= any(args[0] is operand for operand in self.inputs)
        result = op(*args, **kwargs or {})
        if op in (aten.clone.default, aten._to_copy.default):
            source = args[0]
            if (result.dtype, result.device) == (source.dtype, source.device):
                self._copies.append((result, source))
        return result

    def conclude(self, result: object) -> Observation:
        inputs, results = self.inputs, _storages(result)
        sources = _storages([source for copy, source in self._copies if _storages(copy) & results])

        def among(storages: set[torch.UntypedStorage]) -> tuple[int, ...]:
            return tuple(i for i, operand in enumerate(inputs) if _storages(operand) & storages)

        written, viewed = among(_storages(self._written)), among(results)
        returned = next((i for i in written if inputs[i] is result), None)
        # New tensors that share memory with one another are more than `Memory` can follow.
        is_clear = bool(viewed) or len(results) == sum(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        effects = written, viewed, among(sources), returned
        return Observation(tuple(self.ops), self.reshapes, is_clear, *effects, describe(result))


def _storages(item: object) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(item) if isinstance(leaf, Tensor)}
