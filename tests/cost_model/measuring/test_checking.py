"""The check passes right kernels, however ill-conditioned, and fails the slightest wrong one."""

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring.checks.host import Checker
from support import assert_right


def product(depth, terms, dtype="float32", finish=lambda x: x):
    a, b = ms.placeholder((2, depth), dtype), ms.placeholder((depth, 3), dtype)
    k = ms.reduce_axis(terms)
    c = ms.compute((2, 3), lambda i, j: ms.sum(a[i, k] * b[k, j], k), "C")
    return ms.Workload([a, b], ms.compute((2, 3), lambda i, j: finish(c[i, j]), "D"))


@pytest.mark.parametrize(
    ("depth", "dtype"), [(7, "float16"), (1000, "float16"), (100_000, "float32"), (999, "int32")]
)
def test_one_dropped_term_fails(depth, dtype):
    checker = Checker(product(depth, depth, dtype))
    assert checker.fault(ms.build(checker.workload)) is None
    assert "elements are wrong" in checker.fault(ms.build(product(depth, depth - 1, dtype)))


def test_one_dropped_term_fails_in_a_sum_of_squares_and_in_a_softmax():
    def norm(terms):
        x, k = ms.placeholder(65536), ms.reduce_axis(terms)
        return ms.Workload(x, ms.compute(1, lambda i: ms.sqrt(ms.sum(x[k] * x[k], k))))

    def softmax(terms):
        x, k = ms.placeholder((4, 1000)), ms.reduce_axis(terms)
        total = ms.compute(4, lambda i: ms.sum(ms.exp(x[i, k]), k))
        return ms.Workload(x, ms.compute((4, 1000), lambda i, j: ms.exp(x[i, j]) / total[i]))

    assert Checker(norm(65536)).fault(ms.build(norm(65535)))
    assert Checker(softmax(1000)).fault(ms.build(softmax(999)))


def test_cancellation_is_not_a_fault():
    x, k = ms.placeholder((5, 3000)), ms.reduce_axis(3000)
    shifted = ms.compute(x.shape, lambda i, j: x[i, j] / 3 + 100)
    mean = ms.compute(5, lambda i: ms.sum(shifted[i, k], k) / 3000)
    square = ms.compute(5, lambda i: ms.sum(shifted[i, k] * shifted[i, k], k) / 3000)
    assert_right(ms.Schedule(ms.Workload(x, ms.compute(5, lambda i: square[i] - mean[i] ** 2))))


def test_a_result_of_nan_does_not_make_the_check_blind():
    checker = Checker(product(50, 50, finish=ms.sqrt))
    assert np.isfinite(checker.expected[0]).all()
    assert checker.fault(ms.build(product(50, 49, finish=ms.sqrt)))


@pytest.mark.parametrize(("length", "message"), [(9, "is nan, not"), (11, "outside a buffer")])
def test_unwritten_and_overwritten_memory(length, message):
    def fill(n):
        return ms.Workload([], ms.compute(n, lambda i: 1.0))

    checker = Checker(fill(10))
    assert message in checker.fault(ms.build(fill(length)))
    assert checker.fault(ms.build(fill(10))) is None  # one bad kernel does not condemn the next


@pytest.mark.parametrize(
    "formula",
    [
        lambda a: ms.exp(a * 0.01) - 1,
        lambda a: ms.log(1 + ms.exp(-abs(a) - 3)),
        lambda a: 1 - ms.tanh(a + 5) ** 2,
        lambda a: ms.exp(ms.exp(2 * a)),
        lambda a: ms.exp(ms.log(abs(a))) - abs(a),
        lambda a: ms.exp(ms.log(abs(a) * 256)) // 1,
        lambda a: (ms.exp(a) * 100000).astype("int32"),
    ],
)
def test_a_functions_last_bit_is_not_a_fault_however_it_is_magnified(formula):
    x = ms.placeholder(5000)
    assert_right(ms.Schedule(ms.Workload(x, ms.compute(5000, lambda i: formula(x[i])))))


def test_a_workload_that_needs_probabilities_is_given_them():
    def entropy(terms):
        p, k = ms.placeholder((8, 64)), ms.reduce_axis(terms)
        return ms.Workload(p, ms.compute(8, lambda i: ms.sum(ms.log(p[i, k] * (1 - p[i, k])), k)))

    assert_right(ms.Schedule(entropy(64)))
    assert Checker(entropy(64)).fault(ms.build(entropy(63)))


def test_a_gather_is_checked_over_its_whole_table():
    def lookup(last):
        table, rows = ms.placeholder((1000, 8)), ms.placeholder(200, "int32")
        out = ms.compute((200, 8), lambda i, j: table[ms.minimum(rows[i], last), j])
        return ms.Workload([table, rows], out)

    assert Checker(lookup(999)).fault(ms.build(lookup(900)))


