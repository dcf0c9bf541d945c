"""What the case table cannot say of `sequence_pool`: its launches, its module and its refusals."""

import pytest
import torch
import torch.nn.functional as F
from model_support import calls
from support import DEVICE, assert_close, call

import tritonops
from tritonops._testing import interpreter


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def offsets(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(("batch", "tokens", "launches"), [(4096, 32, 1), (256, 512, 1), (1, 32768, 2), (8, 8192, 2)])
def test_the_gpu_is_kept_busy_in_one_launch_or_two(batch, tokens, launches):
    x = torch.empty(batch, tokens, 1024, dtype=torch.bfloat16, device="meta")
    starts = torch.empty(batch + 1, dtype=torch.int32, device="meta")
    for subject in (call("sequence_pool", x), call("sequence_pool", x.flatten(0, 1), offsets=starts)):
        subject.kwargs["normalize"] = True
        planned = subject.request().schedule().launches
        assert len(planned) == launches and planned[0].programs >= 128


def test_one_long_sequence_is_shared_out_by_columns():
    x = torch.empty(1, 8192, 4096, dtype=torch.bfloat16, device="meta")
    assert [launch.programs for launch in call("sequence_pool", x).request().schedule().launches] == [128]


def test_the_module_gives_sentence_transformers_result_and_trains():
    pool, x = tritonops.nn.SequencePool(dimensions=16, normalize=True), randn(3, 5, 24)
    mask = (torch.arange(5, device=DEVICE) < offsets(5, 1, 3)[:, None]).long()
    want = F.normalize(((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))[:, :16])
    with calls() as seen:
        assert_close(pool(x, mask), want)
        assert_close(pool(x[mask.bool()], offsets=offsets(0, 5, 6, 9)), want)
    assert seen == ["sequence_pool"] * 2
    with pytest.warns(UserWarning, match="PyTorch"):
        pool(x.requires_grad_(), mask)[:, 0].sum().backward()
    assert torch.equal(x.grad[..., 0] != 0, mask.bool())


@pytest.mark.parametrize("starts", [(0, 5, 50), (0, 9, 4), (-3, 4, 10), (0, 2**32 + 5)], ids=str)
def test_offsets_that_fall_or_lie_outside_are_refused(starts):
    """On the CPU: by the interpreted kernel if the tests run that, and by plain torch."""
    subject = call("sequence_pool", torch.ones(10, 8), offsets=torch.tensor(starts))
    for run in (subject, subject.request().run_reference):
        with pytest.raises(RuntimeError, match="offsets must not fall, nor lie outside"):
            run()


@pytest.mark.filterwarnings("ignore:tritonops")
def test_wrong_offsets_are_refused_in_compiled_training_too():
    pool = torch.compile(tritonops.nn.SequencePool(), backend="aot_eager", fullgraph=True)
    x = torch.ones(10, 8, requires_grad=True)
    assert pool(x, offsets=torch.tensor([0, 4, 9])).tolist() == [[1] * 8] * 2
    with pytest.raises(RuntimeError, match="offsets must not fall"):
        pool(x, offsets=torch.tensor([0, 9, 4]))


def test_a_weight_is_the_position_in_the_row_unless_a_prompt_is_named():
    x, mask = torch.eye(4, device=DEVICE)[None], offsets(0, 1, 1, 1)[None]
    for prompt_length, weights in [(None, (0, 2, 3, 4)), (0, (0, 1, 2, 3)), (1, (0, 0, 2, 3))]:
        got = tritonops.sequence_pool(x, "weighted_mean", mask=mask, prompt_length=prompt_length)
        assert_close(got, offsets(*weights)[None] / sum(weights))


BAD = [
    (lambda: {"prompt_length": -1}, ValueError, "prompt_length.*got -1"),
    (lambda: {"mode": "sum"}, ValueError, "mode must be one of.*'sum'"),
    (lambda: {"mask": randn(2, 4)}, RuntimeError, r"mask must have shape \(2, 3\), got \(2, 4\)"),
    (lambda: {"mask": randn(2, 3), "offsets": offsets(0, 2)}, ValueError, "both were given"),
    (lambda: {"offsets": offsets(0, 2)}, RuntimeError, r"with offsets, input must be \[tokens, width\]"),
    (lambda: {"input": randn(3, 8)}, RuntimeError, r"input must be \[batch, tokens, width\]"),
    (lambda: {"input": randn(3, 8), "offsets": randn(2)}, RuntimeError, "int32 or int64, got torch.float32"),
    (lambda: {"input": randn(3, 8), "offsets": offsets()}, RuntimeError, r"shape \[batch \+ 1\]"),
    (lambda: {"dimensions": 9}, ValueError, "dimensions.*8, got 9"),
    (lambda: {"dimensions": 0}, ValueError, "dimensions.*got 0"),
    (lambda: {"input": randn(2, 3, 8).long()}, NotImplementedError, "input.*int64"),
    (lambda: {"input": (x := randn(2, 3, 8)), "out": x[:, 0]}, RuntimeError, "shares memory with input"),
]


@pytest.mark.parametrize(("make", "error", "message"), BAD, ids=[message for _, _, message in BAD])
def test_bad_calls_are_named_before_any_launch(make, error, message):
    arguments = {"input": randn(2, 3, 8)} | make()
    with interpreter.watch() as seen, pytest.raises(error, match=message):
        tritonops.sequence_pool(**arguments)
    assert not seen.kernels
