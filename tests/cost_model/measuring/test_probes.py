"""The check catches a fault planted in any kind of reduction, and passes every right kernel."""

import math

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring.checks import host as checking
from metaschedule.cost_model.measuring.checks.device import DeviceChecker
from metaschedule.cost_model.measuring.checks.host import Checker
from metaschedule.cost_model.measuring.checks.terms import spread
from support import programs, reductions
from support.on_gpu import threaded
from support.reductions import FAULTS, KINDS, LOG_SUM_EXP

INNER = ("no inner term", "an inner term twice")  # in a long row, each term may need its own run


def missed(kind, m, n, dtype, names=FAULTS):
    checker = Checker(reductions.workload(kind, m, n, dtype))
    assert checker.fault(ms.build(checker.workload)) is None
    return {
        name
        for name, fault in reductions.faults_of(kind, dtype).items()
        if name in names
        and not checker.fault(ms.build(reductions.workload(kind, m, n, dtype, fault)))
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_fault_in_short_rows_is_caught(kind):
    assert not missed(kind, 3, 50, "float32")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.startswith("running")])
def test_faults_in_one_long_row_are_caught(kind):
    assert not missed(kind, 1, 32000, "float32", FAULTS.keys() - INNER)


@pytest.mark.parametrize(
    ("kind", "m", "n", "dtype"),
    [
        ("norm", 1, 1_000_000, "float32"),
        ("softmax's sum", 1, 128256, "float32"),
        ("softmax's max", 256, 256, "float32"),
        ("softmax's sum", 32, 1000, "float16"),
        ("softmax's max", 32, 100, "float64"),
        ("average pool", 1, 500_000, "uint8"),
        ("max pool", 64, 100, "int8"),
        ("argmax", 32, 200, "int64"),
        ("product", 2, 300, "int32"),
        ("running max", 1, 500, "float16"),
        ("running max", 64, 100, "int8"),
    ],
)
def test_even_one_inner_term_is_missed_in_no_sum_and_in_no_batch_of_rows(kind, m, n, dtype):
    assert not missed(kind, m, n, dtype, (*INNER, "no last term", "a wrong identity"))


def test_a_maximum_of_millions_is_checked_in_every_lane_and_stretch():
    assert not missed("max", 1, 2_000_003, "float32", ("no lane", "a lost partial result"))


@pytest.mark.parametrize("start", [-1e30, float(np.finfo("float32").min)])
def test_a_finite_stand_in_for_minus_infinity_is_caught(start):
    x, k = ms.placeholder((4, 9)), ms.reduce_axis(9)
    right, wrong = (
        ms.Workload(x, ms.compute(4, lambda i, f=f: ms.max(f(x[i, k]), k)))
        for f in (lambda e: e, lambda e: ms.maximum(e, start))
    )
    assert "not -inf" in Checker(right).fault(ms.build(wrong))


def rows(body, *shapes, dtype="float32", constant=False):
    """A function from the number of terms to a workload with `body(i, k, *inputs)` for each row."""

    def define(terms):
        inputs, k = (
            [ms.placeholder(e, dtype, constant=constant) for e in shapes],
            ms.reduce_axis(terms),
        )
        return ms.Workload(inputs, ms.compute(shapes[0][0], lambda i: body(i, k, *inputs)))

    return define


def attention(terms, length=700):
    q, keys, d = ms.placeholder((2, 16)), ms.placeholder((length, 16)), ms.reduce_axis(16)
    k, every = ms.reduce_axis(terms), ms.reduce_axis(length)
    scores = ms.compute((2, length), lambda i, j: ms.sum(q[i, d] * keys[j, d], d) / 4)
    top = ms.compute(2, lambda i: ms.max(scores[i, k], k))
    total = ms.compute(2, lambda i: ms.sum(ms.exp(scores[i, every] - top[i]), every))
    return ms.Workload([q, keys], ms.compute(2, lambda i: ms.log(total[i]) + top[i]))


def causal(terms):
    x, k = ms.placeholder((700, 700)), ms.reduce_axis(terms)
    masked = ms.compute(x.shape, lambda i, j: ms.if_then_else(j <= i, x[i, j], -math.inf))
    return ms.Workload(x, ms.compute(700, lambda i: ms.max(masked[i, k], k)))


ROW = (2, 700)
INDIRECT = {
    "of sizes": rows(lambda i, k, x: ms.max(abs(x[i, k]), k), ROW),
    "of negatives": rows(lambda i, k, x: ms.max(-x[i, k], k), ROW),
    "of distances": rows(lambda i, k, x, y: ms.max(abs(x[i, k] - y[k]), k), ROW, 700),
    "of sums": rows(lambda i, k, x, y: ms.min(x[i, k] + y[k], k), ROW, 700),
    "of a constant": rows(lambda i, k, x: ms.max(x[i, k], k), ROW, constant=True),
    "saturated": rows(lambda i, k, x: ms.tanh(4 * ms.max(x[i, k], k)), ROW),
    "of equalities": rows(lambda i, k, x: ms.max(x[i, k] == 7, k), ROW, dtype="int32"),
    "of a product": attention,
    "masked": causal,
}


