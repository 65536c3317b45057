"""Schedules that have given wrong results in other compilers, each with its near relations."""

import re

import numpy as np
import pytest

import metaschedule as ms
from support import assert_right


def chain(length):
    a = ms.placeholder(length, name="A")
    c = ms.compute(length, lambda i: a[i], "C")
    return ms.Schedule(ms.Workload(a, ms.compute(length, lambda i: c[i], "D")))


@pytest.mark.parametrize("kind", [None, "vectorize", "unroll", "parallel"])
@pytest.mark.parametrize(("length", "inner", "outer"), [(48, 10, 32), (48, 32, 10), (47, 5, 7)])
def test_nested_tail_guards(length, inner, outer, kind):
    s = chain(length)
    _, tail = s["C"].split("i", factor=inner)
    loop, _ = s["D"].split("i", factor=outer)
    s["C"].compute_at("D", loop)
    if kind:
        getattr(s["C"], kind)(tail)
    assert_right(s)


@pytest.mark.parametrize("factor", [1, 7, 32, 200])
@pytest.mark.parametrize("at", [0, 1])
def test_reverse_compute_at_writes_all_of_the_output(factor, at):
    a, b = ms.placeholder(100, name="A"), ms.placeholder(100, name="B")
    c = ms.compute(100, lambda i: a[i] + b[i], "C")
    d = ms.compute(100, lambda i: c[i] + c[i], "D")
    s = ms.Schedule(ms.Workload([a, b], ms.compute(100, lambda i: d[i] + a[i], "E")))
    loop = s["D"].split("i", factor=factor)[at]
    s["E"].reverse_compute_at("D", loop)
    assert_right(s)
    s["C"].compute_at("D", loop)
    assert_right(s)


def doubled(outputs="C", side=127, offset=0):
    a = ms.placeholder((128, 128), name="A")
    b = ms.compute((128, 128), lambda i, j: 2 * a[i, j], "B")
    c = ms.compute((side, side), lambda i, j: b[j + offset, i] + 1, "C")
    return ms.Schedule(ms.Workload(a, [{"B": b, "C": c}[name] for name in outputs]))


@pytest.mark.parametrize("offset", [0, 1])
def test_reverse_inline_into_a_larger_producer(offset):
    s = doubled(offset=offset)
    s["B"].vectorize(s["B"].split("j", factor=16)[1])
    s["C"].reverse_compute_inline()
    assert s.stages == ["B"]
    assert_right(s)


@pytest.mark.parametrize("offset", [0, 1])
def test_reverse_compute_at_in_a_larger_producer(offset):
    s = doubled(offset=offset)
    s["C"].reverse_compute_at("B", s["B"].tile("i", "j", 10, 24)[1])
    assert_right(s)


def test_no_output_vanishes():
    s = doubled("BC", 128)
    for attempt in (
        s["B"].compute_inline,
        s["C"].compute_inline,
        s["C"].reverse_compute_inline,
        lambda: s["B"].compute_at("C", "i"),
    ):
        with pytest.raises(ms.ScheduleError, match="is an output"):
            attempt()
    s["C"].reverse_compute_at("B", "i")
    assert_right(s)


@pytest.mark.parametrize("reducer", [ms.sum, ms.max, ms.min])
@pytest.mark.parametrize("part", [0, 1])
def test_rfactor_of_a_split_that_does_not_divide(reducer, part):
    a, k = ms.placeholder((128, 128), name="A"), ms.reduce_axis(128, "k")
    s = ms.Schedule(ms.Workload(a, ms.compute(128, lambda i: reducer(a[i, k] - 5, k), "B")))
    loop = s["B"].split("k", factor=10)[part]
    partial = s.rfactor("B", loop)
    assert s[partial].extents[loop] == (13, 10)[part]
    assert_right(s)
    s[partial].vectorize(loop)
    assert_right(s)


@pytest.mark.parametrize("kind", ["vectorize", "parallel"])
def test_a_reduction_loop_is_not_independent(kind):
    s = ms.Schedule(ms.einsum("ik->i", (64, 64)))
    outer, inner = s["C"].split("k", factor=8)
    for loop in (inner, s["C"].fuse("i", outer)):
        with pytest.raises(ms.ScheduleError, match="reduction loop"):
            getattr(s["C"], kind)(loop)
    assert_right(s)


@pytest.mark.parametrize("vectorize", [False, True])
def test_padding_computed_at_a_tile(vectorize):
    s = ms.Schedule("pool2d(h=225, w=225, c=1, kernel=7, stride=1, padding=3, kind=sum)")
    s["pad"].compute_at("pool", s["pool"].tile("h", "w", 80, 80)[1])
    assert list(s["pad"].extents.values()) == [1, 86, 86, 1]
    if vectorize:
        s["pad"].vectorize(s["pad"].loops[2])
    assert_right(s)


