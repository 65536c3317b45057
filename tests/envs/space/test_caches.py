"""Caches and shared exports change how long a space takes, and nothing else."""

import functools
import gc

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.envs import reward


def stencils():
    a = ms.placeholder((64, 48), name="A")
    b = ms.compute((62, 48), lambda i, j: a[i, j] + a[i + 1, j] + a[i + 2, j], "B")
    return ms.Workload([a], ms.compute((60, 48), lambda i, j: b[i, j] * b[i + 2, j], "C"))


WORKLOADS = ["matmul(m=70, n=48, k=96)", "softmax(m=30, n=200)", "C2D:0", stencils()]


def described(candidate):
    asked = [(e.name, list(e.choices), list(e.weights or ())) for e in candidate.asked]
    row = ms.feature_matrix([candidate])[0].tolist()
    return candidate.rejection, asked, candidate.schedule.trace, str(candidate.schedule), row


@pytest.fixture(scope="module")
def evict():
    caches = [
        each
        for each in gc.get_objects()
        if type(each) is type(functools.cache(int))
        and each.__module__.startswith("metaschedule")
        and each.cache_info().maxsize
    ]
    assert len(caches) > 10
    return lambda: [each.cache_clear() for each in caches]


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize("target", ["x86-avx2", "cuda:sm_90"])
def test_no_result_depends_on_eviction(workload, rules, target, evict):
    space = ms.Space(workload, target, rules)
    for candidate in space.samples(np.random.default_rng(0), 3):

        def choose(decision, answers=candidate.decisions):
            evict()
            return answers[decision.name]

        expected = described(candidate)
        assert described(space.build(choose))[2:] == expected[2:]


def test_equal_steps_give_equal_loops_and_boxes_after_eviction(evict):
    first = ms.Schedule("matmul(m=64, n=64, k=64)")
    second, found = first.copy(), []
    for s in (first, second):
        copy = s.cache_read("A", "global", "C")
        s[copy].compute_at("C", s["C"].split("i", 8)[0])
        found.append((s.graph.stages["C"].loops, s.nests[copy].region))
        evict()
    assert found[0] == found[1]
    assert hash(found[0]) == hash(found[1])
    second["C"].unroll("i_1")
    assert second.graph.stages["C"].loops != found[0][0]


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_rules_that_share_an_export_do_what_they_do_apart(workload):
    def nothing(draft):
        pass

    rules = ms.Space(workload, "x86-avx2").rules.rules
    together = ms.Space(workload, "x86-avx2", [nothing, *rules])
    apart = ms.Space(workload, "x86-avx2", [e for rule in rules for e in (rule, nothing)])
    ours, theirs = (e.samples(np.random.default_rng(1), 20) for e in (together, apart))
    assert list(map(described, ours)) == list(map(described, theirs))


def test_the_best_episode_of_a_passing_workload_is_kept_for_a_while(monkeypatch):
    monkeypatch.setattr(reward, "PASSING_WORKLOADS", 2)
    own, *others = (ms.workload(f"matmul(m={m}, n=16, k=16)") for m in (8, 16, 24, 32))
    env = gym.make("MetaSchedule-v0", workload=own, reward="model").unwrapped
    for workload in (own, others[0], others[1], others[0], others[2]):
        env.reset(options={"workload": workload})
        while not env.step(0)[2]:
            pass
    kept = [env.scorer.best(each) is not None for each in (own, *others)]
    assert kept == [True, True, False, True]
