import itertools
import random

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.lowering import lower, tree
from metaschedule.codegen.schedule.primitives.loops import MAX_RELATIONS
from metaschedule.codegen.schedule.stage import SCOPES, TAGS
from metaschedule.cost_model.features.rows import describe_all
from metaschedule.envs.space.open import limits
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.limits import full_extents
from metaschedule.envs.space.open.moves import OFFERED, PRIMITIVES
from metaschedule.envs.space.open.position import Position
from metaschedule.envs.space.open.rule import moves_in
from support import assert_emulates, assert_right, fuzzed, programs, random_inputs
from support.open_space import wild
from support.shapes import EVERY_SHAPE

CPU = ms.target("cpu")
PROGRAMS = [programs.argmax, programs.variance, programs.running_sum, programs.recurrent]


def workloads(seed):
    rng = np.random.default_rng(seed)
    return [
        ms.generate(rng, int(rng.integers(1, 7)), max_flops=10**5),
        fuzzed.workload(random.Random(seed)),
        ms.workload(EVERY_SHAPE[rng.integers(len(EVERY_SHAPE))]),
        PROGRAMS[seed % len(PROGRAMS)](),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_every_episode_on_a_cpu_compiles_and_matches_the_reference(seed):
    rng, checked = np.random.default_rng(seed), 0
    for workload in workloads(seed):
        space = ms.Space(workload, rules="open")
        for candidate in (*space.samples(rng, 2), wild(space, rng, stop=0.6)):
            assert candidate.rejection is None
            if describe_all([candidate], CPU)[1][0] < 0.02:  # a very slow one is only lowered
                assert_right(candidate.schedule)
                checked += 1
            lower(candidate.schedule, CPU)
    assert checked >= 8


def test_episodes_agree_with_numpy():
    workload = ms.workload("dense(m=19, n=37, k=23, activation=relu)")
    inputs, rng = random_inputs(workload), np.random.default_rng(0)
    x, w, bias = inputs
    expected = np.maximum(x @ (w if w.shape[0] == 23 else w.T) + bias, 0)
    for candidate in ms.Space(workload, rules="open").samples(rng, 20):
        np.testing.assert_allclose(ms.build(candidate)(*inputs), expected, atol=1e-4)


def test_on_a_gpu_an_episode_is_rejected_or_right():
    rng, bound, rejected = np.random.default_rng(0), 0, 0
    for workload in ("matmul(m=12, n=20, k=9)", "softmax(m=5, n=19)"):
        space = ms.Space(workload, "cuda:sm_80", "open")
        for _ in range(30):
            candidate = space.build(lambda each: each.choices[rng.integers(len(each.choices))])
            used = {step.primitive for step in candidate.schedule.trace}
            assert "parallel" not in used
            rejected += candidate.rejection is not None
            if candidate.rejection is None and "bind" in used:
                bound += 1
                assert_emulates(candidate.schedule)
    assert bound >= 4 and rejected >= 4


def every_move(position, name):
    """All that could be written, with a few factors."""
    graph = position.graph
    for stage in graph.stages.values():
        loops = list(stage.loops.positions)
        values = {
            "loop": loops, "to": loops, "factor": [2], "tag": TAGS, "axis": [0],
            "tensor": [*graph.inputs, *graph.stages], "kind": position.target.dot_kinds,
            "scope": [each for each in SCOPES if each in position.scopes],
        }  # fmt: skip
        if "host" in (arguments := PRIMITIVES[name].arguments):
            for host in graph.stages.values():
                yield from [(name, stage.name, host.name, loop.name) for loop in host.loops]
        else:
            for given in itertools.product(*map(values.get, arguments)):
                yield (name, stage.name, *given)


def changes_nothing(position, move):
    stage = position.graph.stages[move[1]]
    if move[0] in ("vectorize", "parallel", "unroll", "bind"):
        return full_extents(stage)[move[2]] == 1
    if move[0] in ("compute_at", "reverse_compute_at"):
        return stage.attachment == (*move[2:], move[0] != "compute_at")
    if move[0] == "fuse":
        return move[2] == stage.loops[-1].name
    return move[2:] in ((stage.scope,), (move[-1], move[-1])) and move[0] != "cache"


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize("seed", range(4))
def test_a_move_is_offered_exactly_if_its_primitive_takes_it(seed, target):
    rng, compared = np.random.default_rng(seed), 0
    for workload in workloads(seed):
        space = ms.Space(workload, target, "open")
        game = Game(workload, space.target)
        for played in moves_in(wild(space, rng).decisions)[:12]:
            assert game.play(played)
        position = Position(game.schedule.graph, space.target)
        offered = set()
        for move in (e for name in position.choices() for e in position.completions((name,))):
            ends = [(e[0], e[-1]) if isinstance(e, range) else (e,) for e in move]
            for whole in itertools.product(*ends):
                if whole[0] != "pack" or whole[3] > 1 or whole[2] != whole[4]:
                    assert position.objection(whole) is None, whole
            offered.add(tuple(2 if isinstance(e, range) else e for e in move))
        for name in OFFERED[space.target.backend]:
            if name in ("pack", "add_unit_loop") or not position.has_room_for_stage:
                continue  # these have limits of their own
            for move in every_move(position, name):
                if not changes_nothing(position, move):
                    assert (move in offered) == (position.objection(move) is None), move
                    compared += 1
    assert compared > 100


def test_slow_moves_are_offered():
    game = Game(ms.workload("dense(m=64, n=64, k=64)"), CPU)
    for move in [
        ("cache", "C", "A", "global"),
        ("compute_at", "A.global", "C", "k"),
        ("split", "C", "j", 63),
        ("vectorize", "C", "i"),
        ("parallel", "C", "j_1"),
    ]:
        assert game.play(move), move
    assert not game.play(("vectorize", "C", "k"))
    assert_right(game.schedule)


def test_unrolling_stops_at_the_limit():
    workload = ms.workload("matmul(m=512, n=512, k=512)")
    game, most = Game(workload, CPU), limits.limits_of(workload).statements
    assert game.play(("unroll", "C", "k", 512))
    assert game.position.choices(("unroll", "C", "i")) == range(2, 3)
    assert game.play(("unroll", "C", "i", 2))
    assert not {"unroll", "vectorize"} & set(game.position.choices())
    assert "the limit is" in game.position.objection(("vectorize", "C", "j"))
    assert most <= tree.unrolled_size(lower(game.schedule, CPU).body) < 1.1 * most


def test_an_episode_that_never_stops_ends_at_the_limit():
    space = ms.Space("matmul(m=8, n=8, k=8)", rules="open")
    candidate = space.build(lambda each: each.choices[1])
    assert len(candidate.schedule.trace) == limits.limits_of(space.workload).moves
    assert candidate.rejection is None


def test_a_loop_cannot_be_split_and_fused_again_without_end():
    game = Game(ms.workload("matmul(m=12, n=12, k=12)"), CPU)
    stage, rounds = game.schedule["C"], 0
    while rounds < 10 and game.play(("split", "C", stage.loops[0], 5)):
        assert game.play(("reorder", "C", *stage.loops[:2]))
        if not game.play(("fuse", "C", stage.loops[0])):
            break
        rounds += 1
    assert rounds == 5 and len(stage.loops[0]) < 200
    assert_right(game.schedule)


def test_rfactor_does_not_renew_the_limit_on_fusions():
    game, name = Game(ms.workload("matmul(m=2, n=2, k=60)"), CPU), "C"
    for _ in range(4):
        stage = game.schedule[name]
        for _ in range(4):
            if game.play(("split", name, stage.loops[-1], 7)):
                assert game.play(("reorder", name, *stage.loops[-2:]))
                game.play(("fuse", name, stage.loops[-2]))
        assert game.play(("split", name, stage.loops[-1], stage.extents[stage.loops[-1]]))
        assert game.play(("rfactor", name, stage.loops[-2], 0))
        name += ".rf"
        assert limits.longest_index(game.schedule.graph.stages[name].definition) < 10_000


def test_no_loop_gets_more_iterations_than_a_factor_may_have():
    game = Game(ms.workload("matmul(m=1, n=1, k=16384)"), CPU)
    stage = game.schedule["C"]
    for less in range(1, 29):  # each split leaves an outer loop of 2
        assert game.play(("split", "C", stage.loops[-1], 16384 - less))
    while game.play(("fuse", "C", stage.loops[-2])):
        pass
    assert stage.extents[stage.loops[-1]] == 16356 * 2**26
    assert game.play(("split", "C", stage.loops[-1], 16356 * 2**26))


def test_a_stage_with_all_the_splits_and_fusions_that_it_may_have_is_offered_no_more():
    schedule = ms.Schedule("matmul(m=2, n=2, k=2)")
    for _ in range(MAX_RELATIONS // 2 - 1):
        schedule["C"].fuse(schedule["C"].fuse(), schedule["C"].loops[1])
    schedule["C"].split("j", 2)
    assert {"split", "fuse"} <= set(Position(schedule.graph, CPU).choices())
    schedule["C"].split("k", 2)
    assert not {"split", "fuse", "add_unit_loop"} & set(Position(schedule.graph, CPU).choices())


def test_every_factor_can_be_reached_in_questions_of_32_choices():
    space = ms.Space("matmul(m=2, n=2, k=40000)", rules="open")
    for factor in (1, 2, 31, 33, 37, 1024, 1025, 32769, 39999, 40000):
        game = Game(space.workload, CPU)
        assert game.play(("split", "C", "k", factor))
        candidate = space.replay(game.decisions)
        assert candidate.schedule["C"].extents["k_1"] == factor
        assert moves_in(candidate.decisions) == game.moves
        assert max(len(each.choices) for each in candidate.asked) <= 32
