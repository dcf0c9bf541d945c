"""The `torch.compile` backend."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from .._compat.inductor import compiler_named, is_asked_to_tune, settings_of
from .._core.report import Report
from .._inductor import state
from .._runtime.observers import listeners
from .settings import Replace, Settings, checked_replace, checked_skip

if TYPE_CHECKING:
    from torch.fx import GraphModule

_NEEDS_GRADIENTS = (
    "the graph needs gradients; run it under torch.no_grad() or torch.inference_mode() to use the kernels"
)
_rewritten: weakref.WeakSet[GraphModule] = weakref.WeakSet()


def is_rewritten(graph: GraphModule) -> bool:
    return graph in _rewritten


class Backend:
    """A `torch.compile` backend that fuses norms and pools into tritonops calls, then hands over to `compiler`.

    `replace` is "gains", which leaves to Inductor what it does as well; "measured", which times the two on this GPU;
    or "all". With Inductor the default is "gains", or "measured" under the max-autotune modes. With any other compiler
    it is "all". `skip` names ops to leave alone. `layers` moves every `linear` and `conv2d` onto the kernels. `report`
    gathers what was done to every graph so far.
    """

    __name__ = "tritonops"

    def __init__(
        self, *, layers: bool = False, compiler: str | Callable[..., Any] = "inductor",
        replace: Replace | None = None, skip: Iterable[str] = (),
    ) -> None:  # fmt: skip
        usual: Replace = "gains" if compiler == "inductor" else "all"
        self.replace = checked_replace(usual if replace is None else replace)
        self._follows_mode = replace is None
        self.layers, self.compiler, self.skip, self.report = layers, compiler, checked_skip(skip), Report()

    def __copy__(self) -> Self:
        """Dynamo tells backends apart by identity, and would compile again for a copy, into another report."""
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __call__(
        self, graph: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:  # fmt: skip
        compiler = compiler_named(self.compiler, mode, options)
        return self.compile(graph, example_inputs, compiler, compiler, warns=True)

    def compile(
        self, graph: GraphModule, example_inputs: Sequence[Any], call: Callable[..., Any], compiler: Any, warns: bool
    ) -> Callable[..., Any]:
        """`call` hands a graph to `compiler`."""
        from . import pipeline, reporting  # they need parts of torch that take seconds to import

        state.on_trace()  # what is taken depends on batch invariance and on `record`, even where that is nothing
        settings = self._settings(settings_of(compiler))
        if self._follows_mode and is_asked_to_tune(compiler):
            settings = dataclasses.replace(settings, replace="measured")
        sites = set(map(reporting.site_of, pipeline.nodes_of(graph)))
        if pipeline.needs_gradients(graph):
            report = pipeline.leave_module(graph, settings, _NEEDS_GRADIENTS)
            if report.left and warns:
                warnings.warn(f"tritonops: nothing was fused because {_NEEDS_GRADIENTS}", stacklevel=1)
        else:
            with state.weighing():
                report = pipeline.rewrite_module(graph, settings)
            for definition, arguments in pipeline.own_calls(graph):
                state.on_call(definition, arguments)
        self.report.races += report.races
        _rewritten.add(graph)
        compiled = call(graph, example_inputs)
        # Only now: the compiler can make Dynamo trace the same code again.
        self.report.extend(dataclasses.replace(report, races=0, sites=sites))
        return compiled

    def _settings(self, inductor: Mapping[str, object]) -> Settings:
        # Calls are often recorded on a CPU, to be tuned on a GPU elsewhere.
        return Settings(self.replace, self.layers, self.skip, inductor, assumes_gpu=bool(listeners()))


backend = Backend()  # what `backend="tritonops"` names
