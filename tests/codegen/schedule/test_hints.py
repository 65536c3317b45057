"""Prefetches, pragmas, separators, groups and `normalize`."""

import re

import pytest

import metaschedule as ms
from metaschedule.codegen.lowering import lower, tree
from support import assert_emulates, assert_refused, assert_replays, assert_right, programs

MATMUL = "matmul(m=12, n=40, k=50)"
BLURS = programs.blurs(9, 20)


def prefetched_offsets(s):
    """The constant part of each address, in elements, and whether it is for a write."""
    ir = ms.build(s).source()
    calls = re.findall(r"call void @llvm.prefetch.p0\(ptr (%\w+), i32 (\d)", ir)
    return [(int(re.search(rf"{at} = getel.*, i64 (-?\d+)\n", ir)[1]), int(w)) for at, w in calls]


def test_a_prefetch_asks_once_for_each_line_that_a_later_iteration_uses():
    s = ms.Schedule(MATMUL)
    s["C"].prefetch("A", "i", 2)
    assert prefetched_offsets(s) == [(100 + n, 0) for n in (0, 16, 32, 48)]
    assert re.search(r"prefetch|prfm", ms.build(s).source("asm"))
    assert "prfm" in ms.build(s, "arm-neon").source("asm")
    s = ms.Schedule(MATMUL)
    _, inner = s["C"].split("j", 8)
    s["C"].reorder("k", inner)
    s["C"].prefetch("B", "k", 3)
    s["C"].prefetch("C", "j_0", 1)
    assert prefetched_offsets(s) == [(8, 1), (120, 0), (127, 0)]
    assert_right(s)
    assert_replays(s)


def test_a_prefetch_covers_attached_stages_and_follows_its_loop():
    s = ms.Schedule(BLURS)
    for name in ("B1", "B0"):
        s[name].compute_at("B2", "y")
    s["B2"].prefetch("X", "y", 1)
    assert prefetched_offsets(s) == [(26 + 16 * n, 0) for n in range(12)] + [(26 * 8 - 1, 0)]
    s["B2"].unroll(s["B2"].split("y", 2)[1])
    assert "prefetch(X, y_1 + 1)" in str(s)
    assert_right(s)
    with pytest.raises(ms.ScheduleError, match="needs a CPU target"):
        ms.build(s, "cuda:sm_80")


@pytest.mark.parametrize(
    ("primitive", "message"),
    [
        (lambda s: s["B2"].prefetch("X", "y", 1), "nothing in that loop reads it. It uses: B2, B1"),
        (lambda s: s["B2"].prefetch("B1", "y", 1), "lasts for only one iteration"),
        (lambda s: s["B2"].prefetch("B0", "z", 1), "has no loop 'z'"),
        (lambda s: s["B2"].prefetch("B0", "y", 0), "offset must be positive"),
        (lambda s: s["B2"].vectorize("y"), "vectorized"),
        (lambda s: s["B1"].compute_root(), "nothing in that loop reads it"),
        (lambda s: s["B0"].compute_inline(), "nothing in that loop reads it"),
    ],
)
def test_a_prefetch_is_refused(primitive, message):
    s = ms.Schedule(BLURS)
    s["B1"].compute_at("B2", "y")
    s["B2"].prefetch("B0", "y", 1)
    assert_refused(s, primitive, message)


def test_a_gather_is_not_prefetched():
    table, rows = ms.placeholder((9, 4), name="T"), ms.placeholder(5, "int32", "rows")
    s = ms.Schedule(
        ms.Workload([table, rows], [ms.compute((5, 4), lambda i, j: table[rows[i], j])])
    )
    assert_refused(s, lambda s: s["compute"].prefetch("T", "i", 1), "gathered")


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize(
    ("steps", "unrolled"), [(2, ""), (3, "k"), (11, "k"), (12, "jk"), (60, "ijk")]
)
def test_auto_unroll_is_unroll_from_the_inside_out(target, steps, unrolled):
    s, by_hand = (ms.Schedule("matmul(m=5, n=4, k=3)") for _ in "ab")
    s["C"].pragma("i", " Auto_Unroll_Max_Step", steps)
    for loop in unrolled:
        by_hand["C"].unroll(loop)
    assert ms.build(s, target).source() == ms.build(by_hand, target).source()
    model = ms.CostModel(target)
    assert model.predict([s]) == model.predict([by_hand])


def test_a_pragma_reaches_attached_stages_and_an_inner_one_wins():
    s = ms.Schedule(programs.blurs(4, 3, count=2))
    s["B0"].compute_at("B1", "y")
    by_hand = s.copy()
    s["B1"].pragma("y", "auto_unroll_max_step", 15)
    s["B1"].pragma("x", "auto_unroll_max_step", 0)
    for each in (s, by_hand):
        each["B1"].split("y", 2)
    by_hand["B0"].unroll("y")
    by_hand["B0"].unroll("x")
    assert ms.build(s).source() == ms.build(by_hand).source()
    assert_right(s)
    assert_replays(s)


