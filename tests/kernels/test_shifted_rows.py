"""Long rows of odd length are read and written in aligned vectors, and leave their neighbours alone."""

import pytest
import torch
from support import call, check, randn, sliced

from tritonops._core.schedule import Config
from tritonops._core.target import TARGETS
from tritonops._tuning import workloads
from tritonops._tuning.compiler import Compiler

HALF = torch.float16
RESIDENT = Config.of("resident", rows=1, cols=1024, warps=4, prefetch=1)


def half(*shape):
    return randn(*shape, dtype=HALF)


def lead(subject, config):
    return subject.request().schedule(config).launches[-1].args[0].LEAD.value


def split(subject):
    found = (config for config in subject.request().candidates() if config.algorithm == "split")
    return next(found).but(apply_sheet=0, apply_rows=1, apply_cols=1024)


SHIFTED = {
    "planes": lambda: call("instance_norm", half(1, 8, 4101) + 3, weight=half(8), activation="gelu"),
    "a last tile of one element": lambda: call("softmax", half(8, 4097), 1),
    "in place": lambda: call("rms_norm", x := half(8, 5113), [5113], pre_add=(r := half(8, 5113)), out=x, sum_out=r),
    "wider result": lambda: call("instance_norm", randn(2, 2, 4099), post_add=half(2, 2, 4099), out_dtype=torch.double),
    "groups": lambda: call("group_norm", half(1, 24, 1537), 8, half(24), half(24)),
}


@pytest.mark.parametrize("algorithm", [lambda _: RESIDENT, split], ids=["resident", "split"])
@pytest.mark.parametrize("name", SHIFTED)
def test_shifted_rows_are_right(name, algorithm):
    subject = SHIFTED[name]()
    assert lead(subject, algorithm(subject)) == 16 // subject.args[0].element_size() - 1
    check(subject, algorithm(subject), tolerance=1e-5 if name == "wider result" else None, twice=name == "in place")


@pytest.mark.parametrize(
    "make",
    [
        lambda: call("softmax", half(3, 4101), 1),
        lambda: call("softmax", sliced(half(8, 4101)), 1),
        lambda: call("softmax", half(8, 5119), 1),
        lambda: call("rms_norm", half(8, 4101), [4101], half(4101)),
    ],
    ids=[
        "the last vector would leave the tensor",
        "rows that differ",
        "no room in the tiles",
        "a weight along the row",
    ],
)
def test_rows_that_cannot_shift(make):
    assert lead(make(), RESIDENT) == 0
    check(make(), RESIDENT)


@pytest.mark.exhaustive
def test_the_machine_code_loads_whole_vectors():
    (workload,) = workloads.load(None, "^gn_wav2vec2_g_eq_c$")
    (launch,) = workload.request(target=TARGETS["h100"]).schedule().launches
    with Compiler(jobs=1) as compiler:
        code = compiler.submit(launch, TARGETS["h100"]).result()
    assert {opcode[:3] for opcode in code.opcodes if ".128" in opcode} >= {"LDG", "STG"} and not code.spilled
