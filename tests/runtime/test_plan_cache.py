"""A warm cache plans nothing, and never changes what a call returns or refuses."""

import contextlib
import math
import os
import subprocess
import sys

import pytest
import torch
from cases import FIRST_OF_OP
from support import DEVICE, assert_close, listed

import tritonops
from tritonops._integration.definition import Definition
from tritonops._integration.operator import OPERATORS, Operator
from tritonops._runtime.observers import observing
from tritonops._runtime.planning import Request, plans


@contextlib.contextmanager
def autocast(monkeypatch):
    """With no GPU, CPU tensors get a GPU's rules."""
    if DEVICE == "cpu":
        monkeypatch.setattr(
            Definition, "apply_autocast", lambda self, arguments: (self.facts.autocast or id)(arguments)
        )
    plans.clear()
    with torch.autocast("cuda") if DEVICE == "cuda" else contextlib.nullcontext():
        yield
    plans.clear()


def direct(subject):
    return subject


def through_the_dispatcher(subject):
    op = OPERATORS[subject.op]
    return lambda: op.custom_op(op.definition.bind(subject.args, subject.kwargs))


def with_a_gradient(subject):
    subject.args[0].requires_grad_()
    return subject


def as_a_plan(subject):
    plan = tritonops.plan(getattr(tritonops, subject.op), *subject.args, **subject.kwargs)
    return lambda: plan(*subject.args, **subject.kwargs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", sorted(FIRST_OF_OP))
def test_a_repeated_call_plans_nothing(op, monkeypatch):
    plans.clear()
    planned, schedule = [], Request.schedule
    monkeypatch.setattr(Request, "schedule", lambda *args: planned.append(1) or schedule(*args))
    modes = [contextlib.nullcontext(), *[autocast(monkeypatch)] * bool(OPERATORS[op].definition.facts.autocast)]
    for mode in modes:
        with mode:
            for route in (direct, through_the_dispatcher, with_a_gradient, as_a_plan):
                call = route(FIRST_OF_OP[op].build().copy())
                first, count = listed(call()), len(planned)
                for again, want in zip(listed(call()), first, strict=True):
                    assert torch.equal(again, want) or "unpool" in op
                assert len(planned) == count > 0, route.__name__


def test_autocast_converts_each_calls_own_weight(monkeypatch):
    x = torch.randn(4, 16, device=DEVICE)
    with autocast(monkeypatch):
        for _ in range(2):
            weight = torch.randn(8, 16, device=DEVICE)
            assert_close(tritonops.linear(x, weight), x.half().double() @ weight.half().double().T)


@pytest.mark.parametrize(
    ("op", "good", "bad"),
    [
        ("max_pool2d", [(2, 2)], [(2.0, 2.0)]),
        ("max_pool2d", [[1, 1]], [[True, True]]),
        ("max_pool2d", [2, 2, ((0, 1), (0, 1))], [2, 2, ((0, 1.0), (0, 1))]),
        ("layer_norm", [(4,)], [(4.0,)]),
        ("group_norm", [2], [2.0]),
    ],
)
def test_an_equal_argument_of_another_type_is_still_refused(op, good, bad):
    x = torch.randn(1, 2, 4, 4, device=DEVICE)
    getattr(tritonops, op)(x, *good)
    with pytest.raises(TypeError):
        getattr(tritonops, op)(x, *bad)


def test_the_sign_of_zero_is_kept():
    x = torch.ones(3, device=DEVICE)
    assert [bool(tritonops.mul(x, zero).signbit().all()) for zero in (0.0, -0.0)] == [False, True]


def test_nan_takes_one_entry():
    x = torch.ones(3, device=DEVICE)
    plans.clear()
    for _ in range(3):
        assert tritonops.add(x, float("nan")).isnan().all()
        assert tritonops.activate(-x, ("leaky_relu", math.inf - math.inf)).isnan().all()
    assert len(plans.entries) == 2


def test_a_meta_tensor_finds_no_plan_of_a_real_one():
    tritonops.layer_norm(torch.randn(3, 8, device=DEVICE), (8,))
    assert tritonops.layer_norm(torch.empty(3, 8, device="meta"), (8,)).is_meta


def test_the_interpreter_keeps_the_sign_of_zero_without_the_tests_mends():
    script = """
import torch, tritonops
print(*(bool(tritonops.mul(torch.ones(3), zero).signbit().all()) for zero in (0.0, -0.0)))
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=environment) == "False True\n"


def test_a_bound_call_follows_alignment_tables_and_observers(monkeypatch):
    buffer, weight, heard = torch.randn(4 * 64 + 1, device=DEVICE), torch.randn(64, device=DEVICE), []
    aligned, misaligned = buffer[:-1].view(4, 64), buffer[1:].view(4, 64)
    call = OPERATORS["layer_norm"].bound((aligned, (64,)), {"weight": weight})
    for x in (aligned, misaligned, aligned):
        assert torch.equal(call(x, weight), tritonops.layer_norm(x, (64,), weight))

    keyed, run = [], Operator._run
    monkeypatch.setattr(Operator, "_run", lambda *args, **kwargs: keyed.append(1) or run(*args, **kwargs))
    call(aligned, weight)
    assert not keyed
    with observing(heard.append):
        call(aligned, weight)
    assert len(heard) == 1
    plans.clear()
    call(aligned, weight)
    assert len(plans.entries) == 1
