"""Long float32 sums of like-signed terms, judged by NumPy in float64."""

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.cuda.lower import lower
from metaschedule.codegen.lowering import summation, tree
from support import assert_emulates, assert_right, on_gpu
from support.ptxas import assemble

GPU = "cuda:sm_80"


def hard_terms(shape, axis=-1):
    """Equal terms, whose roundings all lean one way; and tiny ones after a large one."""
    lopsided = np.full(shape, 2.0**-24 * 0.99, "float32")
    np.moveaxis(lopsided, axis, 0)[0] = 1
    return [np.full(shape, 0.1, "float32"), lopsided]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=0)


def samples(workload, target, count, rules="default"):
    space, rng = ms.Space(workload, target, rules), np.random.default_rng(0)
    drawn = [space.sample(rng) for _ in range(count)]
    return [each.schedule for each in drawn if each.rejection is None]


def test_a_sum_goes_on_growing_after_two_to_the_24_terms():
    kernel = ms.build(ms.einsum("ij->", (4096, 8192)))
    assert kernel(np.ones((4096, 8192), "float32")) == 33_554_432


def test_a_sum_of_two_to_the_30_terms():
    x, i, j = ms.placeholder(2**15), ms.reduce_axis(2**15, "i"), ms.reduce_axis(2**15, "j")
    workload = ms.Workload(x, ms.compute((), lambda: ms.sum(x[j], [i, j])))
    terms = np.full(2**15, 0.1, "float32")
    for schedule in (ms.Schedule(workload), *samples(workload, "cpu", 2)):
        assert_close(ms.build(schedule)(terms), terms.sum(dtype="f8") * 2**15)


@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize(
    ("subscripts", "shape", "axis"),
    [
        ("i->", (1700,), 0),
        ("i->", (3_000_017,), 0),
        ("ij->i", (3, 70_001), 1),
        ("ij->j", (40_009, 19), 0),
        ("ijk->j", (1201, 5, 1009), 0),
    ],
)
def test_every_schedule_of_a_long_sum_is_accurate(subscripts, shape, axis, rules):
    workload = ms.einsum(subscripts, shape)
    cases = [(x, np.einsum(subscripts, x, dtype="f8")) for x in hard_terms(shape, axis)]
    for schedule in (ms.Schedule(workload), *samples(workload, "cpu", 4, rules)):
        kernel = ms.build(schedule)
        for x, want in cases:
            assert_close(kernel(x), want)


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_a_deep_product_is_accurate(target):
    workload = ms.workload("matmul(m=9, n=20, k=30011)")
    b = np.ones((30011, 20), "float32")
    for schedule in samples(workload, target, 4):
        kernel = ms.build(schedule, target)
        for a in hard_terms((9, 30011)):
            got = kernel(a, b) if target == "cpu" else kernel.emulate(a, b)
            assert_close(got, a.astype("f8") @ b)


@pytest.mark.parametrize("shape", [(1, 600_011), (3, 50_021)])
def test_a_long_sum_on_a_gpu(shape):
    workload = ms.einsum("ij->i", shape)
    for schedule in (
        on_gpu.threaded(ms.Workload(workload.inputs, workload.outputs)),
        *samples(workload, GPU, 3),
    ):
        kernel = ms.build(schedule, GPU)
        assemble(kernel)
        for x in hard_terms(shape):
            assert_close(kernel.emulate(x), x.sum(1, dtype="f8"))


def test_tensor_cores_go_on_overlapping_in_a_deep_product():
    a, b = (ms.placeholder(shape, "float16") for shape in ((64, 16384), (16384, 64)))
    k = ms.reduce_axis(16384)
    c = ms.compute(
        (64, 64), lambda i, j: ms.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), k), "C"
    )
    schedule = on_gpu.on_tensor_cores(ms.Workload([a, b], c), "C")
    kernel = ms.build(schedule, GPU)
    assert assemble(kernel) == 0
    x, y = np.full(a.shape, 0.1, "float16"), np.full(b.shape, 0.3, "float16")
    assert_close(kernel.emulate(x, y), x.astype("f8") @ y.astype("f8"))
    program = lower(schedule.nests, ms.target(GPU))
    assert any("totals" in name for name in program.names.values())
    loops = [e for e in tree.statements(program.entries[0].body) if isinstance(e, tree.For)]
    (main,) = [loop for loop in loops if loop.kind == "serial"]
    assert getattr(main.body[0], "op", None) != tree.WAIT  # the wait has moved behind the products


def welford():
    def pooled(a, b):
        count, gap = a[0] + b[0], b[1] - a[1]
        share = b[0] / ms.maximum(count, 1)
        return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share

    return ms.reducer(pooled, (0, 0, 0), "welford")


def moments(rows, length):
    x, k = ms.placeholder((rows, length), name="X"), ms.reduce_axis(length)
    return ms.Workload(x, ms.compute(rows, lambda i: welford()((1.0, x[i, k], 0.0), k), "M"))


def test_a_users_reducer_counts_past_two_to_the_24():
    x = np.random.default_rng(0).random((1, 2**24 + 2**22), "float32") + 3
    count, mean, squares = ms.build(moments(*x.shape))(x)
    assert count == x.size
    assert_close([mean[0], squares[0] / x.size], [x.mean(dtype="f8"), x.var(dtype="f8")])


@pytest.mark.parametrize("target", ["cpu", GPU])
@pytest.mark.parametrize(
    "workload",
    [
        "matmul(m=21, n=37, k=331)",
        "matmul(m=32, n=32, k=512, dtype=float16)",
        "conv2d(h=9, w=9, ci=13, co=10, padding=1)",
        "layer_norm(m=5, n=2311)",
        moments(5, 1009),
    ],
    ids=str,
)
def test_blocks_take_every_term_once(monkeypatch, workload, target):
    """With tiny blocks, which end in every kind of loop, and under every kind of guard."""
    monkeypatch.setattr(summation, "MAX_ROUNDINGS", 7)
    monkeypatch.setattr(summation, "MAX_ROUNDINGS_OF_PARTIAL_SUMS", 5)
    for rules in ("default", "legacy"):
        for schedule in samples(workload, target, 2, rules):
            (assert_right if target == "cpu" else assert_emulates)(schedule, target)
