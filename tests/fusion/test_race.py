"""The race, with a stand-in clock. The sites are cut and run as on a GPU, but uncompiled, and in this process."""

import itertools
import json
import os
import types

import pytest
import torch
import torch.nn.functional as F
from fusion_support import Function, randn
from model_support import agree
from programs import generate
from torch._dynamo.testing import CompileCounter
from torch._inductor.utils import run_and_get_code
from tuning_support import TARGET, Clock, cache_dir, clock  # noqa: F401

import tritonops
from tritonops._configs import store
from tritonops._fusion.decide import race
from tritonops._tuning import search, sites
from tritonops._tuning.timing import Timing


class Rival:
    def __init__(self, program):
        self.source, self.run, self.is_ours = program.source, program.load(), "ops.tritonops." in program.source

    def __call__(self, *arguments):
        return self.run(*arguments)


class SiteClock(Clock):
    """Inductor takes 10 us for any site. `ours` gives our readings, from the source and the first tensor."""

    stream_cost = 0.0

    @staticmethod
    def ours(source, x):
        return (8.0,)

    def prepare(self, calls):
        if not isinstance(rival := calls[0].func, Rival):
            return super().prepare(calls)
        calls[-1]()
        readings = itertools.cycle(self._readings(rival, calls[0].args))
        return lambda count: list(itertools.islice(readings, count))

    def in_stream(self, calls, count):
        if not isinstance(rival := calls[0].func, Rival):
            return super().in_stream(calls, count)
        return Timing(self._readings(rival, calls[0].args)[0] + self.stream_cost * rival.is_ours, 0.0, count)

    def _readings(self, rival, arguments):
        return self.ours(rival.source, next(filter(torch.is_tensor, arguments))) if rival.is_ours else (10.0,)


@pytest.fixture
def track(clock, monkeypatch):  # noqa: F811
    """The sites that are raced, in order. Both sides of each must give the same results."""
    raced = []

    def compiled(site, options):
        raced.append(site)
        rivals = [Rival(site.ours), Rival(site.inductor)]
        arguments = sites._arguments(site, site.sizes[0], randn().device)
        agree(*(rival(*(x.clone() if torch.is_tensor(x) else x for x in arguments)) for rival in rivals), strides=True)
        return rivals

    monkeypatch.setattr(search, "Stopwatch", SiteClock)
    monkeypatch.setattr(sites, "compiled", compiled)
    monkeypatch.setattr("tritonops._runtime.planning.Request.candidates", few_candidates)
    return raced


def few_candidates(request):
    return list(
        dict.fromkeys([request.problem.heuristic(request.target), *request.problem.candidates(request.target)])
    )[:2]


def ours_takes(monkeypatch, readings):
    monkeypatch.setattr(SiteClock, "ours", staticmethod(readings))


def run(function, *inputs, replace="measured", **keywords):
    torch.compiler.reset()
    backend = tritonops.Backend(compiler="eager", replace=replace)
    agree(torch.compile(function, backend=backend, fullgraph=True, **keywords)(*inputs), function(*inputs))
    return backend.report


def taken(report):
    return [entry.kind for entry in report.swapped]


def rms(x):
    """The rule leaves it."""
    return F.rms_norm(x, x.shape[-1:])


def groups(x):
    """The rule takes it."""
    return F.conv2d(F.silu(F.group_norm(x, 2)), x[:, :, :1, :1])


def image():
    return randn(1, 8, 4, 4).contiguous(memory_format=torch.channels_last)


def test_a_winner_is_taken_tuned_and_kept(track):
    x = randn(4, 64)
    assert taken(run(rms, x, replace="gains")) == [] and not track
    report = run(rms, x)
    assert taken(report) == ["rms_norm"] and report.races == 1
    assert "8.0 us, against Inductor's 10.0" in str(report) and "together 8.0 us as chosen" in str(report)
    assert [entry.name for entry in store.read(TARGET.name).entries.values()] == ["rms_norm_4x64"]
    for replace in ("gains", "measured"):
        assert taken(report := run(rms, x, replace=replace)) == ["rms_norm"] and report.races == 0
    assert len(track) == 1


@pytest.mark.parametrize("readings", [(12.0,), (9.9,), (9.2, 10.2)], ids=["slower", "a tie", "within the noise"])
def test_what_does_not_win_is_left(readings, track, monkeypatch):
    ours_takes(monkeypatch, lambda *_: readings)
    assert taken(run(groups, image(), replace="gains")) == ["group_norm + silu"]
    for replace in ("measured", "gains"):
        report = run(groups, image(), replace=replace)
        assert not report.swapped and "no faster than Inductor's code [measured: " in str(report)
    assert taken(run(groups, image(), replace="all")) == ["group_norm + silu"]


