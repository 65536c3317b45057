"""One callable over several static shapes."""

import pickle

import numpy as np
import pytest

import metaschedule as ms
from support import random_inputs

SHAPES = [(1, 32), (12, 32), (12, 7)]


def product(m, n):
    return f"matmul(m={m}, n={n}, k=10)"


def in_vectors(s):
    outer, inner = s["C"].split("j", factor=8)
    s["C"].reorder(outer, "k", inner)
    s["C"].vectorize(inner)


def plain(s):
    pass


RULES = [
    (lambda m, n: m == 1, lambda s: s["C"].unroll("k", 5)),
    (lambda m, n: n % 8 == 0, in_vectors),
    (None, plain),
]


@pytest.fixture(scope="module")
def matmul():
    return ms.specialize(product, SHAPES, RULES)


def operands(*shape):
    return random_inputs(ms.workload(product(*shape)))


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_values(matmul, shape):
    a, b = operands(*shape)
    out = np.full(shape, np.nan, "float32")
    assert matmul(np.asfortranarray(a), b, out=out) is out
    for result in (out, matmul(a, b), pickle.loads(pickle.dumps(matmul))(a, b)):
        np.testing.assert_allclose(result, a @ b, atol=1e-5)
    assert matmul.kernel_for(a, b) is matmul.kernels[shape]


def test_a_shape_takes_the_first_rule_that_it_meets_and_that_decides_its_code(matmul):
    assert matmul.rules == {(1, 32): 0, (12, 32): 1, (12, 7): 2}
    assert [" x float>" in matmul.kernels[s].source() for s in SHAPES] == [False, True, False]
    unscheduled = [ms.build(product(*s)).source() == matmul.kernels[s].source() for s in SHAPES]
    assert unscheduled == [False, False, True]
    assert matmul.schedules[12, 32]["C"].loops == ["i", "j_0", "k", "j_1"]


def test_bare_numbers_a_bare_function_scalars_and_several_outputs():
    def scaled(n):
        x, by = ms.placeholder(n), ms.placeholder(())
        return ms.Workload(
            [x, by], [ms.compute(n, lambda i, e=e: x[i] * by[()] + e) for e in (0, 1)]
        )

    both = ms.specialize(scaled, np.array([2, 3]), [plain])
    assert list(both.kernels) == [(2,), (3,)]
    first, second = both(np.arange(3, dtype="float32"), np.float32(2))
    assert (first.tolist(), second.tolist()) == ([0, 2, 4], [1, 3, 5])


@pytest.mark.parametrize("returned", [lambda each: each, lambda each: each.schedule])
def test_a_function_may_return_a_schedule_or_what_has_one(returned):
    found = ms.Space(product(12, 32)).sample(np.random.default_rng(0))
    matmul = ms.specialize(product, [(12, 32)], [lambda s: returned(found)])
    assert matmul.kernels[12, 32].source() == ms.build(found).source()


def test_cuda_kernels_are_chosen_the_same_way():
    def sampled(s):
        return ms.Space(s.workload, "cuda:sm_80").sample(np.random.default_rng(0))

    matmul = ms.specialize(product, SHAPES[1:], [sampled], target="cuda:sm_80")
    for shape in SHAPES[1:]:
        a, b = operands(*shape)
        out = np.full(shape, np.nan, "float32")
        matmul.emulate(a, b, out=out)
        np.testing.assert_allclose(out, a @ b, atol=1e-5)


def test_a_wrong_call_is_refused(matmul):
    a, b = operands(12, 7)
    for call, message in [
        (
            lambda: matmul(a[:5], b),
            r"no kernel takes inputs of shape \(5, 10\), \(10, 7\);.*\n"
            r"  \(1, 32\) takes inputs of shape \(1, 10\), \(10, 32\)\n  \(12, 32\).*\n  \(12, 7\)",
        ),
        (lambda: matmul(a), r"no kernel takes inputs of shape \(12, 10\);"),
        (lambda: matmul(a, b.tolist()), "input 1 must be a NumPy array, got list"),
        (lambda: matmul(a, b.astype("float64")), "input B must have dtype float32, got float64"),
        (lambda: matmul(a, b, out=a), r"output C must have shape \(12, 7\)"),
        (lambda: matmul.emulate(a, b), "only a CUDA kernel is emulated"),
    ]:
        with pytest.raises(ms.InputError, match=message):
            call()


def never(s):
    pytest.fail("a shape was scheduled before the lists were checked")


@pytest.mark.parametrize(
    ("define", "shapes", "schedules", "message"),
    [
        (product, SHAPES, [(lambda m, n: n > 7, never)], r"shape \(12, 7\) meets no condition"),
        (product, [(3, 4), [3, 4]], [never], r"shape \(3, 4\) is listed twice"),
        (
            lambda size: f"pool2d(h=8, w=8, c=4, kernel={size})",
            [2, 4],
            [never],
            r"shapes \(2,\) and \(4,\) both take inputs of shape \(1, 8, 8, 4\)",
        ),
        (product, [(3, 4), (0, 4)], [never], r"shape \(0, 4\): .*must be positive"),
        (product, [(3, 4.0)], [never], r"shape \(3, 4.0\) must be an integer"),
        (product, ["34"], [never], "a shape must be an integer or a tuple"),
        (product, [], [never], "the list of shapes is empty"),
        (product, SHAPES, [], "the list of schedules is empty"),
        (product, SHAPES, never, "schedules must be a list"),
        (product, SHAPES, [(True, never)], r"a function or a pair \(condition, function\)"),
        (product(3, 4), SHAPES, [never], "define must be a function"),
        (lambda m, n: None, SHAPES, [never], r"shape \(1, 32\): expected a Workload"),
        (product, SHAPES, [lambda s: s.trace.to_json()], "applied no primitive"),
        (
            product,
            SHAPES,
            [lambda s: ms.Schedule(product(1, 32))],
            r"shape \(12, 32\), schedules\[0\]: .* another workload, matmul\(m=1, n=32",
        ),
    ],
)
def test_wrong_lists_are_refused(define, shapes, schedules, message):
    with pytest.raises(ms.InputError, match=message):
        ms.specialize(define, shapes, schedules)


def test_an_illegal_primitive_names_the_shape_and_keeps_the_nest():
    with pytest.raises(ms.ScheduleError, match=r"^shape \(12, 7\), schedules\[2\]: ") as caught:
        ms.specialize(product, SHAPES, [*RULES[:2], lambda s: s["C"].vectorize("k")])
    assert "range(7)" in str(caught.value)


def test_a_users_own_error_names_the_shape():
    with pytest.raises(ZeroDivisionError, match=r"shape \(12, 7\), the condition of schedules\[0"):
        ms.specialize(product, SHAPES, [(lambda m, n: m / (n - 7), plain)])
