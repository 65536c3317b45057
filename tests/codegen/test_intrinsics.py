"""`TensorIntrinsic`, and `tensorize` on a CPU."""

import pickle
import re
import subprocess
import sys

import pytest

import metaschedule as ms
from support import assert_refused, assert_replays, assert_right, checker

OUTER = """
define void @outer(ptr %a, i64 %lda, ptr %b, i64 %ldb, ptr %c, i64 %ldc) {
  %row = load <8 x float>, ptr %b, align 4
  %a1 = getelementptr float, ptr %a, i64 %lda
  %c1 = getelementptr float, ptr %c, i64 %ldc
  call void @update(ptr %a, <8 x float> %row, ptr %c)
  call void @update(ptr %a1, <8 x float> %row, ptr %c1)
  ret void
}
define void @update(ptr %a, <8 x float> %row, ptr %c) alwaysinline {
  %x = load <1 x float>, ptr %a, align 4
  %xs = shufflevector <1 x float> %x, <1 x float> poison, <8 x i32> zeroinitializer
  %old = load <8 x float>, ptr %c, align 4
  %new = call <8 x float> @llvm.fmuladd.v8f32(<8 x float> %xs, <8 x float> %row, <8 x float> %old)
  store <8 x float> %new, ptr %c, align 4
  ret void
}
"""
DIFFERENCE = """
define void @kernel(ptr %x, ptr %y) {
  %next = getelementptr i32, ptr %x, i64 1
  %a = load <4 x i32>, ptr %next, align 4
  %b = load <4 x i32>, ptr %x, align 4
  %d = sub <4 x i32> %a, %b
  store <4 x i32> %d, ptr %y, align 4
  ret void
}
"""
TILE = "matmul(m=2, n=8, k=1)"
outer = ms.TensorIntrinsic(TILE, OUTER, "outer")


def differences(n, step=1):
    x = ms.placeholder(n + step, "int32", "X")
    return ms.Workload([x], [ms.compute(n, lambda i: x[i + step] - x[i], "Y")])


difference = ms.TensorIntrinsic(differences(4), DIFFERENCE.replace("\n", "\r\n"), "kernel")


def tiled(workload="matmul(m=6, n=24, k=5)", rows=2):
    s = ms.Schedule(workload)
    io, jo, ii, ji = s["C"].tile("i", "j", rows, 8)
    s["C"].reorder(io, jo, "k", ji, ii)
    return s


@pytest.mark.parametrize("text", ["matmul(m=6, n=24, k=5)", "dense(m=7, n=29, k=5)"])
def test_whole_tiles_are_the_intrinsics_and_tails_plain_loops(text):
    s = tiled(text)
    s["C"].parallel("i_0")
    assert "<8 x float>" not in ms.build(s).source()
    s["C"].tensorize("j_1", outer)
    assert "call void @intrinsic." in ms.build(s).source()
    assert "intrinsic." not in ms.build(s).source("asm").partition("ret")[0]  # it is inlined
    assert_right(s)
    assert_replays(s)
    assert "fmla" in ms.build(s, "arm-neon").source("asm")


