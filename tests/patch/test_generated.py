"""A patched norm of a generated class gives its twin's values, dtype and strides, whatever it is called with.

`TRITONOPS_TEST_NORMS` sets how many classes the longer sweep generates.
"""

import copy
import os
import random
from collections import Counter

import pytest
import torch
from generated_norms import generate
from model_support import calls, randomized, telling_strides
from support import DEVICE

import tritonops

pytestmark = pytest.mark.filterwarnings("ignore:tritonops")
SWEEP = int(os.environ.get("TRITONOPS_TEST_NORMS", 16))
DTYPES = [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64]
# Of the largest value. Most forwards compute in float32, whatever they are given.
ROUNDING = {torch.float16: 3e-3, torch.bfloat16: 2.4e-2, torch.float32: 2e-5, torch.float64: 2e-5}


def compiled(module, rng):
    torch.compiler.reset()
    return torch.compile(module, backend="eager", fullgraph=True, dynamic=rng.choice([None, True]))


def check_class(seed, counts, calls_each, prepare):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    norm = generate(rng)
    module = randomized(norm.module).requires_grad_(False)
    twin = copy.deepcopy(module)
    tritonops.patch(twin, replace="all")
    run = prepare(twin, rng)
    for _ in range(calls_each):
        dtype, eps, training = rng.choice(DTYPES), rng.choice([1e-2, 1e-2, 1e-4]), rng.random() < 0.2
        weights = rng.choice([dtype, dtype, torch.float32])
        for each in (module, twin):
            each.to(weights).train(training).eps = eps
        x = norm.input(rng, dtype, DEVICE)
        before, about = (
            x.clone(),
            f"seed {seed}, {x.dtype}{list(x.shape)} {x.stride()}, {weights}, {eps}\n{norm.source}",
        )
        with torch.set_grad_enabled(rng.random() < 0.2), calls() as seen:
            want, results = module(x), [run(x), run(x)]  # the second call takes the shortcut that the first one left
        for got in results:
            assert (got.dtype, telling_strides(got)) == (want.dtype, telling_strides(want)), about
            tolerance = max(ROUNDING[dtype], ROUNDING[want.dtype], ROUNDING[weights]) * want.abs().max()
            assert (got.double() - want.double()).abs().max() <= tolerance, about
        assert torch.equal(x, before), about
        counts[norm.has_quirk, bool(seen)] += 1


def check_classes(seeds, calls_each=5, prepare=lambda twin, rng: twin):
    counts = Counter()
    for seed in seeds:
        check_class(seed, counts, calls_each, prepare)
    plain, quirky = (counts[quirk, True] / (counts[quirk, True] + counts[quirk, False]) for quirk in (False, True))
    print(f"{counts.total()} calls; our op ran in {plain:.0%} without a quirk and {quirky:.0%} with one")
    assert plain >= 0.95 and quirky >= 0.25


def test_a_few_classes():
    check_classes(range(12))


@pytest.mark.exhaustive
def test_many_classes():
    check_classes(range(100, 100 + SWEEP))


@pytest.mark.exhaustive
def test_compiled_classes():
    check_classes(range(SWEEP // 4), calls_each=3, prepare=compiled)
