"""Relaxed trials stay out of every run, kernel and export that has not asked for them."""

import json
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import metaschedule as ms
from metaschedule.agents import Search
from metaschedule.cli.app import app
from metaschedule.cli.summaries import summary
from metaschedule.cost_model.records.record import Measurement
from metaschedule.envs.space.candidate import Candidate
from metaschedule.tuning.finalists import winner_of
from support.onnx_models import Model
from support.stored import HOST, trial

CONV = ms.workload("conv2d(h=8, w=8, ci=4, co=4)").with_constants("W")


def by_hand(tile=2):
    s = ms.Schedule(CONV)
    s.winograd("conv", tile)
    return s


def relaxed_trial(seconds, rules, tile=2):
    return ms.Record(CONV, HOST, by_hand(tile).trace.to_json(), "ok", seconds, rules=rules)


@pytest.fixture
def store(tmp_path):
    return ms.Database(tmp_path / "a.db")


def is_relaxed(store, **options):
    return ms.best_kernel(CONV, store.path, **options).schedule.trace.is_relaxed


def test_a_trial_is_judged_by_its_trace_however_that_is_spelled():
    record = relaxed_trial(1.0, "default")
    for spelling in ("winograd", "Wino Grad", "\\u0077inograd"):
        again = replace(record, trace=record.trace.replace("winograd", spelling))
        assert again.is_relaxed and again.schedule.trace.is_relaxed
    x = ms.placeholder(4, name="X")
    named = ms.Workload([x], ms.compute(4, lambda i: x[i] + 1, "winograd"))
    assert not replace(trial(named, 1.0), rules="relaxed").is_relaxed


def test_other_rules_neither_resume_from_nor_learn_from_nor_pick_a_relaxed_trial(store):
    store.add(relaxed_trial(1e-9, "default"), relaxed_trial(1e-9, "relaxed", 4))
    model = ms.CostModel()
    result = ms.tune(CONV, 2, "random", database=store.path, cost_model=model)
    assert (len(result.history), result.new_trials) == (2, 2) and not result.relaxed
    assert 'rules="relaxed"' in str(result) and summary(result)["could_relax"]
    tasks = ms.tune_tasks([CONV], 2, "random", rules="legacy", database=store.path)
    assert len(tasks.history) == 2 and "algorithm for 1 of the tasks" in str(tasks)
    with gym.make("MetaSchedule-v0", workload=CONV, database=store.path, cost_model=model) as env:
        env.reset(seed=0)
        while not env.step(0)[2]:
            pass
    assert len(model.records) > 2 and not any(each.is_relaxed for each in model.records)
    assert not is_relaxed(store) and is_relaxed(store, relaxed=True)


def test_a_relaxed_search_tries_each_algorithm_whatever_the_model_says_and_resumes(store):
    class Prejudiced:
        def predict(self, candidates):
            return [1 + 99 * each.schedule.trace.is_relaxed for each in candidates]

    options = {
        "rules": "relaxed",
        "database": store.path,
        "cost_model": Prejudiced(),
        "queries": 20,
    }
    ms.tune(CONV, 2, **options)
    result = ms.tune(CONV, 5, **options)
    algorithms = {each.decisions["conv.algorithm"] for each in result.history}
    assert algorithms == {"direct", "F(2x2,3x3)", "F(4x4,3x3)"} and result.new_trials == 3
    assert not result.failures and not result.could_relax and "hint" not in str(result)
    assert ms.best_kernel(CONV, store.path).fingerprint == result.kernel.fingerprint


def test_a_direct_trial_of_relaxed_rules_is_a_parent_and_is_not_measured_again():
    rng = np.random.default_rng(0)
    direct = ms.Space(CONV, rules="relaxed").replay({"conv.algorithm": "direct"}, rng)
    earlier = [ms.Record.of(direct, Measurement("ok", 1.0), "relaxed")]
    search = Search(ms.Space(CONV), ms.CostModel(), 2, None, 0, earlier)
    ((parent, _),) = search.fastest(1)
    assert parent.schedule.trace == direct.schedule.trace and not search.is_new(parent)


def test_no_hint_is_given_where_nothing_can_be_relaxed():
    result = ms.tune("matmul(m=8, n=8, k=8)", 1, "random")
    assert not result.could_relax and "relaxed" not in str(result)


