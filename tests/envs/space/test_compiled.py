"""The compiled space against real schedules. `COMPILED_SAMPLES=245` tries 100,000 samples."""

import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.compact import export
from metaschedule.envs import observation
from metaschedule.envs.episode import Episode, _prepared
from metaschedule.envs.space import presets
from support import fuzzed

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


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_on_fuzzed_workloads(seed):
    dice, rng, tried = random.Random(seed), np.random.default_rng(seed), 0
    for n in range(60):
        space = ms.Space(fuzzed.workload(dice), TARGETS[n % len(TARGETS)])
        if space.compiled:
            assert_alike(space, space.samples(rng, SAMPLES, weighted=n % 2))
            tried += 1
    assert tried > 30


def product(names, axis="k", shape=(200, 300, 400), name="product"):
    (m, n, depth), k = shape, ms.reduce_axis(shape[2], axis)
    a, b = ms.placeholder((m, depth), name=names[0]), ms.placeholder((depth, n), name=names[1])
    c = ms.compute((m, n), lambda i, i_0: ms.sum(a[i, k] * b[k, i_0], k), names[2])
    return ms.Workload([a, b], [c], name=name)


@pytest.mark.parametrize("shape", [(200, 300, 400), (1, 2, 100_000), (2**17 - 1,) * 3])
@pytest.mark.parametrize(
    "names",
    [
        ('a"b', "c\\d", "\n\0\x7f"),
        ("é", "名前", "😀"),
        ("C.global", "C.rf", "C"),
        ("A.global", "A", "root"),
    ],
)
def test_it_agrees_on_names_that_need_escapes_or_collide_with_new_ones(names, shape):
    space = ms.Space(product(names, "i_1", shape), TARGETS[1])
    assert_alike(space, space.samples(np.random.default_rng(0), 8, weighted=False))


def test_equal_workloads_each_get_schedules_of_their_own():
    first, second = product("ABC", name="first"), product("ABC", name="second")
    assert first == second
    for each in (first, second):
        assert ms.Space(each).sample(np.random.default_rng(0)).schedule.workload is each


def test_a_target_may_have_its_sizes_in_any_type_of_number():
    plain = replace(TARGETS[0], cores=3, caches=(2**14, 2**19, 2**24))
    other = replace(plain, name="other", cores=np.int64(3), caches=(2.0**14, 2.0**19, 2.0**24))
    rows = [
        ms.feature_matrix(ms.Space("GMM:0", each).samples(np.random.default_rng(0), 20))[0]
        for each in (plain, other)
    ]
    np.testing.assert_array_equal(*rows)


def forget():
    """Empties every cache of images, and reuses the memory that they had."""
    for module in (export, presets, observation):
        for each in vars(module).values():
            getattr(each, "cache_clear", int)()
    _prepared.clear()
    gc.collect()
    return [np.full(size, -1) for size in range(1, 600) for _ in range(3)]


def test_an_episode_outlives_the_caches_and_the_thread_that_it_began_with():
    def begin():
        return Episode(ms.Space(product("ABC"), TARGETS[0]), [0])

    expected, episode = begin(), ThreadPoolExecutor(1).submit(begin).result()
    while not expected.done:
        expected.step(1)
    for _ in expected.actions[1:4]:
        litter = forget()
        ms.Space("CBR:0").sample(np.random.default_rng(0))
        episode.step(1)
    while not episode.done:
        episode.step(1)
    assert episode.candidate.schedule.trace == expected.candidate.schedule.trace
    assert episode.candidate.described == expected.candidate.described
    assert all((each == -1).all() for each in litter)


def test_an_episode_that_is_not_running_is_refused_and_not_read():
    episode = Episode()
    with pytest.raises(RuntimeError):
        _ = episode.answers
    episode = Episode(ms.Space("GMM:0"))
    episode.begin(ms.Space("CBR:0"))
    with pytest.raises(RuntimeError):
        _ = episode.schedule


def test_answers_may_come_from_code_that_samples_other_spaces():
    space, other, rng = ms.Space("CBR:0", TARGETS[0]), ms.Space("GMM:0"), np.random.default_rng(0)

    def choose(decision):
        ms.feature_matrix([other.sample(rng).schedule])
        return decision.choices[-1]

    expected = space.build(lambda decision: decision.choices[-1])
    for each in (space, through_schedules(space)):
        assert each.build(choose).schedule.trace == expected.schedule.trace


def test_an_error_names_the_compiled_rules_that_caused_it():
    rules = [ms.rules.RandomComputeLocation(), ms.rules.FitUntiledStages()]
    with pytest.raises(ms.InputError, match=r"FitUntiledStages\(\).*a second time"):
        ms.Space("CBR:0", TARGETS[0], rules).build(lambda decision: decision.choices[0])


def test_more_copies_than_a_schedule_may_have_are_rejected(monkeypatch):
    monkeypatch.setattr("metaschedule.codegen.schedule.schedule.STAGES_PER_TENSOR", 3)
    x, k = ms.placeholder((256, 64), name="X"), ms.reduce_axis(64)
    weights = [ms.placeholder((512, 64), name=f"W{n}") for n in range(16)]

    def element(i, j):
        return ms.sum(x[i, k] * sum(each[j, k] for each in weights), k)

    outputs = [ms.compute((256, 512), element, f"C{n}") for n in range(50)]
    space = ms.Space(ms.Workload([x, *weights], outputs), TARGETS[0])
    candidate = space.build(lambda each: each.choices[-1 if each.kind in ("axis", "pack") else 0])
    assert space.compiled and "at its limit" in candidate.rejection


def test_features_count_more_iterations_than_an_integer_holds():
    """Each stage is computed in its reader's innermost loop, so the work doubles with each."""
    x = last = ms.placeholder((2,), name="X")
    for n in range(70):
        last = ms.compute(2, lambda i, last=last: ms.exp(last[i]) * last[1 - i], f"T{n}")
    schedule = ms.Schedule(ms.Workload([x], [last]))
    for n in range(69, 0, -1):
        schedule[f"T{n - 1}"].compute_at(f"T{n}", "i")
    assert 2**70 / 3e9 < ms.CostModel(TARGETS[0]).predict([schedule])[0] < 1e24
