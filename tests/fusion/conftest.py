import pytest
import torch
from fusion_support import checker, through_backend, through_export
from model_support import exact_convolutions


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad(), exact_convolutions():
        yield


@pytest.fixture(params=[through_backend, through_export])
def fused(request):
    return checker(request.param)
