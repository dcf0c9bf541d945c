"""Keys, lookup and the files behind it."""

# ruff: noqa: F811  (imported fixtures)

import dataclasses
import errno
import json
import os
import signal
import warnings

import filelock
import pytest
import torch
from support import DEVICE, call, channels_last, check, randn, sliced
from tuning_support import TARGET, cache_dir, entry_for, workload  # noqa: F401

import tritonops
from tritonops._configs import store
from tritonops._configs.keys import Key
from tritonops._configs.table import Table, TableError
from tritonops._core import files
from tritonops._core.schedule import Config
from tritonops._core.target import TARGETS
from tritonops._integration.operator import OPERATORS
from tritonops._tuning import workloads

PACKAGED = store.SHIPPED

pytestmark = pytest.mark.usefixtures("cache_dir")


def rows(count, width=256, **args):
    return workload(shape=(count, width), **args).request(target=TARGET)


def key(op, *args, **kwargs):
    return Key.of(call(op, *args, **kwargs).request())


def ship(*entries):
    store.SHIPPED.mkdir()
    Table(TARGET.name, entries).write(store.SHIPPED / "any-name.json")


def test_the_cache_comes_before_a_shipped_table_and_that_before_the_heuristic():
    request = rows(64)
    heuristic, theirs, mine = request.candidates()[:3]
    ship(entry_for(request, theirs, "theirs"))
    assert rows(64, 512).choice().source == "heuristic"
    assert request.choice() == (theirs, "shipped table (measured on theirs)")
    store.add(TARGET.name, [entry_for(request, mine, "mine")])
    plan = tritonops.plan(tritonops.layer_norm, torch.empty(64, 256, device="meta"), (256,))
    assert f"{mine}, from the tuning cache (measured on mine)" in str(plan)
    other = workload(shape=(64, 256)).request(target=dataclasses.replace(TARGET, name="Other GPU"))
    assert other.choice() == (heuristic, "heuristic")


def test_a_stored_winner_is_what_runs():
    subject = call("group_norm", randn(1, 2, 4096), 1).copy()
    request = subject.request()
    split = next(config for config in request.candidates() if config.algorithm == "split")
    store.add(TARGET.name, [entry_for(request, split)])
    assert len(request.schedule().launches) > 1
    check(subject)  # which compares the kernels that ran with the planned ones


