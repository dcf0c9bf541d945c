"""Tools that look at a module, trace it or export it treat a patched one as they would the original."""

import inspect
import warnings

import pytest
import torch
from model_support import STOCK, agree, calls, randomized
from patch_support import BatchNormAct, ChannelNorm, GemmaNorm, LlamaNorm, OptionalNorm, WideLayerNorm, patched, randn
from torch import nn

import tritonops

pytestmark = pytest.mark.filterwarnings("error:tritonops")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield
    torch.compiler.reset()


def our_ops(program):
    return [node.target.__name__ for node in program.graph.nodes if str(node.target).startswith("tritonops.")]


@pytest.mark.parametrize("module", [nn.LayerNorm(8), nn.MaxUnpool2d(2), WideLayerNorm(8)], ids=repr)
def test_forward_looks_like_the_original(module):
    ours, theirs = type(patched(module)).forward, type(module).forward
    for look in (inspect.signature, inspect.getfullargspec, inspect.getsource, inspect.getdoc):
        assert look(ours) == look(theirs)


def test_classes_do_not_share_dynamos_recompile_limit():
    modules = [patched(randomized(norm)) for norm in (LlamaNorm(8), GemmaNorm(8), OptionalNorm())]
    with torch._dynamo.config.patch(recompile_limit=2), calls() as seen:
        for module in modules:
            for shape in [(4, 8), (2, 4, 8)]:
                torch.compile(module, backend="eager", fullgraph=True)(randn(*shape))
    assert len(seen) == 6


def test_instances_share_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for _ in range(3):
        torch.compile(patched(randomized(GemmaNorm(8))), backend=backend, fullgraph=True)(randn(4, 8))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_unpatches_and_says_so():
    model, x = randomized(nn.Sequential(nn.LayerNorm(8), nn.GroupNorm(2, 8))), randn(4, 8)
    with pytest.warns(UserWarning, match="TorchScript"):
        agree(torch.jit.script(patched(model))(x), model(x))


class Selected(nn.Module):
    def __init__(self, modules, view=lambda x: x):
        super().__init__()
        self.all, self.view = nn.ModuleList(modules), view

    def forward(self, inputs, mask):
        return [module(self.view(x[mask])) for module, x in zip(self.all, inputs, strict=True)]


@pytest.mark.parametrize("strict", [False, True])
def test_sizes_that_depend_on_data(strict):
    names = [name for name in STOCK if not name.endswith(("1d", "3d")) and name != "LocalResponseNorm"]
    modules = [getattr(nn, name)(*STOCK[name][0], **STOCK[name][1]) for name in names]
    modules += [nn.LayerNorm(8), LlamaNorm(8), ChannelNorm(8), BatchNormAct(8)]
    inputs = [randn(*STOCK[name][2]) for name in names] + [randn(2, 8)] * 2 + [randn(2, 8, 3, 2)] * 2
    model, mask = randomized(Selected(modules)), randn(2).abs() >= 0
    program = torch.export.export(patched(model), (inputs, mask), strict=strict)
    assert len(our_ops(program)) == len(modules)
    mask[0] = False
    agree(program.module()(inputs, mask), model(inputs, mask))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dim", [0, 1], ids=["width", "transposed"])
def test_other_sizes_that_depend_on_data_go_to_torch(dim, strict):
    model, mask = Selected([OptionalNorm()], lambda x: x.movedim(dim, -1)), randn(4).abs() >= 0
    inputs = [randn(4, 3, 5, 2)]
    with pytest.warns(UserWarning, match="depends on data"):
        program = torch.export.export(patched(model), (inputs, mask), strict=strict)
    mask[0] = False
    agree(program.module()(inputs, mask), model(inputs, mask))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", [patched, lambda _: nn.Sequential(tritonops.nn.LayerNorm(8))], ids=["patched", "nn"])
def test_export_with_gradients_on_says_what_to_do(make, strict):
    model, x = randomized(make(nn.Sequential(nn.LayerNorm(8), LlamaNorm(8)))), randn(4, 8)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not our_ops(torch.export.export(model, (x,), strict=strict))
    (message,) = [str(w.message) for w in caught if "tritonops" in str(w.message)]
    assert "call torch.export.export under torch.no_grad()" in message
    assert len(our_ops(torch.export.export(model, (x,), strict=strict))) == len(model)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_with_a_contiguous_image_takes_a_channels_last_one(strict):
    class Flattened(nn.Sequential):
        def forward(self, x):
            return self[0](x).view(2, -1)

    model, x = Flattened(nn.InstanceNorm2d(4)), randn(2, 4, 3, 5)
    program = torch.export.export(patched(model), (x,), strict=strict)
    assert len(our_ops(program)) == 1
    agree(program.module()(x.contiguous(memory_format=torch.channels_last)), model(x))
