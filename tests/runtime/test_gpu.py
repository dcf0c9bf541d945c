"""What only a GPU can show."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from cases import FIRST_OF_OP
from support import assert_close, call, channels_last, listed

import tritonops
from tritonops._core.target import target_of
from tritonops._runtime.planning import plans

pytestmark = pytest.mark.gpu


def randn(*shape, dtype=torch.half, device="cuda"):
    return torch.randn(shape, dtype=dtype, device=device)


@pytest.mark.parametrize("op", sorted(FIRST_OF_OP))
def test_graph_capture_of_a_call_that_has_no_plan_yet(op):
    subject, graph = FIRST_OF_OP[op].build().copy(), torch.cuda.CUDAGraph()
    subject.copy()()  # loads its kernels
    plans.clear()
    with torch.cuda.graph(graph):
        captured = subject()
    subject.args[0].mul_(2)
    graph.replay()
    torch.testing.assert_close(captured, subject(), rtol=0, atol=0, equal_nan=True)


def test_a_kernel_loads_during_a_capture_or_asks_for_a_warm_up():
    """In a process of its own, since a capture that fails leaves torch's allocator in its capturing state."""
    script = """
import torch, tritonops
x, graph = torch.randn(3, 1237, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = tritonops.layer_norm(x, (1237,))
graph.replay()
torch.testing.assert_close(y, torch.nn.functional.layer_norm(x, (1237,)))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0 or "Warm up first" in ended.stderr, ended.stderr


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("captured", [False, True])
def test_dependent_launches_wait_for_their_inputs(layout, captured):
    """A chain of in-place calls, each reusing the scratch memory of the last, gives the bits of separate ones."""
    x, weight = layout(randn(2, 320, 64, 64)), randn(320)

    target = replace(target_of(x.device), dependent_launch=True)
    if target.backend != "cuda" or target.arch < 90:
        pytest.skip("needs Hopper or newer")

    def chain(x, pause):
        request = call("group_norm", x, 32, weight, weight, activation="tanh", out=x).request(target)
        run, tensors = request.runner(), list(request.tensors.values())
        for _ in range(50):
            run(tensors, [tensor.data_ptr() for tensor in tensors])
            pause()
        return x

    wanted, got = chain(x.clone(), torch.cuda.synchronize), x.clone()
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chain(got, lambda: None)
        graph.replay()
    else:
        chain(got, lambda: None)
    assert torch.equal(got, wanted)


def test_side_stream():
    x, stream = randn(1, 64, 256, 256), torch.cuda.Stream()
    wanted = tritonops.group_norm(x, 4)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would run before the copy
        got = tritonops.group_norm(late.copy_(x), 4)
    stream.synchronize()
    assert torch.equal(got, wanted)


@pytest.mark.gpu(count=2)
def test_second_device():
    x = randn(4, 64, device="cuda:1")
    tritonops.layer_norm(x.to("cuda:0"), (64,))
    got = tritonops.layer_norm(x, (64,))
    assert (got.device, torch.cuda.current_device()) == (x.device, 0)
    assert_close(got, F.layer_norm(x.double(), (64,)))


def test_more_than_2_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GB of free GPU memory")
    x = randn(2**19 + 3, 4096)
    ends = [0, 2**18, -2, -1]
    assert_close(tritonops.layer_norm(x, (4096,))[ends], F.layer_norm(x[ends].double(), (4096,)))
    assert_close(tritonops.activate(x, "relu")[ends], x[ends].relu())
    x[-3:] = 1000  # beyond 2^31, and enough to move the statistics
    mean = sum(part.double().sum() for part in x.split(2**14)) / x.numel()
    var = sum((part.double() - mean).square().sum() for part in x.split(2**14)) / x.numel()
    assert_close(tritonops.group_norm(x[None], 1)[0, ends], (x[ends].double() - mean) * (var + 1e-5).rsqrt())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("layer_norm", [(8,)]),
        ("rms_norm", [(8,)]),
        ("group_norm", [2]),
        ("instance_norm", []),
        ("batch_norm", [None, None, None, None, True]),
        ("normalize", []),
        ("softmax", [1]),
        ("local_response_norm", [3]),
        ("lp_pool2d", [2.0, 2]),
        ("max_pool2d", [2]),
    ],
)
def test_autocast_gives_torchs_dtype(op, args, dtype, compiled):
    x, function = randn(2, 4, 8, 8, dtype=dtype), getattr(tritonops, op)
    function(x, *args)  # a plan cached outside autocast must not be reused
    torch._dynamo.reset()
    with torch.autocast("cuda", torch.half):
        got = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(x, *args)
        assert listed(got)[0].dtype == getattr(F, op)(x, *args).dtype
    assert_close(got, getattr(F, op)(x.double(), *args))


def test_autocast_reaches_the_custom_op():
    with torch.autocast("cuda"):
        assert torch.ops.tritonops.layer_norm(randn(4, 8), [8]).dtype == torch.float32
        assert tritonops.layer_norm(randn(4, 8), [8], out_dtype=torch.half).dtype == torch.half


def test_unpooling_asserts_on_the_device():
    """In a process of its own, since a failed assertion ends the CUDA context."""
    script = """
import torch, tritonops
x = torch.ones(1, 2, device="cuda")
print(tritonops.max_unpool1d(x, torch.tensor([[1, -1]], device="cuda"), 2).tolist(), flush=True)
print(tritonops.max_unpool1d(x, torch.tensor([[1, 4]], device="cuda"), 2).tolist())
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.stdout.startswith("[[0.0, 1.0, 0.0, 0.0]]\n") and "unpool" in ended.stderr, ended.stderr
