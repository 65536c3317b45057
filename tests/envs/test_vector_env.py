import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import metaschedule as ms
from metaschedule.envs.vector_env import MetaScheduleVectorEnv

ID = "MetaSchedule-v0"
FROZEN = {"workload": "suite", "target": "x86-avx2", "reward": "model"}


def pair(count, mode="NextStep", **settings):
    settings = FROZEN | settings
    ours = gym.make_vec(ID, count, autoreset_mode=mode, **settings)
    assert isinstance(ours, MetaScheduleVectorEnv)
    return ours, gym.make_vec(ID, count, "sync", {"autoreset_mode": mode}, **settings)


def described(value):
    """With the type of every array, in a form that NumPy compares, taking NaN to equal NaN."""
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    if isinstance(value, tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return [described(each) for each in value]
    return [value, str(getattr(value, "dtype", type(value)))]


def on_both(both, call):
    got, expected = map(call, both)
    np.testing.assert_equal(described(got), described(expected))
    return got


@pytest.mark.parametrize(("rules", "limit"), [("default", None), ("legacy", None), ("default", 9)])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_it_steps_as_gymnasiums_own_does(mode, rules, limit):
    both, rng = pair(5, mode, rules=rules, max_episode_steps=limit), np.random.default_rng(0)
    on_both(both, lambda envs: envs.reset(seed=3))
    endings = set()
    for n, actions in enumerate(rng.integers(0, 32, (70, 5))):
        got = on_both(both, lambda envs, actions=actions: envs.step(actions))
        assert got[0] in both[0].observation_space
        endings.update(zip(got[2], got[3], strict=True))
        mask = (got[2] | got[3]) * (mode == "Disabled") | (rng.random(5) < 0.02)
        if mask.any():
            seed, more = [(None, {}), (n, {"workload": "SFM:0"}), ([n, None, 1, 2, 3], {})][n % 3]
            options = {"reset_mask": mask} | more
            on_both(both, lambda e, s=seed, o=options: e.reset(seed=s, options=o.copy()))
    assert (True, False) in endings and ((False, True) in endings) == bool(limit)


def test_it_has_the_attributes_of_gymnasiums_own():
    both = ours, theirs = pair(3, "Disabled", max_episode_steps=4, disable_env_checker=True)
    assert {n for n in dir(theirs) if n[0] != "_"} - set(dir(ours)) == {
        "copy", "env_fns", "observation_mode",  # how it was made
    }  # fmt: skip
    for envs in both:
        envs.set_attr("workloads", [[ms.workload(e)] for e in ("SFM:0", "NRM:0", "GMM:0")])
        envs.set_attr("note", "the same")
    assert on_both(both, lambda e: e.reset(seed=7))[1]["workload"][1] == "NRM:0"
    for name in ("autoreset_mode", "metadata", "np_random_seed", "action_space", "render_mode"):
        assert getattr(ours, name) == getattr(theirs, name), name
    on_both(both, lambda e: (e.get_attr("note"), e.call("action_masks"), e.np_random[2].random()))
    on_both(both, lambda e: tuple((s.kwargs, s.max_episode_steps) for s in e.get_attr("spec")))
    twins = gym.make_vec(ours.spec), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    assert {(e.num_envs, e.max_episode_steps, e.autoreset_mode.value) for e in twins} == {
        (3, 4, "Disabled")
    }


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_wrappers_see_the_same(mode):
    wrappers = gym.wrappers.vector
    both = [
        wrappers.NormalizeReward(wrappers.ClipReward(envs, 0.1))
        for envs in pair(2, mode, max_episode_steps=10)
    ]
    if mode == "NextStep":  # Gymnasium refuses the other mode here
        both = [wrappers.NormalizeObservation(wrappers.FlattenObservation(e)) for e in both]
    on_both(both, lambda envs: envs.reset(seed=0))
    for _ in range(25):
        on_both(both, lambda envs: envs.step(np.ones((2, 1), int)))


def test_a_refused_call_moves_no_environment():
    envs = gym.make_vec(ID, 2, autoreset_mode="disabled", max_episode_steps=2, **FROZEN)
    with pytest.raises(gym.error.ResetNeeded, match="all the environments"):
        envs.reset(options={"reset_mask": [True, False]})
    envs.reset(seed=0)
    envs.step([0, 0])
    envs.reset(options={"reset_mask": [True, False]})
    assert envs.step([0, 0])[3].tolist() == [False, True]
    pending = envs.get_attr("decision")
    with pytest.raises(gym.error.ResetNeeded, match=r"environments \[1\] have ended"):
        envs.step([0, 0])
    for mask in ([True], [0, 1], [False, False], True):
        with pytest.raises(ms.InputError, match="reset_mask must be 2 booleans"):
            envs.reset(options={"reset_mask": mask})
    with pytest.raises(ms.InputError, match="list or tuple of 2; got 3"):
        envs.set_attr("note", [1, 2, 3])
    assert envs.get_attr("decision") == pending


@pytest.mark.parametrize(
    ("name", "reward", "measures"),
    [
        (ID, None, True), (ID, "model", False), (ID, "measure", True), (ID, "hybrid", True),
        ("MetaScheduleTasks-v0", None, False), ("MetaScheduleTasks-v0", "measure", True),
    ],
)  # fmt: skip
def test_the_spec_is_nondeterministic_exactly_if_rewards_are_measured(name, reward, measures):
    settings = {"reward": reward} if reward else {}
    env, envs = gym.make(name, **settings), gym.make_vec(name, 2, **settings)
    specs = [env.spec, env.unwrapped.spec, envs.spec, *envs.get_attr("spec")]
    specs += [gym.make_vec(name, 2, "sync", **settings).spec, gym.spec(name)][: 1 + (not reward)]
    specs += [EnvSpec.from_json(each.to_json()) for each in specs]
    assert {each.nondeterministic for each in specs} == {measures}
    assert not gym.make(env.spec, reward="model").spec.nondeterministic


def test_episodes_that_end_together_are_one_batch():
    batches = []

    class Counting:
        def predict(self, candidates):
            batches.append(len(candidates))
            return [1.0] * len(candidates)

    envs = gym.make_vec(ID, 6, workload="GMM:0", reward="model", cost_model=Counting())
    envs.reset(seed=0)
    while not envs.step(np.zeros(6, int))[2].any():
        pass
    assert batches == [6]


def test_bad_actions_move_no_environment():
    envs = gym.make_vec(ID, 2, **FROZEN)
    with pytest.raises(ms.Error, match=r"call reset\(\)"):
        envs.step([0, 0])
    envs.reset(seed=0)
    pending = envs.get_attr("decision")
    for actions in ([0, 32], [0, -1], [0], [0, 0.5], 0, ["0", "0"]):
        with pytest.raises(ms.InputError, match="expected 2 integers from 0 to 31"):
            envs.step(actions)
    assert envs.get_attr("decision") == pending
