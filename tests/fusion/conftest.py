import pytest
import torch
from fusion_support import checker, through_backend, through_export
from model_support import exact_convolutions

from tritonops._fusion.decide import rule


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad(), exact_convolutions():
        yield


@pytest.fixture
def cheap_ops(monkeypatch):
    """Each op saves a pass and a launch, so that the rule takes them at the sizes of these tests too."""
    monkeypatch.setattr(rule, "RULE", (*rule.RULE, rule.Row(2.0, 2, lambda match: True)))


@pytest.fixture(params=[through_backend, through_export])
def fused(request):
    return checker(request.param)
