"""`enable` reaches code that knows nothing of us, changes nothing else, and leaves no trace."""

import concurrent.futures
import subprocess
import sys
import warnings

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from model_support import agree, calls
from support import DEVICE, channels_last, opinfos
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tritonops
from tritonops._patch import thresholds

POOLS = [f"{pool}_pool{rank}d" for pool in ("max", "avg", "adaptive_max", "adaptive_avg") for rank in (1, 2, 3)]
COVERED = ["layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", *POOLS]


@pytest.fixture(autouse=True)
def _off_afterwards():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    tritonops.disable()


def image(dtype=torch.float32):
    return torch.randn(2, 8, 6, 6).to(DEVICE, dtype)


def groups(x):
    return F.group_norm(x, 2)


def taken(function, *inputs, **settings):
    """The ops that ran. The results are torch's, strides included, and afterwards nothing is ours."""
    with tritonops.enable(**settings) as taken.enabled, calls() as seen:
        got = function(*inputs)
    with calls() as afterwards:
        torch.testing.assert_close(got, function(*inputs), atol=1e-4, rtol=1e-4, equal_nan=True, check_stride=True)
    assert not afterwards
    return seen


class Casting(nn.GroupNorm):
    def forward(self, x):
        return F.group_norm(x, self.num_groups, self.weight.to(x), self.bias.to(x), self.eps)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_forward_of_its_own(layout, mode):
    assert taken(mode()(Casting(2, 8)), layout(image())) == ["group_norm"]
    assert taken.enabled.report.swapped == [("first on (2, 8, 6, 6)", "eager group_norm", "group_norm")]


def test_by_default_only_what_gains_is_met(monkeypatch):
    def function(x):
        return F.layer_norm(x, (6,)), F.max_pool2d(x, 2), F.instance_norm(x), F.adaptive_avg_pool2d(x, 4)

    assert taken(function, image()) == ["instance_norm"]
    assert [entry.kind for entry in taken.enabled.report.left] == ["eager adaptive_avg_pool2d"]
    assert taken(function, image(), replace="all") == [
        "layer_norm",
        "max_pool2d",
        "instance_norm",
        "adaptive_avg_pool2d",
    ]
    monkeypatch.setattr(thresholds, "ELEMENTS", 100)
    assert taken(function, image(), skip="instance_norm") == ["adaptive_avg_pool2d"]


def test_what_a_skipped_op_is_made_of_stays_torchs():
    assert taken(F.instance_norm, image(), replace="all", skip="instance_norm") == []
    assert taken(lambda x: F.avg_pool1d(x[0], 2), image(), replace="all", skip="avg_pool1d") == []
    assert [entry.outcome for entry in taken.enabled.report.left] == ["skip names it"]


def test_a_repeated_call_follows_its_arguments():
    x, weight = image(), torch.rand(8, device=DEVICE)
    variants = [(x, 2, weight), (x, 2, 2 * weight), (x, 4, weight), (x, 2, None, weight), (x, 2, weight, None, 0.5)]
    assert len(taken(lambda: [F.group_norm(*each) for each in variants * 3])) == 15


def test_it_holds_on_every_thread_until_it_is_disabled():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        report = tritonops.enable().report
        pool.submit(groups, image()).result()
        tritonops.disable()
        pool.submit(F.instance_norm, image()).result()
    assert [entry.outcome for entry in report.swapped] == ["group_norm"]


def test_a_block_ends_in_what_held_before():
    outer = tritonops.enable()
    assert taken(lambda x: F.layer_norm(x, (6,)), image(), replace="all") == ["layer_norm"]
    groups(image())
    assert [entry.outcome for entry in outer.report.swapped] == ["group_norm"]


@torch.enable_grad()
def test_training_stays_torchs():
    norm, x = nn.InstanceNorm2d(8, affine=True).to(DEVICE), image().requires_grad_()
    assert taken(lambda x: torch.autograd.grad(F.avg_pool2d(norm(x), 2).square().sum(), x), x, replace="all") == []
    assert {entry.outcome for entry in taken.enabled.report.left} == {"a gradient is being recorded"}
    assert taken(lambda x: torch.func.jvp(groups, (x,), (x,)), image()) == []


def test_subclasses_transforms_and_modes_stay_torchs():
    class Marked(torch.Tensor):
        pass

    def counted(x):
        with FlopCounterMode(display=False):
            return groups(x)

    assert taken(lambda x: groups(x.as_subclass(Marked)).as_subclass(torch.Tensor), image()) == []
    assert taken(torch.vmap(groups), image()[None]) == taken(counted, image()) == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_traces_and_exports_are_the_same(mode):
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.InstanceNorm2d(8), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2)).to(DEVICE)

    @mode()
    def traces():
        x = image()
        program = torch.export.export(model, (x,))
        return make_fx(model)(x).code, program.graph_module.code, program.run_decompositions().graph_module.code

    wanted = traces()
    with tritonops.enable("all"):
        assert traces() == wanted


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_stays_torchs():
    nested = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)])
    weight = torch.ones(4)
    assert taken(lambda: F.layer_norm(nested, (4,), weight, weight).unbind(), replace="all") == []


