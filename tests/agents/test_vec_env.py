import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import metaschedule as ms
from metaschedule.agents import make_vec_env

SETTINGS = {"workload": ["GMM:0", "SFM:0", "C2D:0"], "target": "x86-avx2", "reward": "model"}


@pytest.mark.parametrize("limit", [None, 11])
def test_it_steps_as_a_dummy_vec_env_of_monitored_environments(limit):
    settings = SETTINGS | {"max_episode_steps": limit}
    ours = make_vec_env(5, seed=3, **settings)
    theirs = DummyVecEnv([lambda: Monitor(gym.make("MetaSchedule-v0", **settings))] * 5)
    theirs.seed(3)
    for each in (ours, theirs):
        each.set_options([{"workload": "NRM:0"}, {}, {}, {}, {}])
    np.testing.assert_equal(ours.reset(), dict(theirs.reset()))
    cuts = []
    for actions in np.random.default_rng(0).integers(32, size=(60, 5)):
        np.testing.assert_equal(ours.env_method("action_masks"), theirs.env_method("action_masks"))
        observations, rewards, done, infos = ours.step(actions)
        expected = theirs.step(actions)
        np.testing.assert_equal((observations, done), (dict(expected[0]), expected[2]))
        np.testing.assert_allclose(rewards, expected[1], rtol=1e-6)
        for n in np.flatnonzero(done):
            one, other = infos[n].pop("episode"), expected[3][n].pop("episode")
            assert (round(one["r"], 6), one["l"]) == (other["r"], other["l"])
            cuts.append(infos[n]["TimeLimit.truncated"])
        np.testing.assert_equal((infos, ours.reset_infos), (expected[3], theirs.reset_infos))
    assert set(cuts) == {False, bool(limit)}


@pytest.mark.parametrize("algorithm", [MaskablePPO, PPO])
def test_stock_learners_take_it_and_a_seed_repeats(algorithm):
    def rewards(seed):
        envs = make_vec_env(4, max_episode_steps=12, **SETTINGS)
        model = algorithm("MultiInputPolicy", envs, n_steps=32, n_epochs=1, seed=seed)
        return [each["r"] for each in model.learn(256).ep_info_buffer]

    assert rewards(0) == rewards(0) != rewards(1)


@pytest.mark.filterwarnings("error")
def test_evaluation_finds_the_masks_and_the_statistics():
    envs = make_vec_env(2, **SETTINGS)
    assert envs.has_attr("action_masks") and not envs.has_attr("nothing")
    assert 0 < evaluate_policy(MaskablePPO("MultiInputPolicy", envs), envs, 4)[0] < 1


@pytest.mark.parametrize("bad", [{"num_envs": 0}, {"seed": -1}, {"autoreset_mode": "NextStep"}])
def test_a_bad_argument_is_refused(bad):
    with pytest.raises(ms.InputError, match=next(iter(bad))):
        make_vec_env(**SETTINGS | bad)


def test_only_calling_it_needs_torch():
    script = "import sys; sys.modules['torch'] = None; import metaschedule.agents as a;"
    done = subprocess.run([sys.executable, "-c", f"{script} a.make_vec_env()"], capture_output=True)
    assert b"InputError" in done.stderr and b"metaschedule-gym[rl]" in done.stderr
