"""DTensors and `tritonops.distributed`, on two gloo ranks that stay up for the whole module."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from model_support import agree
from support import DEVICE, channels_last

import tritonops
from tritonops._testing import interpreter
from tritonops._tuning.worker import Worker

SHAPE = (3, 4, 5, 6)  # two ranks split the odd sizes unevenly


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    workers = [Worker({"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:

        def run(function, *args):
            return list(pool.map(lambda rank: workers[rank].call(function, rank, *args, timeout=300), range(2)))

        try:
            run(join, tmp_path_factory.mktemp("ranks") / "store")
            yield run
        finally:
            for worker in workers:
                worker.close()


def join(rank, store: Path):
    if DEVICE == "cpu":
        interpreter.mend()
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2, timeout=timeout)


def collectives():
    from torch.distributed.tensor.debug import CommDebugMode

    return CommDebugMode()


def inputs():
    torch.manual_seed(0)
    return torch.randn(SHAPE), torch.randn(SHAPE), torch.rand(4) + 0.5, torch.rand(6) + 0.5


# A call on (x, r, one value per channel, one per column), and the dims along which it runs shard by shard.
SHARDED = {
    "layer_norm": (lambda x, r, c, w: tritonops.layer_norm(x, (6,), w, w, post_mul=r[:, :1], post_add=w), (0, 2)),
    "rms_norm": (lambda x, r, c, w: tritonops.rms_norm(x, (5, 6), pre_add=r, return_sum=True), (0, 1)),
    "gated_rms_norm": (lambda x, r, c, w: tritonops.gated_rms_norm(x, r, w, group_size=3), (0, 1, 2)),
    "rotary_rms_norm": (lambda x, r, c, w: tritonops.rotary_rms_norm(x, r[0, 0], r[:, :, :1], r[:, :1]), (0, 1, 2)),
    "quantized": (lambda x, r, c, w: tritonops.quantized_rms_norm(x, w, out_dtype=torch.int8), (0, 1, 2)),
    "static scale": (
        lambda x, r, c, w: tritonops.quantized_layer_norm(
            x, scale=w[:1] / 50, pre_add=r, return_sum=True, out_dtype=torch.int8
        ),
        (0, 1, 2),
    ),
    "group_norm": (lambda x, r, c, w: tritonops.group_norm(x, 2, c, c, activation="silu"), (0,)),
    "instance_norm": (lambda x, r, c, w: tritonops.instance_norm(x, weight=c), (0, 1)),
    "batch_norm": (lambda x, r, c, w: tritonops.batch_norm(x, c, c, c, post_add=r), (0, 1, 2, 3)),
    "batch_norm in training": (lambda x, r, c, w: tritonops.batch_norm(x, None, None, c, training=True), (1,)),
    "channel_layer_norm": (lambda x, r, c, w: tritonops.channel_layer_norm(x, c), (0, 2, 3)),
    "global_response_norm": (lambda x, r, c, w: tritonops.global_response_norm(x, c, c), (0,)),
    "local_response_norm": (lambda x, r, c, w: tritonops.local_response_norm(x, 3, 1.0), (0, 2, 3)),
    # Two calls that differ only in `dims`, which DTensor must not take for one.
    "mvn over columns": (lambda x, r, c, w: tritonops.mean_variance_norm(x, 3), (0, 1, 2)),
    "mvn over rows": (lambda x, r, c, w: tritonops.mean_variance_norm(x, 2), (0, 1, 3)),
    "moments": (lambda x, r, c, w: tritonops.moments(x, (0, 3)), (1, 2)),
    "normalize": (lambda x, r, c, w: tritonops.normalize(x), (0, 2, 3)),
    "softmax": (lambda x, r, c, w: tritonops.softmax(x, -1), (0, 1, 2)),
    "add": (lambda x, r, c, w: tritonops.add(x, w, activation="relu"), (0, 3)),
    "max_pool2d": (lambda x, r, c, w: tritonops.max_pool2d(x, 3, 2, 1, return_indices=True), (0, 1)),
    "adaptive_avg_pool2d": (lambda x, r, c, w: tritonops.adaptive_avg_pool2d(x, 2), (0, 1)),
}


def sharded_call(rank, name):
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor
    from torch.utils._pytree import tree_map

    function, local_dims = SHARDED[name]
    mesh, (x, *others) = DeviceMesh("cpu", [0, 1]), inputs()
    want = function(x, *others)
    for dim in range(4):
        shard = distribute_tensor(x, mesh, [Shard(dim)], src_data_rank=None)
        whole = [distribute_tensor(t, mesh, [Replicate()], src_data_rank=None) for t in others]
        with collectives() as counter, interpreter.watch() as seen:
            got = function(shard, *whole)
        assert seen.kernels or DEVICE == "cuda"
        assert dim not in local_dims or counter.get_total_counts() == 0, f"communicated when sharded on dim {dim}"
        agree(tree_map(lambda t: t.full_tensor(), got), want)


@pytest.mark.parametrize("name", SHARDED)
def test_dtensors_run_locally_or_are_redistributed(on_both_ranks, name):
    on_both_ranks(sharded_call, name)


def fewer_rows_than_ranks(rank):
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    (x, r, _, w), mesh = inputs(), DeviceMesh("cpu", [0, 1])
    token, residual = (distribute_tensor(t[:1, 0, 0], mesh, [Shard(0)], src_data_rank=None) for t in (x, r))
    weight = distribute_tensor(w, mesh, [Replicate()], src_data_rank=None)
    with collectives() as counter:
        got = tritonops.layer_norm(token, (6,), weight, pre_add=residual, return_sum=True)
    assert counter.get_total_counts() == 0 and all(t.placements == (Shard(0),) for t in got)
    agree(got[0].full_tensor(), F.layer_norm((x + r)[:1, 0, 0], (6,), w))
    plane = distribute_tensor(x[:, :1], mesh, [Shard(1)], src_data_rank=None)  # pooling refuses no channels
    agree(tritonops.max_pool2d(plane, 2).full_tensor(), F.max_pool2d(x[:, :1], 2))


def test_a_dim_shorter_than_the_mesh_is_not_gathered(on_both_ranks):
    on_both_ranks(fewer_rows_than_ranks)


def compiled_dtensor_call(rank):
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    def function(x):
        return tritonops.layer_norm(F.layer_norm(x, (6,)).relu(), (6,), activation="tanh")

    x, backend = inputs()[0], tritonops.Backend(compiler="aot_eager")
    shard = distribute_tensor(x, DeviceMesh("cpu", [0, 1]), [Shard(1)], src_data_rank=None)
    got = torch.compile(function, backend=backend, fullgraph=True)(shard)
    assert got.placements == shard.placements and not backend.report.swapped
    agree(got.full_tensor(), function(x))


def test_dtensors_compile(on_both_ranks):
    on_both_ranks(compiled_dtensor_call)


def split_group_norm(rank, shape, cut, dtype, offset):
    torch.manual_seed(0)
    ramp = torch.linspace(0, 3, shape[-1])  # so that the shards' own means differ
    x = channels_last(torch.randn(shape) + ramp + offset).to(DEVICE, dtype)
    shift = torch.randn(*shape[:2], *[1] * (len(shape) - 2)).to(DEVICE, dtype)
    weight, bias = torch.randn(2, shape[1], device=DEVICE)
    part = (..., slice(None, cut) if rank == 0 else slice(cut, None))
    with collectives() as counter:
        y, s = tritonops.distributed.group_norm(
            x[part], 2, weight, bias, pre_add=shift, return_sum=True, activation="silu", group=dist.group.WORLD
        )
    assert counter.get_total_counts() == 1
    want = F.silu(F.group_norm((x + shift).double(), 2, weight.double(), bias.double())).to(dtype)
    assert torch.equal(s, (x + shift)[part]) and y.shape == s.shape
    if y.numel():
        assert y.stride(1) == 1
        # A float32 mean near `offset` is rounded by that much.
        torch.testing.assert_close(y, want[part], atol=1e-3, rtol=0) if offset else agree(y, want[part])


@pytest.mark.parametrize(
    ("shape", "cut", "dtype", "offset"),
    [
        ((2, 4, 3, 8), 4, torch.float32, 0),
        ((2, 4, 3, 8), 1, torch.float32, 1000),
        ((2, 4, 3, 8), 0, torch.float64, 0),
        ((1, 6, 2, 3, 7), 5, torch.bfloat16, 0),
    ],
    ids=["even", "uneven and far from zero", "one rank empty", "video"],
)
def test_group_norm_over_spatial_shards(on_both_ranks, shape, cut, dtype, offset):
    on_both_ranks(split_group_norm, shape, cut, dtype, offset)


def test_bad_arguments_are_refused_before_any_rank_waits():
    x = torch.randn(2, 4, 3)
    with pytest.raises(RuntimeError, match="num_groups must divide input's 4 channels, got 3"):
        tritonops.distributed.group_norm(x, 3)
    with pytest.raises(RuntimeError, match=r"weight must have shape \(4,\), got \(3,\)"):
        tritonops.distributed.group_norm(x, 2, torch.ones(3))
