"""Users' reducers, of one value or several, under the primitives that touch reductions."""

import json
import math

import numpy as np
import pytest

import metaschedule as ms
from support import assert_emulates, assert_replays, assert_right, checker, programs, random_inputs

WORKLOADS = {
    "argmax": programs.argmax(),
    "argmax of bytes": programs.argmax(dtype="int8"),
    "variance": programs.variance(),
    "variance of halves": programs.variance(dtype="float16"),
    "variance of doubles": programs.variance(dtype="float64"),
    "product": programs.product(),
}


def in_lanes(s):
    partial = s[s.rfactor("R", s["R"].split("k", 8)[1], factor_axis=-1)]
    partial.reorder("k_0", "k_1")
    partial.vectorize("k_1")


def over_threads(s):
    partial = s.rfactor("R", s["R"].split("k", nparts=30)[0])  # the last parts are empty
    s[partial].parallel("k_0")


def tiled(s):
    outer, rows, lanes = s["R"].split("i", factors=[2, 4])
    passes, inner = s["R"].split("k", 4)
    s["R"].reorder(passes, outer, inner, rows, lanes)
    s["R"].unroll(rows)
    s["R"].vectorize(lanes)


def cached(s):
    cache = s.cache_write("R", "local")
    s[cache].decompose_reduction("i")
    s["R"].reverse_compute_at(cache, s[cache].split("i", 5)[0])


def partials_inlined(s):
    s[s.rfactor("R", s["R"].fuse(*s["R"].split("k", 7)))].compute_inline()


@pytest.mark.parametrize("change", [in_lanes, over_threads, tiled, cached, partials_inlined])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_schedule_changes_the_code_and_keeps_the_values(name, change):
    s = ms.Schedule(WORKLOADS[name])
    plain = ms.build(s).source()
    change(s)
    assert ms.build(s).source() != plain
    assert_right(s)
    assert_replays(s)


@pytest.mark.parametrize(
    ("lanes", "rows"), [(8, "threadIdx.y"), (26, "threadIdx.y"), (70, "vthread")]
)
@pytest.mark.parametrize("name", ["argmax", "variance of halves", "product"])
def test_threads_of_a_gpu_reduce_together(name, lanes, rows):
    s = ms.Schedule(WORKLOADS[name])
    block, row = s["R"].split("i", 3)
    s["R"].bind(block, "blockIdx.x")
    s["R"].bind(row, rows)
    s["R"].bind(s["R"].split("k", lanes)[1], "threadIdx.x")
    assert_emulates(s)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_argmax_is_numpys_first(dtype):
    w = programs.argmax(40, 33, dtype)
    x = np.random.default_rng(0).integers(-128, -124, (40, 33)).astype(dtype)
    s = ms.Schedule(w)
    in_lanes(s)
    for values, positions in (w.reference(x), ms.build(s)(x)):
        assert (values == x.max(1)).all() and (positions == x.argmax(1)).all()
        assert (values.dtype, positions.dtype) == (x.dtype, np.int32)


def test_welford_is_numpys_variance_where_sums_of_squares_would_cancel():
    w = programs.variance(3, 5000)
    x = random_inputs(w)[0] + 1000
    s = ms.Schedule(w)
    in_lanes(s)
    for mean, variance in (w.reference(x), ms.build(s)(x)):
        np.testing.assert_allclose(mean, x.mean(1, np.float64), rtol=1e-6)
        np.testing.assert_allclose(variance, x.var(1, np.float64), rtol=1e-3)


def test_the_check_notices_one_dropped_term():
    check = checker(programs.variance(13, 101))
    short = programs.variance(13, 100).reference(check.inputs[0][:, :100])
    assert check.mismatch(check.expected) is None and check.mismatch(short)


def test_a_reference_larger_than_one_box_is_whole():
    w = programs.argmax(2, 700_001)
    (x,) = random_inputs(w)
    assert (w.reference(x)[1] == x.argmax(1)).all()


def test_values_are_used_inside_an_expression_and_over_several_axes():
    x, r, c = ms.placeholder((5, 6, 7), name="X"), ms.reduce_axis(6), ms.reduce_axis((2, 7))

    def deviation(i):
        count, _, squares = programs.WELFORD((1.0, x[i, r, c], 0.0), [r, c])
        return ms.sqrt(squares / count)

    w = ms.Workload([x], [ms.compute(5, deviation, "S")])
    assert ms.Schedule(w).stages == ["S.reduce", "S"]
    (data,) = random_inputs(w)
    np.testing.assert_allclose(ms.build(w)(data), data[:, :, 2:].std((1, 2)), rtol=1e-5)


