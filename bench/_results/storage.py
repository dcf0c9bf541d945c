"""How results.json is written and read."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from tritonops._core.files import cause, read_json, shown, write_atomically

from .records import Moment, Results, ResultsError, encoded, printable

FORMAT_VERSION = 1
RESULTS = "results.json"
_LARGEST = 1e30
_hints: Callable[[Any], dict[str, Any]] = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))


def save(results: Results, path: Path) -> None:
    """A case to a line. A reader, or a kill, at any moment finds a whole file."""
    document: dict[str, Any] = {"version": FORMAT_VERSION} | vars(results)
    cases = ",\n".join(map(encoded, document.pop("cases")))
    fields = "".join(f"{encoded(name)}: {encoded(value)},\n" for name, value in document.items())
    write(path, f'{{\n{fields}"cases": [\n{cases}\n]\n}}\n')


def write(path: Path, text: str) -> None:
    try:
        write_atomically(path, text)
    except (OSError, ValueError) as error:
        raise ResultsError(f"{path}: {cause(error)}") from None


def load(path: Path) -> Results:
    """From a results file, or from the folder that holds results.json."""
    path = path / RESULTS if path.is_dir() else path
    try:
        document = read_json(path)
        if not isinstance(document, dict) or not {"version", "timed", "cases"} <= document.keys():
            raise ValueError('these are not results of tritonops-bench, which have a "version", "timed" and "cases"')
        if document["version"] != FORMAT_VERSION:
            raise ValueError(
                f"the format's version is {shown(document['version'])}, and only {FORMAT_VERSION} is known"
            )
        results = _parse(Results, document, "results")
        if len({case.name for case in results.cases}) < len(results.cases):
            raise ValueError("two cases have the same name")
    except (OSError, ValueError) as error:
        raise ResultsError(f"{path}: {cause(error)}") from None
    return results


def _parse(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind`. Unknown fields are ignored, so adding one needs no new version."""
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _parse(parameters[0], value, where)
    if origin is list and isinstance(value, list):
        return [_parse(parameters[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        items = {printable(key): item for key, item in value.items()}
        return {key: _parse(parameters[1], item, f"{where}.{key}") for key, item in items.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        given = {name: _parse(hint, value[name], f"{where}.{name}") for name, hint in hints.items() if name in value}
        for member in dataclasses.fields(kind):
            if member.name not in given and member.default is member.default_factory is dataclasses.MISSING:
                raise ResultsError(f"{where}.{member.name} is missing")
        try:
            return kind(**given)  # type: ignore[operator]
        except ResultsError as error:
            raise ResultsError(f"{where}: {error}") from None
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < _LARGEST:
        return value
    if (origin is Literal and value in parameters) or (kind is bool and type(value) is bool):
        return value
    if kind == Moment and type(value) is str:
        with contextlib.suppress(ValueError, OverflowError):
            if not value or (moment := datetime.fromisoformat(value)).tzinfo:
                return value and moment.astimezone(UTC).isoformat()
    if kind is str and type(value) is str:
        return printable(value)
    raise ResultsError(f"{where} cannot be {shown(value)}")
