"""The entry point. The exit status is 1 for a wrong result or a regression, and 2 for bad input."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence

from tritonops._core.files import cause
from tritonops._tuning.worker import WorkerError
from tritonops._tuning.workloads import WorkloadError

from ._results.records import ResultsError, printable

_EXTRAS = ("rich", "jinja2", "matplotlib")


def main(argv: Sequence[str] | None = None) -> int:
    if missing := [package for package in _EXTRAS if not importlib.util.find_spec(package)]:
        return _refuse(f'{", ".join(missing)} must be installed: in the checkout, run pip install ".[bench]"')
    from ._commands import dispatch

    try:
        return dispatch(sys.argv[1:] if argv is None else argv)
    except (WorkloadError, ResultsError) as error:
        return _refuse(str(error))
    except WorkerError as error:
        return _refuse(f"a worker could not start: {error}")
    except OSError as error:
        return _refuse(f"{error.filename}: {cause(error)}" if error.filename else cause(error))
    except KeyboardInterrupt:
        return 130


def _refuse(message: str) -> int:
    print(f"tritonops-bench: {printable(message)}", file=sys.stderr)
    return 2
