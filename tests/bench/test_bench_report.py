"""Saved results: their format, merging, the targets, the report and `compare`. Every time here is made up."""

import base64
import html.parser
import itertools
import json
import random
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("rich")
pytest.importorskip("jinja2")
pytest.importorskip("matplotlib")

from tritonops.bench._cases.jobs import Job
from tritonops.bench._cli import main
from tritonops.bench._judging import targets
from tritonops.bench._reporting import tables
from tritonops.bench._results import storage
from tritonops.bench._results.merging import merge
from tritonops.bench._results.records import Case, Device, Kernel, Measurement, Plan, Results, Time
from tritonops.bench._running.resuming import remaining

from tritonops._core.target import TARGETS
from tritonops._tuning.workloads import parse

MONDAY, TUESDAY = "2030-01-07T09:00:00+00:00", "2030-01-08T09:00:00+00:00"
WEDNESDAY = "2030-01-09T09:00:00+00:00"
ODD_NAME = "<b>x</b> | [red]$a^$ *y* & 漢"


def case(name, megabytes=100, run=MONDAY, source="heuristic", family="row norms", **times):
    size = int(megabytes * 1e6)
    plan = Plan(
        "resident(rows=1)", source, "resident(rows=1)", [Kernel("k", 9, 4, 32, 0, 128)], size // 2, size, size, size, 0
    )
    measurements = {
        name.replace("_", "-"): Measurement("ok", "", 1e-4, 1e-3, time and Time(time, time / 200), time, run=run)
        for name, time in times.items()
    }
    return Case(name, "layer_norm", family, "layer_norm(...)", status="ok", plan=plan, measurements=measurements)


def results(*cases, timed=True, device="Pretend GPU", started=MONDAY):
    return Results(timed, Device(device, 132, 50 << 20), started, {"torch": "0.0"}, "abc123", list(cases))


@pytest.fixture
def saved(tmp_path):
    def save(results):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        storage.save(results, path)
        return str(path)

    return save


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    @property
    def charts(self):
        uris = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [ElementTree.fromstring(base64.b64decode(uri.partition(",")[2])) for uri in uris]


def verdicts(*cases, among=targets.CORE):
    found = targets.judge(results(*cases), among)
    return [(round(verdict.value, 3), verdict.word) if verdict.figures else verdict.word for verdict in found]


def test_each_target_is_worked_out_over_its_own_cases():
    assert verdicts(
        case("a", tritonops=10, copy=10, eager=80, compile=30, max_autotune=20, untuned=10),
        case("b", source="cache", tritonops=100, copy=64, eager=200, compile=98, untuned=120),
        case("tiny", 0.5, tritonops=2, copy=1, eager=1, untuned=2),
        case("dense", family="dense convolution", tritonops=1000, copy=1, eager=1),
        replace(case("point", tritonops=1000, copy=1, eager=1), sweep="a sweep"),
    ) == [
        (0.8, "missed"),
        (0.64, "missed"),
        (2.0, "missed"),
        (0.5, "missed"),
        (1.4, "missed"),
        (0.98, "met"),
        (1.2, "missed"),
        (2.0, "missed"),
        (0.0, "met"),
    ]


def test_a_target_without_figures_is_not_met():
    assert verdicts(case("a", 1, tritonops=10, copy=10, untuned=10))[:-1] == ["not measured"] * 8


def test_some_ops_have_targets_of_their_own():
    speed_ups = {
        "max_pool2d": 1,
        "avg_pool3d": 9,
        "adaptive_avg_pool2d": 100,
        "max_unpool2d": 100,
        "adaptive_max_pool2d": 4,
        "local_response_norm": 6,
    }
    cases = [replace(case(op, tritonops=1, eager=ratio), op=op) for op, ratio in speed_ups.items()]
    assert verdicts(*cases, among=targets.BY_OP) == [(3, "met"), (4, "missed"), (6, "met"), "not measured"]


