"""The state, beside a graph's inputs, that chooses its kernels. A compiled graph is guarded and cached by it.

Of the tuned tables, a graph depends only on what its own calls can find there. That has to be known before they are
lowered, since a hit in Inductor's cache lowers nothing. So each call asks its question while it is traced.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .._compat.dispatch import current_trace
from .._compat.dynamo import after_each_compile, guard_on, guard_on_attribute, is_inductor_loaded, key_caches_by
from .._compat.graphs import untraced
from .._compat.symbols import example_of
from .._configs.keys import Key
from .._configs.lookups import answers, question
from .._core import release, target
from .._core.geometry import View
from .._core.scopes import is_batch_invariant, scoped
from .._integration.definition import Definition
from .._runtime.observers import listeners, open_blocks
from .._runtime.planning import Arguments
from . import lowering

_USUAL_SIZE = 16  # stands for one that depends on data

_questions: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()  # by trace
_is_weighing = ContextVar("tritonops_is_weighing", default=False)


def mode() -> str:
    """Dynamo calls this before each run of a graph."""
    invariance = "batch invariant" if is_batch_invariant() else ""
    return "observed " + invariance if open_blocks and listeners() else invariance


def on_trace() -> None:
    """To be called by whatever makes a graph that depends on this state."""
    guard_on(mode)
    _key_caches(_questions.get(trace, ()) if (trace := current_trace()) is not None else ())
    if is_inductor_loaded():
        lowering.register()


def on_call(definition: Definition, arguments: Arguments) -> None:
    """To be called for each op in such a graph, with its fake tensors."""
    trace = current_trace()
    # An observed graph calls the ops, which follow the tables by themselves. Batch invariance follows no table.
    if trace is not None and not mode() and not _is_weighing.get():
        if trace not in _questions:
            answers.forget()  # another process may have stored something
            after_each_compile(lambda: _key_caches(()))  # or the next graph would be cached by these entries too
        asked = _questions.setdefault(trace, set())
        if (own := _question(definition, arguments)) and own not in asked:
            asked.add(own)
            guard_on_attribute(__name__, "answers", own)
    on_trace()


def weighing() -> AbstractContextManager[None]:
    """The ops that are traced in this block may not end up in the graph."""
    return scoped(_is_weighing, True)


def _key_caches(questions: Iterable[str]) -> None:
    found = sorted((each, answer) for each in questions if (answer := getattr(answers, each)))
    entries = hashlib.sha256(repr(found).encode()).hexdigest()[:16] if found else ""
    key_caches_by(f"{release.identity()} {target.SWITCHES} {mode()} {entries}")


def _question(definition: Definition, arguments: Arguments) -> str | None:
    """None for a call that runs no kernel."""
    device, varies = arguments[definition.names[0]].device, False

    def example(item: Any) -> Any:
        nonlocal varies
        if isinstance(item, Tensor):
            return View("", item.dtype, example(item.shape), example(item.stride()))
        if isinstance(item, (tuple, list)):
            return tuple(map(example, item))
        varies |= isinstance(item, torch.SymInt)
        return _USUAL_SIZE if item is not None and example_of(item) is None else example_of(item)

    if not target.runs_kernels(device):
        return None
    described = tuple((name, example(item)) for name, item in arguments.items())
    settings = definition.facts.settings and definition.facts.settings()
    key = _key(definition, described, target.target_of(device), settings)
    return key and question(target.target_of(device).name, key, varies)


@functools.lru_cache(maxsize=1024)
def _key(definition: Definition, described: tuple[Any, ...], gpu: target.Target, settings: object) -> Key | None:
    with untraced(), contextlib.suppress(RuntimeError, ValueError):  # a made-up size may not suit the others
        request = definition.imagined(dict(described), gpu)
        return None if request.is_empty else Key.of(request)
    return None