@pytest.mark.parametrize(
    ("dtype", "bias"),
    [
        ("int64", lambda mask: (1 - mask.astype("float32")) * -3.4e38),
        ("float32", lambda mask: (1 - mask) * -1e9),
    ],
)
def test_a_mask_does_not_make_the_check_blind(dtype, bias):
    def attention(scale):
        x, mask, k = ms.placeholder((8, 64)), ms.placeholder(64, dtype), ms.reduce_axis(64)
        scores = ms.compute(x.shape, lambda i, j: x[i, j] * scale + bias(mask[j]))
        top = ms.compute(8, lambda i: ms.max(scores[i, k], k))
        powers = ms.compute(x.shape, lambda i, j: ms.exp(scores[i, j] - top[i]))
        total = ms.compute(8, lambda i: ms.sum(powers[i, k], k))
        return ms.Workload([x, mask], ms.compute(x.shape, lambda i, j: powers[i, j] / total[i]))

    checker = Checker(attention(0.25))
    assert checker.fault(ms.build(attention(0.25))) is None
    assert checker.fault(ms.build(attention(0.26)))
    assert (checker.expected[0] == 0).any()


def test_a_clipped_batch_norm_does_not_make_the_check_blind():
    def layer(terms):
        a, b, variance = ms.placeholder((8, 600)), ms.placeholder((600, 32)), ms.placeholder(32)
        k = ms.reduce_axis(terms)
        c = ms.compute((8, 32), lambda i, j: ms.sum(a[i, k] * b[k, j], k))
        normal = ms.compute(c.shape, lambda i, j: c[i, j] / ms.sqrt(variance[j]))
        out = ms.compute(c.shape, lambda i, j: ms.minimum(ms.maximum(normal[i, j], 0), 6))
        return ms.Workload([a, b, variance], out)

    checker = Checker(layer(600))
    assert checker.fault(ms.build(layer(600))) is None
    assert checker.fault(ms.build(layer(599)))


def test_both_sides_of_a_flag_are_checked():
    def choice(otherwise):
        x, flags = ms.placeholder(9), ms.placeholder(9, "uint8")
        out = ms.compute(9, lambda i: ms.if_then_else(flags[i] != 0, x[i], otherwise))
        return ms.Workload([x, flags], out)

    assert Checker(choice(1.0)).fault(ms.build(choice(2.0)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda a: ms.sin(a * 300) ** 2 + ms.cos(a * 300) ** 2 - 1,
        lambda a: ms.sin(ms.exp(4 * a)),
        lambda a: ms.expm1(ms.log1p(a)) - a,
        lambda a: a**2.5 / a**1.5 - a,
        lambda a: (abs(a) / 40) ** (a * 14),
    ],
)
def test_nor_is_that_of_a_sine_or_a_power(formula, dtype):
    x = ms.placeholder(5000, dtype)
    assert_right(ms.Schedule(ms.Workload(x, ms.compute(5000, lambda i: formula(x[i])))))


@pytest.mark.parametrize("function", [ms.sin, ms.cos, ms.log1p, ms.expm1, lambda a: a**1.7])
def test_a_function_that_is_slightly_off_is_a_fault(function):
    def mapped(factor):
        x = ms.placeholder(500)
        return ms.Workload(x, ms.compute(500, lambda i: function(x[i]) * factor))

    assert Checker(mapped(1.0)).fault(ms.build(mapped(1.00002)))


def gather(index, dtype="int32"):
    table, rows = ms.placeholder(1000), ms.placeholder(200, dtype)
    return ms.Workload([table, rows], ms.compute(200, lambda i: table[index(rows[i], i)]))


def test_negative_indices_are_checked():
    checker = Checker(gather(lambda row, i: row))
    assert checker.fault(ms.build(gather(lambda row, i: ms.maximum(row, 0))))


def two_tables():
    large, small, rows = ms.placeholder(1000), ms.placeholder(30), ms.placeholder(200, "int64")
    moved = ms.compute(200, lambda i: rows[199 - i])
    return ms.Workload(
        [large, small, rows], ms.compute(200, lambda i: small[moved[i]] + large[rows[i]])
    )


@pytest.mark.parametrize(
    "workload",
    [
        two_tables(),
        gather(lambda row, i: row),
        gather(lambda row, i: row + 900),
        gather(lambda row, i: row - 32000),  # one shard of a vocabulary
        gather(lambda row, i: 5000 + row + i),
        gather(lambda row, i: row * 2 - 5000),
        gather(lambda row, i: row - 4 * i),
        gather(lambda row, i: row * 50 + i % 50),
        gather(lambda row, i: row.astype("int32") * 7, "uint8"),
        gather(lambda row, i: (row * 999).astype("int32"), "float32"),
    ],
)
def test_indices_are_in_range_and_still_vary(workload):
    checker = Checker(workload)
    assert checker.mismatch([ms.build(workload)(*checker.inputs)]) is None  # the call would raise
    assert np.unique(checker.expected[0]).size > 20


def test_a_gather_that_is_never_in_range_is_still_checked():
    assert_right(ms.Schedule(gather(lambda row, i: abs(row) + 1000)))
