"""A compiled call writes just what the eager call writes, wherever its destinations lie."""

import random

import pytest
import torch
from support import DEVICE, assert_close

import tritonops

gpu = pytest.mark.gpu
E4M3, E8M0, FLOAT4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
WIDTH = 64


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def filled(*shape, dtype=torch.float32):
    """Its values follow from its shape, so that two calls give twins."""
    generator = torch.Generator().manual_seed(sum(shape))
    if dtype.itemsize == 1:
        return torch.randint(1, 100, shape, generator=generator, dtype=torch.uint8).to(DEVICE).view(dtype)
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def assert_same(got, want):
    if want.dtype.itemsize > 1:
        return assert_close(got, want)
    steps = (got.view(torch.uint8).int() - want.view(torch.uint8).int()).cpu()
    assert steps.count_nonzero() <= steps.numel() // 200  # a dynamic graph may round a rare code the other way


def whole(tensor):
    return torch.empty(0, dtype=tensor.dtype, device=DEVICE).set_(tensor.untyped_storage())


def agrees(function, *makers, **options):
    """One compiled function, on the inputs of each maker: the same results, and the same memory around the inputs."""
    fast = torch.compile(function, fullgraph=True, **options)
    for make in makers:
        ours, theirs = make(), make()
        got, want = fast(*ours), function(*theirs)
        for pair in zip((*got, *map(whole, ours)), (*want, *map(whole, theirs)), strict=True):
            assert_same(*pair)


def norm(x, **keywords):
    return tritonops.rms_norm(x, (x.shape[-1],), **keywords)


