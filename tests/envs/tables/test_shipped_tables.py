"""The shipped tables are a benchmark, so nothing about them may ever change."""

import hashlib

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.envs.tables.names import SHIPPED
from metaschedule.workloads.generator.held_out import has_held_out_shape
from support.tables import ID, env_of, episodes, random_episode

# Each task's digest, size, optimum in nanoseconds, and whether it is hard.
GOLDEN = {
    "batch-matmul-legacy": ("a5555d3a9d346f00", 11760, 3366, True),
    "conv1d-legacy": ("b20e5c804e822583", 7626, 2281, True),
    "conv2d-legacy": ("0c20d1ab0f75064c", 3540, 11202, True),
    "dense": ("7bab2bf94da39118", 8976, 7082, False),
    "depthwise": ("4c25167f5d067973", 4177, 3973, False),
    "depthwise-legacy": ("148d2f417773f1fc", 3717, 3731, True),
    "feed-forward-legacy": ("4ca2c6dd7eee09fc", 3456, 3541, True),
    "layer-norm": ("c1a4fb23f7987fbb", 1024, 6290, False),
    "matmul": ("75b7a5dfe1ed0e18", 3752, 12510, False),
    "matmul-legacy": ("aed5676a2648bf10", 5520, 8065, True),
    "matvec": ("2bc38e0406d4f3e9", 4765, 3560, False),
    "softmax": ("22b74a7967e6e7a8", 7184, 8468, False),
    "unpadded-conv1d-legacy": ("2fa0f722de323ae5", 11456, 4189, False),
    "vecmat-legacy": ("bf0dadfe635e6868", 3780, 2171, True),
}
PLAYED = "ce5c08b82aab707a"


def test_they_are_the_published_ones():
    found = {e.name: (e.digest, e.size, round(e.optimum * 1e9), e.hard) for e in ms.table_tasks()}
    assert found == GOLDEN and list(found) == sorted(GOLDEN)
    assert sum(each.stat().st_size for each in SHIPPED.iterdir()) < 3e6


def played():
    """A digest of all that some seeded episodes return."""
    envs, rng, digest = gym.make_vec(ID, 16, noise=True), np.random.default_rng(0), hashlib.sha256()
    envs.reset(seed=0)
    for actions in rng.integers(0, 32, (200, 16)):
        observations, rewards, ended, _, info = envs.step(actions)
        numbers = [info[key] for key in sorted(info) if info[key].dtype != object]
        for each in (*observations.values(), rewards, ended, *numbers):
            digest.update(each.astype("<f8").tobytes())
    return digest.hexdigest()[:16]


def test_their_episodes_are_the_published_ones():
    assert played() == PLAYED


def test_each_optimum_was_timed_often_and_no_workload_is_held_out():
    for table in ms.table_tasks():
        assert table.passes.min() >= 3 and table.passes[table.seconds.argmin()] >= 45
        assert table.optimum <= table.searched_seconds and not has_held_out_shape(table.workload)


def test_the_size_and_the_optimum_are_those_of_all_the_episodes():
    env = env_of("layer-norm")
    times = [results[-1][4]["measured_seconds"] for _, results in episodes(env)]
    assert (len(times), min(times)) == (env.table.size, env.table.optimum)


@pytest.mark.parametrize("task", ["matmul-legacy", "depthwise"])
def test_the_expected_speed_of_uniform_trials_is_what_episodes_give(task):
    env, rng = env_of(task), np.random.default_rng(0)
    regrets = np.array([random_episode(env, rng)[1]["regret"] for _ in range(4800)])
    best = (1 / (1 + regrets)).reshape(-1, 16).max(1)
    assert env.table.uniform_speed() == pytest.approx(best.mean(), abs=3 * best.std() / 300**0.5)
