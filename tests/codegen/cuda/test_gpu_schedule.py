"""The GPU primitives, by hand: their values, the code that they change, and their refusals."""

import re

import numpy as np
import pytest

import metaschedule as ms
from support import assert_emulates, assert_right
from support.ptxas import assemble

TARGET = "cuda:sm_80"
X, Y, Z = "threadIdx.x", "threadIdx.y", "threadIdx.z"


def ptx(s):
    kernel = assert_emulates(s)
    assemble(kernel)
    return kernel.source("ptx")


def tiled(workload="matmul(m=24, n=20, k=30)"):
    """Blocks of 8 × 8 threads, with both operands in shared memory."""
    s = ms.Schedule(workload)
    c = s["C"]
    io, jo, ii, ji = c.tile("i", "j", 8, 8)
    ko, _ = c.split("k", 8)
    for loop, tag in ((io, "blockIdx.y"), (jo, "blockIdx.x"), (ii, Y), (ji, X)):
        c.bind(loop, tag)
    for tensor in "AB":
        cache = s[s.cache_read(tensor, "shared", "C")]
        cache.compute_at("C", ko)
        cache.bind("ax0", Y)
        cache.bind("ax1", X)
    return s


def rows(shape, reducer=ms.sum, dtype="float32"):
    a, k = ms.placeholder(shape, dtype, "A"), ms.reduce_axis(shape[1], "k")
    return ms.Schedule(ms.Workload(a, ms.compute(shape[0], lambda i: reducer(a[i, k], k), "C")))


def test_a_shared_tile_holds_what_the_whole_block_reads_between_two_barriers():
    s = tiled()
    assert "A.shared: shared buffer of 8 × 8 float32" in str(s)
    text = ptx(s)
    assert text.count("bar.sync") == 2 and ".reqntid 8, 8, 1" in text and "%ctaid.y" in text


@pytest.mark.parametrize("buffers", [2, 3, 6])
def test_double_buffering_copies_ahead_with_one_barrier_a_step(buffers):
    s = tiled()
    s["A.shared"].double_buffer(buffers)
    s["B.shared"].double_buffer()
    text = ptx(s)
    assert text.count("bar.sync") == 1 and re.search(rf"wait_group\s+{buffers - 2}", text)
    assert ms.build(s, TARGET).code.launches[0].shared_bytes == buffers * 2 * 8 * 8 * 4


def test_storage_align_pads_rows_on_a_gpu_and_on_a_cpu():
    s = tiled()
    s["A.shared"].storage_align("ax0", 8, 1)
    assert assert_emulates(s).code.launches[0].tiles[0].buffer.size == 8 * 9
    s = ms.Schedule("softmax(m=5, n=16)")
    plain = ms.build(s).fingerprint
    s["exp"].storage_align("i", 16, 3)
    assert ms.build(s).fingerprint != plain
    assert_right(s)


def test_virtual_threads_share_one_fetch_and_interleave_their_work():
    s = ms.Schedule("matmul(m=4, n=32, k=6)")
    virtual, thread = s["C"].split("j", 8)
    s["C"].bind("i", "blockIdx.x")
    s["C"].bind(virtual, "vthread.x")
    s["C"].bind(thread, X)
    s[s.cache_read("B", "shared", "C")].compute_at("C", "k")
    s["B.shared"].bind(s["B.shared"].split("ax1", 8)[1], X)
    text = ptx(s)
    assert "buffer of 32 float32" in str(s)
    assert (text.count("fma.rn"), text.count("bar.sync"), text.count("ld.global")) == (4, 2, 2)


@pytest.mark.parametrize(("n", "vector"), [(64, True), (66, False)])
def test_a_vectorized_loop_loads_16_bytes_only_where_that_is_aligned(n, vector):
    s = ms.Schedule(f"elementwise(shape=(3, {n}), ops=relu)")
    stage = s[s.stages[0]]
    thread, lane = stage.split(stage.loops[1], 4)
    stage.bind(thread, X)
    stage.vectorize(lane)
    assert bool(re.search(r"ld\.global\.nc\.(v4\.b32|v2\.b64)", ptx(s))) == vector


