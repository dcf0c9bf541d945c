"""docs/replaces.md against OpenCV itself: its CPU layers, loaded from one-node ONNX models."""

import numpy as np
import pytest
import torch
from support import DEVICE, assert_close, randn

import tritonops as ops

cv2 = pytest.importorskip("cv2")
onnx = pytest.importorskip("onnx")


def opencv(op, x, *parameters, **attributes):
    """OpenCV takes an op that ONNX lacks, such as MVN, for its own layer of that name, with the same attributes."""
    helper, names = onnx.helper, [f"parameter{i}" for i in range(len(parameters))]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], ["y"], **attributes)],
        op,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [
            onnx.numpy_helper.from_array(value.cpu().numpy(), name)
            for value, name in zip(parameters, names, strict=True)
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
    net.setInput(x.cpu().numpy())
    return torch.from_numpy(net.forward())


@pytest.fixture
def x():
    return (randn(2, 6, 7, 8) * 2 + 1).to(DEVICE)


@pytest.fixture
def affine():
    return randn(6).to(DEVICE), randn(6).to(DEVICE)


@pytest.mark.parametrize("across_channels", [0, 1])
@pytest.mark.parametrize("variance", [0, 1])
def test_mvn(x, across_channels, variance):
    got = ops.mean_variance_norm(x, [1, 2, 3][1 - across_channels :], 0.5, normalize_variance=bool(variance))
    assert_close(got, opencv("MVN", x, across_channels=across_channels, normalize_variance=variance, eps=0.5))


def test_instance_group_and_layer_norm(x, affine):
    assert_close(ops.instance_norm(x, None, None, *affine), opencv("InstanceNormalization", x, *affine))
    assert_close(ops.group_norm(x, 2, *affine), opencv("GroupNormalization", x, *affine, num_groups=2))
    weight, bias = randn(2, 7, 8).to(DEVICE)
    assert_close(ops.layer_norm(x, (7, 8), weight, bias), opencv("LayerNormalization", x, weight, bias, axis=2))


def test_batch_norm(x, affine):
    mean, var = x[0, :, 0, 0].clone(), x[0, :, 0, 1].abs()
    assert_close(ops.batch_norm(x, mean, var, *affine), opencv("BatchNormalization", x, *affine, mean, var))


@pytest.mark.parametrize(("region", "named"), [("channels", "ACROSS_CHANNELS"), ("plane", "WITHIN_CHANNEL")])
@pytest.mark.parametrize("scaled", [0, 1])
def test_lrn(x, region, named, scaled):
    want = opencv("LRN", x, size=5, alpha=0.3, beta=0.75, bias=2.0, norm_region=named, norm_by_size=scaled)
    assert_close(ops.local_response_norm(x, 5, 0.3, 0.75, 2.0, region=region, scaled=bool(scaled)), want)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"pads": [1, 1, 1, 1], "ceil_mode": 1}, {"padding": 1, "ceil_mode": True}),
        ({"pads": [1, 0, 2, 1]}, {"padding": ((1, 2), (0, 1))}),
        ({"auto_pad": "VALID"}, {"padding": "valid"}),
        ({"auto_pad": "SAME_UPPER"}, {"padding": "same"}),
    ],
    ids=["caffe", "sides", "valid", "same"],
)
def test_pooling_and_convolution(x, affine, theirs, ours):
    window = {"kernel_shape": [3, 3], "strides": [2, 2]} | theirs
    assert_close(ops.max_pool2d(x, 3, 2, **ours), opencv("MaxPool", x, **window))
    got = ops.avg_pool2d(x, 3, 2, count_include_pad=False, **ours)
    assert_close(got, opencv("AveragePool", x, count_include_pad=0, **window))
    for groups in (1, 6) if "ceil_mode" not in ours else ():
        weight = randn(6, 6 // groups, 3, 3).to(DEVICE) / 8
        got = ops.conv2d(x, weight, affine[1], 2, groups=groups, **ours)
        assert_close(got, opencv("Conv", x, weight, affine[1], group=groups, **window))
