"""The schedule so far, and the dense reward that follows it."""

import copy

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents import make_vec_env
from metaschedule.envs.reward import reward_of
from metaschedule.envs.space.draft import Rejected
from metaschedule.envs.space.neutral import completed

ID, FROZEN = "MetaSchedule-v0", {"target": "x86-avx2", "reward": "model"}
SMALL = "matmul(m=24, n=40, k=36)"
SPACES = [("x86-avx2", "default"), ("x86-avx2", "legacy"), ("cuda:sm_90", "default")]


def make(**settings):
    return gym.make(ID, **FROZEN | settings).unwrapped


def steps(env, seed):
    """Plays random legal actions, and yields each step's reward."""
    (_, info), rng, done = env.reset(seed=seed), np.random.default_rng(seed), False
    while not done:
        _, reward, done, _, info = env.step(rng.integers(info["action_mask"].sum()))
        yield reward


def splits(draft):
    """Applies each answer at once."""
    stage = draft.schedule["C"]
    for loop in ("i", "j"):
        if factor := (
            yield ms.Decision(loop, "tile", (4, 0, 2), neutral=4 if loop == "j" else None)
        ):
            stage.split(loop, factor)


def running_sum():
    """A workload whose rules run in Python."""
    x, state = ms.placeholder((32, 256), name="X"), ms.placeholder((32, 256), name="S")
    first = ms.compute((1, 256), lambda t, i: x[0, i], "first")
    update = ms.compute((32, 256), lambda t, i: state[t - 1, i] + x[t, i], "update")
    return ms.Workload([x], [ms.scan(first, update, state)])


def test_it_runs_at_every_step():
    env, rng = make(workload=SMALL, target="cpu"), np.random.default_rng(0)
    a, b = rng.random((24, 36), "float32"), rng.random((36, 40), "float32")
    for _ in steps(env, 1):
        np.testing.assert_allclose(ms.build(env.partial)(a, b), a @ b, rtol=1e-4)
    assert env.partial.trace == env.schedule.trace


@pytest.mark.parametrize(("target", "rules"), SPACES)
def test_each_first_answer_shows_at_once(target, rules):
    env, shown = make(workload="GMM:3", target=target, rules=rules, render_mode="ansi"), set()
    with pytest.raises(gym.error.ResetNeeded):
        env.partial  # noqa: B018
    env.reset()
    for action in range(len(env.decision.choices)):
        (twin := env.fork()).step(action)
        shown.add(str(twin.partial))
        assert str(twin.partial) in twin.render()
    assert len(shown) == len(env.decision.choices)


def test_compiled_code_completes_a_schedule_as_python_does():
    env = make(workload="suite", order="cycle")
    for seed, workload in enumerate(env.workloads):
        env.workloads = [workload]
        for _ in steps(env, seed):
            expected, _ = completed(env.episode.space, env.episode.answers)
            assert env.episode.candidate.decisions == expected.decisions
            assert env.episode.candidate.described == expected.described


def test_a_decision_may_name_its_neutral_answer_and_the_partial_is_a_copy():
    env = make(workload=SMALL, rules=[splits])
    env.reset()
    expected = ms.Space(SMALL, "x86-avx2", [splits]).replay({"i": 0, "j": 4}).schedule
    env.partial["C"].split("k", 2)
    assert env.partial.trace == expected.trace


def test_a_rejected_completion_gives_way_to_a_legal_one():
    def picky(draft):
        yield ms.Decision("first", "tile", (1, 2))
        if (yield ms.Decision("second", "tile", (1, 2, 3), (1, 1, 0))) < 3:
            raise Rejected("too small")
        draft.schedule["C"].split("i", 3)

    env = make(workload=SMALL, rules=[picky], dense=True)
    env.reset()
    assert len(env.partial["C"].loops) == 4
    first, last = env.step(0)[1], env.step(0)[1]
    assert first > 0 and first + last == 0 and env.outcome.status == "rejected"


def test_an_incremental_rule_set_shows_its_draft_and_runs_once():
    runs = []
    rules = ms.rules.RuleSet([runs.append, splits], (), incremental=True)
    env = make(workload=SMALL, rules=rules, dense=True)
    env.reset()
    assert len(env.partial["C"].loops) == 3
    assert env.step(0)[1] > 0 and len(env.partial["C"].loops) == 4
    assert len(runs) == 1


