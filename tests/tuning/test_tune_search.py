"""The search, on the real kernels. Only the clock is made up."""

# ruff: noqa: F811  (imported fixtures)

import math

import pytest
from tuning_support import HERE, TARGET, Clock, InlineChild, InstantCompiler, cache_dir, clock, tf32, workload  # noqa: F401

from tritonops._runtime import launch as _launch
from tritonops._runtime.planning import Request
from tritonops._testing.machine_code import Code
from tritonops._tuning import race
from tritonops._tuning import search as _search
from tritonops._tuning.race import Verdict
from tritonops._tuning.search import Tuner
from tritonops._tuning.timing import Timing
from tritonops._tuning.worker import WorkerError

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture(autouse=True)
def _four_candidates(monkeypatch):
    every = Request.candidates
    monkeypatch.setattr(Request, "candidates", lambda request: every(request)[:4])


def searched(subject=None, floor=False):
    with Tuner() as tuner:
        search = tuner.start(subject or workload(), TARGET)
        search.screen()
        tuner.measure(search, HERE, floor)
    return search


def verdicts(search):
    return [candidate.verdict for candidate in search.candidates]


def sabotage(monkeypatch, faults, subject=None):
    """`faults[n](program, tensors, addresses)` runs in place of the nth candidate's program."""
    configs = (subject or workload()).request(target=TARGET).candidates()
    schedule, load, building = Request.schedule, _launch.load, []
    monkeypatch.setattr(Request, "schedule", lambda self, config: building.append(config) or schedule(self, config))

    def faulty_load(*args):
        program, fault = load(*args), faults.get(configs.index(building[-1]))
        return program if fault is None else lambda *operands: fault(program, *operands)

    monkeypatch.setattr(_launch, "load", faulty_load)


def explode(*_):
    raise RuntimeError("an illegal memory access\nand three more lines")


def test_the_fastest_wins_and_losers_leave_early(clock):
    clock([10.0], [9.0], [5.0], [5.5])
    search = searched()
    assert search.winner is search.candidates[2]
    assert verdicts(search) == [Verdict.TIMED, Verdict.SLOW, Verdict.TIMED, Verdict.SLOW]
    heuristic, hopeless, winner, close = (candidate.timing.samples for candidate in search.candidates)
    assert hopeless < close < winner == heuristic
    entry = search.entry()
    assert (entry.config, entry.microseconds, entry.heuristic_microseconds) == (search.winner.config, 5.0, 10.0)


@pytest.mark.parametrize(
    ("heuristic", "rival", "winner"),
    [([10.0], [9.95], 0), ([10.0], [9.7], 1), ([9.0, 10.0, 11.0], [8.7, 9.7, 10.7], 0), ([10.0], [10.0], 0)],
    ids=["too small a gain", "a steady gain", "the same gain in noise", "a tie"],
)
def test_the_heuristic_is_replaced_only_by_a_win_beyond_the_noise(clock, heuristic, rival, winner):
    clock(heuristic, rival)
    search = searched()
    assert search.winner is search.candidates[winner]


def test_a_candidate_that_writes_nothing_does_not_pass_on_earlier_results(monkeypatch):
    sabotage(monkeypatch, {1: lambda *_: None})
    search = searched()
    assert verdicts(search)[:3] == [Verdict.TIMED, Verdict.WRONG, Verdict.TIMED]
    assert (search.candidates[1].error, search.candidates[1].timing) == (math.inf, None)


def test_a_slightly_wrong_heuristic_loses_to_a_slower_right_candidate(monkeypatch, clock):
    sabotage(monkeypatch, {0: lambda program, tensors, addresses: (program(tensors, addresses), tensors[1].add_(1e-3))})
    search = searched()
    assert search.candidates[0].verdict is Verdict.WRONG
    assert search.entry().config == search.candidates[2].config
    assert search.entry().heuristic_microseconds is None


