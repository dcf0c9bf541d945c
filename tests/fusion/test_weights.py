"""The rewrite leaves no work on weights in front of an op, which would be a launch at every call."""

import pytest
import torch
import torch.nn.functional as F
from fusion_support import randn
from model_support import agree

import tritonops
from tritonops._fusion.graph.calls import name_of, own_op

BLOCKS = {
    "max_pool2d": lambda x, k, v: F.max_pool2d(F.batch_norm(F.conv2d(x, k, v), v, v, v, v).relu(), 2),
    "adaptive_avg_pool2d": lambda x, k, v: F.silu(F.batch_norm(x, v, v, v, v)).mean((2, 3), keepdim=True),
    "group_norm": lambda x, k, v: F.group_norm(F.conv2d(x, k, v) + F.conv2d(x, k, v), 2, v, v),
    "normalize": lambda x, k, v: F.silu(F.normalize(x) * 2.0 * v[:, None, None]),
    "layer_norm": lambda x, k, v: F.layer_norm(x, (4,)) * v * 0.5,
}


@pytest.mark.parametrize("op", BLOCKS)
def test_an_op_reads_the_weights_as_they_are(op):
    steps = []

    def compiler(graph, _):
        steps.extend(own_op(node) or name_of(node) for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    arguments = randn(2, 4, 4, 4), randn(4, 4, 1, 1), randn(4).abs() + 0.5
    agree(torch.compile(BLOCKS[op], backend=tritonops.Backend(compiler=compiler))(*arguments), BLOCKS[op](*arguments))
    assert set(steps[: steps.index(op)]) <= {"conv2d", "reshape", "getitem"} and "mul" not in steps


def test_skip_keeps_a_norm_out_of_a_layer_that_was_asked_for(fused):
    def function(x, k, v):
        return F.batch_norm(F.conv2d(x, k), v, v)

    arguments = randn(2, 4, 4, 4), randn(4, 4, 1, 1), randn(4).abs() + 0.5
    assert fused(function, *arguments, layers=True) == ["conv2d + batch_norm"]
    assert fused(function, *arguments, layers=True, skip="batch_norm") == ["conv2d"]