def test_only_a_workload_that_needs_it_is_in_the_second_format():
    assert json.loads(ms.workload("softmax(m=2, n=3)").to_json())["format"] == 1
    for w in (*WORKLOADS.values(), programs.recurrent()):
        assert json.loads(w.to_json())["format"] == 2
        assert ms.Workload.from_json(w.to_json()) == w


X, K = ms.placeholder((4, 9), name="X"), ms.reduce_axis(9)


def either(a, b):
    return ms.maximum(a[0], b[0]), ms.if_then_else(a[0] >= b[0], a[1], b[1])


@pytest.mark.parametrize(
    ("combine", "identity", "term", "message"),
    [
        (either, (-math.inf, -1), (X[0, K], K), r"must be commutative.*combine\(b, a\) is"),
        (lambda a, b: a + b * b, 0, X[0, K], "must merge partial results"),
        (lambda a, b: a + b, 1, X[0, K], "must have an identity"),
        (lambda a, b: abs(a - b), 0, X[0, K], "must be associative"),
        (lambda a, b: (a[0] + b[0], a[1] + b[1] * b[0] / (a[0] + b[0])), (0, 0),
         (1.0, X[0, K]), "nan"),
        (lambda a, b: a + b + X[0, 0], 0, X[0, K], "only its two arguments"),
        (lambda a, b: (a[0] + b[0], a[1] + b[0]), (0, 0), (X[0, K], 0), "make the term's a float"),
        (lambda a, b: a[0] + b[0], (0, 0), (X[0, K], K), "1 from its combine"),
        (lambda a, b: a, (0, 0), X[0, K], "reduces 2 values, not 1"),
        (lambda a, b: a + b, 0.5, K, "0.5 for a value that is int32"),
        (lambda a, b: a + b, "zero", K, "identity must be a number"),
        (lambda a, b: a + b, 0, ms.sum(X[0, K], K), "cannot nest"),
        ("add", 0, K, "must be a function"),
    ],
)  # fmt: skip
def test_a_reducer_is_refused(combine, identity, term, message):
    with pytest.raises(ms.InputError, match=message):
        ms.reducer(combine, identity)(term, K)


def test_a_reducer_may_count_on_distinct_steps_and_on_starting_from_its_identity():
    def later(a, b):
        return ms.maximum(a[0], b[0]), ms.if_then_else(a[0] > b[0], a[1], b[1])

    last, length = ms.reducer(later, (-1, 0)), ms.reducer(lambda a, b: ms.sqrt(a * a + b * b), 0)
    outputs = ms.compute(4, lambda i: (last((K, X[i, K]), K)[1], length(X[i, K], K)))
    (x,) = random_inputs(w := ms.Workload([X], outputs))
    np.testing.assert_allclose(ms.build(w)(x), [x[:, -1], np.linalg.norm(x, axis=1)], rtol=1e-5)


def test_a_reducers_loop_is_no_vector_and_its_stage_no_output():
    w = programs.argmax()
    with pytest.raises(ms.ScheduleError, match="rfactor"):
        ms.Schedule(w)["R"].vectorize("k")
    with pytest.raises(ms.InputError, match="several values"):
        ms.Workload(w.inputs, [w.tensors["R"]])


def _log_of_sum(a, b):
    top = ms.maximum(a, b)
    both = top + ms.log(ms.exp(a - top) + ms.exp(b - top))
    return ms.if_then_else(top == -math.inf, top, both)


def reduced(n, reducer, term=lambda x, k: x):
    x, k = ms.placeholder((2, n), name="X"), ms.reduce_axis(n)
    return ms.Workload([x], [ms.compute(2, lambda i: reducer(term(x[i, k], k), k))])


LOG_OF_SUM = ms.reducer(_log_of_sum, -math.inf)


@pytest.mark.parametrize(
    "workload",
    [
        reduced(151_936, LOG_OF_SUM),
        reduced(2**18, ms.sum, lambda x, k: ms.exp(x - 2)),
        reduced(300, LOG_OF_SUM, lambda x, k: ms.if_then_else(k < 200, x, -1e9)),
        reduced(128, programs.PRODUCT),
    ],
)
def test_the_check_passes_one_long_sequence_of_roundings_and_no_gross_error(workload):
    assert_right(ms.Schedule(workload))
    check = checker(workload)
    assert check.mismatch([check.expected[0] * 1.02])
