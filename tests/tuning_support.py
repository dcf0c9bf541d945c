"""What the tuner's tests share: small workloads, a clock that reads what it is told, and a way to tune with no GPU."""

import contextlib
import itertools
import pickle
from concurrent.futures import Future

import pytest
import torch
from support import DEVICE

from tritonops._configs import store
from tritonops._configs.keys import Key
from tritonops._configs.table import Entry
from tritonops._core.target import target_of
from tritonops._runtime import planning
from tritonops._testing.machine_code import Code
from tritonops._tuning import search, workloads
from tritonops._tuning.timing import Timing
from tritonops._tuning.worker import WorkerError, describe

HERE = torch.device(DEVICE, 0) if DEVICE == "cuda" else torch.device("cpu")
TARGET = target_of(HERE)


def case(op="layer_norm", shape=(8, 256), name="norm", dtype="float32", **args):
    if op in ("layer_norm", "rms_norm"):
        args = {"normalized_shape": [shape[-1]]} | args
    return {"name": name, "op": op, "input": {"shape": list(shape), "dtype": dtype}, "args": args}


def workload(*args, **kwargs):
    return workloads.parse(case(*args, **kwargs))


def entry_for(request, config=None, name="made up"):
    """By default for a configuration that the heuristic does not choose."""
    return Entry(Key.of(request), config or request.candidates()[1], 1.0, 2.0, name, "0")


@contextlib.contextmanager
def tf32():
    usual, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = usual


class Clock:
    """Stands in for `Stopwatch`. The candidate that is nth to be found right cycles through `script[n]`."""

    copies = 2
    script = ((10.0,), (5.0,))
    otherwise = (20.0,)

    def __init__(self, device, nbytes):
        self.prepared = itertools.count()

    def prepare(self, calls):
        calls[-1]()  # as a real one runs them, with whatever that overwrites
        n = next(self.prepared)
        readings = itertools.cycle(self.script[n] if n < len(self.script) else self.otherwise)
        return lambda count: list(itertools.islice(readings, count))

    def in_stream(self, calls, count):
        return Timing(10.0, 0.0, count)


class InlineChild:
    """A worker's child without the process, so that a test's patches reach it."""

    def __init__(self, environment, niceness):
        self.alive = True

    def call(self, function, args, timeout):
        try:
            return function(*pickle.loads(pickle.dumps(args)))
        except Exception as error:
            raise WorkerError(describe(error)) from None

    def kill(self):
        self.alive = False

    close = kill


class InstantCompiler:
    def __init__(self, jobs=None, launchers=False):
        pass

    def code(self, launch):
        return Code(32, 0, 0, 128, b"")

    def submit(self, launch, target):
        future = Future()
        try:
            future.set_result(self.code(launch))
        except WorkerError as error:
            future.set_exception(error)
        return future

    def close(self):
        pass


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache folder, and no shipped tables."""
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "SHIPPED", tmp_path / "shipped")
    planning.plans.clear()
    yield tmp_path / "cache"
    planning.plans.clear()


@pytest.fixture
def clock(cache_dir, monkeypatch):
    """Searches run the real kernels in this process, are timed by `Clock`, and skip the compiler."""
    monkeypatch.setattr(search, "can_measure", lambda device: True)
    monkeypatch.setattr(search, "Stopwatch", Clock)
    monkeypatch.setattr("tritonops._tuning.worker._Child", InlineChild)
    monkeypatch.setattr(search, "Compiler", InstantCompiler)
    monkeypatch.setattr("tritonops.autotune._run.DEVICE", HERE)
    return lambda *script: monkeypatch.setattr(Clock, "script", script)
