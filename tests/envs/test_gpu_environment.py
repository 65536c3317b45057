"""The environment and the agents on frozen CUDA targets, with the model's reward and no GPU."""

import itertools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import metaschedule as ms
from metaschedule.agents import AGENTS, Policy, Search
from metaschedule.envs.reward import reward_of

ID, TARGET = "MetaSchedule-v0", "cuda:sm_80"
HALVES = "matmul(m=1024, n=1024, k=1024, dtype=float16)"


def make(**options):
    return gym.make(ID, **{"workload": HALVES, "target": TARGET, "reward": "model"} | options)


def play(env, seed):
    env.action_space.seed(seed)
    (_, info), over = env.reset(seed=seed), False
    while not over:
        seen, reward, over, _, info = env.step(env.action_space.sample(info["action_mask"]))
        assert seen in env.observation_space
    return reward, info


@pytest.mark.parametrize(("target", "rules"), [(TARGET, "default"), ("cuda:sm_90", "legacy")])
def test_the_checker_passes_with_no_warning(target, rules):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make(target=target, rules=rules).unwrapped)


def test_the_reward_is_the_models_and_nothing_is_measured():
    env, model, rewards = make(workload="suite"), ms.CostModel.pretrained(TARGET), set()
    for seed in range(30):
        reward, info = play(env, seed)
        inner = env.unwrapped
        (seconds,) = model.predict([inner.schedule])
        assert (info["status"], info["predicted_seconds"]) == ("ok", seconds)
        assert 0 < reward == reward_of(inner.target.roofline_seconds(inner.workload), seconds) <= 1
        rewards.add(reward)
    assert len(rewards) > 20 and not env.unwrapped.measurements


def test_an_episode_is_rendered():
    text, picture = make(render_mode="ansi"), make(render_mode="rgb_array")
    for env in (text, picture):
        play(env, 0)
    assert "blockIdx.x" in text.render() and "predicted" in text.render()
    assert picture.render().shape == (720, 960, 3) and picture.render().std() > 0


def test_the_vector_environment_gives_the_rewards_of_single_ones():
    envs = gym.make_vec(ID, 3, workload=HALVES, target=TARGET, reward="model")
    singles, ends = [make() for _ in range(3)], 0
    envs.reset(seed=0)
    for env in singles:
        env.reset(seed=0)
    while not ends:
        _, rewards, over, _, _ = envs.step(np.arange(3))
        assert rewards.tolist() == [env.step(n)[1] for n, env in enumerate(singles)]
        ends = over.sum()
    assert rewards.max() > 0


def searched(agent, workload, trials, rules="default"):
    """The best candidate and its seconds. The estimate stands in for each measurement."""
    space, model = ms.Space(workload, TARGET, rules), ms.CostModel(TARGET)
    search, found = Search(space, ms.CostModel(TARGET), trials, 16 * trials, seed=0), []
    search.teach_model = lambda: None  # it has nothing to learn from itself
    for candidate in itertools.islice(AGENTS[agent]().propose(search), trials):
        (seconds,) = model.predict([candidate])
        status = "rejected" if candidate.rejection else "ok"
        search.add(ms.Record.of(candidate, ms.Measurement(status, seconds), rules))
        found.append((candidate, seconds))
    assert len(found) == trials
    return min(found, key=lambda each: each[1])


@pytest.mark.parametrize("agent", sorted(set(AGENTS) - {"random", "optuna"}))  # both start blind
def test_each_agent_beats_random_search_and_finds_the_tensor_cores(agent):
    best, seconds = searched(agent, HALVES, 8)
    assert seconds < searched("random", HALVES, 8)[1]
    assert "mma" in ms.build(best, TARGET).source("ptx")


def test_evolution_gets_out_of_the_legacy_spaces_local_memory():
    workload = "matmul(m=512, n=512, k=512)"
    chance, evolved = (
        searched(name, workload, 16, "legacy")[1] for name in ("random", "evolution")
    )
    assert evolved < 0.5 * chance


def test_a_policy_is_trained_for_a_gpu_and_a_cpu_at_once(tmp_path):
    from metaschedule.agents import training

    settings, rewards = training.Training(environments=8, rollout=32, minibatch=128), []
    training.train(
        [HALVES], tmp_path, 256, [TARGET, "x86-avx2"], settings=settings,
        on_update=lambda steps, reward: rewards.append(reward),
    )  # fmt: skip
    candidate = Policy.load(tmp_path / "policy.json").play(ms.Space(HALVES, TARGET))
    assert candidate.rejection is None and 0 < rewards[-1] < 1
