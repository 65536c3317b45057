"""With `hints=False`, no weight of the rules reaches an agent."""

from collections import Counter
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.envs.observation import CHOICE_COLUMNS
from metaschedule.envs.space.actions import ACTIONS
from support.programs import blurs

TARGET = "x86-avx2"
SPACES = [
    ("GMM:0", TARGET, "default"),
    (blurs(256, 256), TARGET, "default"),
    ("GMM:0", TARGET, "legacy"),
    ("GMM:0", "cuda:sm_80", "default"),
]


def lopsided(draft):
    """Its 67 choices fall into runs of unequal length."""
    yield ms.Decision("many", "tile", range(1, 68), [1000] + [0] * 66)
    yield ms.Decision("few", "order", ("a", "b", "c"), (1, 0, 0))


def priors(observation):
    return observation["choices"].reshape(-1, ACTIONS, len(CHOICE_COLUMNS))[
        ..., CHOICE_COLUMNS.index("prior")
    ]


@pytest.mark.parametrize(("workload", "target", "rules"), [*SPACES, ("GMM:0", TARGET, [lopsided])])
def test_an_episode_shows_no_weight_and_is_otherwise_the_same(workload, target, rules):
    settings = {"workload": workload, "target": target, "rules": rules, "reward": "model"}
    shown, hidden = (gym.make("MetaSchedule-v0", hints=e, **settings) for e in (True, False))
    (theirs, _), (ours, info), done, had_hints = shown.reset(), hidden.reset(), False, False
    hidden.action_space.seed(0)
    while not done:
        assert (priors(ours)[0] == info["action_mask"]).all()
        assert hidden.unwrapped.decision.weights is None
        had_hints |= (priors(theirs) != priors(ours)).any()
        priors(theirs)[:] = priors(ours)
        assert all((theirs[key] == ours[key]).all() for key in ours)
        action = hidden.action_space.sample(info["action_mask"])
        theirs, expected, *_ = shown.step(action)
        ours, reward, done, _, info = hidden.step(action)
    assert had_hints and reward == expected
    assert all(each.weights is None for each in hidden.unwrapped.outcome.candidate.asked)


def test_the_vector_environment_hides_them_too():
    envs = gym.make_vec("MetaSchedule-v0", 8, workload="train", reward="model", hints=False)
    observations, info = envs.reset(seed=0)
    ended = np.zeros(8, bool)
    for _ in range(30):
        assert (priors(observations) == info["action_mask"])[~ended].all()
        observations, _, ended, _, info = envs.step(np.zeros(8, int))


@pytest.mark.parametrize(("workload", "target", "rules"), SPACES)
def test_sampling_and_filling_in_are_those_of_unweighted_sampling(workload, target, rules):
    shown, hidden = ms.Space(workload, target, rules), ms.Space(workload, target, rules, False)
    assert (hidden.compiled is None) == (shown.compiled is None)
    uniform = [e.decisions for e in shown.samples(np.random.default_rng(0), 4, weighted=False)]
    assert [e.decisions for e in hidden.samples(np.random.default_rng(0), 4)] == uniform
    assert [e.decisions for e in shown.samples(np.random.default_rng(0), 4)] != uniform
    rng = np.random.default_rng(0)
    filled = (hidden.replay({}, rng) for _ in range(64))
    assert next(e for e in filled if not e.rejection).decisions == uniform[0]


def test_mutation_is_uniform_and_a_space_of_the_same_rules_hides_them_too():
    rules = replace(ms.Space("GMM:0", TARGET, [lopsided]).rules, postprocessors=())
    space = ms.Space("GMM:0", TARGET, ms.Space("GMM:0", TARGET, rules, hints=False).rules)
    rng, parent = np.random.default_rng(0), space.replay({"many": 2, "few": "b"})
    counts = Counter(space.mutate(parent, rng).decisions["few"] for _ in range(600))
    assert 0.6 < counts["a"] / counts["c"] < 1.6


def test_the_agent_of_the_tasks_environment_sees_none():
    class Spy:
        def propose(self, search):
            for each in search.fresh_samples():
                weights.extend(decision.weights for decision in each.asked)
                yield each

    weights = []
    gym.make("MetaScheduleTasks-v0", agent=Spy(), target=TARGET, hints=False).reset(seed=0)
    assert weights and not any(weights)


@pytest.mark.parametrize("hints", ["no", 0, None])
def test_hints_must_be_a_boolean(hints):
    with pytest.raises(ms.InputError, match="hints must be True or False"):
        ms.Space("GMM:0", TARGET, hints=hints)
