"""How torch traces a custom op that writes: as a pure function of the tensors that its destinations are views of."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import proxy_tensor


def base_of(tensor: Tensor) -> Tensor | None:
    """None unless the traced code made it as a view."""
    return tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base  # type: ignore[attr-defined]


def is_tracing_for_inductor() -> bool:
    return isinstance(_inductor_state("fake_mode"), torch._subclasses.FakeTensorMode) or is_packaging()


def is_packaging() -> bool:
    return _inductor_state("aot_compilation") is True


def _inductor_state(name: str) -> object:
    return getattr(getattr(sys.modules.get("torch._inductor.virtualized"), "V", None), name, None)


def traced_tensors() -> Iterator[Tensor]:
    """Those of the graph so far, if one is being recorded."""
    if mode := proxy_tensor.get_proxy_mode():
        yield from (value for node in mode.tracer.graph.nodes if isinstance(value := node.meta.get("val"), Tensor))


def write_any_dtype(namespace: str) -> None:
    """Inductor turns that function back into a write only if it could compute in all its dtypes, and fails otherwise.

    The ops of this namespace need none of its arithmetic. There is no setting to tell it so.
    """
    from torch._inductor import pattern_matcher

    is_unsupported = pattern_matcher.fallback_node_due_to_unsupported_type

    def unless_ours(node: torch.fx.Node, *args: Any, **kwargs: Any) -> bool:
        is_ours = bool(node.args) and getattr(node.args[0], "namespace", None) == namespace
        return not is_ours and is_unsupported(node, *args, **kwargs)

    pattern_matcher.fallback_node_due_to_unsupported_type = unless_ours
