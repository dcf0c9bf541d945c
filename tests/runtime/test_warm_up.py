"""After `warm_up`, no call of a kind that it saw compiles."""

import pytest
import torch
import triton
from cases import FIRST_OF_OP
from support import DEVICE, assert_close, assert_identical, assert_results, call, channels_last, delivered, listed

import tritonops
from tritonops._inductor import samples
from tritonops._runtime import launch
from tritonops._runtime.planning import plans
from tritonops._tuning.kinds import kinds

gpu = pytest.mark.gpu


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def image(*shape):
    return channels_last(randn(*shape))


def packed_heads(n):
    q = randn(n, 3, 2, 32)[:, 0]
    return call("rotary_rms_norm", q, None, randn(n, 1, 32), randn(n, 1, 32), out=q)


# A call as a function of its free sizes, and those of the warm-up.
SERVERS = {
    "residual": (lambda b, n: call("rms_norm", randn(b, n, 64), (64,), randn(64), pre_add=randn(b, n, 64)), (1, 64)),
    "modulated": (lambda b, n: call("layer_norm", randn(b, n, 64), (64,), post_mul=randn(b, 1, 64)), (1, 5)),
    "shared modulation": (lambda b, n: call("layer_norm", randn(b, n, 64), (64,), post_mul=randn(1, 1, 64)), (1, 5)),
    "packed heads": (packed_heads, (1,)),
    "cached keys": (lambda b, n: call("softmax", randn(b, 3, 400)[..., :n], -1), (2, 3)),
    "groups": (lambda b, h, w: call("group_norm", image(b, 8, h, w), 2, randn(8)), (1, 8, 8)),
    "pool into": (
        lambda h, w: call("max_pool2d", randn(2, 4, h, w), 1, 2, out=randn(2, 4, -(-h // 2), -(-w // 2))),
        (4, 4),
    ),
    "masked": (lambda b, n: call("sequence_pool", randn(b, n, 32), mask=randn(b, n) > -1), (32, 32)),
    "packed": (
        lambda b, n: call("sequence_pool", randn(n, 32), offsets=torch.arange(b + 1, device=DEVICE) * n // b),
        (2, 7),
    ),
    "strided residual": (
        lambda h: call("conv2d", image(2, 8, 2 * h, 8), image(8, 8, 1, 1), stride=2, post_add=image(2, 8, h, 4)),
        (4,),
    ),
}
LATER = [(3, 5, 7), (1, 1, 1), (16, 200, 8)]


@pytest.fixture(autouse=True)
def _cold(monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLES", 24)
    monkeypatch.setattr(launch, "_loaded", set())
    yield
    plans.clear()


@pytest.fixture
def compiles(monkeypatch):
    names = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: names.append(src.name))
    return names


@pytest.mark.parametrize("name", SERVERS)
def test_a_kind_has_the_shapes_and_strides_of_later_calls(name):
    make, first = SERVERS[name]
    later = make(*LATER[0][: len(first)]).request().given

    def describes(kind):
        pairs = []
        for slot, each in kind.tensors.items():
            view = later[slot]
            pairs += zip(each.shape, view.shape, strict=True)
            pairs += [(each.strides[d], view.strides[d]) for d, n in enumerate(view.shape) if n > 1]
        sizes = {own: n for own, n in pairs if own in kind.example}
        return all((own if isinstance(own, int) else own.subs(sizes)) == n for own, n in pairs)

    assert any(map(describes, kinds(make(*first).request())))


@gpu
@pytest.mark.parametrize("name", SERVERS)
def test_other_sizes_compile_nothing(name, compiles):
    make, first = SERVERS[name]
    with tritonops.warm_up():
        make(*first)()
    assert len(compiles) <= 32
    compiles.clear()
    for sizes in LATER:
        subject = make(*sizes[: len(first)])
        request = subject.request()
        wanted = [each.clone() for each in request.call.reference(torch.float64)]
        assert request.is_loaded()
        assert_results(delivered(request, listed(subject())), wanted, request.arguments)
    assert not compiles


@gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("op", sorted(FIRST_OF_OP))
def test_every_op_has_stand_ins_that_are_right(op):
    subject = FIRST_OF_OP[op].build()
    with tritonops.warm_up():
        subject.copy()()
    launch._loaded.clear()
    plans.forget_runners()
    subject = subject.copy()
    request = subject.request()
    wanted = [each.clone() for each in request.call.reference(torch.float64)]
    assert_results(delivered(request, listed(subject())), wanted, request.arguments)
    assert not launch._loaded or not list(kinds(request))


@gpu
def test_a_call_from_before_the_block_is_warmed_and_keeps_its_bits(compiles, capsys):
    x = randn(2, 3000)
    before = tritonops.softmax(x, 1)
    with tritonops.warm_up():
        tritonops.softmax(x, 1)
    assert "softmax of 2x3000" in capsys.readouterr().err
    compiles.clear()
    plans.forget_runners()
    assert_identical(tritonops.softmax(x, 1), before)
    assert_close(tritonops.softmax(x[:, :70].clone(), 1), x[:, :70].softmax(1))
    assert not compiles


@gpu
def test_another_layout_takes_no_stand_in():
    with tritonops.warm_up():
        tritonops.rms_norm(randn(4, 64), (64,))
    for x in (randn(64, 5).t(), randn(5, 65)[:, 1:], randn(5 * 64 + 1)[1:].view(5, 64)):
        assert not call("rms_norm", x, (64,)).request().is_loaded()
        assert_close(tritonops.rms_norm(x, (64,)), torch.nn.functional.rms_norm(x, (64,)))


def test_the_block_compiles_no_graph_again():
    x, fast = randn(4, 8), torch.compile(lambda x: tritonops.softmax(x, 1), backend="eager")
    fast(x)
    with torch.compiler.set_stance("fail_on_recompile"), tritonops.warm_up():
        assert_close(fast(x), x.softmax(1))
