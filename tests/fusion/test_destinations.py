"""An op writes straight into the `cat` or the `pad` that follows it."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusion_support import checker, randn, through_backend, through_export
from model_support import agree

import tritonops
from tritonops._fusion.match.patterns import destinations

compiled, exported = checker(through_backend), checker(through_export)


def norm(x):
    return F.group_norm(x, 2)


def causal(x, cache):
    """As in Wan's VAE, the last frames are taken before the join."""
    y = F.silu(F.normalize(x + x.flip(0)))
    kept = y[:, :, -2:].clone()
    return F.pad(torch.cat([cache, y], 2), (1, 1, 0, 0)), kept


def written_afterwards(x, other):
    y = norm(x)
    joined = torch.cat([y, other], 1)
    return joined.mul_(2), y.add_(1)


def with_the_sum(x, other):
    total = x + other
    return F.pad(norm(total), (0, 2)), total


def written_halfway(x, other):
    y = norm(x)
    y[0].zero_()
    return torch.cat([y, other], 1)


PLACED = {
    "add + normalize + silu + cat + pad": causal,
    "group_norm + cat": written_afterwards,
    "add + group_norm + pad": with_the_sum,
    "group_norm + cat + pad": lambda x, r: F.pad(torch.cat([r, norm(x), x], -1), (1, 2, 0, 1), value=-1.5),
    "max_pool2d + pad": lambda x, r: F.pad(F.max_pool2d(x, 2), (1, 0, 2, 1), "constant", 3),
    "avg_pool2d + cat": lambda x, r: torch.cat([F.avg_pool2d(x, 3, 1, 1), x, r], 0),
}
LEFT = {
    "another mode": lambda x, r: F.pad(norm(x), (1, 1, 1, 1), "replicate"),
    "cropped": lambda x, r: F.pad(norm(x), (1, -1)),
    "twice": lambda x, r: torch.cat([y := norm(x), y], 1),
    "promoted": lambda x, r: torch.cat([norm(x), r.double()], 1),
    "beside what follows from it": lambda x, r: torch.cat([y := norm(x), y.cos()], 1),
    "written halfway": written_halfway,
}


def images(memory_format=torch.contiguous_format):
    return [randn(2, 4, 3, 6).contiguous(memory_format=memory_format) for _ in range(2)]


@pytest.mark.parametrize("chain", PLACED)
def test_placed(chain):
    assert compiled(PLACED[chain], *images(torch.channels_last if "pool" in chain else torch.contiguous_format)) == [
        chain
    ]


@pytest.mark.parametrize("name", LEFT)
def test_left(name):
    assert compiled(LEFT[name], *images()) == ["group_norm"]


def test_a_long_join_is_weighed_for_a_few_pieces_only(monkeypatch):
    """Each weighing takes as long as the join has pieces, which would make the rewrite quadratic."""
    weighed = mock.Mock(wraps=destinations._in_cat)
    monkeypatch.setattr(destinations, "_in_cat", weighed)
    rows = [randn(1 + (i == 20), 6) for i in range(30)]
    kinds = checker(through_backend)(lambda *rows: torch.cat([F.layer_norm(x, (6,)) for x in rows]), *rows)
    assert weighed.call_count == 8 and sorted(kinds) == ["layer_norm"] * 29 + ["layer_norm + cat"]


def test_an_exported_join_is_taken_where_its_layout_does_not_follow_the_inputs():
    def function(x, other):
        return F.pad(torch.cat([other, F.layer_norm(x, (6,))], 2), (1, 1)), F.pad(F.max_pool2d(x, 2), (1, 1))

    assert exported(function, *images()) == ["layer_norm + cat + pad", "max_pool2d"]


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_under_dynamic_shapes(compiler):
    def function(x, other):
        return F.pad(torch.cat([norm(x), other], 2), (1, 1)), causal(x, other)

    backend = tritonops.Backend(compiler=compiler, replace="all")
    run = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for frames, width in [(3, 6), (5, 7)]:
        arguments = randn(2, 4, frames, width), randn(2, 4, frames + 5, width)
        agree(run(*arguments), function(*arguments), strides=True)
    assert [entry.kind.endswith("cat + pad") for entry in backend.report.swapped] == [True] * 2


@pytest.mark.gpu
def test_inductor_gives_each_op_a_tensor_of_its_own():
    """The two are built by equal calls."""

    def function(x, other):
        return [F.pad(norm(each), (1, 1)) for each in (x, other)], with_the_sum(x, other), causal(x, other)

    backend, arguments = tritonops.Backend(replace="all"), images(torch.channels_last)
    agree(torch.compile(function, backend=backend)(*arguments), function(*arguments))
    assert [entry.kind.endswith("pad") for entry in backend.report.swapped] == [True] * 4
