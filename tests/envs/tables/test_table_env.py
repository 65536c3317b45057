"""`MetaScheduleTable-v0`, single and vector."""

import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import metaschedule as ms
from metaschedule.envs.base import EpisodeError
from metaschedule.envs.table_vector_env import TableVectorEnv
from support import tables
from support.tables import ID, env_of, episodes, random_episode

TWO = ["layer-norm", "conv2d-legacy"]


def described(value):
    """With the type of every array, in a form that NumPy compares, taking NaN to equal NaN."""
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    if isinstance(value, tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return [described(each) for each in value]
    return [value, str(getattr(value, "dtype", type(value)))]


@pytest.mark.parametrize("settings", [{}, {"noise": True, "mask_in_observation": True}])
def test_gymnasium_accepts_it(settings):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env := env_of(TWO, **settings))
    assert not env.spec.nondeterministic


@pytest.mark.parametrize("hints", [True, False])
def test_an_unreduced_table_plays_as_the_live_environment_does(hints, tiny_table):
    live = gym.make(
        "MetaSchedule-v0", workload=tables.WORKLOAD, target=tables.ONE_CORE, rules=[tables.tiles],
        reward="model", hints=hints,
    ).unwrapped  # fmt: skip
    env = env_of(tiny_table, hints=hints)
    assert (env.observation_space, env.action_space) == (live.observation_space, live.action_space)
    for actions in np.random.default_rng(0).choice([0, 1, 2, 7, 31], (40, 3)):
        np.testing.assert_equal(env.reset()[0], live.reset()[0])
        for action in actions:
            assert repr(env.decision) == repr(live.decision)
            (ours, _, done, _, info), (theirs, _, ended, _, wanted) = (
                each.step(action) for each in (env, live)
            )
            np.testing.assert_equal([ours, done], [theirs, ended])
            for key in wanted.keys() - {"measured_seconds", "predicted_seconds"}:
                np.testing.assert_equal(info[key], wanted[key])
            if done:
                break
        assert info["predicted_seconds"] == pytest.approx(wanted["predicted_seconds"], rel=1e-3)
        assert env.candidate.decisions == live.outcome.decisions


def test_the_reward_the_regret_and_the_clock_follow_from_the_times(tiny_table):
    env = env_of(table := ms.Table.load(tiny_table))
    (_, failed), *working = [(results[-1][1], results[-1][4]) for _, results in episodes(env)]
    assert (failed["status"], failed["regret"], failed["clock"]) == ("rejected", np.inf, 0)
    times = np.array([info["measured_seconds"] for _, info in working])
    limit = tables.ONE_CORE.roofline_seconds(table.workload)
    assert times.min() == table.optimum and len(times) == table.size
    assert [info["regret"] for _, info in working] == pytest.approx(times / times.min() - 1)
    assert [reward for reward, _ in working] == pytest.approx(1 + np.log2(limit / times) / 12)
    trials = np.diff([0, *(info["clock"] for _, info in working)])
    assert ((trials > 0.011) & (trials < 10)).all() and env.clock == pytest.approx(trials.sum())
    env.reset(seed=0)
    assert env.clock == 0


def test_noise_replays_the_recorded_timings_and_leaves_the_regret_true():
    env, calm = env_of("layer-norm", noise=True), env_of("layer-norm")
    seen, table = set(), env.table
    env.reset(seed=0)
    for each in [calm] + [env] * 40:
        done, _ = False, each.reset()
        while not done:
            _, reward, done, _, info = each.step(0)
        assert info["regret"] == table.seconds[0] / table.optimum - 1
        limit = table.roofline_seconds
        assert reward == pytest.approx(1 + np.log2(limit / info["measured_seconds"]) / 12)
        seen.add(info["measured_seconds"])
    assert seen == set(table.timings[: table.passes[0]]) and len(seen) > 1


