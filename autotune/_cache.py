"""The commands that manage stored entries: show, export, import and clear."""

from __future__ import annotations

import sys
from pathlib import Path

from tritonops._configs import store
from tritonops._configs.table import Table, TableError

from ._errors import Refusal
from ._report import comparison, counted


def show(device: str | None) -> int:
    status, paths = 0, _paths(device)
    if not paths:
        print(_nothing(device))
    for path in paths:
        try:
            table = Table.read(path)
        except TableError as error:
            print(f"tritonops-tune: {error}", file=sys.stderr)
            status = 1
            continue
        print(f"{table.device}: {_size(table)} in {path}")
        for entry in table.entries.values():
            print(f"  {entry.name}: {comparison(entry.heuristic_microseconds, entry.microseconds)}  {entry.config}")
            print(f"    {entry.key.call}; fixed sizes {list(entry.key.fixed)}, free sizes {list(entry.key.free)}")
        for stack, _, name, times in table.verdicts.values():
            print(
                f"  {name}: {times.ours:.2f} us, Inductor {times.inductor:.2f} us, {'taken' if times.wins else 'left'}"
            )
            graphs = "with" if stack.cuda_graphs else "without"
            print(f"    torch {stack.torch}, triton {stack.triton}, tritonops {stack.tritonops}, {graphs} CUDA graphs")
    for table in store.shipped_tables(store.SHIPPED).values():
        if _names(device, table.device):
            print(f"{table.device}: {_size(table)} shipped with tritonops")
    return status


def export(file: Path, device: str | None) -> None:
    paths = _paths(device)
    if not paths:
        raise Refusal(_nothing(device))
    tables = [Table.read(path) for path in paths]
    if len(tables) > 1:
        raise Refusal(f"a file holds one GPU model: choose with --device among {', '.join(t.device for t in tables)}")
    tables[0].write(file)
    print(f"Exported {_size(tables[0])} for {tables[0].device} to {file}")


def merge(file: Path) -> None:
    table = Table.read(file)
    store.add(table.device, table.entries.values(), table.verdicts.values())
    print(f"Imported {_size(table)} for {table.device} into {store.path_of(table.device)}")


def clear(device: str | None) -> None:
    paths = _paths(device)
    if device and len(paths) > 1:
        raise Refusal(f"--device {device!r} fits several GPU models: choose among {', '.join(map(_model, paths))}")
    for path in paths:
        store.remove(path)
        print(f"Deleted {path}")
    if not paths:
        print(_nothing(device))


def _paths(device: str | None) -> list[Path]:
    """By file name, so that a damaged file can be named too. A whole name wins over those that contain it."""
    paths = store.paths()
    if device and store.path_of(device) in paths:
        return [store.path_of(device)]
    return [path for path in paths if _names(device, _model(path))]


def _names(device: str | None, model: str) -> bool:
    """By whole words: A10 is neither an A10G nor an A100. No `device` at all stands for every model."""
    return not device or f"-{store.slug(device)}-" in f"-{store.slug(model)}-"


def _model(path: Path) -> str:
    return path.name.removesuffix(store.SUFFIX)


def _size(table: Table) -> str:
    verdicts = f" and {counted(len(table.verdicts), 'verdict')}" if table.verdicts else ""
    return counted(len(table.entries), "entry", "entries") + verdicts


def _nothing(device: str | None) -> str:
    return f"{store.directory()} holds no entries" + (f" for {device!r}" if device else "")
