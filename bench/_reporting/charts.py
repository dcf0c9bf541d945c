"""The report's charts, as SVG."""

from __future__ import annotations

import base64
import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .._judging import targets
from .._results.records import (
    COMPILE,
    COPY,
    EAGER,
    FLAGGEMS,
    FLASHINFER,
    FREEZING,
    LABELS,
    LIGER,
    MAX_AUTOTUNE,
    OURS,
    RIVALS,
    UNTUNED,
    VLLM,
    Case,
    Results,
)
from . import tables

_MAX_ROWS = 60  # of one chart: beyond that, the worst and the best half of so many
_MAX_LABEL = 34
_STYLE = {
    "text.parse_math": False,  # a dollar sign in a user's name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "tritonops",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e6ea",
    "legend.frameon": False,
}
# Okabe and Ito's colours, and a marker each, so that neither is needed alone.
_LOOKS = {
    OURS: ("#0072b2", "o"),
    UNTUNED: ("#56b4e9", "."),
    COPY: ("#555555", ""),
    EAGER: ("#d55e00", "s"),
    COMPILE: ("#009e73", "^"),
    MAX_AUTOTUNE: ("#e69f00", "v"),
    FREEZING: ("#8c6d1f", "<"),
    LIGER: ("#cc79a7", "D"),
    FLAGGEMS: ("#000000", "x"),
    VLLM: ("#f0e442", "P"),
    FLASHINFER: ("#999999", "*"),
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


class Chart(NamedTuple):
    title: str
    uri: str


def draw(results: Results) -> dict[str, list[Chart]]:
    """By the section of the page that they belong in."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text, not these
        return {
            "Speed-up by family": list(_speed_ups(results)),
            "Bandwidth against size": list(_bandwidth(results)),
            "Size sweeps": list(_sweeps(results)),
        }


def _speed_ups(results: Results) -> Iterator[Chart]:
    for family, members in tables.by_family(results).items():
        cases = [case for case, _ in targets.ranked(members, lambda case: targets.speed_up(case, *RIVALS))]
        title = family.capitalize()
        if len(cases) > _MAX_ROWS:
            cases = cases[: _MAX_ROWS // 2] + cases[-_MAX_ROWS // 2 :]
            title += f": the worst and best {_MAX_ROWS // 2}"
        if not cases:
            continue
        axes = _axes(height=1.1 + 0.19 * len(cases))
        for name in RIVALS:
            if points := [(value, i) for i, case in enumerate(cases) if (value := targets.speed_up(case, name))]:
                colour, marker = _LOOKS[name]
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=LABELS[name], markersize=5)
        axes.set_xscale("log", base=2)
        low, high = min(axes.get_xlim()[0], 0.5), max(axes.get_xlim()[1], 4)
        axes.axvspan(low, 1, color="#fbeae7", zorder=0)
        axes.axvline(1, color="#555555", linewidth=1)
        axes.set(xlim=(low, high), ylim=(len(cases) - 0.4, -0.6), xlabel="speed-up; tritonops is slower where shaded")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
        axes.set_yticks(range(len(cases)), [_short(case.name) for case in cases])
        yield _finish(axes, title)


def _bandwidth(results: Results) -> Iterator[Chart]:
    """Without the ops that arithmetic limits."""
    cases = [case for case in targets.workloads(results) if case.plan and not case.plan.flops]
    cases.sort(key=_megabytes)
    axes = _axes(height=4.2)
    for name in (COPY, EAGER, COMPILE, MAX_AUTOTUNE, OURS):
        _plot_bandwidth(axes, cases, name, _megabytes, targets.bandwidth, joined=name == COPY)
    if axes.lines:
        axes.set(xscale="log", xlabel="MB that the call must move", ylabel="TB/s", ylim=(0, None))
        axes.xaxis.set_major_formatter(_PLAIN)
        axes.xaxis.set_minor_formatter(NullFormatter())
        yield _finish(axes, "Every memory-bound workload, under the copy's ceiling")


def _sweeps(results: Results) -> Iterator[Chart]:
    for series in dict.fromkeys(case.sweep for case in results.cases if case.sweep):
        cases = [case for case in results.cases if case.sweep == series and case.time(OURS) and case.position]
        cases.sort(key=lambda case: case.position)
        if not cases:
            continue
        axes = _axes(height=3.8)
        for name in (COPY, *RIVALS, OURS):
            _plot_bandwidth(axes, cases, name, lambda case: case.position, _single_pass_bandwidth, joined=True)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_locator(LogLocator(2, numticks=20))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda n, _: f"{n / 1024:g}K" if n > 1024 else f"{n:g}"))
        axes.set(
            ylabel="TB/s, counting one read and one write",
            ylim=(0, 1.1 * axes.get_ylim()[1]),
            xlabel="labels mark where the algorithm changes",
        )
        for algorithm, stretch in itertools.groupby(cases, _algorithm):
            start = next(stretch).position
            axes.axvline(start, color="#999999", linewidth=0.8, linestyle=":")
            axes.text(start, 0.99, f" {algorithm}", transform=axes.get_xaxis_transform(), va="top", color="#555555")
        yield _finish(axes, series)


def _single_pass_bandwidth(case: Case, name: str) -> float | None:
    """Crediting a second read, as the floor does, would hide the very cliff that a sweep is there to show."""
    credited = targets.bandwidth(case, name)
    if not credited or not case.plan or name == COPY:
        return credited
    return credited * case.plan.operand_bytes / case.plan.floor_bytes


def _plot_bandwidth(
    axes: Axes,
    cases: Sequence[Case],
    name: str,
    place: Callable[[Case], float],
    bandwidth: Callable[[Case, str], float | None],
    joined: bool,
) -> None:
    if points := [(place(case), height) for case in cases if (height := bandwidth(case, name))]:
        colour, marker = _LOOKS[name]
        line = "--" if name == COPY else "-" if joined else ""
        x, y = zip(*points, strict=True)
        axes.plot(x, y, linestyle=line, marker=marker, color=colour, label=LABELS[name], markersize=4, linewidth=1.2)


def _megabytes(case: Case) -> float:
    return case.plan.floor_bytes / 1e6 if case.plan else 0


def _algorithm(case: Case) -> str:
    return _short(case.plan.config.partition("(")[0]) if case.plan else ""


def _short(text: str) -> str:
    return text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"


def _axes(height: float) -> Axes:
    return Figure(figsize=(9, height), layout="constrained").subplots()


def _finish(axes: Axes, title: str) -> Chart:
    figure, drawing = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.legend(loc="outside upper center", ncols=6)
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    # As an image, not inline: nothing inside one can run, or clash with the page's ids.
    return Chart(title, f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}")
