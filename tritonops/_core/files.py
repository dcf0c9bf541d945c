"""Reading and writing the JSON files that users keep: workloads and tuning tables."""

from __future__ import annotations

import glob
import json
import os
import re
import reprlib
import shutil
import uuid
from pathlib import Path
from typing import Any

MAX_BYTES = 16 << 20

# What people write that JSON lacks, by the text from where the parser stopped, or from the comma before that.
_SLIPS = {
    r",?\s*$": "it ends before its JSON does",
    r"```": "it has a Markdown fence",
    r",?\s*(//|/\*|#)": "JSON has no comments",
    r",\s*[]}]": "JSON allows no comma after the last item",
    r",?\s*['\u2018\u2019\u201c\u201d]": "JSON takes only straight double quotes",
    r",?\s*(True|False|None)\b": "JSON spells these true, false and null",
    r",?\s*\(": "JSON has lists in square brackets, and no tuples",
}


def read_json(path: Path) -> Any:
    """In any of JSON's encodings. Raises OSError, or ValueError with the cause; callers name the file."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return json.loads(content, object_pairs_hook=_object)
    except UnicodeDecodeError as error:
        raise ValueError(f"the file is not UTF-8, UTF-16 or UTF-32 text ({error.reason})") from None
    except RecursionError:
        raise ValueError("the file's JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
        rest = "," * before.endswith(",") + rest
        slip = next((words for pattern, words in _SLIPS.items() if re.match(pattern, rest)), error.msg)
        raise ValueError(f"the file is not valid JSON at line {error.lineno}, column {error.colno}: {slip}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left alone, `json` keeps the last of two values for a key, and says nothing."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {shown(key)} is given twice, as {shown(fields[key])} and as {shown(value)}")
        fields[key] = value
    return fields


def json_lines(items: list[Any]) -> str:
    """A JSON list with one item to a line, so that it reads and diffs well."""
    return "[\n" + ",\n".join(map(json.dumps, items)) + "\n]"


def write_atomically(path: Path, text: str) -> None:
    """Readers, and whoever comes after a crash, find the whole old file or the whole new one."""
    content = text.encode()
    if len(content) > MAX_BYTES:
        raise ValueError(f"the file would be larger than the limit of {MAX_BYTES >> 20} MiB")
    path = path.resolve()  # a symbolic link stays one
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Those that killed writers left. Only for a caller who knows that nobody is writing `path` now."""
    path = path.resolve()
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        draft.unlink(missing_ok=True)


def cause(error: Exception) -> str:
    """Why a file could not be used, without its name."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def shown(value: Any) -> str:
    """A value from a file, short and safe to print."""
    return reprlib.repr(value)


def require(condition: bool, field: str, expected: str, value: Any) -> None:
    if not condition:
        raise ValueError(f"{field} must be {expected}, got {shown(value)}")


def is_text(value: Any, limit: int = 200) -> bool:
    """Names from files reach terminals, so they may hold no control characters."""
    return isinstance(value, str) and 0 < len(value) <= limit and value.isprintable()