BACKENDS = ["aot_eager", "inductor"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("offsets", [(3, 0), (0, 3)])
def test_rows_of_a_cache_that_is_itself_a_slice(backend, offsets):
    def function(x, cache):
        return norm(x, out=cache[2:6]), norm(x[0], out=cache[9])

    makers = [lambda n=n: (filled(4, WIDTH), filled(20, WIDTH)[n : n + 17]) for n in offsets]
    agrees(function, *makers, backend=backend)


def test_part_of_a_copy_of_a_slice():
    def function(x, cache):
        mine = cache[3:].clone()
        norm(x, out=mine[2])
        return (mine + 1,)

    agrees(function, lambda: (filled(WIDTH), filled(9, WIDTH)))


def test_a_residual_in_place_beside_scales_that_inductor_has_no_type_for():
    def function(x, r):
        return tritonops.quantized_rms_norm(x, None, 1e-6, pre_add=r, sum_out=r, block_size=32, swizzled=True)

    agrees(function, lambda: (filled(4, WIDTH), filled(4, WIDTH) + 1))


def test_scales_into_a_type_that_inductor_lacks():
    def function(x, scales):
        return tritonops.quantized_rms_norm(x, block_size=32, scales_out=scales)[:1]

    agrees(function, lambda: (filled(4, WIDTH), filled(4, 2, dtype=E8M0)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_halves_of_dynamic_rows(backend):
    def function(x, both):
        return (norm(x, pre_add=x, out=both[:, :WIDTH], sum_out=both[:, WIDTH:]),)

    def make(rows):
        inputs = filled(rows, WIDTH), filled(rows, 2 * WIDTH)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        return inputs

    agrees(function, lambda: make(4), lambda: make(7), backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("offset", [0, 1])
def test_destinations_that_overlap_are_refused(backend, offset):
    def function(x, both):
        return norm(x, pre_add=x, out=both[:, :WIDTH], sum_out=both[:, WIDTH - 1 : -1])

    with pytest.raises(RuntimeError, match="out is written, but shares memory with sum_out"):
        torch.compile(function, backend=backend, dynamic=True)(filled(4, WIDTH), filled(9, 2 * WIDTH)[offset:][:4])


@gpu
def test_a_norm_in_a_cat_under_the_fx_wrapper():
    def function(x, other):
        return (torch.cat([torch.nn.functional.group_norm(x, 2), other], 1),)

    inputs = filled(2, 4, 8, 8), filled(2, 6, 8, 8)
    agrees(function, lambda: inputs, backend=tritonops.Backend(replace="all"), options={"fx_wrapper": True})


# Each takes a buffer of [2 * rows + 3, 2 * width] to a view of [rows, width].
VIEWS = {
    "corner": lambda b, n, w: b[:n, :w],
    "inside": lambda b, n, w: b[2 : n + 2, 1 : w + 1],
    "last rows": lambda b, n, w: b[-n:, w:],
    "every other row": lambda b, n, w: b[1 : 2 * n + 1 : 2, :w],
    "every other column": lambda b, n, w: b[3 : n + 3, 1::2],
    "one of a pair": lambda b, n, w: b.unflatten(1, (2, w))[1 : n + 1, 1],
    "refolded": lambda b, n, w: b.view(-1, w)[3 : n + 3],
    "transposed": lambda b, n, w: b.view(-1)[w : (n + 1) * w].view(w, n).t(),
}
# The call, and each destination's dtype (None for the input's) and width.
CALLS = {
    "out": (lambda x, out: norm(x, out=out), [(None, WIDTH)]),
    "another dtype": (lambda x, out: norm(x, out=out), [(torch.half, WIDTH)]),
    "in place": (lambda x, y: norm(y, pre_add=x, out=y), [(None, WIDTH)]),
    "residual": (lambda x, r: norm(x, pre_add=r, sum_out=r), [(None, WIDTH)]),
    "both": (lambda x, y, r: norm(x, pre_add=r, sum_out=r, out=y), [(None, WIDTH)] * 2),
    "pool": (lambda x, out: tritonops.max_pool1d(x, 2, out=out), [(None, WIDTH // 2)]),
    "add": (lambda x, y: tritonops.add(y, x, out=y), [(None, WIDTH)]),
    "float8": (
        lambda x, q, s: tritonops.quantized_rms_norm(x, block_size=32, out=q, scales_out=s)[0],
        [(E4M3, WIDTH), (torch.float32, 2)],
    ),
    "mxfp4": (
        lambda x, q, s: tritonops.quantized_rms_norm(x, block_size=32, out=q, scales_out=s)[0],
        [(FLOAT4, WIDTH // 2), (E8M0, 2)],
    ),
}


def generated(seed):
    """A function of a call that writes into views of its buffers, its inputs' makers, and how to compile it."""
    draw = random.Random(seed)
    op, destinations = CALLS[list(CALLS)[seed % len(CALLS)]]
    dtype, dynamic = draw.choice([torch.float32, torch.half]), draw.random() < 0.4
    views = [draw.choice(list(VIEWS.values())) for _ in destinations]
    is_copied, keeps_old, is_bytes = (draw.random() < 0.3 for _ in range(3))

    def function(x, *buffers):
        buffers = [each[1:].clone() if is_copied else each[1:] if keeps_old else each for each in buffers]
        old = [each.clone() for each in buffers if keeps_old]
        typed = [each.view(kind or dtype) for each, (kind, _) in zip(buffers, destinations, strict=True)]
        y = op(x, *[view(b, len(x), w) for view, b, (_, w) in zip(views, typed, destinations, strict=True)])
        return y.view(torch.uint8) + 0 if y.dtype.itemsize == 1 else y * 2, *old, *(buffers if is_copied else ())

    def maker(rows, offset):
        def buffer(kind, width):
            kind = torch.uint8 if is_bytes and kind and kind.itemsize == 1 else kind or dtype
            return filled(2 * rows + 4 + offset, 2 * width, dtype=kind)[offset:]

        def make():
            inputs = [filled(rows, WIDTH, dtype=dtype), *(buffer(*each) for each in destinations)]
            for tensor in inputs if dynamic else ():
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return inputs

        return make

    makers = [maker(rows if dynamic else 5, draw.choice([0, 0, 4, 8])) for rows in (5, 9)]
    return function, makers, draw.choice(["aot_eager", "inductor", "inductor"])


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[gpu] * (n >= len(CALLS))) for n in range(8 * len(CALLS))])
def test_generated_destinations(seed):
    function, makers, backend = generated(seed)
    agrees(function, *makers, backend=backend if DEVICE == "cuda" else "aot_eager")