@pytest.mark.parametrize(
    "settings",
    [{}, {"noise": True, "max_episode_steps": 7}, {"mask_in_observation": True, "hints": False}],
    ids=str,
)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_the_vector_form_steps_as_gymnasiums_own_does(mode, settings, tiny_table):
    settings = settings | {"task": [*TWO, tiny_table]}
    ours = gym.make_vec(ID, 5, autoreset_mode=mode, **settings)
    theirs = gym.make_vec(ID, 5, "sync", {"autoreset_mode": mode}, **settings)
    assert isinstance(ours, TableVectorEnv)

    def on_both(method, *given, **named):
        got, wanted = (getattr(e, method)(*given, **copy.deepcopy(named)) for e in (ours, theirs))
        np.testing.assert_equal(described(got), described(wanted))
        return got

    rng, endings = np.random.default_rng(0), 0
    on_both("reset", seed=3)
    for n, actions in enumerate(rng.integers(0, 32, (80, 5))):
        observations, _, terminated, truncated, _ = on_both("step", actions)
        assert observations in ours.observation_space
        endings += terminated.sum()
        mask = (terminated | truncated) * (mode == "Disabled") | (rng.random(5) < 0.02)
        if mask.any():
            seed, more = [(None, {}), (n, {"task": "tiny"})][n % 2]
            on_both("reset", seed=seed, options={"reset_mask": mask} | more)
    assert endings > 10 and ours.get_attr("clock") == theirs.get_attr("clock")


def test_tasks_are_taken_in_turn_or_by_name():
    env = env_of(TWO, order="cycle")
    assert [env.reset(seed=seed)[1]["task"] for seed in (0, None, None, 1)] == [
        *TWO,
        TWO[0],
        TWO[0],
    ]
    assert env.reset(options={"task": " Conv2D-Legacy"})[1]["task"] == TWO[1]
    assert list(gym.make_vec(ID, 2, task=TWO, order="cycle").reset(seed=0)[1]["task"]) == TWO


def test_copies_step_independently():
    env = env_of("layer-norm", noise=True)
    env.reset(seed=0)
    env.step(1)
    twins = [env.fork(), copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    wanted = env.step(1), random_episode(env, np.random.default_rng(0))
    for twin in twins:
        got = twin.step(1), random_episode(twin, np.random.default_rng(0))
        np.testing.assert_equal(got, wanted)


def test_it_shows_an_episode_and_takes_an_observation_of_your_own():
    count = gym.spaces.Discrete(33), lambda env: len(env.decision.choices) if env.decision else 0
    env = env_of("layer-norm", render_mode="ansi", observation=count)
    assert env.reset()[0] == env.action_masks().sum() and env.decision.name in env.render()
    random_episode(env, np.random.default_rng(0))
    assert "The optimum is" in env.render()
    envs = gym.make_vec(ID, 2, task="layer-norm", observation=count, render_mode="rgb_array")
    assert list(envs.reset()[0]) == [4, 4] and envs.render()[1].shape == (720, 960, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "nothing"}, "unknown task 'nothing'; expected one of: .*layer-norm"),
        ({"task": "missing.json.xz"}, "cannot load the table missing.json.xz: No such file"),
        ({"task": 3}, "a task is a table, its name or its path"),
        ({"task": []}, "no tasks"),
        ({"noise": "yes"}, "noise must be True or False"),
        ({"observation": "graph"}, "only the flat observation"),
        ({"order": "backwards"}, "unknown order"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    for make in (gym.make, gym.make_vec):
        with pytest.raises(ms.InputError, match=message):
            make(ID, **settings)


def test_bad_calls_are_named():
    env, envs = env_of("layer-norm"), gym.make_vec(ID, 2, task="layer-norm")
    for call in (lambda: env.step(0), lambda: envs.step([0, 0]), lambda: env.decision):
        with pytest.raises(EpisodeError, match="call reset"):
            call()
    with pytest.raises(ms.InputError, match="unknown task 'softmax'"):
        env.reset(options={"task": "softmax"})
    env.reset(), envs.reset()
    for call in (lambda: env.step(32), lambda: envs.step([0, -1]), lambda: envs.step([0.5, 0])):
        with pytest.raises(ms.InputError, match="from 0 to 31"):
            call()
    random_episode(env, np.random.default_rng(0))
    with pytest.raises(EpisodeError, match="has ended"):
        env.step(0)
