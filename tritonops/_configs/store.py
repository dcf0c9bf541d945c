"""Where tables live: the user's cache, one file for each GPU model, and those that ship with the package.

Readers take no lock, since a file is only ever replaced whole. Writers hold one from reading to replacing.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .._core.files import cause, remove_drafts
from .table import Entry, Table, TableError, Verdict

SHIPPED = Path(__file__).with_name("tables")

SUFFIX = ".tuning.json"  # the folder may be one of the user's own, with other JSON in it
_LOCK_TIMEOUT = 60  # seconds; a writer needs milliseconds, and a lock ends with its process

on_change: list[Callable[[], None]] = []  # called when this process has changed what a lookup finds
_on_trial: dict[str, Table] = {}  # by device
_warned: set[str] = set()


def directory() -> Path:
    if chosen := os.environ.get("TRITONOPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("tritonops")


def slug(device: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", device.lower()))


def path_of(device: str) -> Path:
    return directory() / (slug(device) + SUFFIX)


def paths() -> list[Path]:
    return sorted(directory().glob(f"*{SUFFIX}"))


def read(device: str) -> Table:
    """The cache as it is on disk now. Raises `TableError`."""
    path = path_of(device)
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return Table(device)
    except OSError as error:
        raise TableError(f"{path}: {cause(error)}") from None
    table = _read_once(path, status.st_ino, status.st_mtime_ns, status.st_size)
    if isinstance(table, str):
        raise TableError(table)
    if table.device != device:
        raise TableError(f"{path}: the table is for {table.device}, not {device}")
    return table


def cached(device: str) -> Table:
    """As `read`, for a call that must go on whatever state the cache is in."""
    try:
        return _on_trial[device].over(read(device)) if device in _on_trial else read(device)
    except TableError as error:
        warn_once(error)
        return Table(device)


def shipped(device: str) -> Table:
    return shipped_tables(SHIPPED).get(device) or Table(device)


@functools.cache
def shipped_tables(folder: Path) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for path in sorted(folder.glob("*.json")):
        try:
            table = Table.read(path)
            tables[table.device] = table.over(tables[table.device]) if table.device in tables else table
        except TableError as error:
            warn_once(error)
    return tables


def add(device: str, entries: Iterable[Entry], verdicts: Iterable[Verdict] = ()) -> None:
    """They replace those of the same buckets and sites. A file that cannot be read is left, with a `TableError`."""
    with _locked(path_of(device)) as path:
        _read_once.cache_clear()  # a file's status can stay the same through two quick writes
        Table(device, entries, verdicts).over(read(device)).write(path)
        _changed()


@contextlib.contextmanager
def trying(device: str, entries: Iterable[Entry]) -> Iterator[None]:
    """In this block, this process finds the entries as if they were stored."""
    _on_trial[device] = Table(device, entries)
    _changed()
    try:
        yield
    finally:
        del _on_trial[device]
        _changed()


def remove(path: Path) -> None:
    with _locked(path):
        path.unlink(missing_ok=True)
        _changed()


def _changed() -> None:
    _read_once.cache_clear()
    for listener in on_change:
        listener()


def require_writable(device: str) -> None:
    """Raises the `TableError` that `add` would, before any time is spent on measuring."""
    with _locked(path_of(device)) as path, tempfile.TemporaryFile(dir=path.parent):
        read(device)


def warn_once(error: TableError) -> None:
    if str(error) not in _warned:
        _warned.add(str(error))
        warnings.warn(f"tritonops leaves a tuning table alone and goes on without it. {error}", RuntimeWarning, 2)


@functools.lru_cache(maxsize=16)
def _read_once(path: Path, *status: int) -> Table | str:
    try:
        return Table.read(path)
    except TableError as error:
        return str(error)  # remembered too: a damaged file may be large


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[Path]:
    from filelock import FileLock, Timeout  # slow to import, and only writers need it

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), _LOCK_TIMEOUT):
            remove_drafts(path)
            yield path
    except Timeout:
        raise TableError(f"{path}: another process has held its lock for {_LOCK_TIMEOUT} s") from None
    except OSError as error:
        raise TableError(f"{path}: it cannot be written ({cause(error)})") from None
