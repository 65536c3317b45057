from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from metaschedule.envs.space.open.limits import limits_of, statements
from support import assert_right, programs
from support.open_space import outline, played, wild
from support.shapes import EVERY_SHAPE

PRODUCT = "matmul(m=50, n=70, k=90)"


@pytest.mark.parametrize("name", ["suite", "test"])
def test_the_default_rules_schedules_are_played_loop_for_loop(name):
    rng = np.random.default_rng(0)
    for workload in ms.dataset(name):
        for candidate in ms.Space(workload).samples(rng, 2):
            assert outline(played(candidate.schedule)) == outline(candidate.schedule)


def test_the_limit_on_unrolling_leaves_room_for_each_of_many_reductions():
    x = y = ms.placeholder((4, 100), name="X")
    for n in range(12):
        k = ms.reduce_axis(100, "k")
        y = ms.compute((4, 100), partial(lambda y, k, i, j: ms.sum(y[i, k], k), y, k), f"S{n}")
    s = ms.Schedule(ms.Workload([x], [y]))
    for name in s.stages:
        s[name].unroll("k")
    assert str(played(s)) == str(s)


@pytest.mark.parametrize("rules", ["default", "legacy", "open"])
def test_an_imitation_computes_the_same_values(rules):
    rng = np.random.default_rng(0)
    for workload in [*EVERY_SHAPE[::7], programs.recurrent(), ms.generate(rng, 5, max_flops=10**5)]:
        space = ms.Space(workload, "x86-avx2", rules)
        most = limits_of(space.workload).statements
        schedule = (wild(space, rng, 1) if rules == "open" else space.sample(rng)).schedule
        while rules == "legacy" and statements(schedule.graph, space.target) > most:
            schedule = space.sample(rng).schedule  # those rules may unroll past the open limit
        twin = played(schedule, "x86-avx2")
        assert outline(twin) == outline(schedule)
        assert_right(twin)


def test_the_actions_play_in_the_environment_and_earn_the_same_reward():
    weights = ms.workload("dense(m=96, n=200, k=300)")
    env = gym.make("MetaSchedule-v0", workload=weights, rules="open", reward="model")
    for candidate in ms.Space(weights).samples(np.random.default_rng(0), 5):
        env.reset()
        steps = [env.step(each) for each in ms.Space(weights, rules="open").imitate(candidate)]
        assert [step[2] for step in steps] == [False] * (len(steps) - 1) + [True]
        assert not any(step[4]["masked"] for step in steps)
        (expected,) = env.unwrapped.cost_model.predict([candidate])
        assert steps[-1][4]["predicted_seconds"] == pytest.approx(expected, rel=0.02)


def test_a_schedule_written_by_hand():
    s = ms.Schedule(PRODUCT)
    cache = s.cache_write("C", "local")
    io, jo, _, _ = s["C"].tile("i", "j", 6, 37)
    s[cache].compute_at("C", jo)
    s[cache].split("k", nparts=4)
    s[cache].reorder("k_0", "k_1", "i", "j")
    s[cache].unroll("i")
    s[cache].vectorize("j")
    copy = s.cache_read("B", "global", cache)
    s[copy].transform_layout(lambda k, j: (k // 8, j // 37, j % 37, k % 8))
    s["C"].parallel(io)
    assert outline(played(s)) == outline(s)
    assert_right(played(s))


def test_a_gpu_schedule_keeps_its_bindings_and_scopes():
    s = ms.Schedule(PRODUCT)
    s["C"].bind("i", "blockIdx.x")
    s["C"].bind("j", "threadIdx.x")
    s[s.cache_read("A", "shared", "C")].compute_at("C", "j")
    assert str(played(s, "cuda:sm_80")) == str(s)


def test_the_plain_nest_is_one_action():
    assert ms.Space(PRODUCT, rules="open").imitate(ms.Schedule(PRODUCT)) == [0]


def test_a_stage_among_more_than_32_takes_two_actions():
    x = y = ms.placeholder(40, name="X")
    for n in range(40):
        y = ms.compute(40, partial(lambda y, i: y[i] + 1, y), f"S{n}")
    s = ms.Schedule(ms.Workload([x], [y]))
    s["S37"].vectorize("i")
    assert str(played(s)) == str(s)


def _skewed(s):
    s[s.cache_read("A", "global", "C")].transform_layout(lambda i, k: (90 * i + k,))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda s: s["C"].prefetch("A", "i", 1), r"step 1, s\['C'\].prefetch.*has no prefetch"),
        (lambda s: [s["C"].unroll(e) for e in "jk"], "step 2.*6300 statements, and the limit is"),
        (lambda s: s["C"].split("i", factors=[1] * 40), "'split' is not a legal primitive"),
        (lambda s: s["C"].bind("i", "blockIdx.x"), "has no bind"),
        (lambda s: [s["C"].reorder(*"ji"[:: (-1) ** n]) for n in range(99)], "at most 80 moves"),
        (_skewed, "only cuts axes into blocks"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_its_step(write, cause):
    write(s := ms.Schedule(PRODUCT))
    with pytest.raises(ms.InputError, match=cause):
        ms.Space(PRODUCT, rules="open").imitate(s)


def test_bad_arguments():
    with pytest.raises(ms.InputError, match='needs rules="open"'):
        ms.Space(PRODUCT).imitate(ms.Schedule(PRODUCT))
    with pytest.raises(ms.InputError, match="a schedule of softmax"):
        ms.Space(PRODUCT, rules="open").imitate(ms.Schedule("softmax(m=4, n=4)"))
    with pytest.raises(ms.InputError, match="takes a schedule, got str"):
        ms.Space(PRODUCT, rules="open").imitate("s.split()")


@pytest.mark.parametrize("layout", [lambda k, j: (j // 8, k, j % 8), lambda k, j: (j, k)])
def test_a_layout_is_of_the_axes_even_after_their_loops_were_reordered(layout):
    schedule = ms.Schedule(PRODUCT)
    copy = schedule[schedule.cache_read("B", "global", "C")]
    copy.reorder("ax1", "ax0")
    copy.transform_layout(layout)
    assert str(played(schedule)) == str(schedule)
