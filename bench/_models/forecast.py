"""What the backend would take and leave on a GPU, worked out on a machine that has none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

import tritonops
from tritonops._compat.inductor import compiler_named, settings_of
from tritonops._core.report import Report
from tritonops._fusion.settings import Settings

from .subjects import load_unfilled


class AsOnGpu(tritonops.Backend):
    """Chooses as it would for Inductor on a GPU, and then runs the graph on the CPU.

    Inductor itself would spend minutes on C++ that says nothing about the kernels.
    """

    def __init__(self) -> None:
        super().__init__(compiler="aot_eager", replace="gains")

    def _settings(self, inductor: Mapping[str, object]) -> Settings:
        return replace(super()._settings(settings_of(compiler_named("inductor"))), assumes_gpu=True)


def at_full_size(name: str, layout: str | None) -> Report:
    """Of a built-in model, which is only traced. To be called under the interpreter, where the CPU counts as a GPU."""
    model, args, kwargs = load_unfilled(name, layout)
    return tritonops.rewrite(torch.export.export(model, args, kwargs), replace="gains")[1]
