"""Fake tensors, and what the rewrite needs to read, run and rebuild FX graphs and exported programs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

# The rewrite reads graphs, whose targets and values are of types that torch does not export.
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
FakeTensor = torch._subclasses.FakeTensor
NN_BUILTINS = torch._C._nn  # what Dynamo records for `F.linear`, `F.gelu` and others
TorchDispatchMode = _python_dispatch.TorchDispatchMode  # documented, but only under this name
tree_leaves = torch.utils._pytree.tree_leaves
assert_in_graph = torch._assert_async  # the one check of a tensor's value that a traced graph keeps


# Meta tensors are public, but know neither autocast nor the layouts that each device's kernels give.
FakeTensorMode = fake_tensor.FakeTensorMode
is_fake = fake_tensor.is_fake  # also inside the wrappers that a trace puts around one


def expression_of(number: Any) -> Hashable:
    """Equal for symbols that stand for the same expression. Symbols themselves have no hash."""
    return number if isinstance(number, (int, float)) else number.node.expr


def depends_on_sizes(number: torch.SymFloat) -> bool:
    """Whether it is computed from a size, and not only from floats that Dynamo has made inputs of the graph."""
    return any(symbol.is_integer for symbol in number.node.expr.free_symbols)


def as_dynamo_traces() -> AbstractContextManager[Any]:
    """For calls on fake tensors. Without it, some of ATen's ops ask the device, or fix symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher  # too slow to import up front

    return enable_python_dispatcher()


def untraced() -> AbstractContextManager[Any]:
    """New tensors are real, whatever trace is running."""
    return _python_dispatch._disable_current_modes()


@contextlib.contextmanager
def without_data() -> Iterator[None]:
    """New tensors are fake, and unrelated to those of any trace. A call that fails raises, and logs nothing."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with untraced(), FakeTensorMode(), as_dynamo_traces():
            yield
    finally:
        log.disabled = was_disabled


def trace(function: Callable[..., Any], values: Sequence[Any]) -> torch.fx.Graph:
    """On a graph's fake tensors and sizes. Composite ops stay whole, since their parts suit one layout only."""
    from torch.fx.experimental.proxy_tensor import make_fx  # too slow to import up front

    mode = next(x.fake_mode for x in values if isinstance(x, FakeTensor))
    with mode, as_dynamo_traces():
        fresh = [x.detach() if isinstance(x, FakeTensor) else x for x in values]  # the tracer goes by identity
        return make_fx(function, pre_dispatch=True)(*fresh).graph


def written_by(overload: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The arguments that a call writes to. Unlike the schema, this knows that training updates running statistics."""
    schema = overload._schema
    given = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False)) | dict(kwargs)
    info = torch._C._SchemaInfo(schema)
    info.add_argument_values({name: flag for name, flag in given.items() if isinstance(flag, bool)})
    written = [item for name, item in given.items() if info.is_mutable(name)]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)]


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def program_with(program: Any, module: torch.fx.GraphModule, signature: Any) -> Any:
    """An exported program with another graph. The constructor's arguments are private too, and change."""
    return program._update(module, signature)
