"""The models' results in the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from .._results.records import printable
from .variants import AUTOTUNED, COMPILED, EAGER, Row


def show(rows: Sequence[Row], timed: bool, console: Console) -> None:
    table = Table(Column("model", overflow="fold"), "variant", box=None, pad_edge=False)
    for header in ["ms", "vs eager", "vs compiled", "vs max-autotune"] * timed + ["error", "our launches", "our MB"]:
        table.add_column(header, justify="right")
    table.add_column("calls replaced")
    times = {(row["model"], row["variant"]): row["median_ms"] for row in rows if "median_ms" in row}
    for row in rows:
        own = row.get("median_ms")
        rivals = [times.get((row["model"], rival)) for rival in (EAGER, COMPILED, AUTOTUNED)]
        speeds = [f"{own:.2f}" if own else "", *(f"{rival / own:.2f}x" if own and rival else "" for rival in rivals)]
        notes = [f"{count} x {what}" for what, count in row.get("swapped", {}).items()]
        notes += [f"left {count} x {what}" for what, count in row.get("left", {}).items()]
        if row["status"] != "ok":
            notes.insert(0, f"{row['status'].upper()} {row.get('note', '')}")
        error = "" if row.get("error") is None else f"{row['error']:.1e}"
        ours = [f"{row['launches']:,}", f"{row['bytes_moved'] / 1e6:,.2f}"] if row.get("launches") else ["", ""]
        table.add_row(row["model"], row["variant"], *speeds * timed, error, *ours, "\n".join(map(printable, notes)))
    console.print(table)
    console.print(
        "The error is the largest difference from the untouched model in a wider dtype, over its largest output."
    )
