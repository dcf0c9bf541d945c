"""Private names of torch's dispatcher and tracers still do what the library needs."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tritonops._compat import dispatch


class Watching(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("any_autocast_enabled", lambda: torch.autocast("cpu")),
        ("dispatch_modes", lambda: FlopCounterMode(display=False)),
        ("is_function_mode_enabled", Watching),
        ("has_dual_level", forward_ad.dual_level),
        ("dispatch_modes", dispatch.FunctionalTensorMode),
    ],
)
def test_a_state_is_seen(name, state):
    assert not getattr(dispatch, name)()
    with state():
        assert getattr(dispatch, name)(), f"torch {torch.__version__} has changed what dispatch.{name} reads"


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    ("name", "trace"),
    [
        ("is_jit_tracing", lambda function: torch.jit.trace(function, torch.ones(1), check_trace=False)),
        ("is_fx_tracing", torch.fx.symbolic_trace),
        ("in_functorch_transform", lambda function: torch.vmap(function)(torch.ones(1))),
    ],
)
def test_a_tracer_is_seen(name, trace):
    seen = [getattr(dispatch, name)()]
    trace(lambda x: seen.append(getattr(dispatch, name)()) or x + 1)
    assert seen == [False, True], f"torch {torch.__version__} has changed what dispatch.{name} reads"


def test_what_the_dispatcher_knows():
    assert dispatch.any_requires_grad(1, torch.ones(1, requires_grad=True)) and not dispatch.any_requires_grad(1)
    assert dispatch.autocast_covers("aten::layer_norm") and not dispatch.autocast_covers("aten::relu")
    assert [argument.name for argument in dispatch.schema_of(torch.ops.aten.relu.default).arguments] == ["self"]
    x = torch.ones(1)
    keys = [
        torch._C._dispatch_keys(tensor).remove(torch._C.DispatchKey.ADInplaceOrView).raw_repr()
        for tensor in (x, torch._neg_view(x), x.to("meta"))
    ]
    assert list(map(dispatch.is_next_the_device, keys)) == [True, False, False]


def test_dynamo_runs_a_marked_function_once():
    runs = []
    marked = dispatch.runs_at_trace_time(lambda: runs.append(1))
    compiled = torch.compile(lambda x: marked() or x + 1, fullgraph=True, backend="eager")
    assert [compiled(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert runs == [1]


def test_a_trace_is_seen():
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: seen.append(dispatch.current_trace()) or graph)(
        torch.ones(1)
    )
    assert seen[0] is not None and dispatch.current_trace() is None