@pytest.mark.parametrize(("cols", "is_used"), [(128, True), (96, False), (-128, False)])
def test_a_winner_that_the_search_no_longer_offers_is_used_if_it_is_sound(cols, is_used):
    subject = call("group_norm", randn(1, 2, 4096), 1).copy()
    request = subject.request()
    split = next(config for config in request.candidates() if config.algorithm == "split")
    earlier = split.but(fuse=0, apply_cols=cols, apply_rows=split["apply_rows"] * split["apply_cols"] // cols)
    store.add(TARGET.name, [entry_for(request, earlier)])
    assert earlier not in request.candidates() and (request.choice().config == earlier) == is_used
    check(subject)


@pytest.mark.parametrize(
    ("count", "source"), [(600, "1000"), (1300, "1000"), (1900, "2500"), (5000, "2500"), (400, None), (5100, None)]
)
def test_a_new_batch_size_reuses_its_nearest_neighbour_within_a_factor_of_two(count, source):
    store.add(TARGET.name, [entry_for(rows(n), name=str(n)) for n in (1000, 2500)])
    assert rows(count).choice().source == (f"tuning cache (measured on {source})" if source else "heuristic")


@pytest.mark.parametrize("change", [{"cols": 1}, {"warps": 3}, {"unknown": 1}, "retired"])
def test_a_configuration_that_does_not_fit_is_passed_over(change):
    request = rows(64)
    good = request.candidates()[1]
    bad = Config(change, good.knobs) if isinstance(change, str) else good.but(**change)
    assert bad not in request.candidates()
    store.add(TARGET.name, [entry_for(request, bad)])
    assert request.choice().source == "heuristic"
    store.add(TARGET.name, [entry_for(rows(100), good)])
    assert request.choice().config == good


def test_keys_tell_apart_what_changes_the_kernel():
    x = randn(4, 8, 6, 6)
    variants = [
        {},
        {"input": x.half()},
        {"input": channels_last(x)},
        {"input": sliced(x, 0, 2)},
        {"input": sliced(x, 1, 1)},
        {"input": randn(4, 16, 6, 6)},
        {"num_groups": 4},
        {"weight": randn(8)},
        {"weight": randn(8).half()},
        {"pre_add": x},
        {"pre_add": randn(4, 8, 1, 1)},
        {"pre_add": x, "return_sum": True},
        {"post_add": x},
        {"activation": "silu"},
        {"activation": "relu"},
        {"out_dtype": torch.float16},
    ]
    keys = {key("group_norm", **{"input": x, "num_groups": 2} | variant)[:2] for variant in variants}
    assert len(keys) == len(variants)


def test_keys_ignore_spelling_real_numbers_and_a_batch_of_one():
    x = channels_last(randn(4, 8, 6, 6))
    norm = key("group_norm", x, 2, activation="leaky_relu")
    assert key("group_norm", x, 2, eps=0, activation=("leaky_relu", 1), out=torch.empty_like(x)) == norm
    assert key("group_norm", x[:1], 2, activation="leaky_relu")[:2] == norm[:2]
    pool = key("max_pool2d", x, 2)
    assert key("max_pool2d", x, (2, 2), [2], (0, 0), [1, 1]) == pool
    assert key("max_pool2d", x, 2, padding=((0, 1), (0, 1))) != key("max_pool2d", x, 2, padding=(0, 1)) != pool


def test_keys_survive_the_trip_through_an_ops_schema():
    for subject in workloads.load():
        request, op = subject.request(), OPERATORS[subject.op]
        decoded = op.custom_op.arguments(*op.custom_op.overload(request.arguments))
        named = {name: decoded[name] for name in op.definition.names}
        assert Key.of(op.definition.request((), named)) == Key.of(request), subject.name


def _with(**fields):
    return lambda document: json.dumps(document | fields).encode()


def _with_entry(**fields):
    return lambda document: json.dumps(document | {"entries": [document["entries"][0] | fields]}).encode()


DAMAGE = {
    "not valid JSON": lambda document: json.dumps(document).encode()[:-20],
    "not UTF-8": lambda document: b'{"a": "\xff\xfa"}',
    "nested too deeply": lambda document: b"[" * 1_000_000,
    "larger than the limit of 16 MiB": lambda document: json.dumps(document).encode() + b" " * files.MAX_BYTES,
    "not a tuning table": lambda document: b"[]",
    "version 3, and only 1 and 2 are known: upgrade": _with(version=3),
    "is for Other GPU": _with(device="Other GPU"),
    "device must be printable": _with(device="\x1b[2J"),
    "entries must be a list": _with(entries={}),
    "entry 1 must be an object": _with(entries=[3]),
    "entry 1: knobs must be": _with_entry(knobs={"rows": "1"}),
    "entry 1: free must be": _with_entry(free=[10**400]),
    "entry 1: us must be": _with_entry(us=float("nan")),
    "verdicts must be a list": _with(verdicts={}),
    "verdict 1: site must be": _with(verdicts=[{"name": "a norm"}]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_cache_gives_one_warning_and_the_heuristic_and_is_left_alone(cause):
    entry, path = entry_for(rows(8)), store.path_of(TARGET.name)
    store.add(TARGET.name, [entry])
    path.write_bytes(damaged := DAMAGE[cause](json.loads(path.read_text())))
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert rows(8).choice().source == "heuristic"
        x = torch.randn(8, 256, device=DEVICE)
        torch.testing.assert_close(tritonops.layer_norm(x, (256,)), torch.nn.functional.layer_norm(x, (256,)))
    assert len(caught) == 1
    with pytest.raises(TableError, match=cause):
        store.add(TARGET.name, [entry])
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_table_saved_by_an_editor_reads_the_same(encoding):
    entry, path = entry_for(rows(64), name="größe"), store.path_of(TARGET.name)
    store.add(TARGET.name, [entry])
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert list(store.read(TARGET.name).entries.values()) == [entry]


def test_lookup_writes_nothing(cache_dir):
    with warnings.catch_warnings(action="error"):
        assert rows(64).choice().source == "heuristic"
    assert not cache_dir.exists()


def test_a_devices_name_cannot_lead_out_of_the_cache(cache_dir):
    assert store.path_of("../../etc/x").parent == cache_dir


def test_a_full_disk_loses_nothing_and_leaves_no_draft(monkeypatch, cache_dir):
    store.add(TARGET.name, [entry_for(rows(64))])
    before = {path: path.read_bytes() for path in cache_dir.iterdir()}

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TableError, match="No space left"):
        store.add(TARGET.name, [entry_for(rows(1024))])
    assert {path: path.read_bytes() for path in cache_dir.iterdir()} == before


def test_a_writer_does_not_wait_for_ever(monkeypatch, cache_dir):
    monkeypatch.setattr(store, "_LOCK_TIMEOUT", 0)
    with (
        filelock.FileLock(cache_dir / f".{store.path_of(TARGET.name).name}.lock"),
        pytest.raises(TableError, match="lock"),
    ):
        store.add(TARGET.name, [])


def forked(work):
    if pid := os.fork():
        return pid
    try:
        work()
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_writing_at_once_lose_no_entry():
    entries = [entry_for(rows(64, 256 + 8 * i)) for i in range(48)]
    writers = [forked(lambda i=i: [store.add(TARGET.name, [entry]) for entry in entries[i::4]]) for i in range(4)]
    for pid in writers:
        os.waitpid(pid, 0)
    assert set(store.read(TARGET.name).entries.values()) == set(entries)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_in_mid_write_loses_nothing_older_and_frees_the_lock(cache_dir):
    older, lost, later = (entry_for(rows(count)) for count in (64, 1024, 16384))
    store.add(TARGET.name, [older])

    def die_writing():
        os.fsync = lambda descriptor: (os.ftruncate(descriptor, 10), signal.raise_signal(signal.SIGKILL))
        store.add(TARGET.name, [lost])

    assert os.WTERMSIG(os.waitpid(forked(die_writing), 0)[1]) == signal.SIGKILL
    store.add(TARGET.name, [later])
    assert list(store.read(TARGET.name).entries.values()) == [older, later]
    assert not list(cache_dir.glob(".*.tmp"))


@pytest.mark.parametrize("path", sorted(PACKAGED.glob("*.json")), ids=lambda path: path.name)
def test_shipped_tables_still_fit_the_kernels(path):
    """A stale entry is harmless but useless: measure it again, or delete its line."""
    table = Table.read(path)
    target = next(target for target in TARGETS.values() if target.name == table.device)
    requests = {subject.name: subject.request(target=target) for subject in workloads.load()}
    stale = [
        entry.name
        for entry in table.entries.values()
        if (request := requests.get(entry.name))
        and (entry.key != Key.of(request) or entry.config not in request.candidates())
    ]
    assert not stale