def test_what_torch_refuses_is_refused_by_torch():
    def errors():
        for call in (
            lambda: F.group_norm(image(), 3),
            lambda: F.group_norm(image(), 2, torch.ones(8, dtype=torch.float64, device=DEVICE)),
            lambda: F.avg_pool3d(image(), 7, padding=3),
            lambda: F.layer_norm(image().long(), (6,)),
        ):
            with pytest.raises((RuntimeError, NotImplementedError)) as raised:
                call()
            yield raised.type, str(raised.value)

    wanted = list(errors())
    with tritonops.enable("all"):
        assert list(errors()) == wanted


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", COVERED)
def test_torchs_own_samples(op):
    (info,) = [info for info in opinfos() if info.name == f"nn.functional.{op}"]
    samples, seen = list(info.sample_inputs(DEVICE, torch.float32)), []
    for sample in samples[:: 1 + len(samples) // (150 if DEVICE == "cuda" else 25)]:

        def function(sample=sample):
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (sample.args, sample.kwargs))
            return info.op(sample.input, *args, **kwargs), [item for item in args if torch.is_tensor(item)]

        seen += taken(function, replace="all")
    assert op in seen
    with tritonops.enable("all"):
        for bad in info.error_inputs(DEVICE) if info.error_inputs_func else ():
            with pytest.raises(bad.error_type, match=bad.error_regex):
                info.op(bad.sample_input.input, *bad.sample_input.args, **bad.sample_input.kwargs)


def test_our_references_do_not_come_back():
    from tritonops._tuning import accuracy, workloads

    case = {"name": "case", "op": "layer_norm", "input": {"shape": [2, 8], "dtype": "float32"}}
    request = workloads.parse(case | {"args": {"normalized_shape": [8]}}).request(DEVICE)
    with tritonops.enable("all") as enabled:
        accuracy.Expected(request)
    assert not enabled.report.swapped


def test_a_patched_model_runs_each_op_once():
    model = nn.GroupNorm(2, 8).to(DEVICE)
    tritonops.patch(model)
    with tritonops.enable(), calls() as seen:
        model(image())
    assert seen == ["group_norm"]


@pytest.mark.gpu
def test_autocast_and_the_cpu():
    assert taken(torch.autocast("cuda")(groups), image(torch.half)) == ["group_norm"]
    assert taken(torch.inference_mode()(groups), image().cpu()) == []


@pytest.mark.gpu
def test_a_capture_loads_no_kernel():
    x = torch.randn(2, 26, 7, 5).cuda()
    wanted = groups(x)
    with tritonops.enable() as enabled:
        for swapped in (0, 1):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = groups(x)
            graph.replay()
            agree(result, wanted)
            assert len(enabled.report.swapped) == swapped and "capture" in enabled.report.left[0].outcome
            groups(x)


@pytest.fixture
def graphs(monkeypatch):
    """Those that reach Inductor, which here only runs them."""
    found = []

    def compile_fx(graph, inputs, config_patches=None, **_):
        found.append(("tritonops" in graph.code, config_patches))
        return graph

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    return found


def block(x):
    return F.silu(F.layer_norm(x, (6,)))


def test_a_compile_with_inductor_does_as_the_backend_does(graphs):
    x, earlier, compiled = image(), torch.compile(lambda x: block(x)), torch.compile(block, options={"debug": False})
    earlier(x)
    settings = torch._inductor.config.save_config_portable()
    for _ in range(3):  # each block has its own report, and the graph is compiled for the first alone
        with tritonops.enable("all") as enabled:
            agree(compiled(x), earlier(x))
        assert "layer_norm + silu" in [entry.kind for entry in enabled.report.swapped]
    compiled(x)
    assert graphs == [(False, {}), (True, {"debug": False}), (False, {"debug": False})]
    assert torch._inductor.config.save_config_portable() == settings


def test_the_mode_counts(graphs):
    with tritonops.enable() as enabled, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tritonops._tuning.search.can_measure", lambda device: False)
        torch.compile(block, mode="max-autotune-no-cudagraphs")(image())
    assert "not measured, since there is no GPU" in str(enabled)


def test_nothing_is_done_twice_or_warned_of_in_training(graphs):
    backend = tritonops.Backend(replace="all")
    with tritonops.enable("all") as enabled, warnings.catch_warnings():
        torch.compile(block, backend=backend)(image())
        assert backend.report.swapped and not any("silu" in entry.kind for entry in enabled.report.swapped)
        warnings.filterwarnings("error", "tritonops")
        with torch.enable_grad():
            torch.compile(block)(image().requires_grad_()).sum().backward()
    assert [is_ours for is_ours, _ in graphs] == [True, False]


def test_bad_settings_change_nothing():
    for settings in ({"replace": "some"}, {"skip": ("nothing",)}):
        with pytest.raises(ValueError, match="must"):
            tritonops.enable(**settings)
    with calls() as seen:
        groups(image())
    assert not seen


@pytest.mark.exhaustive
def test_importing_changes_nothing():
    state = "(torch._TorchCompileInductorWrapper.__call__, torch._C._dispatch_dump('aten::group_norm'))"
    script = f"import torch; before = {state}; import tritonops; assert {state} == before\n"
    script += f"with tritonops.enable(): assert {state} != before\nassert {state} == before"
    subprocess.run([sys.executable, "-c", script], check=True)