@pytest.mark.parametrize("width", [8, 11, 16])
def test_idle_lanes_do_not_win_a_maximum(width):
    a, k = ms.placeholder((1024, 11), name="A"), ms.reduce_axis(11, "k")
    s = ms.Schedule(ms.Workload(a, ms.compute(1024, lambda i: ms.max(a[i, k], k), "B")))
    lanes = s["B"].split("k", factor=width)[1]
    s[s.rfactor("B", lanes, -1)].vectorize(lanes)
    s["B"].unroll(lanes)
    negative = -1 - np.random.default_rng(0).random((1024, 11), np.float32)
    np.testing.assert_array_equal(ms.build(s)(negative), negative.max(1))


@pytest.mark.parametrize("factor", [4, 7, 13, 30])
@pytest.mark.parametrize("direction", ["producer", "consumer"])
def test_attachment_under_a_fusion_split_across_rows(factor, direction):
    s = ms.Schedule("dense(m=9, n=13, k=5, bias=false)")
    host = "relu" if direction == "producer" else "C"
    outer, _ = s[host].split(s[host].fuse("i", "j"), factor=factor)
    if direction == "producer":
        s["C"].compute_at(host, outer)
    else:
        s["relu"].reverse_compute_at(host, outer)
    s[host].parallel(outer)
    assert_right(s)


def test_a_buffer_is_read_again_after_threads_have_written_it():
    s = ms.Schedule(ms.einsum("ij->j", (31, 19)))
    cache = s.cache_read("A", "global", "C")
    s[cache].compute_at("C", "j")
    s[cache].parallel("ax0")
    s["C"].unroll("j", factor=4)
    s["C"].unroll("i")
    assert_right(s)


def test_a_stage_that_nothing_reads_cannot_go_inside_its_own_producer():
    x = ms.placeholder(4, name="X")
    a = ms.compute(4, lambda i: x[i] + 1, "A")
    dead = ms.compute(4, lambda i: a[i] * 2, "dead")
    y = ms.compute(4, lambda i: ms.if_then_else(i < 4, a[i], dead[i]), "Y")
    s = ms.Schedule(ms.Workload([x], [y]))
    with pytest.raises(ms.ScheduleError, match="nothing reads it"):
        s["dead"].compute_at("A", "i")


def test_a_follower_does_not_lose_the_points_that_face_its_hosts_padding():
    x = ms.placeholder(64, name="X")
    a = ms.compute(64, lambda i: x[i] + 1, "A")
    y = ms.compute(65, lambda i: ms.if_then_else(i < 64, a[i], 0), "Y")
    s = ms.Schedule(ms.Workload([x], [y]))
    s["A"].transform_layout(lambda i: (i % 3, i // 3))
    with pytest.raises(ms.ScheduleError, match="may point into padding"):
        s["Y"].reverse_compute_at("A", "ax1")


def test_a_reindexed_stage_has_features():
    s = ms.Schedule("matmul(m=2, n=2, k=2)")
    s["C"].reindex(s.to_gemm("C")[2])
    assert 0 < ms.CostModel().predict([s])[0] < 1


@pytest.mark.parametrize(("source", "dtype"), [("float64", "int8"), ("int64", "int32")])
def test_a_narrowing_store_of_one_lane_writes_one_element(source, dtype):
    x = ms.placeholder(3, source, "X")
    s = ms.Schedule(ms.Workload([x], [ms.compute(3, lambda i: x[i].astype(dtype), "Y")]))
    s["Y"].vectorize("i")
    cache = s.cache_read("X", "local", "Y")
    s[cache].transform_layout(lambda i: [2 - i])
    s["Y"].reverse_compute_at(cache, "ax0")
    assert not re.search(r"vpextr[dq].*\(%r", ms.build(s, "x86-avx512").source("asm"))
    assert_right(s)


def test_a_masked_load_of_two_registers_reads_neither_whole():
    x, y = (ms.placeholder(3, "float64", name) for name in "XY")
    half = ms.compute(3, lambda i: (x[i] * y[i]).astype("float16"), "H")
    s = ms.Schedule(ms.Workload([x, y], [ms.compute(3, lambda i: half[i], "Z")]))
    s["H"].compute_at("Z", "i")
    s["H"].vectorize(s["H"].split("i", 5)[1])
    code = ms.build(s, "x86-avx2").source("asm")
    assert "vmaskmovpd" in code and not re.search(r"vmulpd\s+-?\d*\(%r[^i]", code)
    assert_right(s)


def test_a_padded_stage_prints_after_it_is_reindexed():
    x = ms.placeholder(6, name="X")
    a = ms.compute(6, lambda i: x[i] + 1, "A")
    b = ms.compute((2, 3), lambda i, j: a[3 * i + j], "B")
    s = ms.Schedule(ms.Workload([x], [ms.compute((2, 3), lambda i, j: -b[i, j], "Y")]))
    s["B"].set_axis_separators(["j"])
    s["B"].storage_align("j", 2, 1)
    s["B"].reindex("A")
    assert "separate rows from dimension 1" in str(s)
    assert_right(s)


def test_no_primitive_takes_a_number_that_its_trace_could_not_hold():
    with pytest.raises(ms.ScheduleError, match="the limit is 2"):
        ms.Schedule("matmul(m=2, n=2, k=2)")["C"].set_store_predicate("threadIdx.x", 2**63)
