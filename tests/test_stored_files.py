"""Files that earlier releases wrote still open whole. The times in them are made up."""

import json
from pathlib import Path

import pytest
from tuning_support import cache_dir  # noqa: F401

from tritonops._configs import store
from tritonops._configs.keys import Key
from tritonops._configs.table import Table
from tritonops._core.target import TARGETS
from tritonops._tuning import workloads

SAMPLES = Path(__file__).with_name("samples")


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(is_within, old, new)) if isinstance(old, list) else old == new


def test_workloads(tmp_path):
    workloads.save(tmp_path / "again", workloads.load(SAMPLES / "workloads.json"))
    assert (tmp_path / "again").read_text() == (SAMPLES / "workloads.json").read_text()


@pytest.mark.usefixtures("cache_dir")
@pytest.mark.parametrize("name", ["tuning-0.1.0.json", "tuning-0.2.0.json"])
def test_each_entry_of_a_tuning_table_is_still_found_and_used(name):
    table = Table.read(SAMPLES / name)
    store.add(table.device, table.entries.values())
    assert store.path_of(table.device).read_text() == (SAMPLES / name).read_text()
    shipped = {case.name: case for case in workloads.load()}
    for entry in table.entries.values():
        request = shipped[entry.name].request(target=TARGETS["h100"])
        assert table.near(Key.of(request)) == [entry]
        assert request.choice().config == entry.config, entry.name


@pytest.mark.parametrize("name", ["timed-results.json", "untimed-results.json"])
def test_results(name, tmp_path):
    pytest.importorskip("matplotlib")
    from tritonops.bench._cli import main

    assert main(["report", str(SAMPLES / name), str(SAMPLES / name), "--out", str(tmp_path)]) == 0
    assert is_within(*(json.loads(path.read_text()) for path in (SAMPLES / name, tmp_path / "results.json")))
