"""What the rewrite needs to read and rebuild FX graphs and exported programs."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

# The rewrite reads graphs, whose targets and values are of types that torch does not export.
OpOverload = torch._ops.OpOverload
FakeTensor = torch._subclasses.FakeTensor
NN_BUILTINS = torch._C._nn  # what Dynamo records for `F.linear`, `F.gelu` and others
tree_leaves = torch.utils._pytree.tree_leaves


def example_of(number: Any) -> Any:
    """The value that a symbol had when it was traced, or None. Reading it in any public way adds a guard."""
    return number if isinstance(number, (int, float)) else number.node.hint


def as_dynamo_traces() -> AbstractContextManager[Any]:
    """For calls on fake tensors. Without it, some of ATen's ops ask the device, or fix symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher  # too slow to import up front

    return enable_python_dispatcher()


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def program_with(program: Any, module: torch.fx.GraphModule, signature: Any) -> Any:
    """An exported program with another graph. The constructor's arguments are private too, and change."""
    return program._update(module, signature)
