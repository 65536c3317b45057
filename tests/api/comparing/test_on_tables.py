"""`compare` on tables."""

import json
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from msgspec.structs import replace

import metaschedule as ms
from metaschedule.agents import AGENTS, Guidance, Policy, make_vec_env
from metaschedule.comparing import entrants
from metaschedule.cost_model.measuring.measure import Measurer
from metaschedule.envs.tables import space as table_space
from metaschedule.envs.tables.names import as_tables
from metaschedule.envs.tables.space import TableSpace
from metaschedule.envs.tables.stand_ins import TableModel
from support import tables

HARD = "table:conv2d-legacy"


def test_every_agent_runs_with_no_rules_model_or_compiler(monkeypatch):
    for owner, name in (ms.CostModel, "predict"), (Measurer, "run"), (table_space, "_rebuilt"):
        monkeypatch.setattr(owner, name, None)
    board = ms.compare([*AGENTS, "evolution@cold"], [HARD, "table:layer-norm"], seeds=1)
    for table, runs in board.runs.items():
        for run in runs:
            assert (run.status, len(run.trials), run.times) == ("ok", 16, "table"), run.detail
            winner = TableSpace(table).replay(json.loads(run.trace))
            assert run.seconds == min(run.trials) == table.seconds[winner._leaf]
            assert run.queries <= 256 and 0.011 * 16 < run.wall_seconds < 30


@pytest.mark.parametrize(("task", "hints"), [("conv2d-legacy", False), ("matmul", True)])
def test_random_search_scores_0_and_the_optimum_1(task, hints):
    class Oracle:
        def propose(self, search):
            node = table.leaf_nodes[table.seconds.argmin()]
            yield search.space.replay(table.path(node)[0])

    (table,) = as_tables(task)
    board = ms.compare(["random", Oracle], table, trials=8, seeds=300, hints=hints)
    score, ratios = board.score("random"), [e.seconds / table.optimum for e in board.runs[table]]
    assert abs(score.mean) < score.high - score.low < 0.3
    assert board.regret("random").mean == pytest.approx(np.exp(np.log(ratios[::2]).mean()) - 1)
    assert (board.score("Oracle"), board.regret("Oracle")) == ((1, 1, 1), (0, 0, 0))
    curve = [each.mean for each in board.curve("random")]
    assert curve == sorted(curve, reverse=True) and curve[0] > curve[7]


def test_guided_agents_beat_random_search_on_a_hard_task():
    board = ms.compare(["random", "evolution"], HARD, seeds=10)
    assert board.score("evolution").low > board.score("random").high


def test_the_result_does_not_depend_on_the_processors_instructions(tmp_path):
    from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__

    simd = " ".join(name for name in __cpu_dispatch__ if __cpu_features__[name])
    plain = {
        "NPY_DISABLE_CPU_FEATURES": simd,
        "OPENBLAS_CORETYPE": "Nehalem",
        "PYTHONHASHSEED": "7",
    }
    command = [sys.executable, "-m", "metaschedule", "compare", " Table : Conv2D-legacy", "--noise"]
    done = subprocess.run(
        [*command, "--seeds", "2"], cwd=tmp_path, env=os.environ | plain, capture_output=True
    )
    board = ms.compare(list(AGENTS), HARD, seeds=2, noise=True, folder=tmp_path / "here")
    assert done.stdout.decode() == f"{board}\n", done.stderr
    for name in ("results.csv", "results.json"):
        assert (tmp_path / "here" / name).read_text() == (
            tmp_path / "comparison" / name
        ).read_text()


def test_noise_misleads_the_agent_and_not_the_judge():
    seen = []

    class Repeater:
        def propose(self, search):
            for _ in range(16):
                yield search.space.build(lambda decision: decision.choices[0])
                seen.append(search.history[-1].seconds)

    ((table, (run,)),) = ms.compare([Repeater], HARD, seeds=1, noise=True).runs.items()
    assert set(seen) == set(table.timings[: table.passes[0]]) and len(set(seen)) > 1
    assert run.trials == [table.seconds[0]] * 16


def test_it_resumes_after_an_interruption(tmp_path, monkeypatch):
    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ms.compare(["random"], HARD, seeds=5, folder=tmp_path, on_progress=interrupt)
    whole, run, made = str(ms.compare(["random"], HARD, seeds=5)), entrants.run, []
    monkeypatch.setattr(entrants, "run", lambda *given: made.append(1) or run(*given))
    assert str(ms.compare(["random"], HARD, seeds=5, folder=tmp_path)) == whole and len(made) == 2
    with pytest.raises(ms.InputError, match="differ in noise"):
        ms.compare(["random"], HARD, folder=tmp_path, noise=True)


def test_failures_of_schedules_and_of_agents_are_counted(tiny_table):
    class Stranger:
        def propose(self, search):
            yield ms.Space(search.space.workload, search.space.target).sample(search.rng)

    class Peeker:
        def propose(self, search):
            for _ in range(20):
                tables.random_episode(tables.env_of(tiny_table), search.rng)
            yield from search.fresh_samples()

    board = ms.compare([Stranger, Peeker, *AGENTS], f"table:{tiny_table}", seeds=1)
    ((table, (stranger, peeker, *runs)),) = board.runs.items()
    assert "the table tiny lacks a schedule" in stranger.detail and peeker.status == "overspent"
    assert [run.seconds for run in runs] == [table.optimum] * len(AGENTS)
    assert board.score("Stranger") is None and "1 overspent" in str(board)