def test_the_layers_have_targets_of_their_own():
    dense = case("dense", family="dense convolution", tritonops=10, eager=9)
    assert verdicts(dense, among=targets.LAYERS) == [*["not measured"] * 2, (0.9, "met"), *["not measured"] * 2]
    frozen = case("a", tritonops=10, compile=20, freezing=8)
    assert verdicts(frozen, among=targets.LAYERS)[-1] == (0.8, "missed")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_come_back_as_they_were_saved(tmp_path, encoding):
    original, path = results(case(ODD_NAME, tritonops=1.5, eager=None)), tmp_path / "results.json"
    storage.save(original, path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert storage.load(tmp_path) == original


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version is 2"),
        ('"timed": true,', "", "not results of tritonops-bench"),
        ('"median": 10', '"median": NaN', "cases[0].measurements.tritonops.time.median cannot be nan"),
        ('"median": 10', '"median": 0', "a time must be positive"),
        ('"status": "ok", "note"', '"status": "wrong", "note"', "wrong cannot have a time"),
        ('"name": "a", ', "", "cases[0].name is missing"),
        ('"name": "b"', '"name": "a"', "the same name"),
        ('"row norms"', "[]", "cases[0].family cannot be []"),
        (f'"started": "{MONDAY}"', '"started": "Monday"', "started cannot be 'Monday'"),
        ("]\n}", "", "not valid JSON"),
    ],
)
def test_damaged_results_are_refused_with_the_cause(tmp_path, capsys, old, new, message):
    path = tmp_path / "results.json"
    storage.save(results(case("a", tritonops=10), case("b")), path)
    path.write_text(path.read_text().replace(old, new, 1))
    assert main(["report", str(path)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_merging_keeps_the_rivals_and_takes_our_latest_times(saved, tmp_path):
    first = results(case("a", tritonops=10, copy=8, compile=20), case("b", tritonops=10, compile=20))
    again = case("a", run=TUESDAY, tritonops=9, copy=7)
    again.measurements["compile"] = Measurement("skipped")
    second = results(again, replace(case("b"), status="skipped"), case("c", tritonops=1), started=TUESDAY)
    assert main(["report", saved(second), saved(first), "--out", str(tmp_path / "both")]) == 0
    merged = storage.load(tmp_path / "both")
    assert [{name: one.time.median for name, one in case.measurements.items()} for case in merged.cases] == [
        {"tritonops": 9, "copy": 7, "compile": 20},
        {"tritonops": 10, "compile": 20},
        {"tritonops": 1},
    ]
    assert (merged.started, [run.started for run in merged.earlier_runs]) == (TUESDAY, [MONDAY])
    summary = (tmp_path / "both/summary.md").read_text()
    assert "torch.compile was timed in another run than tritonops in 1 of 3 workloads" in summary


def test_merging_drops_what_no_longer_holds():
    first = results(case("now wrong", tritonops=10, eager=20), case("now another", tritonops=10, eager=20))
    wrong = case("now wrong").concluded({"tritonops": Measurement("wrong")})
    another = replace(case("now another", tritonops=5), call="rms_norm(...)")
    another, wrong = merge([first, results(wrong, another, started=TUESDAY)]).cases
    assert (wrong.status, wrong.time("tritonops"), another.time("eager")) == ("wrong", None, None)


def test_a_late_merge_of_tuesdays_fault_still_beats_mondays_success():
    monday = results(case("a", tritonops=10))
    tuesday = results(case("a").concluded({"tritonops": Measurement("wrong", run=TUESDAY)}), started=TUESDAY)
    wednesday = results(case("b", run=WEDNESDAY, tritonops=1), started=WEDNESDAY)
    assert [one.status for one in merge([merge([monday, wednesday]), tuesday]).cases] == ["wrong", "ok"]


def test_runs_are_ordered_by_their_time_in_any_zone(saved):
    earlier, later = (saved(results(started=f"2030-01-07T{time}")) for time in ("10:00+05:30", "09:00Z"))
    assert merge([storage.load(Path(path)) for path in (earlier, later)]).started == MONDAY


@pytest.mark.parametrize("seed", range(20))
def test_a_merge_is_the_same_in_any_order_and_grouping(seed):
    pick = random.Random(seed).choice

    def attempt(name, day):
        made = case(name, run=day, tritonops=pick([1, 2]), **{pick(["eager", "compile"]): pick([None, 3, 4])})
        return replace(made, status=pick(["ok", "ok", "wrong", "skipped", "pending"]), call=pick(["f(1)", "f(2)"]))

    days = [pick([MONDAY, TUESDAY, WEDNESDAY]) for _ in range(4)]
    parts = [results(*(attempt(name, day) for name in pick(["a", "ab", "ba"])), started=day) for day in days]
    whole = merge(parts)
    for a, b, c, d in itertools.permutations(parts):
        assert merge([merge([merge([a, b]), c]), d]) == merge([merge([a, b]), merge([c, d])]) == whole
    assert merge([whole, *parts]) == whole


def test_resuming_takes_what_is_missing_first_and_then_what_is_oldest():
    call = {"op": "softmax", "input": {"shape": [8, 8], "dtype": "float16"}, "args": {"dim": 1}}
    names = ["done", "retuned", "old code", "old torch", "no compile", "new"]
    jobs = [Job.of(parse(call | {"name": name}))._replace(rivals=("eager", "compile")) for name in names]
    config = str(jobs[0].workload.request(target=TARGETS["h100"]).candidates()[0])

    def timed(name, day, config=config, **rivals):
        made = case(name, run=day, tritonops=1, **({"eager": 2, "compile": 2} | rivals))
        return replace(made, call=jobs[0].case.call, plan=replace(made.plan, config=config))

    now = {"torch": "2", "sources": "b"}
    latest = [timed("done", WEDNESDAY), timed("retuned", WEDNESDAY, "x"), timed("no compile", WEDNESDAY, compile=None)]
    earlier = [
        replace(results(timed("old torch", MONDAY)), versions=now | {"torch": "1"}),
        replace(results(timed("old code", TUESDAY), started=TUESDAY), versions=now | {"sources": "a"}),
        replace(results(*latest, started=WEDNESDAY), versions=now),
    ]
    assert [(job.case.name, job.rivals) for job in remaining(jobs, merge(earlier), now, TARGETS["h100"])] == [
        ("new", ("eager", "compile")),
        ("old torch", ("eager", "compile")),
        ("no compile", ("compile",)),
        ("old code", ()),
        ("retuned", ()),
    ]


@pytest.mark.parametrize(("tuned", "said"), [(0, "untuned"), (1, "tuned in 1 of 2 workloads"), (2, "tuned")])
def test_the_headline_says_whether_a_run_is_tuned(tuned, said):
    cases = [case(str(i), source="cache" if i < tuned else "heuristic", tritonops=1) for i in range(2)]
    assert f"Timed on Pretend GPU, {said}. " in tables.headline(results(*cases))


@pytest.mark.parametrize(
    ("other", "message"), [({"device": "Another"}, "different devices"), ({"timed": False}, "time")]
)
@pytest.mark.parametrize("command", ["report", "compare"])
def test_unlike_runs_are_refused(saved, tmp_path, capsys, command, other, message):
    paths = saved(results(case("a", tritonops=1))), saved(results(case("a"), **other))
    assert main([command, *paths, *(["--out", str(tmp_path / "both")] if command == "report" else [])]) == 2
    assert message in capsys.readouterr().err


def test_a_timed_page(saved, tmp_path, capsys):
    points = [replace(case(f"p{n}", tritonops=n, copy=50), sweep="Rows", position=n) for n in (64, 128)]
    loss, win = case(ODD_NAME, tritonops=100, copy=40, eager=50), case("win", tritonops=40, copy=40, eager=400)
    broken = replace(case("broken"), status="wrong", reason="error 1\x1b[2J")
    assert main(["report", saved(results(loss, win, broken, *points))]) == 0
    page = Page(tmp_path / "report.html")
    order = ["broken", "missed", "Worst against the fastest rival", "Speed-up by family", "Error", "Method"]
    assert sorted(order, key=page.texts.index) == order
    assert len(page.charts) == 3
    assert all(attributes.get("src", "data:").startswith("data:") and tag != "link" for tag, attributes in page.tags)

    assert ODD_NAME in page.texts and "b" not in dict(page.tags)
    assert ODD_NAME in page.charts[0].itertext()
    printed = capsys.readouterr().out
    assert ODD_NAME in printed and "\x1b" not in printed
    assert r"| \<b\>x\</b\> \| \[red\]\$a^\$ \*y\* \& 漢 |" in (tmp_path / "summary.md").read_text(encoding="utf-8")


def test_an_untimed_page_has_no_speed(saved, tmp_path):
    assert main(["report", saved(results(case("a", tritonops=None, eager=None), timed=False))]) == 0
    page = Page(tmp_path / "report.html")
    assert not page.charts
    for text in (" ".join(page.texts), (tmp_path / "summary.md").read_text()):
        assert "Nothing was timed" in text and "Registers" in text and "Eager" in text
        assert not re.search(r"µs|TB/s|peed-up|\dx\b", text)


@pytest.mark.parametrize("timed", [True, False])
def test_a_run_that_reached_no_case_still_renders(saved, timed):
    assert main(["report", saved(results(Case("a", "add", "elementwise", "add(...)"), timed=timed))]) == 0


@pytest.mark.parametrize(
    ("time", "options", "status", "said"),
    [
        (Time(102, 0), [], 0, "0 changed"),
        (Time(110, 0), [], 1, "+10.0%"),
        (Time(110, 12), [], 0, "0 changed"),
        (Time(110, 0), ["--threshold", "15"], 0, "0 changed"),
        (Time(80, 0), [], 0, "-20.0%"),
    ],
)
def test_compare_sees_only_what_exceeds_the_noise(saved, capsys, time, options, status, said):
    new = case("a", tritonops=1)
    new.measurements["tritonops"].time = time
    assert main(["compare", saved(results(case("a", tritonops=100))), saved(results(new)), *options]) == status
    assert said in capsys.readouterr().out


def test_compare_counts_a_new_fault_and_names_what_it_left_out(saved, capsys):
    old = results(case("a", tritonops=1), case("gone", tritonops=1))
    assert main(["compare", saved(old), saved(results(replace(case("a"), status="wrong")))]) == 1
    assert "not the same call: gone" in capsys.readouterr().out
    assert main(["compare", saved(old), saved(results(case("other", tritonops=1)))]) == 2


def test_compare_across_devices_on_request_and_never_silently(saved, capsys):
    paths = [saved(results(case("a", tritonops=1), device=name)) for name in ("One", "Two")]
    assert main(["compare", *paths, "--across-devices"]) == 0
    assert "OLD is One, and NEW is Two" in capsys.readouterr().out


def test_compare_of_untimed_runs_sees_a_new_spill(saved):
    old, new = case("a"), case("a")
    new.plan.kernels[0].spill_bytes = 8
    paths = [saved(results(one, timed=False)) for one in (old, new)]
    assert (main(["compare", *paths]), main(["compare", *paths[::-1]])) == (1, 0)


def test_the_file_has_the_documented_top_level(saved):
    with open(saved(results(case("a")))) as file:
        document = json.load(file)
    assert list(document) == [
        "version",
        "timed",
        "device",
        "started",
        "versions",
        "commit",
        "earlier_runs",
        "superseded",
        "cases",
    ]


@pytest.mark.parametrize("ours", [{}, {"dependent launch": "on"}])
def test_flashinfers_column_says_who_used_dependent_launch(ours):
    run = replace(results(case("a", tritonops=10, flashinfer=9)), versions=ours)
    [header] = [header for header in tables.cases(run).headers if "FlashInfer" in header]
    assert ("alone uses dependent launch" in header) == (not ours)


@pytest.mark.parametrize("command", [["--untimed"], ["--untimed", "--resume"], ["report", "OTHER", "OTHER"]])
def test_timings_that_a_command_would_not_replace_stop_it(saved, tmp_path, capsys, command):
    other = saved(results(case("a", tritonops=20), device="Another GPU"))
    storage.save(results(case("a", tritonops=10)), kept := tmp_path / "results.json")
    before = kept.read_bytes()
    assert main([other if word == "OTHER" else word for word in command] + ["--out", str(tmp_path)]) == 2
    assert "Pretend GPU" in capsys.readouterr().err and kept.read_bytes() == before


def test_a_merge_keeps_the_timings_that_its_folder_holds(saved, tmp_path):
    parts = [saved(results(case(name, tritonops=20))) for name in "ab"]
    storage.save(results(case("c", tritonops=10)), tmp_path / "results.json")
    assert main(["report", *parts, "--out", str(tmp_path)]) == 0
    assert [each.name for each in storage.load(tmp_path).cases] == ["a", "b", "c"]
