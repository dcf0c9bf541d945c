"""The rewrite of an exported program."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch.fx import GraphModule, Node

from .._compat.graphs import program_with
from .._compat.inductor import compiler_named, settings_of
from .._core.report import Report
from .settings import Replace, Settings, checked_replace, checked_skip

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def rewrite(
    program: ExportedProgram, *, layers: bool = False, skip: Iterable[str] = (), replace: Replace = "all"
) -> tuple[ExportedProgram, Report]:
    """A copy of an exported program with its norms and pools fused, and what was done. The two share their weights.

    `replace="gains"` takes only what beats Inductor, for a program that AOTInductor will compile; `"measured"` times
    the two. Call it before `run_decompositions`, which dissolves the patterns. The copy is for inference only.
    """
    from torch.export import ExportedProgram  # these take seconds to import

    from . import pipeline

    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must be what torch.export.export returns, got a {type(program).__name__}")
    if any(entry.signature is not None for entry in program.module_call_graph[1:]):
        raise ValueError(
            "program was exported with preserve_module_call_signature, whose boundaries fusion would cross"
        )
    inductor = settings_of(compiler_named("inductor")) if checked_replace(replace) != "all" else {}
    settings = Settings(replace, layers, checked_skip(skip), inductor)
    module, signature = _copied(program.graph_module), copy.deepcopy(program.graph_signature)
    for old, new in zip(program.graph.nodes, module.graph.nodes, strict=True):
        new.name = old.name  # copying renames a node called `input`, but the signature refers to it by name
    user_inputs = {name for name in signature.user_inputs if isinstance(name, str)}
    report = pipeline.rewrite_module(module, settings, user_inputs)
    for spec, result in zip(signature.output_specs, module.graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        if isinstance(result, Node):
            spec.arg.name = result.name
    return program_with(program, module, signature), report


def _copied(original: GraphModule) -> GraphModule:
    module = GraphModule(original, copy.deepcopy(original.graph))
    module.meta.update(original.meta)
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            setattr(module, name, _copied(child))
    return module