def test_a_changed_schedule_does_not_get_its_candidates_time():
    space = TableSpace(*as_tables("conv2d-legacy"))
    candidate = space.sample(np.random.default_rng(0))
    stage = candidate.schedule["pad"]
    assert space.leaf_of(candidate) == candidate._leaf
    stage.pragma(stage.loops[-1], "auto_unroll_max_step", 3)
    with pytest.raises(ms.InputError, match="its decisions make another schedule"):
        space.leaf_of(candidate)


def test_a_cost_model_of_your_own_reads_the_schedules():
    entrant = ms.Entrant("evolution", ms.CostModel.pretrained())
    ((run,),) = ms.compare([entrant], HARD, trials=8, queries=16, seeds=1).runs.values()
    assert (run.status, run.queries) == ("ok", 16), run.detail


def test_the_tables_model_is_a_gaussian_process_on_the_held_predictions():
    space, rng = TableSpace(*as_tables("conv2d-legacy")), np.random.default_rng(0)
    model, samples = TableModel(space, "pretrained"), space.samples(rng, 30)
    prior, errors = model.predict(samples), rng.normal(size=10)
    times = zip(samples, prior[:10] * np.exp(errors), strict=False)
    model.update([each.record(ms.Measurement("ok", seconds), "") for each, seconds in times])
    differ = [[len({name for name, _ in a.key ^ b.key}) for b in samples[:10]] for a in samples]
    kernel = 0.25 + 0.09 * 0.75 ** np.array(differ)
    wanted = kernel @ np.linalg.solve(kernel[:10] + 0.0025 * np.eye(10), errors)
    assert model.predict(samples) == pytest.approx(prior * np.exp(wanted), rel=1e-5)


@pytest.mark.parametrize("hints", [True, False])
def test_the_shipped_policy_plays_a_table_as_it_plays_the_environment(hints):
    env, policy = tables.env_of("matmul", hints=hints), Policy.pretrained()
    (observation, _), done = env.reset(), False
    while not done:
        observation, _, done, _, _ = env.step(policy.act(observation))
    space, first = TableSpace(env.table, hints), env.candidate.asked[0].name
    avoiding = Guidance(avoid={first: env.answers[first]})
    likeliest, other = policy.play_many(space, [Guidance(), avoiding])
    assert likeliest.decisions == env.answers and other.decisions[first] != env.answers[first]
    assert policy.play(space, keep=other.decisions).decisions == other.decisions
    ((run,),) = ms.compare([policy.act], env.table, 1, seeds=1, hints=hints).runs.values()
    assert json.loads(run.trace) == env.answers


def test_a_stable_baselines3_model_trains_and_competes():
    from sb3_contrib import MaskablePPO

    envs = make_vec_env(4, seed=0, task="layer-norm")
    model = MaskablePPO("MultiInputPolicy", envs, n_steps=16, n_epochs=1, seed=0).learn(64)
    assert len(model.ep_info_buffer) >= 4
    assert model.observation_space == gym.make("MetaSchedule-v0").observation_space
    ((run,),) = ms.compare({"mine": model}, HARD, trials=4, queries=8, seeds=1).runs.values()
    assert (run.status, len(run.trials)) == ("ok", 4), run.detail


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ("table:nothing", {}, "unknown task 'nothing'"),
        ([HARD, "SFM:0"], {}, "cannot share"),
        (HARD, {"rules": "legacy"}, "leave out rules"),
        (HARD, {"reward": "model"}, "leave out reward"),
        ("SFM:0", {"noise": True}, "needs tables"),
    ],
)
def test_bad_arguments_are_named(given, settings, message):
    with pytest.raises(ms.InputError, match=message):
        ms.compare(["random"], given, **settings)


@pytest.mark.parametrize("names", [("table", "Table"), ("hard", "my table")])
def test_each_table_keeps_its_own_results_whatever_its_name(names, tmp_path):
    shipped = as_tables(["layer-norm", "matmul"])
    own = [ms.Table(replace(e._stored, name=n)) for e, n in zip(shipped, names, strict=True)]
    board = ms.compare(["random"], own, trials=2, seeds=1, folder=tmp_path)
    saved = json.loads((tmp_path / "results.json").read_text())
    assert len(saved["regrets"]["random"]) == 5 and board.regret("random", task="hard") is None
    env = pickle.loads(pickle.dumps(tables.env_of(own)))
    for given, (table, (run,)) in zip(own, board.runs.items(), strict=True):
        regret = board.regret("random", task=table.name).mean
        assert regret == pytest.approx(run.seconds / given.optimum - 1, rel=1e-3)
        for task in (given, table.name):
            assert env.reset(options={"task": task})[1]["task"] == table.name
            assert env.table.digest == given.digest
    with pytest.raises(ms.InputError, match="not one of this environment's tables"):
        tables.env_of(own[0]).reset(options={"task": own[1]})


def test_there_is_no_score_once_random_search_is_sure_of_the_optimum():
    (table,) = as_tables("layer-norm")
    assert table.random_regret(1000) == 0 < table.random_regret(16)
    entrant = ms.Entrant(SimpleNamespace(propose=lambda search: search.fresh_samples(count=1)))
    assert ms.compare({"once": entrant}, table, trials=1000, seeds=1).score("once") is None
