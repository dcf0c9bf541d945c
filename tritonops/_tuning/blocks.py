"""`tritonops.tuning`, `record` and `warm_up`: blocks that watch the calls made inside them."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import _configs
from .._compat.dispatch import is_fx_tracing
from .._configs import store
from .._configs.keys import Key
from .._configs.table import TableError
from .._core import files
from .._runtime.observers import observing
from .._runtime.planning import Request, plans
from . import workloads as _workloads
from .workloads import Workload

if TYPE_CHECKING:
    from .search import Tuner


_NO_CALLS = (
    "no tritonops call ran in the block's thread. A plain PyTorch model makes none until it has been through "
    'tritonops.patch(model) or torch.compile(model, backend="tritonops"), and both leave to torch what would not gain'
)
_MISSED = "missed calls that ran on another thread. Open the block on the thread that runs the model"


_warm_up_lock = threading.Lock()


@contextlib.contextmanager
def tuning() -> Iterator[None]:
    """Measures configurations for the calls in this block that the tuning cache lacks, and keeps the winners.

    Each new call waits for its search, and then runs with the winner. Candidates run in another process, on made-up
    data. Calls under CUDA graph capture or tracing, and calls on other threads, are not tuned.
    """
    session = _Session()
    with contextlib.closing(session), observing(session.observe) as observer:
        yield
    if observer.missed:
        warnings.warn(f"tritonops.tuning() {_MISSED}", RuntimeWarning, 3)
    if True not in session.on_gpu:
        why = "no call in the block ran on a GPU" if session.on_gpu else _NO_CALLS
        warnings.warn(f"tritonops.tuning() measured nothing: {why}", RuntimeWarning, 3)


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes the distinct calls in this block as a workload file, for `tritonops-tune` or `tritonops-bench`.

    The file holds shapes, dtypes and options, and no data. It is replaced when the block ends, unless that is by an
    exception or there is no call to write.
    """
    path = Path(path).absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"record: path must name a file in a folder that exists, got {str(path)!r}")
    tempfile.TemporaryFile(dir=path.parent).close()  # refused now, not after the model has run
    seen: dict[str, Workload] = {}

    def observe(request: Request) -> None:
        if not request.is_empty and len(seen) <= _workloads.MAX_CASES:
            workload = Workload.of(request)
            seen.setdefault(repr(workload), workload)

    with observing(observe) as observer:
        yield
    kept, complaints = _storable(_numbered(seen.values()))
    if kept:
        _workloads.save(path, kept)
    else:
        complaints.append(f"wrote nothing to {path}" + ("" if seen else f": {_NO_CALLS}"))
    if observer.missed:
        complaints.append(_MISSED)
    for complaint in complaints:
        warnings.warn(f"tritonops.record() {complaint}", RuntimeWarning, 3)


@contextlib.contextmanager
def warm_up() -> Iterator[None]:
    """Each eager call in this block, on any thread, also loads kernels for every other batch, length and image size.

    No later call of that kind compiles: one whose own kernels are not loaded takes the best of those. The kind of a
    call is its op, options, dtypes and layouts, and the model's sizes, such as a width. Tune before you warm up, since
    new measurements undo it. A compiled graph needs none of this.
    """
    plans.warming.append(_warm)
    plans.forget_runners()  # or a call that was made before would not be seen
    try:
        yield
    finally:
        plans.warming.pop()


def _warm(request: Request) -> None:
    from .covers import Covers  # with sympy, which an eager program can otherwise do without

    with _warm_up_lock:
        covers = plans.stand_ins if isinstance(plans.stand_ins, Covers) else Covers()
        covers.add(request)
        plans.stand_ins = covers


def _storable(workloads: Iterable[Workload]) -> tuple[list[Workload], list[str]]:
    """Those that `load` will take again, and what there is to say about the others."""
    kept: list[Workload] = []
    complaints, size = [], len("[\n]\n")
    for workload in workloads:
        try:
            line = json.dumps(workload.to_json())
            _workloads.parse(json.loads(line))
        except (TypeError, ValueError) as error:
            complaints.append(f"left out a call that a workload file cannot hold: {error}")
            continue
        size += len(line) + len(",\n")
        if len(kept) == _workloads.MAX_CASES or size > files.MAX_BYTES:
            return kept, [*complaints, f"keeps only the first {len(kept):,} distinct calls, which fill a file"]
        kept.append(workload)
    return kept, complaints


class _Session:
    def __init__(self) -> None:
        self._tuner: Tuner | None = None
        self._tried: set[tuple[str, Key]] = set()
        self.on_gpu: set[bool] = set()  # of the calls seen
        self._lock = threading.Lock()  # a copied context brings this observer to other threads
        self._closed = False

    def observe(self, request: Request) -> None:
        from . import search as _search  # with all that it imports, which a process that never tunes can do without

        on_gpu = _search.can_measure(request.device)
        self.on_gpu.add(on_gpu)
        is_tracing = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_fx_tracing()
        if not on_gpu or request.is_empty or is_tracing or _search.is_capturing(request.device):
            return
        with self._lock:
            bucket = request.target.name, Key.of(request).bucket
            if self._closed or bucket in self._tried:
                return
            self._tried.add(bucket)
            try:
                if not _configs.is_tuned(request):
                    store.require_writable(request.target.name)
                    self._tuner = self._tuner or _search.Tuner()
                    _tune(self._tuner, request)
            except TableError as error:
                store.warn_once(error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._tuner is not None:
                self._tuner.close()


def _tune(tuner: Tuner, request: Request) -> None:
    search = tuner.start(Workload.of(request), request.target)
    search.screen()
    torch.cuda.empty_cache()  # the measuring process cannot use what this one's allocator holds in reserve
    tuner.measure(search, request.device)
    if entry := search.entry():
        store.add(request.target.name, [entry])
        plans.clear()
    else:
        warnings.warn(f"tritonops could not tune {search.workload.name}: {search.failure}", RuntimeWarning, 2)


def _numbered(workloads: Iterable[Workload]) -> Iterator[Workload]:
    """With distinct names."""
    uses: Counter[str] = Counter()
    for workload in workloads:
        uses[workload.name] += 1
        yield workload if uses[workload.name] == 1 else replace(workload, name=f"{workload.name}_{uses[workload.name]}")
