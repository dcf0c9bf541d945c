"""Results and messages in the terminal."""

from __future__ import annotations

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from .._judging import targets
from .._results.records import Results, printable
from . import tables
from .tables import Table

_COLOURS = {"good": "green", "bad": "bold red"}
_WIDTH_OF_LOGS = 140


def open_console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_LOGS
    return console


def show(results: Results, console: Console) -> None:
    """The verdicts come last, where a terminal leaves them in sight."""
    show_table(tables.cases(results, brief=True), console)
    if results.timed and targets.workloads(results):
        for table in tables.verdicts(results):
            show_table(table, console)
    show_table(tables.faults(results), console)
    for line in (*tables.caveats(results), tables.headline(results)):
        say(console, line)


def say(console: Console, line: str) -> None:
    console.print(Text(printable(line)), soft_wrap=True)


def show_table(table: Table, console: Console) -> None:
    if not table.rows:
        return
    drawn = rich.table.Table(title=Text(table.title, "bold"), title_justify="left", box=rich.box.SIMPLE_HEAD)
    drawn.pad_edge, drawn.collapse_padding = False, True
    for i, header in enumerate(table.headers):
        drawn.add_column(header, justify="right" if table.is_numeric(i) else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell.text), _COLOURS.get(cell.tone, "")) for cell in row))
    console.print(drawn)
