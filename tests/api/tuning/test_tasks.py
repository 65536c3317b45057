"""Allocation is tested on predicted or made-up times, so that nothing depends on the machine."""

import json
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import metaschedule as ms
from metaschedule.agents import Evolution
from metaschedule.agents.allocation import COLUMNS, by_gain, columns, round_robin
from metaschedule.cli.options import dimensions
from metaschedule.cli.tune import is_file
from metaschedule.cost_model.measuring.machines import Local
from support import command, faults, random_inputs

ID, TARGET = "MetaScheduleTasks-v0", "x86-avx2"
DENSE, SOFTMAX, PRODUCT = "dense(m=24, n=40, k=56)", "softmax(m=8, n=40)", "matmul(m=8, n=8, k=8)"
UNEVEN = [("matmul(m=200, n=300, k=260)", 6), (PRODUCT, 1), (SOFTMAX, 1), (DENSE, 2)]


@pytest.fixture
def made_up(monkeypatch):
    """The analytic estimate stands in for the worker, on the same target everywhere."""

    def timed(schedule):
        return ms.Measurement("ok", float(ms.CostModel(TARGET).predict([schedule])[0]))

    monkeypatch.setattr(
        "metaschedule.cost_model.measuring.machines.as_target", lambda _: ms.target(TARGET)
    )
    monkeypatch.setattr(Local, "require_measurable", lambda *_: None)
    monkeypatch.setattr(Local, "measure", lambda _, candidate, rival: timed(candidate.schedule))
    monkeypatch.setattr(Local, "compare", lambda _, schedules, each: list(map(timed, schedules)))


def spent(result):
    return [len(each.history) for each in result.results]


def rows(draft):
    stage = draft.schedule[draft.schedule.stages[-1]]
    most = 2 if draft.schedule.workload == ms.workload(PRODUCT) else 200
    stage.split(stage.fuse(), (yield ms.Decision("rows", "tile", range(1, most + 1))))


def test_a_failing_task_is_reported_and_the_others_get_right_kernels(faulty_worker, tmp_path):
    class Spoils:
        def propose(self, search):
            schedule = ms.Schedule(search.space.workload)
            mark = faults.IS_WRONG if schedule.workload == ms.workload(SOFTMAX) else 1
            for each in (faults.DOES_NOT_COMPILE, mark):
                yield ms.Candidate(faults.marked(schedule, each), search.space.target, {"m": each})

    path = tmp_path / "a.db"
    result = ms.tune_tasks([(DENSE, 3), SOFTMAX], 20, Spoils(), database=path)
    dense, missing = result.results
    a, b, bias = random_inputs(dense.workload)
    np.testing.assert_allclose(dense.kernel(a, b, bias), np.maximum(a @ b + bias, 0), atol=1e-4)
    assert missing is None and result.seconds == math.inf
    assert "1 wrong_result" in result.failed[result.tasks[1]]
    assert "no kernel" in str(result) and f"{3e6 * dense.seconds:,.2f} µs, without" in str(result)
    assert len(ms.load_records(path)) == len(result.history) == 4
    assert [count for _, count in ms.Database(path).models()[0].tasks] == [3, 1]
    with pytest.raises(ms.MeasurementError, match=r"no task has a kernel.*wrong_result"):
        ms.tune_tasks([SOFTMAX], 20, Spoils())


def test_trials_go_to_the_time_and_one_model_learns_from_all(made_up):
    model = ms.CostModel(TARGET)
    result = ms.tune_tasks(UNEVEN, 64, cost_model=model, queries=130)
    even = ms.tune_tasks(UNEVEN, 64, queries=0, allocator=" Round_Robin")
    assert [r.workload for r in result.history[:4]] == [t.workload for t in result.tasks]
    assert sum(spent(result)) == len(model.records) == 64 and 64 < result.queries <= 130
    assert spent(result)[0] > 48 and spent(even)[0] - spent(even)[1] <= 4
    times = [count * each.seconds for (_, count), each in zip(UNEVEN, result.results, strict=True)]
    assert result.seconds == pytest.approx(sum(times))