def test_an_unrolled_loop_reads_no_step_that_a_condition_leaves_out():
    a = ms.placeholder(3, name="A")
    s = ms.Schedule(ms.Workload(a, ms.compute(4, lambda i: ms.if_then_else(i < 3, a[i], 0), "C")))
    s["C"].unroll("i")
    assert ptx(s).count("ld.global") == 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_asynchronous_copy_may_depend_on_a_function_of_data(dtype):
    a, gate = ms.placeholder((4, 8), dtype, "A"), ms.placeholder(4, dtype, "G")
    b = ms.compute((4, 8), lambda i, j: ms.if_then_else(ms.tanh(gate[i]) > 0.3, a[i, j], 0), "B")
    s = ms.Schedule(ms.Workload([a, gate], ms.compute((4, 8), lambda i, j: b[i, 7 - j], "C")))
    s["C"].bind("j", X)
    s["B"].compute_at("C", "i")
    s["B"].set_scope("shared")
    s["B"].bind("j", X)
    s["B"].double_buffer()
    assert "cp.async.ca" in ptx(s)


def test_a_full_block_with_too_many_accumulators_spills_and_so_can_still_launch():
    s = ms.Schedule("matmul(m=96, n=1024, k=8)")
    s["C"].reorder("j", "k", "i")
    s["C"].bind("j", X)
    s["C"].unroll("i")
    assert assemble(ms.build(s, TARGET)) > 0


def test_the_max_of_negative_rows_by_11_threads_takes_nothing_from_idle_lanes():
    s = rows((1024, 11), ms.max)
    s["C"].bind("i", "blockIdx.x")
    s["C"].bind("k", X)
    a = -1 - np.random.default_rng(0).random((1024, 11), "float32")
    for threads in (11, 32, 45):
        s["C"].env_threads(X, threads)
        np.testing.assert_array_equal(ms.build(s, TARGET).emulate(a), a.max(axis=1))


def test_rows_of_26_threads_that_straddle_warps_do_not_race():
    s = rows((16, 26))
    s["C"].bind("i", Y)
    s["C"].bind("k", X)
    assert "shfl.sync.down" in ptx(s)


@pytest.mark.parametrize("threads", [2, 3, 8, 17, 31, 32, 33, 64, 100, 341])
@pytest.mark.parametrize("tags", [(Y, X), (X, Y)])
def test_any_number_of_threads_reduces_on_any_axis(threads, tags):
    kinds = [(ms.sum, "int64"), (ms.min, "float16"), (ms.max, "uint8"), (ms.sum, "float64")]
    s = rows((7, 350), *kinds[threads % 4])
    block, row = s["C"].split("i", 3)
    s["C"].bind(block, "blockIdx.x")
    s["C"].bind(row, tags[0])
    s["C"].bind(s["C"].split("k", threads)[1], tags[1])
    text = assert_emulates(s).source("ptx")
    assert ("bar.sync" not in text) == (tags[1] == X and 32 % threads == 0)


def test_a_reduction_spans_two_axes_of_threads_after_rfactor():
    s = rows((5, 210))
    partial = s.rfactor("C", s["C"].split("k", 42)[1])
    outer, inner = s["C"].split(s["C"].loops[1], 6)
    for loop, tag in (("i", Y), (outer, Z), (inner, X)):
        s["C"].bind(loop, tag)
    s[partial].compute_at("C", inner)
    ptx(s)


def test_a_store_predicate_picks_the_thread_that_stores():
    s = rows((3, 40))
    s["C"].bind("k", X)
    first = ptx(s)
    s["C"].set_store_predicate(" ThreadIdx.X", 39)
    assert ptx(s) != first and "stored by threadIdx.x == 39" in str(s)


