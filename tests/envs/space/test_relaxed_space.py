"""The space of `rules="relaxed"`."""

import gymnasium as gym
import numpy as np
import pytest
from fuzz.checks import check

import metaschedule as ms
from metaschedule.envs.space.openings import openings
from support import assert_right
from support.onnx_models import Model, assert_close, by_runtime

CONV = ms.workload("conv2d(h=7, w=7, ci=32, co=32, padding=1)").with_constants("W")
WORKLOADS = [
    ms.workload("conv_bn_relu(h=9, w=14, ci=19, co=40, padding=1, n=2)").with_constants("W"),
    "conv2d(h=11, w=6, ci=20, co=18, channels_first=true, padding=1)",
    ms.workload("conv2d(h=9, w=9, ci=16, co=36, groups=2, dilation=2)").with_constants("W"),
    ms.workload("conv2d(h=6, w=7, ci=16, co=24, dtype=float16)").with_constants("W"),
    CONV.in_model(2**26, finite_constants=True),
]


def relaxed_openings(workload, target="cpu"):
    found = openings(ms.Space(workload, target, "relaxed"), np.random.default_rng(0))
    return [each.candidate for each in found]


def test_the_default_rules_decisions_replay_as_the_direct_algorithm():
    old = ms.Space(CONV).sample(np.random.default_rng(0))
    assert (
        ms.Space(CONV, rules="relaxed").replay(old.decisions).schedule.trace == old.schedule.trace
    )


@pytest.mark.parametrize("number", range(len(WORKLOADS)))
def test_the_favourite_of_each_algorithm_is_right_between_fences(number):
    target = ("cpu", "cpu-256", "cpu-128")[number % 3]
    candidates = relaxed_openings(WORKLOADS[number], target)
    algorithms = {each.decisions["conv.algorithm"] for each in candidates}
    assert algorithms == {"direct", "F(2x2,3x3)", "F(4x4,3x3)"}
    for each in candidates:
        assert each.schedule.trace.is_relaxed == (each.decisions["conv.algorithm"] != "direct")
        if each.schedule.trace.is_relaxed:
            assert check(each.schedule, target)


def test_uniform_samples_and_their_mutations_are_right_and_replay():
    space, rng = ms.Space(WORKLOADS[0], rules="relaxed", hints=False), np.random.default_rng(0)
    for parent in space.samples(rng, 4):
        child = space.mutate(parent, rng)
        assert child.rejection is None
        assert str(space.replay(child.decisions).schedule) == str(child.schedule)
        assert_right(child.schedule)


def test_the_transforms_and_the_epilogue_are_in_one_nest_and_the_weights_run_ahead():
    best = relaxed_openings(WORKLOADS[0])[0].schedule
    roots = [line for line in str(best).splitlines() if line.startswith("#")]
    assert len(roots) == 2 and roots[0].endswith("ahead of time") and roots[1] == "# relu"


@pytest.mark.parametrize("size", [56, 14])
def test_the_estimate_knows_that_larger_tiles_need_less_arithmetic(size):
    text = f"conv2d(h={size}, w={size}, ci={3584 // size}, co={3584 // size}, padding=1)"
    found = relaxed_openings(ms.workload(text).with_constants("W"), "x86-avx512")
    seconds = ms.CostModel("x86-avx512").predict(found)
    by_name = {
        e.decisions["conv.algorithm"]: s for e, s in zip(found[::-1], seconds[::-1], strict=True)
    }
    assert by_name["direct"] / 5 < by_name["F(4x4,3x3)"] < by_name["direct"] / 1.5


@pytest.mark.parametrize(
    "text", ["GMM:0", "C2D:0", "DEP:0", "conv2d(h=8, w=8, ci=8, co=8, dtype=int8)"]
)
def test_with_nothing_to_relax_it_is_the_compiled_default_space(text):
    spaces = [ms.Space(text, rules=rules) for rules in ("relaxed", "default")]
    relaxed, default = (each.sample(np.random.default_rng(0)) for each in spaces)
    assert spaces[0].compiled and relaxed.decisions == default.decisions


def test_other_rules_offer_no_relaxed_primitive_and_reject_one():
    def by_hand(draft):
        draft.schedule.winograd("conv", 2)

    rng = np.random.default_rng(0)
    for rules in ("default", "legacy", "open"):
        candidates = ms.Space(CONV, rules=rules).samples(rng, 5, weighted=False)
        assert not any(each.schedule.trace.is_relaxed for each in candidates)
    assert "the open space has no winograd" in ms.ScheduleTools(CONV, reward="model").apply(
        's.winograd("conv")'
    )
    assert "relaxed primitive" in ms.Space(CONV, rules=[by_hand]).replay({}).rejection
    by_hand.is_relaxed = True
    assert ms.Space(CONV, rules=[by_hand]).replay({}).rejection is None
    assert ms.Space(CONV, rules=[ms.rules.Winograd()]).rules.is_relaxed


def test_a_gpu_takes_the_name_and_keeps_its_default_rules():
    space = ms.Space(CONV, "cuda:sm_80", "relaxed")
    assert space.rules.rules == ms.rules.DEFAULT_CUDA.rules and not space.rules.is_relaxed


@pytest.mark.parametrize("observation", ["flat", "graph", "text"])
def test_an_episode_can_choose_each_algorithm(observation):
    env = gym.make(
        "MetaSchedule-v0", workload=CONV, rules="relaxed", reward="model", observation=observation,
        dense=True,
    )  # fmt: skip
    for first in range(3):
        env.reset(seed=0)
        seen, total, done, *_ = env.step(first)
        while not done:
            assert seen in env.observation_space
            seen, reward, done, *_ = env.step(0)
            total += reward
        assert total > 0.3 and env.unwrapped.partial.trace.is_relaxed == bool(first)


def test_a_residual_block_from_onnx_gives_the_runtimes_values(tmp_path):
    m = Model()
    x = m.input(1, 16, 9, 10)
    inner = m.Relu(m.Conv(x, m.weight(16, 16, 3, 3), m.weight(16), pads=[1] * 4))
    block = m.Relu(m.Add(m.Conv(inner, m.weight(16, 16, 3, 3), pads=[1] * 4), inner))
    path = m.save(m.Conv(block, m.weight(8, 16, 3, 3), m.weight(8), pads=[0, 1, 2, 0]), tmp_path)

    def kernel_of(workload):
        return ms.build(next(e for e in relaxed_openings(workload) if e.schedule.trace.is_relaxed))

    (got,) = ms.Network(ms.tasks_from_onnx(path), kernel_of)(m.feeds).values()
    assert_close(got, *by_runtime(path, m.feeds).values())
