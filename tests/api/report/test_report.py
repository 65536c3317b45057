"""The report as a file, and its figures. test_report_page.py opens it in a browser."""

import math
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import matplotlib
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.common.formatting import duration
from metaschedule.report import page, predictions, summary
from metaschedule.report.roof import roof_of
from support import DATA, command, made_up
from support.stored import HOST, add, doubling, final, trial

A, B, C = (doubling(name, size) for size, name in enumerate("abc", 24))


@pytest.fixture
def store(tmp_path):
    return ms.Database(tmp_path / "a.db")


def section_of(store):
    (section,) = summary.sections(store.histories(), store.models())
    return section


def words(store, cost_model="cold"):
    path = ms.write_report(store.path, store.path.with_suffix(".html"), cost_model)
    return " ".join(path.read_text().split())


def test_the_command_writes_one_file_and_only_reads_the_database(tmp_path):
    shutil.copy(DATA / "tuned-1.sqlite", tmp_path / "old.db")
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:  # a measured peak would vary
        db.executescript("UPDATE targets SET key = 'far'; UPDATE records SET target = 'far'")
    before = (tmp_path / "old.db").read_bytes()
    done = command("report", "old.db", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("The report is report.html\n", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old.db", "report.html"]
    assert (tmp_path / "old.db").read_bytes() == before
    first = (tmp_path / "report.html").read_text()
    assert "10 trials on 1 target" in first and str(tmp_path) not in first
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):  # a user's own settings
        assert ms.write_report(tmp_path / "old.db", tmp_path / "report.html").read_text() == first


def test_no_command_waits_for_the_reports_libraries():
    script = (
        "import sys, metaschedule.cli.app; sys.exit(len({'matplotlib', 'jinja2'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_nothing_but_a_report_is_overwritten(store, tmp_path):
    (tmp_path / "mine.html").write_text("<!DOCTYPE html>\n<p>my thesis")
    (tmp_path / "link.html").symlink_to(store.path)
    report = ms.write_report(store.path, tmp_path / "report.html")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for message, arguments in [
        ("is the database itself", (store.path, store.path)),
        ("is the database itself", (store.path, tmp_path / "link.html")),
        ("exists, and is no report", (store.path, tmp_path / "mine.html")),
        ("it is not a file", (store.path, tmp_path)),
        ("there is no folder", (store.path, tmp_path / "missing/report.html")),
        ("output must be a path", (store.path, None)),
        ("there is no such file", (tmp_path / "missing.db", report)),
        ("not a database", (tmp_path / "mine.html", report)),
        ("cannot load the cost model", (store.path, report, tmp_path / "missing.json")),
        ("cost_model must be", (store.path, report, 7)),
    ]:
        with pytest.raises(ms.InputError, match=message):
            ms.write_report(*arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_models_curve_is_its_weighted_total_once_every_task_has_a_time(store):
    store.save_tasks("net", [(A, 2), (B, 10), (C, 1)])
    other = doubling("other", 99)
    for workload, outcome in [
        (A, 8.0), (B, "crash"), (other, 1.0), (A, 6.0), (B, 3.0), (C, "crash"), (A, 7.0), (B, 1.0),
        (A, 5.0), (B, 2.0),
    ]:  # fmt: skip
        add(store, workload, [outcome])
    model, rest = section_of(store).groups
    assert np.array(model.progress).T.tolist() == [[4, 42], [7, 22], [8, 20], [9, 20]]
    assert model.seconds == 20 and [row.task.workload for row in rest.rows] == [other]


@pytest.mark.parametrize("name", ["x86-avx2", "arm-neon", "cuda:sm_90"])
def test_another_machines_roof_is_its_targets_nominal_one(name):
    target = ms.target(name)
    roof, dense, long = (
        roof_of(target, "another machine"),
        ms.workload("matmul(4096, 4096, 4096)"),
        doubling("x", 10**8),
    )
    assert dense.flops / target.roofline_seconds(dense) == pytest.approx(
        roof.gflops["arithmetic"] * 1e9
    )
    assert long.nbytes / target.roofline_seconds(long) == pytest.approx(
        roof.gigabytes["memory"] * 1e9
    )


def test_this_machines_roof_is_its_measured_peak(store, monkeypatch):
    monkeypatch.setattr("metaschedule.report.roof.core_flops", lambda _: 500e9 / HOST.cores)
    dense = ms.workload("matmul(1000, 1000, 1000)")
    add(store, dense, [0.008])
    assert section_of(store).tasks[0].of_roof == pytest.approx(0.5)
    text = words(store)
    assert "peak is measured:</b> 500 GFLOP/s" in text and "raised" not in text


def test_no_kernel_passes_the_roof_and_only_the_parts_that_it_beat_are_raised(tmp_path):
    target, long, tiny = ms.target("x86-avx2"), doubling("long", 10**8), doubling("tiny")
    store = ms.Database(tmp_path / "a.db", machine=replace(target, cores=3))
    dense, speeds = ms.workload("matmul(4096, 4096, 4096)"), {long: 2, tiny: 5}
    for workload, speed in (speeds | {dense: 0.8}).items():
        add(store, workload, [target.roofline_seconds(workload) / speed], target)
    section = section_of(store)
    assert [task.of_roof for task in section.tasks] == pytest.approx([0.8, 1, 1])
    assert section.roof.raised_by == {"memory": 2, "call": 3}
    text = words(store)
    assert "The roof is nominal" in text and 'memory (<a href="#target1-2">task 2</a>)' in text
    assert "768 GFLOP/s and 240 GB/s" in text


def test_the_progress_charts_name_their_lines(store):
    store.save_tasks("net", [(A, 2)])
    add(store, A, [3e-6, "crash", 2e-6])
    for size in range(30, 38):
        add(store, doubling(f"loose{size}", size), [size * 2e-6, size * 1e-6])
    text = words(store)
    for label in ("total of the best trials so far", "final total, 4.00 µs", "failure"):
        assert f">{label}</text>" in text
    assert "2. <bdi>loose37</bdi></li>" in text and "<li>2 other workloads</li>" in text


def test_a_model_is_never_scored_on_what_it_has_learned(store, tmp_path):
    records = made_up.records(made_up.samples("matmul(m=96, n=80, k=64)", 14))
    assert len({record.trace for record in records}) == 14
    store.add(*records)
    model = ms.CostModel.fit(records[:8], made_up.TARGET)
    model.update(records[8:10])
    model.save(tmp_path / "model.json")
    scores = predictions.Predictor(model).scores(section_of(store))
    assert (scores.learned, len(model.records), model.refits) == (10, 2, 0)
    wanted = zip([r.seconds for r in records[10:]], model.predict(records[10:]), strict=True)
    assert sorted(point[1:] for point in scores.points) == sorted(wanted)
    assert "has learned from them: 10 trials" in words(store, tmp_path / "model.json")
    assert "is for GPUs" in words(store, ms.CostModel("cuda:sm_80"))


def test_the_scores_are_what_they_are_called():
    points = [(1, 1.0, 2.0), (1, 2.0, 8.0), (1, 3.0, 1.0), (2, 5.0, 5.0), (2, 10.0, 5.0)]
    scores = predictions.Scores(points)
    assert (scores.error, scores.bias, scores.pairwise_accuracy) == pytest.approx((2, 1, 1.5 / 4))
    assert predictions.Scores(points[2:4]).pairwise_accuracy is None


def test_what_is_costly_is_sampled_and_the_page_says_so(store, monkeypatch):
    monkeypatch.setattr(predictions, "SAMPLE", 10)
    monkeypatch.setattr(page, "CHARTED", 1)
    one = trial(A, 1.0)
    store.add(*(replace(one, seconds=2 + math.sin(n)) for n in range(1000)))
    add(store, B, [0.5, 0.6])
    scores = predictions.Predictor("cold").scores(section_of(store))
    assert sorted(point.task for point in scores.points) == [1] * 8 + [2] * 2
    text = words(store)
    assert "sample of 10 of the 1,002 timed" in text and "thinned to 200" in text
    assert "Only the first 1 tasks" in text and text.count("The best time goes") == 1
    assert text.count("<use") < 250


def test_namesakes_are_kept_apart_and_unsteady_timings_are_pointed_out(store):
    history = add(store, A, [1.0])
    for count in (2, 3):
        store.save_tasks("net", [(A, count)])
    final(store, history, {history[0]: 1.5})
    assert [group.seconds for group in section_of(store).groups] == [3.0, 4.5]
    text = words(store)
    assert "version 1" in text and "version 2" in text and "took 1.50 times as long" in text


def test_databases_with_little_in_them(store):
    assert "no trials yet" in words(store)
    store.save_tasks("net", [(A, 1), (B, 1)])
    assert "<bdi>net</bdi>, 2 tasks" in words(store)
    add(store, A, ["crash"])
    text = words(store)
    assert "2 of 2 tasks have no working kernel" in text and "<svg" not in text
    store.add(replace(trial(A, 1e-15), trace="{"))
    add(store, B, [1e15])
    text = words(store)
    assert "no longer replays: <bdi>cannot read the trace" in text
    assert "1 could not be replayed" in text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(9.996e-4, "1.00 ms"), (9.994e-4, "999 µs"), (9.996e-6, "10.0 µs"), (1234.0, "1,234 s")],
)
def test_a_time_has_three_digits(seconds, text):
    assert duration(seconds) == text