def test_an_op_that_wins_alone_loses_among_its_neighbours(track, monkeypatch):
    ours_takes(monkeypatch, lambda source, x: (8.0 + 5 * source.count("= torch.abs("),))
    x, weight = randn(4, 64), randn(64, 64)
    assert taken(run(lambda x: F.linear(rms(F.linear(x.abs(), weight)), weight).abs(), x)) == ["rms_norm"]
    assert taken(run(lambda x: F.linear(torch.abs(rms(x)), weight), x)) == []
    assert taken(run(lambda x: F.linear(rms(torch.abs(x)), weight), x)) == []
    assert not any("linear" in site.ours.source for site in track)


def test_a_gain_that_the_host_eats_is_none(track, monkeypatch):
    monkeypatch.setattr(SiteClock, "stream_cost", 5.0)
    assert taken(run(rms, randn(4, 64))) == []


def test_like_sites_are_timed_once(track):
    def stream(x, weight):
        for _ in range(6):
            x = x + F.linear(rms(x), weight)
        return x

    report = run(stream, randn(4, 64), randn(64, 64) / 8)
    assert len(report.swapped) == 6 and report.races == len(track) == 2
    assert "6 measured" in str(report) and "48.0 us as chosen, against Inductor's 60.0" in str(report)


def test_a_step_that_waits_for_a_library_call_waits_in_the_site_too(track):
    def excited(x, v, weight):
        y = F.silu(F.batch_norm(x, v, v, v, v))
        return y * F.conv2d(y.mean((2, 3), keepdim=True), weight)

    run(excited, randn(2, 8, 4, 4), randn(8).abs(), randn(8, 8, 1, 1))
    (site,) = [site for site in track if "adaptive_avg_pool2d" in site.ours.source]
    assert "wait_for" in site.ours.source and "wait_for" in site.inductor.source


@pytest.mark.parametrize("slow", ["never", "small", "large"])
def test_a_dynamic_site_must_lose_at_no_size(slow, track, monkeypatch):
    monkeypatch.setattr("tritonops._fusion.decide.sites._SMALL", 4 * 256)
    monkeypatch.setattr("tritonops._fusion.decide.sites._LARGE", 64 * 256)
    ours_takes(monkeypatch, lambda _, x: (12.0 if len(x) == {"small": 4, "large": 64}.get(slow) else 8.0,))
    x, other = randn(16, 64), randn(7, 64)
    for each in (x, other):
        torch._dynamo.mark_dynamic(each, 0)
    assert taken(run(rms, x)) == taken(run(rms, other, replace="gains")) == ["rms_norm"] * (slow == "never")
    assert [specs[0].shape for specs in track[0].sizes] == [(16, 64), (4, 64), (64, 64)]


def test_no_input_or_random_state_changes(track):
    def function(x):
        return rms(x.add_(1)).add_(1)

    x, compiled = torch.zeros(4, 64, device=randn().device), tritonops.Backend(compiler="eager", replace="measured")
    torch.compile(function, backend=compiled)(x)
    assert track and x.unique().tolist() == [1]


def out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize(
    ("cause", "patched", "value"),
    [
        ("there is no GPU", (search, "can_measure"), lambda device: False),
        ("a CUDA graph is being captured", (search, "is_capturing"), lambda device: True),
        ("out of memory", (SiteClock, "__init__"), out_of_memory),
        ("unsteady", (SiteClock, "ours"), staticmethod(lambda *_: (20.0, 40.0))),
    ],
)
def test_where_it_cannot_measure_the_rule_decides(cause, patched, value, track, monkeypatch):
    monkeypatch.setattr(*patched, value)
    report = run(lambda x: (groups(x), rms(x)), image())
    assert taken(report) == ["group_norm + silu"] and report.races == 0 and not store.paths()
    assert all(
        cause in str(entry.evidence) and "by the rule" in str(entry.evidence) for entry in report.swapped + report.left
    )


def test_nothing_is_measured_under_batch_invariance(track):
    with tritonops.batch_invariant():
        assert taken(run(rms, randn(4, 64))) == ["rms_norm"]
    assert not track and not store.paths()


@pytest.mark.parametrize("field", ["torch", "triton", "tritonops", "cuda_graphs"])
def test_a_verdict_holds_for_one_stack(field, track):
    run(rms, x := randn(4, 64))
    table = json.loads((path := store.path_of(TARGET.name)).read_text())
    table["verdicts"][0][field] = True if field == "cuda_graphs" else "1.0"
    path.write_text(json.dumps(table))
    assert taken(run(rms, x, replace="gains")) == []


