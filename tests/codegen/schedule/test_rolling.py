"""A rolling buffer is small, gives the right values, and computes each point once."""

import itertools
import math

import pytest

import metaschedule as ms
from metaschedule.codegen import affine
from support import assert_emulates, assert_refused, assert_replays, assert_right, programs

BLURS = programs.blurs(11, 19)  # B0, B1, B2


def evaluations(s, name):
    nest = s.nests[name]
    loops = [var for var, _ in nest.outer] + list(nest.vars)
    guards, host = list(nest.guards), nest.host
    guards += [guard for guard in host.guards if set(guard.vars) <= set(loops)]
    points = (
        dict(zip(loops, map(affine.constant, point), strict=True))
        for point in itertools.product(*(range(var.extent) for var in loops))
    )
    return sum(all(guard.substitute(point).const >= 0 for guard in guards) for point in points)


def by_rows(stage):
    return "y"


def by_points(stage):
    return "x"


def by_tiles(stage):
    return stage.tile("y", "x", 3, 4)[1]


def by_split_rows(stage):
    return stage.split("y", 4)[1]


def by_rows_of_tiles(stage):
    return stage.tile("y", "x", 4, 8)[2]


def by_unrolled_rows(stage):
    stage.unroll("y", 3)
    stage.vectorize("x")
    return "y"


def rolled(place, workload=BLURS, names=("B1", "B0")):
    s = ms.Schedule(workload)
    loop = place(s["B2"])
    for name in names:
        s[name].compute_at("B2", loop)
        s[name].rolling_buffer()
    return s


@pytest.mark.parametrize(
    ("place", "rows"),
    [(by_rows, 3), (by_points, 3), (by_tiles, 5), (by_split_rows, 3), (by_rows_of_tiles, 6),
     (by_unrolled_rows, 3)],
)  # fmt: skip
def test_nothing_is_computed_twice(place, rows):
    s = rolled(place)
    assert s.nests.storage("B1").box.extents == (rows, 21)
    assert evaluations(s, "B1") == math.prod(BLURS.tensors["B1"].shape)
    assert_right(s)
    assert_replays(s)
    assert_emulates(s)
    for name in ("B1", "B0"):
        s[name].vectorize("x")
    assert_right(s)


def test_the_code_changes():
    s = ms.Schedule(BLURS)
    s["B1"].compute_at("B2", "y")
    before = ms.build(s).source()
    s["B1"].rolling_buffer()
    assert ms.build(s).source() != before and "rolling" in str(s)


def test_each_thread_rolls_its_own_strip():
    def strips(stage):
        outer, inner = stage.split("y", 4)
        stage.parallel(outer)
        return inner

    s = rolled(strips)
    assert evaluations(s, "B1") == (11 + 2 * 3) * 21
    assert_right(s)


def test_a_block_of_a_gpu_rolls_in_shared_memory():
    def strips(stage):
        outer, inner = stage.split("x", 8)
        stage.reorder(outer, "y")
        stage.bind(outer, "blockIdx.x")
        stage.bind(inner, "threadIdx.x")
        return "y"

    s = rolled(strips)
    for name in ("B1", "B0"):
        s[name].set_scope("shared")
        s[name].bind("x", "threadIdx.x")
    assert_emulates(s)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_reduction_rolls_behind_padding_and_under_a_loop_that_moves_nothing(dtype):
    x, k, r = ms.placeholder((17, 6), dtype, "X"), ms.reduce_axis(6), ms.reduce_axis(4, "r")
    rows = ms.compute(17, lambda y: ms.sum(x[y, k], k), "rows")
    padded = ms.compute(19, lambda y: ms.if_then_else((y > 0) & (y < 18), rows[y - 1], 0), "pad")
    out = ms.compute((8, 3), lambda y, c: ms.max(padded[2 * y + r] * (c + 1), r), "out")
    s = ms.Schedule(ms.Workload([x], [out]))
    s["pad"].compute_inline()
    s["rows"].compute_at("out", "c")
    s["rows"].reorder("k", "y")
    s["rows"].rolling_buffer()
    assert evaluations(s, "rows") == 17 * 6
    assert_right(s)


def under_a_late_start(s):
    s["B0"].rolling_buffer()


@pytest.mark.parametrize(
    ("primitive", "message"),
    [
        (lambda s: s["B2"].rolling_buffer(), "computed at a loop of its consumer"),
        (lambda s: s["B1"].compute_root(), "computed at a loop of its consumer"),
        (lambda s: s["B2"].parallel("y"), "no serial loop around it slides"),
        (lambda s: s["B2"].fuse("y", "x"), "no serial loop around it slides"),
        (lambda s: s["B1"].double_buffer(), "double-buffered"),
        (under_a_late_start, "from that loop's first iteration"),
    ],
)
def test_it_is_refused_now_or_when_a_later_primitive_would_break_it(primitive, message):
    s = rolled(by_rows, names=["B1"])
    s["B0"].compute_at("B1", "y")
    assert_refused(s, primitive, message)
