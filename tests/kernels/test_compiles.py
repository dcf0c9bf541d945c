"""Every kernel variant compiles for four GPUs, none of which has to be here."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl
from cases import CASES, SWEPT
from support import call

from tritonops._core.geometry import View
from tritonops._core.target import TARGETS
from tritonops._tuning.compiler import Compiler

ARCHITECTURES = ("h100", "a100", "b200", "mi300x")


@pytest.fixture(scope="module")
def compiler():
    with Compiler(jobs=1) as pool:
        yield pool


def compile_all(compiler, case, gpu, every):
    target = replace(TARGETS[gpu], dependent_launch=gpu == "b200")  # so that both forms are compiled
    request = case.build().request(target)
    configs = request.candidates()
    if not every:
        configs = {config.algorithm: config for config in reversed(configs)}.values()
    for config in configs:
        for launch in request.schedule(config).launches:
            code = compiler.submit(launch, target).result()
            assert code.registers > 0
            if config == request.candidates()[0]:  # the tuner drops other candidates that do not fit
                assert code.shared_memory <= target.shared_memory


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_case_compiles(compiler, case):
    for launch in case.build().request(TARGETS["h100"]).schedule().launches:
        assert compiler.submit(launch, TARGETS["h100"]).result().shared_memory <= TARGETS["h100"].shared_memory


def one_case_for_each_kernel():
    chosen, covered = [], set()
    for case in SWEPT:
        request = case.build().request()
        kernels = {launch.name for config in request.candidates() for launch in request.schedule(config).launches}
        if kernels - covered:
            chosen.append(case)
            covered |= kernels
    return chosen


@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
@pytest.mark.parametrize("case", one_case_for_each_kernel(), ids=str)
def test_each_kernel_compiles(compiler, case, gpu):
    compile_all(compiler, case, gpu, every=False)


def test_each_kernel_compiles_with_its_most_operands(compiler):
    """The interpreter runs steps that the compiler refuses, and an operand that is absent has no step."""
    requests = [case.build().request(TARGETS["h100"]) for case in CASES]
    launches = [launch for request in requests for launch in request.schedule().launches]
    fullest = {launch.name: launch for launch in sorted(launches, key=lambda launch: sum(map(bool, launch.tensors)))}
    assert fullest["tritonops_pool_patches"].tensors.pre_var
    for launch in fullest.values():
        assert compiler.submit(launch, TARGETS["h100"]).result().registers > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ARCHITECTURES)
@pytest.mark.parametrize("case", SWEPT, ids=str)
def test_every_variant_compiles(compiler, case, gpu):
    """Each algorithm of each case everywhere, and each candidate for the H100."""
    compile_all(compiler, case, gpu, every=gpu == "h100")


def test_amd_gets_buffer_loads_where_a_tensor_is_under_2_gib(compiler):
    def buffer_loads(rows):
        request = call("activate", torch.empty(rows, 4096, device="meta"), "relu").request(TARGETS["mi300x"])
        code = compiler.submit(request.schedule().launches[0], TARGETS["mi300x"]).result()
        return any(opcode.startswith("buffer_load") for opcode in code.opcodes)

    assert [buffer_loads(rows) for rows in (2**12, 2**17 + 1)] == [True, False]


def fragile_tuples(value):
    """Names the tuples in `value` whose nested constants Triton 3.6 would forget.

    It records a tuple's type whenever it fills in one of its members: run-time ones first, then constants, in order. A
    nested tuple that is half filled at the last such moment has None for its constants after any loop or branch.
    """
    if not isinstance(value, tuple):
        return set()
    constant = [item is None or isinstance(item, tl.constexpr) for item in value]
    has_leaves = not all(isinstance(item, tuple) for item in value)
    exposed = {
        type(value).__name__
        for i, item in enumerate(value)
        if has_leaves and isinstance(item, tuple) and not any(constant[i:])
        if any(isinstance(leaf, (int, float, View)) for leaf in item)
    }
    return exposed.union(*map(fragile_tuples, value))


def test_a_constant_follows_every_nested_tuple():
    assert fragile_tuples((tl.constexpr(1), (0.5, None))) == {"tuple"}
    found = set()
    for case in CASES:
        request = case.build().request()
        for config in [] if request.is_empty else request.candidates():
            for launch in request.schedule(config).launches:
                found |= {(launch.name, name) for argument in launch.args for name in fragile_tuples(argument)}
    assert not found