def on_tensor_cores(workload="matmul(m=30, n=20, k=40, dtype=float16)", offset=8):
    s = ms.Schedule(workload)
    *operands, c = s.to_gemm("C", (16, 16, 16))
    s["C"].reindex(c)
    mo, no, mi, ni = s[c].tile("m", "n", 16, 16)
    ko, _ = s[c].split("k", 16)
    s[c].reorder(ko, mi, ni)
    s[c].bind(mo, "blockIdx.x")
    s[c].set_scope("fragment")
    s[c].tensorize(mi, "mma")
    s["C"].reverse_compute_at(c, no)
    s["C"].tensorize("m", "per_lane")
    for name in operands:
        fragment = s[s.cache_read(name, "fragment", c)]
        fragment.compute_at(c, ko)
        fragment.tensorize(fragment.loops[1], "ldmatrix" if offset else "per_lane")
        if offset:
            s[name].compute_at(c, ko)
            s[name].set_scope("shared")
            s[name].storage_align(s[name].loops[1], 16, offset)
            s[name].bind(s[name].loops[2], X)
        else:
            s[name].compute_inline()
    return s


@pytest.mark.parametrize("a", [False, True])
@pytest.mark.parametrize("b", [False, True])
def test_ldmatrix_and_mma_take_operands_in_either_order(a, b):
    workload = f"matmul(m=30, n=20, k=40, transpose_a={a}, transpose_b={b}, dtype=float16)"
    text = ptx(on_tensor_cores(workload))
    assert text.count("mma.sync") == 2 and text.count("x4.trans") == a + (not b)


def test_mma_takes_its_registers_in_the_order_that_ldmatrix_gave_them():
    text = ptx(on_tensor_cores())
    loaded = " ".join(re.findall(r"ldmatrix\S+ \{(.*?)\}", text))
    operands = re.findall(r"mma\S+\s+\{.*\s+\{(.*?)\},\s+\{(.*?)\}", text)
    assert len(operands) == 2 and all(a in loaded and b in loaded for a, b in operands)


def test_fragments_load_straight_from_global_memory():
    text = ptx(on_tensor_cores(offset=0))
    assert "mma.sync" in text and "shared" not in text


@pytest.mark.parametrize(
    "workload",
    [
        "conv2d(h=5, w=6, ci=4, co=6, padding=1, groups=2)",
        "conv1d_transpose(w=5, ci=2, co=3, kernel=3, stride=2, padding=1)",
        "conv1d(w=9, ci=3, co=5, channels_first=true, dtype=int8)",
    ],
)
def test_to_gemm_and_reindex_keep_the_values_on_a_cpu_too(workload):
    s = ms.Schedule(workload)
    *_, c = s.to_gemm("conv", (4, 8, 5))
    assert [n % step for n, step in zip(s[c].extents.values(), (1, 4, 8, 5), strict=True)] == [
        0
    ] * 4
    assert s["conv"].reindex(c) == ["b", "m", "n"]
    s["conv"].reverse_compute_at(c, s[c].split("m", 2)[0])
    assert_right(s)


def test_padding_adds_nothing_even_beside_an_infinity():
    s = ms.Schedule("conv1d_transpose(w=5, ci=2, co=3, kernel=3, stride=2)")
    s.to_gemm("conv", (4, 4, 8))
    x, w = np.ones((1, 5, 2), "float32"), np.ones((3, 2, 3), "float32")
    x[0, 2] = np.inf
    np.testing.assert_array_equal(ms.build(s, TARGET).emulate(x, w), s.workload.reference(x, w))