def test_a_count_draws_trials_and_a_name_does_not(made_up):
    def run(counts, names):
        texts = [ms.workload(each).to_json() for each in (DENSE, "dense(m=40, n=24, k=56)")]
        workloads = map(ms.Workload.from_json, texts, names)
        return spent(ms.tune_tasks(list(zip(workloads, counts, strict=True)), 24, "random"))

    first = run((50, 1), "ab")
    assert first == run((50, 1), "ba") and first[0] > 18 and run((1, 50), "ab")[1] > 18


@pytest.mark.parametrize(
    ("column", "better"),
    [("share", 0.6), ("trials", 0.2), ("gain", 0.2), ("roofline", 0.1), ("peers", 0.5)],
)
def test_each_sign_of_promise_wins_the_round_unless_the_task_is_closed(column, better):
    observation = {"tasks": np.zeros(3 * len(COLUMNS))}
    task = columns(observation)
    for name, value in {
        "open": 1,
        "share": 0.3,
        "trials": 0.3,
        "roofline": 0.5,
        "peers": 1,
    }.items():
        task[name][:] = value
    task[column][1] = better
    assert by_gain(observation) == 1
    task["open"][1] = 0
    assert by_gain(observation) == round_robin(observation) == 0


def test_a_spent_space_drops_out_and_a_hopeless_task_is_given_up(made_up, monkeypatch):
    assert spent(ms.tune_tasks([(PRODUCT, 1000), DENSE], 20, "random", rules=[rows])) == [2, 18]
    measure, softmax = Local.measure, ms.workload(SOFTMAX)

    def spoiled(self, candidate, rival):
        is_spoiled = candidate.schedule.workload == softmax
        return ms.Measurement("crash") if is_spoiled else measure(self, candidate, rival)

    monkeypatch.setattr(Local, "measure", spoiled)
    assert len(ms.tune_tasks([SOFTMAX, DENSE], 2, "random").results[1].history) == 1
    assert len(ms.tune_tasks([SOFTMAX, DENSE], 80, "random", rules=[rows]).results[1].history) == 48


def test_searches_reach_their_last_phase_with_the_budget(made_up):
    history, finals = [], []

    class Watched(Evolution):
        def explore(self, search, this):
            finals.append((len(history[-1]), this.final))
            super().explore(search, this)

    ms.tune_tasks(UNEVEN, 128, Watched(), queries=0, on_trial=history.append)
    assert not any(final for trials, final in finals if trials < 80)
    assert {final for trials, final in finals if trials > 104} == {True}


def test_a_task_starts_from_the_best_of_a_similar_one_and_of_no_other(made_up):
    hints = {}

    class Watched(Evolution):
        def explore(self, search, this):
            hints[search.space.workload.name] = search.hints, [c.decisions for c, _ in this.best(9)]
            super().explore(search, this)

    twin = "dense(m=24, n=40, k=56, activation=None)"
    result = ms.tune_tasks([DENSE, twin, UNEVEN[0], SOFTMAX], 4, Watched())
    (hint,), (scored,) = hints.pop(twin)
    assert hint is result.history[0] and scored == hint.decisions
    assert list(hints.values()) == [([], [])] * 3


def test_an_agent_that_counts_its_trials_gets_the_whole_budget_and_sees_each_result(made_up):
    class Counts:
        def propose(self, search):
            for _, each in zip(range(search.trials_left), search.fresh_samples(), strict=False):
                yield each
                assert search.history[-1].decisions == each.decisions

    assert spent(ms.tune_tasks(UNEVEN, 32, Counts()))[0] > 20


