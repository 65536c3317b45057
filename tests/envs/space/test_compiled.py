"""The compiled space against real schedules. `COMPILED_SAMPLES=300` tries 100,000 samples."""

import os
from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms

SAMPLES = int(os.environ.get("COMPILED_SAMPLES", 3))  # of each workload
TARGETS = [
    ms.target("x86-avx2"),
    replace(ms.target("x86-avx512"), cores=2),
    replace(ms.target("arm-neon"), cores=1),
]


def through_schedules(space):
    """The same rules, which then each start from a real schedule, and take their steps on it."""
    return ms.Space(space.workload, space.target, [*space.rules.rules, lambda draft: None])


def assert_alike(space, candidates):
    slow = through_schedules(space)
    assert space.compiled and not slow.compiled
    others = [slow.replay(each.decisions) for each in candidates]
    np.testing.assert_array_equal(ms.feature_matrix(candidates)[0], ms.feature_matrix(others)[0])
    for one, other in zip(candidates, others, strict=True):
        assert (one.decisions, one.asked) == (other.decisions, other.asked)
        assert one.schedule.trace == other.schedule.trace and other.rejection is None


@pytest.mark.parametrize("name", ["suite", "train", "validation", "test"])
def test_the_compiled_space_agrees_with_real_schedules(name):
    rng = np.random.default_rng(0)
    for n, workload in enumerate(ms.dataset(name)):
        if n % 4 == 3:
            workload = workload.with_constants(*workload.inputs[1:])
        space = ms.Space(workload, TARGETS[n % len(TARGETS)])
        assert_alike(space, space.samples(rng, SAMPLES, weighted=n % 2))


@pytest.mark.parametrize("weighted", [True, False])
def test_a_batch_is_what_single_samples_are(weighted):
    space = ms.Space("CBR:0", TARGETS[0])
    batch = space.samples(np.random.default_rng(3), 20, weighted)
    for other in (space, through_schedules(space)):
        rng = np.random.default_rng(3)
        assert [other.sample(rng, weighted).key for _ in batch] == [each.key for each in batch]


def test_a_candidate_whose_schedule_is_changed_is_predicted_anew():
    space, model = ms.Space("GMM:0", TARGETS[0]), ms.CostModel.pretrained(TARGETS[0])
    candidate = space.sample(np.random.default_rng(0))
    before = model.predict([candidate])
    assert model.predict([candidate.schedule]) == before == model.predict([candidate])
    candidate.schedule.cache_read("A", "global", candidate.schedule.graph.wiring.readers["A"])
    assert model.predict([candidate.schedule]) == model.predict([candidate]) != before
