"""The compute language, against NumPy written out by hand."""

import math
import pickle

import numpy as np
import pytest

import metaschedule as ms
from support import random_inputs

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -7.25, 3.0, np.inf, -np.inf, np.nan]


def results(workload, *arrays):
    """By the reference, by scalar code and by vector code."""
    vector = ms.Schedule(workload)
    for name in vector.stages:
        stage = vector.graph.stages[name]
        for loop in [each for each in stage.loops if each.spatial][-1:]:
            vector[name].vectorize(loop.name)
    return [workload.reference(*arrays), ms.build(workload)(*arrays), ms.build(vector)(*arrays)]


def pairwise(function, values, dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(values).astype(dtype)] * 2))
    x, y = ms.placeholder(a.shape, dtype, "x"), ms.placeholder(a.shape, dtype, "y")
    return ms.Workload([x, y], ms.compute(a.shape, lambda i: function(x[i], y[i]))), a, b


BINARY = {
    "add": (lambda a, b: a + b, np.add),
    "sub": (lambda a, b: a - b, np.subtract),
    "mul": (lambda a, b: a * b, np.multiply),
    "floordiv": (lambda a, b: a // b, np.floor_divide),
    "mod": (lambda a, b: a % b, np.mod),
    "maximum": (ms.maximum, np.maximum),
    "minimum": (ms.minimum, np.minimum),
    "relu": (lambda a, b: ms.minimum(3, ms.maximum(a, 0)), lambda a, b: np.clip(a, 0, 3)),
    "abs": (lambda a, b: abs(a) - -b, lambda a, b: np.abs(a) - -b),
    "order": (
        lambda a, b: ms.if_then_else((a < b) | (a >= 3) & ~(a == b), a, b),
        lambda a, b: np.where((a < b) | (a >= 3) & ~(a == b), a, b),
    ),
    "unequal": (lambda a, b: (a != b) * b + (a <= b), lambda a, b: (a != b) * b + (a <= b)),
}


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"]
)
def test_operations_mean_what_they_do_in_numpy(op, dtype):
    values = SPECIAL
    if "int" in dtype:
        values = [0, 1, -1, 2, -7, 3, 100, np.iinfo(dtype).min, np.iinfo(dtype).max]
    workload, a, b = pairwise(BINARY[op][0], values, dtype)
    with np.errstate(all="ignore"):
        expected = BINARY[op][1](a, b)
    for result in results(workload, a, b):
        assert result.dtype == dtype
        np.testing.assert_array_equal(result, expected)
        if op in ("floordiv", "mod"):
            assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()


def test_float64_is_rounded_once_on_its_way_to_float16():
    a = np.array(
        [1 + 2**-11 + e for e in (2**-30, 0, -(2**-30), 2**-52)] + [1e300, 1e-300, *SPECIAL]
    )
    x = ms.placeholder(a.shape, "float64")
    with np.errstate(over="ignore"):
        expected = a.astype("float16")
    for result in results(ms.Workload(x, ms.compute(a.shape, lambda i: x[i].astype("float16"))), a):
        np.testing.assert_array_equal(result, expected)


def test_index_arithmetic_wraps_at_64_bits():
    def hashed(i):
        for _ in range(3):
            i = i * 1103515245 + 12345
        return (i + 6364136223846793005) % 1000

    for result in results(ms.Workload([], ms.compute(20, hashed))):
        np.testing.assert_array_equal(result, hashed(np.arange(20)))


