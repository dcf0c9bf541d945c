import pytest
import torch
from fusion_support import checker, through_backend, through_export
from model_support import exact_convolutions

from tritonops._fusion.cost import kernels


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad(), exact_convolutions():
        yield


@pytest.fixture
def cheap_ops(monkeypatch):
    """Launches are free and our kernels twice as fast, so that the rule takes ops at the sizes of these tests too."""
    for name, belief in (("LAUNCH", 0), ("HOST_CALL", 0), ("OPAQUE_CALL", 0), ("DOUBT", -0.5)):
        monkeypatch.setattr(kernels, name, belief)


@pytest.fixture(params=[through_backend, through_export])
def fused(request):
    return checker(request.param)
