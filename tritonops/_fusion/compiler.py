"""The two ways into the rewrite: a `torch.compile` backend, and a function on exported programs.

The rewrite is imported on first use, because it needs parts of torch that take seconds to load.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._core.report import Report

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule


class Backend:
    """A `torch.compile` backend that fuses norms and pools into tritonops calls, then hands over to `compiler`.

    `report` gathers what it did to every graph so far. `layers` also moves `linear` and `conv2d` onto the kernels.
    """

    __name__ = "tritonops"

    def __init__(self, *, layers: bool = False, compiler: str | Callable[..., Any] = "inductor") -> None:
        self.layers, self.compiler, self.report = layers, compiler, Report()

    def __call__(
        self, graph: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:  # fmt: skip
        from . import graphs

        if self.compiler == "inductor":
            compiler: Any = torch._TorchCompileInductorWrapper(mode, options, None)
            channels_last = compiler.get_compiler_config()["layout_optimization"]
        else:
            compiler, channels_last = torch._TorchCompileWrapper(self.compiler, mode, options, None), False
        leave = graphs.NEEDS_GRADIENTS if graphs.needs_gradients(graph) else None
        report = graphs.rewrite_module(
            graph, layers=self.layers, convolutions_go_channels_last=channels_last, leave=leave
        )
        if leave and report.left:
            warnings.warn(f"tritonops: nothing was fused because {leave}", stacklevel=1)
        compiled = compiler(graph, example_inputs)
        self.report.extend(report)  # only now: the compiler can make Dynamo trace the same code again
        return compiled


backend = Backend()  # what `backend="tritonops"` names


def rewrite(program: ExportedProgram, *, layers: bool = False) -> tuple[ExportedProgram, Report]:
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
    report = graphs.rewrite_module(module, layers=layers)
    signature = copy.deepcopy(program.graph_signature)
    for spec, result in zip(signature.output_specs, module.graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        if isinstance(result, torch.fx.Node):
            spec.arg.name = result.name
    return program._update(module, signature), report
