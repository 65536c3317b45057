import copy
import math
import pickle
import warnings
import zlib
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import Measurer
from support import assert_right, faults

ID, SMALL = "MetaSchedule-v0", "matmul(m=48, n=40, k=56)"
FROZEN = {"target": "x86-avx2", "reward": "model"}


def finish(env, rng):
    """Plays on at random. Returns the rewards and the last info."""
    rewards, done = [], False
    while not done:
        action = rng.choice(np.flatnonzero(env.unwrapped.action_masks()))
        observation, reward, done, truncated, info = env.step(action)
        assert observation in env.observation_space and not truncated and not info["masked"]
        rewards.append(reward)
    return rewards, info


def play(env, seed, **options):
    env.reset(seed=seed, options=options)
    return finish(env, np.random.default_rng(seed))


@pytest.mark.parametrize(
    "options",
    [
        {},
        FROZEN | {"workload": "suite"},
        {"workload": SMALL, "reward": "measure", "rules": "legacy"},
    ],
)
def test_both_checkers_pass_with_no_warning(options):
    from stable_baselines3.common import env_checker

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(ID, **options).unwrapped)
        env_checker.check_env(gym.make(ID, **options))


@pytest.mark.parametrize("rules", ["default", "legacy"])
def test_the_models_reward_is_the_formula_and_repeats(rules):
    env = gym.make(ID, workload="suite", rules=rules, **FROZEN)
    names = set()
    for seed in range(25):
        (*early, reward), info = play(env, seed)
        limit = env.unwrapped.target.roofline_seconds(env.unwrapped.workload)
        names.add(env.unwrapped.workload.name)
        assert not any(early) and math.isnan(info["measured_seconds"])
        if info["status"] == "ok":
            assert reward == max(0.01, 1 + math.log2(limit / info["predicted_seconds"]) / 12)
        else:
            assert (rules, info["status"], reward) == ("legacy", "rejected", 0)
        assert play(env, seed)[0][-1] == reward
    assert len(names) > 8 and env.unwrapped.measurements == 0


def test_measured_rewards(tmp_path):
    env = gym.make(ID, workload=SMALL, reward="measure", database=tmp_path / "a.db")
    limit = ms.target("cpu").roofline_seconds(ms.workload(SMALL))
    times = []
    for seed in (0, 1, 1, 2):
        rewards, info = play(env, seed)
        times.append(info["measured_seconds"])
        assert rewards[-1] == max(0.01, 1 + math.log2(limit / times[-1]) / 12)
    assert env.unwrapped.measurements == 4 and env.unwrapped.best.seconds == min(times)
    assert_right(env.unwrapped.best.schedule)
    assert ms.build(env.unwrapped.best).schedule.trace == env.unwrapped.best.schedule.trace
    records = ms.Database(tmp_path / "a.db").records(ms.workload(SMALL), ms.target("cpu"))
    assert [record.seconds for record in records] == times
    env.close()


def test_hybrid_measures_some_episodes_and_refits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gym.make(ID, workload=SMALL)
    measured = [not math.isnan(play(env, seed)[1]["measured_seconds"]) for seed in range(150)]
    assert measured[0] and any(measured[50:])
    assert 8 < env.unwrapped.measurements < 50
    assert env.unwrapped.cost_model.refits > 0 and env.unwrapped.best.measured
    assert not list(tmp_path.iterdir())
    assert not gym.make(ID, workload=SMALL).unwrapped.cost_model.records
    env.close()


def test_hybrid_measures_what_the_model_is_unsure_of(monkeypatch):
    monkeypatch.setattr(Measurer, "measure", lambda *_: ms.Measurement("ok", 1.0))

    class Unsure:
        """It expects about the same of all, and doubts those with no unrolling."""

        def predict(self, candidates):
            return [1 + zlib.crc32(str(each.decisions).encode()) % 97 / 999 for each in candidates]

        def predict_with_uncertainty(self, candidates):
            doubts = [0.5 if each.decisions["C.unroll"] == 1 else 0.01 for each in candidates]
            return self.predict(candidates), doubts

    env, counts = gym.make(ID, cost_model=Unsure()).unwrapped, Counter()
    for seed in range(400):
        play(env, seed)
        counts[env.outcome.decisions["C.unroll"] == 1] += seed >= 20 and env.outcome.measured
    assert counts[True] > 10 and counts[False] < 3


def test_a_failure_earns_nothing_and_is_never_the_best(faulty_worker):
    def crash(draft):
        draft.schedule["C"].split(draft.schedule["C"].fuse(), faults.CRASHES)

    env = gym.make(ID, workload=SMALL, reward="measure", rules=[crash])
    rewards, info = play(env, 0)
    assert (rewards, info["status"], env.unwrapped.best) == ([0], "crash", None)


def test_masked_actions_are_spread_evenly_and_flagged():
    env = gym.make(ID, **FROZEN).unwrapped
    _, info = env.reset(seed=0)
    assert info["action_mask"].dtype == np.int8
    while env.decision:
        legal = len(env.decision.choices)
        assert env.action_masks().sum() == legal > 1
        infos = [env.fork().step(action)[-1] for action in range(env.action_space.n)]
        assert [info["masked"] for info in infos] == (~env.action_masks()).tolist()
        counts = Counter(info["action"] for info in infos)
        assert set(counts) == set(range(legal)) and max(counts.values()) - min(counts.values()) <= 1
        env.step(0)