@pytest.mark.parametrize(("target", "rules"), [*SPACES, ("x86-avx2", "open")])
def test_each_step_pays_the_change_in_the_predicted_reward(target, rules):
    settings = {"workload": ["CBR:0", "SFM:0", "GMM:0"], "target": target, "rules": rules}
    dense, sparse = make(dense=True, **settings), make(**settings)
    for seed in range(3):
        total = 0
        for reward in steps(dense, seed):
            total += reward
            if dense.episode.candidate.rejection is None:
                (seconds,) = dense.cost_model.predict([dense.partial])
                limit = dense.target.roofline_seconds(dense.workload)
                assert total == pytest.approx(reward_of(limit, seconds), abs=1e-6)
        assert total == pytest.approx(sum(steps(sparse, seed)), abs=1e-15)


@pytest.mark.parametrize("mode", ["hybrid", "measure"])
def test_the_sum_is_the_measured_reward(mode):
    env = make(workload=SMALL, target="cpu", reward=mode, dense=True)
    rewards = list(steps(env, 0))
    env.close()
    assert rewards[0] > 0 and env.outcome.measured and env.measurements == 1
    assert sum(rewards) == pytest.approx(env.outcome.reward, abs=1e-15)


@pytest.mark.parametrize("rules", ["default", "legacy"])
def test_an_unchanged_schedule_is_not_predicted_and_a_step_is_one_batch(rules):
    class Counting:
        def predict(self, candidates):
            batches.append(len(candidates))
            return [1e-3] * len(candidates)

    batches, settings = [], {"workload": "GMM:3", "rules": rules, "dense": True}
    envs = gym.make_vec(ID, 3, cost_model=Counting(), **FROZEN | settings)
    envs.reset(seed=0)
    envs.step([0, 0, 0])
    envs.step([0, 1, 2])
    assert batches == [3, 2]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("more", [{}, {"reward_function": lambda outcome: -outcome.seconds}])
def test_a_vector_environment_pays_as_single_ones_do(mode, more):
    settings = FROZEN | more | {"workload": ["C2D:0", "SFM:0", running_sum()], "dense": True}
    ours = gym.make_vec(ID, 4, autoreset_mode=mode, threads=2, **settings)
    theirs = gym.make_vec(ID, 4, "sync", {"autoreset_mode": mode}, **settings)
    ours.reset(seed=0), theirs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(32, size=(30, 4)):
        np.testing.assert_equal(ours.step(actions)[:4], theirs.step(actions)[:4])


def test_a_copy_goes_on_paying_and_a_vec_env_sums_the_steps():
    env = make(workload="C2D:0", dense=True)
    env.reset()
    env.step(1)
    for twin in (env.fork(), copy.deepcopy(env)):
        other = env.fork()
        assert [twin.step(1)[1] for _ in range(4)] == [other.step(1)[1] for _ in range(4)]
    envs = make_vec_env(1, workload="C2D:0", dense=True, **FROZEN)
    envs.reset()
    while not (step := envs.step(np.ones(1, int)))[2][0]:
        pass
    assert step[3][0]["episode"]["r"] == envs.envs[0].outcome.reward


def test_a_neutral_answer_must_be_a_choice():
    def rule(draft):
        yield ms.Decision("size", "tile", (1, 2), neutral=3)

    env = make(workload=SMALL, rules=[rule])
    env.reset()
    with pytest.raises(ms.InputError, match="neutral answer 3 is no choice"):
        env.partial  # noqa: B018


def test_an_open_schedule_that_a_gpu_could_not_launch_yet_is_a_rejected_outcome():
    env = gym.make(
        "MetaSchedule-v0", workload="matmul(m=2048, n=8, k=8)", target="cuda:sm_80", rules="open",
        reward="model", dense=True, reward_function=lambda outcome: outcome.status == "ok",
    ).unwrapped  # fmt: skip
    env.reset()
    answers = ["bind", "i", "threadIdx.x", "stop"]
    assert [env.step(env.decision.choices.index(e))[1] for e in answers] == [1, 0, -1, 0]
