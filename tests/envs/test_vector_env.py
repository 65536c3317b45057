import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import metaschedule as ms
from metaschedule.envs.vector_env import MetaScheduleVectorEnv

ID = "MetaSchedule-v0"
FROZEN = {"workload": "suite", "target": "x86-avx2", "reward": "model"}


@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_it_steps_as_gymnasiums_own_does(mode, rules):
    ours = gym.make_vec(ID, 5, autoreset_mode=mode, rules=rules, **FROZEN)
    theirs = gym.make_vec(ID, 5, "sync", {"autoreset_mode": mode}, rules=rules, **FROZEN)
    assert isinstance(ours, MetaScheduleVectorEnv)
    assert data_equivalence(ours.reset(seed=3), theirs.reset(seed=3), exact=True)
    ended = 0
    for actions in np.random.default_rng(0).integers(0, 32, (80, 5)):
        got, expected = ours.step(actions), theirs.step(actions)
        assert got[0] in ours.observation_space
        assert data_equivalence(got[:4], expected[:4], exact=True)
        np.testing.assert_equal(
            *(
                {k: v.tolist() if k == "final_obs" else v for k, v in each[4].items()}
                for each in (got, expected)
            )
        )
        ended += got[2].sum()
    assert ended > 10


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
