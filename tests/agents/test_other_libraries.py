"""TorchRL, RLlib and Minari, set up as the examples do it. `test_manual` runs those whole."""

import os
import runpy
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch

import metaschedule as ms
from support import ROOT

ID = "MetaSchedule-v0"
MASKED = {"workload": "validation", "reward": "model", "mask_in_observation": True}
pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None")  # Minari wants an author


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / name)))


def weights(*networks):
    return [each.detach().clone() for network in networks for each in network.parameters()]


def assert_all_moved(before, after):
    assert before and all(each.isfinite().all() for each in after)
    assert not any(torch.equal(*pair) for pair in zip(before, after, strict=True))


def test_torchrl_takes_gradient_steps_and_only_legal_actions():
    script = example("13_torchrl.py")
    torch.manual_seed(0)
    env = script.make_env("validation")
    env.set_seed(0)
    networks = script.make_networks(env)
    before = weights(*networks)
    (steps,) = script.train(env, *networks, updates=1)
    assert_all_moved(before, weights(*networks))
    assert steps["action_mask"].gather(1, steps["action"][:, None]).all()
    assert steps["action_mask"].float().mean() < 0.5
    ended = steps["next", "done"]
    assert ended.sum() > 50 and torch.equal(steps["next", "reward"] > 0, ended)


@pytest.mark.parametrize("categorical", [False, True])
def test_torchrl_wraps_a_single_environment_and_masks_its_random_actions(categorical):
    from torchrl.envs import ActionMask, GymEnv, check_env_specs

    env = GymEnv(ID, categorical_action_encoding=categorical, **MASKED)
    check_env_specs(env, seed=0)
    steps = env.append_transform(ActionMask()).rollout(40, break_when_any_done=False)
    actions = steps["action"] if categorical else steps["action"].argmax(1)
    assert steps["action_mask"].gather(1, actions[:, None]).all() and steps["next", "done"].any()


@pytest.fixture
def rllib_example(monkeypatch):
    """RLlib's runner and learner need no Ray cluster, so none may start."""
    with mock.patch.dict(os.environ):
        script = example("14_rllib.py")
    monkeypatch.setattr(script.ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    return script


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_rllib_takes_gradient_steps_and_only_legal_actions(rllib_example, mode):
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    config = rllib_example.configure("validation", steps=256, seed=0)
    config.env_runners(gym_env_vectorize_mode=mode, num_envs_per_env_runner=4)
    runner = SingleAgentEnvRunner(config=config)
    episodes = runner.sample(num_episodes=24) + runner.sample(num_episodes=4, explore=False)
    for episode in episodes:
        masks, actions = episode.get_observations()["action_mask"], episode.get_actions()
        assert masks[np.arange(len(actions)), actions].all() and not masks.all()
        assert not any(info["masked"] for info in episode.get_infos()[1:])
        assert episode.get_return() > 0

    learner = config.build_learner(spaces=runner.get_spaces())
    module = learner.module["default_policy"]
    before = weights(module)
    learner.update(episodes=episodes[:24], timesteps={"num_env_steps_sampled_lifetime": 1})
    assert_all_moved(before, weights(module))
    runner.stop()


def test_rllibs_module_says_what_it_needs():
    from metaschedule.agents.rllib import MaskedModule

    env = gym.make(ID, reward="model")
    with pytest.raises(ms.InputError, match="mask_in_observation"):
        MaskedModule(observation_space=env.observation_space, action_space=env.action_space)
    text = gym.spaces.Dict(action_mask=gym.spaces.Box(0, 1, (32,)), observation=gym.spaces.Text(9))
    with pytest.raises(ms.InputError, match="only boxes, but the key 'observation'"):
        MaskedModule(observation_space=text, action_space=env.action_space)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_reloads_what_was_played_and_its_environment(data_format, tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make(ID, **MASKED), record_infos=True, data_format=data_format)
    env.action_space.seed(0)

    def play(env, seed, choose):
        observation, info = env.reset(seed=seed)
        seen, infos, actions, rewards, terminated = [observation], [info], [], [], False
        while not terminated:
            actions.append(choose(info["action_mask"]))
            observation, reward, terminated, _, info = env.step(actions[-1])
            seen.append(observation), infos.append(info), rewards.append(reward)
        observations = {key: np.stack([each[key] for each in seen]) for key in observation}
        return observations, actions, rewards, np.stack([each["action_mask"] for each in infos])

    played = [play(env, seed, env.action_space.sample) for seed in range(4)]
    env.create_dataset("played-v0")
    env.close()

    dataset = minari.load_dataset("played-v0")
    recovered = dataset.recover_environment()
    assert recovered.observation_space == dataset.observation_space == env.observation_space
    for seed, (episode, expected) in enumerate(zip(dataset, played, strict=True)):
        stored = episode.observations, episode.actions, episode.rewards
        np.testing.assert_equal((*stored, episode.infos["action_mask"]), expected)
        assert episode.observations["action_mask"].dtype == bool
        actions = iter(episode.actions)
        np.testing.assert_equal(play(recovered, seed, lambda _, a=actions: next(a)), expected)


def test_minari_follows_a_cycle_with_its_own_seeds_turned_off(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make(ID, order="cycle", **MASKED))
    names = [env.reset(options={"minari_autoseed": False})[1]["workload"] for _ in range(3)]
    assert names == [workload.name for workload in ms.dataset("validation")[:3]]
