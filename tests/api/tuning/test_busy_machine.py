"""What becomes of disturbed times, under a made-up load that starts and stops."""

import copy
import json
import math
import zlib
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cli import summaries
from metaschedule.cli.export import export
from metaschedule.cost_model.measuring.measure import Measurer
from support import made_up
from support.load import LONGEST_CLEAN, true_seconds
from support.stored import add, doubling, final, trial

SMALL = "matmul(m=24, n=40, k=16)"


class Learner:
    """A user's model, which notes what it is taught."""

    def __init__(self):
        self.times = []

    def predict(self, candidates):
        return [3e-4 + zlib.crc32(str(each.decisions).encode()) * 1e-14 for each in candidates]

    def update(self, records):
        self.times += [record.seconds for record in records]


def true_time(schedule):
    return true_seconds(ms.build(schedule))


def stored(path):
    return [(r.seconds, r.retimed, r.disturbed) for r in ms.load_records(path)]


def test_measure_marks_times_and_says_so_once(load, caplog):
    schedule = ms.Schedule(SMALL)
    assert ms.measure([schedule]) == [("ok", true_time(schedule), "", False)] and not caplog.text
    load.start()
    assert [each.disturbed for each in ms.measure([schedule] * 3)] == [True] * 3
    assert caplog.text.count("marked as disturbed") == 1


def test_a_load_in_the_middle_of_a_search_leaves_no_trace(load, tmp_path):
    def switch(history):
        load.start() if 2 <= len(history) < 7 else load.stop()

    model = Learner()
    result = ms.tune(SMALL, 8, cost_model=model, database=tmp_path / "a.db", on_trial=switch)
    times = [true_time(record.schedule) for record in result.history]
    assert [each[::2] for each in stored(tmp_path / "a.db")] == [(each, False) for each in times]
    assert result.seconds == min(times) and sorted(model.times) == sorted(times)
    assert "disturbed" not in str(result)
    assert f"fastest trial's {min(times) * 1e6:.2f} µs was the luckiest" in str(result)
    assert "luckiest" not in str(replace(result, seconds=min(times) / 2))


def test_a_finished_search_keeps_its_winner_and_its_times(load, tmp_path):
    path = tmp_path / "a.db"
    first, before = ms.tune(SMALL, 4, "random", database=path), path.read_bytes()
    load.start()
    again = ms.tune(SMALL, 4, "random", database=path)
    assert (again.best.id, again.seconds, again.disturbed) == (first.best.id, first.seconds, False)
    assert path.read_bytes() == before
    times, longer = stored(path), ms.tune(SMALL, 6, "random", database=path)
    assert (longer.best.id, longer.seconds) == (first.best.id, first.seconds)
    assert stored(path)[:4] == times and longer.disturbed_trials == 2
    assert ms.best_kernel(SMALL, path).fingerprint == first.kernel.fingerprint


def test_a_search_under_a_lasting_load_is_marked_and_a_calm_run_mends_it(
    load, tmp_path, caplog, capsys
):
    path, model = tmp_path / "a.db", Learner()
    load.start()
    busy = ms.tune(SMALL, 4, cost_model=model, database=path)
    summary = summaries.summary(busy)
    assert (summary["disturbed"], summary["disturbed_trials"], model.times) == (True, 4, [])
    assert "true time is probably shorter" in str(busy) and "disturbed 4 of the trials" in str(busy)
    assert ms.best_kernel(SMALL, path).fingerprint == busy.kernel.fingerprint
    assert "4 trials whose times other work disturbed" in caplog.text
    export(path, tmp_path / "kernels")
    assert "(disturbed)" in capsys.readouterr().out
    page = ms.write_report(path, tmp_path / "a.html", "cold").read_text()
    assert "disturbed the times of 4 trials" in page and "no trial for" in page
    load.stop()
    calm = ms.tune(SMALL, 4, cost_model=model, database=path)
    times = [true_time(record.schedule) for record in calm.history]
    assert (calm.new_trials, calm.disturbed_trials, calm.seconds) == (0, 0, min(times))
    assert calm.best.id != busy.best.id and sorted(model.times) == sorted(times)
    assert ms.best_kernel(SMALL, path).fingerprint == calm.kernel.fingerprint