def test_an_interrupted_run_resumes_and_its_trials_count(made_up, tmp_path):
    def interrupt(history):
        if len(history) == 7:
            raise KeyboardInterrupt

    options = {"agent": "random", "database": tmp_path / "a.db"}
    with pytest.raises(KeyboardInterrupt) as caught:
        ms.tune_tasks(UNEVEN, 12, on_trial=interrupt, **options)
    result = ms.tune_tasks(UNEVEN, 12, **options)
    assert [r.trace for r in result.history[:7]] == [r.trace for r in caught.value.history]
    assert result.new_trials == sum(each.new_trials for each in result.results) == 5
    assert ms.tune_tasks(UNEVEN, 12, **options).new_trials == 0
    with pytest.raises(ms.InputError, match="trials must be at least 13"):
        ms.tune_tasks([*UNEVEN, "norm(m=4, n=4)"], 12, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 3}, "4 tasks need at least 4 trials"),
        ({"allocator": "luck"}, "unknown allocator"),
        ({"rules": "mine"}, "unknown rule set"),
        ({"tasks": []}, "no tasks"),
        ({"tasks": [DENSE, "matmul(m=900000, n=900000, k=900000)"]}, "too large for memory"),
    ],
)
def test_bad_input_makes_no_file(tmp_path, options, message):
    with pytest.raises(ms.InputError, match=message):
        ms.tune_tasks(**{"tasks": UNEVEN, "database": tmp_path / "a.db"} | options)
    assert not list(tmp_path.iterdir())


def play(env, policy, seed=0):
    observation, first = env.reset(seed=seed)
    rewards, done = [], False
    while not done:
        observation, reward, done, _, info = env.step(policy(observation))
        assert observation in env.observation_space
        rewards.append(reward)
    return first, rewards, info


def test_the_rewards_add_up_to_the_fall_in_time_and_gain_beats_round_robin():
    env = gym.make(ID, tasks=UNEVEN, trials=48, target=TARGET, render_mode="ansi")
    first, rewards, last = play(env, by_gain)
    assert sum(rewards) == pytest.approx(1 - last["predicted_seconds"] / first["predicted_seconds"])
    assert min(rewards) >= 0 and (first["trials"], last["trials"]) == (4, 48)
    assert "measured_seconds" not in last and "predicted" in env.render()
    with pytest.raises(ms.Error, match="has ended"):
        env.step(0)
    assert play(env, by_gain)[1] == rewards
    gain, even = (sum(sum(play(env, p, s)[1]) for s in range(3)) for p in (by_gain, round_robin))
    assert gain > even


def test_a_spent_task_is_masked_and_its_turn_goes_to_another():
    env = gym.make(ID, tasks=[PRODUCT, DENSE], rules=[rows], trials=64, target=TARGET)
    env.reset(seed=0)
    assert env.step(0)[4]["action_mask"].tolist() == [0, 1]
    info = env.step(np.array(0))[4]
    assert (info["action"], info["masked"], info["trials"]) == (1, True, 11)
    for action in (2, -1, 0.5, "a"):
        with pytest.raises(ms.InputError, match="from 0 to 1"):
            env.step(action)
    with pytest.raises(ms.InputError, match="only measured times"):
        gym.make(ID, database="a.db")


def test_both_modes_pass_gymnasiums_checks_and_only_measurements_are_kept(tmp_path):
    check_env(gym.make(ID, render_mode="rgb_array").unwrapped)
    options = {"tasks": [PRODUCT], "trials": 3, "queries": 0, "database": tmp_path / "a.db"}
    env = gym.make(ID, reward="measure", **options)
    check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
    last = play(env, by_gain)[2]
    env.close()
    stored = {record.trace: record.seconds for record in ms.load_records(tmp_path / "a.db")}
    assert last["measured_seconds"] == stored[env.unwrapped.best[0].trace]


