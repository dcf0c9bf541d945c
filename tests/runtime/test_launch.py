"""The cached launch path, which the interpreter never runs."""

import functools

import pytest
import standin

from tritonops._tuning.worker import Worker


@pytest.fixture(scope="module")
def child():
    worker = Worker({"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""})
    yield functools.partial(worker.call, timeout=600)
    worker.close()


def test_the_launcher_gets_what_the_jit_would_give_it(child):
    # In one process, so that a plan cached for aligned tensors is there to be wrongly reused for the others.
    makers = [standin.rows, functools.partial(standin.rows, 1), functools.partial(standin.rows, 0, 3), standin.groups]
    seen = [child(standin.cached_and_jit, make) for make in makers]
    assert [len(pairs) for pairs in seen] == [1, 1, 1, 2]
    for pairs in seen:
        for ours, theirs in pairs:
            assert ours == theirs
    assert len({pairs[0][0][0][4] for pairs in seen}) == len(makers), "misalignment must choose another binary"


def test_new_batch_sizes_and_lengths_share_kernels(child):
    shapes = [(batch, length, 768) for batch in (1, 2, 3, 8) for length in (1, 7, 16, 100, 197, 512, 1001)]
    assert child(standin.kernels_for, "layer_norm", shapes, (768,)) <= 5


def test_new_image_sizes_share_kernels(child):
    assert child(standin.kernels_for, "group_norm", [(1, 64, 256, 256 + 8 * i) for i in range(24)], 32) <= 6


def test_the_cache_is_bounded_and_thread_safe(child):
    size, grids, wanted = child(standin.plans_after_threads, 16)
    assert size == 16
    assert grids == wanted


@pytest.mark.parametrize("verb", ["add", "assign"])
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profilers_hook_reaches_the_launcher(child, verb, hook):
    before, during, after = child(standin.hooks_given, f"{verb} {hook}")
    assert before == after == [False, False]
    assert during == [hook == "launch_enter_hook", hook == "launch_exit_hook"]


def test_cpu_tensors_run_the_kernels_only_under_a_driver_of_theirs(child):
    assert [child(standin.cpu_launches, takes) for takes in (False, True)] == [0, 1]


def test_a_load_that_a_capture_forbids_says_to_warm_up(child):
    assert child(standin.refused_load, 24, False) == ("operation not permitted", 1)
    message, launches = child(standin.refused_load, 40, True)
    assert "Warm up first" in message and launches == 1
