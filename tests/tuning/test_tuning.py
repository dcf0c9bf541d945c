"""`tritonops.tuning` and `tritonops.record`."""

# ruff: noqa: F811  (imported fixtures)

import errno
import json
import math
import tempfile
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, channels_last, sliced
from torch.fx.experimental.proxy_tensor import make_fx
from tuning_support import TARGET, cache_dir, clock  # noqa: F401

import tritonops
from tritonops._configs import store
from tritonops._configs.keys import Key
from tritonops._core import files
from tritonops._runtime import launch
from tritonops._runtime.observers import observers, observing
from tritonops._runtime.planning import Request
from tritonops._tuning import search as _search
from tritonops._tuning import workloads

pytestmark = pytest.mark.usefixtures("cache_dir")


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def norm(x):
    return tritonops.layer_norm(x, (256,))


class Norm(torch.nn.Module):
    def forward(self, x):
        return norm(x)


@pytest.fixture
def searches(clock, monkeypatch):
    """The names of the workloads that were measured."""
    names, measure, every = [], _search.Tuner.measure, Request.candidates

    def noted(tuner, search, device):
        names.append(search.workload.name)
        measure(tuner, search, device)

    monkeypatch.setattr(_search.Tuner, "measure", noted)
    monkeypatch.setattr(Request, "candidates", lambda request: every(request)[:2])
    return names


def test_only_new_calls_inside_the_block_are_measured(searches):
    x = randn(8, 256)
    norm(x)
    assert not searches
    with tritonops.tuning():
        torch.testing.assert_close(norm(x), F.layer_norm(x, (256,)))
        norm(x), norm(randn(9, 256)), norm(randn(0, 256))
    with tritonops.tuning():
        norm(x), norm(randn(32, 256))
    norm(randn(2, 256))
    assert searches == ["layer_norm_8x256", "layer_norm_32x256"]


def test_the_winner_replaces_a_launch_that_was_already_cached(searches, monkeypatch):
    x, loaded, load = randn(8, 256), [], launch.load
    monkeypatch.setattr(
        launch, "load", lambda schedule, *rest: loaded.append((schedule, rest)) or load(schedule, *rest)
    )
    norm(x)
    with tritonops.tuning():
        norm(x)
    before, after = (schedule.launches for schedule, (_, results, *_) in loaded if results)
    assert repr(before) != repr(after)
    assert "from the tuning cache" in str(tritonops.plan(tritonops.layer_norm, x, (256,)))


def test_the_callers_tensors_statistics_and_random_state_change_only_by_its_own_call(searches):
    x, mean, var = randn(4, 4, 256), randn(4), randn(4).abs()
    wanted_mean, wanted_var, state = mean.clone(), var.clone(), torch.get_rng_state()
    wanted = F.batch_norm(x, wanted_mean, wanted_var, training=True)
    with tritonops.tuning():
        tritonops.batch_norm(x, mean, var, training=True, out=x)
    assert searches and store.read(TARGET.name).entries
    torch.testing.assert_close((x, mean, var), (wanted, wanted_mean, wanted_var))
    assert torch.equal(torch.get_rng_state(), state)


TRACERS = {
    "export": lambda x: torch.export.export(Norm(), (x,)),
    "make_fx": lambda x: make_fx(norm)(x),
    "jit": lambda x: torch.jit.trace(norm, x, check_trace=False),
}


@pytest.mark.filterwarnings("ignore:tritonops.tuning.. measured nothing")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing_measures_nothing(searches, tracer):
    with tritonops.tuning():
        TRACERS[tracer](randn(8, 256))
    assert not searches


def test_a_compiled_model_is_tuned_as_it_runs_for_eager_calls_too(searches):
    x = randn(8, 256)
    with tritonops.tuning():
        torch.compile(Norm(), backend="aot_eager", fullgraph=True)(x)
    assert searches == ["layer_norm_8x256"]
    assert "from the tuning cache" in str(tritonops.plan(tritonops.layer_norm, x, (256,)))


@pytest.mark.gpu
def test_graph_capture_measures_nothing(searches):
    x, graph = randn(8, 256), torch.cuda.CUDAGraph()
    norm(x)
    with tritonops.tuning(), torch.cuda.graph(graph):
        y = norm(x)
    graph.replay()
    torch.testing.assert_close(y, F.layer_norm(x, (256,)))
    assert not searches


def test_a_read_only_cache_gives_one_warning_and_the_heuristic(searches, monkeypatch):
    def read_only(**_):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    with pytest.warns(RuntimeWarning, match="Read-only file system") as caught, tritonops.tuning():
        for x in (randn(2, 256), randn(8, 256)):
            torch.testing.assert_close(norm(x), F.layer_norm(x, (256,)))
    assert (len(caught), searches) == (1, [])


