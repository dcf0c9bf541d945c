"""`tritonops-bench models`: whole models, eager, patched, compiled, and compiled with the tritonops backend."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton

from tritonops._configs import store
from tritonops._core.files import cause, read_json, shown
from tritonops._tuning.worker import Worker, WorkerError
from tritonops._tuning.workloads import WorkloadError

from .._cases.jobs import OUT_OF_BUDGET
from .._options import positive
from .._reporting.terminal import open_console
from .._results.records import ResultsError, printable
from .._results.storage import write
from .._running.provenance import this_run
from .subjects import LAYOUTS
from .table import show
from .variants import (
    AUTOTUNED,
    BACKEND,
    BOTH,
    COMPILED,
    EAGER,
    FORECAST,
    MEASURED,
    PATCHED,
    Row,
    build,
    measure,
    prepare,
)
from .zoo import MODELS

FILE, VERSION = "models.json", 1

# The variants that share a process.
_TIMED = ((EAGER, PATCHED), (COMPILED,), (BACKEND,), (BOTH,), (AUTOTUNED,))
_UNTIMED = (EAGER, PATCHED, BACKEND, BOTH)
_TIMEOUT, _TUNING_TIMEOUT = 420, 3600  # seconds for one variant
_OUT_OF_BUDGET = {"status": "skipped", "note": OUT_OF_BUDGET}
_LOST = {"status": "skipped", "note": "its process ended over another variant"}

Job = tuple[str, Sequence[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times whole models with and without tritonops. With no GPU it checks them, and lists the calls that were "
        "replaced and those that were left."
    )
    add = parser.add_argument
    about = f"{', '.join(MODELS)}, or package.module:function, which returns a model and its inputs"
    add("models", nargs="*", type=_model, metavar="MODEL", help=f"{about} (default: all that are built in)")
    add("--model", action="append", default=[], type=_model, help="the same; may be repeated")
    add("--out", type=Path, default=Path("tritonops-results"), metavar="DIR", help=f"for {FILE} (default: %(default)s)")
    add("--layout", choices=LAYOUTS, help="of 4-d tensors (default: channels_last, but your own model's as they are)")
    add("--untimed", action="store_true", help="do as with no GPU, even if there is one")
    add("--budget", type=positive(float), default=math.inf, metavar="SECONDS", help="give up compiling after this time")
    cores = len(os.sched_getaffinity(0))
    add("--jobs", type=positive(int), default=cores, metavar="N", help="processes that compile at once")


def _model(name: str) -> str:
    module, _, function = name.partition(":")
    if name not in MODELS and not all(part.isidentifier() for part in f"{module}.{function}".split(".")):
        raise argparse.ArgumentTypeError(f"must be {', '.join(MODELS)}, or package.module:function, got {name!r}")
    return name


def run(options: argparse.Namespace) -> int:
    deadline, timed = time.monotonic() + options.budget, torch.cuda.is_available() and not options.untimed
    console = open_console()
    names = list(dict.fromkeys([*options.models, *options.model] or MODELS))
    built_in = {name: MODELS[name].package for name in names if name in MODELS}
    missing = {name: package for name, package in built_in.items() if not importlib.util.find_spec(package)}
    rows: list[Row] = []
    device = torch.cuda.get_device_name() if timed else None
    tuned = len(store.cached(device).entries | store.shipped(device).entries) if device else 0
    results = {
        "version": VERSION,
        "timed": timed,
        "device": device,
        **vars(this_run()),
        "tuned_entries": tuned,
        "layout": options.layout or ("channels_last" if built_in else "as given"),
        "skipped": {name: f"{package} is not installed" for name, package in missing.items()},
        "results": rows,
    }
    for name, package in missing.items():
        console.print(f'Skipping {name}: it needs {package}. In the checkout, run pip install ".[models]"')
    if len(missing) == len(names):
        return 2
    earlier = _earlier_timings(options.out / FILE, results)
    options.out.mkdir(parents=True, exist_ok=True)
    jobs = [(name, group) for name in names if name not in missing for group in _groups(name, timed)]
    waves = [jobs[first : first + options.jobs] for first in range(0, len(jobs), options.jobs)]
    waves += [[(name, (MEASURED,))] for name in names if timed and name not in missing]  # races need the GPU alone
    for wave in waves:
        console.print(f"Preparing {', '.join(dict.fromkeys(name for name, _ in wave))}")
        for row in _run_wave(wave, options, timed, deadline):
            rows.append(row)
            replaced = {_name(row) for row in rows if row["status"] != "skipped"}
            kept = {_name(row): row for row in earlier if _name(row) not in replaced}
            saved = [*kept.values(), *(row for row in rows if _name(row) not in kept)]
            write(options.out / FILE, json.dumps(results | {"results": saved}, indent=1) + "\n")
    show(rows, timed, console)
    if timed:
        console.print(f"Timed on {device}, " + (f"with {tuned} tuned entries to draw on." if tuned else "untuned."))
    else:
        console.print("Nothing was timed. Launches and bytes are those of tritonops' own calls, planned for an H100.")
        if built_in:
            console.print("Small versions of the built-in models ran the kernels under Triton's interpreter.")
            console.print(f'"{FORECAST}" was only traced, and lists what would be taken on a GPU.')
    console.print(f"The results are in {printable(str(options.out / FILE))}")
    return int(any(row["status"] in ("wrong", "failed") for row in rows))


def _earlier_timings(path: Path, results: Mapping[str, Any]) -> list[Row]:
    """The timed rows that the file has, each marked with its run. Refuses a run that could not keep them."""
    try:
        document = read_json(path) if path.exists() else {"results": []}
        rows = [{"run": document["started"]} | row for row in document["results"] if "median_ms" in row]
        if rows and (document["device"], document["layout"]) != (results["device"], results["layout"]):
            raise ValueError(f"it has timings for {shown(document['device'])} in layout {shown(document['layout'])}")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ResultsError(f"{path} would be lost: {cause(error)}. Name another folder with --out") from None
    return rows


def _name(row: Row) -> tuple[str, str]:
    return row["model"], row["variant"]


def _groups(model: str, timed: bool) -> Sequence[Sequence[str]]:
    if timed:
        return _TIMED
    return [(*_UNTIMED, FORECAST)] if model in MODELS else [_UNTIMED]


def _run_wave(wave: Sequence[Job], options: argparse.Namespace, timed: bool, deadline: float) -> Iterator[Row]:
    """Builds all at once, compiles all at once, and then times one at a time."""
    if time.monotonic() > deadline:
        yield from ({"model": model, "variant": name} | _OUT_OF_BUDGET for model, names in wave for name in names)
        return
    threads = str(max(1, len(os.sched_getaffinity(0)) // len(wave)))
    environment = dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), threads)

    def ask(worker: Worker, function: Any, *args: Any, until: float = deadline) -> Row:
        limit = _TUNING_TIMEOUT if args[0] in (AUTOTUNED, MEASURED) else _TIMEOUT
        try:
            return worker.call(function, *args, timeout=max(0, min(limit, until - time.monotonic())))
        except WorkerError as error:
            return _OUT_OF_BUDGET if time.monotonic() > until else {"status": "failed", "note": str(error)}

    def build_one(worker: Worker, job: Job) -> Row:
        built = ask(worker, build, job[0], options.layout, timed)
        if built["status"] == "failed" and job[0] not in MODELS:
            raise WorkloadError(f"{job[0]}: {built['note']}")
        return built

    def start(model: str) -> Worker:
        if model in MODELS:
            return Worker(environment | {"TRITON_INTERPRET": str(int(not timed))})
        # A user's model has no small version for the interpreter, and may lie in the current folder.
        path = os.pathsep.join(map(os.path.abspath, [*sys.path, os.curdir]))
        return Worker(environment | {"TRITON_INTERPRET": "0", "PYTHONPATH": path})

    def prepare_all(worker: Worker, job: Job, built: Row) -> list[Row]:
        rows = [{"model": job[0], "variant": name} | built for name in job[1]]
        for row in rows:
            if row["status"] == "ok":
                row |= ask(worker, prepare, row["variant"], timed, lock) if worker.alive else _LOST
        return rows

    # Workers are closed first, which frees any thread that is waiting on one.
    with ThreadPoolExecutor(len(wave)) as pool, contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tritonops-bench-")))
        lock = folder / "device.lock"
        # An empty cache, so that Inductor reuses no choice that was measured on a busy GPU.
        environment |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": triton.knobs.cache.dir}
        if wave[0][1] == (MEASURED,):  # what it stores would otherwise change the other variants of later runs
            environment["TRITONOPS_CACHE_DIR"] = str(folder)
            for path in store.paths():
                shutil.copy(path, folder)
        workers = [stack.enter_context(start(model)) for model, _ in wave]
        built = list(pool.map(build_one, workers, wave))
        for worker, rows in zip(workers, list(pool.map(prepare_all, workers, wave, built)), strict=True):
            for row in rows:
                if timed and row["status"] == "ok":
                    row |= ask(worker, measure, row["variant"], until=math.inf) if worker.alive else _LOST
                yield row