def test_an_agent_cannot_bring_its_own_relaxed_schedule():
    agent = SimpleNamespace(propose=lambda search: [Candidate(by_hand(), HOST)])
    with pytest.raises(ms.InputError, match="uses a relaxed primitive"):
        ms.tune(CONV, 1, agent)


def test_a_relaxed_winner_leaves_the_other_rules_their_own(store, caplog):
    exact = [trial(CONV, 2.0, 2), trial(CONV, 2.1, 3)]
    relaxed = [relaxed_trial(1.0, "relaxed"), relaxed_trial(1.1, "relaxed", 4)]
    store.add(*exact, *relaxed)
    machines = SimpleNamespace(check=lambda _: Measurement("ok"))

    def winner(history, *times):
        machines.compare = lambda *_: [Measurement("ok", each) for each in times]
        return winner_of(history, machines, store, beaten=store.beaten(history))

    assert winner(exact, 2.3, 2.2) is exact[1]
    assert winner(exact + relaxed, 1.3, 1.2) is relaxed[1]
    assert winner(exact) is exact[1] and winner(exact + relaxed) is relaxed[1]  # with no timing
    assert ms.best_kernel(CONV, store.path).schedule.trace.to_json() == exact[1].trace
    assert "has a relaxed kernel that is 1.83 times as fast" in caplog.text
    assert (
        ms.best_kernel(CONV, store.path, relaxed=True).schedule.trace.to_json() == relaxed[1].trace
    )


def test_kernels_are_relaxed_if_asked_or_if_only_relaxed_rules_made_trials(store, tmp_path):
    def exported(*options):
        arguments = ["export", str(store.path), "--output", str(tmp_path), *options]
        return CliRunner().invoke(app, arguments).output

    store.add(relaxed_trial(1.0, "relaxed"))
    assert is_relaxed(store) and "(relaxed)" in exported()
    with pytest.raises(ms.InputError, match="has only relaxed kernels"):
        is_relaxed(store, relaxed=False)
    with pytest.raises(ms.InputError, match="relaxed must be True or False"):
        is_relaxed(store, relaxed="no")
    store.add(trial(CONV, 2.0))
    assert not is_relaxed(store) and ".{o,h}" in exported() and "(relaxed)" not in exported()
    assert "(relaxed)" in exported("--relaxed")


def test_a_search_under_other_rules_gets_its_winner_though_it_adds_no_trial(store):
    store.add(relaxed_trial(1e-9, "relaxed"), replace(trial(CONV, 2.0), rules="relaxed"))
    assert is_relaxed(store)
    result = ms.tune(CONV, 1, database=store.path)
    assert result.new_trials == 0 and not result.relaxed
    assert not is_relaxed(store) and is_relaxed(store, relaxed=True)


def test_an_exported_model_says_how_many_of_its_steps_are_relaxed(store, tmp_path):
    m = Model()
    path = m.save(m.Conv(m.input(1, 4, 6, 6), m.weight(4, 4, 3, 3)), tmp_path)
    (task,) = ms.tasks_from_onnx(path)
    s = ms.Schedule(task.workload)
    s.winograd("conv", 2)
    store.add(ms.Record(task.workload, HOST, s.trace.to_json(), "ok", 1.0, rules="relaxed"))
    arguments = ["export", str(path), "--database", str(store.path), "--output", str(tmp_path)]
    assert "1 step (1 relaxed)" in CliRunner().invoke(app, arguments).output


def test_the_report_marks_a_relaxed_winner_and_keeps_its_roof(store, tmp_path):
    from metaschedule.report.summary import sections

    store.add(relaxed_trial(1e-10, "relaxed"), trial(CONV, 2.0))
    (section,) = sections(store.histories(), [])
    assert section.tasks[0].of_roof > 1 and not section.roof.raised_by
    assert "it is relaxed" in ms.write_report(store.path, tmp_path / "a.html").read_text()


def test_compare_and_the_command_line_take_the_name(tmp_path):
    larger = ms.workload("conv2d(h=28, w=28, ci=64, co=64)").with_constants("W")
    board = ms.compare(
        ["greedy"], larger, 3, seeds=1, reward="model", rules="relaxed", folder=tmp_path
    )
    assert "winograd" in board.runs[larger][0].trace
    arguments = ["tune", "conv2d(h=8, w=8, ci=4, co=4)", "--rules", "relaxed", "--trials", "3"]
    printed = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert (printed["trials"], printed["could_relax"], printed["failures"]) == (3, False, {})
