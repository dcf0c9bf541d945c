"""The ways to run one model. These functions run in a worker process, which keeps its variants until they are timed."""

from __future__ import annotations

import contextlib
import copy
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tritonops
from tritonops._core.report import Report
from tritonops._core.target import INTERPRETING
from tritonops._runtime.observers import observing
from tritonops._runtime.planning import Request
from tritonops._testing import interpreter

from .._running.turns import Turns
from .forecast import AsOnGpu, at_full_size
from .subjects import Subject, load

EAGER, PATCHED, COMPILED, BACKEND, BOTH = "eager", "patched", "compiled", "backend", "patched + backend"
AUTOTUNED, MEASURED = "compiled, max-autotune", "backend, max-autotune"
FORECAST = "backend, at full size"  # of a built-in model, where there is no GPU to run it on

_FLOAT32_ERROR = 1e-4  # of the largest output, after a whole model's roundings
_TIMES_EAGER_ERROR = 3
_ROUNDINGS = 8  # allowed in the model's own dtype, where it runs in no wider one
_WARM_UP, _SAMPLES = 5, 25

Row = dict[str, Any]


class _Built(NamedTuple):
    model: str
    layout: str | None
    subject: Subject
    wanted: list[Tensor]
    allowed_error: float


_built: _Built
_prepared: dict[str, Callable[[], Any]] = {}


@torch.no_grad()
def build(model: str, layout: str | None, timed: bool) -> Row:
    """The untouched model, and what it gives in a wider dtype. Nobody may compile while this keeps the GPU busy."""
    global _built
    torch.manual_seed(0)
    if INTERPRETING:
        interpreter.mend()
    subject = load(model, layout, on_gpu=timed)
    if not (usual := subject.results()):
        raise TypeError("the model returns no floating-point tensor, so its variants cannot be checked")
    narrow = min((x.dtype for x in (*subject.model.parameters(), *usual) if x.is_floating_point()), key=_digits)
    try:
        wanted = subject.cast(torch.float32 if narrow.itemsize < 4 else torch.float64).results()
        allowed = _TIMES_EAGER_ERROR * _error(usual, wanted)
    except RuntimeError:  # it names a dtype itself, or a wider copy does not fit
        wanted, allowed = usual, _ROUNDINGS * torch.finfo(narrow).eps
    _built = _Built(model, layout, subject, wanted, max(_FLOAT32_ERROR, allowed if math.isfinite(allowed) else 0))
    if timed:
        torch.cuda.empty_cache()  # other workers share the device
    return {"status": "ok", "input": subject.describe_inputs()}


@torch.no_grad()
def prepare(name: str, timed: bool, lock: Path) -> Row:
    """Compiles a variant of the model that was built, and checks it."""
    model, layout, subject, wanted, allowed = _built
    if name == FORECAST:
        return {"status": "ok", "input": None, **_listed(at_full_size(model, layout), name)}
    torch.compiler.reset()
    if timed and name not in (EAGER, PATCHED):
        Turns(lock).include_inductor()
    run, report = _variant(name, subject.model, timed)
    with _counted() as counts:
        error = _error(subject.results(run), wanted)
    _prepared[name] = lambda: run(*subject.args, **subject.kwargs)
    if timed:
        torch.cuda.empty_cache()
    return {
        "status": "ok" if error <= allowed else "wrong",
        "error": error if math.isfinite(error) else None,
        **counts,
        **_listed(report, name),
    }


def _listed(report: Report, name: str) -> Row:
    return {
        "swapped": dict(Counter(entry.outcome if name == PATCHED else entry.kind for entry in report.swapped)),
        "left": dict(Counter(f"{entry.kind}: {entry.outcome}" for entry in report.left)),
    }


@torch.no_grad()
def measure(name: str) -> Row:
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


def _variant(name: str, model: nn.Module, timed: bool) -> tuple[Callable[..., Any], Report]:
    report = Report()
    if name in (PATCHED, BOTH):
        model = copy.deepcopy(model)
        report = tritonops.patch(model, keep_channels_last=True)
    # The other variants use no CUDA graphs either.
    mode = "max-autotune-no-cudagraphs" if name in (AUTOTUNED, MEASURED) else None
    if name not in (BACKEND, BOTH, MEASURED):
        return torch.compile(model, mode=mode) if name in (COMPILED, AUTOTUNED) else model, report
    if INTERPRETING:  # the small models are there to run every kernel
        backend = tritonops.Backend(compiler="aot_eager", replace="all")
    else:
        backend = tritonops.Backend() if timed else AsOnGpu()
    return torch.compile(model, backend=backend, mode=mode), backend.report


@contextlib.contextmanager
def _counted() -> Iterator[dict[str, int]]:
    """The launches of the block's tritonops calls, and the bytes that they move."""
    counts = {"launches": 0, "bytes_moved": 0}

    def count(request: Request) -> None:
        schedule = request.schedule()
        counts["launches"] += len(schedule.launches)
        counts["bytes_moved"] += request.bytes_moved(schedule)

    with observing(count):
        yield counts


def _error(results: list[Tensor], wanted: list[Tensor]) -> float:
    """The largest difference in any result, over the largest finite value that it should have."""
    if [x.shape for x in results] != [x.shape for x in wanted]:
        return math.inf
    errors = [0.0]
    for got, want in zip(results, wanted, strict=True):
        if got.numel():
            differences = (got.double() - want).abs().masked_fill(got == want, 0)  # equal infinities, as in a mask
            scale = want.double().nan_to_num(0, 0, 0).abs().max().clamp(min=torch.finfo(torch.float64).tiny)
            errors.append(float((differences.max() / scale).nan_to_num(math.inf, math.inf)))
    return max(errors)


def _digits(dtype: torch.dtype) -> float:
    return -math.log2(torch.finfo(dtype).eps)