def test_disturbed_finalists_decide_nothing(load, tmp_path):
    def switch(history):
        if len(history) == 6:
            load.start()

    result = ms.tune(SMALL, 6, "random", database=tmp_path / "a.db", on_trial=switch)
    assert result.seconds == min(true_time(record.schedule) for record in result.history)
    assert all(retimed is None for _, retimed, _ in stored(tmp_path / "a.db"))
    assert "from its trial alone" in str(result)


def test_a_models_tasks_are_mended_before_their_search_goes_on(load, tmp_path):
    tasks, path = [SMALL, "softmax(m=8, n=24)"], tmp_path / "a.db"
    load.start()
    busy = ms.tune_tasks(tasks, 4, "random", database=path)
    assert busy.disturbed and "true total is probably shorter" in str(busy)
    load.stop()
    marked = []

    def note(history):
        marked.append([record.disturbed for record in history])

    calm = ms.tune_tasks(tasks, 5, "random", database=path, on_trial=note)
    assert marked == [[True] * 4, [False] * 5] and calm.seconds < 2 * LONGEST_CLEAN


def test_collect_takes_disturbed_times_again(load, tmp_path):
    path = tmp_path / "a.db"
    load.start()
    ms.collect(SMALL, path, 4, workers=1)
    assert all(record.disturbed for record in ms.load_records(path))
    load.stop()
    assert ms.collect(SMALL, path, 4, workers=1) == 0
    assert stored(path) == [(true_time(r.schedule), None, False) for r in ms.load_records(path)]


def test_disturbed_times_keep_their_marks_in_files_and_train_no_model(tmp_path):
    clean = made_up.records(made_up.samples("matmul(m=24, n=40, k=56)", 12))
    records = clean + [replace(r, seconds=5 * r.seconds, disturbed=True) for r in clean]
    ms.save_records(tmp_path / "a.json", records)
    ms.Database(tmp_path / "a.db").add(*records)
    schedules = [record.schedule for record in clean]
    wanted = ms.CostModel.fit(clean, made_up.TARGET).predict(schedules)
    for name in ("a.json", "a.db"):
        loaded = ms.load_records(tmp_path / name)
        assert [record.disturbed for record in loaded] == [False] * 12 + [True] * 12
        model = ms.CostModel.fit(loaded, made_up.TARGET)
        np.testing.assert_array_equal(model.predict(schedules), wanted)
        model.update(loaded)
        assert [r.seconds for r in model.records] == [r.seconds for r in clean]


def test_a_disturbed_time_wins_only_if_it_is_clearly_shorter_and_overwrites_no_clean_one(tmp_path):
    store, workload = ms.Database(tmp_path / "a.db"), doubling("double")
    (winner,) = add(store, workload, [1.0])
    final(store, [winner], {winner: 1.0})
    for seconds, best in ((0.9, 1), (0.5, 3)):
        store.add(marked := replace(trial(workload, seconds), disturbed=True))
        assert store.history(workload, winner.target).best.id == best
    store.save_corrected(replace(marked, seconds=0.2, disturbed=False))  # by another run
    store.save_corrected(replace(marked, seconds=0.4))
    assert stored(store.path)[-1] == (0.2, None, False)


def play(env, seed):
    env.reset(seed=seed)
    rng, done = np.random.default_rng(seed), False
    while not done:
        _, reward, done, _, info = env.step(rng.integers(32))
    return reward, info


def test_the_hybrid_reward_neither_pays_nor_remembers_a_disturbed_time(load, tmp_path):
    model = Learner()
    env = gym.make("MetaSchedule-v0", workload=SMALL, cost_model=model, database=tmp_path / "a.db")
    load.start()
    for _ in range(9):  # more than are all measured
        info = play(env, 0)[1]
        assert env.unwrapped.outcome.seconds == info["predicted_seconds"]
        assert info["disturbed"] == (info["measured_seconds"] > LONGEST_CLEAN)
    assert not model.times and env.unwrapped.best.disturbed
    load.stop()
    paid = [play(env, 0)[1]["measured_seconds"] for _ in range(20)]
    true = true_time(env.unwrapped.schedule)
    assert paid[10:] == [true] * 10 and all(each == true or math.isnan(each) for each in paid)
    assert env.unwrapped.best.seconds == true and model.times == [true]
    assert stored(tmp_path / "a.db") == [(true, None, False)]