def test_measuring_one_graph_never_compiles_another_again(track):
    def compiled(width):
        function = types.FunctionType(rms.__code__.replace(co_name=f"model{width}"), globals())  # code of its own
        return torch.compile(function, backend=backend, dynamic=False), randn(4, width)

    counter = CompileCounter()
    backend = tritonops.Backend(compiler=counter, replace="measured")
    graphs = [compiled(32 + 8 * i) for i in range(12)]
    for count in range(1, 13):
        for function, x in (graphs[count - 1], graphs[0]):
            function(x)
    assert counter.frame_count == len(track) == len(store.read(TARGET.name).entries) == 12


def test_the_max_autotune_modes_measure_by_default(track, monkeypatch):
    def graphs_of_verdicts(mode, **settings):
        torch.compiler.reset()
        torch.compile(rms, backend=tritonops.Backend(**settings), mode=mode)(randn(4, 64))
        return sorted(verdict.stack.cuda_graphs for verdict in store.read(TARGET.name).verdicts.values())

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda self, graph, inputs: graph)
    assert graphs_of_verdicts(None) == graphs_of_verdicts("max-autotune", replace="gains") == []
    assert graphs_of_verdicts("max-autotune-no-cudagraphs") == [False]
    assert graphs_of_verdicts("max-autotune") == [False, True]


def test_an_exported_program_is_measured_too(track):
    program = torch.export.export(Function(rms), (randn(4, 64),))
    assert taken(tritonops.rewrite(program, replace="measured")[1]) == ["rms_norm"] and len(track) == 1


def test_a_graph_that_is_compiled_again_is_counted_once():
    backend = tritonops.Backend(compiler="eager")
    compiled = torch.compile(lambda x: rms(x) + rms(x.cos()).sin(), backend=backend, dynamic=False)
    for count in (2, 3, 4):
        compiled(randn(count, 64))
    assert len(backend.report.swapped) == 2
    torch.compile(groups, backend=backend)(image())
    assert len(backend.report.swapped) == 3


@pytest.mark.exhaustive
def test_a_table_that_is_imported_over_a_warm_inductor_cache(track, tmp_path, monkeypatch, capsys):
    from tritonops.autotune._cli import main

    def uses_our_op():
        torch.compiler.reset()
        _, sources = run_and_get_code(torch.compile(rms, backend="tritonops"), x)
        return "tritonops" in "".join(sources).replace(str(tmp_path), "")

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    run(rms, x := randn(4, 64))
    assert main(["export", str(tmp_path / "table.json")]) == main(["show"]) == main(["clear"]) == 0
    assert "rms_norm on 4x64: 8.00 us, Inductor 10.00 us, taken" in capsys.readouterr().out
    assert not uses_our_op() and not uses_our_op()
    assert main(["import", str(tmp_path / "table.json")]) == 0
    assert uses_our_op()


@pytest.mark.gpu
def test_a_real_race(cache_dir):  # noqa: F811
    x = torch.randn(2, 64, 32, 32).cuda().contiguous(memory_format=torch.channels_last)
    backend, state = tritonops.Backend(replace="measured"), torch.cuda.get_rng_state()
    agree(torch.compile(groups, backend=backend)(x), groups(x))
    (entry,) = backend.report.swapped + backend.report.left
    assert entry.evidence.times.ours > 0 and torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.exhaustive
def test_both_sides_of_any_site_compute_the_same(monkeypatch):
    """A stored verdict makes every later graph be cut into sites, so that has to work whatever is around a match."""
    cut = []

    def judge(self, matches):
        cutter = race.Cutter(self._neighbours)
        cut.extend((each.key, each.site()) for each in (race.Cut(match, cutter) for match in matches))
        return {}

    monkeypatch.setattr(race.Referee, "judge", judge)
    monkeypatch.setattr("tritonops._fusion.decide.sites._LARGE", 1 << 12)
    for seed in range(*map(int, os.environ.get("TRITONOPS_TEST_PROGRAMS", "0:24").split(":"))):
        torch.compiler.reset()
        program, backend = generate(seed), tritonops.Backend(compiler="eager", replace="gains")
        torch.compile(program.function(), backend=backend, dynamic=seed % 4 == 0)(*program.inputs(0))
    assert len({key for key, _ in cut}) > 10
    for _, site in cut:
        for specs in site.sizes:
            results = []
            for side in (site.ours, site.inductor):
                torch.manual_seed(0)
                results.append(side.load()(*sites._arguments(site, specs, randn().device)))
            for ours, theirs in zip(*results, strict=True):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), site.ours.source
                if "empty_like" not in site.ours.source:  # whose values are anything
                    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.1, equal_nan=True, msg=site.ours.source)
