"""What there is to run: workloads as rows of the results, the size sweeps, and the order that tells most soonest."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tritonops._integration.operator import OPERATORS
from tritonops._tuning.workloads import TensorSpec, Workload, parse

from .._results.records import Case

OUT_OF_BUDGET = "the time budget ran out"
OUT_OF_MEMORY = "too large for the device's free memory"

# Powers of two fill their tiles, so a few widths in between show what the others pay.
_WIDTHS = sorted([*(64 << i for i in range(13)), 5120, 12288, 40960])
_SIDES = [8 << i for i in range(8)]


class Job(NamedTuple):
    workload: Workload
    case: Case
    rivals: tuple[str, ...] = ()  # to be timed beside it

    @classmethod
    def of(cls, workload: Workload, sweep: str = "", position: int = 0) -> Job:
        family = OPERATORS[workload.op].definition.family(workload.arguments())
        case = Case(workload.name, workload.op, family, spelled(workload), workload.model, sweep, position)
        return cls(workload, case)


def spelled(workload: Workload) -> str:
    """The call on one line."""

    def spell(value: Any) -> str:
        if not isinstance(value, TensorSpec):
            return repr(value)
        written = value.to_json()
        text = f"{written.pop('dtype')}{written.pop('shape')}"
        return " ".join([text, *(value if key == "layout" else f"{key} {value}" for key, value in written.items())])

    args = [f"{name}={spell(value)}" for name, value in sorted(workload.args.items())]
    return f"{workload.op}({', '.join([spell(workload.input), *args])})"


def sweep_jobs(pattern: re.Pattern[str]) -> list[Job]:
    return [
        Job.of(parse(case), series, position)
        for series, position, case in _sweep_points()
        if pattern.search(case["name"])
    ]


def most_telling_first(jobs: Sequence[Job]) -> list[Job]:
    """The largest case of every op, then the second largest, and so on: a run cut short is still a fair sample."""
    by_op: dict[str, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: -job.workload.input.view.nbytes):
        by_op[job.case.sweep or job.case.op].append(job)
    turns = [job for turn in itertools.zip_longest(*by_op.values()) for job in turn if job]
    return sorted(turns, key=lambda job: bool(job.case.sweep))


def _sweep_points() -> Iterator[tuple[str, int, dict[str, Any]]]:
    def case(name: str, op: str, input: dict[str, Any], width: int, **args: Any) -> dict[str, Any]:
        affine = {"weight": {"shape": [width]}, "bias": {"shape": [width]}}
        return {"name": f"sweep_{name}", "op": op, "input": input | {"dtype": "bfloat16"}, "args": args | affine}

    for width in _WIDTHS:
        rows = {"shape": [(1 << 27) // width, width]}
        point = case(f"rows_{width}", "layer_norm", rows, width, normalized_shape=[width])
        yield "Layer norm of 2^27 elements, by row width", width, point
    for label, name, layout in (("contiguous", "nchw", {}), ("channels-last", "nhwc", {"layout": "channels_last"})):
        for side in _SIDES:
            image = {"shape": [2, 128, side, side]} | layout
            point = case(f"gn_{name}_{side}", "group_norm", image, 128, num_groups=32, activation="silu")
            yield f"Group norm + SiLU of 2x128 planes, {label}, by side", side, point
