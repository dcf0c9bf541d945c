"""A child process that runs functions, and whose death is an ordinary error.

`multiprocessing` will not do: forking breaks CUDA, spawning runs the user's script again, and neither gives the child
an environment of its own before it imports Triton.
"""

from __future__ import annotations

import fcntl
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
Helper = TypeVar("Helper")


class WorkerError(RuntimeError):
    """The function raised an exception, or its process ended."""


class Closing:
    """A `with` block ends in `close`."""

    close: Callable[..., None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Worker(Closing):
    """Runs calls one at a time in a child, which starts when it is needed and again after it has died."""

    def __init__(self, environment: Mapping[str, str] | None = None, niceness: int = 0) -> None:
        self._new_child = functools.partial(_Child, environment or {}, niceness)
        self._child: _Child | None = None
        self._closed = False
        self._starting, self._calling = threading.Lock(), threading.RLock()

    @property
    def alive(self) -> bool:
        """Whether the next call finds what earlier ones left in the child."""
        return self._child is not None and self._child.alive

    def start(self) -> _Child:
        """`call` does this too. Doing it sooner hides the seconds that the child takes to import torch."""
        with self._calling, self._starting:
            if self._closed:
                raise WorkerError("the run has ended")
            if self._child is not None and self._child.alive:
                return self._child
            if self._child is not None:
                self._child.close()
            self._child = self._new_child()
            return self._child

    def call(self, function: Callable[..., T], *args: Any, timeout: float) -> T:
        """The function and its arguments must pickle. The child is ended if it takes over `timeout` seconds."""
        with self._calling:
            return self.start().call(function, args, timeout)

    def end_unless(self, check: Callable[..., object], *args: Any, timeout: float) -> None:
        """Ends a child in which `check` fails, as it does once a kernel has crashed the GPU context."""
        with self._calling:
            if self._child is not None and self._child.alive:
                try:
                    self._child.call(check, args, timeout)
                except WorkerError:
                    self._child.kill()

    def close(self) -> None:
        """From any thread. A call that another is waiting on raises."""
        with self._starting:
            self._closed = True
        if self._child is not None:
            self._child.kill()
            with self._calling:
                self._child.close()


class Pool(Generic[Helper]):
    """Hands jobs, in order, to whichever helper is free: a worker, or something that holds one."""

    def __init__(self, helpers: Sequence[Helper]) -> None:
        self._threads = ThreadPoolExecutor(len(helpers))
        self._free: LifoQueue[Helper] = LifoQueue()  # the last one used, so that few jobs start few children
        for helper in reversed(helpers):
            self._free.put(helper)

    def submit(self, job: Callable[..., T], *args: Any) -> Future[T]:
        """`job` takes the helper, and then `args`."""

        def run() -> T:
            helper = self._free.get()
            try:
                return job(helper, *args)
            finally:
                self._free.put(helper)

        return self._threads.submit(run)

    def cancel(self) -> None:
        """Drops the jobs that have not begun. Closing the workers ends the others."""
        self._threads.shutdown(wait=False, cancel_futures=True)


class _Child:
    def __init__(self, environment: Mapping[str, str], niceness: int) -> None:
        self._connection, theirs = Pipe()
        watched, self._lifeline = Pipe(duplex=False)
        self._output = tempfile.TemporaryFile()
        command = f"import os; os.nice({niceness}); from {__name__} import serve; serve({theirs.fileno()})"
        with theirs, watched:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", command],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **environment},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno(), watched.fileno()],
                process_group=0,  # Ctrl-C is for the parent to handle
            )
            _kill_when_closed(watched, self._process.pid)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., T], args: tuple[Any, ...], timeout: float) -> T:
        try:
            self._connection.send_bytes(pickle.dumps((function, args)))
            if not self._connection.poll(timeout):
                self.kill()
                raise WorkerError(f"it took more than {timeout:.0f} s")
            failure, value = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self._output.seek(0)
            last_words = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise WorkerError(f"its process ended with status {status}: {last_words}".rstrip(": ")) from None
        if failure is not None:
            raise WorkerError(failure)
        return value

    def kill(self) -> None:
        if self.alive:
            os.killpg(self._process.pid, signal.SIGKILL)  # with the assembler that it may be waiting for
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._lifeline.close()
        self._output.close()


def _kill_when_closed(pipe: Connection, group: int) -> None:
    """Has the kernel kill a process group when the pipe's other end closes, as it does however this process ends.

    A child that is busy could not notice by itself, and would keep the GPU.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def serve(descriptor: int) -> None:
    """The child's side."""
    connection = Connection(descriptor)
    while True:
        message = connection.recv_bytes()
        try:
            function, args = pickle.loads(message)
            connection.send((None, function(*args)))
        except Exception as error:
            connection.send((describe(error), None))


def describe(error: BaseException) -> str:
    """The first cause, on one line. Triton wraps it once for each function that it was compiling."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = str(getattr(error, "error_message", None) or error).strip().partition("\n")[0][:300]
    return message if isinstance(error, WorkerError) else f"{type(error).__name__}: {message}"
