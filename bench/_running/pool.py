"""Objects that live in processes of their own, so that a crash, a hang or a dead CUDA context costs only one call."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from tritonops._tuning.worker import Worker, WorkerError

Helper = TypeVar("Helper")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_service: Any = None  # in a worker: the one object that it holds


class Remote:
    """Calls the methods of `make()` in another process, which starts when it is needed and again if it has died.

    After a call has failed, the object's `require_sound()` decides whether its process can go on. Tracebacks go to
    `log`.
    """

    def __init__(self, make: Callable[[], Any], environment: dict[str, str], log: Path) -> None:
        self._make, self._environment, self._log = make, environment, log
        self._worker: Worker | None = None
        self._lock, self._closed = threading.Lock(), False

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        with self._lock:
            if self._closed:
                raise WorkerError("the run has ended")
            if self._worker is None or not self._worker.alive:
                self._worker = Worker(self._environment)
            worker = self._worker
        try:
            return worker.call(_invoke, self._make, self._log, method, args, timeout=timeout)
        except WorkerError:
            try:
                worker.call(_invoke, self._make, self._log, "require_sound", (), timeout=30)
            except WorkerError:
                worker.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """A call that another thread is waiting on raises."""
        with self._lock:
            self._closed = True
            if self._worker:
                self._worker.kill()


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
    """Hands the items, in order, to whichever helper is free, and yields the outcomes as they come."""
    free: SimpleQueue[Helper] = SimpleQueue()
    for helper in helpers:
        free.put(helper)

    def job(item: Item) -> Outcome:
        helper = free.get()
        try:
            return work(helper, item)
        finally:
            free.put(helper)

    threads = ThreadPoolExecutor(len(helpers))
    try:
        for future in as_completed([threads.submit(job, item) for item in items]):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # closing the remotes ends the calls in flight