def test_running_statistics_are_checked_from_the_same_start_for_each_candidate(monkeypatch):
    running = {"shape": [4]}
    subject = workload("batch_norm", (4, 4, 256), running_mean=running, running_var=running, training=True)

    def twice(program, tensors, addresses):
        program(tensors, addresses.copy())
        program(tensors, addresses)

    monkeypatch.setattr(Clock, "copies", 1)  # so timing updates the very tensors that are checked
    sabotage(monkeypatch, {1: twice}, subject)
    assert [verdict is Verdict.WRONG for verdict in verdicts(searched(subject))[:3]] == [False, True, False]


def test_an_error_in_one_candidate_leaves_the_others(monkeypatch):
    sabotage(monkeypatch, {1: explode})
    search = searched()
    assert search.candidates[1].verdict is Verdict.FAILED
    assert search.candidates[1].reason == "RuntimeError: an illegal memory access"
    assert search.winner is search.candidates[2]


@pytest.mark.parametrize(
    ("crashing", "failure", "workers"),
    [([1], "", 2), ([0], "the heuristic's choice crashes", 1), ([1, 2, 3], "3 candidates crash", 3)],
)
def test_a_lost_context_costs_a_new_worker(monkeypatch, crashing, failure, workers):
    lost = []

    def crash(*_):
        lost[-1] = True
        explode()

    for module in (race, _search):
        monkeypatch.setattr(module, "release", lambda device: lost[-1] and explode())
    monkeypatch.setattr("tritonops._tuning.worker._Child", lambda *given: lost.append(False) or InlineChild(*given))
    sabotage(monkeypatch, dict.fromkeys(crashing, crash))
    search = searched()
    assert [i for i, verdict in enumerate(verdicts(search)) if verdict is Verdict.CRASHED] == crashing
    assert search.failure.partition(" (")[0] == failure
    assert (search.entry() is None, len(lost)) == (bool(failure), workers)


def test_nothing_is_kept_when_every_candidate_is_wrong(monkeypatch):
    sabotage(monkeypatch, dict.fromkeys(range(4), lambda *_: None))
    search = searched()
    assert search.entry() is None
    assert search.failure.startswith("no candidate is usable; the heuristic's: wrong")


def test_what_the_compiler_rules_out_is_never_run(monkeypatch):
    outcomes = iter([(8, 0), (16, 0), (0, TARGET.shared_memory + 1), None])

    def code(self, launch):
        if outcome := next(outcomes):
            return Code(255, *outcome, 128, b"")
        raise WorkerError("no such layout")

    monkeypatch.setattr(InstantCompiler, "code", code)
    sabotage(monkeypatch, dict.fromkeys([1, 2, 3], explode))
    search = searched()
    assert verdicts(search) == [Verdict.TIMED, Verdict.SPILLS, Verdict.TOO_LARGE, Verdict.UNCOMPILABLE]
    assert search.winner is search.candidates[0]  # which spills too, but always competes


def test_the_worker_gets_the_callers_tf32_setting(monkeypatch):
    calls = []
    monkeypatch.setattr(_search, "_set_precisions", calls.append)
    with tf32():
        searched()
    assert calls[0][0] == "tf32"


@pytest.mark.parametrize(("in_stream", "algorithm"), [(9.0, "split"), (11.0, "resident")])
def test_more_launches_must_win_without_a_graph_too(clock, monkeypatch, in_stream, algorithm):
    subject = workload(shape=(2, 2048))
    request = subject.request(target=TARGET)
    split = next(config for config in request.problem.candidates(TARGET) if config.algorithm == "split")
    monkeypatch.setattr(Request, "candidates", lambda _: [request.problem.heuristic(TARGET), split])
    readings = iter([10.0, in_stream])
    monkeypatch.setattr(Clock, "in_stream", lambda self, calls, count: Timing(next(readings), 0.0, count))
    clock([10.0], [5.0])
    assert searched(subject).winner.config.algorithm == algorithm
