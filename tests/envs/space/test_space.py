import math
import os
import pickle
from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule import rules as R
from support import assert_right
from support.shapes import AWKWARD, EVERY_SHAPE

SCHEDULES = int(os.environ.get("RANDOM_SCHEDULES", 10))  # of each operator, under each preset
TARGET = "x86-avx2"


def decided(workload, rules="default", **answers):
    """The candidate with `answers`, whose names have _ for a dot, and else the first choices."""

    def choose(decision):
        return answers.get(decision.name.replace(".", "_"), decision.choices[0])

    return ms.Space(workload, TARGET, rules).build(choose)


def questions(candidate):
    return {decision.name: list(decision.choices) for decision in candidate.asked}


@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize("operator", AWKWARD)
def test_random_schedules_match_the_reference(operator, rules):
    rng = np.random.default_rng(0)
    for text in AWKWARD[operator]:
        space = ms.Space(text, rules=rules)
        for n in range(math.ceil(SCHEDULES / len(AWKWARD[operator]))):
            candidate = space.sample(rng, weighted=n % 2)  # which passes over rejected ones
            assert candidate.rejection is None
            assert_right(candidate.schedule)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_other_processors_vector_widths_match_the_reference(vector_bytes):
    target = replace(ms.target("cpu"), vector_bytes=vector_bytes, registers=32, cores=8)
    rng = np.random.default_rng(0)
    for workload in [*EVERY_SHAPE, *LARGER]:
        for _ in range(SCHEDULES // 16):
            assert_right(ms.Space(workload, target).sample(rng).schedule, target)


LARGER = [
    "matmul(m=211, n=307, k=523)",
    "matmul(m=3, n=5, k=20011, transpose_b=true)",
    "matmul(m=1, n=521, k=1031)",
    "dense(m=2, n=131, k=4099)",
    "conv2d(h=29, w=31, ci=37, co=44, padding=1, groups=1)",
    "conv2d(h=13, w=15, ci=67, co=35, kernel=1, channels_first=true)",
    "conv2d_transpose(h=5, w=6, ci=131, co=40, padding=1)",
    "softmax(m=3, n=30011)",
    "layer_norm(m=131, n=521)",
    "transpose((301, 203))",
    "einsum('ij->i', (5003, 13))",
]


@pytest.mark.parametrize("workload", LARGER)
def test_schedules_with_threads_blocks_and_packing_match_the_reference(workload):
    space, rng = ms.Space(workload), np.random.default_rng(0)
    for _ in range(SCHEDULES // 2):
        assert_right(space.sample(rng, weighted=False).schedule)


@pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512", "arm-neon"])
def test_under_the_default_rules_no_choice_is_a_dead_end(target):
    rng = np.random.default_rng(0)
    for workload in [*EVERY_SHAPE, *LARGER, *ms.dataset("suite")]:
        space = ms.Space(workload, target)
        for _ in range(6):
            candidate = space.build(lambda d: d.choices[rng.integers(len(d.choices))])
            assert candidate.rejection is None, workload


def test_padding_is_not_inlined_into_hundreds_of_gathers():
    """LLVM takes over ten seconds to compile them."""

    def places(axis, unroll):
        tile = {"conv_registers_w": 32, "conv_registers_h": 2, "conv_registers_o": 32}
        tile |= {"conv_registers_o": 1} if axis == "w" else {"conv_registers_w": 1}
        answers = {"conv_vector_axis": axis, "conv_depth": 32, "conv_unroll": unroll, **tile}
        return questions(decided("conv2d(h=32, w=32, ci=64, co=64, padding=1)", **answers))

    assert "inline" not in places("w", 32)["pad.location"]
    assert "inline" in places("w", 4)["pad.location"]
    assert "inline" in places("o", 32)["pad.location"]


@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize("workload", ["CBR:0", "SFM:0", "NRM:0"])
def test_replay_and_mutation(workload, rules):
    space, rng = ms.Space(workload, TARGET, rules), np.random.default_rng(0)
    parent = space.sample(rng)
    assert parent.decisions == space.sample(np.random.default_rng(0)).decisions
    assert pickle.loads(pickle.dumps(parent)).decisions == parent.decisions
    kept = []
    for _ in range(30):
        child = space.mutate(parent, rng)
        assert child.rejection is None and child.decisions != parent.decisions
        assert space.replay(child.decisions).schedule.trace == child.schedule.trace
        kept.append(len(child.key & parent.key) / len(parent.key))
    assert np.mean(kept) > 0.6
    with pytest.raises(ms.InputError, match="must be one of"):
        space.replay({})


@pytest.mark.parametrize(
    ("mutator", "name"),
    [
        (R.MutateTileSize(), ".tile."),
        (R.MutateComputeLocation(("location",)), "pad.location"),
        (R.MutateUnroll(), "unroll"),
        (R.MutateParallel(), ".jobs"),
    ],
)
def test_each_mutator_changes_its_own_kind(mutator, name):
    space, rng = ms.Space("C2D:2", TARGET, "legacy"), np.random.default_rng(0)
    pairs = [(parent, mutator(parent, rng)) for parent in (space.sample(rng) for _ in range(20))]
    assert sum(changes is not None for _, changes in pairs) >= 10
    for parent, changes in pairs:
        assert all(name in key for key in changes or ())
        assert changes is None or parent.decisions | changes != parent.decisions


def test_the_legacy_space_of_a_product():
    assert [weight for _, weight in R.LEGACY.mutators] == [0.90, 0.05, 0.03, 0.02]
    answers = {f"C_tile_{axis}_{level}": 2 for axis in "ij" for level in (1, 2, 3)}
    answers |= {
        "C_tile_j_3": 16,
        "C_tile_k_1": 4,
        "C_fusion": 2,
        "unroll": 16,
        "C_global_jobs": 128,
    }
    candidate = decided("matmul(m=96, n=128, k=12)", "legacy", **answers)
    asked = questions(candidate)
    assert asked["C.tile.i.3"] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48]
    assert (asked["C.fusion"], asked["unroll"]) == ([0, 1, 2], [0, 16, 64, 512])
    s = candidate.schedule
    loops = [
        (loop.kind, s["C.global"].extents[loop.name]) for loop in s.graph.stages["C.global"].loops
    ]
    assert loops == [
        ("parallel", 96), ("serial", 3), ("serial", 2), ("unroll", 2), ("unroll", 4), ("unroll", 2),
        ("vectorize", 16),
    ]  # fmt: skip
    assert s.graph.stages["C"].attachment.host == "C.global"
    assert s.graph.stages["C.global"].init_before == "k_0"


def test_legacy_factors_a_reduction_only_where_there_is_little_parallel_work():
    assert "squares.rfactor" in decided("NRM:0", "legacy").decisions
    assert not any("rfactor" in name for name in decided("GMM:0", "legacy").decisions)
    candidate = decided("NRM:0", "legacy", squares_rfactor="inner", squares_rfactor_tile=64)
    assert max(questions(candidate)["squares.rfactor.tile"]) == 64
    assert candidate.schedule.graph.stages["squares.rf"].definition.shape == (1, 64)
    narrow = decided("NRM:0", "legacy", squares_rfactor="inner", squares_rfactor_tile=32)
    assert narrow.schedule.graph.stages["squares.rf"].loops[-1].kind == "vectorize"


def test_a_prime_extent_gets_real_tiles_only_by_default():
    prime = "matmul(m=509, n=521, k=503)"
    assert decided(prime, "legacy").decisions["C.tile.j.3"] == 1
    candidate = decided(
        prime, C_vector_axis="j", C_registers_j=16, C_registers_i=6, C_pack_B="root"
    )
    assert list(candidate.schedule["C"].extents.values())[-2:] == [6, 16]
    trace = candidate.schedule.trace.as_python()
    assert "cache_read('B'" in trace and "(i1 // 16, i0, i1 % 16)" in trace


def inlined(rule, body, consumer=lambda b, i, j: b[i, j] + 1):
    a = ms.placeholder((8, 8), name="A")
    b = ms.compute((8, 8), lambda i, j: body(a, i, j), "B")
    workload = ms.Workload(a, ms.compute((8, 8), lambda i, j: consumer(b, i, j), "C"))
    return decided(workload, [rule]).schedule.stages


LOOSE = {
    "disallow_if_then_else": False,
    "require_injective": False,
    "require_ordered": False,
    "disallow_op": (),
}


@pytest.mark.parametrize(
    ("body", "setting"),
    [
        (lambda a, i, j: ms.exp(a[i, j]), {"disallow_op": ("exp",)}),
        (lambda a, i, j: ms.if_then_else(i < 3, a[i, j], 0), {"disallow_if_then_else": True}),
        (lambda a, i, j: a[i // 2, j], {"require_injective": True}),
        (lambda a, i, j: a[j, i], {"require_ordered": True}),
    ],
)
def test_what_strict_inlining_leaves(body, setting):
    assert (
        inlined(R.AutoInline(), body)
        == inlined(R.AutoInline(**LOOSE | setting), body)
        == ["B", "C"]
    )
    assert inlined(R.AutoInline(**LOOSE), body) == ["C"]


def test_the_other_ways_of_inlining():
    def double(a, i, j):
        return a[i, j] * 2

    def table(a, i, j):
        return ms.if_then_else(i < j, ms.exp(j), 0)

    assert inlined(R.AutoInline(), double) == ["C"]
    assert inlined(R.AutoInline(into_consumer=False), table) == ["C"]
    assert inlined(R.AutoInline(inline_const_tensor=False), table) == ["B", "C"]
    assert inlined(R.AutoInline(into_consumer=False, into_producer=True), double) == ["B"]
    twice = R.AutoInline(disallow_recompute=True)
    assert inlined(twice, double, lambda b, i, j: b[i, j] + b[j, i]) == ["B", "C"]


def test_read_caches_and_other_structures():
    rule = R.MultiLevelTiling(
        "SRSRS", cache_read="must", read_levels=(2,), cache_write="must", fusion_levels=(1,)
    )
    candidate = ms.Space("matmul(m=12, n=20, k=18)", rules=[rule]).sample(np.random.default_rng(0))
    assert candidate.schedule.stages == ["A.global", "B.global", "C.global", "C"]
    assert_right(candidate.schedule)


def split_rows(draft):
    factor = yield ms.Decision("rows", "tile", np.array([2, 3]))
    draft.schedule["C"].split("i", factor)


def test_dynamic_loops_are_rejected():
    rules = R.RuleSet([split_rows], [R.DisallowDynamicLoops()])
    assert decided("matmul(m=8, n=8, k=8)", rules, rows=2).rejection is None
    assert (
        decided("matmul(m=8, n=8, k=8)", rules, rows=3).rejection
        == "the extent of i_1 in C is dynamic"
    )
    assert ms.Space("matmul(m=7, n=8, k=8)", rules=rules).sample(np.random.default_rng(0)).rejection


def test_a_users_illegal_primitive_is_a_rejection_and_bad_rules_are_errors():
    small = "matmul(m=8, n=8, k=8)"
    assert "reduction loop" in decided(small, [lambda d: d.schedule["C"].parallel("k")]).rejection
    for rules, message in [
        ("fancy", "unknown rule set 'fancy'; expected one of: default, relaxed, legacy"),
        ([R.AutoInline], "a rule's instance"),
        ([lambda draft: (yield 3)], "must yield a Decision"),
        ([lambda draft: draft.schedule["C"].split("i", 2)], "must return None"),
        ([lambda draft: (yield ms.Decision("x", "tile", [1]))] * 2, "a second time"),
    ]:
        with pytest.raises(ms.InputError, match=message):
            decided(small, rules)
