"""A thread waits for memory once, not once for each load. Only the machine code shows whether it does."""

import re

import pytest

from tritonops._core.target import TARGETS
from tritonops._tuning import workloads
from tritonops._tuning.compiler import Compiler

H100 = TARGETS["h100"]
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);")


@pytest.fixture(scope="module")
def compiler():
    with Compiler(jobs=1) as pool:
        yield pool


def compiled(compiler, name, **knobs):
    (workload,) = workloads.load(None, f"^{name}$")
    request = workload.request(target=H100)
    launches = request.schedule(request.candidates()[0].but(**knobs)).launches
    return {launch.name: compiler.submit(launch, H100).result() for launch in launches}


def waits(code):
    """The longest chain of loads in which each is issued only after the one before has been used."""
    arrives, now = {}, 0
    for opcode, operands in INSTRUCTION.findall(code.listing):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        is_load = opcode.startswith("LDG.")
        now = max([now, *(arrives.pop(register, 0) for register in registers[is_load:])])
        if is_load and registers:
            words = 4 if ".128" in opcode else 2 if ".64" in opcode else 1
            arrives |= {registers[0] + word: now + 1 for word in range(words)}
    return now


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["ln_bert_postnorm", "rms_gemma3_sandwich", "gn_sd15_cpg10", "in_style_residual", "add_resnet_relu_cl"]
)
def test_every_load_is_issued_before_the_first_is_used(compiler, name):
    for kernel, code in compiled(compiler, name).items():
        passes = 2 if kernel == "tritonops_norm_slabs" else 1  # of which a program takes one
        assert (kernel, waits(code), code.spilled) == (kernel, passes, 0)


def test_without_the_fence_loads_wait_for_each_other(compiler):
    assert waits(compiled(compiler, "rms_gemma3_sandwich", prefetch=0)["tritonops_norm_resident"]) > 1


def test_a_long_first_pass_copies_later_steps_while_it_sums(compiler):
    opcodes = compiled(compiler, "gn_vae1024_peak_cl")["tritonops_partial_moments"].opcodes
    assert any(opcode.startswith("LDGSTS") and ".128" in opcode for opcode in opcodes)


@pytest.mark.parametrize("name", ["seq_minilm_mean", "seq_nomic_packed"])
def test_tokens_are_loaded_as_whole_vectors(compiler, name):
    loads = compiled(compiler, name)["tritonops_pool_sequences"].loads
    assert 128 in loads and 16 not in loads
