"""With a GPU the tests run on it. Without one, the same kernels run under Triton's interpreter."""

import os

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported


def pytest_configure(config):
    from hypothesis import HealthCheck, settings

    from tritonops._testing import interpreter

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")
    torch.set_num_threads(1)
    if not GPU:
        interpreter.mend()


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        count = mark.kwargs.get("count", 1)
        if torch.cuda.device_count() < count:
            pytest.skip("needs a GPU" if count == 1 else f"needs {count} GPUs")


@pytest.fixture(autouse=True, scope="session")
def _private_tuning_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
