"""Renders results as a self-contained page, and as a Markdown summary."""

from __future__ import annotations

import re
from pathlib import Path

import jinja2

from .._judging.accuracy import ROUNDING_ALLOWANCE
from .._results.records import Results, printable
from . import charts, tables

PAGE, SUMMARY = "report.html", "summary.md"

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$@#]|:(?=//)|(?<![^\W_])_|_(?![^\W_])")  # but snake_case needs no escapes


def write(results: Results, folder: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters["markdown"] = lambda text: _MARKDOWN.sub(r"\\\g<0>", text)
    context = {
        "results": results,
        "tables": tables,
        "charts": charts.draw(results) if results.timed else {},
        "rounding_allowance": ROUNDING_ALLOWANCE,
    }
    for name in (PAGE, SUMMARY):
        (folder / name).write_text(templates.get_template(f"{name}.jinja").render(context), encoding="utf-8")
