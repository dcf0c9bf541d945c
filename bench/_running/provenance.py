"""What a run measured: the versions, the library's sources, and the commit that those are from."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import torch
import triton

import tritonops
from tritonops._core.release import LIBRARY, digest
from tritonops._core.target import target_of

from .._results.records import DEPENDENT_LAUNCH, Run

# Rivals, and the two packages with which PyTorch sends rms_norm to QuACK's kernel instead of its own.
_OPTIONAL = ("liger-kernel", "flag-gems", "vllm", "flashinfer-python", "nvidia-cutlass-dsl", "apache-tvm-ffi")


def this_run() -> Run:
    return Run(datetime.now(UTC).isoformat(timespec="seconds"), _versions(), commit())


def commit() -> str | None:
    """As the caller states it, of the checkout that tritonops runs from, or of the one that pip installed it from."""
    if stated := os.environ.get("TRITONOPS_COMMIT"):
        return stated
    with contextlib.suppress(OSError, subprocess.CalledProcessError, ImportError):
        if (LIBRARY.parent / ".git").exists():
            return _head(LIBRARY.parent)
        origin = json.loads(importlib.metadata.distribution("tritonops").read_text("direct_url.json") or "{}")
        if "dir_info" not in origin:
            return origin.get("vcs_info", {}).get("commit_id")
        clone = Path(url2pathname(urlsplit(origin["url"]).path))
        if (clone / ".git").exists() and digest(clone / "tritonops") == digest(LIBRARY):  # it may have moved on
            return _head(clone)
    return None


def _head(checkout: Path) -> str:
    def git(*args: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(checkout), *args]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    edited = git("status", "--porcelain", "--untracked-files=no")
    return git("rev-parse", "--short=12", "HEAD") + ("-dirty" if edited else "")


def _versions() -> dict[str, str]:
    versions = {
        "tritonops": tritonops.__version__,
        "sources": digest(LIBRARY),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "python": platform.python_version(),
    }
    if torch.cuda.is_available():
        versions["rocm" if torch.version.hip else "cuda"] = torch.version.hip or torch.version.cuda
        versions["cudnn"] = torch.backends.cudnn.version()
        if target_of(torch.device("cuda", 0)).dependent_launch:
            versions[DEPENDENT_LAUNCH] = "on"
    for package in _OPTIONAL:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {name: str(version) for name, version in versions.items()}