@pytest.mark.parametrize("name", INDIRECT)
def test_terms_are_traced_back_to_the_inputs(name):
    checker = Checker(INDIRECT[name](700))
    assert checker.fault(ms.build(checker.workload)) is None
    assert checker.fault(ms.build(INDIRECT[name](699)))


def quantized(n):
    x, k = ms.placeholder((2, n)), ms.reduce_axis(n)
    top = ms.compute(2, lambda i: ms.max(abs(x[i, k]), k))
    return ms.Workload(x, ms.compute(x.shape, lambda i, j: (x[i, j] / top[i] * 127).astype("int8")))


def best_of_softmax(n):
    base, k = ms.workload(f"softmax(2, {n})"), ms.reduce_axis(n)
    y = base.outputs[0]
    return ms.Workload(base.inputs, ms.compute(2, lambda i: programs.ARGMAX((y[i, k], k), k)))


def centred(n):
    x, k = ms.placeholder((1, n)), ms.reduce_axis(n)
    mean = ms.compute(1, lambda i: ms.sum(x[i, k], k) / n)
    return ms.Workload(x, ms.compute(1, lambda i: ms.sum((x[i, k] - mean[i]) ** 3, k)))


NAIVE_LOG_SUM_EXP = ms.reducer(lambda a, b: ms.log(ms.exp(a) + ms.exp(b)), -math.inf)
LONG = (1, 5003)
DELICATE = {  # whose values on some probes are undefined, overflow or depend on the order
    "quantized": quantized(5003),
    "best of a softmax": best_of_softmax(5003),
    "centred": centred(5003),
    "layer_norm": ms.workload("layer_norm(1, 12289)"),
    "half layer_norm": ms.workload("layer_norm(2, 5003, dtype=float16)"),
    "half product": ms.workload("matmul(1, 2, 50003, dtype=float16)"),
    "thirds": rows(lambda i, k, x: ms.sum((x[i, k] / 3) ** 2, k), (1, 2**20))(2**20),
    "naive": rows(lambda i, k, x: NAIVE_LOG_SUM_EXP(x[i, k], k), LONG)(5003),
    "scaled": rows(lambda i, k, x: LOG_SUM_EXP(x[i, k] * 9.1, k), LONG)(5003),
    "powers": rows(lambda i, k, x: ms.log(ms.sum(ms.exp(x[i, k] * 0.75), k)), LONG)(5003),
    "reciprocals": rows(lambda i, k, x: ms.sum(1 / x[i, k], k), LONG)(5003),
    "near one": rows(lambda i, k, x: programs.PRODUCT(1 + x[i, k] / 999, k), LONG)(5003),
    "sines": rows(lambda i, k, x: ms.sum(ms.sin(x[i, k]) * ms.cos(x[i, k]), k), LONG)(5003),
}


@pytest.mark.parametrize("name", DELICATE)
def test_right_kernels_pass(name):
    workload, rng = DELICATE[name], np.random.default_rng(0)
    checker, space = Checker(workload), ms.Space(workload)
    for schedule in (workload, *[space.sample(rng) for _ in range(3)]):
        assert checker.fault(ms.build(schedule)) is None


def test_probes_leave_the_inputs_that_are_timed_as_they_were():
    checker = Checker(reductions.workload("max", 1, 100))
    before = checker.inputs[0].copy()
    assert checker.fault(ms.build(reductions.workload("max", 1, 100, fault=FAULTS["no tail"])))
    assert checker.fault(ms.build(checker.workload)) is None
    assert np.array_equal(checker.inputs[0], before)


@pytest.mark.parametrize(
    "text", ["C1D:0", "GMM:0", "DEP:0", "layer_norm(128, 768)", "dense(1, 99, 512)"]
)
def test_many_short_sums_need_no_probe(text):
    assert not Checker(ms.workload(text)).probes


def test_each_run_of_a_slow_kernel_has_its_own_timeout_and_they_are_few(monkeypatch):
    checker, events = Checker(reductions.workload("max", 1, 100)), []

    def run(inputs):
        events.append("run")
        return [inputs[0].max(1)]

    monkeypatch.setattr(checking.time, "perf_counter", lambda: 9.0 * events.count("run"))
    assert checker.fault_of(run, lambda: events.append("alive")) is None
    assert events == ["run", *["alive", "run"] * checking.FEWEST_PROBES]


@pytest.mark.parametrize("terms", [34, 35, 1000, 32000, 10**7 + 19])
def test_spread_terms_include_both_ends_and_every_stretch(terms):
    chosen = spread(terms, 34)
    assert len(set(chosen)) == 34 and {0, terms - 1} <= set(chosen)
    assert set(chosen * 16 // terms) == set(range(16))
    assert terms < 2000 or set(chosen % 32) == set(range(32))


@pytest.mark.usefixtures("fake_gpu")
@pytest.mark.parametrize("kind", ["max", "softmax's max", "all", "product"])
def test_faults_are_caught_on_the_device(kind):
    def kernel(fault):
        return ms.build(threaded(reductions.workload(kind, 4, 40, fault=fault)), "cuda")

    checker = DeviceChecker(Checker(reductions.workload(kind, 4, 40)))
    assert checker.fault(kernel(reductions.RIGHT)) is None
    for name in ("no inner term", "no last term", "a wrong identity"):
        assert checker.fault(kernel(FAULTS[name])), name
