"""`torch.onnx.export` gives standard ONNX, which computes what the ops do."""

import pytest
import torch
from cases import FIRST_OF_OP
from model_support import agree, randomized
from patch_support import BatchNormAct, LlamaNorm, patched
from support import channels_last, listed
from torch import nn

import tritonops

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("error:tritonops")
FREE = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}


def exported(model, *inputs, **options):
    program = torch.onnx.export(model, inputs, dynamo=True, verbose=False, **options)
    graph = program.model_proto.graph
    assert {node.domain for node in graph.node} == {""} and not program.model_proto.functions
    return program, [node.op_type for node in graph.node]


def test_modules_give_onnxs_own_operators():
    theirs = [nn.LayerNorm(6), BatchNormAct(8), nn.MaxPool2d(2), LlamaNorm(3)]
    ours = [tritonops.nn.AvgPool2d(2, activation="tanh"), tritonops.nn.GlobalResponseNorm(8, channels_last=False)]
    model = patched(randomized(nn.Sequential(*theirs, *ours)))
    x = torch.randn(3, 8, 4, 6, device=model[0].weight.device)
    program, operators = exported(model, x[:2], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert {"LayerNormalization", "BatchNormalization", "MaxPool", "AveragePool"} <= set(operators)
    with torch.no_grad():
        agree(program(x.cpu())[0], model(x).cpu())


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def test_the_ops_of_an_exported_program():
    def function(x, r):
        y, s = tritonops.group_norm(channels_last(x), 2, pre_add=r, return_sum=True, activation="gelu")
        z = tritonops.rms_norm(s, s.shape[-1:], pre_add=s, sum_out=s, out=torch.empty_like(s))
        return y.permute(0, 2, 3, 1).view(-1, 4), s, *tritonops.max_pool2d(z, 2, return_indices=True)

    inputs = torch.randn(3, 4, 5, 6), torch.randn(6)
    shapes = (({0: torch.export.Dim.DYNAMIC}, None),)
    program, _ = exported(torch.export.export(Calls(function), (inputs[0][:2], inputs[1]), dynamic_shapes=shapes))
    agree(list(program(*inputs)), list(function(*inputs)))


def test_a_rewritten_classifier_keeps_a_free_image_size():
    layers = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.GroupNorm(2, 4), nn.SiLU()]
    model = randomized(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())).cpu()
    program, report = tritonops.rewrite(torch.export.export(model, (torch.randn(2, 3, 8, 12),), dynamic_shapes=[FREE]))
    assert len(report.swapped) == 3
    onnx, _ = exported(program)
    for x in (torch.randn(2, 3, 8, 12), torch.randn(2, 3, 21, 17), torch.randn(2, 3, 5, 6)):
        agree(onnx(x)[0], model(x))


@pytest.mark.exhaustive
def test_pools_and_norms_keep_a_free_image_size():
    def function(x):
        return [
            *tritonops.max_pool2d(x, 3, 2, "same", return_indices=True),
            tritonops.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            tritonops.avg_pool2d(x, 2, 1, ((0, 3), (1, 0)), count_include_pad=False, dilation=2),
            tritonops.adaptive_avg_pool2d(x, (3, 2)),
            tritonops.adaptive_max_pool2d(x, (None, 1)),
            tritonops.lp_pool2d(x, 2, 2),
            tritonops.instance_norm(x),
            tritonops.global_response_norm(x),
            tritonops.local_response_norm(x, 3, 0.5, region="plane"),
            tritonops.layer_norm(x, x.shape[-2:]),
        ]

    onnx, _ = exported(Calls(function).eval(), torch.randn(2, 3, 8, 12), dynamic_shapes=((FREE,),))
    for x in (torch.randn(2, 3, 13, 9), torch.randn(2, 3, 5, 16)):
        agree(list(onnx(x)), function(x))


@pytest.mark.exhaustive
def test_every_op_called_directly():
    subjects = [case.build() for case in FIRST_OF_OP.values()]
    subjects = [each._replace(args=tuple(map(widened, each.args))) for each in subjects]

    def function(*firsts):
        pairs = zip(firsts, subjects, strict=True)
        return [y for x, each in pairs for y in listed(each._replace(args=(x, *each.args[1:]))())]

    inputs = [each.args[0] for each in subjects]
    program, _ = exported(Calls(function).eval(), *inputs, optimize=False)
    agree(list(program(*inputs)), function(*inputs))


def widened(value):
    """ONNX Runtime has few kernels for bfloat16."""
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
