"""`FuseChains`. `RANDOM_CHAINS=2000` fuzzes it with that many workloads."""

import os
import random
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

import metaschedule as ms
from support import assert_replays, assert_right, chains
from support.open_space import outline, played

CHAINS = int(os.environ.get("RANDOM_CHAINS", 24))
TARGET = replace(ms.target("x86-avx512"), cores=2)
UNFUSED = [rule for rule in ms.rules.DEFAULT.rules if rule != ms.rules.FuseChains()]
BLOCKS = [
    "attention(b=2, length=70, heads=3, d=24)",
    "feed_forward(m=75, d=40, hidden=100)",
    "inverted_residual(h=30, w=21, ci=8, hidden=48)",
    "inverted_residual(h=40, w=21, ci=8, hidden=40, co=12, stride=2)",
]


def fused(space, rng):
    """A random candidate that fuses wherever it is asked, or None if it never is."""

    def choose(decision):
        first = int(decision.name.endswith(".chain"))
        return decision.choices[rng.integers(first, len(decision.choices))]

    candidate = space.build(choose)
    assert candidate.rejection is None
    return candidate if any(name.endswith(".chain") for name in candidate.decisions) else None


def test_random_chains_are_right_and_the_compiled_space_agrees_with_real_schedules():
    count = 0
    for seed in range(CHAINS):
        dice, rng = random.Random(seed), np.random.default_rng(seed)
        workload = chains.workload(dice)
        target = replace(ms.target(dice.choice(("cpu", "cpu-128"))), cores=dice.choice((1, 2, 5)))
        if candidate := fused(ms.Space(workload, target), rng):
            count += 1
            slow = ms.Space(workload, target, [*ms.rules.DEFAULT.rules, lambda draft: None])
            other = slow.replay(candidate.decisions)
            assert (other.asked, other.schedule.trace) == (
                candidate.asked,
                candidate.schedule.trace,
            )
            np.testing.assert_array_equal(*ms.feature_matrix([candidate, other])[0])
            assert_right(candidate.schedule, target)
    assert count > 0.6 * CHAINS


@pytest.mark.parametrize("text", BLOCKS)
def test_a_fused_block_is_one_nest_that_replays_and_can_be_imitated(text):
    workload, rng = ms.workload(text), np.random.default_rng(0)
    space = ms.Space(workload.with_constants(*workload.inputs[1:]), TARGET)
    assert space.compiled
    for _ in range(3):
        schedule = fused(space, rng).schedule
        stages = schedule.graph.stages.values()
        assert len([e for e in stages if e.definition.reducer and not e.attachment]) <= 2
        assert outline(played(schedule, TARGET)) == outline(schedule)
    assert_replays(schedule)


def test_long_attention_is_sampled_fused_in_memory_linear_in_the_tokens():
    for length in (2048, 8192, 32768):
        space = ms.Space(f"attention(b=1, length={length}, heads=4, d=64)", TARGET)
        candidates = space.samples(np.random.default_rng(0), 100)
        rows, names = ms.feature_matrix(candidates)
        buffers = rows[:, names.index("buffer_bytes_in_all")]
        assert buffers.max() < 2**14 * length  # one head's scores would be 4 * length**2 bytes


def test_an_inner_contraction_keeps_its_tile_its_epilogue_and_an_operand_packed_outside():
    space = ms.Space("attention(b=1, length=512, heads=4, d=64)", TARGET)
    answers = {"values.chain": 48, "scores.pack.K": "root", "scores.vector_axis": "j"}
    answers |= {"scores.registers.j": 64, "scores.registers.i": 6, "scores.depth": 64}
    s = space.replay(answers | {"values.chain.h": 1}, np.random.default_rng(0)).schedule
    stages = s.graph.stages
    assert stages["scaled"].attachment.host == "values" and not stages["K.global"].attachment
    assert stages["scores"].attachment.host == "scaled"
    assert s.nests.storage("scores").box.extents == (1, 1, 6, 64)
    assert s.nests.storage("scaled").box.extents == (1, 1, 48, 512)


@pytest.mark.parametrize("text", BLOCKS)
def test_decisions_that_do_not_name_the_chain_replay_unfused(text):
    slow = [*ms.rules.DEFAULT.rules, lambda draft: None]
    for old in ms.Space(text, TARGET, UNFUSED).samples(np.random.default_rng(0), 3):
        for rules in ("default", slow):
            new = ms.Space(text, TARGET, rules).replay(old.decisions)
            assert new.schedule.trace == old.schedule.trace and new.decisions != old.decisions


def test_a_contraction_whose_every_result_needs_all_of_the_one_before_is_not_asked():
    a, b, c = (ms.placeholder((64, 64), name=name) for name in "ABC")
    k, m = ms.reduce_axis(64, "k"), ms.reduce_axis(64, "m")
    first = ms.compute((64, 64), lambda i, j: ms.sum(a[i, k] * b[k, j], k), "first")
    last = ms.compute((64, 64), lambda i, j: ms.sum(first[k, m] * (c[i, k] + c[m, j]), [k, m]))
    assert fused(ms.Space(ms.Workload([a, b, c], [last]), TARGET), np.random.default_rng(0)) is None


def test_the_schedule_so_far_runs_while_a_chain_is_being_fused():
    env = gym.make("MetaSchedule-v0", workload=BLOCKS[0], reward="model").unwrapped
    env.reset(seed=0)
    for n in range(12):
        env.step(1)
        if n % 4 == 3:
            assert_right(env.partial)
    assert env.partial.graph.stages["scores"].attachment
