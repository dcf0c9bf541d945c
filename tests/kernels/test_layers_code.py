"""What the layers' kernels compile to for an H100, and how many different ones a changing batch needs."""

import pytest
import torch
from support import call, channels_last

from tritonops._core.target import TARGETS
from tritonops._tuning.compiler import Compiler
from tritonops._tuning.workloads import load

H100 = TARGETS["h100"]
QUICK = ("linear_vit_residual", "conv_resnet_3x3_14_cl", "dw_mobilenet_3x3_cl", "lrn_alexnet_2_cl")
WORKLOADS = [
    pytest.param(workload, id=workload.name, marks=() if workload.name in QUICK else pytest.mark.exhaustive)
    for workload in load(pattern="^(matmul|linear|conv|dw|lrn)_")
]


@pytest.fixture(scope="module")
def compiler():
    with Compiler(jobs=1) as pool:
        yield pool


def meta(*shape, dtype=torch.half):
    return torch.empty(shape, dtype=dtype, device="meta")


def main_kernel(compiler, request):
    launches = request.schedule(request.problem.heuristic(H100)).launches
    return compiler.submit(
        next(launch for launch in launches if launch.name != "tritonops_pack_filters"), H100
    ).result()


@pytest.mark.exhaustive
@pytest.mark.parametrize("workload", WORKLOADS)
def test_workloads_use_tensor_cores_and_do_not_spill(compiler, workload):
    code = main_kernel(compiler, workload.request(target=H100))
    assert not code.spilled
    assert code.shared_memory <= H100.shared_memory
    assert bool(code.tensor_core_instructions) == workload.name.startswith(("matmul", "linear", "conv"))


def test_convolution_loads_whole_vectors(compiler):
    x, weight = channels_last(meta(8, 72, 30, 30)), channels_last(meta(200, 72, 3, 3))
    assert set(main_kernel(compiler, call("conv2d", x, weight, padding=1).request(H100)).loads) == {128}


def test_float32_keeps_off_the_tensor_cores(compiler):
    x = meta(512, 512, dtype=torch.float32)
    assert not main_kernel(compiler, call("matmul", x, x).request(H100)).tensor_core_instructions


@pytest.mark.parametrize("dtypes", [(torch.float64, torch.half), (torch.bfloat16, torch.half)], ids=str)
def test_mixed_dtypes_compile(compiler, dtypes):
    x, weight = (meta(64, 64, dtype=dtype) for dtype in dtypes)
    assert main_kernel(compiler, call("linear", x, weight).request(H100)).registers


@pytest.mark.parametrize(
    "make",
    [
        lambda n: call("linear", meta(n, 197, 768), meta(768, 768), meta(768)),
        lambda n: call(
            "conv2d", channels_last(meta(n, 64, 7 + n, 9 + 2 * n)), channels_last(meta(64, 64, 3, 3)), padding=1
        ),
        lambda n: call("conv2d", channels_last(meta(n, 96, 7 + n, 9 + 2 * n)), meta(96, 1, 3, 3), padding=1, groups=96),
        lambda n: call("local_response_norm", channels_last(meta(n, 96, 7 + n, 9 + 2 * n)), 5),
    ],
    ids=["linear", "conv", "depthwise", "lrn"],
)
def test_new_batch_and_image_sizes_reuse_kernels(make):
    kernels = set()
    for n in range(1, 100):
        request = make(n).request(H100)
        launch = request.schedule(request.problem.heuristic(H100)).launches[-1]
        kernels.add(launch.specialization())
    assert len(kernels) <= 8
