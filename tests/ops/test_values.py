"""Every case of the table against float64, on the GPU if there is one."""

import pytest
from cases import CASES, FIRST_OF_OP, SWEPT
from formulas import independently
from support import DEVICE, assert_results, check, delivered, listed

from tritonops._integration.operator import OPERATORS


def test_every_op_has_a_case():
    assert FIRST_OF_OP.keys() == OPERATORS.keys()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_kernels(case):
    subject = case.build()
    # Duplicate indices are the one exception to determinism.
    check(subject, tolerance=case.tolerance, twice="unpool" not in subject.op)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cpu_path(case):
    request = case.build().request()
    results = delivered(request, listed(request.run_reference()))
    for got, view in zip(results, request.results, strict=True):
        assert (got.dtype, got.shape, got.stride()) == (view.dtype, view.shape, view.strides)
    wanted = case.wanted(*case.build().args) if case.wanted else independently(case.build())
    assert_results(results, wanted, request.arguments, case.tolerance)


@pytest.mark.parametrize("case", SWEPT, ids=str)
def test_each_algorithm(case):
    subject = case.build()
    usual, *others = subject.copy().request().candidates()
    for config in (usual, *{config.algorithm: config for config in reversed(others)}.values()):
        check(subject, config, case.tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", SWEPT, ids=str)
def test_every_candidate(case):
    subject = case.build()
    for config in subject.copy(DEVICE).request().candidates():
        try:
            check(subject, config, case.tolerance)
        except Exception as error:
            error.add_note(f"with {config}")
            raise