def test_a_failed_search_warns_once_and_the_call_goes_on(searches, monkeypatch):
    monkeypatch.setattr(_search, "Stopwatch", None)
    x = randn(8, 256)
    with pytest.warns(RuntimeWarning, match="could not tune layer_norm_8x256") as caught, tritonops.tuning():
        norm(x)
        torch.testing.assert_close(norm(x), F.layer_norm(x, (256,)))
    assert (len(caught), store.paths()) == (1, [])


def test_without_a_gpu_no_time_is_invented(cache_dir):
    with pytest.warns(RuntimeWarning, match="measured nothing"), tritonops.tuning():
        norm(torch.randn(2, 256))
    assert not cache_dir.exists()


def test_recorded_calls_load_as_the_same_calls(tmp_path):
    x, made = randn(2, 4, 6, 6), []
    with observing(made.append), tritonops.record(tmp_path / "calls.json"):
        tritonops.group_norm(channels_last(x), 2, randn(4).half(), pre_add=randn(2, 4, 1, 1).expand_as(x))
        tritonops.group_norm(sliced(x), 2, eps=1e-3, activation=("clamp", 0, float("inf")), out_dtype=torch.bfloat16)
        tritonops.max_pool2d(x, (3, 2), padding=((0, 1), (1, 0)), return_indices=True)
        torch.ops.tritonops.rms_norm(x, [6])
        tritonops.add(x, 2, out=torch.empty_like(x))
    loaded = workloads.load(tmp_path / "calls.json")
    assert [subject.name for subject in loaded[:2]] == ["group_norm_2x4x6x6", "group_norm_2x4x6x6_2"]
    assert loaded[1].args == {
        "num_groups": 2, "eps": 1e-3, "activation": ("clamp", 0, float("inf")), "out_dtype": torch.bfloat16,
    }  # fmt: skip
    for subject, original in zip(loaded, made, strict=True):
        request = subject.request()
        assert (request.given, request.results, Key.of(request)) == (original.given, original.results, Key.of(original))


def test_record_keeps_each_call_once_even_if_it_was_cached(tmp_path):
    x = randn(2, 256)
    norm(x)
    with tritonops.record(tmp_path / "calls.json"):
        norm(x), norm(x.clone()), norm(x[:0])
    norm(randn(3, 256))
    (written,) = json.loads((tmp_path / "calls.json").read_text())
    assert written == {
        "name": "layer_norm_2x256",
        "op": "layer_norm",
        "input": {"shape": [2, 256], "dtype": "float32"},
        "args": {"normalized_shape": [256]},
    }


def test_record_refuses_a_bad_path_at_once_and_keeps_the_old_file_after_an_error(tmp_path):
    with pytest.raises(ValueError, match="folder that exists"), tritonops.record(tmp_path / "no" / "calls.json"):
        pytest.fail("the block ran")
    (path := tmp_path / "calls.json").write_text("older")
    with pytest.raises(KeyError), tritonops.record(path):
        raise KeyError
    assert (path.read_text(), observers.get()) == ("older", ())


def test_a_block_around_an_unpatched_model_says_what_to_do_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "calls.json").write_text("older")
    for block in (tritonops.record(path), tritonops.tuning()):
        with pytest.warns(RuntimeWarning, match=r"nothing.*no tritonops call.*tritonops\.patch\(model\)"), block:
            torch.nn.LayerNorm(8)(torch.ones(2, 8))
    assert path.read_text() == "older"


@pytest.mark.parametrize(
    ("shape", "eps", "said"), [((1,) * 16 + (256,), 1e-5, "at most 16"), ((3, 256), math.nan, "NaN")]
)
def test_record_leaves_out_what_could_not_be_loaded(tmp_path, shape, eps, said):
    with pytest.warns(RuntimeWarning, match=f"left out a call.*{said}"), tritonops.record(tmp_path / "calls.json"):
        tritonops.layer_norm(randn(*shape), (256,), eps=eps), norm(randn(2, 256))
    assert [subject.name for subject in workloads.load(tmp_path / "calls.json")] == ["layer_norm_2x256"]


@pytest.mark.parametrize("limit", [(workloads, "MAX_CASES", 2), (files, "MAX_BYTES", 300)])
def test_record_stops_at_what_a_file_may_hold(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(*limit)
    with warnings.catch_warnings(record=True, action="always") as caught, tritonops.record(tmp_path / "calls.json"):
        for count in (1, 2, 3, 4):
            norm(randn(count, 256))
    assert "only the first 2" in str(caught[-1].message)
    assert len(workloads.load(tmp_path / "calls.json")) == 2
