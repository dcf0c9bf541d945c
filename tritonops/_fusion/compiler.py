"""The two ways into the rewrite: a `torch.compile` backend, and a function on exported programs.

The rewrite is imported on first use, because it needs parts of torch that take seconds to load.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch

from .._compat.graphs import program_with
from .._compat.inductor import compiler_named
from .._core.report import Report
from .._integration.operator import OPERATORS
from .._runtime.invariance import is_batch_invariant

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule


class Backend:
    """A `torch.compile` backend that fuses norms and pools into tritonops calls, then hands over to `compiler`.

    `replace` is "gains", which leaves to Inductor what it does as well, or "all". The default is "gains" with Inductor
    and "all" with any other compiler. `skip` names ops to leave alone. `layers` also moves `linear` and `conv2d` onto
    the kernels. `report` gathers what was done to every graph so far.
    """

    __name__ = "tritonops"

    def __init__(
        self, *, layers: bool = False, compiler: str | Callable[..., Any] = "inductor",
        replace: Literal["gains", "all"] | None = None, skip: Iterable[str] = (),
    ) -> None:  # fmt: skip
        if replace not in (None, "gains", "all"):
            raise ValueError(f'replace must be "gains" or "all", got {replace!r}')
        self.layers, self.compiler, self.skip, self.report = layers, compiler, _op_names(skip), Report()
        self.replace = replace or ("gains" if compiler == "inductor" else "all")

    def __call__(
        self, graph: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:  # fmt: skip
        from . import graphs

        compiler, config = compiler_named(self.compiler, mode, options)
        optimizes_layout, freezes = config.get("layout_optimization", False), config.get("freezing", False)
        only_gains = self.replace == "gains" and not is_batch_invariant()  # Inductor's kernels make no such promise
        settings = graphs.Settings(self.layers, self.skip, only_gains, optimizes_layout, freezes)
        leave = graphs.NEEDS_GRADIENTS if graphs.needs_gradients(graph) else None
        report = graphs.rewrite_module(graph, settings, leave)
        if leave and report.left:
            warnings.warn(f"tritonops: nothing was fused because {leave}", stacklevel=1)
        compiled = compiler(graph, example_inputs)
        self.report.extend(report)  # only now: the compiler can make Dynamo trace the same code again
        return compiled


def _op_names(skip: Iterable[str]) -> frozenset[str]:
    names = frozenset([skip] if isinstance(skip, str) else skip)
    for name in names:
        if name not in OPERATORS:
            raise ValueError(f"skip must hold names of ops, such as 'batch_norm' or 'max_pool2d', got {name!r}")
    return names


backend = Backend()  # what `backend="tritonops"` names


def rewrite(
    program: ExportedProgram, *, layers: bool = False, skip: Iterable[str] = ()
) -> tuple[ExportedProgram, Report]:
    """A copy of an exported program with its norms and pools fused, and what was done. The two share their weights.

    Call it before `run_decompositions`, which dissolves the patterns. The copy is for inference only.
    """
    from torch.export import ExportedProgram
    from torch.fx import GraphModule

    from . import graphs

    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must be what torch.export.export returns, got a {type(program).__name__}")
    if any(entry.signature is not None for entry in program.module_call_graph[1:]):
        raise ValueError(
            "program was exported with preserve_module_call_signature, whose boundaries fusion would cross"
        )

    def copied(original: GraphModule) -> GraphModule:
        module = GraphModule(original, copy.deepcopy(original.graph))
        module.meta.update(original.meta)
        for name, child in module.named_children():
            if isinstance(child, GraphModule):
                setattr(module, name, copied(child))
        return module

    module = copied(program.graph_module)
    for old, new in zip(program.graph.nodes, module.graph.nodes, strict=True):
        new.name = old.name  # copying renames a node called `input`, but the signature refers to it by name
    report = graphs.rewrite_module(module, graphs.Settings(layers, _op_names(skip)))
    signature = copy.deepcopy(program.graph_signature)
    for spec, result in zip(signature.output_specs, module.graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        if isinstance(result, torch.fx.Node):
            spec.arg.name = result.name
    return program_with(program, module, signature), report