def test_the_gemm_view_gives_roles_tiles_and_layouts():
    s = ms.Schedule("matmul(m=64, n=96, k=32)")
    c = s["C"]
    i, j, k = (c.split(a, factors=f) for a, f in zip("ijk", ([4, 2], [8, 4], [2, 8]), strict=True))
    c.reorder(i[0], j[0], i[1], j[1], *k, i[2], j[2])
    for loop, tag in ((i[0], "blockIdx.y"), (j[0], "blockIdx.x"), (i[1], Y), (j[1], X)):
        c.bind(loop, tag)
    for loop in (k[2], i[2], j[2]):
        c.unroll(loop)
    assert not c.gemm.is_k_sliced
    c.bind(k[1], Z)
    view = c.gemm
    assert view.is_k_sliced and [view.roles[e] for e in k] == ["serial", "group", "tensorized"]
    assert [view.group_tile(e).sizes for e in "ABC"] == [(8, 16), (16, 32), (8, 32)]
    assert [view.thread_tile(e).sizes for e in "ABC"] == [(2, 8), (8, 4), (2, 4)]
    assert list(map(str, view.group_tile("A").start)) == ["i_0 * 8", "k_0 * 16"]
    assert str(view.thread_tile("B").start[1]) == "j_0 * 32 + j_1 * 4"
    ptx(s)

    view = ms.Schedule("conv2d(h=8, w=6, ci=4, co=10)")["conv"].gemm
    layout = [("h", 3), ("w", 4), ("rw", 3), ("c", 4)]
    assert view.to_bmnk(layout) == [("M", 12), ("K", 12)]
    assert view.from_bmnk([("M", 12), ("K", 12)]) == layout
    with pytest.raises(ms.InputError, match="5 does not divide"):
        view.from_bmnk([("M", 5)])


@pytest.mark.parametrize(
    ("primitive", "cause"),
    [
        (lambda s: s["C"].bind("k_1", "blockIdx.z"), "reduction loop.*rfactor"),
        (lambda s: s["C"].bind("k_1", "vthread"), "reduction loop"),
        (lambda s: s["C"].bind("k_1", X), "j_1 is bound to it already"),
        (lambda s: s["C"].bind("k_1", "warp"), "unknown tag 'warp'"),
        (lambda s: s["C"].split("j_1", 2), "already bound to threadIdx.x"),
        (lambda s: s["C"].set_store_predicate(X, 0), "would be lost"),
        (lambda s: s["C"].double_buffer(), "first be computed at a loop"),
        (lambda s: s["A.shared"].double_buffer(9), "9 buffers; the limit is 8"),
        (lambda s: s["C"].storage_align("i", 2, 1), "it is an output"),
        (lambda s: s["A.shared"].storage_align("k", 2, 1), "its axes are: ax0, ax1"),
        (lambda s: s["A.shared"].storage_align("ax0", 2, 2), "less than the factor"),
        (lambda s: s["C"].tensorize("k_0", "mma"), "two float16 tensors"),
        (lambda s: s["A.shared"].tensorize("ax0", "ldmatrix"), "copy of a float16"),
        (lambda s: s.to_gemm("C"), "before scheduling"),
        (lambda s: s.to_gemm("A.shared"), "not a sum of products"),
    ],
)
def test_an_illegal_primitive_says_why_and_changes_nothing(primitive, cause):
    s = tiled()
    before = str(s), len(s.trace)
    with pytest.raises(ms.ScheduleError, match=cause):
        primitive(s)
    assert (str(s), len(s.trace)) == before


def test_a_reindexed_stage_stays_where_its_whole_tensor_is():
    s = ms.Schedule("dense(m=4, n=5, k=6)")
    s["C"].reindex(s.to_gemm("C")[2])
    for primitive in (
        s["C"].compute_inline,
        s["biased"].reverse_compute_inline,
        lambda: s["C"].compute_at("biased", "i"),
        lambda: s["biased"].reverse_compute_at("C", "m"),
        lambda: s.cache_write("C", "local"),
        lambda: s["C"].transform_layout(lambda b, m, n: (b, n, m)),
    ):
        with pytest.raises(ms.ScheduleError, match="has been reindexed"):
            primitive()


def cached(s, scope, loop="i"):
    s[s.cache_read("B", scope, "C")].compute_at("C", loop)
    return s[f"B.{scope}"]


