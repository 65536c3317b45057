"""Files that an earlier release wrote. They are never rewritten: a new format gets new ones."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents import Policy
from metaschedule.comparing.saved_runs import load_runs
from metaschedule.envs.observation import SIZES
from metaschedule.tuning.finalists import winner_of
from support import DATA, assert_emulates, assert_right

TRACES = json.loads((DATA / "traces-1.json").read_text())


def test_an_archive_of_format_1_opens_whole():
    records = ms.load_records(DATA / "archive-1.json.xz")
    assert len(records) == 10
    assert sum(record.seconds for record in records) == pytest.approx(9.2188865e-05)
    assert_right(records[-1].schedule)


def test_a_finished_search_from_before_times_were_marked_keeps_its_winner(tmp_path):
    store = ms.Database(shutil.copy(DATA / "finished-1.sqlite", tmp_path))
    (history,) = store.histories()
    assert [record.is_clean for record in history.records] == [True] * 5
    only_checks = SimpleNamespace(check=lambda schedule: ms.Measurement("ok"))
    winner = winner_of(history.records, only_checks, store, beaten=store.beaten(history.records))
    assert (winner.id, winner.retimed) == (3, 1.2112634946618778e-06)
    assert store.path.read_bytes() == (DATA / "finished-1.sqlite").read_bytes()
    store.add(replace(winner, disturbed=True))
    assert [record.disturbed for record in store.everything()] == [False] * 5 + [True]


def test_a_comparisons_runs_from_before_times_were_marked_open_whole():
    runs = [(run.seconds, run.disturbed) for run in load_runs(DATA / "runs-1.json").values()]
    assert runs == [(1.1630048813857705e-06, False), (1.1697429849555314e-06, False)]


def test_a_fitted_model_of_format_1_knows_its_records():
    records = ms.load_records(DATA / "archive-1.json.xz")
    fitted = ms.CostModel.load(DATA / "fitted-model-1.json.xz")
    misses = [
        np.abs(np.log(model.predict([r.schedule for r in records]) / [r.seconds for r in records]))
        for model in (fitted, ms.CostModel(fitted.target))
    ]
    assert misses[0].mean() < misses[1].mean()


def test_a_policy_of_format_1_gives_the_same_logits():
    observation = {key: np.linspace(0.1, 1, size, dtype="float32") for key, size in SIZES.items()}
    logits = Policy.load(DATA / "policy-1.json").logits(observation)
    np.testing.assert_allclose(logits[:3], [-0.59154, -0.46106, -0.35498], atol=1e-4)


def test_a_workload_of_format_2_has_the_same_key_and_values():
    """Running sums by a scan, and the largest of each step's with its position, by a reducer."""
    workload = ms.Workload.from_json((DATA / "workload-2.json").read_text())
    assert workload.key == "cc8792ebb6fdc0ad346802f7ecf317bc"
    x = np.random.default_rng(0).integers(-9, 9, (6, 10)).astype("float32")
    sums = x.cumsum(0)
    for results in (workload.reference(x), ms.build(workload)(x)):
        for got, wanted in zip(results, (sums, sums.max(1), sums.argmax(1)), strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_of_format_1_replays_whole(name):
    """Between them, they have every primitive."""
    stored = TRACES[name]
    workload = ms.Workload.from_json(json.dumps(stored["workload"]))
    schedule = ms.Schedule.from_json(workload, json.dumps(stored["trace"]))
    assert workload.key == stored["key"]
    assert json.loads(schedule.trace.to_json()) == stored["trace"]
    if name == "intrinsic":
        given = stored["trace"]["steps"][-1][2][1]
        ms.TensorIntrinsic(ms.Workload.from_json(given["workload"]), given["code"], given["name"])
    (assert_emulates if "cuda" in stored["target"] else assert_right)(schedule)
