"""Generated programs give eager's results, strides, aliasing and side effects through the backend and `rewrite`.

`TRITONOPS_TEST_PROGRAMS=5000` runs that many in the exhaustive test, and `=71:72` only the one with that seed.
"""

import dataclasses
import itertools
import os
import random

import pytest
import torch
from fusion_support import Function
from programs import BATCHED, INPUTS, LAYOUTS, generate

import tritonops

STEP = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-10}  # as in `agree`
# Of the runs: with an op in them, and with steps fused into one. Long sweeps reach 0.73 and 0.43; short ones scatter.
FUSED_SHARE, GROWN_SHARE = 0.6, 0.25


def outcome(function, inputs):
    """All tensors that a caller can see afterwards."""
    return [*function(*inputs), *inputs]


def aliasing(tensors):
    return [a.untyped_storage() is b.untyped_storage() for a, b in itertools.combinations(tensors, 2)]


def largest(tensor):
    return float(tensor.double().nan_to_num(0, 0, 0).abs().max())


def compare(program, run, reference, draw, **sizes):
    got, want = (outcome(function, program.inputs(draw, **sizes)) for function in (run, reference))
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    assert aliasing(got) == aliasing(want), "aliasing"
    assert [x.stride() for x in got] == [x.stride() for x in want], "strides"
    # Each may be as far from the exact result as eager is, which a run in a wider dtype measures.
    wider = torch.float32 if program.dtype.itemsize == 2 else torch.float64
    exact = outcome(program.function(wider), [x.to(wider) for x in program.inputs(draw, **sizes)])
    for ours, theirs, best in zip(got, want, exact, strict=True):
        allowed = max(STEP[program.dtype], STEP[theirs.dtype]) * (largest(theirs) or 1) + 3 * largest(theirs - best)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed, equal_nan=True)


def agrees(program, run, reference, **sizes):
    """A last bit can tip a later rounding to bfloat16. That is rare, so the same must not happen on other data."""
    try:
        compare(program, run, reference, 1, **sizes)
    except AssertionError:
        for draw in (2, 3):
            compare(program, run, reference, draw, **sizes)


def runs(function, inputs):
    try:
        function(*inputs)
    except RuntimeError:
        return False
    return True


def through_backend(program, is_dynamic, options):
    backend, eager = tritonops.Backend(compiler="eager", **options), program.function()
    run = torch.compile(program.function(), backend=backend, dynamic=is_dynamic)
    agrees(program, run, eager)
    if is_dynamic and runs(eager, program.inputs(0, batch=6)):
        agrees(program, run, eager, batch=6)
    return backend.report


def through_export(program, is_dynamic, options):
    eager = program.function()
    shapes = tuple({0: torch.export.Dim.AUTO} if is_dynamic and name in BATCHED else None for name in INPUTS)
    exported = torch.export.export(Function(eager), tuple(program.inputs(0)), dynamic_shapes=(shapes,))
    rewritten, report = tritonops.rewrite(exported, **options)
    run, original = rewritten.module(), exported.module()
    # Export itself drops a `contiguous` that seems to do nothing. Where that shows, its program is the reference.
    try:
        agrees(program, run, eager)
    except AssertionError:
        with pytest.raises(AssertionError):
            compare(program, original, eager, 1)
        agrees(program, run, original)
    others = [{"layouts": (name, name)} for name in LAYOUTS] + [{"batch": 6}] * is_dynamic
    for sizes in others:
        try:
            original(*program.inputs(0, **sizes))
            eager(*program.inputs(0, **sizes))
        except (RuntimeError, AssertionError):  # a view that needs the example's layout, or a size that export fixed
            continue
        agrees(program, run, original, **sizes)
    return report


def check(seed, routes=(through_backend, through_export)):
    """The report of each route."""
    program, rng = generate(seed), random.Random(-seed)
    is_dynamic, options = rng.random() < 0.1, {"replace": "gains" if rng.random() < 0.2 else "all"}
    options["skip"] = rng.choice([("batch_norm",), ("max_pool2d", "layer_norm"), *[()] * 10])
    reports = []
    for route in routes:
        try:
            reports.append(route(program, is_dynamic, options))
        except Exception as error:
            settings = f"{route.__name__}, {program.dtype}, {program.layouts}, {is_dynamic=}, {options}"
            error.add_note(f"seed {seed}, {settings}\n{program.source}")
            raise
    return reports


def sweep(seeds):
    kinds = [[entry.kind for entry in report.swapped] for seed in seeds for report in check(seed)]
    if len(seeds) >= 10:
        assert sum(map(bool, kinds)) >= FUSED_SHARE * len(kinds)
        assert sum(any(" + " in kind for kind in each) for each in kinds) >= GROWN_SHARE * len(kinds)


def test_a_few_programs(cheap_ops):
    sweep(range(16))


@pytest.mark.exhaustive
def test_many_programs(cheap_ops):
    sweep(range(*map(int, os.environ.get("TRITONOPS_TEST_PROGRAMS", "16:56").split(":"))))


@pytest.mark.exhaustive
def test_programs_that_enlarge_their_result(cheap_ops, monkeypatch):
    monkeypatch.setattr("tritonops._fusion.upsampling._LEAST_BYTES", 0)
    monkeypatch.setattr("tritonops._fusion.pipeline.converts_convolutions", lambda graph, inductor: True)
    kinds = []
    for seed in range(12):
        program = generate(seed)
        body, _, returned = program.source.rpartition("return ")
        enlarged = f"F.conv2d(F.interpolate({returned.partition(',')[0]}, scale_factor=2.0), k)"
        program = dataclasses.replace(program, source=f"{body}return {enlarged}, {returned}")
        for route in (through_backend, through_export) if runs(program.function(), program.inputs(0)) else ():
            kinds += [entry.kind for entry in route(program, False, {"replace": "gains"}).swapped]
    assert kinds.count("interpolate") >= 4