@pytest.mark.parametrize(("target", "product"), [("x86-avx2", "vfmadd"), ("cuda:sm_80", "fma.rn")])
def test_unrolling_that_is_not_explicit_is_left_to_llvm(target, product):
    s = ms.Schedule("matmul(m=5, n=4, k=7)")
    s["C"].pragma("i", "auto_unroll_max_step", 8)
    s["C"].pragma("i", "unroll_explicit", False)
    kernel = ms.build(s, target)
    assert len(re.findall("call float @llvm.fm", kernel.source())) == 1
    assert kernel.source("asm").count(product) == 7
    assert_right(s)
    assert_emulates(s)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("i", "import_llvm", 1), "expected one of: auto_unroll_max_step, unroll_explicit"),
        (("i", "unroll_explicit", 2), "the limit is 1"),
        (("i", "auto_unroll_max_step", -1), "at least 0"),
        (("i", "auto_unroll_max_step", "8"), "must be an integer"),
        (("z", "auto_unroll_max_step", 8), "has no loop"),
    ],
)
def test_a_pragma_is_refused(args, message):
    assert_refused(ms.Schedule(MATMUL), lambda s: s["C"].pragma(*args), message)


@pytest.mark.parametrize(
    ("separators", "elements"),
    [([], 4800), ([1], 3 * 1616), (["ax2"], 300 * 32), ([1, 2], 3 * 3216)],
)
def test_separate_rows_have_cache_lines_of_their_own(separators, elements):
    s = ms.Schedule("matmul(m=3, n=40, k=100)")
    packed = s[s.cache_read("B", "global", "C")]
    packed.transform_layout(lambda k, j: (j // 16, k, j % 16))
    before = ms.build(s).source()
    packed.set_axis_separators(separators)
    kernel = ms.build(s)
    assert kernel.scratch_bytes == -(-(4 * elements + 64) // 4096) * 4096
    assert (kernel.source() != before) == bool(separators)
    assert_right(s)
    assert_replays(s)
    assert_emulates(s)


@pytest.mark.parametrize(
    ("primitive", "message"),
    [
        (lambda s: s["B2"].set_axis_separators([1]), "it is an output"),
        (lambda s: s["B1"].set_axis_separators([0]), r"Those are: x \(1\)"),
        (lambda s: s["B1"].set_axis_separators([2]), "not an axis after the first"),
        (lambda s: s["B1"].set_axis_separators(["z"]), "not an axis after the first"),
        (lambda s: s["B1"].set_axis_separators([1, "x"]), "each once"),
        (lambda s: s["B1"].set_axis_separators(1), "must be a list"),
        (lambda s: s["B0"].transform_layout(lambda y, x: (x, y)), "do it before"),
    ],
)
def test_separators_are_refused(primitive, message):
    s = ms.Schedule(BLURS)
    s["B0"].set_axis_separators([1])
    assert_refused(s, primitive, message)


def test_a_group_is_attached_as_one_with_what_it_has_gained():
    s = ms.Schedule(programs.blurs(9, 20, count=4))
    group = s.create_group("B2", "B0")
    assert group.stages == ["B1", "B2"]
    assert s.create_group(["B2"], ["B0"], include_inputs=True).stages == ["B0", "B1", "B2"]
    assert s.create_group("B1").stages == ["B0", "B1"]
    cache = s.cache_write("B1", "local")
    s[cache].compute_at("B1", "y")
    at_root, by_hand = ms.build(s).source(), s.copy()
    group.compute_at("B3", "y")
    for name in ("B2", "B1"):
        by_hand[name].compute_at("B3", "y")
    assert ms.build(s).source() == ms.build(by_hand).source() != at_root
    assert_right(s)
    assert_replays(s)
    s[group.name].compute_root()
    assert ms.build(s).source() == at_root


@pytest.mark.parametrize(
    ("primitive", "message"),
    [
        (lambda s: s.create_group("X"), "is no stage"),
        (lambda s: s.create_group("B0", "B1"), "do not read its input 'B1'"),
        (lambda s: s.create_group("B0", "B0"), "at least one stage"),
        (lambda s: s.create_group("B1", "B0", "yes"), "True or False"),
        (lambda s: s["group"].split("y", 2), "takes only compute_at and compute_root"),
        (lambda s: s["group"].compute_at("B1", "y"), "inside itself"),
        (lambda s: s["group"].compute_at("B2", "z"), "has no loop"),
        (lambda s: s["group_1"].compute_at("B2", "y"), "its consumer B1 is outside"),
    ],
)
def test_a_group_is_refused(primitive, message):
    s = ms.Schedule(BLURS)
    s.create_group("B1")
    s.create_group("B0")
    assert_refused(s, primitive, message)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_few_statements_of_many_operations_are_not_unrolled_without_limit(target):
    x = ms.placeholder(4000, name="X")
    y = ms.compute(4000, lambda i: sum(ms.tanh(x[i] + n) for n in range(8)), "Y")
    s = ms.Schedule(ms.Workload([x], [y]))
    s["Y"].pragma("i", "auto_unroll_max_step", 4096)
    with pytest.raises(ms.ScheduleError, match="operations, and the limit is 524288"):
        ms.build(s, target)


def test_the_limit_is_for_each_loop_nest():
    x = ms.placeholder(9000, name="X")
    s = ms.Schedule(ms.Workload([x], ms.compute(9000, lambda i: (x[i], -x[i]), "Y")))
    for name in s.stages:
        s[name].unroll("i")
    assert tree.unrolled_size(lower(s, ms.target("cpu")).body) == 18000


def test_loops_start_at_zero_so_normalize_changes_nothing():
    x, k = ms.placeholder(9, name="X"), ms.reduce_axis((3, 8))
    s = ms.Schedule(ms.Workload([x], [ms.compute((), lambda: ms.sum(x[k], k), "S")]))
    before = str(s)
    assert "for k in range(5)" in before and "X[k + 3]" in before
    assert str(s.normalize()) == before and not s.trace
    assert_right(s)
