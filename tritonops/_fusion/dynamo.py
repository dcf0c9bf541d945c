"""The `torch.compile` backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from .._compat.inductor import compiler_named
from .._core.report import Report
from .._inductor import state
from .._runtime.observers import listeners
from .settings import Replace, Settings, checked_replace, checked_skip

if TYPE_CHECKING:
    from torch.fx import GraphModule

_NEEDS_GRADIENTS = (
    "the graph needs gradients; run it under torch.no_grad() or torch.inference_mode() to use the kernels"
)


class Backend:
    """A `torch.compile` backend that fuses norms and pools into tritonops calls, then hands over to `compiler`.

    `replace` is "gains", which leaves to Inductor what it does as well, or "all". The default is "gains" with Inductor
    and "all" with any other compiler. `skip` names ops to leave alone. `layers` also moves `linear` and `conv2d` onto
    the kernels. `report` gathers what was done to every graph so far.
    """

    __name__ = "tritonops"

    def __init__(
        self, *, layers: bool = False, compiler: str | Callable[..., Any] = "inductor",
        replace: Replace | None = None, skip: Iterable[str] = (),
    ) -> None:  # fmt: skip
        usual: Replace = "gains" if compiler == "inductor" else "all"
        self.replace = checked_replace(usual if replace is None else replace)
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
        from . import pipeline  # it needs parts of torch that take seconds to import

        state.on_trace()  # what is taken depends on batch invariance and on `record`, even where that is nothing
        compiler, inductor = compiler_named(self.compiler, mode, options)
        settings = self._settings(inductor)
        if pipeline.needs_gradients(graph):
            report = pipeline.leave_module(graph, settings, _NEEDS_GRADIENTS)
            if report.left:
                warnings.warn(f"tritonops: nothing was fused because {_NEEDS_GRADIENTS}", stacklevel=1)
        else:
            report = pipeline.rewrite_module(graph, settings)
        compiled = compiler(graph, example_inputs)
        self.report.extend(report)  # only now: the compiler can make Dynamo trace the same code again
        return compiled

    def _settings(self, inductor: Mapping[str, object]) -> Settings:
        # Calls are often recorded on a CPU, to be tuned on a GPU elsewhere.
        return Settings(self.replace, self.layers, self.skip, inductor, assumes_gpu=bool(listeners()))


backend = Backend()  # what `backend="tritonops"` names