def test_shared_conditions_and_nested_reshapes_stay_small():
    def condition(i):
        holds = X[i] > -100
        for _ in range(40):
            holds = (holds & (X[i] > 2)) | (holds & (X[i] < -2))
        return ms.if_then_else(holds, 0.0, X[i])

    a = np.arange(10, dtype="f")
    assert ms.build(ms.Workload(X, ms.compute(10, condition)))(a).tolist() == [0, 1, 2] + [0] * 7
    stage = X
    for _ in range(40):
        stage = ms.compute(10, lambda i, source=stage: source[i % 2 * 5 + i // 2] + 1)
    workload = ms.Workload(X, stage)
    schedule = ms.Space(workload).sample(np.random.default_rng(0)).schedule
    np.testing.assert_array_equal(ms.build(schedule)(a), workload.reference(a))


@pytest.mark.parametrize("source", ["float16", "float32", "float64", "int8", "uint8", "int64"])
def test_casts(source):
    targets = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"]
    a = np.array([0, 1, 2.75, 100, 127, 31.5, 7, 64, 3], source)
    a = a if source == "uint8" else np.concatenate([a, -a])
    x = ms.placeholder(a.shape, source)
    outputs = [ms.compute(a.shape, lambda i, t=t: x[i].astype(t), t) for t in targets]
    for result in results(ms.Workload(x, outputs), a):
        for got, dtype in zip(result, targets, strict=True):
            whole = a if "float" in dtype else a.astype(np.int64)
            np.testing.assert_array_equal(got, whole.astype(dtype), strict=True)


@pytest.mark.parametrize(
    "name", ["exp", "log", "tanh", "erf", "sqrt", "sin", "cos", "log1p", "expm1"]
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_are_within_three_units_in_the_last_place(name, dtype):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, 40_000, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        spread = [any_bits, SPECIAL, np.linspace(-110, 95, 20_000), np.linspace(-5, 5, 40_000)]
        a = np.concatenate(spread).astype(dtype)
        exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(a.astype("f8"))
        rounded = exact.astype(dtype)
    x = ms.placeholder(a.shape, dtype)
    workload = ms.Workload(x, ms.compute(a.shape, lambda i: getattr(ms, name)(x[i])))
    finite = np.isfinite(rounded)
    for got in results(workload, a)[1:]:
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        with np.errstate(over="ignore"):
            assert (abs(got[finite] - exact[finite]) <= 3 * np.spacing(abs(rounded[finite]))).all()


def test_index_arithmetic_is_pythons():
    def formula(i, j):
        return (i - 7) // 3 * 100 + (2 * j - i) % 5 + (i * j) // -4 + (j - 3) % -2

    workload = ms.Workload([], ms.compute((13, 11), formula))
    for result in results(workload):
        np.testing.assert_array_equal(result, np.fromfunction(formula, (13, 11), dtype=int))


def test_reductions_over_ranges_and_several_axes():
    x = ms.placeholder((5, 9, 4))
    j, k = ms.reduce_axis((2, 7), "j"), ms.reduce_axis(4, "k")
    outputs = [
        ms.compute(5, lambda i, f=f: f(x[i, j, k], axis=[j, k])) for f in (ms.sum, ms.max, ms.min)
    ]
    a = -abs(random_inputs(ms.Workload(x, outputs))[0])
    a[3, 4, 1], a[1] = np.nan, -np.inf
    for total, top, bottom in results(ms.Workload(x, outputs), a):
        np.testing.assert_allclose(total, a[:, 2:7].sum((1, 2)), rtol=1e-5)
        np.testing.assert_array_equal(top, a[:, 2:7].max((1, 2)))
        np.testing.assert_array_equal(bottom, a[:, 2:7].min((1, 2)))


def test_a_reduction_inside_an_expression_gets_its_own_stage():
    x, k = ms.placeholder((3, 8)), ms.reduce_axis(8)
    workload = ms.Workload(x, ms.compute(3, lambda i: ms.sum(x[i, k], k) / 8, "mean"))
    assert ms.Schedule(workload).stages == ["mean.reduce", "mean"]
    (a,) = random_inputs(workload)
    np.testing.assert_allclose(ms.build(workload)(a), a.mean(1), atol=1e-6)


@pytest.mark.parametrize("order", ["ik", "ki"])
def test_half_sums_accumulate_in_single_precision(order):
    s = ms.Schedule(ms.einsum("ik->i", (3, 5000), dtype="float16"))
    s["C"].reorder(*order)
    ones = np.ones((3, 5000), np.float16)  # in half precision the sum would stop at 2048
    assert ms.build(s)(ones).tolist() == s.workload.reference(ones).tolist() == [5000] * 3


X = ms.placeholder(10, name="X")


@pytest.mark.parametrize(
    "body",
    [
        lambda i: ms.if_then_else((i < 1) | (i > 10), 0, X[i - 1]),
        lambda i: ms.if_then_else((i % 2 == 0) & (i < 20), X[i // 2], 0),
        lambda i: ms.if_then_else(i < 10, X[i], ms.if_then_else(i < 20, X[i - 10], X[20 - i])),
        lambda i: X[ms.minimum(ms.maximum(i - 3, 0), 9)],
        lambda i: X[i * i % 10],
        lambda i: ms.if_then_else(i * i < 10, X[i * 3], 1),
    ],
)
def test_guarded_reads_are_accepted(body):
    expected, *compiled = results(ms.Workload(X, ms.compute(21, body)), np.arange(1, 11, dtype="f"))
    assert expected.any()
    for result in compiled:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "body",
    [
        lambda i: X[i + 1],
        lambda i: X[i - 1],
        lambda i: X[-1],
        lambda i: X[i * i],
        lambda i: ms.if_then_else(i < 9, 0, X[i + 1]),
        lambda i: ms.if_then_else((i > 0) | (i < 5), X[i - 1], 0),
        lambda i: ms.if_then_else(X[i] > 0, X[i + 1], 0),
        lambda i: ms.if_then_else((i < 9) & (X[i + 1] > 0), 1.0, 0.0),
    ],
)
def test_a_read_that_can_fall_outside_is_refused(body):
    with pytest.raises(ms.InputError, match="Y reads X out of bounds"):
        ms.Workload(X, ms.compute(10, body, "Y"))


K = ms.reduce_axis(10, "k")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ms.placeholder((3, 0)), "must be positive, got 0"),
        (lambda: ms.placeholder((3, 2.0)), "must be an integer"),
        (lambda: ms.placeholder(3, "complex64"), "unknown dtype"),
        (lambda: ms.placeholder((2**21, 2**21)), "too large"),
        (lambda: ms.reduce_axis((4, 4)), "must be positive"),
        (lambda: ms.compute((3, 3), lambda i: X[i]), "takes 2 indices"),
        (lambda: ms.compute(3, lambda i: X[i, i]), "takes 1 indices"),
        (lambda: ms.compute(3, lambda i: X[i / 2]), "must be an integer"),
        (lambda: ms.compute(3, lambda i: X[K]), "no reduction runs over it"),
        (lambda: ms.compute(3, lambda i: X[i] if i < 1 else 0), "no truth value"),
        (lambda: ms.compute(3, lambda i: X), "expected an expression"),
        (lambda: ms.compute(3, lambda i: X[i] > 0), "astype"),
        (lambda: ms.compute(3, lambda i: ms.sum(X[i], i)), "reduce_axis"),
        (lambda: ms.compute(3, lambda i: X[i].astype("int8") + 300), "does not fit int8"),
        (lambda: ms.Workload([], ms.compute(3, lambda i: X[i])), "X is read but is not in"),
        (lambda: ms.Workload(X, X), "must be made by compute"),
        (lambda: ms.Workload(X, []), "at least one output"),
        (lambda: ms.Workload.from_json("{}"), "not a workload"),
    ],
)
def test_bad_definitions(make, message):
    with pytest.raises(ms.InputError, match=message):
        make()


def test_shared_nodes_are_visited_once():
    def body(i):
        value = X[i]
        for _ in range(60):  # 2^60 nodes as a tree
            value = value * 0.5 + value * 0.5
        return value

    workload = ms.Workload(X, ms.compute(10, body))
    a = np.arange(10, dtype="f")
    np.testing.assert_array_equal(ms.build(workload)(a), a)
    assert len(str(ms.Schedule(workload))) < 10_000


def test_names_never_reach_the_code():
    name = 'x") }\n; @kernel'
    y = ms.compute(10, lambda i: X[i] + 1, name, [name])
    s = ms.Schedule(ms.Workload(X, y))
    s[name].split(name, 4)
    assert name not in ms.build(s).source("llvm")
    replayed = {"s": ms.Schedule(s.workload)}
    exec(s.trace.as_python(), replayed)
    assert str(replayed["s"]) == str(s)


def test_a_workload_is_its_definition():
    workload = ms.workload("pool2d(h=5, w=5, c=2, padding=1)")
    assert (
        pickle.loads(pickle.dumps(workload))
        == ms.Workload.from_json(workload.to_json())
        == workload
    )
    assert workload != ms.workload("pool2d(h=5, w=5, c=2, padding=1, kind=sum)")
    assert ms.workload("matmul(m=3, n=5, k=7)").flops == 2 * 3 * 5 * 7
