"""Which workload each episode gets: in turn, or from a function."""

import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.envs import reward

ID, FROZEN = "MetaSchedule-v0", {"target": "x86-avx2", "reward": "model"}
NAMES = ["GMM:0", "SFM:0", "NRM:0", "C1D:0", "TBG:0"]


def product(rng):
    return f"matmul(m={rng.integers(8, 200)}, n=32, k=32)"


def test_a_cycle_visits_each_workload_once_and_a_seed_starts_it_again():
    env = gym.make(ID, workload=NAMES, order=" Cycle", **FROZEN).unwrapped
    assert [env.reset()[1]["workload"] for _ in range(7)] == NAMES + NAMES[:2]
    env.reset(options={"workload": "C2D:0"})
    assert env.fork().reset()[1]["workload"] == env.reset()[1]["workload"] == NAMES[2]
    assert [env.reset(seed=seed)[1]["workload"] for seed in (4, None)] == NAMES[:2]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_environment_shares_one_turn(mode):
    envs = gym.make_vec(ID, 3, workload=NAMES, order="cycle", autoreset_mode=mode, **FROZEN)
    for _ in range(2):
        seen = list(envs.reset(seed=0)[1]["workload"])
        while len(seen) < 11:
            seen += filter(None, envs.step([0, 0, 0])[4].get("workload", ()))
        assert seen[:11] == (NAMES * 3)[:11]


@pytest.mark.parametrize("options", ["GMM:0", ["workload"], 3])
def test_options_that_are_no_dict_are_refused(options):
    for env in (gym.make(ID, **FROZEN), gym.make_vec(ID, 2, **FROZEN)):
        with pytest.raises(ms.InputError, match="options must be a dict"):
            env.reset(options=options)


def test_a_function_is_given_the_seeded_generator():
    env = gym.make(ID, workload=product, **FROZEN)
    with pytest.raises(gym.error.ResetNeeded):
        env.unwrapped.workload  # noqa: B018
    names, rng = [env.reset(seed=s)[1]["workload"] for s in (5, None)], np.random.default_rng(5)
    assert names == [product(rng), product(rng)]
    envs = gym.make_vec(ID, 2, workload=product, **FROZEN)
    assert envs.reset(seed=4)[1]["workload"][1] == names[0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: 3, "got int"), (lambda: "x(", "x\\(")],
)
def test_a_function_that_fails_leaves_the_episode(bad, message):
    makers = [bad, lambda: "GMM:0"]
    env = gym.make(ID, workload=lambda rng: makers.pop()(), **FROZEN).unwrapped
    env.reset()
    before = env.step(1)[0]
    with pytest.raises(ms.InputError, match=f"workload function .*{message}"):
        env.reset()
    np.testing.assert_equal(env.observe(), before)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_step_whose_draw_fails_can_be_taken_again(mode):
    draws = []

    def flaky(rng):
        draws.append(None)
        return "GMM:0" if len(draws) != 4 else None

    ours, theirs = (
        gym.make_vec(ID, 2, workload=each, autoreset_mode=mode, dense=True, **FROZEN)
        for each in (flaky, "GMM:0")
    )
    ours.reset(), theirs.reset()
    failures = 0
    for _ in range(20):
        try:
            got = ours.step([0, 1])
        except ms.InputError:
            got, failures = ours.step([0, 1]), failures + 1
        np.testing.assert_equal(got[:3], theirs.step([0, 1])[:3])
    assert failures == 1


def test_even_measured_workloads_of_a_function_are_forgotten(monkeypatch):
    monkeypatch.setattr(reward, "PASSING_WORKLOADS", 1)
    sizes = [8, 16]
    env = gym.make(ID, workload=lambda _: f"matmul(m={sizes.pop()}, n=8, k=8)", reward="measure")
    kept = []
    for _ in range(2):
        env.reset()
        while not env.step(0)[2]:
            pass
        assert env.unwrapped.best.measured
        kept.append(weakref.ref(env.unwrapped.best.candidate))
    env.close()
    gc.collect()
    assert [each() is None for each in kept] == [True, False]


@pytest.mark.parametrize("bad", [{"order": "sorted"}, {"order": "cycle", "workload": product}])
def test_a_bad_order_is_refused(bad):
    with pytest.raises(ms.InputError, match="order"):
        gym.make(ID, **FROZEN | bad)
