"""Objects that live in processes of their own, so that a crash, a hang or a dead CUDA context costs only one call."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any, TypeVar

from tritonops._tuning.worker import Pool, Worker, WorkerError

Helper = TypeVar("Helper")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_service: Any = None  # in a worker: the one object that it holds


class Remote(Worker):
    """Holds `make()` in its child. Tracebacks go to `log`."""

    def __init__(self, make: Callable[[], Any], environment: dict[str, str], log: Path) -> None:
        super().__init__(environment)
        self._invoke = functools.partial(_invoke, make, log)

    def ask(self, method: str, *args: Any, timeout: float) -> Any:
        """After a call has failed, the object's `require_sound()` decides whether its process can go on."""
        try:
            return self.call(self._invoke, method, args, timeout=timeout)
        except WorkerError:
            self.end_unless(self._invoke, "require_sound", (), timeout=30)
            raise


def _invoke(make: Callable[[], Any], log: Path, method: str, args: tuple[Any, ...]) -> Any:
    global _service
    logger = logging.getLogger(__name__)
    if not logger.handlers:
        logger.addHandler(logging.FileHandler(log, encoding="utf-8", delay=True))
    try:
        _service = _service or make()
        return getattr(_service, method)(*args)
    except Exception:
        logger.exception("%s%r", method, args)
        raise


def each(
    helpers: Sequence[Helper], items: Sequence[Item], work: Callable[[Helper, Item], Outcome]
) -> Iterator[Outcome]:
    """Yields the outcomes as they come."""
    pool = Pool(helpers)
    try:
        for future in as_completed([pool.submit(work, item) for item in items]):
            yield future.result()
    finally:
        pool.cancel()
