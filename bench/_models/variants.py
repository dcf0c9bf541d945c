"""The ways to run one model. These functions run in a worker process, which keeps its variants until they are timed."""

from __future__ import annotations

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tritonops
from tritonops._core.report import Report
from tritonops._testing import interpreter

from .._running.turns import Turns
from .zoo import MODELS, randomize_norms

EAGER, PATCHED, COMPILED, BACKEND, BOTH = "eager", "patched", "compiled", "backend", "patched + backend"

_FLOAT32_ERROR = 1e-4  # of the largest output, after a whole model's roundings
_TIMES_EAGER_ERROR = 3
_WARM_UP, _SAMPLES = 5, 25

Status = dict[str, Any]


class _Subject(NamedTuple):
    model: nn.Module
    input: Tensor
    wanted: Tensor
    allowed_error: float


_subject: _Subject
_prepared: dict[str, Callable[[], Tensor]] = {}


def _variant(name: str, model: nn.Module, compiler: str) -> tuple[Callable[..., Any], Report]:
    backend = tritonops.Backend(compiler=compiler)
    report = tritonops.patch(model, keep_channels_last=True) if name in (PATCHED, BOTH) else Report()
    if name in (BACKEND, BOTH):
        return torch.compile(model, backend=backend), backend.report
    return torch.compile(model) if name == COMPILED else model, report


def _error(got: Tensor, want: Tensor) -> float:
    return float((got.double() - want).abs().max() / want.abs().max())


@torch.no_grad()
def build(model_name: str, channels_last: bool, timed: bool) -> Status:
    """The untouched model, and what it gives in a wider dtype. Nobody may compile while this keeps the GPU busy."""
    global _subject
    torch.manual_seed(0)
    if not timed:
        interpreter.mend()
    with torch.device("cuda" if timed else "cpu"):
        model, x = MODELS[model_name].build(not timed)
    narrow, wide = (MODELS[model_name].dtype, torch.float32) if timed else (torch.float32, torch.float64)
    model, x = randomize_norms(model).eval().to(narrow), x.to(narrow)
    if channels_last and x.dim() == 4:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    want = copy.deepcopy(model).to(wide)(x.to(wide))
    _subject = _Subject(model, x, want, max(_TIMES_EAGER_ERROR * _error(model(x), want), _FLOAT32_ERROR))
    if timed:
        torch.cuda.empty_cache()  # other workers share the device
    return {"status": "ok", "input": f"{list(x.shape)} {str(narrow).removeprefix('torch.')}"}


@torch.no_grad()
def prepare(name: str, timed: bool, lock: Path) -> Status:
    """Compiles a variant of the model that was built, and checks it."""
    model, x, want, allowed = _subject
    torch.compiler.reset()
    if timed and name not in (EAGER, PATCHED):
        Turns(lock).include_inductor()
    # With no GPU, Inductor would spend minutes on C++ that says nothing about the kernels.
    run, report = _variant(name, copy.deepcopy(model), "inductor" if timed else "aot_eager")
    error = _error(run(x), want)
    _prepared[name] = lambda: run(x)
    if timed:
        torch.cuda.empty_cache()
    return {
        "status": "ok" if error <= allowed else "wrong",
        "error": error if error < float("inf") else None,
        "swapped": dict(Counter(entry.outcome if name == PATCHED else entry.kind for entry in report.swapped)),
        "left": dict(Counter(f"{entry.kind}: {entry.outcome}" for entry in report.left)),
    }


@torch.no_grad()
def measure(name: str) -> dict[str, float]:
    """Latency as a caller sees it: from an idle device to a finished result, with the host's work."""
    samples = []
    for _ in range(_WARM_UP + _SAMPLES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        _prepared[name]()
        torch.cuda.synchronize()
        samples.append(1e3 * (time.perf_counter() - start))
    low, median, high = statistics.quantiles(samples[_WARM_UP:], n=4)
    return {"median_ms": median, "interquartile_ms": high - low}