def test_it_matches_by_structure_whatever_the_names_orders_and_layouts():
    x, w = ms.placeholder((9, 3), name="X"), ms.placeholder((16, 2, 3), name="W")
    r, c = ms.reduce_axis(2, "r"), ms.reduce_axis(3, "c")
    conv = ms.compute((8, 16), lambda p, o: ms.sum(w[o, r, c] * x[p + r, c], [r, c]), "conv")
    s = ms.Schedule(ms.Workload([x, w], [conv]))
    po, oo, pi, oi = s["conv"].tile("p", "o", 2, 8)
    s["conv"].reorder("r", po, oo, "c", pi, oi)
    assert_refused(s, lambda s: s["conv"].tensorize(pi, outer), "contiguous last dimension")
    packed = s[s.cache_read("W", "local", "conv")]
    packed.transform_layout(lambda o, r, c: (o // 8, r, c, o % 8))
    packed.compute_at("conv", oo)
    s["conv"].tensorize(pi, outer)
    assert_right(s)


def test_a_map_with_two_reads_of_one_tensor():
    s = ms.Schedule(differences(19))
    s["Y"].tensorize(s["Y"].split("i", 4)[1], difference)
    assert_right(s)
    s = ms.Schedule(differences(16, step=2))
    inner = s["Y"].split("i", 4)[1]
    assert_refused(s, lambda s: s["Y"].tensorize(inner, difference), "not indexed as that is")


@pytest.mark.parametrize(
    ("schedule", "loop", "message"),
    [
        (tiled(rows=3), "j_1", "its axes are i = 2, j = 8, k = 1, and the loops j_1 = 8, i_1 = 3"),
        (tiled(), "k", "its axes are"),
        (tiled("matmul(m=6, n=7, k=5)"), "j_1", "every tile is cut short"),
        (tiled("matmul(m=6, n=24, k=5, dtype=float64)"), "j_1", "a sum of float32, and the stage"),
        (tiled("matmul(m=6, n=24, k=5, transpose_b=true)"), "j_1", "contiguous"),
    ],
)
def test_a_stage_that_differs_is_refused(schedule, loop, message):
    assert_refused(schedule, lambda s: s["C"].tensorize(loop, outer), message)


def test_another_expression_is_refused():
    x = ms.placeholder(9, "int32")
    s = ms.Schedule(ms.Workload([x], [ms.compute(4, lambda i: x[i + 1] + x[i], "Y")]))
    assert_refused(s, lambda s: s["Y"].tensorize("i", difference), "expressions differ")


@pytest.mark.parametrize(
    ("primitive", "message"),
    [
        (lambda s: s["C"].reorder("i_1", "k"), "must be the innermost"),
        (lambda s: s["C"].vectorize("j_0"), "under a vectorized loop"),
        (lambda s: s["C"].split("j_1", 2), "already tensorized"),
        (lambda s: s["B.local"].compute_at("C", "j_1"), "attached inside it"),
        (lambda s: s["B.local"].transform_layout(lambda k, j: (j, k)), "contiguous"),
        (lambda s: s.rfactor("C", "k"), "tensorized"),
    ],
)
def test_a_later_primitive_cannot_break_the_match(primitive, message):
    s = tiled()
    s.cache_read("B", "local", "C")
    s["C"].tensorize("j_1", outer)
    assert_refused(s, primitive, message)


@pytest.mark.parametrize(
    ("workload", "code", "message"),
    [
        (TILE, OUTER.replace("%row, <8 x float> %old)", "%row, <8 x float> %xs)"), "should be"),
        (TILE, OUTER.replace("ptr %a, i64 %lda\n", "ptr %a, i64 1\n"), "is not its workload"),
        (TILE, OUTER.replace("ptr %c, i64 %ldc\n", "ptr %c, i64 8\n"), "writes outside"),
        (TILE, OUTER.replace("ret void", "return"), "not valid LLVM IR"),
        (TILE, OUTER.replace("@outer", "@other"), r"define void @outer\(ptr %A, i64 %A.stride0"),
        (TILE, OUTER.replace(", i64 %ldb", ""), "must have: define"),
        (TILE, OUTER + "declare void @llvm.x86.sse2.pause()", "name their sets"),
        (TILE, OUTER.replace("@update(ptr %a1", "@gone(ptr %a1")
         + "declare void @gone(ptr, <8 x float>, ptr)", "this process lacks"),
        (TILE, None, "as text"),
        ("dense(m=2, n=8, k=1)", OUTER, "must be one stage"),
        ("matmul(m=2, n=8, k=1, dtype=float16)", OUTER, "accumulates in float32"),
    ],
)  # fmt: skip
def test_an_intrinsic_is_refused(workload, code, message):
    with pytest.raises(ms.InputError, match=message):
        ms.TensorIntrinsic(workload, code, "outer")


def test_a_target_that_cannot_run_it_is_refused():
    s = tiled()
    s["C"].tensorize("j_1", ms.TensorIntrinsic(TILE, OUTER, "outer", requires=" +AVX512F"))
    assert "vfmadd" in ms.build(s, "x86-avx512").source("asm")
    for target, message in (("x86-avx2", "needs avx512f"), ("cuda:sm_80", "needs a CPU target")):
        with pytest.raises(ms.ScheduleError, match=message):
            ms.build(s, target)


def test_a_trace_alone_cannot_have_code_run_but_a_pickle_can():
    s = tiled()
    s["C"].tensorize("j_1", outer)
    foreign = ms.Schedule.from_json(s.workload, s.trace.to_json().replace("%old", "%former"))
    assert str(foreign) == str(s) and ms.CostModel().predict([foreign])[0] > 0
    with pytest.raises(ms.ScheduleError, match="no file may bring code"):
        ms.build(foreign)
    assert [each.status for each in ms.measure([s, foreign])] == ["ok", "compile_error"]
    script = "import pickle, sys, metaschedule as ms; ms.build(pickle.load(sys.stdin.buffer))"
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(s), check=True)


def test_code_that_names_no_alignment_is_not_taken_to_have_one():
    s = tiled()
    s["C"].tensorize(
        "j_1", ms.TensorIntrinsic(TILE, OUTER.replace(", align 4", ""), "outer", "sse2")
    )
    assert not re.search(r"vmovaps.*\(", ms.build(s, "x86-avx2").source("asm"))


def test_the_trial_and_the_check_set_a_bytes_top_bit():
    many = ms.placeholder(32, "uint8")
    wide = ms.Workload([many], [ms.compute(32, lambda i: many[i].astype("int32"))])
    code = """define void @widen(ptr %x, ptr %y) {
      %a = load <32 x i8>, ptr %x
      %b = zext <32 x i8> %a to <32 x i32>
      store <32 x i32> %b, ptr %y
      ret void
    }"""
    ms.TensorIntrinsic(wide, code, "widen")
    with pytest.raises(ms.InputError, match="is not its workload"):
        ms.TensorIntrinsic(wide, code.replace("zext", "sext"), "widen")
    assert checker(wide).inputs[0].max() > 127
