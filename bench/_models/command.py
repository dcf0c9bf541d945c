"""`tritonops-bench models`: whole models, eager, patched, compiled, and compiled with the tritonops backend."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console
from rich.table import Table

from tritonops._configs import store
from tritonops._tuning.worker import Worker, WorkerError

from .._cases.jobs import OUT_OF_BUDGET
from .._options import positive
from .._reporting.terminal import open_console
from .._results.records import printable
from .._results.storage import write
from .._running.provenance import this_run
from .variants import BACKEND, BOTH, COMPILED, EAGER, PATCHED, build, measure, prepare
from .zoo import MODELS

FILE, VERSION = "models.json", 1

# The variants that share a process.
_TIMED = ((EAGER, PATCHED), (COMPILED,), (BACKEND,), (BOTH,))
_UNTIMED = ((EAGER, PATCHED, BACKEND, BOTH),)
_TIMEOUT = 420
_OUT_OF_BUDGET = {"status": "skipped", "note": OUT_OF_BUDGET}
_LOST = {"status": "skipped", "note": "its process ended over another variant"}

Row = dict[str, Any]
Job = tuple[str, Sequence[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times whole models with and without tritonops. With no GPU it checks small versions of them under Triton's "
        "interpreter, and lists the calls that were replaced."
    )
    add = parser.add_argument
    add("--model", action="append", choices=list(MODELS), help="only this one; may be repeated")
    add("--out", type=Path, default=Path("tritonops-results"), metavar="DIR", help=f"for {FILE} (default: %(default)s)")
    add("--layout", choices=["channels_last", "contiguous"], default="channels_last", help="of the image models")
    add("--untimed", action="store_true", help="do as with no GPU, even if there is one")
    add("--budget", type=positive(float), default=math.inf, metavar="SECONDS", help="give up compiling after this time")
    cores = len(os.sched_getaffinity(0))
    add("--jobs", type=positive(int), default=cores, metavar="N", help="processes that compile at once")


def run(options: argparse.Namespace) -> int:
    deadline, timed = time.monotonic() + options.budget, torch.cuda.is_available() and not options.untimed
    console = open_console()
    options.out.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(options.model or MODELS))
    missing = {name: MODELS[name].package for name in names if not importlib.util.find_spec(MODELS[name].package)}
    rows: list[Row] = []
    device = torch.cuda.get_device_name() if timed else None
    tuned = len(store.cached(device).entries | store.shipped(device).entries) if device else 0
    results = {
        "version": VERSION,
        "timed": timed,
        "device": device,
        **vars(this_run()),
        "tuned_entries": tuned,
        "layout": options.layout,
        "skipped": {name: f"{package} is not installed" for name, package in missing.items()},
        "results": rows,
    }
    for name, package in missing.items():
        console.print(f'Skipping {name}: it needs {package}. In the checkout, run pip install ".[models]"')
    if len(missing) == len(names):
        return 2
    jobs = [(name, group) for name in names if name not in missing for group in (_TIMED if timed else _UNTIMED)]
    for first in range(0, len(jobs), options.jobs):
        wave = jobs[first : first + options.jobs]
        console.print(f"Preparing {', '.join(dict.fromkeys(name for name, _ in wave))}")
        for row in _run_wave(wave, options, timed, deadline):
            rows.append(row)
            write(options.out / FILE, json.dumps(results, indent=1) + "\n")
    _show(rows, timed, console)
    if timed:
        console.print(f"Timed on {device}, " + (f"with {tuned} tuned entries to draw on." if tuned else "untuned."))
    console.print(f"The results are in {printable(str(options.out / FILE))}")
    return int(any(row["status"] in ("wrong", "failed") for row in rows))


def _run_wave(wave: Sequence[Job], options: argparse.Namespace, timed: bool, deadline: float) -> Iterator[Row]:
    """Builds all at once, compiles all at once, and then times one at a time."""
    if time.monotonic() > deadline:
        yield from ({"model": model, "variant": name} | _OUT_OF_BUDGET for model, names in wave for name in names)
        return
    threads = str(max(1, len(os.sched_getaffinity(0)) // len(wave)))
    environment = {"TRITON_INTERPRET": str(int(not timed))}
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), threads)

    def ask(worker: Worker, function: Any, *args: Any, until: float = deadline) -> Row:
        try:
            return worker.call(function, *args, timeout=max(0, min(_TIMEOUT, until - time.monotonic())))
        except WorkerError as error:
            return _OUT_OF_BUDGET if time.monotonic() > until else {"status": "failed", "note": str(error)}

    def build_one(worker: Worker, job: Job) -> Row:
        return ask(worker, build, job[0], options.layout == "channels_last", timed)

    def prepare_all(worker: Worker, job: Job, built: Row) -> list[Row]:
        rows = [{"model": job[0], "variant": name} | built for name in job[1]]
        return [
            row | ask(worker, prepare, row["variant"], timed, lock) if row["status"] == "ok" else row for row in rows
        ]

    # Workers are closed first, which frees any thread that is waiting on one.
    with ThreadPoolExecutor(len(wave)) as pool, contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tritonops-bench-")))
        lock = folder / "device.lock"
        # An empty cache, so that Inductor reuses no choice that was measured on a busy GPU.
        environment |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": triton.knobs.cache.dir}
        workers = [stack.enter_context(contextlib.closing(Worker(environment))) for _ in wave]
        built = list(pool.map(build_one, workers, wave))
        for worker, rows in zip(workers, list(pool.map(prepare_all, workers, wave, built)), strict=True):
            for row in rows:
                if timed and row["status"] == "ok":
                    row |= ask(worker, measure, row["variant"], until=math.inf) if worker.alive else _LOST
                yield row


def _show(rows: Sequence[Row], timed: bool, console: Console) -> None:
    table = Table("model", "variant", box=None, pad_edge=False)
    for header in ["ms", "vs eager", "vs compiled"] * timed + ["error"]:
        table.add_column(header, justify="right")
    table.add_column("calls replaced")
    times = {(row["model"], row["variant"]): row["median_ms"] for row in rows if "median_ms" in row}
    for row in rows:
        own = row.get("median_ms")
        rivals = [times.get((row["model"], rival)) for rival in (EAGER, COMPILED)]
        speeds = [f"{own:.2f}" if own else "", *(f"{rival / own:.2f}x" if own and rival else "" for rival in rivals)]
        notes = [f"{count} x {what}" for what, count in row.get("swapped", {}).items()]
        notes += [f"left {count} x {what}" for what, count in row.get("left", {}).items()]
        if row["status"] != "ok":
            notes.insert(0, f"{row['status'].upper()} {printable(row.get('note', ''))}")
        error = "" if row.get("error") is None else f"{row['error']:.1e}"
        table.add_row(row["model"], row["variant"], *speeds * timed, error, "\n".join(notes))
    console.print(table)
    reference = "float32" if timed else "float64"
    console.print(
        f"The error is the largest difference from the untouched model in {reference}, over its largest output."
    )
    if not timed:
        console.print("Nothing was timed. Small versions of the models ran the kernels under Triton's interpreter.")
