"""The project's performance targets, and how a set of results stands against them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from tritonops._integration.definition import Family

from .._results.records import COMPILE, COPY, EAGER, FREEZING, MAX_AUTOTUNE, OURS, UNTUNED, Case, Results

LARGE_BYTES = 64_000_000
TINY_BYTES = 1_000_000
CORE_FAMILIES: tuple[Family, ...] = ("row norms", "channel norms", "other norms", "pooling")

Figure = Callable[[Case], float | None]
Scope = Callable[[Case], bool]


def speed_up(case: Case, *rivals: str) -> float | None:
    """Over the fastest of `rivals` that has a time."""
    ours, theirs = case.time(OURS), [time.median for name in rivals if (time := case.time(name))]
    return min(theirs) / ours.median if ours and theirs else None


def over_eager(case: Case) -> float | None:
    return speed_up(case, EAGER)


def over_compile(case: Case) -> float | None:
    return speed_up(case, COMPILE, MAX_AUTOTUNE)


def share_of_floor(case: Case) -> float | None:
    return speed_up(case, COPY)


def bandwidth(case: Case, name: str = OURS) -> float | None:
    """In TB/s. Every implementation is credited with the floor's bytes, whatever it really moves."""
    time = case.time(name)
    return case.plan.floor_bytes / time.median / 1e6 if time and case.plan else None


def teraflops(case: Case, name: str = OURS) -> float | None:
    time = case.time(name)
    return case.plan.flops / time.median / 1e6 if time and case.plan and case.plan.flops else None


def large_share_of_floor(case: Case) -> float | None:
    return share_of_floor(case) if case.plan and case.plan.floor_bytes >= LARGE_BYTES else None


def over_untuned(case: Case) -> float | None:
    return speed_up(case, UNTUNED) if case.plan and case.plan.is_tuned else None


def _tiny_wall(case: Case) -> float | None:
    ours, eager = (getattr(case.measurements.get(name), "wall_us", None) for name in (OURS, EAGER))
    return ours / eager if ours and eager and case.plan and case.plan.floor_bytes < TINY_BYTES else None


def _share_of_allowance(case: Case) -> float | None:
    """Measured where there was a device, and otherwise the plan's scratch."""
    if case.plan is None:
        return None
    measured = getattr(case.measurements.get(OURS), "extra_bytes", None)
    return (case.plan.scratch_bytes if measured is None else measured) / max(1 << 20, 0.02 * case.plan.input_bytes)


def _families(*families: Family) -> Scope:
    return lambda case: case.family in families


def _ops(pattern: str) -> Scope:
    return lambda case: bool(re.fullmatch(pattern, case.op))


@dataclass(frozen=True)
class Target:
    subject: str
    covers: Scope
    figure: Figure
    bound: float
    every_case: bool = False  # otherwise the geometric mean
    at_most: bool = False
    percent: bool = False

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.percent else f"{value:.2f}x"

    @property
    def goal(self) -> str:
        bound = f"{self.bound:.0%}" if self.percent else f"{self.bound:g}x"
        return f"{'every case' if self.every_case else 'mean'} {'≤' if self.at_most else '≥'} {bound}"

    def allows(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


@dataclass(frozen=True)
class Verdict:
    target: Target
    figures: list[tuple[Case, float]]  # the worst first

    @property
    def value(self) -> float:
        return self.figures[0][1] if self.target.every_case else geometric_mean(value for _, value in self.figures)

    @property
    def word(self) -> str:
        return "not measured" if not self.figures else "met" if self.target.allows(self.value) else "missed"

    @property
    def detail(self) -> str:
        if not self.figures:
            return ""
        count = f"{len(self.figures)} case{'s' * (len(self.figures) != 1)}"
        if not self.target.every_case:
            return count
        outside = sum(not self.target.allows(value) for _, value in self.figures)
        return f"{f'{outside} of {count} miss' if outside else count}; worst {self.figures[0][0].name}"


_CORE = _families(*CORE_FAMILIES)
_FLOOR, _COMPILED = "Share of copy bandwidth, 64 MB and more", "Speed-up over the better torch.compile"
CORE = (
    Target(_FLOOR, _CORE, large_share_of_floor, 0.95, percent=True),
    Target(_FLOOR, _CORE, large_share_of_floor, 0.75, every_case=True, percent=True),
    Target("Speed-up over eager PyTorch", _CORE, over_eager, 3),
    Target("Speed-up over eager PyTorch", _CORE, over_eager, 1, every_case=True),
    Target(_COMPILED, _CORE, over_compile, 1.45),
    Target(_COMPILED, _CORE, over_compile, 0.97, every_case=True),
    Target("Untuned time over tuned", _CORE, over_untuned, 1.1, at_most=True),
    Target("Wall time over eager PyTorch's, under 1 MB", _CORE, _tiny_wall, 1.5, every_case=True, at_most=True),
    Target(
        "Extra memory, of 2% of the input or 1 MiB",
        _CORE,
        _share_of_allowance,
        1,
        every_case=True,
        at_most=True,
        percent=True,
    ),
)
BY_OP = (
    Target("Pooling windows: speed-up over eager", _ops("(max|avg|lp)_pool.d"), over_eager, 2),
    Target("Global and adaptive max pooling: speed-up over eager", _ops("adaptive_max_pool.d"), over_eager, 5),
    Target("Local response norm: speed-up over eager", _ops("local_response_norm"), over_eager, 6),
    Target("Global response norm: speed-up over eager", _ops("global_response_norm"), over_eager, 2.5),
)
LAYERS = (
    Target(
        "Elementwise, softmax: share of copy bandwidth, 64 MB and more",
        _families("elementwise"),
        large_share_of_floor,
        0.9,
        percent=True,
    ),
    Target("matmul, linear: speed-up over eager (cuBLAS)", _families("matrix products"), over_eager, 0.85),
    Target("Dense conv2d: speed-up over eager (cuDNN)", _families("dense convolution"), over_eager, 0.8),
    Target("Depthwise conv2d: speed-up over eager (cuDNN)", _families("depthwise convolution"), over_eager, 1),
    Target(
        "Layers with a norm: speed-up over the best torch.compile",
        lambda case: case.time(FREEZING) is not None,
        lambda case: speed_up(case, COMPILE, MAX_AUTOTUNE, FREEZING),
        1,
        every_case=True,
    ),
)


def workloads(results: Results) -> list[Case]:
    """The cases that count: right ones, and no points of a sweep."""
    return [case for case in results.cases if case.status == "ok" and not case.sweep]


def ranked(cases: Sequence[Case], figure: Figure) -> list[tuple[Case, float]]:
    """The cases that have the figure, the lowest first."""
    return sorted(((case, value) for case in cases if (value := figure(case)) is not None), key=lambda pair: pair[1])


def judge(results: Results, targets: Sequence[Target]) -> list[Verdict]:
    verdicts = []
    for target in targets:
        figures = ranked([case for case in workloads(results) if target.covers(case)], target.figure)
        verdicts.append(Verdict(target, figures[::-1] if target.at_most else figures))
    return verdicts
