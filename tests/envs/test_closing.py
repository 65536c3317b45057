"""Environments and searches share one measuring worker, which ends with its last user."""

import gc

import gymnasium as gym
import psutil
import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import measurer

SMALL = "matmul(m=8, n=8, k=8)"


@pytest.fixture(autouse=True)
def no_earlier_users():
    gc.collect()
    measurer().close()


def workers():
    return [p.pid for p in psutil.Process().children() if "main()" in " ".join(p.cmdline())]


def played(env):
    env.reset(seed=0)
    while not env.step(0)[2]:
        pass
    return env


def single():
    return played(gym.make("MetaSchedule-v0", workload=SMALL, reward="measure"))


def vector():
    envs = gym.make_vec("MetaSchedule-v0", 2, workload=SMALL, reward="measure")
    envs.reset(seed=0)
    while not envs.step([0, 0])[2].all():
        pass
    return envs


def tasks():
    return played(gym.make("MetaScheduleTasks-v0", tasks=[SMALL], trials=2, reward="measure"))


@pytest.mark.parametrize(("make", "other"), [(single, vector), (vector, tasks), (tasks, single)])
def test_the_worker_ends_when_its_last_user_closes(make, other):
    first, second = make(), other()
    (worker,) = workers()
    first.close()
    first.close()
    assert workers() == [worker]
    second.close()
    assert not workers()


def test_a_search_or_a_fork_leaves_an_environment_its_worker():
    env = single()
    (worker,) = workers()
    ms.tune(SMALL, trials=1, agent="random")
    played(env.unwrapped.fork()).close()
    assert workers() == [worker]
    env.close()
    assert not workers()


def test_an_environment_that_closes_during_a_search_leaves_it_its_worker():
    env, seen = single(), []

    def on_trial(history):
        env.close()
        seen.append(workers())

    before = workers()
    ms.tune(SMALL, trials=1, agent="random", on_trial=on_trial)
    assert seen == [before, before] and not workers()


def test_an_environment_that_was_dropped_does_not_keep_the_worker():
    single()
    single().close()
    assert not workers()
