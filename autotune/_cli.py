"""The arguments of `tritonops-tune`."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritonops._configs import store
from tritonops._configs.table import TableError
from tritonops._core.target import TARGETS
from tritonops._integration.operator import OPERATORS
from tritonops._tuning import workloads as _workloads
from tritonops._tuning.workloads import Workload, WorkloadError

from . import _cache, _run
from ._errors import Refusal

_SINGLE_CALL = ("shape", "dtype", "channels_last", "arg", "tensor")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 if a case failed, 2 if the command was refused, and 130 after Ctrl-C."""
    options = _parser().parse_args(argv)
    try:
        status: int = options.command(options) or 0
        sys.stdout.flush()
    except (Refusal, TableError, WorkloadError) as error:
        print(f"tritonops-tune: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("tritonops-tune: interrupted; whatever was finished is saved", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tritonops-tune",
        description="Measures kernel configurations on this GPU, and keeps the winners for later processes.",
        epilog="The cache is in $TRITONOPS_CACHE_DIR, or else in the user's cache folder.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="tune the cases that the cache lacks")
    run.set_defaults(command=_run_command)
    run.add_argument("--workloads", type=Path, metavar="FILE", help="default: the shipped workloads")
    run.add_argument("--filter", default="", metavar="REGEX", help="only the cases whose names match")
    run.add_argument("--budget", type=_seconds, default=math.inf, metavar="SECONDS", help="start no case after this")
    run.add_argument("--retune", action="store_true", help="also measure the cases that the cache has")
    run.add_argument("--log", type=Path, metavar="FILE", help="append a JSON line a case, with every candidate")
    run.add_argument("--export", type=Path, metavar="FILE", help="add this GPU's entries to FILE, after each case")
    run.add_argument("--jobs", type=_count, metavar="N", help="compiling processes; default: one a core, at most 16")
    run.add_argument("--dry-run", action="store_true", help="only compile and list the candidates; needs no GPU")
    run.add_argument("--target", choices=TARGETS, help="the GPU of a dry run; default: this machine's, or h100")
    call = run.add_argument_group("a single call, in place of a workload file")
    call.add_argument("--op", help="such as group_norm")
    call.add_argument("--shape", type=_shape, metavar="N,C,...", help="of the input")
    call.add_argument("--dtype", choices=_workloads.DTYPES, metavar="DTYPE", help="of all tensors; default: float16")
    call.add_argument("--channels-last", action="store_true", help="the input's layout")
    call.add_argument("--arg", action="append", type=_pair, metavar="NAME=VALUE", help="such as kernel_size=3,3")
    call.add_argument("--tensor", action="append", type=_tensor, metavar="NAME=SHAPE", help="such as weight=320")

    show = commands.add_parser("show", help="list the cache's entries, and the shipped tables")
    show.set_defaults(command=lambda options: _cache.show(options.device))
    export = commands.add_parser("export", help="write one GPU model's entries to a file")
    export.set_defaults(command=lambda options: _cache.export(options.file, options.device))
    merge = commands.add_parser("import", help="add an exported file's entries to the cache")
    merge.set_defaults(command=lambda options: _cache.merge(options.file))
    clear = commands.add_parser("clear", help="delete the cache's entries")
    clear.set_defaults(command=lambda options: _cache.clear(options.device))
    for command in (export, merge):
        command.add_argument("file", type=Path, metavar="FILE")
    for command in (show, export, clear):
        command.add_argument("--device", type=_device, metavar="NAME", help="words of a GPU model's name, such as H100")
    return parser


def _run_command(options: argparse.Namespace) -> int:
    if options.op is None:
        if stray := next((name for name in _SINGLE_CALL if getattr(options, name)), None):
            raise Refusal(f"--{stray.replace('_', '-')} describes a single call, and needs --op")
        workloads = _workloads.load(options.workloads, options.filter)
    else:
        workloads = [_single_call(options)]
    if options.dry_run:
        if options.export:
            raise Refusal("--export does not go with --dry-run, which measures nothing")
        return _run.rehearse(workloads, TARGETS.get(options.target), options.budget, options.jobs, options.log)
    if options.target:
        raise Refusal("--target needs --dry-run: times are measured on this machine's GPU")
    return _run.tune(workloads, options.retune, options.budget, options.jobs, options.log, options.export)


def _single_call(options: argparse.Namespace) -> Workload:
    if options.workloads or options.filter:
        raise Refusal("--op gives a single call, so it does not go with --workloads or --filter")
    if options.shape is None:
        raise Refusal("--op needs --shape")
    input = {"shape": options.shape, "dtype": options.dtype or "float16"}
    if options.channels_last:
        input["layout"] = "channels_last"
    spellings = OPERATORS[options.op].definition.spellings if options.op in OPERATORS else {}
    names = [name for name, _ in (*(options.tensor or ()), *(options.arg or ()))]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise Refusal(f"the argument {twice!r} is given twice")
    args = dict(options.tensor or ())
    for name, text in options.arg or ():
        value = _value(text)
        only_sequences = name in spellings and spellings[name].types == (tuple, list)
        args[name] = [value] if only_sequences and not isinstance(value, list) else value
    name = f"{options.op}_{'x'.join(map(str, options.shape))}"
    return _workloads.parse({"name": name, "op": options.op, "input": input, "args": args})


def _value(text: str) -> Any:
    """JSON, but a word needs no quotes and a list no brackets."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null", "inf": "Infinity"}.get(text, text))
    except (ValueError, RecursionError):
        return [_value(item.strip()) for item in text.strip("[]()").split(",") if item] if "," in text else text


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name, value


def _tensor(text: str) -> tuple[str, dict[str, Any]]:
    name, shape = _pair(text)
    return name, {"shape": _shape(shape)}


def _shape(text: str) -> list[int]:
    try:
        return [int(size) for size in text.replace("x", ",").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected sizes such as 2,320,64,64, got {text!r}") from None


def _device(text: str) -> str:
    if not store.slug(text):
        raise argparse.ArgumentTypeError(f"expected words of a GPU model's name, such as H100, got {text!r}")
    return text


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 256:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to 256, got {text!r}")
    return int(text)
