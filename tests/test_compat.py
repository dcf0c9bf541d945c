"""Private names of torch and Triton: each still does what the library needs, and only _compat.py uses any."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import tritonops
from tritonops import _compat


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
        ("dispatch_modes", _compat.FunctionalTensorMode),
    ],
)
def test_a_state_is_seen(name, state):
    assert not getattr(_compat, name)()
    with state():
        assert getattr(_compat, name)(), f"torch {torch.__version__} has changed what _compat.{name} reads"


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
    seen = [getattr(_compat, name)()]
    trace(lambda x: seen.append(getattr(_compat, name)()) or x + 1)
    assert seen == [False, True], f"torch {torch.__version__} has changed what _compat.{name} reads"


def test_what_the_dispatcher_knows():
    assert _compat.any_requires_grad(1, torch.ones(1, requires_grad=True)) and not _compat.any_requires_grad(1)
    assert _compat.autocast_covers("aten::layer_norm") and not _compat.autocast_covers("aten::relu")
    assert [argument.name for argument in _compat.schema_of(torch.ops.aten.relu.default).arguments] == ["self"]
    x = torch.ones(1)
    keys = [
        torch._C._dispatch_keys(tensor).remove(torch._C.DispatchKey.ADInplaceOrView).raw_repr()
        for tensor in (x, torch._neg_view(x), x.to("meta"))
    ]
    assert list(map(_compat.is_next_the_device, keys)) == [True, False, False]


def test_dynamo_runs_a_marked_function_once():
    runs = []
    marked = _compat.runs_at_trace_time(lambda: runs.append(1))
    compiled = torch.compile(lambda x: marked() or x + 1, fullgraph=True, backend="eager")
    assert [compiled(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert runs == [1]


def test_a_trace_is_seen():
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: seen.append(_compat.current_trace()) or graph)(
        torch.ones(1)
    )
    assert seen[0] is not None and _compat.current_trace() is None


def test_fake_calls_keep_sizes_symbolic():
    def backend(graph, _):
        x = next(node for node in graph.graph.nodes if node.op == "call_function").meta["example_value"]
        with x.fake_mode, _compat.as_dynamo_traces():
            torch.ops.aten.upsample_nearest2d.vec(x, None, [2.0, 2.0])
            states.append(torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher))
        return graph

    states = []
    run = torch.compile(lambda x: x + 1, backend=backend, dynamic=True)
    assert [run(torch.ones(2, 3, n, n + 1)).shape[2] for n in (4, 6)] == [4, 6] and states == [True]


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_is_seen(kind, everywhere):
    module = torch.nn.ReLU()
    owner, name = (torch.nn.modules.module, f"register_module_{kind}") if everywhere else (module, f"register_{kind}")
    with getattr(owner, name)(print):
        assert _compat.has_forward_hooks(module)
    assert not _compat.has_forward_hooks(module)


def test_a_module_shows_all_that_it_registered():
    norm = torch.nn.InstanceNorm2d(3, affine=True)
    norm.register_module("act", None)
    assert list(_compat.submodules(norm)) == ["act"] and _compat.own_tensors(norm)["running_mean"] is None
    found = [_compat.attribute(norm, name) for name in ("weight", "running_var", "eps", "gamma")]
    assert found[0] is norm.weight and found[1:] == [None, norm.eps, _compat.ABSENT]
    assert _compat.unbatched_rank(norm) == 3
    with pytest.raises(ValueError, match="2D input"):
        _compat.check_rank(norm, torch.ones(3, 3))


def test_the_import_leaves_out_what_only_tools_need():
    script = "import sys, tritonops; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    unwanted = ("tritonops._testing", "tritonops.bench", "tritonops.autotune", "torch._dynamo", "torch._inductor")
    assert "tritonops._ops" in loaded and not [name for name in loaded if name.startswith(unwanted)]


def test_no_other_module_uses_a_private_name():
    root = Path(tritonops.__file__).parent
    private = re.compile(
        r"\b(torch|triton)(\.\w+)*\._[a-zA-Z]|from (torch|triton)\S* import .*\b_[a-zA-Z]"
        r"|\._(parameters|buffers|modules)\b"
    )
    found = [
        f"{path.relative_to(root)}: {line.strip()}"
        for path in root.rglob("*.py")
        if path.relative_to(root).parts[0] not in ("_compat.py", "bench")  # which has to reach into its rivals
        for line in path.read_text().splitlines()
        if private.search(line.replace("torch.ops.tritonops._", ""))
    ]
    assert not found
