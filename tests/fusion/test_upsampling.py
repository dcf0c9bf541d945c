"""A planar image is transposed before it is enlarged for a convolution, and no other."""

import pytest
import torch
import torch.nn.functional as F
from fusion_support import Function, randn
from model_support import agree

import tritonops
from tritonops._fusion.pipeline import rewrite_module
from tritonops._fusion.settings import Settings


def enlarged(x, k, factor=2.0):
    return F.conv2d(F.interpolate(x.float(), scale_factor=factor, mode="nearest-exact").to(x.dtype), k)


def is_transposed(function, *arguments, skip=frozenset(), **inductor):
    graphs, reported = [], []

    def backend(graph, _):
        report = rewrite_module(graph, Settings("gains", skip=skip, inductor={"layout_optimization": True} | inductor))
        reported.extend(entry.kind for entry in report.swapped)
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    agree(torch.compile(function, backend=backend, fullgraph=True)(*arguments), function(*arguments), strides=True)
    assert reported == ["interpolate"] * ("as_strided" in graphs[0].code)
    return bool(reported)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_a_large_planar_image_for_a_channels_last_convolution(dtype):
    x, k = randn(1, 8, 256, 256, dtype=dtype), randn(1, 8, 1, 1, dtype=dtype)
    assert is_transposed(enlarged, x, k)
    assert not is_transposed(enlarged, x.contiguous(memory_format=torch.channels_last), k)
    assert not is_transposed(enlarged, x[..., :8], k)
    assert not is_transposed(enlarged, x, k, 0.5)
    assert not is_transposed(enlarged, x, k, layout_optimization=False)
    assert not is_transposed(enlarged, x, k, skip=tritonops.Backend(skip="interpolate").skip)


def test_a_write_after_the_cast_is_not_seen():
    def function(x, k):
        x = x + 1
        wide = x.float()
        x.zero_()
        return F.conv2d(F.interpolate(wide, scale_factor=2.0), k.float()), x

    assert is_transposed(function, randn(1, 8, 256, 256, dtype=torch.bfloat16), randn(1, 8, 1, 1))


def test_an_exported_program_keeps_its_strides_in_either_layout():
    x, k = randn(1, 8, 256, 128), randn(2, 8, 1, 1)
    program, _ = tritonops.rewrite(torch.export.export(Function(enlarged), (x, k)), replace="gains")
    for image in (x, x.contiguous(memory_format=torch.channels_last)):
        agree(program.module()(image, k), enlarged(image, k), strides=True)
