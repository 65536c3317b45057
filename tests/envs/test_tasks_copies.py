"""A copy of `MetaScheduleTasks-v0` goes on as the original does."""

import copy
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import metaschedule as ms

TASKS = [("dense(m=16, n=32, k=32)", 3), ("softmax(m=16, n=32)", 1)]


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(5)

    def propose(self, search):
        while True:
            yield search.space.sample(self.rng)


def pickled(env):
    return pickle.loads(pickle.dumps(env))


def rest(env):
    steps = [env.step(0)]
    while not steps[-1][2]:
        steps.append(env.step(len(steps) % 2))
    return [*steps, env.reset(), env.step(1)]


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
@pytest.mark.parametrize(("agent", "steps"), [("evolution", 0), ("mcts", 2), (OwnGenerator(), 3)])
def test_a_copy_goes_on_as_the_original_does(clone, agent, steps):
    env = gym.make("MetaScheduleTasks-v0", tasks=TASKS, trials=16, agent=agent, queries=32)
    env.reset(seed=1)
    for action in range(steps):
        env.step(action % 2)
    twin = clone(clone(env))
    assert data_equivalence(rest(twin), rest(env), exact=True)


def test_a_copy_keeps_the_measured_times_and_stores_none_twice(tmp_path):
    path = tmp_path / "trials.db"
    env = gym.make("MetaScheduleTasks-v0", tasks=TASKS, trials=4, reward="measure", database=path)
    env.reset(seed=0)
    env.step(0)
    twin = pickled(env)
    assert [r.seconds for r in twin.unwrapped.best] == [r.seconds for r in env.unwrapped.best]
    assert (
        sum(len(ms.Database(path).records(ms.workload(w), ms.target("cpu"))) for w, _ in TASKS) == 3
    )
    assert twin.step(1)[2]
    env.close()


def test_an_agent_that_does_not_repeat_is_named_as_the_cause():
    class Unseeded:
        def propose(self, search):
            while True:
                yield search.space.sample(np.random.default_rng(random.getrandbits(60)))

    env = gym.make("MetaScheduleTasks-v0", tasks=TASKS, trials=16, agent=Unseeded())
    env.reset(seed=0)
    env.step(0)
    with pytest.raises(ms.Error, match=r"search\.rng"):
        copy.deepcopy(env)
