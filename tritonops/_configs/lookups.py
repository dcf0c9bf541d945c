"""What a compiled graph's calls can find in the tables, so that it depends on that and on nothing else.

A question names a call but for its layouts, which Inductor chooses only later. It is plain text, so that a guard on its
answer means the same in another process.
"""

from __future__ import annotations

import json
import re

from . import store
from .keys import Key

_LAYOUT = re.compile(r" (order [\d.]+|sliced|misaligned|broadcast)")


def question(device: str, key: Key, varies: bool) -> str:
    """With `varies`, for any free sizes. It has no dot, at which Dynamo would split an attribute's name."""
    asked = [device, _LAYOUT.sub("", key.call), key.fixed, None if varies else key.free]
    return json.dumps(asked).replace(".", r"\u002e")


class _Answers:
    """Has an attribute for each question, which a guard reads without calling into Python."""

    def __getattr__(self, asked: str) -> str:
        if not asked.startswith("["):
            raise AttributeError(asked)
        device, call, fixed, free = json.loads(asked)
        found = []
        for table in (store.cached(device), store.shipped(device)):
            for layouts, entries in sorted(table.by_call(tuple(fixed)).items()):
                if _LAYOUT.sub("", layouts) == call:
                    serving = entries if free is None else table.near(Key(layouts, tuple(fixed), tuple(free)))[:1]
                    found += sorted(f"{layouts} {entry.key.free * (free is None)} {entry.config}" for entry in serving)
        return vars(self).setdefault(asked, "; ".join(found))

    def forget(self) -> None:
        vars(self).clear()


answers = _Answers()
store.on_change.append(answers.forget)