def written(s, scope, loop):
    s["C"].reverse_compute_at(s.cache_write("C", scope), loop)
    return s[f"C.{scope}"]


@pytest.mark.parametrize(
    ("primitives", "cause"),
    [
        (lambda s, c: c.bind("i", X), "70000 threads in a block; the limit on cuda:sm_80 is 1024"),
        (lambda s, c: c.bind("j", Z), "400 threads on threadIdx.z; the limit on cuda:sm_80 is 64"),
        (lambda s, c: c.bind("i", "blockIdx.y"), "70000 blocks on blockIdx.y.* is 65535"),
        (lambda s, c: cached(s, "shared"), "800000 bytes of shared memory.* is 166912"),
        (lambda s, c: cached(s, "local"), "800004 bytes of local memory.* is 524288"),
        (lambda s, c: c.bind("i", "vthread"), "unrolls to 1400.. statements.*16384"),
        (lambda s, c: c.parallel("i"), "bind it instead"),
        (lambda s, c: c.fuse("j", "k"), "fuses a reduction loop"),
        (lambda s, c: s.cache_read("B", "shared", "C"), "read by another launch"),
        (
            lambda s, c: cached(s, "shared", "j").bind("ax0", "blockIdx.x"),
            "only a stage at the top",
        ),
        (lambda s, c: written(s, "local", "i").bind("j", X), "other threads cannot read"),
        (lambda s, c: written(s, "shared", "i").bind("j", "blockIdx.x"), "cannot wait"),
        (lambda s, c: (c.bind("j", X), cached(s, "global", "j").bind("ax0", X)), "bound to it"),
        (lambda s, c: (c.bind("j", X), c.env_threads(X, 64)), "needs 64 .* has 400"),
        (lambda s, c: (c.bind("k", X), c.set_store_predicate(X, 500)), "there are 500"),
        (lambda s, c: (c.bind("j", X), cached(s, "local", "j").double_buffer()), "serial or unr"),
    ],
)
def test_what_a_device_could_not_run_is_refused_with_the_limit_and_the_amount(primitives, cause):
    s = ms.Schedule("matmul(m=70000, n=400, k=500)")
    primitives(s, s["C"])
    with pytest.raises(ms.ScheduleError, match=cause):
        ms.build(s, TARGET)


def test_each_architecture_has_its_own_limit_of_shared_memory():
    s = ms.Schedule("matmul(m=2, n=100, k=500)")
    cached(s, "shared")
    assert ".target sm_90" in assert_emulates(s, "cuda:sm_90").source("ptx")
    with pytest.raises(ms.ScheduleError, match="200000 bytes"):
        ms.build(s, "CUDA: sm_80")


def test_tensorized_stages_that_do_not_fit_are_refused():
    with pytest.raises(ms.ScheduleError, match=r"rows of C\.a that start on 16 bytes"):
        ms.build(on_tensor_cores(offset=4), TARGET)
    s = ms.Schedule("matmul(m=16, n=16, k=20, dtype=float16)")
    s["C"].tensorize("i", "mma")
    with pytest.raises(ms.ScheduleError, match="k of C has 20"):
        ms.build(s, TARGET)
    s = ms.Schedule("matmul(m=16, n=16, k=16, dtype=float16)")
    s["C"].tensorize("i", "mma")
    with pytest.raises(ms.ScheduleError, match="A must be a fragment"):
        ms.build(s, TARGET)
    s = on_tensor_cores()
    s["C"].compute_root()
    with pytest.raises(ms.ScheduleError, match="another launch"):
        ms.build(s, TARGET)


def test_a_gpus_schedule_is_refused_on_a_cpu_and_a_cpus_kernel_is_not_emulated():
    with pytest.raises(ms.ScheduleError, match=r"uses threadIdx\.y, which needs a CUDA target"):
        ms.build(tiled(), "x86-avx2")
    with pytest.raises(ms.InputError, match="only a CUDA kernel"):
        ms.build("matmul(m=1, n=1, k=1)").emulate()