def test_the_measured_reward_prefers_a_clean_time_and_mends_its_best(load, tmp_path):
    env = gym.make("MetaSchedule-v0", workload=SMALL, reward="measure", database=tmp_path / "a.db")
    clean = play(env, 0)[0]
    load.start()
    assert play(env, 0)[0] == clean
    times = []
    for seed in (1, 2, 3):
        assert play(env, seed)[1]["disturbed"] and not env.unwrapped.best.disturbed
        times.append(true_time(env.unwrapped.schedule))
    model = Learner()
    other = gym.make(
        "MetaSchedule-v0", workload=SMALL, cost_model=model, database=tmp_path / "a.db"
    )
    play(other, 0)
    load.stop()
    times += [play(env, 0)[1]["measured_seconds"] for _ in range(3)]
    assert env.unwrapped.best.seconds == min(times) and model.times == times[-1:]
    assert set(times) <= {record.seconds for record in env.unwrapped.cost_model.records}


@pytest.mark.parametrize("workload", ["train", SMALL])
@pytest.mark.parametrize("count", [1, 8])
def test_the_hybrid_reward_measures_about_a_tenth(monkeypatch, workload, count):
    monkeypatch.setattr(Measurer, "measure", lambda *_: ms.Measurement("ok", 3e-4))
    envs = gym.make_vec("MetaSchedule-v0", count, workload=workload, cost_model=Learner())
    envs.reset(seed=0)
    rng, episodes = np.random.default_rng(0), 0
    for wanted in (100, 250):
        while episodes < wanted:
            episodes += envs.step(rng.integers(32, size=count))[2].sum()
        assert 0.08 * episodes <= envs.get_attr("measurements")[0] <= 8 + 0.1 * episodes


def test_the_tasks_environment_pays_nothing_for_the_end_of_a_load(load, tmp_path):
    options = {"tasks": [SMALL], "trials": 3, "reward": "measure", "agent": "random"}
    env = gym.make("MetaScheduleTasks-v0", database=tmp_path / "a.db", **options).unwrapped
    load.start()
    assert env.reset(seed=0)[1]["disturbed"]
    load.stop()
    first = true_time(env.best[0].schedule)
    _, reward, _, _, info = env.step(0)
    assert not info["disturbed"] and reward == pytest.approx(1 - info["measured_seconds"] / first)
    assert copy.deepcopy(env).best[0].seconds == info["measured_seconds"]
    assert env.reset(seed=0)[1]["measured_seconds"] == first
    assert [each[2] for each in stored(tmp_path / "a.db")] == [False] * 2


def figures(board):
    return [(run.trials, run.trace, run.seconds) for runs in board.runs.values() for run in runs]


def test_a_disturbed_comparison_is_marked_and_its_runs_are_made_again(load, tmp_path):
    compare = partial(ms.compare, ["random"], SMALL, 3, seeds=2)
    calm = compare(folder=tmp_path / "calm")
    load.start()
    assert figures(compare(folder=tmp_path / "calm")) == figures(calm)
    more = compare(folder=tmp_path / "calm", seeds=3)
    assert figures(more)[:2] == figures(calm) and more.disturbed == 1
    busy = compare(folder=tmp_path / "busy")
    assert "random (disturbed)" in str(busy) and "disturbed 2 of the 2 runs" in str(busy)
    assert json.loads((tmp_path / "busy/results.json").read_text())["disturbed"] == 2
    assert (tmp_path / "busy/results.csv").read_text().count(",True") == 2
    load.stop()
    mended = compare(folder=tmp_path / "busy")
    assert figures(mended) == figures(calm) and "disturbed" not in str(mended)


def test_a_comparison_makes_up_for_a_load_that_ends_before_it_does(load):
    def switch(done, total):
        load.start() if done == 1 else load.stop()

    agents = ["random"], [SMALL, "softmax(m=8, n=24)"]
    board = ms.compare(*agents, 2, seeds=2, on_progress=switch)
    assert not board.disturbed
    assert all(max(*trials, seconds) < LONGEST_CLEAN for trials, _, seconds in figures(board))
