"""Adds what a GPU run left in a folder to a checkout, where the next run finds it: `tools/gpu.sh FOLDER keep`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from tritonops.bench._models.command import FILE as MODELS
from tritonops.bench._results import storage
from tritonops.bench._results.merging import merge

from tritonops._configs.store import slug
from tritonops._configs.table import Table
from tritonops._core.files import read_json, write_atomically

TUNED = "tuned.json"


def keep(folder: Path, checkout: Path) -> Iterator[Path]:
    """Yields each file that it has written."""

    def place(*parts: str) -> Path:
        path = checkout.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    if (folder / storage.RESULTS).exists():
        results = storage.load(folder)
        path = place("bench/results", slug(results.device.name) if results.timed else "untimed", storage.RESULTS)
        storage.save(merge([results, storage.load(path)]) if path.exists() else results, path)
        yield path
    if (folder / TUNED).exists():
        table = Table.read(folder / TUNED)
        path = place("tritonops/_configs/tables", f"{slug(table.device)}.json")
        table.add_to(path)
        yield path
    if (folder / MODELS).exists():
        document = read_json(folder / MODELS)
        # A file to a model, since only variants from one run compare fairly.
        for model in dict.fromkeys(row["model"] for row in document["results"] if "median_ms" in row):
            rows = [row for row in document["results"] if row["model"] == model]
            path = place("bench/results", slug(document["device"]), f"{slug(model)}-{slug(document['layout'])}.json")
            write_atomically(path, json.dumps(document | {"results": rows}, indent=1) + "\n")
            yield path


if __name__ == "__main__":
    try:
        print("\n".join(f"Kept {path}" for path in keep(*map(Path, sys.argv[1:]))) or "There is nothing to keep")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
