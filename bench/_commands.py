"""The command's options, and what each subcommand does with them."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console

from tritonops._tuning import workloads as _workloads

from ._cases import implementations
from ._cases.jobs import Job, sweep_jobs
from ._judging.compare import compare
from ._models import command as models
from ._options import positive
from ._reporting import documents, tables
from ._reporting.terminal import open_console, say, show, show_table
from ._results import storage
from ._results.merging import merge, timings_in
from ._results.records import RIVALS, Results
from ._results.storage import RESULTS
from ._running import benchmark
from ._running.meter import Meter

MAX_CASES = 2000  # of one run, whose results then stay under the size limit of a file

_PROGRAM = "tritonops-bench"
_DEFAULT_FOLDER = Path("tritonops-results")
_ABOUT = """\
Checks tritonops on workloads from real models, and times it beside PyTorch and
a device copy. With no GPU it checks the kernels under Triton's interpreter,
compiles them for an H100, and times nothing."""
_OTHERS = f"""\
other commands, each with a --help:
  {_PROGRAM} report RESULTS...  render saved results, merged if several
  {_PROGRAM} compare OLD NEW    show what changed beyond the noise
  {_PROGRAM} models             whole models: eager, patched and compiled"""


def dispatch(argv: Sequence[str]) -> int:
    commands = {
        "report": (_report_arguments, _render),
        "compare": (_compare_arguments, _compare),
        "models": (models.add_arguments, models.run),
    }
    if argv and argv[0] in commands:
        add_arguments, command = commands[argv[0]]
        parser, argv = argparse.ArgumentParser(f"{_PROGRAM} {argv[0]}"), argv[1:]
    else:
        add_arguments, command = _benchmark_arguments, _benchmark
        parser = argparse.ArgumentParser(_PROGRAM, None, _ABOUT, _OTHERS, [], argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    return command(parser.parse_args(argv))


def _benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--filter", type=_pattern, default="", metavar="REGEX", help="only the cases whose names match")
    add("--workloads", type=Path, metavar="FILE", help="a workload file, in place of the shipped one")
    add("--out", type=Path, default=_DEFAULT_FOLDER, metavar="DIR", help="where results go (default: %(default)s)")
    add("--budget", type=positive(float), default=math.inf, metavar="SECONDS", help="start no case after this time")
    add(
        "--rivals",
        type=_rival_names,
        metavar="LIST",
        help=f"none, or some of {','.join(RIVALS)} (default: all installed)",
    )
    add(
        "--sweeps",
        action=argparse.BooleanOptionalAction,
        help="the size sweeps (default: on a GPU, without --workloads)",
    )
    add(
        "--resume",
        nargs="*",
        type=Path,
        metavar="RESULTS",
        help="run only what these results, and those in --out, lack or have for other code; and merge them all",
    )
    add("--warm", action="store_true", help="use Triton's usual kernel cache, and so time no first call")
    add("--untimed", action="store_true", help="do as with no GPU, even if there is one")
    add("--jobs", type=positive(int), metavar="N", help="processes that compile at once (default: one per core)")


def _benchmark(options: argparse.Namespace) -> int:
    meter = Meter() if torch.cuda.is_available() and not options.untimed else None
    jobs = _jobs(options, sweeps=bool(meter and not options.workloads) if options.sweeps is None else options.sweeps)
    rivals = implementations.installed() if options.rivals is None else options.rivals
    jobs = [job._replace(rivals=tuple(rivals)) for job in jobs] if meter else jobs
    paths = [] if options.resume is None else [*options.resume, *options.out.glob(RESULTS)]
    earlier = [storage.load(path) for path in paths]
    options.out.mkdir(parents=True, exist_ok=True)
    console, status = open_console(), 0
    if not meter:
        console.print("Untimed run" if options.untimed else "No GPU was found", end=": nothing will be timed.\n")
    try:
        benchmark.run(
            jobs, benchmark.Settings(options.out, meter, options.jobs, options.budget, options.warm), console, earlier
        )
    except KeyboardInterrupt:
        status = 130
    results = storage.load(options.out / RESULTS)
    _publish(results, options.out, console)
    faulty = not {case.name for case in results.faults}.isdisjoint(job.case.name for job in jobs)
    if faulty and (options.out / benchmark.LOG).exists():
        say(console, f"Tracebacks are in {options.out / benchmark.LOG}")
    return status or int(faulty)


def _jobs(options: argparse.Namespace, sweeps: bool) -> list[Job]:
    points = sweep_jobs(options.filter) if sweeps else []
    # A filter that picks points of a sweep need not match a workload as well, which `load` would insist on.
    workloads = _workloads.load(options.workloads, "" if points else options.filter.pattern)
    workloads = [workload for workload in workloads if options.filter.search(workload.name)]
    for workload in workloads:
        if workload.request().is_empty:
            raise _workloads.WorkloadError(f"case {workload.name!r}: input.shape leaves nothing to compute")
    if len(workloads) > MAX_CASES:
        raise _workloads.WorkloadError(f"a run takes at most {MAX_CASES} cases, got {len(workloads)}: use --filter")
    names = {workload.name for workload in workloads}
    return [*map(Job.of, workloads), *(point for point in points if point.case.name not in names)]


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Renders saved results. Several, from one kind of device, are merged: the latest attempt stands."
    )
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS", help="a results file, or its folder")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: beside the results; needed to merge")
    parser.set_defaults(refuse=parser.error)


def _render(options: argparse.Namespace) -> int:
    first, *others = options.results
    if others and not options.out:
        options.refuse(f"merging writes a new {RESULTS}, so it needs --out")
    parts = [storage.load(path) for path in options.results]
    results = merge(parts) if others else parts[0]
    folder = options.out or (first if first.is_dir() else first.parent)
    folder.mkdir(parents=True, exist_ok=True)
    if others:
        results = merge([results, *timings_in(folder, results)])
        storage.save(results, folder / RESULTS)
    _publish(results, folder, open_console())
    return 0


def _compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Shows what changed for tritonops beyond the noise, and exits with 1 if anything got worse."
    add = parser.add_argument
    add("old", type=Path, metavar="OLD", help="a results file, or its folder")
    add("new", type=Path, metavar="NEW")
    add("--threshold", type=positive(float), default=3.0, metavar="PERCENT", help="the least change (default: 3)")
    add("--across-devices", action="store_true", help="compare even if the runs are of different devices")


def _compare(options: argparse.Namespace) -> int:
    old, new, console = storage.load(options.old), storage.load(options.new), open_console()
    found = compare(old, new, options.threshold / 100, options.across_devices)
    show_table(tables.changes(found), console)
    if old.device.name != new.device.name:
        say(console, f"The devices differ: OLD is {old.device.name}, and NEW is {new.device.name}.")
    if not new.timed:
        say(console, "Nothing was timed: these are outcomes and static figures.")
    if found.left_out:
        say(console, f"Not in both runs, or not the same call: {', '.join(found.left_out)}")
    changed = len({change.case for change in found.changes})
    say(console, f"Cases: {found.compared} compared, {changed} changed, {found.regressions} worse.")
    return int(found.regressions > 0)


def _publish(results: Results, folder: Path, console: Console) -> None:
    documents.write(results, folder)
    show(results, console)
    say(console, f"The report is {folder / documents.PAGE}, with a summary in {folder / documents.SUMMARY}")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return _workloads.name_filter(text)
    except _workloads.WorkloadError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _rival_names(text: str) -> list[str]:
    names = [] if text == "none" else [name.strip() for name in text.split(",")]
    for name in names:
        if name not in RIVALS:
            raise argparse.ArgumentTypeError(f"must be none, or some of {','.join(RIVALS)}, got {name!r}")
        if name not in implementations.installed():
            raise argparse.ArgumentTypeError(
                f"{name} needs the package {implementations.PACKAGES[name]}, which is missing"
            )
    return [name for name in RIVALS if name in names]
