"""The ops under the dispatcher: schemas, opcheck, torch.compile, export and gradients."""

import io
from pathlib import Path

import pytest
import torch
from cases import FIRST_OF_OP
from support import DEVICE, Call, assert_close, channels_last, listed
from torch.fx.experimental.proxy_tensor import make_fx

import tritonops
from tritonops._integration.operator import OPERATORS

every_op = pytest.mark.parametrize("op", sorted(FIRST_OF_OP))
# Tracing is slow, and a pool's three ranks share one definition.
every_traced_op = pytest.mark.parametrize(
    "op",
    [pytest.param(op, marks=[pytest.mark.exhaustive] * op.endswith(("1d", "3d"))) for op in sorted(FIRST_OF_OP)],
)


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def assert_same(got, want):
    for a, b in zip(listed(got), listed(want), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def test_released_schemas_are_kept():
    """Exported programs hold these. A line may only grow, by arguments with defaults at its end."""
    packets = [getattr(torch.ops.tritonops, op) for op in sorted(OPERATORS)]
    schemas = [str(getattr(packet, overload)._schema) for packet in packets for overload in sorted(packet.overloads())]
    assert schemas == (Path(__file__).parent / "schemas.txt").read_text().splitlines()


@every_traced_op
def test_opcheck(op):
    subject = FIRST_OF_OP[op].build().copy()
    arguments = subject.request().arguments
    variants = [arguments]
    if "out" in arguments:
        variants.append(arguments | {"out": torch.empty_like(listed(subject())[0])})
    if arguments.get("return_sum"):
        variants += [variant | {"sum_out": torch.empty_like(arguments["input"])} for variant in variants]
    for variant in variants:
        outcome = torch.library.opcheck(*OPERATORS[op].custom_op.overload(variant))
        assert set(outcome.values()) == {"SUCCESS"}


@every_op
def test_a_cached_dispatch_takes_new_tensors(op):
    subject, custom_op = FIRST_OF_OP[op].build().copy(), OPERATORS[op].custom_op
    arguments = subject.request().arguments
    for _ in range(2):
        subject.args[0].mul_(2)
        wanted = subject()
        assert_same(custom_op(arguments), wanted)
        if "out" in arguments:
            assert_same(custom_op(arguments | {"out": torch.zeros_like(listed(wanted)[0])}), wanted)


@every_traced_op
def test_fullgraph_with_dynamic_shapes(op):
    subject = FIRST_OF_OP[op].build().copy()
    compiled = torch.compile(getattr(tritonops, op), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(*subject.args, **subject.kwargs), subject())


@every_op
def test_gradients_are_refused_only_when_asked_for(op):
    subject = FIRST_OF_OP[op].build().copy()
    with torch.inference_mode():
        wanted = subject()
    subject.args[0].requires_grad_()
    results = subject()
    assert_same(results, wanted)
    with pytest.raises(RuntimeError, match=f"tritonops.{op} is forward only"):
        next(filter(torch.is_floating_point, listed(results))).sum().backward()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(8))

    def forward(self, x, residual):
        y, s = tritonops.group_norm(x, 2, self.weight, pre_add=residual, return_sum=True, activation=("clamp", -1, 2))
        return tritonops.rms_norm(y.movedim(1, -1), (8,), self.weight) + s.movedim(1, -1)


def block_inputs(batch, side):
    return channels_last(randn(batch, 8, side, 6)), randn(batch, 8, 1, 1)


def test_one_graph_serves_new_sizes():
    graphs, block = [], Block()
    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for inputs in (block_inputs(3, 5), block_inputs(4, 7), block_inputs(9, 3)):
        assert_same(compiled(*inputs), block(*inputs))
    assert len(graphs) == 1


def test_inductor_with_parameters():
    block, inputs = Block(), block_inputs(3, 5)
    result = torch.compile(block, fullgraph=True)(*inputs)
    assert_close(result.detach(), block(*inputs).detach())
    with pytest.raises(RuntimeError, match="forward only"):
        result.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict):
    block, batch = Block(), torch.export.Dim("batch", min=2)
    program = torch.export.export(block, block_inputs(3, 5), dynamic_shapes=({0: batch}, {0: batch}), strict=strict)
    assert torch.ops.tritonops.group_norm.sum in {node.target for node in program.graph.nodes}
    saved, inputs = io.BytesIO(), block_inputs(7, 5)
    torch.export.save(program, saved)
    saved.seek(0)
    assert_same(torch.export.load(saved).module()(*inputs), block(*inputs))


def test_modes_see_the_op():
    x = randn(4, 8)
    tritonops.layer_norm(x, (8,))  # a cached plan must not hide the call
    graph = make_fx(lambda x: tritonops.layer_norm(x, (8,)))(x)
    assert torch.ops.tritonops.layer_norm.default in {node.target for node in graph.graph.nodes}


def test_vmap_and_subclasses():
    class Tagged(torch.Tensor):
        pass

    x = randn(3, 4, 8)
    wanted = tritonops.layer_norm(x, (8,))
    assert_close(torch.vmap(lambda row: tritonops.layer_norm(row, (8,)))(x), wanted)
    assert type(tritonops.layer_norm(x.as_subclass(Tagged), (8,))) is Tagged


def test_lazily_negated_input():
    x = torch.randn(4, 8, dtype=torch.cfloat, device=DEVICE)
    tritonops.layer_norm(x.imag, (8,))
    assert_close(tritonops.layer_norm(x.conj().imag, (8,)), tritonops.layer_norm(-x.imag, (8,)))


def test_forward_mode_tangents_are_not_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        tritonops.layer_norm(torch.autograd.forward_ad.make_dual(randn(4, 8), randn(4, 8)), (8,))


@pytest.mark.parametrize("route", ["compiled", "recording"])
@pytest.mark.parametrize("op", ["batch_norm", "instance_norm"])
def test_running_statistics_are_updated_once(op, route):
    direct = Call(op, (randn(3, 4, 5) + 2, randn(4), randn(4).abs(), randn(4), None, True), {"pre_add": randn(5)})
    other = direct.copy()
    function = getattr(tritonops, op)
    if route == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    other.args[3].requires_grad_()
    assert_close(function(*other.args, **other.kwargs).detach(), direct())
    for got, want in zip(other.args[1:3], direct.args[1:3], strict=True):
        assert_close(got, want)


def test_the_functional_op_never_updates():
    with pytest.raises(RuntimeError, match="functional"):
        torch.ops.tritonops.batch_norm(randn(3, 4), randn(4), randn(4), None, None, True)


def test_in_place_under_compile():
    x = randn(4, 8)
    wanted = tritonops.layer_norm(x, (8,))
    torch.compile(lambda x: tritonops.layer_norm(x, (8,), out=x), fullgraph=True, backend="aot_eager")(x)
    assert_same(x, wanted)