def test_a_wide_decision_takes_several_steps_and_reaches_every_choice():
    def wide(draft):
        draft.schedule["C"].split("i", (yield ms.Decision("wide", "tile", range(1, 66))))

    env = gym.make(ID, workload=SMALL, rules=[wide], **FROZEN).unwrapped
    env.reset()

    def leaves(env):
        if env.decision is None:
            return [env.outcome.decisions["wide"]]
        forks = [env.fork() for _ in env.decision.choices]
        return [leaf for n, fork in enumerate(forks) if fork.step(n) for leaf in leaves(fork)]

    assert leaves(env) == list(range(1, 66))


def test_an_episode_with_nothing_to_decide_has_one_step():
    env = gym.make(ID, workload="elementwise(shape=1, ops=relu)", **FROZEN)
    rewards, info = play(env, 0)
    assert len(rewards) == 1 and rewards[0] > 0 and info["status"] == "ok"


@pytest.mark.parametrize(
    "clone", [lambda e: e.fork(), copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
def test_a_fork_goes_the_same_way_or_its_own(clone):
    env = gym.make(ID, workload="C2D:0", **FROZEN).unwrapped
    env.reset(seed=0)
    env.step(1), env.step(0)
    twin, other = clone(env), clone(env)
    finish(other, np.random.default_rng(5))
    assert data_equivalence(env.step(1), twin.step(1), exact=True)
    assert finish(env, np.random.default_rng(1))[0] == finish(twin, np.random.default_rng(1))[0]
    assert env.schedule.trace == twin.schedule.trace != other.schedule.trace


def test_each_choice_has_its_row():
    from metaschedule.envs.observation import CHOICE_COLUMNS

    env = gym.make(ID, **FROZEN).unwrapped
    observation, _ = env.reset(seed=0)
    while env.decision.kind != "vector":
        observation, *_ = env.step(len(env.decision.choices) - 1)
    columns = dict(zip(CHOICE_COLUMNS, observation["choices"].reshape(32, -1).T, strict=True))
    sizes = np.array(env.decision.choices)
    np.testing.assert_array_equal(columns["legal"], env.action_masks())
    np.testing.assert_allclose(columns["value"][: len(sizes)], np.log2(1 + sizes) / 12, rtol=1e-6)
    np.testing.assert_allclose(columns["registers"][: len(sizes)], sizes / 8 / 16)
    assert env.fork().step(0)[0]["schedule"].tolist() != env.step(1)[0]["schedule"].tolist()


def test_rendering():
    text, picture = (gym.make(ID, render_mode=mode, **FROZEN) for mode in ("ansi", "rgb_array"))
    text.reset(seed=0), picture.reset(seed=0)
    assert "for k in range(512):" in text.render() and text.unwrapped.decision.name in text.render()
    first = picture.render()
    play(text, 0), play(picture, 0)
    assert "predicted" in text.render() and "vectorize" in text.render()
    assert first.dtype == np.uint8 and first.shape == picture.render().shape == (720, 960, 3)
    assert (first != picture.render()).any()


@pytest.mark.parametrize("reward", ["model", "measure"])
@pytest.mark.parametrize("mode", ["sync", "async", None])
def test_gymnasiums_vector_environments(mode, reward):
    envs = gym.make_vec(ID, 2, mode, workload=SMALL, reward=reward)
    _, info = envs.reset(seed=0)
    envs.action_space.seed(0)
    finished = 0
    while finished < 4:
        _, rewards, done, _, info = envs.step(envs.action_space.sample(tuple(info["action_mask"])))
        if done.any():
            assert (rewards[done] > 0).all() and set(info["status"][done]) == {"ok"}
            assert np.isfinite(info["measured_seconds"][done]).all() == (reward == "measure")
        finished += done.sum()
    envs.close()


@pytest.mark.parametrize("kind", ["DummyVecEnv", "SubprocVecEnv"])
def test_stable_baselines_trains_on_measured_rewards(kind):
    import stable_baselines3 as sb3
    from stable_baselines3.common import env_util, vec_env

    options = {"workload": SMALL, "reward": "measure"}
    envs = env_util.make_vec_env(
        f"metaschedule:{ID}", 2, env_kwargs=options, vec_env_cls=getattr(vec_env, kind)
    )
    model = sb3.PPO("MultiInputPolicy", envs, n_steps=32, batch_size=32, n_epochs=1).learn(64)
    assert min(envs.get_attr("measurements")) >= 2
    assert all(episode["r"] > 0 for episode in model.ep_info_buffer)
    envs.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": "nope(m=1)"}, "unknown operator"),
        ({"workload": "tests"}, "unknown dataset"),
        ({"workload": []}, "empty"),
        ({"workload": "matmul(m=500000, n=500000, k=8)"}, "too large for memory"),
        ({"target": "gpu"}, "unknown target"),
        ({"reward": "fast"}, "unknown reward"),
        ({"rules": "new"}, "unknown rule set"),
        ({"cost_model": "no/such/file"}, "cannot load the cost model"),
        ({"cost_model": 3}, "cost_model must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ms.InputError, match=message):
        gym.make(ID, **options)


def test_bad_steps_leave_the_episode_as_it_was():
    env = gym.make(ID, **FROZEN).unwrapped
    with pytest.raises(ms.Error, match=r"call reset\(\) before step"):
        env.step(0)
    env.reset(options={"workload": "NRM:0"})
    pending = env.decision.name
    for action in (-1, 32, 0.5, "0", None, [0, 1]):
        with pytest.raises(ms.InputError, match="from 0 to 31"):
            env.step(action)
    with pytest.raises(ms.InputError, match="unknown option"):
        env.reset(options={"shape": 3})
    assert (env.decision.name, env.workload.name) == (pending, "NRM:0")
    finish(env, np.random.default_rng(0))
    with pytest.raises(ms.Error, match="the episode has ended"):
        env.step(0)
