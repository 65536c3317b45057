"""The presets schedule users' reducers, scans and stencil chains, as they do the library."""

import os

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from support import assert_emulates, assert_right, programs

SCHEDULES = int(os.environ.get("RANDOM_SCHEDULES", 3))
WORKLOADS = {
    "argmax": programs.argmax(37, 531, "int8"),
    "one long variance": programs.variance(1, 40_003),
    "variance": programs.variance(67, 45, "float64"),
    "product": programs.product(),
    "running sum": programs.running_sum(50, 1003),
    "running sum of one column": programs.running_sum(50, 1, "int32"),
    "recurrent": programs.recurrent(5, 7, 45),
    "recurrent, of one": programs.recurrent(5, 1, 33),
    "diffusion": programs.diffusion(),
    "blurs": programs.blurs(67, 150),
}


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_no_episode_is_rejected_and_kernels_are_right(name, rules, target):
    space, rng = ms.Space(WORKLOADS[name], target, rules), np.random.default_rng(0)

    def choose(decision):  # legacy's longest unrolling takes LLVM half a minute on a cell
        return rng.choice(decision.choices[: 2 if decision.name == "unroll" else None]).item()

    found = [space.build(choose) for _ in range(4 * SCHEDULES)]
    assert [each.rejection for each in found] == [None] * len(found)
    assert np.isfinite(ms.CostModel.pretrained(target).predict(found)).all()
    for candidate in {each.key: each for each in found[:SCHEDULES]}.values():
        (assert_right if target == "cpu" else assert_emulates)(candidate.schedule)


def test_a_cell_too_large_for_shared_memory_still_launches():
    space = ms.Space(programs.recurrent(3, 2, 50_000), "cuda:sm_80")
    candidate = space.sample(np.random.default_rng(0))
    assert candidate.rejection is None and "bar" in ms.build(candidate, "cuda:sm_80").source("ptx")


@pytest.mark.parametrize("name", ["variance", "recurrent"])
def test_an_episode_is_measured(name):
    with gym.make("MetaSchedule-v0", workload=WORKLOADS[name], reward="measure") as env:
        (_, info), over = env.reset(seed=0), False
        while not over:
            _, reward, over, _, info = env.step(env.action_space.sample(info["action_mask"]))
    assert info["status"] == "ok" and reward > 0
