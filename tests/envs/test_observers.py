"""The mask in the observation, and a user's own observation and reward."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Text
from gymnasium.utils.env_checker import check_env

import metaschedule as ms
from metaschedule.agents import make_vec_env

ID = "MetaSchedule-v0"
FROZEN = {"workload": ["GMM:0", "SFM:0"], "target": "x86-avx2", "reward": "model"}
ROW = Box(0, 1, (34,), np.float32), lambda env: env.flat_observation()["decision"]
NAME = Text(99, min_length=0, charset=[*map(chr, range(128))]), lambda env: env.workload.name
OBSERVATIONS = {
    "flat": "flat",
    "row": ROW,
    "name": NAME,
    "graph": "graph",
    "text": "text",
    "nested": (Dict(row=ROW[0], name=NAME[0]), lambda e: {"row": ROW[1](e), "name": NAME[1](e)}),
}


def speed(outcome):
    return outcome.workload.flops / outcome.seconds


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_vector_environment_observes_as_gymnasiums_own_does(name, masked):
    settings = FROZEN | {"observation": OBSERVATIONS[name], "mask_in_observation": masked}
    check_env(gym.make(ID, **settings).unwrapped, skip_render_check=True)
    settings |= {"reward_function": speed}
    ours = gym.make_vec(ID, 3, autoreset_mode="SameStep", **settings)
    theirs = gym.make_vec(ID, 3, "sync", {"autoreset_mode": "SameStep"}, **settings)
    assert ours.observation_space == theirs.observation_space
    np.testing.assert_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    for actions in np.random.default_rng(0).integers(32, size=(20, 3)):
        got, expected = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal(*[list(e[4].pop("final_obs", ())) for e in (got, expected)])
        np.testing.assert_equal(got, expected)
        assert got[0] in ours.observation_space
        if masked:
            assert got[0]["action_mask"].dtype == bool
            np.testing.assert_equal(got[0]["action_mask"], got[4]["action_mask"])


def test_with_the_mask_every_info_has_the_same_keys_and_types():
    env = gym.make(ID, mask_in_observation=True, **FROZEN)
    infos = [env.reset(seed=0)[1]]
    while infos[-1]["status"] == "running":
        infos.append(env.step(0)[4])
    assert len({tuple((key, type(e)) for key, e in info.items()) for info in infos}) == 1
    assert infos[-1]["predicted_seconds"] == env.unwrapped.outcome.seconds


@pytest.mark.parametrize(("name", "masked"), [("graph", False), ("text", False), ("text", True)])
def test_gymnasiums_processes_observe_the_same_through_shared_memory(name, masked):
    settings = FROZEN | {"observation": name, "mask_in_observation": masked, "rules": "open"}
    ours = gym.make_vec(ID, 2, **settings)
    with closing(gym.make_vec(ID, 2, "async", **settings)) as theirs:
        np.testing.assert_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
        for actions in np.random.default_rng(0).integers(6, size=(20, 2)):
            np.testing.assert_equal(ours.step(actions)[:4], got := theirs.step(actions)[:4])
            assert got[0] in theirs.observation_space


def test_a_vec_env_takes_an_array_and_a_reward():
    envs = make_vec_env(2, seed=0, observation=ROW, reward_function=speed, **FROZEN)
    assert envs.reset().shape == (2, 34)
    while not (step := envs.step(np.zeros(2, int)))[2][0]:
        assert step[1][0] == 0
    assert step[1][0] == speed(envs.envs[0].outcome) > 1e6
    assert step[3][0]["terminal_observation"].shape == (34,)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"observation": "pixels"}, "unknown observation 'pixels'"),
        ({"observation": ROW[1]}, "a pair of a Gymnasium space"),
        ({"observation": (ROW[0], lambda env: [1, 2])}, "does not fit its space"),
        ({"observation": (Dict(action_mask=ROW[0]), len), "mask_in_observation": True}, "adds"),
        ({"mask_in_observation": "False"}, "must be True or False"),
        ({"reward": speed}, "as reward_function"),
        ({"reward_function": "speed"}, "must be a function"),
        ({"reward_function": lambda outcome: None}, "finite number, got None"),
    ],
)
def test_bad_input_is_refused(bad, message):
    with pytest.raises(ms.InputError, match=message):
        envs = gym.make_vec(ID, 2, **FROZEN | bad)
        envs.reset(seed=0)
        for _ in range(30):
            envs.step([0, 0])