def test_stock_stable_baselines_trains_and_its_policy_allocates(made_up):
    import torch
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    env = gym.make(ID, tasks=UNEVEN, trials=12, agent="random", target=TARGET, cost_model="cold")
    PPO("MultiInputPolicy", env, n_steps=16, batch_size=16).learn(16)
    model = MaskablePPO("MultiInputPolicy", env, 1e-2, 128, 64, gamma=0.0, seed=0).learn(384)
    result = ms.tune_tasks(
        UNEVEN, 12, "random", allocator=lambda o: model.predict(o, deterministic=True)[0]
    )
    assert spent(result) == [9, 1, 1, 1]


def test_dimensions_as_people_type_them():
    typed = ["batch=1, sequence = 128", " a b=2 c=3,", "batch=1"]
    assert dimensions(typed) == {"batch": 1, "sequence": 128, "a b": 2, "c": 3}
    typed = ["a=1,024,b=1_024; c=1e3 'x:0'=08", '"d=2"', "e=\u201c3\u201d, 100=32,000"]
    sizes = {"a": 1024, "b": 1024, "c": 1000, "x:0": 8, "d": 2, "e": 3, "100": 32000}
    assert dimensions(typed) == sizes
    for text in ("a=3x3", "a=4k", "a=1.000", "a=0x10", "a=true", "a=", "a=1,24", "a=" + "9" * 5000):
        with pytest.raises(ms.InputError, match="--dim"):
            dimensions([text])
    for bad in (["batch"], ["batch=x"], ["=1"], ["a=1,b"], ["a=1.5"], ["a=1", "a=2"]):
        with pytest.raises(ms.InputError, match="--dim"):
            dimensions(bad)


def test_a_workload_stays_one_though_a_file_has_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GMM:0", DENSE):
        (tmp_path / name).touch()
    assert not any(map(is_file, ["GMM:0", DENSE, "matmul(m=8/2)", "softmax"]))
    assert all(map(is_file, [".", "a (1).Onnx", "~/net", "net.pb"]))


@pytest.fixture
def model_file(tmp_path):
    import onnx

    text = """<ir_version: 9, opset_import: ["": 17]>
        net (float[batch, 16] x, float[16, 16] w) => (float[batch, 16] y) {
            a = MatMul(x, w)  b = MatMul(a, w)  c = Softmax(b)
            y = Hardmax(c)
        }"""
    (tmp_path / "Net (1).ONNX").write_bytes(onnx.parser.parse_model(text).SerializeToString())
    return tmp_path / "Net (1).ONNX"


def test_the_command_tunes_a_model_and_keeps_the_trials_unasked(model_file, tmp_path):
    arguments = model_file.name, "--dim", "batch = 4", "--json"
    listed = json.loads(command("tasks", *arguments, cwd=tmp_path).stdout)
    assert list(tmp_path.iterdir()) == [model_file]
    run = command("tune", *arguments, "--trials=3", "--agent=random", cwd=tmp_path)
    summary = json.loads(run.stdout)
    assert run.stderr.index("Hardmax") < run.stderr.index("The trials go to")
    assert [e["op"] for e in summary["uncovered"]] == ["Hardmax"] and summary["coverage"] <= 1
    assert [t["count"] for t in summary["tasks"]] == [t["count"] for t in listed["tasks"]] == [2, 1]
    total = sum(task["count"] * task["seconds"] for task in summary["tasks"])
    assert summary["seconds"] == pytest.approx(total)
    assert len(ms.load_records(tmp_path / summary["database"])) == summary["trials"] == 3
    assert gym.make(ID, tasks=model_file, dims={"batch": 4}).action_space.n == 2


@pytest.mark.parametrize("name", ["notes", "models/none"])
def test_a_path_gets_an_error_about_the_file(tmp_path, name):
    (tmp_path / "notes").write_text("keep me")
    result = command("tune", name, cwd=tmp_path)
    assert result.returncode == 1 and name in result.stderr
    assert "workload" not in result.stderr and "operator" not in result.stderr
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("notes", "keep me")]
